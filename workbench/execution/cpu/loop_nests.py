"""The loops of a `COPY` or an elementwise instruction."""

import numpy as np

from workbench.execution.cpu.instructions import LOOP_COUNT
from workbench.execution.cpu.microkernels import BLOCK

_MIN_INNER_LENGTH, _CACHED_BYTES = 8, 1 << 17


class LoopNest:
    """The fewest loops that visit each element of `out`, mostly in its memory order. `inputs` are broadcast to it."""

    def __init__(self, out: np.ndarray, *inputs: np.ndarray) -> None:
        strides = [
            (array if array.shape == out.shape else np.broadcast_to(array, out.shape)).strides for array in inputs
        ]
        self.loops: list[tuple[int, ...]] = []
        """Outermost first, each as its length and its strides in `out` and in `inputs`."""
        for length, *steps in sorted(zip(out.shape, out.strides, *strides, strict=True), key=lambda axis: -axis[1]):
            if self.loops and self.loops[-1][1:] == tuple(length * step for step in steps):
                self.loops[-1] = (self.loops[-1][0] * length, *steps)
            elif length > 1:
                self.loops.append((length, *steps))
        if len(self.loops) > 3 and self.loops[-2][0] < self.loops[-3][0]:  # one kernel call runs the last two loops
            self.loops[-3:-1] = self.loops[-2], self.loops[-3]
        self._unit_loop = (1, *[4] * (1 + len(inputs)))
        self.loops = self.loops or [self._unit_loop]

    @property
    def is_vectorizable(self) -> bool:
        """Whether an elementwise instruction on float32 can run these loops efficiently."""
        length, out_stride, *strides = self.loops[-1]
        is_efficient = len(self.loops) == 1 or (length >= _MIN_INNER_LENGTH and len(self.loops) <= LOOP_COUNT)
        return is_efficient and out_stride == 4 and set(strides) <= {0, 4}

    @property
    def has_disjoint_parts(self) -> bool:
        """Whether the iterations of the outermost loop write to separate memory, unlike overlapping windows."""
        return self.loops[0][1] > sum((length - 1) * stride for length, stride, *_ in self.loops[1:])

    def arrange_as_transposition(self) -> bool:
        """Reorder the loops of a copy for `Cast.TRANSPOSE`. Returns whether that is possible."""
        *outer_loops, (length, out_stride, _) = self.loops
        candidates = [loop for loop in outer_loops if loop[2] == 4 and loop[0] >= BLOCK]
        if is_possible := bool(candidates) and out_stride == 4 and length >= BLOCK:
            self.loops.remove(candidates[0])
            self.loops.insert(len(self.loops) - 1, candidates[0])
        return is_possible

    def lengthen_inner_loop(self) -> bool:
        """Replace a short innermost loop by the longest that stays within the cache. Returns whether it was short."""
        if is_short := self.loops[-1][0] < _MIN_INNER_LENGTH:
            cached_loops = [loop for loop in self.loops if loop[0] * max(loop[1:]) <= _CACHED_BYTES] or self.loops
            self.loops.append(self.loops.pop(self.loops.index(max(cached_loops))))
        return is_short

    def encode(self) -> list[int]:
        loops = [self._unit_loop] * (LOOP_COUNT - len(self.loops)) + self.loops
        return [value for field in zip(*loops, strict=True) for value in field]
