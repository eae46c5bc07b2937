"""Infers spaces for recordings that do not store them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.spaces import get_branches


def infer_symmetric_box(values: np.ndarray) -> spaces.Box:
    """Return a box for actions `values` [N, ...]: in each dimension ±1, or ± their largest magnitude if greater."""
    magnitude = np.abs(values).max(0, initial=1, where=np.isfinite(values))
    bound = np.asarray(magnitude.astype(float).clip(max=1e38), np.float32)
    return spaces.Box(np.asarray(-bound), bound, values.shape[1:])


def infer_action_box(values: np.ndarray) -> spaces.Box:
    """`infer_symmetric_box`, narrowed to the range of `values` where that is too small for a policy to resolve."""
    box, is_finite = infer_symmetric_box(values), np.isfinite(values)
    low, high = values.min(0, initial=np.inf, where=is_finite), values.max(0, initial=-np.inf, where=is_finite)
    is_narrow = (low < high) & (high / 2 - low / 2 < box.high / 8)
    low, high = (np.where(is_narrow, *bounds).astype(np.float32) for bounds in ((low, box.low), (high, box.high)))
    return spaces.Box(low, high)


def merge_spaces(space: Any, other: Any) -> Any:
    """Return the smallest space that contains two inferred spaces, or `space` if they are incompatible."""
    if type(space) is not type(other) or space.shape != other.shape or space.dtype != other.dtype:
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict(
            [(key, merge_spaces(subspace, other.spaces.get(key))) for key, subspace in space.spaces.items()]
        )
    if isinstance(space, spaces.Box):
        low, high = np.minimum(space.low, other.low), np.maximum(space.high, other.high)
        return spaces.Box(np.asarray(low), np.asarray(high), dtype=space.low.dtype.type)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space
    starts, counts = np.array([get_branches(space), get_branches(other)]).swapaxes(0, 1)
    start, count = (
        values.reshape(space.shape or ()) for values in (starts.min(0), (starts + counts).max(0) - starts.min(0))
    )
    return spaces.MultiDiscrete(count, start=start) if space.shape else spaces.Discrete(int(count), start=int(start))
