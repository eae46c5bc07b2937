"""eˣ in float32, for kernels. Unlike libm's, a loop over it is vectorised."""

import numpy as np

from workbench.core.jit import helper

_f = np.float32
_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits


@helper
def exp_nonpositive(x: np.float32) -> np.float32:
    """eˣ for x ≤ 0, and never 0. It is 2ⁿ eʳ, where x = n log 2 + r."""
    x = _f(-80) if x < _f(-80) else x
    shifted = _f(x * _f(1.44269504) + _f(_ROUNDING_BIAS))
    exponent = shifted - _f(_ROUNDING_BIAS)
    r = x - exponent * _f(0.693359375) + exponent * _f(2.12194440e-4)  # log 2 in two parts, the first with few bits
    tail = _f(1 / 24) + r * (_f(1 / 120) + r * _f(1 / 720))
    power = np.int32((shifted.view(np.int32) + 127) << 23).view(np.float32)
    return power + power * (r + r * r * (_f(0.5) + r * (_f(1 / 6) + r * tail)))
