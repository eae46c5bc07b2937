"""Symbolic tensors, whose arithmetic emits instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from workbench.execution.cpu.formulas import MIN_EXPONENT
from workbench.execution.cpu.gemm import MAX_NARROW_WIDTH
from workbench.execution.cpu.instructions import LOOP_COUNT, Cast, Instruction, Op
from workbench.execution.cpu.loop_nests import LoopNest

_CASTS = {
    ("f", "f"): Cast.FLOAT,
    ("l", "l"): Cast.INTEGER,
    ("d", "f"): Cast.FROM_DOUBLE,
    ("l", "f"): Cast.FROM_INTEGER,
    ("?", "f"): Cast.FROM_BYTE,
    ("B", "f"): Cast.FROM_BYTE,
    ("b", "f"): Cast.FROM_SIGNED_BYTE,
    ("f", "?"): Cast.TO_BOOL,
}
_TRANSCENDENTAL_COST = 3
_MIN_SPLIT_SIZE, _SPLIT_COUNT, _SPLIT_WIDTH = 16_384, 8, 64  # of a sum whose partial sums the threads can share
_SPLIT_DEPTH, _MAX_SPLIT_OUTPUT_SIZE = 256, 16_384  # of a matrix product, likewise


class NotLowerableError(Exception):
    """The interpreter has no instruction for this operator, so torch runs it."""


class IRBuilder:
    """The emitted instructions, and the memory that they reference."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.allocations: list[torch.UntypedStorage] = []
        """The storages allocated during the capture. They are kept alive, so that no address is reused."""
        self.constants: dict[tuple[str, bytes], np.ndarray] = {}
        self._last_elementwise: tuple[Any, ...] = (None,)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> SymbolicTensor:
        tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        self.allocations.append(tensor.untyped_storage())
        return SymbolicTensor(self, tensor.numpy())

    def get_constant(self, values: Any, dtype: Any = np.float32) -> SymbolicTensor:
        """`values` is a number or an array."""
        array = np.array(values, dtype, order="C")
        array = self.constants.setdefault((array.dtype.char, array.tobytes()), array).reshape(array.shape)
        return SymbolicTensor(self, array)

    def emit(
        self, op: Op, operands: Sequence[SymbolicTensor], immediates: Sequence[int], cost: int = 0
    ) -> SymbolicTensor:
        """Returns the first operand, which is the output."""
        addresses = [operand.address for operand in operands]
        self.instructions.append(Instruction(op, addresses, list(immediates), operands[0].array.size, cost))
        return operands[0]

    def emit_elementwise(
        self, op: Op, *inputs: SymbolicTensor | float, out: SymbolicTensor | None = None
    ) -> SymbolicTensor:
        """With broadcasting. `out` must be float32, and may overlap an input only by being the same view."""
        operands = [
            (x if x.type_code == "f" else x.as_dense()) if isinstance(x, SymbolicTensor) else self.get_constant(x)
            for x in inputs
        ]
        shapes = {operand.shape for operand in operands} - {()} or {()}
        target = out or self.allocate(shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))
        if not (nest := LoopNest(target.array, *(x.array for x in operands))).is_vectorizable:
            if not target.is_dense:
                return target.assign(self.emit_elementwise(op, *operands))
            operands = [x if x.array.size == 1 else x.as_dense(target.shape) for x in operands]
            nest = LoopNest(target.array, *(x.array for x in operands))
        cost = target.array.size * (_TRANSCENDENTAL_COST if op >= Op.EXP else 1)
        self.emit(op, [target, *operands], nest.encode(), cost)
        self._last_elementwise = (None,) if out else (target, self.instructions[-1], op, *operands)
        return target

    def store_result(self, target: SymbolicTensor, value: SymbolicTensor | float) -> None:
        """`target.assign(value)` as the last use of `value`, which the last instruction can then write to `target`."""
        (result, *call), self._last_elementwise = self._last_elementwise, (None,)
        if value is result and self.instructions[-1:] == call[:1] and target.type_code == "f":
            self.instructions.pop()
            self.emit_elementwise(*call[1:], out=target)
        else:
            target.assign(value)


def _create_operator(op: Op, is_swapped: bool = False) -> Any:
    return lambda self, other: self.builder.emit_elementwise(op, *((other, self) if is_swapped else (self, other)))


