"""numba intrinsics for raw memory access."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


def allocate_aligned_zeros(count: int) -> np.ndarray:
    """Return `count` zero bytes, aligned to a cache line."""
    raw = np.zeros(count + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:count]


@intrinsic
def copy_bytes(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    """memcpy between two addresses: several times faster than numba's slice assignment on short rows."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_pointer, source_pointer = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start loading an address, so that the cache misses of a random batch overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTE_POINTER), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(types.intp), generate


def create_pointer_cast(element_type: Any) -> Any:
    """Return an intrinsic that casts an address to a pointer to `element_type`, as in `floats(address)[index]`."""

    @intrinsic
    def pointer(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element_type)(types.intp), generate

    return pointer


floats, integers = create_pointer_cast(types.float32), create_pointer_cast(types.int64)
