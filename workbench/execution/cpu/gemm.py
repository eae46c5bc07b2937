"""Matrix products for the interpreter.

At the sizes of small networks a call into BLAS, and the passes over memory around it, cost as much as the sums.
The scheme is that of Goto and van de Geijn (2008): copy a narrow panel of b, and run tiles of a's rows over it.
After a ReLU half or more of a is zero, and then those terms are skipped. Each sum is taken in the same order
however the work is divided and whatever is skipped, so neither changes a result.
"""

import sys
from typing import Any, NamedTuple

from workbench.core.addresses import copy_bytes, floats, integers, prefetch
from workbench.core.jit import helper, subroutine, variable
from workbench.execution.cpu.instructions import ADDRESSES, IMMEDIATES
from workbench.execution.cpu.microkernels import (
    BLOCK,
    SPARSE_DEPTH,
    SPARSE_WIDTH,
    WIDTH,
    compute_dot,
    find_nonzeros,
    get_scratch_address,
    sparse_tile,
    tile_of_1,
    tile_of_4,
    tile_of_6,
    transpose_block,
)

HAS_MATRIX_HARDWARE = sys.platform == "darwin"
"""Only Apple's BLAS can use it, so there all but small products are left to torch."""
MAX_NARROW_WIDTH = 4
"""Up to this many columns, dot products beat a panel that is mostly padding."""
_ROWS = _DEPTH = 256
_SPARE_OFFSET = 32 << 10  # in the scratch memory, the panel lies before it
_SAMPLE_COUNT, _MAX_NONZERO_COUNT = 64, 46


class Matrix(NamedTuple):
    address: int
    row: int
    column: int


@subroutine
def run_matmul(row: Any, part: int, part_count: int) -> None:
    """One part of out[E, M, N] = start + a[E, M, K] b[E, K, N].

    Addresses: out, a, b, start (dense along N) and the tiles' gate.
    Immediates: the epilogue's `Op` (only if N is a multiple of `WIDTH`), E, M, N, K, then the strides of a, b, start.
    """
    members, height, width, scratch_address = (
        row[IMMEDIATES + 1],
        row[IMMEDIATES + 2],
        row[IMMEDIATES + 3],
        get_scratch_address(),
    )
    first, last, left, columns = (
        members * height * part // part_count,
        members * height * (part + 1) // part_count,
        0,
        width,
    )
    if width > members * height and width % (SPARSE_WIDTH * part_count) == 0:  # or each part would copy all of b
        first, last, left, columns = 0, members * height, width * part // part_count, width // part_count
    while first < last:
        member, top = divmod(first, height)
        rows = min(last - first, height - top, _ROWS)
        out = Matrix(row[ADDRESSES] + 4 * width * height * member, 4 * width, 4)
        a = Matrix(row[ADDRESSES + 1] + member * row[IMMEDIATES + 5], row[IMMEDIATES + 6], row[IMMEDIATES + 7])
        b = Matrix(row[ADDRESSES + 2] + member * row[IMMEDIATES + 8], row[IMMEDIATES + 9], row[IMMEDIATES + 10])
        start = Matrix(row[ADDRESSES + 3] + member * row[IMMEDIATES + 11], row[IMMEDIATES + 12], 4)
        sums = (
            _slice_matrix(out, top, left),
            _slice_matrix(start, top, left),
            row[IMMEDIATES],
            row[ADDRESSES + 4] - row[ADDRESSES],
        )
        _multiply_block(
            sums,
            _slice_matrix(a, top, 0),
            _slice_matrix(b, 0, left),
            rows,
            columns,
            row[IMMEDIATES + 4],
            scratch_address,
        )
        first += rows


@helper
def _multiply_block(
    block_sums: Any, a: Matrix, b: Matrix, rows: int, width: int, length: int, scratch_address: int
) -> None:
    """`block_sums` is out, start, the epilogue's `Op`, and the distance from out to the gate."""
    sparse = width % SPARSE_WIDTH == 0 and length >= SPARSE_DEPTH and _is_sparse(a, rows, length)
    step = SPARSE_DEPTH if sparse else _DEPTH
    for begin in range(0, length, step):
        depth, left, right = min(step, length - begin), _slice_matrix(a, 0, begin), _slice_matrix(b, begin, 0)
        sums = (
            block_sums[0],
            block_sums[0] if begin else block_sums[1],
            block_sums[2] if begin + depth == length else 0,
            block_sums[3],
        )
        if sparse and depth == SPARSE_DEPTH:
            _multiply_sparse(sums, left, right, rows, width, scratch_address)
        elif width <= MAX_NARROW_WIDTH and a.column == 4:
            _multiply_narrow(sums, left, right, rows, width, depth, scratch_address)
        else:
            _multiply_dense(sums, left, right, rows, width, depth, scratch_address)


@helper
def _slice_matrix(matrix: Matrix, row: int, column: int) -> Matrix:
    return Matrix(matrix.address + row * matrix.row + column * matrix.column, matrix.row, matrix.column)


