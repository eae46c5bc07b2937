"""Compiles recorded entries into the steps of a replay: fuses instructions, and reuses short-lived memory."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from workbench.core.addresses import allocate_aligned_zeros
from workbench.execution.cpu.instructions import ADDRESSES, EPILOGUE_OPS, IMMEDIATES, ROW_LENGTH, Instruction, Op
from workbench.execution.cpu.interpreter import run_instructions
from workbench.execution.cpu.microkernels import WIDTH
from workbench.execution.cpu.threads import ThreadedStep
from workbench.execution.executor import Step

Entry = Instruction | Step

_MIN_PART_COST = 4000  # about a microsecond


def encode_instructions(instructions: Sequence[Instruction]) -> np.ndarray:
    rows = np.zeros((len(instructions), ROW_LENGTH), np.int64)
    for row, (op, addresses, immediates, _, cost) in zip(rows, instructions, strict=True):
        padding = [0] * (IMMEDIATES - ADDRESSES - len(addresses))
        row[: IMMEDIATES + len(immediates)] = [
            op.value,
            max(1, cost // _MIN_PART_COST),
            *addresses,
            *padding,
            *immediates,
        ]
    return rows


class Program:
    """`steps` are equivalent to `entries`.

    Args:
        private_blocks: the address and size of each block of memory that only the instructions reference.
        is_threaded: whether large instructions may use several threads.
    """

    def __init__(self, entries: list[Entry], private_blocks: list[tuple[int, int]], is_threaded: bool) -> None:
        self._entries: list[Entry | None] = list(entries)
        self._sizes = dict(private_blocks)
        self._starts = sorted(self._sizes)
        self._eliminate_dead_code()
        self._eliminate_copies()
        self._fuse_activations()
        self._memory = [self._allocate_arena()]
        self.steps: list[Step] = []
        for is_native, group in groupby(filter(None, self._entries), lambda entry: isinstance(entry, Instruction)):
            members: list[Any] = list(group)
            if is_native:
                self._memory.append(rows := encode_instructions(members))
                if is_threaded and rows[:, 1].max() > 1:
                    members = [ThreadedStep(rows.ctypes.data, len(rows))]
                else:
                    members = [partial(run_instructions, rows.ctypes.data, len(rows))]
            self.steps += members
        self._entries = []

    def _find_block(self, address: int) -> int | None:
        """The start of the private block that holds an address."""
        index = bisect_right(self._starts, address) - 1
        return (
            self._starts[index]
            if index >= 0 and address < self._starts[index] + self._sizes[self._starts[index]]
            else None
        )

    def _list_instructions(self) -> list[tuple[int, Instruction]]:
        return [(index, entry) for index, entry in enumerate(self._entries) if isinstance(entry, Instruction)]

    def _collect_uses(self) -> dict[int, list[int]]:
        """The indices of the instructions that reference each private block."""
        uses = defaultdict(list)
        for index, instruction in self._list_instructions():
            for block in dict.fromkeys(map(self._find_block, instruction.addresses)):
                if block is not None:
                    uses[block].append(index)
        return uses

    def _relocate_blocks(self, new_addresses: dict[int, int]) -> None:
        for _, instruction in self._list_instructions():
            for index, address in enumerate(instruction.addresses):
                if (block := self._find_block(address)) is not None and block in new_addresses:
                    instruction.addresses[index] += new_addresses[block] - block

    def _eliminate_dead_code(self) -> None:
        """Remove the instructions whose output is private and not used later."""
        live_blocks: set[int | None] = {None}
        for index, (op, addresses, *_) in reversed(self._list_instructions()):
            if op is Op.ADAM or self._find_block(addresses[0]) in live_blocks:  # ADAM writes to its inputs too
                live_blocks.update(map(self._find_block, addresses))
            else:
                self._entries[index] = None

    def _eliminate_copies(self) -> None:
        """Alias a new block to the one that it copies whole, if that one is not used again."""
        uses, new_addresses = self._collect_uses(), {}  # type: ignore[var-annotated]
        for index, copy in self._list_instructions():
            if copy.op is Op.IDENTITY and copy.is_dense_elementwise:
                new, old = copy.addresses
                is_whole = self._sizes.get(new) == self._sizes.get(old) == 4 * copy.size
                if is_whole and uses[new][0] == uses[old][-1] == index:
                    new_addresses[new], self._entries[index] = new_addresses.get(old, old), None
        self._relocate_blocks(new_addresses)

    def _fuse_activations(self) -> None:
        """Fuse an activation, forward or backward, into the matrix products whose result it is the first to use."""
        uses, entries = self._collect_uses(), dict(self._list_instructions())
        for index, activation in entries.items():
            if activation.op not in EPILOGUE_OPS or not activation.is_dense_elementwise:
                continue
            target, source, *gate = activation.addresses
            if source not in uses or target not in uses or self._sizes[source] != 4 * activation.size:
                continue
            if target != source and not uses[target][0] == uses[source][-1] == index:
                continue
            matmuls = [entries[use] for use in uses[source] if use < index]
            if sum(matmul.size for matmul in matmuls) != activation.size or not all(
                self._is_fusable(matmul, source) for matmul in matmuls
            ):
                continue
            # The gate has to be private and not written in between, or it might not yet have its values.
            between = [entries[use] for use in range(uses[source][0], index) if use in entries]
            written_blocks = {None, *(self._find_block(entry.addresses[0]) for entry in between)}
            if written_blocks.isdisjoint(map(self._find_block, gate)):
                for matmul in matmuls:
                    offset = matmul.addresses[0] - source
                    matmul.addresses[0], matmul.immediates[0] = target + offset, activation.op.value
                    matmul.addresses.extend(address + offset for address in gate)
                self._entries[index] = None

    def _is_fusable(self, instruction: Instruction, block: int) -> bool:
        """Whether `instruction` is a product of whole tiles without an epilogue, and only its output is in `block`."""
        op, (out, *inputs), immediates, *_ = instruction
        is_writer = self._find_block(out) == block and block not in map(self._find_block, inputs)
        return op is Op.MATMUL and is_writer and not immediates[0] and immediates[3] % WIDTH == 0

    def _allocate_arena(self) -> np.ndarray:
        """Give each block the most recently freed offset of its size, which is likely to be cached."""
        uses, end = self._collect_uses(), 0
        offsets: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        events = [(indices[-last], last, block) for block, indices in uses.items() for last in (0, 1)]
        for _, last, block in sorted(events, key=lambda event: event[:2]):
            size = -(-self._sizes[block] // 64) * 64
            if last:
                free[size].append(offsets[block])
            elif free[size]:
                offsets[block] = free[size].pop()
            else:
                offsets[block], end = end, end + size
        arena = allocate_aligned_zeros(end)
        self._relocate_blocks({block: arena.ctypes.data + offset for block, offset in offsets.items()})
        return arena
