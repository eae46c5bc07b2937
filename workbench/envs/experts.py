"""Scripted expert policies for standard tasks, to record demonstrations with."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.envs.obstacle import pass_obstacle

Expert = Callable[[Any], Any]


def _control_cart_pole(obs: np.ndarray) -> int:
    position, velocity, angle, angular_velocity = obs
    return int(0.1 * position + 0.3 * velocity + 4 * angle + angular_velocity > 0)


def _control_pendulum(obs: np.ndarray) -> np.ndarray:
    """Swing up to the energy of the upright position, and balance near the top."""
    cos, sin, angular_velocity = obs
    balance, swing_up = (
        -10 * math.atan2(sin, cos) - 2 * angular_velocity,
        (15 * (1 - cos) - angular_velocity**2 / 2) * angular_velocity,
    )
    return np.clip([balance if cos > 0.85 else swing_up], -2, 2).astype(np.float32)


def _control_acrobot(obs: np.ndarray) -> int:
    """Apply torque along the elbow's angular velocity and against the shoulder's."""
    return 2 * int(obs[5] - 2 * obs[4] > 0)


def _control_mountain_car(obs: np.ndarray) -> int:
    """Accelerate in the direction of motion, and reverse early on the left slope."""
    position, velocity = obs
    return 2 * int(velocity > 0.0005 or (position < -0.49 and velocity > -0.0005) or position + 6 * velocity < -1.05)


def _control_catch(obs: np.ndarray) -> int:
    ball, paddle = (np.argwhere(obs == intensity)[0, 1] for intensity in (255, 160))
    return 1 + int(np.sign(ball - paddle))


class _TMaze:
    """Its actions in the corridor do not reveal the sign."""

    sign = 0.0

    def __call__(self, obs: np.ndarray) -> int:
        self.sign = obs[0] or self.sign
        return int(obs[1] > 0 and self.sign > 0)


def scripted_expert(env_id: str) -> Expert:
    """Return a good but suboptimal policy for `env_id`, as a function from observation to action."""
    experts: dict[str, Expert] = {
        "CartPole-v1": _control_cart_pole,
        "Pendulum-v1": _control_pendulum,
        "Acrobot-v1": _control_acrobot,
        "MountainCar-v0": _control_mountain_car,
        "workbench/Catch-v0": _control_catch,
        "workbench/Obstacle-v0": pass_obstacle,
        "workbench/TMaze-v0": _TMaze(),
    }
    if env_id not in experts:
        from workbench.core.checks import suggest_name  # pydantic would double the time of `import workbench`

        raise ValueError(
            f"No expert is scripted for {env_id!r}.{suggest_name(env_id, experts)} There are {list(experts)}."
        )
    return experts[env_id]
