"""The standard benchmarks: creates their envs from an id with the usual preprocessing, and identifies their presets."""

from __future__ import annotations

import re
import sys
from importlib import import_module
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from workbench.core.spaces import get_image_shape
from workbench.envs.native import is_envpool

_GYMNASIUM_PREFIX, _ENVPOOL_PREFIX = "Gymnasium/", "EnvPool/"
_ATARI_IDS, _MINATAR_IDS, _MINIGRID_IDS = r"ALE/|\w+NoFrameskip-v", "MinAtar/", "MiniGrid-"
_ROBOTICS_IDS = "Fetch|Hand|PointMaze|AntMaze|Adroit|Franka"
_PACKAGES = {
    _ATARI_IDS: "ale_py",
    _MINATAR_IDS: "minatar.gym",
    _MINIGRID_IDS: "minigrid",
    _ROBOTICS_IDS: "gymnasium_robotics",
}
_ATARI_FRAME_SIZE, _ATARI_STACK = (84, 84), 4
_MINIGRID_CODE_COUNTS = (11, 6, 3)
"""Of a cell's object, colour and state."""


def create_env_from_id(env_id: str, count: int = 1, render_mode: str | None = None) -> Any:
    """A single env or, for ALE and EnvPool, whose preprocessing is in their vector envs, one of `count` envs."""
    if env_id.startswith(_ENVPOOL_PREFIX):
        return _create_envpool(env_id.removeprefix(_ENVPOOL_PREFIX), count)
    _register_id(registered_id := env_id.removeprefix(_GYMNASIUM_PREFIX))
    if re.match(_ATARI_IDS, env_id):
        return _create_atari_envs(gym.spec(env_id), count)
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    if re.match(_MINATAR_IDS, env_id):  # the checker warns about its float frames and missing frame rate
        return _SeededMinAtar(gym.make(env_id, disable_env_checker=True, **options))
    env = gym.make(registered_id, **options)
    if re.match(_MINIGRID_IDS, env_id):
        return gym.wrappers.TransformObservation(env, itemgetter("image"), _create_code_space(env.observation_space))
    return env


def find_family(env: Any, name: str, space: spaces.Space[Any]) -> str | None:
    """The preset key of the env with the id `name`, unless its observation `space` is not the family's usual one."""
    if is_envpool(env):
        module = sys.modules["envpool.registration"].registry.specs.get(name, ("",))[0]
    else:
        module = str(gym.registry[name].entry_point) if name in gym.registry else type(env.unwrapped).__module__
    image_size = (get_image_shape(space) or ())[1:3]
    if module.startswith(("ale_py", "envpool.atari")) and image_size == _ATARI_FRAME_SIZE:
        return "atari"
    if module.startswith("minatar") and image_size:
        return "minatar"
    if module.startswith(("minigrid", "envpool.minigrid")) and isinstance(space, spaces.MultiDiscrete):
        return "minigrid"
    if module.startswith(("gymnasium.envs.mujoco", "envpool.mujoco.gym")) and len(space.shape or ()) == 1:
        return "mujoco"
    return "fetch" if name.startswith("Fetch") else None


def get_default_stack(space: spaces.Space[Any]) -> int:
    """The buffer stacks single Atari frames, so that each is stored once."""
    return _ATARI_STACK if np.prod(space.shape or ()) == np.prod(_ATARI_FRAME_SIZE) else 1


def _register_id(env_id: str) -> None:
    for pattern, name in _PACKAGES.items():
        if env_id not in gym.registry and re.match(pattern, env_id):
            module = import_module(name)
            if pattern == _MINATAR_IDS and "MinAtar/Breakout-v1" not in gym.registry:
                module.register_envs()


def _create_atari_envs(spec: Any, count: int) -> Any:
    """ALE's defaults are those of Mnih et al. 2015, with whole games. The id sets the sticky actions."""
    options = {name: value for name, value in spec.kwargs.items() if name != "frameskip"}
    env = import_module("ale_py").AtariVectorEnv(num_envs=count, stack_num=1, **options)
    env.spec = spec
    return env


def _create_envpool(task_id: str, count: int) -> Any:
    envpool = import_module("envpool")
    if task_id not in envpool.list_all_envs():
        raise ValueError(f"EnvPool has no task {task_id!r}; envpool.list_all_envs() lists them")
    is_atari = hasattr(envpool.make_spec(task_id).config, "episodic_life")
    env = envpool.make_gymnasium(task_id, num_envs=count, **{"stack_num": 1, "reward_clip": True} if is_atari else {})
    if re.match(_MINIGRID_IDS, task_id):
        space = _create_code_space(env.single_observation_space)
        return gym.wrappers.vector.TransformObservation(env, itemgetter("image"), single_observation_space=space)
    return env


def _create_code_space(space: Any) -> spaces.MultiDiscrete:
    """MiniGrid's image holds categories, which an `Encoder` makes one-hot."""
    return spaces.MultiDiscrete(np.broadcast_to(_MINIGRID_CODE_COUNTS, space["image"].shape), space["image"].dtype)


class _SeededMinAtar(gym.Wrapper[Any, Any, Any, Any]):
    """Makes an episode depend only on `np_random`, which repeatable evaluation and a fast resume need."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        base: Any = self.unwrapped
        gym.Env.reset(base, seed=seed)
        if seed is not None:
            base.game.random = base.game.env.random = np.random.RandomState(base.np_random.bit_generator)
        base.game.last_action = 0  # a sticky action would repeat the previous episode's last one
        return self.env.reset(options=options)
