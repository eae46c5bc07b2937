"""Values and rewards as distributions over bins (Schrittwieser et al. 2020, appendix F)."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.checks import Count, NonFiniteError, validate_arguments
from workbench.core.exponential import exp_nonpositive
from workbench.core.jit import helper, kernel, summing_helper

_EPSILON = 0.001


def scalar_transform(x: Any) -> Any:
    """h(x) = sign(x) (√(|x| + 1) - 1) + εx, with ε = 0.001, of a number, an array or a tensor."""
    return x / ((abs(x) + 1) ** 0.5 + 1) + _EPSILON * x


def inverse_scalar_transform(y: Any) -> Any:
    """h⁻¹(y). It is written without a subtraction, so float32 keeps its precision near 0."""
    linear = 1 + 2 * _EPSILON
    ratio = 2 / (linear + (linear * linear + 4 * _EPSILON * abs(y)) ** 0.5)  # (√(|x| + 1) - 1) / |y|
    return y * ratio * (abs(y) * ratio + 2)


class Support:
    """Evenly spaced bins from `low` (default: -`limit`) to `limit`, over h(x) or, without `transform`, over x.

    There is one bin per integer unless `bins` is given, so `Support(300)` has 601.
    """

    @validate_arguments
    def __init__(
        self, limit: float, bins: Count | None = None, *, low: float | None = None, transform: bool = True
    ) -> None:
        self.low, self.limit, self.transform = -limit if low is None else low, limit, transform
        if not -np.inf < self.low < limit < np.inf:
            raise ValueError(f"A support needs a finite low and a higher limit, got low={self.low} and limit={limit}")
        self.bins = bins or round(limit - self.low) + 1
        if self.bins < 2:
            raise ValueError(f"A support needs at least 2 bins, got bins={self.bins}")
        self.spacing = (limit - self.low) / (self.bins - 1)

    @property
    def range(self) -> tuple[float, float]:
        """The minimum and maximum representable values."""
        bounds = self.low, self.limit
        return (inverse_scalar_transform(bounds[0]), inverse_scalar_transform(bounds[1])) if self.transform else bounds

    def encode(self, values: Any) -> Any:
        """Encode `values` [...] as two-hot probabilities [..., bins]. Values outside `range` are clipped."""
        numbers = np.asarray(as_array(values), np.float64)
        if not np.isfinite(numbers).all():
            raise NonFiniteError("The values to encode are not finite")
        position = ((scalar_transform(numbers) if self.transform else numbers) - self.low) / self.spacing
        probabilities = np.zeros((numbers.size, self.bins), np.float32)
        _encode_two_hot(np.ravel(position), probabilities)
        return match_device(values, probabilities.reshape(*numbers.shape, self.bins))

    def decode(self, logits: Any) -> Any:
        """Decode `logits` [..., bins] as values [...]: h⁻¹ of the mean bin. Tensors are detached."""
        rows = np.asarray(as_array(logits), np.float32, order="C")
        if rows.shape[-1:] != (self.bins,):
            raise ValueError(f"Expected logits over {self.bins} bins in the last axis, not shape {list(rows.shape)}")
        values = np.empty(rows.shape[:-1], np.float32)
        _decode_rows(rows.reshape(-1, self.bins), self.low, self.spacing, self.transform, values.reshape(-1))
        return match_device(logits, values)

    def __repr__(self) -> str:
        return f"Support({self.limit:g}, bins={self.bins}, low={self.low:g}, transform={self.transform})"


def as_array(value: Any) -> np.ndarray:
    """Convert `value`, a tensor on any device or an array-like, to an array."""
    if not hasattr(value, "requires_grad"):
        return np.asarray(value)
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)


def match_device(example: Any, array: np.ndarray) -> Any:
    """`array` as a tensor on the device of `example`, if that is a tensor."""
    if not hasattr(example, "requires_grad"):
        return array
    import torch

    return torch.from_numpy(array).to(example.device)


_inverse = helper(inverse_scalar_transform)
_index = np.uint64  # an unsigned index needs no check for negatives, which would keep a loop from vectorising


@helper
def find_max_logit(table: np.ndarray, row: int, first: int, count: int) -> np.float32:
    """Return the maximum of `table[row, first : first + count]`, ignoring NaNs."""
    maximum = np.float32(-np.inf)
    for index in range(count):
        entry = table[row, _index(first + index)]
        maximum = entry if entry > maximum else maximum
    return maximum


@summing_helper
def decode_row(
    table: np.ndarray, row: int, first: int, bins: int, low: float, spacing: float, transform: bool
) -> float:
    """The value of the logits `table[row, first : first + bins]`, which is NaN if any of them is."""
    maximum, middle = find_max_logit(table, row, first, bins), np.float32(bins - 1) / np.float32(2)
    total = moment = np.float32(0)
    for index in range(bins):
        weight = exp_nonpositive(table[row, _index(first + index)] - maximum)
        total += weight
        moment += weight * (np.float32(np.int32(index)) - middle)
    mean = low + spacing * (np.float64(middle) + np.float64(moment) / np.float64(total))
    return _inverse(mean) if transform else mean


@kernel
def _decode_rows(logits: np.ndarray, low: float, spacing: float, transform: bool, values: np.ndarray) -> None:
    for row in range(len(logits)):
        values[row] = decode_row(logits, row, 0, logits.shape[1], low, spacing, transform)


@kernel
def _encode_two_hot(positions: np.ndarray, probabilities: np.ndarray) -> None:
    last = probabilities.shape[1] - 1
    for row in range(len(positions)):
        position = min(max(positions[row], 0.0), last)
        lower_bin = min(int(position), last - 1)
        probabilities[row, lower_bin], probabilities[row, lower_bin + 1] = (
            lower_bin + 1 - position,
            position - lower_bin,
        )
