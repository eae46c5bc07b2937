"""Lowering rules for the operators that take a tensor of indices."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from workbench.execution.cpu.instructions import Op
from workbench.execution.cpu.symbolic import NotLowerableError, SymbolicTensor

_MAX_SELECTED_SIZE = 1 << 16  # `a[rows, columns]` goes through the whole of `a[rows]`


def _emit_indexed(
    op: Op, out: SymbolicTensor, source: SymbolicTensor, index: SymbolicTensor, dim: int, allows_negative: bool = False
) -> SymbolicTensor:
    """Along `dim` of a dense `out`. `index` is [count] or, where `dim` is the last axis, has a row for each row."""
    has_rows = index.ndim > 1
    if index.type_code != "l" or source.type_code != "f" or (has_rows and out.shape[:-1] != source.shape[:-1]):
        raise NotLowerableError
    if not index.array.flags.c_contiguous:
        index = out.builder.allocate(index.shape, torch.int64).assign(index)
    length, count, dim = (source if op is Op.GATHER else out).shape[dim], index.shape[-1], dim % out.ndim
    outer, inner = math.prod(out.shape[:dim]), math.prod(out.shape[dim + 1 :])
    immediates = [outer, length, inner, count, 8 * count * has_rows, -length * allows_negative]
    return out.builder.emit(op, [out, source.as_dense(), index], immediates)


def _flatten_index(index: SymbolicTensor) -> SymbolicTensor:
    if index.type_code != "l":
        raise NotLowerableError
    if not index.array.flags.c_contiguous:
        index = index.builder.allocate(index.shape, torch.int64).assign(index)
    return SymbolicTensor(index.builder, index.array.reshape(-1))


def lower_gather(
    a: SymbolicTensor, dim: int, index: SymbolicTensor, sparse_grad: bool = False, allows_negative: bool = False
) -> SymbolicTensor:
    index = index.move_axes(dim, -1)
    gathered = a.builder.allocate(index.shape)
    return _emit_indexed(Op.GATHER, gathered, a.move_axes(dim, -1), index, -1, allows_negative).move_axes(-1, dim)


def lower_scatter(
    op: Op, a: SymbolicTensor, dim: int, index: SymbolicTensor, source: Any, allows_negative: bool = False
) -> SymbolicTensor:
    """`source` is a number or has the shape of `index`."""
    if not isinstance(source, SymbolicTensor):
        source = a.builder.allocate(index.shape).assign(source)
    if index.shape != source.shape or a.type_code != "f":
        raise NotLowerableError
    source, index, total = source.move_axes(dim, -1), index.move_axes(dim, -1), a.move_axes(dim, -1).clone()
    return _emit_indexed(op, total, source, index, -1, allows_negative).move_axes(-1, dim)


def lower_index_select(
    a: SymbolicTensor, dim: int, index: SymbolicTensor, allows_negative: bool = False
) -> SymbolicTensor:
    shape = list(a.shape)
    shape[dim] = index.array.size
    return _emit_indexed(Op.GATHER, a.builder.allocate(shape), a, _flatten_index(index), dim, allows_negative)


def lower_index_add(
    a: SymbolicTensor, dim: int, index: SymbolicTensor, source: SymbolicTensor, allows_negative: bool = False
) -> SymbolicTensor:
    return _emit_indexed(Op.SCATTER_ADD, a.clone(), source, _flatten_index(index), dim, allows_negative)


def lower_embedding_backward(
    out: SymbolicTensor,
    gradient: SymbolicTensor,
    index: SymbolicTensor,
    row_count: int,
    padding_index: int,
    is_scaled_by_frequency: bool,
) -> SymbolicTensor:
    if is_scaled_by_frequency:
        raise NotLowerableError
    _emit_indexed(Op.SCATTER_ADD, out.assign(0), gradient, _flatten_index(index), 0)
    if padding_index >= 0:
        out[padding_index,].assign(0)
    return out


def lower_index(a: SymbolicTensor, indices: Sequence[SymbolicTensor | None]) -> SymbolicTensor:
    """`a[:, ..., index]` or `a[rows, columns]`."""
    dim, first, columns = _parse_indices(a, indices)
    selected = lower_index_select(a, dim, first, allows_negative=True)
    if columns is None:
        return selected.reshape(*a.shape[:dim], *first.shape, *a.shape[dim + 1 :])
    return lower_gather(selected, 1, columns, allows_negative=True)[:, 0]


def lower_index_put(
    a: SymbolicTensor, indices: Sequence[SymbolicTensor | None], values: SymbolicTensor, accumulate: bool = False
) -> SymbolicTensor:
    """With `accumulate`, as in the backward pass of `lower_index`."""
    dim, first, columns = _parse_indices(a, indices)
    if not accumulate:
        raise NotLowerableError
    if columns is None:
        values = values.as_dense((*a.shape[:dim], *first.shape, *a.shape[dim + 1 :]))
    else:
        zeros = a.builder.allocate((*first.shape, *a.shape[1:])).assign(0)
        values = values.as_dense((*first.shape, *a.shape[2:]))[:, None]
        values = lower_scatter(Op.SCATTER_ADD, zeros, 1, columns, values, allows_negative=True)
    return lower_index_add(a, dim, first, values, allows_negative=True)


def _parse_indices(
    a: SymbolicTensor, indices: Sequence[SymbolicTensor | None]
) -> tuple[int, SymbolicTensor, SymbolicTensor | None]:
    """The first indexed axis, its index, and the second axis's index, if any, as `gather` takes it."""
    (dim, first), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not others:
        return dim, first, None
    second = others[0][1]
    is_pair = len(indices) == 2 and first.ndim == 1 and first.shape == second.shape
    if not is_pair or first.shape[0] * math.prod(a.shape[1:]) > _MAX_SELECTED_SIZE:
        raise NotLowerableError
    return dim, first, second[(slice(None), *[None] * (a.ndim - 1))].broadcast_to((*first.shape, 1, *a.shape[2:]))
