"""A small task that requires memory."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class TMaze(gym.Env[Any, Any]):
    """A sign at the start of a corridor gives the correct turn at its end: reward +1 for it, -1 for the other.

    The observation is [sign, at the junction, noise]. The sign is -1 (up, action 0) or +1 (down, action 1) at the
    first step, and 0 afterwards. Actions count only at the junction, which is `length` or up to three more steps on.
    After Bakker 2001.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, length: int = 6, render_mode: str | None = None) -> None:
        if length < 1:
            raise ValueError(f"length must be at least 1, not {length}")
        self.length, self.render_mode = length, render_mode
        self.observation_space = spaces.Box(-1, 1, (3,))
        self.action_space = spaces.Discrete(2)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._way, self._junction = int(self.np_random.integers(2)), self.length + int(self.np_random.integers(4))
        self._place, self._row = 0, 1
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._place < self._junction:
            self._place += 1
            return self._get_observation(), 0.0, False, False, {}
        self._row, is_correct = 2 * int(action), int(action) == self._way
        return self._get_observation(), 1.0 if is_correct else -1.0, True, False, {"is_success": is_correct}

    def render(self) -> Any:
        grid = np.full((3, self.length + 4, 3), 40, np.uint8)
        grid[1, : self._junction] = grid[:, self._junction] = 220
        if self._place == 0:
            grid[2 * self._way, 0] = (22, 163, 74)
        grid[self._row, self._place] = (37, 99, 235)
        return grid.repeat(32, axis=0).repeat(32, axis=1)

    def _get_observation(self) -> np.ndarray:
        sign = (2 * self._way - 1) * (self._place == 0)
        return np.array([sign, self._place == self._junction, self.np_random.uniform(-1, 1)], np.float32)
