"""Columnar storage for info fields, whose keys may vary between steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.core.batch import Batch, copy_containers, unflatten_leaves
from workbench.core.memory import require_memory

MAX_FIELDS = 1000
MAX_DEPTH = 32
Key = tuple[str, ...]
InfoEntry = tuple[Key, Any, Any]
"""A field's key, its staged row (or rows), and a copy of its value (or values)."""

# The subkey for a non-mapping value whose key previously held a mapping.
_SCALAR_KEY = ""
_NUMERIC = (np.ndarray, np.generic, float, int)


class Column:
    """One field. `lap[slot]` is the ring generation that wrote `slot`, so overwriting needs no clearing."""

    def __init__(self, key: Key, capacity: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.key = key
        self.values = self._allocate(capacity, shape, dtype)
        self.lap = np.zeros(capacity, np.int64)

    def promote_dtype(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Promote the column to hold values of `shape` and `dtype`: integers to floats, and anything to objects."""
        old = self.values
        if (dtype == old.dtype and shape == old.shape[1:]) or old.dtype.hasobject:
            return
        promoted = np.promote_types(dtype, old.dtype) if shape == old.shape[1:] else np.dtype(object)
        if promoted != old.dtype:
            values = self._allocate(len(old), () if promoted.hasobject else shape, promoted)
            used = np.flatnonzero(self.lap)
            values[used] = _as_objects(old[used]) if promoted.hasobject else old[used]
            self.values = values

    def _allocate(self, capacity: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = capacity * (int(np.prod(shape)) * dtype.itemsize + 8)
        require_memory(size, f"Storing info[{'.'.join(self.key)!r}] for {capacity:,} steps")
        return np.zeros((capacity, *shape), dtype)


class Infos:
    """The info columns of a ring."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.columns: dict[Key, Column] = {}
        self._branches: set[Key] = set()

    def stage_step(self, info: Mapping[str, Any], row: int, entries: list[InfoEntry], prefix: Key = ()) -> None:
        """Append copies of the fields of one step's `info` to `entries`."""
        for name, value in info.items():
            key = (*prefix, str(name))
            if isinstance(value, _NUMERIC):
                array = np.array(value)
                if array.dtype.kind in "biuf":
                    entries.append((self.ensure_column(key, array.shape, array.dtype), row, array[()]))
                    continue
            elif self._is_branch(key, value):
                self.stage_step(value, row, entries, key)
                continue
            entries.append((self.ensure_column(key, (), np.dtype(object)), row, copy_containers(value)))

    def stage_columns(
        self,
        info: Mapping[str, Any],
        rows: np.ndarray,
        entries: list[InfoEntry],
        prefix: Key = (),
        parent_mask: np.ndarray | None = None,
    ) -> None:
        """`stage_step` for fields [N, ...], where the mask `_name` marks the rows that have `name`."""
        parent_mask = np.ones(len(rows), bool) if parent_mask is None else parent_mask
        for name, value in info.items():
            if name.startswith("_") and name[1:] in info:
                continue
            key = (*prefix, name)
            present = np.asarray(info.get(f"_{name}", parent_mask), bool)
            if isinstance(value, Mapping):
                self.stage_columns(value, rows, entries, key, present)
                continue
            if np.ndim(value) == 0 or len(value) != len(rows):
                raise ValueError(f"info[{'.'.join(key)!r}] must have one entry for each of the {len(rows)} steps")
            values = np.asarray(value)[present]
            if values.dtype.kind not in "biuf":
                for row, item in zip(rows[present], values.tolist(), strict=True):
                    self.stage_step({name: item}, int(row), entries, prefix)
            elif len(values):
                entries.append((self.ensure_column(key, values.shape[1:], values.dtype), rows[present], values))

    def ensure_column(self, key: Key, shape: tuple[int, ...], dtype: np.dtype) -> Key:
        """Create or promote the column for values of `shape` and `dtype`, and return its key."""
        if key in self._branches:
            key = (*key, _SCALAR_KEY)
        if key in self.columns:
            self.columns[key].promote_dtype(shape, dtype)
            return key
        if len(self.columns) >= MAX_FIELDS:
            raise ValueError(f"info has had more than {MAX_FIELDS} different keys, the latest {'.'.join(key)!r}")
        prefixes = [key[:end] for end in range(1, len(key))]
        if conflict := next((prefix for prefix in prefixes if prefix in self.columns), None):
            raise ValueError(f"info[{'.'.join(conflict)!r}] was a plain value before and is a mapping now")
        self.columns[key] = Column(key, self.capacity, shape, dtype)
        self._branches.update(prefixes)
        return key

    def write(self, first_id: int, entries: list[InfoEntry]) -> None:
        for key, row, value in entries:
            column = self.columns[key]
            generation, slot = divmod(first_id + row, self.capacity)
            if column.values.dtype.hasobject and isinstance(row, np.ndarray):
                value = _as_objects(value)
            column.values[slot] = value
            column.lap[slot] = generation + 1

    def read(self, ids: np.ndarray) -> Batch:
        """Fields [*ids.shape, ...], each with Gymnasium's mask `_name`. Absent values are 0 or None."""
        generation, slots = np.divmod(ids, self.capacity)
        generation += 1
        pairs: list[tuple[Any, np.ndarray]] = []
        for key, column in self.columns.items():
            values, present = column.values.take(slots, axis=0), column.lap.take(slots) == generation
            values[~present] = None if values.dtype.hasobject else 0
            pairs += [(key, values), ((*key[:-1], f"_{key[-1]}"), present)]
        return unflatten_leaves(pairs)

    def read_step(self, step_id: int) -> Batch:
        """Return the fields that are present for `step_id`."""
        generation, slot = divmod(step_id, self.capacity)
        fields = [
            (key, column.values[slot]) for key, column in self.columns.items() if column.lap[slot] == generation + 1
        ]
        return unflatten_leaves(
            [(key[:-1] if key[1:] and key[-1] == _SCALAR_KEY else key, copy_containers(value)) for key, value in fields]
        )

    def _is_branch(self, key: Key, value: Any) -> bool:
        if not isinstance(value, dict | Batch) or not value or key in self.columns:
            return False
        if len(key) >= MAX_DEPTH:
            raise ValueError(f"info[{key[0]!r}] is nested more than {MAX_DEPTH} levels deep")
        return all(isinstance(name, str) for name in value)


def _as_objects(values: np.ndarray) -> np.ndarray:
    return np.fromiter(values, object, len(values))
