"""Arithmetic on LLVM's portable vectors, which numba has no syntax for. Each operation emits LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

LANE_COUNT = 16 if binding.get_host_cpu_features().get("avx512f") else 8
"""The float32 values in a vector register."""
FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def offset_address(builder: Any, address: Any, stride: Any, index: Any) -> Any:
    """`address + stride * index`, where the last two may be Python integers."""
    stride, index = (cgutils.intp_t(operand) if isinstance(operand, int) else operand for operand in (stride, index))
    return builder.add(address, builder.mul(stride, index))


def _create_operator(float_name: str, integer_name: str = "") -> Any:
    def apply_operator(self: Vector, other: Vector | float) -> Vector:
        name = float_name if self.value.type.element == FLOAT else integer_name
        return Vector(self.builder, getattr(self.builder, name)(self.value, self.convert(other).value))

    return apply_operator


def _create_comparison(symbol: str) -> Any:
    def compare(self: Vector, other: Vector | float) -> Vector:
        method = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return Vector(self.builder, method(symbol, self.value, self.convert(other).value))

    return compare


class Vector:
    """Lanes of float32, int32 or booleans. LLVM does not reassociate or contract these operations, so a lane's result
    is the same for any `lane_count`.
    """

    __add__ = __radd__ = _create_operator("fadd", "add")
    __mul__ = __rmul__ = _create_operator("fmul")
    __sub__, __truediv__ = _create_operator("fsub", "sub"), _create_operator("fdiv")
    __lshift__, __rshift__ = _create_operator("", "shl"), _create_operator("", "ashr")
    __or__ = _create_operator("", "or_")
    __lt__, __le__, __gt__, equals, differs = map(_create_comparison, ("<", "<=", ">", "==", "!="))

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.lane_count = builder, value, value.type.count

    @staticmethod
    def load(builder: Any, address: Any, lane_count: int, count: Any = None) -> Vector:
        """With a `count`, only that many lanes are read, and the others are 0."""
        zeros = Vector(builder, ir.VectorType(FLOAT, lane_count)(None))
        pointer = zeros._cast_address(address)
        if count is None:
            return Vector(builder, builder.load(pointer, align=4))
        return Vector(builder, zeros._call("masked.load", [pointer, INT32(4), zeros._mask(count), zeros.value], ".p0"))

    @staticmethod
    def load_scalar(builder: Any, address: Any, lane_count: int) -> Vector:
        """The float at `address` in each lane."""
        return Vector(
            builder, _broadcast(builder, builder.load(builder.inttoptr(address, FLOAT.as_pointer())), lane_count)
        )

    def store(self, address: Any, count: Any = None) -> None:
        """With a `count`, only that many lanes are written."""
        pointer = self._cast_address(address)
        if count is None:
            self.builder.store(self.value, pointer, align=4)
        else:
            self._call("masked.store", [self.value, pointer, INT32(4), self._mask(count)], ".p0", ir.VoidType())

    def __rsub__(self, other: float) -> Vector:
        return self.convert(other) - self

    def __rtruediv__(self, other: float) -> Vector:
        return self.convert(other) / self

    def convert(self, other: Vector | float) -> Vector:
        """`other` as a vector of this type."""
        return other if isinstance(other, Vector) else Vector(self.builder, self.value.type([other] * self.lane_count))

    def cast(self, instruction: str, element_type: Any) -> Vector:
        """`instruction` is one of LLVM's conversions, such as "bitcast"."""
        vector_type = ir.VectorType(element_type, self.lane_count)
        return Vector(self.builder, getattr(self.builder, instruction)(self.value, vector_type))

    def select(self, if_true: Vector | float, if_false: Vector | float) -> Vector:
        floats = Vector(self.builder, ir.VectorType(FLOAT, self.lane_count)(None))
        choices = floats.convert(if_true).value, floats.convert(if_false).value
        return Vector(self.builder, self.builder.select(self.value, *choices))

    def apply(self, name: str, *others: Vector | float) -> Vector:
        """LLVM's intrinsic `name`."""
        return Vector(self.builder, self._call(name, [self.convert(operand).value for operand in (self, *others)]))

    def multiply_add(self, factor: Vector | float, term: Vector | float) -> Vector:
        return self.apply("fmuladd", factor, term)

    def shuffle(self, other: Vector, lanes: Sequence[int]) -> Vector:
        """These `lanes` of the concatenation with `other`."""
        indices = ir.VectorType(INT32, len(lanes))(list(lanes))
        return Vector(self.builder, self.builder.shuffle_vector(self.value, other.value, indices))

    def sum_lanes(self) -> Any:
        if (half := self.lane_count // 2) == 0:
            return self.builder.extract_element(self.value, INT32(0))
        return (self.shuffle(self, range(half)) + self.shuffle(self, range(half, 2 * half))).sum_lanes()

    def _cast_address(self, address: Any) -> Any:
        return self.builder.inttoptr(address, self.value.type.as_pointer())

    def _mask(self, count: Any) -> Any:
        counts = _broadcast(self.builder, self.builder.trunc(count, INT32), self.lane_count)
        return self.builder.icmp_signed("<", counts.type(list(range(self.lane_count))), counts)

    def _call(self, name: str, arguments: list[Any], suffix: str = "", result_type: Any = None) -> Any:
        function_type = ir.FunctionType(result_type or self.value.type, [argument.type for argument in arguments])
        full_name = f"llvm.{name}.v{self.lane_count}f32{suffix}"
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, function_type, full_name), arguments
        )


class Variable:
    """A `Vector` that branches and loops can assign."""

    def __init__(self, initial: Vector) -> None:
        self._builder = initial.builder
        with self._builder.goto_entry_block():  # numba's alloca_once would also zero it in each call of the function
            self._pointer = self._builder.alloca(initial.value.type)
        self.vector = initial

    @property
    def address(self) -> Any:
        return self._builder.ptrtoint(self._pointer, cgutils.intp_t)

    @property
    def vector(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._pointer))

    @vector.setter
    def vector(self, vector: Vector) -> None:
        self._builder.store(vector.value, self._pointer)


def _broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, lane_count)(None))
