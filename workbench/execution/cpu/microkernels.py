"""The innermost loops of the instructions, as numba intrinsics.

A tile of a matrix product is given (out, its row stride, start, its row stride, epilogue, gate). It adds products to
`start`, applies the `Op` called `epilogue`, if any, while the sums are still in registers, and writes them to `out`.
`gate` is the second input of that `Op`, and has the layout of `out`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench.execution.cpu.formulas import FORMULAS, count_inputs
from workbench.execution.cpu.instructions import EPILOGUE_OPS, Op
from workbench.execution.cpu.vectors import FLOAT, INT64, LANE_COUNT, Variable, Vector, offset_address

WIDTH = 2 * LANE_COUNT
"""The columns of a dense tile. Six rows of them fill the vector registers."""
SPARSE_WIDTH, SPARSE_DEPTH = 4 * WIDTH, 64
BLOCK = 8
SCRATCH_BYTES = 100 << 10

_DOT_LANE_COUNT = 32
_EPILOGUE, _OPERANDS = types.UniTuple(types.intp, 6), types.UniTuple(types.intp, 4)


def _disable_unrolling(back_edge: Any) -> None:
    """Unrolled, the loops of all formulas would compile slowly and crowd the instruction cache."""
    module = back_edge.module
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [], str(len(module.metadata)))
    loop.operands = (loop, option)
    back_edge.set_metadata("llvm.loop", loop)


def _emit_line(builder: Any, op: Op, count: Any, addresses: list[Any], strides: list[Any]) -> None:
    """`op` on `count` elements. The last vector overlaps the others, and is computed first: `op` may be in place."""
    lane_count = 2 * LANE_COUNT if op >= Op.EXP else LANE_COUNT  # two registers hide a long formula's latency
    out, inputs, zero = addresses[0], [], cgutils.intp_t(0)
    for address, stride in list(zip(addresses, strides, strict=True))[1 : 1 + count_inputs(op)]:
        broadcast = Variable(Vector.load_scalar(builder, address, lane_count))
        inputs.append((builder.select(builder.icmp_signed("==", stride, zero), broadcast.address, address), stride))

    def load_inputs(index: Any, masked_count: Any = None) -> list[Vector]:
        return [
            Vector.load(builder, offset_address(builder, *pair, index), lane_count, masked_count) for pair in inputs
        ]

    last_index = builder.sub(count, cgutils.intp_t(lane_count))
    with builder.if_else(builder.icmp_signed("<", last_index, zero)) as (if_short, if_long):
        with if_short:
            FORMULAS[op](*load_inputs(0, count)).store(out, count)
        with if_long:
            last_result = FORMULAS[op](*load_inputs(last_index))
            with cgutils.for_range_slice(builder, zero, last_index, cgutils.intp_t(lane_count)) as (index, _):
                FORMULAS[op](*load_inputs(index)).store(offset_address(builder, out, 4, index))
            last_result.store(offset_address(builder, out, 4, last_index))


@intrinsic
def map_rows(
    typing_context: Any, op: Any, rows: Any, count: Any, addresses: Any, row_strides: Any, strides: Any
) -> Any:
    """The elementwise `op` on [rows, count]. The last three arguments have a value for the output and each input."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        addresses, row_strides, strides = (cgutils.unpack_tuple(builder, argument) for argument in arguments[3:])
        end = builder.append_basic_block()
        switch = builder.switch(arguments[0], end)
        for case in FORMULAS:
            switch.add_case(case.value, block := builder.append_basic_block())
            builder.position_at_end(block)
            with cgutils.for_range(builder, arguments[1]) as loop:
                lines = [
                    offset_address(builder, *pair, loop.index) for pair in zip(addresses, row_strides, strict=True)
                ]
                _emit_line(builder, case, arguments[2], lines, strides)
                last_block = builder.block
            _disable_unrolling(last_block.terminator)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(*[types.intp] * 3, *[_OPERANDS] * 3), generate


