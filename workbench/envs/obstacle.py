"""A task whose demonstrations have two modes."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_SPEED = np.array([0.4, 0.2])
_WALL_HALF_WIDTH, _WALL_DEPTH, _SWERVE_Y = 0.55, 0.3, -0.4


class Obstacle(gym.Env[Any, Any]):
    """A point moves from about (0, -1) to y = 1, for a reward of 1. Touching the wall at (0, 0) ends the episode.

    The observation is (x, y), and an action is a move of up to 0.4 along x and 0.2 along y.
    """

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(-2, 2, (2,)), spaces.Box(-1, 1, (2,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = self.np_random.uniform((-0.1, -0.95), (0.1, -0.85)).astype(np.float32)
        return self._position.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._position = (self._position + _SPEED * np.clip(action, -1, 1)).clip(-2, 2).astype(np.float32)
        x, y = self._position.tolist()
        is_success, has_crashed = y >= 1, abs(x) < _WALL_HALF_WIDTH and 0 <= y <= _WALL_DEPTH
        return self._position.copy(), float(is_success), is_success or has_crashed, False, {"is_success": is_success}


def pass_obstacle(obs: np.ndarray) -> np.ndarray:
    """A scripted expert that swerves to either side. The side is a hash of the start, so no policy can predict it."""
    x, y = obs.tolist()
    side = np.sign(x) if abs(x) > 0.2 else 1 - 2 * (int(abs(x) * 1e7) % 2)
    return np.array([side * (y >= _SWERVE_Y and abs(x) < 0.6), 1], np.float32)
