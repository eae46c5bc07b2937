"""Runs a list of instructions in one call, on one thread or several.

Each worker thread polls a slot. The main thread puts the address of a large instruction into the slots, does
its own part, and then takes back any part that no worker has claimed, so it never waits for one to wake up.
"""

import ctypes
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workbench.core.addresses import integers
from workbench.core.jit import long_kernel, subroutine
from workbench.execution.cpu import loops
from workbench.execution.cpu.gemm import run_matmul
from workbench.execution.cpu.instructions import ROW_LENGTH, Op

SLOT_BYTES = 128  # its state, the number of parts, and padding to keep it off its neighbour's cache lines
_IDLE, _CLAIMED = 0, -1
_POLLS_PER_YIELD, _MAX_IDLE_YIELDS = 10_000, 500  # a worker exits after a few milliseconds without work
if sys.platform == "win32":
    _yield_thread = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_thread = ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_yield_thread, ctypes.c_void_p).value or 0


@intrinsic
def _load_atomic(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), "acquire", 8)

    return types.int64(types.intp), generate


@intrinsic
def _compare_and_swap(typing_context: Any, address: Any, old: Any, new: Any) -> Any:
    """Atomically replace `old` at `address` with `new`. Returns whether `old` was there."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.extract_value(builder.cmpxchg(pointer, *arguments[1:], "acq_rel", "acquire"), 1)

    return types.boolean(types.intp, types.int64, types.int64), generate


@intrinsic
def _call_address(typing_context: Any, function: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return types.void(types.intp), generate


@subroutine
def _execute_instruction(address: int, part: int, part_count: int) -> bool:
    row = integers(address)
    if row[0] >= Op.COPY:
        loops.run_loop_nest(row, part, part_count)
    elif row[0] >= Op.SUM:
        loops.run_reduction(row, part, part_count)
    elif row[0] == Op.MATMUL:
        run_matmul(row, part, part_count)
    elif row[0] == Op.ADAM:
        loops.run_adam(row, part, part_count)
    else:
        return loops.run_indexed(row)
    return True


@long_kernel
def _run_instructions(first: int, count: int, slots: int, thread_count: int, yield_address: int) -> bool:
    """Run `count` instructions or, as the worker with index `-count`, poll until the idle timeout.

    One function does both, so that the instructions are compiled once.
    """
    if count < 0:
        slot, idle_poll_count = slots - count * SLOT_BYTES, 0
        while idle_poll_count < _POLLS_PER_YIELD * _MAX_IDLE_YIELDS:
            address, idle_poll_count = _load_atomic(slot), idle_poll_count + 1
            if address > 0 and _compare_and_swap(slot, address, _CLAIMED):
                _execute_instruction(address, -count, integers(slot)[1])
                _compare_and_swap(slot, _CLAIMED, _IDLE)
                idle_poll_count = 0
            elif idle_poll_count % _POLLS_PER_YIELD == 0:
                _call_address(yield_address)  # in case there are more threads than free cores
    for address in range(first, first + 8 * ROW_LENGTH * count, 8 * ROW_LENGTH):
        part_count = min(thread_count, integers(address)[1])
        for part in range(1, part_count):
            integers(slots + part * SLOT_BYTES)[1] = part_count
            _compare_and_swap(slots + part * SLOT_BYTES, _IDLE, address)
        for part in range(part_count):
            if (part == 0 or _compare_and_swap(slots + part * SLOT_BYTES, address, _IDLE)) and not _execute_instruction(
                address, part, part_count
            ):
                return False
        for part in range(1, part_count):
            poll_count = 0
            while _load_atomic(slots + part * SLOT_BYTES) != _IDLE:
                poll_count += 1
                if poll_count % _POLLS_PER_YIELD == 0:
                    _call_address(yield_address)
    return True


def poll_slot(slots: int, worker_index: int) -> None:
    """Run the parts that arrive in the slot with `worker_index`, until the idle timeout."""
    _run_instructions(0, -worker_index, slots, 0, _YIELD_ADDRESS)


def run_instructions(first: int, count: int, slots: int = 0, thread_count: int = 1) -> None:
    """Run `count` rows from the address `first`. `slots` is the address of a slot for each thread."""
    if not _run_instructions(first, count, slots, thread_count, _YIELD_ADDRESS):
        raise IndexError("An index is out of range, as when an action lies outside the action space")
