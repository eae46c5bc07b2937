"""The interpreter's instructions other than matrix products. Each runs one of `part_count` parts."""

import math
from typing import Any

import numpy as np
from numba import types

from workbench.core.addresses import create_pointer_cast, floats, integers
from workbench.core.jit import helper, subroutine
from workbench.execution.cpu.gemm import Matrix, pack_matrix
from workbench.execution.cpu.instructions import ADDRESSES, IMMEDIATES, LOOP_COUNT, Cast, Op
from workbench.execution.cpu.microkernels import compute_sum, map_rows

_MIN_VECTOR_SUM_LENGTH = 8
_f = np.float32
_doubles, _bytes, _signed_bytes = map(create_pointer_cast, (types.float64, types.uint8, types.int8))


@helper
def _get_partition(count: int, part: int, part_count: int) -> tuple[int, int]:
    """The first index and the length of `part`."""
    first = count * part // part_count
    return first, count * (part + 1) // part_count - first


@helper
def _get_strides(row: Any, loop: int) -> tuple[int, int, int, int]:
    """Of the output and the three inputs."""
    first = IMMEDIATES + LOOP_COUNT + loop
    return row[first], row[first + LOOP_COUNT], row[first + 2 * LOOP_COUNT], row[first + 3 * LOOP_COUNT]


@helper
def _advance_addresses(addresses: Any, strides: Any, index: int) -> tuple[int, int, int, int]:
    out, a, b, c = addresses
    return out + index * strides[0], a + index * strides[1], b + index * strides[2], c + index * strides[3]


@subroutine
def run_loop_nest(row: Any, part: int, part_count: int) -> None:
    """A `COPY` or an elementwise instruction. The parts divide the outermost loop that is longer than 1."""
    loop = 0
    while loop < LOOP_COUNT - 1 and row[IMMEDIATES + loop] == 1:
        loop += 1
    first, count = (
        (0, row[IMMEDIATES + loop]) if part_count == 1 else _get_partition(row[IMMEDIATES + loop], part, part_count)
    )
    addresses = row[ADDRESSES], row[ADDRESSES + 1], row[ADDRESSES + 2], row[ADDRESSES + 3]
    addresses = _advance_addresses(addresses, _get_strides(row, loop), first)
    rows, columns = count if loop == 3 else row[IMMEDIATES + 3], count if loop == 4 else row[IMMEDIATES + 4]
    for i in range(count if loop == 0 else 1):
        for j in range(count if loop == 1 else row[IMMEDIATES + 1]):
            start = _advance_addresses(_advance_addresses(addresses, _get_strides(row, 0), i), _get_strides(row, 1), j)
            for k in range(count if loop == 2 else row[IMMEDIATES + 2]):
                _run_inner_loops(row, rows, columns, _advance_addresses(start, _get_strides(row, 2), k))


@subroutine
def _run_inner_loops(row: Any, rows: int, columns: int, addresses: Any) -> None:
    row_strides, strides, cast = _get_strides(row, 3), _get_strides(row, 4), row[IMMEDIATES + 3 * LOOP_COUNT]
    if row[0] != Op.COPY:
        map_rows(row[0], rows, columns, addresses, row_strides, strides)
    elif cast == Cast.TRANSPOSE:
        pack_matrix(addresses[0], row_strides[0], Matrix(addresses[1], row_strides[1], strides[1]), rows, columns)
    else:
        for i in range(rows):
            target, source, _, _ = _advance_addresses(addresses, row_strides, i)
            _copy_line(cast, columns, target, strides[0], source, strides[1])


@helper
def _copy_line(cast: int, count: int, target: int, target_stride: int, source: int, stride: int) -> None:
    if cast == Cast.FROM_BYTE and target_stride == 4 and stride == 1:
        for i in range(count):
            floats(target)[i] = _bytes(source)[i]
    elif cast == Cast.TO_BOOL and target_stride == 1 and stride == 4:
        for i in range(count):
            _bytes(target)[i] = floats(source)[i] != 0
    elif cast == Cast.FLOAT:
        for i in range(count):
            floats(target + i * target_stride)[0] = floats(source + i * stride)[0]
    else:
        for i in range(count):
            _convert_value(cast, target + i * target_stride, source + i * stride)


@helper
def _convert_value(cast: int, target: int, source: int) -> None:
    if cast == Cast.TO_BOOL:
        _bytes(target)[0] = floats(source)[0] != 0
    elif cast == Cast.ADD:
        floats(target)[0] += floats(source)[0]
    elif cast == Cast.FROM_BYTE:
        floats(target)[0] = _bytes(source)[0]
    elif cast == Cast.FROM_SIGNED_BYTE:
        floats(target)[0] = _signed_bytes(source)[0]
    elif cast == Cast.FROM_DOUBLE:
        floats(target)[0] = _doubles(source)[0]
    elif cast == Cast.FROM_INTEGER:
        floats(target)[0] = integers(source)[0]
    elif cast == Cast.TO_INTEGER:
        integers(target)[0] = floats(source)[0]
    elif cast == Cast.ADD_INTEGER:
        integers(target)[0] += integers(source)[0]
    else:
        integers(target)[0] = integers(source)[0]


