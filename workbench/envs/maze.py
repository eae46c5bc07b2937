"""A point that has to reach a goal in a two-dimensional maze."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

TWO_WALLS = (
    "..#....",
    "..#....",
    "..#.#..",
    "..#.#..",
    "....#..",
    "....#..",
)
_MOVES = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)], np.float32)
_CELL_PIXELS = 48


class Maze(gym.Env[Any, Any]):
    """Start and goal are random. The reward is -1, or 0 within `radius` of the goal, which ends the episode.

    Positions are (x, y) in cells from the top left. `layout` has a string for each row, with "#" for walls.
    An action is a move of up to 0.75 cells along each axis or, if not `continuous`, of one cell up, right,
    down or left.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        layout: Sequence[str] = TWO_WALLS,
        continuous: bool = True,
        radius: float = 0.2,
        render_mode: str | None = None,
    ) -> None:
        if isinstance(layout, str) or len(set(map(len, layout))) != 1 or set("".join(layout)) - {".", "#"}:
            raise ValueError(f"layout must be a list of equally long strings of '.' and '#', not {layout!r:.60}")
        self.walls = np.array([[cell == "#" for cell in row] for row in layout])
        self._centres = np.argwhere(~self.walls)[:, ::-1].astype(np.float32) + 0.5
        if len(self._centres) < 2:
            raise ValueError(f"layout needs at least two free cells, but has {len(self._centres)}")
        self.continuous, self.radius, self.render_mode = continuous, radius, render_mode
        size = np.array(self.walls.shape[::-1], np.float32)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.Box(0 * size, size) for key in keys})
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(4)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._goal = self.np_random.choice(self._centres, 2, replace=False)
        if self.continuous:
            self._goal += self.np_random.uniform(-0.3, 0.3, 2)
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        move = 0.75 * np.clip(action, -1, 1) if self.continuous else _MOVES[action]
        for axis in (0, 1):  # one axis at a time, so that the point slides along walls
            next_position = self._position.copy()
            next_position[axis] += move[axis]
            x, y = next_position.tolist()
            if 0 <= x < self.walls.shape[1] and 0 <= y < self.walls.shape[0] and not self.walls[int(y), int(x)]:
                self._position = next_position
        reward = float(self.compute_reward(self._position, self._goal, {}))
        return self._get_observation(), reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return np.square(achieved_goal - desired_goal).sum(axis=-1) <= self.radius**2

    def render(self) -> Any:
        walls = self.walls.repeat(_CELL_PIXELS, axis=0).repeat(_CELL_PIXELS, axis=1)
        image = np.where(walls[..., None], (71, 85, 105), (241, 245, 249)).astype(np.uint8)
        y, x = (np.indices(walls.shape) + 0.5) / _CELL_PIXELS
        for centre, radius, colour in (
            (self._goal, self.radius, (74, 222, 128)),
            (self._position, 0.13, (37, 99, 235)),
        ):
            image[np.hypot(x - centre[0], y - centre[1]) <= radius] = colour
        return image

    def _get_observation(self) -> dict[str, np.ndarray]:
        position = self._position
        return {"observation": position.copy(), "achieved_goal": position.copy(), "desired_goal": self._goal.copy()}
