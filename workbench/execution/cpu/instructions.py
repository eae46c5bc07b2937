"""The instructions of the interpreter.

One is a row of `ROW_LENGTH` integers: its `Op`, the most threads that it may use, five addresses (the output first)
and then its immediates. Arrays are dense float32 unless an instruction takes strides, which are in bytes.
"""

from enum import IntEnum, auto
from typing import NamedTuple

ROW_LENGTH, ADDRESSES, IMMEDIATES = 33, 2, 7
"""A row's length, and the offsets of its addresses and its immediates."""
LOOP_COUNT = 5
"""Of a `COPY` or an elementwise instruction. Its immediates: the loops' lengths, their strides in each operand, and
for a `COPY` its `Cast`."""


class Op(IntEnum):
    MATMUL = auto()
    ADAM = auto()
    # Along the middle axis of [outer, length, inner]
    GATHER = auto()
    SCATTER = auto()
    SCATTER_ADD = auto()
    SUM = auto()
    MAX = auto()
    ARGMAX = auto()
    # With any strides and dtypes
    COPY = auto()
    # Elementwise, as `FORMULAS` defines them. An input's innermost stride is 0 or 4. A boolean is 1 or 0.
    IDENTITY = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    MULTIPLY_ADD = auto()
    DIVIDE = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    WHERE = auto()
    LERP = auto()
    ABS = auto()
    FLOOR = auto()
    ROUND = auto()
    SQRT = auto()
    RELU = auto()
    RELU_BACKWARD = auto()
    TANH_BACKWARD = auto()
    SIGMOID_BACKWARD = auto()
    # Elementwise and transcendental
    EXP = auto()
    LOG = auto()
    LOG1P = auto()
    TANH = auto()
    SIGMOID = auto()
    SILU = auto()
    SILU_BACKWARD = auto()
    GELU = auto()
    GELU_BACKWARD = auto()
    ELU = auto()
    ELU_BACKWARD = auto()


EPILOGUE_OPS = (Op.RELU, Op.RELU_BACKWARD, Op.TANH, Op.TANH_BACKWARD)
"""The operators that a `MATMUL` can apply to its sums before it stores them."""


class Cast(IntEnum):
    """What a `COPY` reads and writes."""

    FLOAT = auto()
    TRANSPOSE = auto()
    """Floats, where the input is contiguous along the last loop but one, and the output along the last."""
    ADD = auto()
    """Floats, which are added to the output."""
    INTEGER = auto()
    ADD_INTEGER = auto()
    FROM_DOUBLE = auto()
    FROM_INTEGER = auto()
    FROM_BYTE = auto()
    FROM_SIGNED_BYTE = auto()
    TO_BOOL = auto()
    TO_INTEGER = auto()


class Instruction(NamedTuple):
    op: Op
    addresses: list[int]
    immediates: list[int]
    size: int
    """Of the output, in elements."""
    cost: int
    """Its approximate duration, counted in additions of two arrays' elements. 0 if it cannot be parallel."""

    @property
    def is_dense_elementwise(self) -> bool:
        """Whether it is elementwise, with `size` contiguous elements in each operand."""
        length, *strides = self.immediates[LOOP_COUNT - 1 :: LOOP_COUNT] or [0]
        return self.op >= Op.IDENTITY and length == self.size and set(strides) == {4}
