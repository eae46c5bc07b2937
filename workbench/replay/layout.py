"""Packs a nested observation or action into one row of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.addresses import copy_bytes
from workbench.core.batch import Batch, Path, format_path, iterate_leaves, unflatten_leaves
from workbench.core.jit import inlined, kernel

RowWriter = Callable[[int | slice, Any, tuple[int, ...]], None]
"""Validates a value whose leaves have the given leading shape, and copies it into rows."""


class PromotionRequired(Exception):
    """A value would lose precision unless `leaf` is promoted to `dtype`."""

    def __init__(self, leaf: Leaf, dtype: np.dtype) -> None:
        self.leaf, self.dtype = leaf, dtype


@dataclass(frozen=True, eq=False)
class Leaf:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    size: int

    def view(self, rows: np.ndarray) -> np.ndarray:
        """Return this leaf's columns of `rows` [N, bytes], as [N, *shape]."""
        return rows[:, self.offset : self.offset + self.size].view(self.dtype).reshape(len(rows), *self.shape)

    def gather(
        self, rows: np.ndarray, tails: np.ndarray, indices: np.ndarray, leading_shape: tuple[int, ...]
    ) -> np.ndarray:
        """Copy `rows[i]` for each i ≥ 0 of `indices` [N], and `tails[~i]` otherwise: [*leading_shape, *shape]."""
        raw = np.empty(len(indices) * self.size, np.uint8)
        _gather(rows, tails, indices, self.offset, self.size, raw)
        return np.ndarray(leading_shape + self.shape, self.dtype, raw)


class Layout:
    """The leaves of one field, packed contiguously, so that reading a step touches few cache lines."""

    def __init__(self, specs: Iterable[tuple[Path, tuple[int, ...], np.dtype]]) -> None:
        self.leaf_specs: list[Leaf] = []
        self.size = 0
        for path, shape, dtype in specs:
            size = math.prod(shape) * dtype.itemsize
            self.leaf_specs.append(Leaf(path, shape, dtype, self.size, size))
            self.size += size
        self.tree = unflatten_leaves([(leaf.path, leaf) for leaf in self.leaf_specs])

    @staticmethod
    def from_example(name: str, example: Any, leading_shape: tuple[int, ...]) -> Layout:
        """The layout of `example`, whose leaves have the leading shape `leading_shape`."""
        _check_structure(name, example)
        arrays = [(path, as_numeric_array(format_path((name, *path)), leaf)) for path, leaf in iterate_leaves(example)]
        return Layout(
            (path, array.shape[len(leading_shape) :], array.dtype.newbyteorder("=")) for path, array in arrays
        )

    def promote_leaf(self, promoted_leaf: Leaf, dtype: np.dtype) -> Layout:
        return Layout(
            (leaf.path, leaf.shape, dtype if leaf is promoted_leaf else leaf.dtype) for leaf in self.leaf_specs
        )

    def repack_rows(self, rows: np.ndarray, row_count: int, promoted: Layout) -> np.ndarray:
        """Return a copy of the first `row_count` of `rows` in the `promoted` layout, zero-padded."""
        result = np.zeros((len(rows), promoted.size), np.uint8)
        for old, new in zip(self.leaf_specs, promoted.leaf_specs, strict=True):
            new.view(result)[:row_count] = old.view(rows)[:row_count]
        return result

    def create_writer(self, name: str, rows: np.ndarray) -> RowWriter:
        return _create_writer(name, self.tree, rows)


def gather_tree(
    node: Any, rows: np.ndarray, tails: np.ndarray, indices: np.ndarray, leading_shape: tuple[int, ...]
) -> Any:
    """`Leaf.gather` for every leaf under a node of `Layout.tree`."""
    if type(node) is Leaf:
        return node.gather(rows, tails, indices, leading_shape)
    if type(node) is tuple:
        return tuple([gather_tree(child, rows, tails, indices, leading_shape) for child in node])
    return Batch.wrap({key: gather_tree(child, rows, tails, indices, leading_shape) for key, child in node.items()})


