"""A sum tree for sampling in proportion to priorities."""

import numpy as np

from workbench.core.addresses import allocate_aligned_zeros, prefetch
from workbench.core.jit import inlined, kernel

FANOUT = 8  # one cache line of float64


class SumTree:
    """Parents are always recomputed from their children, so rounding errors do not accumulate."""

    def __init__(self, capacity: int) -> None:
        sizes = [-(-capacity // FANOUT) * FANOUT]
        while sizes[-1] > FANOUT:
            sizes.append(-(-sizes[-1] // FANOUT**2) * FANOUT)
        # The offset of each level, leaves first; the last entry is the root.
        self._levels = np.cumsum([0, *sizes], dtype=np.int64)
        self._nodes = allocate_aligned_zeros(8 * (self._levels[-1] + 1)).view(np.float64)
        self._capacity = capacity

    @property
    def leaves(self) -> np.ndarray:
        return self._nodes[: self._capacity]

    @property
    def total(self) -> float:
        return self._nodes.item(self._levels.item(-1))

    def set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Set the leaves `slots` [N] to `values` [N]. For duplicate slots the last value wins."""
        _set_leaves(self._nodes, self._levels, slots, values)

    def recompute_sums(self) -> None:
        """Update the inner nodes after a direct write to `leaves`."""
        _recompute_sums(self._nodes, self._levels)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """[N]: the leaf at each fraction, from 0 to 1, of the total. Never an empty leaf if the total is positive."""
        slots = np.zeros(len(fractions), np.int64)
        _find_leaves(self._nodes, self._levels, fractions * self.total, slots)
        return slots


@kernel
def _set_leaves(nodes: np.ndarray, levels: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(slots)):
        nodes[slots[row]] = values[row]
    for level in range(len(levels) - 1):
        child_offset, parent_offset, previous = levels[level], levels[level + 1], -1
        for row in range(len(slots)):
            parent = slots[row] >> (3 * level + 3)
            if parent != previous:
                nodes[np.uint64(parent_offset + parent)], previous = (
                    _sum_children(nodes, child_offset + parent * FANOUT),
                    parent,
                )


@kernel
def _recompute_sums(nodes: np.ndarray, levels: np.ndarray) -> None:
    for level in range(len(levels) - 1):
        child_offset, parent_offset = levels[level], levels[level + 1]
        for parent in range((parent_offset - child_offset) // FANOUT):
            nodes[np.uint64(parent_offset + parent)] = _sum_children(nodes, child_offset + parent * FANOUT)


@inlined
def _sum_children(nodes: np.ndarray, first: int) -> float:
    total = 0.0
    for child in range(FANOUT):
        total += nodes[np.uint64(first + child)]
    return total


@kernel
def _find_leaves(nodes: np.ndarray, levels: np.ndarray, targets: np.ndarray, slots: np.ndarray) -> None:
    base = np.intp(nodes.ctypes.data)
    prefix_sums = np.zeros(FANOUT)  # the sum of the children before each child
    # Level by level, so that the rows' cache misses overlap, and without branches to mispredict.
    for level in range(len(levels) - 2, -1, -1):
        start, child_offset = levels[level], levels[max(level - 1, 0)]
        for row in range(len(slots)):
            first = start + slots[row] * FANOUT
            target, prefix_sum, selected = targets[row], 0.0, 0
            for child in range(FANOUT - 1):
                prefix_sum += nodes[np.uint64(first + child)]
                prefix_sums[child + 1] = prefix_sum
                selected += prefix_sum <= target
            # Rounding can select a child past the last nonzero one.
            while nodes[np.uint64(first + selected)] == 0 and selected > 0:
                selected -= 1
            targets[row] = target - prefix_sums[np.uint64(selected)]
            slots[row] = slots[row] * FANOUT + selected
            prefetch(base + 8 * (child_offset + slots[row] * FANOUT))
