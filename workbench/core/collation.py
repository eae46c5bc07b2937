"""Collates records into a training batch."""

from collections.abc import Sequence
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np
import torch

from workbench.core.batch import Batch, Path, format_path, tree_map

_SCALAR_FIELDS = ("reward", "done", "weight", "value", "adv", "terminated", "truncated", "discount")


def collate(
    records: Sequence[Any], *, ignore_done: bool = False, priority_weights: bool = False, n_step: bool = False
) -> Batch:
    """Stack B records (mappings, or a `DequeBuffer`'s records of them) into a batch of tensors.

    Every field keeps its shape after the batch axis, except that `reward`, `done`, `weight`, `value`,
    `adv` and an integer `action` of shape (1,) are returned as [B]. `done` is float32, `weight` is None when
    the records have none, and strings and other objects go into object arrays.

    Args:
        ignore_done: make `done` (and `terminated`) all zero.
        priority_weights: take `weight` from each record's `priority_IS`.
        n_step: each reward is a list of n, and `reward` is [n, B].
    """
    if len(records) == 0:
        raise ValueError("collate needs at least one record")
    rows = [
        record if type(record) is dict or _is_container(record) else getattr(record, "data", record)
        for record in records
    ]
    if not _is_container(rows[0]):
        raise TypeError(f"collate needs records that are mappings, not {type(rows[0]).__name__}")
    batch = _stack_values(rows, ())
    if priority_weights:
        if "priority_IS" not in batch:
            raise ValueError("priority_weights=True needs a 'priority_IS' field in every record")
        batch.weight = batch.priority_IS.float()
    for name in _SCALAR_FIELDS:
        if isinstance(batch.get(name), torch.Tensor):
            batch[name] = _drop_unit_axis(batch[name])
    if "action" in batch:
        batch.action = tree_map(lambda leaf: _drop_unit_axis(leaf) if _is_integer(leaf) else leaf, batch.action)
    if "done" in batch:
        batch.done = batch.done.float()
    for name in ("done", "terminated"):
        if ignore_done and name in batch:
            batch[name] = torch.zeros_like(batch[name])
    if n_step:
        batch.reward = batch.reward[None] if batch.reward.ndim == 1 else batch.reward.movedim(-1, 0)
    batch.weight = batch.get("weight")
    return batch


def _is_container(value: Any) -> bool:
    # treetensor's containers have keys but are not mappings.
    return hasattr(value, "keys")


def _is_integer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point()


def _drop_unit_axis(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:, 0] if tensor.shape[1:] == (1,) else tensor


def _stack_values(values: Sequence[Any], path: Path) -> Any:
    """Stack `values` recursively. It dispatches on the set of types, since a loop costs more than stacking."""
    first, value_types = values[0], set(map(type, values))
    if _is_container(first):
        keys = list(first.keys())
        if value_types != {dict} or set(map(len, values)) != {len(keys)} or len(set().union(*values)) != len(keys):
            _require_keys(values, set(keys), path)
        return Batch.wrap({key: _stack_values(list(map(itemgetter(key), values)), (*path, key)) for key in keys})
    if isinstance(first, tuple):
        return tuple(_stack_values(column, (*path, index)) for index, column in enumerate(zip(*values, strict=True)))
    if value_types == {NoneType}:
        return None
    if not isinstance(first, torch.Tensor | np.ndarray | np.number | np.bool_ | int | float | list):
        return np.fromiter(values, object, len(values))
    try:
        if any(issubclass(value_type, torch.Tensor) for value_type in value_types):
            return torch.stack(list(values if len(value_types) == 1 else map(torch.as_tensor, values)))
        stacked = torch.from_numpy(np.array(values))
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"Cannot stack {format_path(path)!r}: it must be numbers of one shape ({error})") from None
    from_python = not isinstance(first, np.ndarray | np.generic)
    return stacked.float() if from_python and stacked.is_floating_point() else stacked


def _require_keys(values: Sequence[Any], keys: set[Any], path: Path) -> None:
    for row, value in enumerate(values):
        if mismatched := keys ^ set(value.keys() if _is_container(value) else ()):
            names = sorted(format_path((*path, key)) for key in mismatched)
            raise ValueError(f"Records 0 and {row} do not both have {names}")
