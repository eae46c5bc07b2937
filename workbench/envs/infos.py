"""The info of a vector env, kept as one array for each key."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.core.batch import copy_containers
from workbench.core.spaces import convert_numbers, convert_tensors, describe_value
from workbench.envs.boundary import FINAL_KEYS, split_rows

Key = tuple[str, ...]
Column = tuple[np.ndarray, np.ndarray]
"""The values [N, ...], and whether each row has one [N]."""


class InfoColumns:
    """The infos of N envs, by the path of each nested key. `infos[row]` is one env's dict. It is never modified."""

    __slots__ = ("columns",)

    def __init__(self, columns: dict[Key, Column]) -> None:
        self.columns = columns

    def __getitem__(self, row: int) -> dict[str, Any]:
        info: dict[str, Any] = {}
        for key, (values, is_present) in self.columns.items():
            if is_present[row]:
                _get_parent(info, key)[key[-1]] = values[row]
        return info

    def __contains__(self, name: str) -> bool:
        return any(key[0] == name for key in self.columns)

    def to_dict(self) -> dict[str, Any]:
        """In Gymnasium's format, where `_name` [N] marks the rows that have `name`."""
        info: dict[str, Any] = {}
        for key, (values, is_present) in self.columns.items():
            _get_parent(info, key).update({key[-1]: values, f"_{key[-1]}": is_present})
        return info

    def select_rows(self, rows: np.ndarray | list[int]) -> InfoColumns:
        return InfoColumns({key: (values[rows], present[rows]) for key, (values, present) in self.columns.items()})

    def drop_keys(self, *names: str) -> InfoColumns:
        return InfoColumns({key: column for key, column in self.columns.items() if key[0] not in names})

    def replace_rows(self, is_replaced: np.ndarray, other: InfoColumns) -> InfoColumns:
        """A copy with the rows of `other` where `is_replaced` [N]."""
        columns = {key: (values, present & ~is_replaced) for key, (values, present) in self.columns.items()}
        for key, (new_values, is_new) in other.columns.items():
            values, is_kept = columns.get(key, (new_values, np.zeros_like(is_replaced)))
            if values.shape != new_values.shape or not {values.dtype.kind, new_values.dtype.kind} <= set("biuf"):
                values, new_values = _create_objects(values), _create_objects(new_values)
            columns[key] = _select_values(is_kept, values, new_values), is_kept | (is_new & is_replaced)
        return InfoColumns(columns)

    def read_numbers(self, key: Key, default: np.ndarray) -> np.ndarray:
        """[N, ...]: the numeric column `key`, with the rows of `default` where it has no value."""
        if key not in self.columns:
            return default
        values, is_present = self.columns[key]
        return _select_values(is_present, values, default)

    def reduce_rows(
        self, key: Key, count: int, reduce_array: Callable[..., Any], reduce_info: Callable[..., float | None]
    ) -> np.ndarray:
        """[N], NaN where `key` is absent: `reduce_array(values [N, K])`, or `reduce_info(info)` for other types."""
        results = np.full(count, np.nan)
        if key in self.columns and self.columns[key][0].dtype.kind in "biuf":
            values, is_present = self.columns[key]
            return np.where(is_present, reduce_array(values.reshape(count, -1)), results)
        if key[0] in self:
            results[:] = [reduce_info(self[row]) for row in range(count)]
        return results


NO_INFO = InfoColumns({})


def convert_vector_info(info: Any, count: int, method: str) -> InfoColumns:
    """A copy of what a vector env's `method` returned as its info, without `FINAL_KEYS`."""
    if type(info) is dict and not info:
        return NO_INFO
    if isinstance(info, list) and len(info) == count and all(isinstance(row, Mapping) for row in info):
        info = _transpose_rows(info)  # from `DictInfoToList`
    if not isinstance(info, Mapping):
        raise TypeError(f"env.{method}()'s info must be a dict or a list of {count} dicts, got {describe_value(info)}")
    return InfoColumns(dict(_iterate_columns(info, (), np.ones(count, bool))))


def _transpose_rows(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    info: dict[Any, Any] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values, info[f"_{name}"] = [row[name] for row in rows if name in row], [name in row for row in rows]
        if all(isinstance(value, Mapping) for value in values):
            info[name] = _transpose_rows([row.get(name, {}) for row in rows])
        else:
            info[name] = [row.get(name, values[0]) for row in rows]
    return info


def _iterate_columns(info: Mapping[Any, Any], prefix: Key, has_parent: np.ndarray) -> Iterator[tuple[Key, Column]]:
    count, fields = len(has_parent), {str(name): value for name, value in info.items()}
    for name, value in fields.items():
        if (name in FINAL_KEYS and not prefix) or (name.startswith("_") and name[1:] in fields):
            continue
        is_present = has_parent
        if f"_{name}" in fields:
            is_present = has_parent & np.asarray(split_rows(fields[f"_{name}"], count, f'info["_{name}"]'), bool)
        if isinstance(value, Mapping):
            yield from _iterate_columns(value, (*prefix, name), is_present)
        else:
            yield (*prefix, name), (_convert_values(value, count), is_present)


def _convert_values(values: Any, count: int) -> np.ndarray:
    """A new array [N, ...] of numbers or of objects. A value of another length describes the whole vector env."""
    values = convert_tensors(values)
    if not (isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0) or len(values) != count:
        if isinstance(values, np.ndarray | np.generic | int | float):
            values = np.broadcast_to(values, (count, *np.shape(values)))
        else:
            values = [values] * count
    if isinstance(values, list | tuple):
        has_objects = any(isinstance(row, list | tuple) for row in values)
    else:
        has_objects = values.dtype == object
    if not has_objects and (array := convert_numbers(values)) is not None:
        return array
    return _create_objects([copy_containers(convert_tensors(row)) for row in values])


def _create_objects(rows: Any) -> np.ndarray:
    return np.fromiter(rows, object, len(rows))


def _select_values(condition: np.ndarray, values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(condition.reshape(-1, *[1] * (values.ndim - 1)), values, others)


def _get_parent(info: dict[str, Any], key: Key) -> dict[str, Any]:
    for name in key[:-1]:
        info = info.setdefault(name, {})
    return info
