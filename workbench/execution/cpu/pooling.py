"""Lowering rules for 2-D pooling, as elementwise operations on a strided view for each offset in the window."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.execution.cpu.indexing import lower_scatter
from workbench.execution.cpu.instructions import Cast, Op
from workbench.execution.cpu.symbolic import NotLowerableError, SymbolicTensor

_MAX_WINDOW_SIZE = 64


class _Windows:
    """The windows of images [B, C, H, W] like `x`, for a result like `pooled`."""

    def __init__(
        self,
        x: SymbolicTensor,
        pooled: SymbolicTensor,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
    ) -> None:
        self._kernel, self._stride, self.padding = ((pair[0], pair[-1]) for pair in (kernel, stride or kernel, padding))
        self.size, self.channel_axis = math.prod(self._kernel), x.channel_axis
        if x.ndim != 4 or x.type_code != "f" or ceil_mode or self.size > _MAX_WINDOW_SIZE:
            raise NotLowerableError
        self._x, self._pooled_shape = x, pooled.shape[2:]

    def create_padded(self, value: float) -> SymbolicTensor:
        (count, channels, height, width), (top, left) = self._x.shape, self.padding
        shape = [count, height + 2 * top, width + 2 * left]
        shape.insert(self.channel_axis, channels)
        return self._x.builder.allocate(shape).assign(value).move_axes(self.channel_axis, 1)

    def crop(self, padded: SymbolicTensor) -> SymbolicTensor:
        (height, width), (top, left) = self._x.shape[2:], self.padding
        return padded[:, :, top : top + height, left : left + width]

    def pad(self, value: float) -> SymbolicTensor:
        if not any(self.padding):
            return self._x
        self.crop(padded := self.create_padded(value)).assign(self._x)
        return padded

    def iterate_views(self, padded: SymbolicTensor) -> Iterator[SymbolicTensor]:
        """Each has the result's shape, with the channels at `channel_axis`."""
        (height, width), (row_step, column_step) = self._pooled_shape, self._stride
        for row, column in np.ndindex(self._kernel):
            yield padded[:, :, row::row_step, column::column_step][:, :, :height, :width].move_axes(
                1, self.channel_axis
            )


def lower_max_pool(
    out: Any,
    x: SymbolicTensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[SymbolicTensor, None]:
    windows, pixel_count = _Windows(x, out[0], kernel, stride, padding, ceil_mode), math.prod(x.shape[2:])
    if set(dilation) != {1} or pixel_count > 2**24:  # the indices are computed in float32
        raise NotLowerableError
    pixel_indices = np.pad(
        np.arange(pixel_count).reshape(x.shape[2:]), [(size, size) for size in windows.padding], "edge"
    )
    index, *other_indices = windows.iterate_views(x.builder.get_constant(pixel_indices[None, None]))
    maximum, *other_values = (view.as_dense() for view in windows.iterate_views(windows.pad(-math.inf)))
    for values, indices in zip(other_values, other_indices, strict=True):
        index = (values > maximum).apply(Op.WHERE, x.builder.get_constant(indices.array), index)
        maximum = maximum.maximum(values)
    out[1].assign(index.move_axes(windows.channel_axis, 1), Cast.TO_INTEGER)
    return maximum.move_axes(windows.channel_axis, 1), None


def lower_max_pool_backward(gradient: SymbolicTensor, x: SymbolicTensor, *options: Any) -> SymbolicTensor:
    indices = options[-1]
    indices = SymbolicTensor(x.builder, indices.array.reshape(*indices.shape[:-2], -1))  # a view in either layout
    zeros = x.builder.allocate((*x.shape[:-2], x.shape[-2] * x.shape[-1])).assign(0)
    return lower_scatter(Op.SCATTER_ADD, zeros, -1, indices, gradient.reshape(*indices.shape))


def _create_average_windows(
    x: SymbolicTensor,
    pooled: SymbolicTensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> _Windows:
    windows = _Windows(x, pooled, kernel, stride, padding, ceil_mode)
    if divisor is not None or (any(windows.padding) and not counts_padding):
        raise NotLowerableError
    return windows


def lower_average_pool(out: SymbolicTensor, x: SymbolicTensor, *options: Any) -> SymbolicTensor:
    windows = _create_average_windows(x, out, *options)
    first, *others = windows.iterate_views(windows.pad(0))
    return (sum(others, first) / windows.size).move_axes(windows.channel_axis, 1)


def lower_average_pool_backward(gradient: SymbolicTensor, x: SymbolicTensor, *options: Any) -> SymbolicTensor:
    windows = _create_average_windows(x, gradient, *options)
    total, term = windows.create_padded(0), gradient.move_axes(1, windows.channel_axis) / windows.size
    for view in windows.iterate_views(total):
        view.assign(term, Cast.ADD)
    return windows.crop(total)


def get_adaptive_kernel(x: SymbolicTensor, pooled: SymbolicTensor) -> tuple[int, int]:
    """The kernel and stride of an adaptive pooling whose windows are all of one size."""
    (height, extra_rows), (width, extra_columns) = (divmod(x.shape[axis], pooled.shape[axis]) for axis in (-2, -1))
    if extra_rows or extra_columns:
        raise NotLowerableError
    return height, width