def _emit_sum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The sum of the elements of one dense vector, or of the products of two. The last argument is their length."""
    *addresses, count = arguments
    total = Variable(Vector(builder, ir.VectorType(FLOAT, _DOT_LANE_COUNT)(None)))

    def accumulate(index: Any, masked_count: Any = None) -> None:
        a, *b = (
            Vector.load(builder, offset_address(builder, address, 4, index), _DOT_LANE_COUNT, masked_count)
            for address in addresses
        )
        total.vector = a.multiply_add(b[0], total.vector) if b else a + total.vector

    remainder = builder.urem(count, step := cgutils.intp_t(_DOT_LANE_COUNT))
    with cgutils.for_range_slice(builder, count.type(0), end := builder.sub(count, remainder), step) as (index, _):
        accumulate(index)
    with builder.if_then(cgutils.is_not_null(builder, remainder)):
        accumulate(end, remainder)
    return total.vector.sum_lanes()


compute_sum = intrinsic(lambda typing_context, a, count: (types.float32(*[types.intp] * 2), _emit_sum))
compute_dot = intrinsic(lambda typing_context, a, b, count: (types.float32(*[types.intp] * 3), _emit_sum))


@contextmanager
def _accumulate_tile(builder: Any, arguments: Any, rows: int, width: int) -> Iterator[list[Variable]]:
    out, out_row, start, start_row, epilogue, gate = cgutils.unpack_tuple(builder, arguments)
    sums = [
        Variable(Vector.load(builder, offset_address(builder, start, start_row, row), width)) for row in range(rows)
    ]
    yield sums
    for op in EPILOGUE_OPS:
        with builder.if_then(builder.icmp_signed("==", epilogue, epilogue.type(op.value))):
            for row, total in enumerate(sums):
                addresses = [offset_address(builder, gate, out_row, row)] * (count_inputs(op) - 1)
                total.vector = FORMULAS[op](total.vector, *(Vector.load(builder, item, width) for item in addresses))
    for row, total in enumerate(sums):
        total.vector.store(offset_address(builder, out, out_row, row))


def _add_product(total: Variable, factor_address: Any, line: Vector) -> None:
    total.vector = Vector.load_scalar(line.builder, factor_address, line.lane_count).multiply_add(line, total.vector)


def _create_dense_tile(rows: int) -> Any:
    """For a[rows, depth] b[depth, WIDTH], given (a, its two strides, b, its row stride, depth)."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, a_row, a_step, b, b_step, depth = cgutils.unpack_tuple(builder, arguments[1])
        row_addresses = [offset_address(builder, a, a_row, row) for row in range(rows)]
        with _accumulate_tile(builder, arguments[0], rows, WIDTH) as sums, cgutils.for_range(builder, depth) as loop:
            line = Vector.load(builder, offset_address(builder, b, b_step, loop.index), WIDTH)
            for first, total in zip(row_addresses, sums, strict=True):
                _add_product(total, offset_address(builder, first, a_step, loop.index), line)

    return intrinsic(lambda typing_context, epilogue, factors: (types.void(_EPILOGUE, _EPILOGUE), generate))


tile_of_6, tile_of_4, tile_of_1 = map(_create_dense_tile, (6, 4, 1))


@intrinsic
def find_nonzeros(typing_context: Any, a: Any) -> Any:
    """A bit for each of `SPARSE_DEPTH` values."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(Vector.load(builder, arguments[0], SPARSE_DEPTH).differs(0).value, INT64)

    return types.int64(types.intp), generate


@intrinsic
def sparse_tile(typing_context: Any, epilogue: Any, a: Any, bits: Any, b: Any) -> Any:
    """For a[1, SPARSE_DEPTH] b[SPARSE_DEPTH, SPARSE_WIDTH], both dense, over the indices of a in `bits`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        remaining_bits = cgutils.alloca_once_value(builder, arguments[2])
        test, body, done = (builder.append_basic_block() for _ in range(3))
        with _accumulate_tile(builder, arguments[0], 1, SPARSE_WIDTH) as (total,):
            builder.branch(test)
            builder.position_at_end(test)
            bits = builder.load(remaining_bits)
            builder.cbranch(builder.icmp_unsigned("!=", bits, INT64(0)), body, done)
            builder.position_at_end(body)
            lane = builder.cttz(bits, cgutils.true_bit)
            builder.store(builder.and_(bits, builder.sub(bits, INT64(1))), remaining_bits)
            line = Vector.load(builder, offset_address(builder, arguments[3], 4 * SPARSE_WIDTH, lane), SPARSE_WIDTH)
            _add_product(total, offset_address(builder, arguments[1], 4, lane), line)
            builder.branch(test)
            builder.position_at_end(done)

    return types.void(_EPILOGUE, types.intp, types.int64, types.intp), generate


@intrinsic
def transpose_block(typing_context: Any, target: Any, target_row: Any, source: Any, source_row: Any) -> Any:
    """8 x 8 values, by interleaving the upper and lower rows three times."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (target, target_row, source, source_row), half = arguments, BLOCK // 2
        orders = [[first + lane // 2 + BLOCK * (lane % 2) for lane in range(BLOCK)] for first in (0, half)]
        rows = [Vector.load(builder, offset_address(builder, source, source_row, row), BLOCK) for row in range(BLOCK)]
        for _ in range(3):
            rows = [rows[row].shuffle(rows[row + half], order) for row in range(half) for order in orders]
        for row, values in enumerate(rows):
            values.store(offset_address(builder, target, target_row, row))

    return types.void(*[types.intp] * 4), generate


@intrinsic
def get_scratch_address(typing_context: Any) -> Any:
    """The address of `SCRATCH_BYTES` on this thread's stack."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            buffer = builder.alloca(ir.ArrayType(ir.IntType(8), SCRATCH_BYTES))
        buffer.align = 64
        return builder.ptrtoint(buffer, cgutils.intp_t)

    return types.intp(), generate
