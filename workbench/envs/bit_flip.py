"""The bit-flipping task of Andrychowicz et al. 2017, section 3.1."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_OFF, _ON, _MATCH, _MISMATCH = (226, 230, 236), (37, 99, 235), (22, 163, 74), (220, 38, 38)


class BitFlip(gym.Env[Any, Any]):
    """Flip one of `bits` bits a step until they equal a random goal, within `bits` steps.

    The reward is -1, or 0 on reaching the goal, which terminates the episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, bits: int = 15, render_mode: str | None = None) -> None:
        if bits < 1:
            raise ValueError(f"bits must be at least 1, not {bits}")
        self.bits, self.render_mode = bits, render_mode
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self.action_space = spaces.Discrete(bits)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        while True:
            self._state, self._goal = self.np_random.integers(0, 2, (2, self.bits), np.int8)
            if not self.compute_terminated(self._state, self._goal, {}):
                return self._get_observation(), {}

    def step(self, action: int) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self._state[action] ^= 1
        self._steps += 1
        success = bool(self.compute_terminated(self._state, self._goal, {}))
        truncated = self._steps >= self.bits and not success
        return self._get_observation(), _success_to_reward(success), success, truncated, {"is_success": success}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return _success_to_reward(self.compute_terminated(achieved_goal, desired_goal, info))

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return np.logical_and.reduce(achieved_goal == desired_goal, axis=-1)

    def render(self) -> Any:
        """Draw the state above the goal, separated by a line that is green where they match."""
        state, goal = (np.where(bits[:, None], _ON, _OFF) for bits in (self._state, self._goal))
        agreement = np.where((self._state == self._goal)[:, None], _MATCH, _MISMATCH)
        cell_pixels = max(6, min(40, 480 // self.bits))
        image = np.repeat(np.stack([state, agreement, goal]), [cell_pixels * 2, 8, cell_pixels * 2], axis=0).repeat(
            cell_pixels, axis=1
        )
        image[:, ::cell_pixels] = 255
        return image.astype(np.uint8)

    def _get_observation(self) -> dict[str, np.ndarray]:
        return {
            "observation": self._state.copy(),
            "achieved_goal": self._state.copy(),
            "desired_goal": self._goal.copy(),
        }


def _success_to_reward(success: Any) -> Any:
    return success - 1.0