def as_numeric_array(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.empty((), object)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be numbers of a regular shape, not {value!r:.60}. A DequeBuffer stores any object."
        )
    return array


def _check_structure(name: str, value: Any, depth: int = 0) -> None:
    if not isinstance(value, Mapping | tuple):
        return
    if depth >= 32:
        raise ValueError(f"{name:.60} is nested more than 32 levels deep")
    if not value or (isinstance(value, Mapping) and not all(isinstance(key, str) for key in value)):
        raise TypeError(f"{name} must not be empty, and its keys must be strings, got {value!r:.60}")
    for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
        _check_structure(f"{name}.{key}", child, depth + 1)


def _create_writer(name: str, node: Any, rows: np.ndarray) -> RowWriter:
    if isinstance(node, Leaf):
        view, dtype, shape = node.view(rows), node.dtype, node.shape

        def write_leaf(index: int | slice, value: Any, leading_shape: tuple[int, ...]) -> None:
            if type(value) is not np.ndarray:
                value = as_numeric_array(name, value)
            if value.dtype != dtype or value.shape != leading_shape + shape:
                value = _cast_leaf(name, node, value, leading_shape)
            view[index] = value

        return write_leaf

    is_tuple = isinstance(node, tuple)
    child_writers = {
        key: _create_writer(f"{name}.{key}", child, rows)
        for key, child in (enumerate(node) if is_tuple else node.items())
    }

    def write_children(index: int | slice, value: Any, leading_shape: tuple[int, ...]) -> None:
        if is_tuple:
            if not isinstance(value, tuple) or len(value) != len(child_writers):
                raise ValueError(f"{name} must be a tuple of length {len(child_writers)}, as in earlier steps")
        elif not hasattr(value, "keys") or value.keys() != child_writers.keys():
            actual = list(value.keys()) if hasattr(value, "keys") else type(value).__name__
            raise ValueError(f"{name} must have the keys {list(child_writers)}, as in earlier steps, not {actual}")
        for key, write in child_writers.items():
            write(index, value[key], leading_shape)

    return write_children


def _cast_leaf(name: str, leaf: Leaf, value: np.ndarray, leading_shape: tuple[int, ...]) -> np.ndarray:
    value = as_numeric_array(name, value)
    if value.shape != leading_shape + leaf.shape:
        hint = f" (the first axis is for the {leading_shape[0]} steps)" if leading_shape else ""
        raise ValueError(f"{name} has shape {value.shape}, but the buffer expects {leading_shape + leaf.shape}{hint}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = value.astype(leaf.dtype)
        if np.array_equal(cast, value, equal_nan=True) and np.array_equal(cast.astype(value.dtype), value, True):
            return cast
    promoted = np.promote_types(leaf.dtype, value.dtype)
    # Promoting images would multiply the buffer's size, and usually hides a scaling error.
    if leaf.dtype == np.uint8 or promoted == leaf.dtype:
        raise ValueError(f"{name} is stored as {leaf.dtype}, which cannot hold {value.tolist()!r:.60}")
    raise PromotionRequired(leaf, promoted)


@kernel
def _gather(rows: np.ndarray, tails: np.ndarray, indices: np.ndarray, offset: int, size: int, out: np.ndarray) -> None:
    width, tail_width = rows.strides[0], tails.strides[0]
    rows_address, tails_address = np.intp(rows.ctypes.data) + offset, np.intp(tails.ctypes.data) + offset
    target = np.intp(out.ctypes.data)
    for index in indices:
        _copy_row(target, rows_address + index * width if index >= 0 else tails_address + ~index * tail_width, size)
        target += size


@inlined
def _copy_row(target: Any, source: Any, size: int) -> None:
    """Copy short rows in constant-size blocks, the last overlapping, because those compile to plain moves."""
    if 16 <= size <= 256:
        for start in range(0, size - 16, 16):
            copy_bytes(target + start, source + start, 16)
        copy_bytes(target + size - 16, source + size - 16, 16)
    elif 8 <= size < 16:
        copy_bytes(target, source, 8)
        copy_bytes(target + size - 8, source + size - 8, 8)
    else:
        copy_bytes(target, source, size)
