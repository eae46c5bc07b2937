"""The stack of recent observations that an agent acts on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.batch import tree_map
from workbench.core.state import make_state_keys


class FrameStack:
    """Stacks observations [n, ...] into [n, depth, ...] as replay does. A `depth` of 1 adds no axis."""

    state_keys = make_state_keys("depth", frames="_frames")

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._frames: Any = None

    def push(self, obs: Any, began: Sequence[int]) -> Any:
        """Append `obs`. For the env indices in `began`, which start an episode, it fills the whole stack."""
        if self.depth == 1:
            return obs

        def shift_frames(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            frames = np.concatenate((old[:, 1:], new[:, None]), axis=1)
            frames[list(began)] = new[list(began), None]
            return frames

        if self._frames is None:
            self._frames = tree_map(lambda new: new[:, None].repeat(self.depth, axis=1), obs)
        self._frames = tree_map(shift_frames, obs, self._frames)
        return self._frames

    def current(self, obs: Any) -> Any:
        """Return the result of the last `push(obs, ...)`."""
        return obs if self.depth == 1 else self._frames
