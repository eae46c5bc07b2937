"""2-D convolutions as products of each image's patches with the filters, a few images at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.lib.stride_tricks import sliding_window_view

from workbench.execution.cpu import gemm
from workbench.execution.cpu.instructions import Cast
from workbench.execution.cpu.symbolic import NotLowerableError, SymbolicTensor

_MAX_CHUNK_SIZE = 100_000  # at a time, so that they stay in the cache


def lower_convolution(
    out: SymbolicTensor, x: SymbolicTensor, weight: SymbolicTensor, bias: SymbolicTensor | None, *options: Any
) -> SymbolicTensor:
    windows = _view_windows(_pad_input(x, weight, *options), weight, options[0])
    result, filters = x.builder.allocate(out.move_axes(1, -1).shape), _as_matrix(weight)
    for images, patches in _iterate_chunks(windows):
        patches.assign(windows[images]).as_matrix(3).matmul(filters, bias, result[images].as_matrix(1))
    return result.move_axes(-1, 1)


def lower_convolution_backward(
    out: Any, gradient: SymbolicTensor, x: SymbolicTensor, weight: SymbolicTensor, sizes: Any, *options: Any
) -> tuple[Any, ...]:
    padded, gradient = _pad_input(x, weight, *options[:-1]), gradient.move_axes(1, -1).as_dense()
    (top, left), output_mask = options[1], options[-1]
    windows, filters = _view_windows(padded, weight, options[0]), _as_matrix(weight)
    input_gradient = weight_gradient = None
    if output_mask[1]:
        total = x.builder.allocate(filters.shape).assign(0)
        for images, patches in _iterate_chunks(windows):
            columns = patches.assign(windows[images]).as_matrix(3).move_axes(0, 1)
            columns.matmul(gradient[images].as_matrix(1), total, total)
        weight_gradient = total.reshape(*weight.shape[2:], weight.shape[1], -1).move_axes((3, 2), (0, 1))
    if output_mask[0]:
        total = x.builder.allocate(padded.shape).assign(0)
        for images, patches in _iterate_chunks(windows):
            gradient[images].as_matrix(1).matmul(filters.move_axes(0, 1), None, patches.as_matrix(3))
            _view_windows(total, weight, options[0])[images].assign(patches, Cast.ADD)
        input_gradient = total[:, top : top + x.shape[2], left : left + x.shape[3]].move_axes(-1, 1)
    return input_gradient, weight_gradient, gradient.sum((0, 1, 2)) if output_mask[2] else None


def _pad_input(
    x: SymbolicTensor,
    weight: SymbolicTensor,
    stride: Any,
    padding: Sequence[int],
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> SymbolicTensor:
    """[B, H, W, C]"""
    is_supported = (
        x.ndim == 4 and len(stride) == len(padding) == 2 and set(dilation) == {1} and not transposed and groups == 1
    )
    if not is_supported or x.type_code != "f" or gemm.HAS_MATRIX_HARDWARE:
        raise NotLowerableError
    (count, channels, height, width), (top, left) = x.shape, padding
    if not top and not left:
        return x.move_axes(1, -1).as_dense()
    padded = x.builder.allocate((count, height + 2 * top, width + 2 * left, channels)).assign(0)
    padded[:, top : top + height, left : left + width].assign(x.move_axes(1, -1))
    return padded


def _view_windows(images: SymbolicTensor, weight: SymbolicTensor, stride: Sequence[int]) -> SymbolicTensor:
    """[B, rows, columns, kernel rows, kernel columns, C], as a view."""
    view = sliding_window_view(images.array, weight.shape[2:], (1, 2))
    return SymbolicTensor(images.builder, view[:, :: stride[0], :: stride[1]]).move_axes(3, -1)


def _as_matrix(weight: SymbolicTensor) -> SymbolicTensor:
    """[kernel rows x kernel columns x C, filters]"""
    return weight.move_axes((0, 1), (3, 2)).as_matrix(1)


def _iterate_chunks(windows: SymbolicTensor) -> Iterator[tuple[tuple[slice], SymbolicTensor]]:
    """Slices of the batch, each with a buffer for its patches."""
    count = windows.shape[0]
    step = min(count, max(1, _MAX_CHUNK_SIZE // math.prod(windows.shape[1:])))
    buffer = windows.builder.allocate((step, *windows.shape[1:]))
    for first in range(0, count, step):
        yield (slice(first, first + step),), buffer[(slice(min(step, count - first)),)]
