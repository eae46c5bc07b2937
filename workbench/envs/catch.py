"""A small task with image observations."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Catch(gym.Env[Any, Any]):
    """Move a paddle left, not at all or right to catch a falling ball: +1 for a catch, -1 for a miss.

    The observation is a uint8 image [2 * cells, 2 * cells, 1].
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 6}  # noqa: RUF012

    def __init__(self, cells: int = 8, render_mode: str | None = None) -> None:
        if cells < 3:
            raise ValueError(f"cells must be at least 3, not {cells}")
        self.cells, self.render_mode = cells, render_mode
        self.observation_space = spaces.Box(0, 255, (2 * cells, 2 * cells, 1), np.uint8)
        self.action_space = spaces.Discrete(3)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._row, self._column, self._paddle = 0, int(self.np_random.integers(self.cells)), self.cells // 2
        return self._draw_image(2), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), self.cells - 1)
        self._row += 1
        if self._row < self.cells - 1:
            return self._draw_image(2), 0.0, False, False, {}
        caught = self._paddle == self._column
        return self._draw_image(2), 1.0 if caught else -1.0, True, False, {"is_success": caught}

    def render(self) -> Any:
        return self._draw_image(32).repeat(3, axis=2)

    def _draw_image(self, cell_pixels: int) -> np.ndarray:
        grid = np.zeros((self.cells, self.cells, 1), np.uint8)
        grid[-1, self._paddle], grid[self._row, self._column] = 160, 255
        return grid.repeat(cell_pixels, axis=0).repeat(cell_pixels, axis=1)