class SymbolicTensor:
    """A view of memory. `array` gives its address, shape and strides; its values are undefined."""

    __add__ = __radd__ = _create_operator(Op.ADD)
    __mul__ = __rmul__ = _create_operator(Op.MULTIPLY)
    __sub__, __rsub__ = _create_operator(Op.SUBTRACT), _create_operator(Op.SUBTRACT, is_swapped=True)
    __truediv__, __rtruediv__ = _create_operator(Op.DIVIDE), _create_operator(Op.DIVIDE, is_swapped=True)
    __lt__, __gt__ = _create_operator(Op.LESS), _create_operator(Op.LESS, is_swapped=True)
    __le__, __ge__ = _create_operator(Op.LESS_EQUAL), _create_operator(Op.LESS_EQUAL, is_swapped=True)
    equals, minimum, maximum = _create_operator(Op.EQUAL), _create_operator(Op.MINIMUM), _create_operator(Op.MAXIMUM)

    def __init__(self, builder: IRBuilder, array: np.ndarray) -> None:
        self.builder, self.array, self.shape, self.ndim = builder, array, array.shape, array.ndim
        self.type_code = "l" if array.dtype == np.int64 else array.dtype.char
        self.address: int = array.__array_interface__["data"][0]

    def __neg__(self) -> SymbolicTensor:
        return self * -1

    def __abs__(self) -> SymbolicTensor:
        return self.apply(Op.ABS)

    def __getitem__(self, index: tuple[Any, ...]) -> SymbolicTensor:
        return SymbolicTensor(self.builder, self.array[(*index, ...)])

    def apply(self, op: Op, *others: SymbolicTensor | float) -> SymbolicTensor:
        return self.builder.emit_elementwise(op, self, *others)

    def exp(self, floor: int = MIN_EXPONENT) -> SymbolicTensor:
        """0 below the `floor`."""
        return self.apply(Op.EXP, floor)

    def multiply_add(
        self, factor: SymbolicTensor | float | None, term: SymbolicTensor | float | None
    ) -> SymbolicTensor:
        """Either argument may be None, as a layer's weight and bias may."""
        if factor is None:
            return self if term is None else self + term
        return self * factor if term is None else self.apply(Op.MULTIPLY_ADD, factor, term)

    def move_axes(self, source: Any, destination: Any) -> SymbolicTensor:
        return SymbolicTensor(self.builder, np.moveaxis(self.array, source, destination))

    def reshape(self, *shape: int) -> SymbolicTensor:
        return SymbolicTensor(self.builder, self.as_dense().array.reshape(shape))

    def broadcast_to(self, shape: Sequence[int]) -> SymbolicTensor:
        return SymbolicTensor(self.builder, np.broadcast_to(self.array, shape))

    def clone(self) -> SymbolicTensor:
        """A dense float32 copy."""
        return self.builder.allocate(self.shape).assign(self)

    @property
    def channel_axis(self) -> int:
        """Of [B, C, ...] in memory order: the last axis for a channels-last layout, and otherwise 1."""
        return self.ndim - 1 if self.array.strides[1] == self.array.itemsize and self.shape[1] > 1 else 1

    def as_matrix(self, axes: int) -> SymbolicTensor:
        """As a matrix whose columns are the last `axes` axes."""
        return self.reshape(-1, math.prod(self.shape[-axes:]))

    @property
    def is_dense(self) -> bool:
        return self.type_code == "f" and self.array.flags.c_contiguous

    def as_dense(self, shape: Sequence[int] | None = None) -> SymbolicTensor:
        """As contiguous float32, broadcast to `shape`."""
        shape = self.shape if shape is None else shape
        if self.is_dense and self.array.size == math.prod(shape):
            return self if self.shape == shape else SymbolicTensor(self.builder, self.array.reshape(shape))
        return self.builder.allocate(shape).assign(self)

    def assign(self, source: SymbolicTensor | float, cast: Cast | None = None) -> SymbolicTensor:
        """Copy `source` here, with broadcasting. Only a given `cast` turns floats into integers."""
        if not isinstance(source, SymbolicTensor):
            is_integer = type(source) is int and self.type_code == "l"
            source = self.builder.get_constant(source, np.int64 if is_integer else np.float32)
        if source.type_code == self.type_code == "?":
            source = source.as_dense()
        if (cast := cast or _CASTS.get((source.type_code, self.type_code))) is None:
            raise NotLowerableError
        nest, cost = LoopNest(self.array, source.array), self.array.size
        if cast in (Cast.ADD, Cast.ADD_INTEGER):
            cost *= nest.has_disjoint_parts
        elif source.address == self.address and all(loop[1] == loop[2] for loop in nest.loops):
            return self
        if cast is Cast.FLOAT and nest.is_vectorizable:
            return self.builder.emit(Op.IDENTITY, [self, source], nest.encode(), cost)
        if cast is Cast.ADD and nest.is_vectorizable:
            return self.builder.emit(
                Op.ADD, [self, self, source], LoopNest(self.array, self.array, source.array).encode(), cost
            )
        if len(nest.loops) > LOOP_COUNT:
            raise NotLowerableError
        if cast is Cast.FLOAT and nest.arrange_as_transposition():
            cast = Cast.TRANSPOSE
        elif nest.lengthen_inner_loop() and cast in (Cast.ADD, Cast.ADD_INTEGER):
            cost = 0
        return self.builder.emit(Op.COPY, [self, source], [*nest.encode(), cast.value], cost)

    def reduce(self, op: Op, dims: int | Sequence[int] | None = None) -> SymbolicTensor:
        """Over `dims`, or all of them, which stay with a length of 1."""
        requested_dims = [dims] if isinstance(dims, int) else dims or range(self.ndim)
        axes = sorted(dim % self.ndim for dim in requested_dims) if self.ndim else []
        if axes and axes[-1] - axes[0] >= len(axes):  # not adjacent
            return self.reduce(op, axes[1:]).reduce(op, axes[0])
        shape = [1 if axis in axes else length for axis, length in enumerate(self.shape)]
        inner = math.prod(self.shape[axes[-1] + 1 :]) if axes else 1
        outer, length, source = math.prod(shape) // inner, self.array.size // math.prod(shape), self
        if op is Op.ARGMAX and length > 2**24:  # it counts in float32
            raise NotLowerableError
        if op is Op.SUM and outer == 1 and self.array.size >= _MIN_SPLIT_SIZE and length >= _SPLIT_COUNT**2:
            part_count = math.gcd(length, _SPLIT_COUNT)
            width = inner * math.gcd(length // part_count, max(1, _SPLIT_WIDTH // inner))
            source = self.reshape(part_count, -1, width)._reduce_middle_axis(op)
        return source.reshape(outer, -1, inner)._reduce_middle_axis(op).reshape(*shape)

    def _reduce_middle_axis(self, op: Op) -> SymbolicTensor:
        outer, length, inner = self.shape
        if length == 1 and op is not Op.ARGMAX:
            return self
        out = self.builder.allocate((outer, 1, inner))
        return self.builder.emit(op, [out, self], self.shape, self.array.size * (outer > 1))

    def sum(self, dims: int | Sequence[int] | None = None) -> SymbolicTensor:
        return self.reduce(Op.SUM, dims)

    def mean(self, dims: int | Sequence[int] | None = None) -> SymbolicTensor:
        total = self.sum(dims)
        return total / (self.array.size // total.array.size)

    def matmul(
        self, other: SymbolicTensor, start: SymbolicTensor | None = None, out: SymbolicTensor | None = None
    ) -> SymbolicTensor:
        """`start` plus the product of matrices [M, K] and [K, N], or of stacks [E, ...] of them."""
        if self.type_code != "f":
            raise NotLowerableError
        shape = (*self.shape[:-1], other.shape[-1])
        by_columns = self.array.strides[-1] != 4 == self.array.strides[-2]
        if start is out is None and shape[-1] <= MAX_NARROW_WIDTH < shape[-2] and by_columns:
            multiply = SymbolicTensor.matmul_in_parts if len(shape) == 2 else SymbolicTensor.matmul
            return multiply(other.move_axes(-1, -2), self.move_axes(-1, -2)).move_axes(-1, -2)
        is_weight_gradient = by_columns and len(shape) == 2 and math.prod(shape) <= _MAX_SPLIT_OUTPUT_SIZE
        if is_weight_gradient and self.shape[1] >= 2 * _SPLIT_DEPTH:
            total = self.matmul_in_parts(other)
            return total if start is out is None else self.builder.emit_elementwise(Op.ADD, total, start or 0, out=out)
        if start is None:
            start = self.builder.get_constant(np.zeros(shape[-1]))
        elif start.shape[-1:] != shape[-1:] or not start.is_dense:
            start = start.as_dense(shape)
        a, b, first = (
            x[None] if len(shape) == 2 else x for x in (self.array, other.array, np.broadcast_to(start.array, shape))
        )
        sizes = (*first.shape, a.shape[2])
        immediates = [0, *sizes, *a.strides, *b.strides, *first.strides[:2]]
        cost = math.prod(sizes) // 8 + first.size + a.size // 2
        return self.builder.emit(Op.MATMUL, [out or self.builder.allocate(shape), self, other, start], immediates, cost)

    def matmul_in_parts(self, other: SymbolicTensor) -> SymbolicTensor:
        """[M, K] times [K, N] as a sum of products over ranges of K, whose number does not depend on the threads.

        Where K is the batch, each thread then reads the rows that it has computed itself.
        """
        (rows, length), columns = self.shape, other.shape[1]
        if not (part_count := min(_SPLIT_COUNT, length // (2 * _SPLIT_DEPTH) * 2)):
            return self.matmul(other)
        end = length - length % part_count
        a = SymbolicTensor(self.builder, self.array[:, :end].reshape(rows, part_count, -1))
        b = SymbolicTensor(self.builder, other.array[:end].reshape(part_count, -1, columns))
        total = a.move_axes(1, 0).matmul(b).sum(0)[0,]
        return total if end == length else self[:, end:].matmul(other[end:,], total)