@helper
def _get_pointer(matrix: Matrix, row: int, column: int) -> Any:
    return floats(_slice_matrix(matrix, row, column).address)


@helper
def _get_epilogue(sums: Any, row: int, column: int) -> tuple[int, ...]:
    out, start = _slice_matrix(sums[0], row, column), _slice_matrix(sums[1], row, column)
    return out.address, out.row, start.address, start.row, sums[2], out.address + sums[3]


@helper
def _is_sparse(a: Matrix, rows: int, length: int) -> bool:
    nonzero_count = 0
    for i in range(_SAMPLE_COUNT if rows >= 16 else 0):
        nonzero_count += _get_pointer(a, i % 16, i * length // _SAMPLE_COUNT)[0] != 0
    return rows >= 16 and nonzero_count <= _MAX_NONZERO_COUNT


@subroutine
def pack_matrix(target: int, line: int, source: Matrix, rows: int, columns: int) -> None:
    """Copy a matrix to rows that are `line` bytes apart."""
    packed_rows = packed_columns = 0
    if source.column == 4 and columns % WIDTH == 0:
        packed_rows, packed_columns = rows, columns
        for row in range(rows):
            for i in range(0, 4 * columns, 4 * WIDTH):
                copy_bytes(target + row * line + i, source.address + row * source.row + i, 4 * WIDTH)
    elif source.row == 4:
        packed_rows, packed_columns = rows - rows % BLOCK, columns - columns % BLOCK
        for column in range(0, packed_columns, BLOCK):
            for row in range(0, packed_rows, BLOCK):
                transpose_block(
                    target + row * line + 4 * column, line, _slice_matrix(source, row, column).address, source.column
                )
    for row in range(packed_rows if packed_columns == columns else 0, rows):
        for column in range(packed_columns if row < packed_rows else 0, columns):
            floats(target + row * line)[column] = _get_pointer(source, row, column)[0]


@helper
def _multiply_narrow(sums: Any, a: Matrix, b: Matrix, rows: int, width: int, depth: int, scratch_address: int) -> None:
    for column in range(width):
        line = _slice_matrix(b, 0, column).address
        if b.row != 4:
            pack_matrix(scratch_address, 0, Matrix(line, 0, b.row), variable(1), depth)
            line = scratch_address
        for row in range(rows):
            total = compute_dot(a.address + row * a.row, line, depth)
            _get_pointer(sums[0], row, column)[0] = _get_pointer(sums[1], row, column)[0] + total


@helper
def _multiply_dense(sums: Any, a: Matrix, b: Matrix, rows: int, width: int, depth: int, scratch_address: int) -> None:
    spare = Matrix(scratch_address + _SPARE_OFFSET, 4 * WIDTH, 4)
    for column in range(0, width, WIDTH):
        columns, panel = min(WIDTH, width - column), _slice_matrix(b, 0, column)
        if columns < WIDTH:  # what lies in the padding is never read back, but might be slow to multiply
            for i in range(depth * WIDTH):
                floats(scratch_address)[i] = 0
        if rows > 6 or columns < WIDTH or b.column != 4:
            pack_matrix(scratch_address, spare.row, panel, depth, columns)
            panel = Matrix(scratch_address, spare.row, 4)
        row = 0
        while row < rows:
            count = 6 if rows - row >= 6 and rows - row != 8 else 4 if rows - row >= 4 else 1
            epilogue = _get_epilogue(sums, row, column)
            if columns < WIDTH:
                pack_matrix(spare.address, spare.row, _slice_matrix(sums[1], row, column), count, columns)
                epilogue = (spare.address, spare.row, spare.address, spare.row, 0, 0)
            factors = (_slice_matrix(a, row, 0).address, a.row, a.column, panel.address, panel.row, depth)
            if count == 6:
                tile_of_6(epilogue, factors)
            elif count == 4:
                tile_of_4(epilogue, factors)
            else:
                tile_of_1(epilogue, factors)
            if columns < WIDTH:
                pack_matrix(_slice_matrix(sums[0], row, column).address, sums[0].row, spare, count, columns)
            row += count


@helper
def _multiply_sparse(sums: Any, a: Matrix, b: Matrix, rows: int, width: int, scratch_address: int) -> None:
    depth, columns = variable(SPARSE_DEPTH), variable(SPARSE_WIDTH)
    bits, copy = integers(scratch_address + _SPARE_OFFSET), scratch_address + _SPARE_OFFSET + 8 * _ROWS
    if a.column != 4:
        pack_matrix(copy, 4 * depth, a, rows, depth)
        a = Matrix(copy, 4 * depth, 4)
    for row in range(rows):
        bits[row] = find_nonzeros(a.address + row * a.row)
    for column in range(0, width, columns):
        pack_matrix(scratch_address, 4 * columns, _slice_matrix(b, 0, column), depth, columns)
        for row in range(rows):
            epilogue = _get_epilogue(sums, row, column)
            for i in range(0, 4 * SPARSE_WIDTH, 64):
                prefetch(epilogue[0] + 2 * epilogue[1] + i)
            sparse_tile(epilogue, a.address + row * a.row, bits[row], scratch_address)
