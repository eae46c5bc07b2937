"""What each elementwise instruction computes. Transcendental functions are accurate to a few units in the last place.

The coefficients are minimax fits of the relative error, lowest degree first.
"""

import inspect
import math
from collections.abc import Callable, Sequence

from workbench.execution.cpu.instructions import Op
from workbench.execution.cpu.vectors import FLOAT, INT32, Vector

MIN_EXPONENT = -87
"""Below it eˣ would be denormal."""
MIN_LOG_PROBABILITY = -40
"""A smaller log-probability gives 0, as products with the probability would be denormal and slow."""
_ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_SQRT_HALF_BITS = 0x3F3504F3
_TANH = (  # of tanh(x) / x in x², up to x = 9
    (1.0, 0.133810184, 0.00349557956, 2.06089415e-05, 1.33544661e-08),
    (1.0, 0.46714334, 0.0258769496, 0.000328562082, 7.77647844e-07),
)
_ERF = (  # of erf(x) / x in x², up to x = 4
    (1.12837914, 0.193547122, 0.0531020013, 0.00388342831, 0.000284567103, 1.98675711e-06),
    (1.0, 0.504859226, 0.115350836, 0.0152074197, 0.00118559034, 3.74199769e-05),
)
_LOG = (2.0, 0.666668161, 0.399747763, 0.299261592)  # of 2 atanh(s) / s in s², up to s = 0.172


def _clamp(x: Vector, low: float, high: float) -> Vector:
    """Keeps NaN."""
    x = (x > high).select(high, x)
    return (x < low).select(low, x)


def _evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.convert(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _evaluate_saturating(x: Vector, limit: float, fraction: Sequence[Sequence[float]]) -> Vector:
    """An odd rational function that reaches ±1 at ±`limit`."""
    x = _clamp(x, -limit, limit)
    numerator, denominator = (_evaluate_polynomial(x * x, coefficients) for coefficients in fraction)
    return _clamp(x * numerator / denominator, -1, 1)


def _reduce_range(x: Vector) -> tuple[Vector, Vector]:
    """2ⁿ and eʳ - 1, where x = n log 2 + r."""
    x = _clamp(x, MIN_EXPONENT, 89)
    shifted = x.multiply_add(1 / math.log(2), _ROUNDING_BIAS)
    exponent = shifted - _ROUNDING_BIAS
    r = exponent.multiply_add(2.12194440e-4, exponent.multiply_add(-0.693359375, x))  # log 2 in two parts
    tail = _evaluate_polynomial(r, [1 / math.factorial(degree) for degree in range(2, 7)])
    return ((shifted.cast("bitcast", INT32) + 127) << 23).cast("bitcast", FLOAT), (r * r).multiply_add(tail, r)


def _exp(x: Vector, floor: Vector | float) -> Vector:
    """eˣ, or 0 for x below `floor`, which is `MIN_EXPONENT` or more."""
    power, remainder = _reduce_range(x)
    return (x < floor).select(0, power * (remainder + 1))


def _log(x: Vector) -> Vector:
    """n log 2 + 2 atanh((m - 1) / (m + 1)), where x = 2ⁿ m and m lies between √½ and √2."""
    is_denormal = x < 2.0**-126
    bits = is_denormal.select(x * 2.0**23, x).cast("bitcast", INT32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).cast("bitcast", FLOAT)
    s, n = (mantissa - 1) / (mantissa + 1), exponent.cast("sitofp", FLOAT) - is_denormal.select(23, 0)
    result = n.multiply_add(math.log(2), s * _evaluate_polynomial(s * s, _LOG))
    return (x <= 0).select(x.equals(0).select(-math.inf, math.nan), (x < math.inf).select(result, x))


def _log1p(x: Vector) -> Vector:
    """The second factor corrects for the rounding of 1 + x (Goldberg 1991, theorem 4)."""
    total = x + 1
    return total.equals(1).select(x, _log(total) * total.equals(x).select(1, x / (total - 1)))


def _sigmoid(x: Vector) -> Vector:
    return 1 / (1 + _exp(0 - x, MIN_EXPONENT))


def _normal_cdf(x: Vector) -> Vector:
    return _evaluate_saturating(x * math.sqrt(0.5), 4.25, _ERF).multiply_add(0.5, 0.5)


def _elu(x: Vector, alpha: Vector) -> Vector:
    power, remainder = _reduce_range(x)
    return (x <= 0).select(alpha * power.multiply_add(remainder, power - 1), x)


def _silu_backward(gradient: Vector, x: Vector) -> Vector:
    sigmoid = _sigmoid(x)
    return gradient * sigmoid * x.multiply_add(1 - sigmoid, 1)


def _gelu_backward(gradient: Vector, x: Vector) -> Vector:
    density = _exp(x * x * -0.5, MIN_LOG_PROBABILITY) * (2 * math.pi) ** -0.5
    return gradient * x.multiply_add(density, _normal_cdf(x))


def _lerp(start: Vector, end: Vector, weight: Vector) -> Vector:
    """From the nearer end, so that both ends are exact."""
    return (weight < 0.5).select(start + weight * (end - start), end - (1 - weight) * (end - start))


FORMULAS: dict[Op, Callable[..., Vector]] = {
    Op.IDENTITY: lambda a: a,
    Op.ADD: lambda a, b: a + b,
    Op.SUBTRACT: lambda a, b: a - b,
    Op.MULTIPLY: lambda a, b: a * b,
    Op.MULTIPLY_ADD: Vector.multiply_add,
    Op.DIVIDE: lambda a, b: a / b,
    Op.MINIMUM: lambda a, b: ((a < b) | a.differs(a)).select(a, b),
    Op.MAXIMUM: lambda a, b: ((a > b) | a.differs(a)).select(a, b),
    Op.LESS: lambda a, b: (a < b).select(1, 0),
    Op.LESS_EQUAL: lambda a, b: (a <= b).select(1, 0),
    Op.EQUAL: lambda a, b: a.equals(b).select(1, 0),
    Op.WHERE: lambda condition, a, b: condition.differs(0).select(a, b),
    Op.LERP: _lerp,
    Op.ABS: lambda a: a.apply("fabs"),
    Op.FLOOR: lambda a: a.apply("floor"),
    Op.ROUND: lambda a: a.apply("rint"),
    Op.SQRT: lambda a: a.apply("sqrt"),
    Op.RELU: lambda a: (a < 0).select(0, a),
    Op.RELU_BACKWARD: lambda gradient, y: (y <= 0).select(0, gradient),
    Op.TANH_BACKWARD: lambda gradient, y: gradient * (1 - y * y),
    Op.SIGMOID_BACKWARD: lambda gradient, y: gradient * (1 - y) * y,
    Op.EXP: _exp,
    Op.LOG: _log,
    Op.LOG1P: _log1p,
    Op.TANH: lambda a: _evaluate_saturating(a, 9.5, _TANH),
    Op.SIGMOID: _sigmoid,
    Op.SILU: lambda a: a * _sigmoid(a),
    Op.SILU_BACKWARD: _silu_backward,
    Op.GELU: lambda a: a * _normal_cdf(a),
    Op.GELU_BACKWARD: _gelu_backward,
    Op.ELU: _elu,
    Op.ELU_BACKWARD: lambda gradient, a, alpha: gradient * (a <= 0).select(alpha * _exp(a, MIN_LOG_PROBABILITY), 1),
}


def count_inputs(op: Op) -> int:
    return len(inspect.signature(FORMULAS[op]).parameters)