@subroutine
def run_reduction(row: Any, part: int, part_count: int) -> None:
    """Immediates: outer, length and inner. A NaN counts as the largest value, as in torch."""
    op, length, inner = row[0], row[IMMEDIATES + 1], row[IMMEDIATES + 2]
    first, count = _get_partition(row[IMMEDIATES], part, part_count)
    for outer in range(first, first + count):
        out, source = floats(row[ADDRESSES] + 4 * outer * inner), row[ADDRESSES + 1] + 4 * outer * length * inner
        if op == Op.SUM and inner == 1 and length >= _MIN_VECTOR_SUM_LENGTH:
            out[0] = compute_sum(source, length)
        elif op == Op.SUM and inner == 1:
            total = _f(0)
            for k in range(length):
                total += floats(source)[k]
            out[0] = total
        elif op == Op.SUM:
            for i in range(inner):
                out[i] = 0
            for k in range(length):
                line = floats(source + 4 * k * inner)
                for i in range(inner):
                    out[i] += line[i]
        else:
            for i in range(inner):
                line = floats(source + 4 * i)
                maximum, has_nan = line[0], False
                for k in range(length):
                    value = line[k * inner]
                    maximum, has_nan = value if value > maximum else maximum, has_nan | (value != value)
                out[i] = np.nan if has_nan else maximum
                if op == Op.ARGMAX:
                    k = 0
                    while line[k * inner] == line[k * inner] and (has_nan or line[k * inner] != maximum):
                        k += 1
                    out[i] = k


@subroutine
def run_indexed(row: Any) -> bool:
    """A `GATHER` from [outer, length, inner] to [outer, count, inner], or the reverse. Returns False for a bad index.

    Immediates: outer, length, inner, count, the stride of the index's rows, and the lowest valid index.
    """
    op, length, inner, count = row[0], row[IMMEDIATES + 1], row[IMMEDIATES + 2], row[IMMEDIATES + 3]
    for outer in range(row[IMMEDIATES]):
        indices = integers(row[ADDRESSES + 2] + outer * row[IMMEDIATES + 4])
        for i in range(count):
            index = indices[i]
            if index < row[IMMEDIATES + 5] or index >= length:
                return False
            indexed, dense = outer * length + (index + length if index < 0 else index), outer * count + i
            out = floats(row[ADDRESSES] + 4 * inner * (dense if op == Op.GATHER else indexed))
            values = floats(row[ADDRESSES + 1] + 4 * inner * (indexed if op == Op.GATHER else dense))
            if inner == 1:
                out[0] = out[0] + values[0] if op == Op.SCATTER_ADD else values[0]
            elif op == Op.SCATTER_ADD:
                for k in range(inner):
                    out[k] += values[k]
            else:
                for k in range(inner):
                    out[k] = values[k]
    return True


@subroutine
def run_adam(row: Any, part: int, part_count: int) -> None:
    """torch's `_fused_adam_` on one parameter.

    Addresses: the weights, the gradient, the two moments, and (lr, the gradient's divisor, t, 1 - β₁, 1 - β₂, ε).
    """
    first, count = _get_partition(row[IMMEDIATES], part, part_count)
    weights, gradient = floats(row[ADDRESSES] + 4 * first), floats(row[ADDRESSES + 1] + 4 * first)
    means, squares = floats(row[ADDRESSES + 2] + 4 * first), floats(row[ADDRESSES + 3] + 4 * first)
    hyperparameters = floats(row[ADDRESSES + 4])
    scale, steps, first_rate, second_rate, epsilon = (
        _f(1) / hyperparameters[1],
        hyperparameters[2],
        hyperparameters[3],
        hyperparameters[4],
        hyperparameters[5],
    )
    size = _f(hyperparameters[0] / (1 - (1.0 - first_rate) ** np.float64(steps)))
    bias_correction = _f(1 / math.sqrt(1 - (1.0 - second_rate) ** np.float64(steps)))
    for i in range(count):
        gradient[i] = value = gradient[i] * scale
        mean = means[i] + first_rate * (value - means[i])
        square = squares[i] + second_rate * (value * value - squares[i])
        # The moments of a dead unit would decay into denormal numbers, which are slow.
        means[i] = mean = _f(0) if abs(mean) < _f(1e-30) else mean
        squares[i] = square = _f(0) if square < _f(1e-34) else square
        weights[i] -= size * mean / (math.sqrt(square) * bias_correction + epsilon)
