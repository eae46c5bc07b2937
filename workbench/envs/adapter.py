"""Adds `action_masks()` and the unshaped task reward to a single env's results."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.batch import copy_containers
from workbench.core.spaces import count_choices, create_placeholder, split_members, stack_members
from workbench.envs import boundary
from workbench.envs.layers import get_generator_state, list_layers
from workbench.envs.scoring import TASK_CONTINUES, TASK_STEP, monitor_task


class EnvAdapter:
    """A single env, its `TaskMonitor`, and the layer that defines `action_masks`.

    `reset` and `step` replace the env's methods in a vector env, and return values that Gymnasium can stack.
    """

    def __init__(self, env: Any) -> None:
        self.monitor, self.mask_owner = monitor_task(env), find_mask_owner(env)
        self.original = SimpleNamespace(reset=env.reset, step=env.step)
        self._observation_space, self._action_space = env.observation_space, env.action_space
        self._shape, self._dtype = env.observation_space.shape, env.observation_space.dtype
        self._env, self._choice_count = env, count_choices(env.action_space)
        self.generator_state: Any = None
        """Of `env.np_random`, before the latest `reset`."""
        self.last_obs: Any = None
        self.skipped_result: Any = None
        """What the next `reset` or `step` returns without calling the env, if it is not None."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        if self.skipped_result is not None:
            return self._take_skipped_result()[0], {}
        self.generator_state = get_generator_state(self._env)
        obs, info = self.reset_task(self.original, arguments)
        self.last_obs = self._convert_observation(obs, boundary.RESET_OBS)
        return self.last_obs, self._convert_info(info, "reset") if info else {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.skipped_result is not None:
            return self._take_skipped_result()
        obs, reward, terminated, truncated, info = boundary.call_step(self.original.step, action)
        if type(obs) is not np.ndarray or obs.dtype is not self._dtype or obs.shape != self._shape:
            obs = self._convert_observation(obs, boundary.STEP_OBS)
        if type(reward) not in boundary.NUMBER_TYPES:
            reward = boundary.convert_scalar(reward, "reward")
        if info or type(info) is not dict:
            info = self._convert_info(info, "step")
        if terminated is not False or truncated is not False:
            terminated = boundary.convert_flag(terminated, "terminated")
            truncated = boundary.convert_flag(truncated, "truncated")
            if terminated or truncated:  # same-step mode keeps these by reference, and `reset` may refill them
                obs, info = copy_containers(obs), copy_containers(info)
        if self.mask_owner is not None:
            info = self.add_method_mask(info, terminated)
        if self.monitor is not None:
            info = {TASK_STEP: np.array((self.monitor.take_reward(reward), *self.monitor.get_ending())), **info}
        self.last_obs = obs
        return obs, reward, terminated, truncated, info

    def reset_task(self, env: Any, arguments: dict[str, Any]) -> tuple[Any, Any]:
        """`env.reset(**arguments)`, with the mask and `TASK_CONTINUES` in the info."""
        monitor = self.monitor
        if monitor is not None:
            monitor.was_reset = False
        obs, info = boundary.call_reset(env.reset, arguments)
        if monitor is not None:
            if monitor.is_active and not monitor.was_reset and arguments.get("seed") is not None:
                # An episodic-life wrapper continues the current game, but a seed must start a new one.
                monitor.reset(**arguments)
                obs, info = boundary.call_reset(env.reset, arguments)
            info = {TASK_CONTINUES: monitor.is_active and not monitor.was_reset, **info}
        return obs, info if self.mask_owner is None else self.add_method_mask(self._convert_info(info, "reset"), False)

    def add_method_mask(self, info: dict[str, Any], is_terminal: bool) -> dict[str, Any]:
        """`info`, which is already converted, with the mask of `action_masks()`."""
        # The method may be undefined in a terminal state, where only hindsight targets would use it.
        with suppress(Exception) if is_terminal else nullcontext():
            mask = None if self.mask_owner is None else read_action_masks(self.mask_owner)
            return boundary.add_mask(info, mask, self._action_space, self._choice_count, "action_masks()")
        return info

    def _take_skipped_result(self) -> Any:
        result, self.skipped_result = self.skipped_result, None
        return result

    def _convert_info(self, info: Any, method: str) -> dict[str, Any]:
        return boundary.convert_info(info, self._action_space, self._choice_count, method)

    def _convert_observation(self, obs: Any, name: str) -> Any:
        space = self._observation_space
        return obs if _is_stackable(space, obs) else split_members(space, stack_members(space, [obs], name))[0]


def _is_stackable(space: Any, obs: Any) -> bool:
    """Whether a vector env can copy `obs` without an error or a loss. Ranges are checked on the whole batch."""
    if type(obs) is np.ndarray:
        return obs.shape == space.shape and (obs.dtype is space.dtype or obs.dtype.kind == space.dtype.kind == "f")
    if type(obs) is dict and type(space) is spaces.Dict:
        parts = space.spaces
        return obs.keys() == parts.keys() and all(map(_is_stackable, parts.values(), map(obs.get, parts)))
    if type(obs) is tuple and type(space) is spaces.Tuple:
        return len(obs) == len(space.spaces) and all(map(_is_stackable, space.spaces, obs))
    return type(obs) in (int, np.int64) and type(space) is spaces.Discrete


def find_mask_owner(env: Any) -> Any:
    """The outermost layer with `action_masks`, unless a wrapper around it has other actions. Or None."""
    owner = next((layer for layer in list_layers(env) if hasattr(layer, "action_masks")), None)
    if owner is None or owner.action_space != env.action_space or not count_choices(env.action_space):
        return None
    return owner


def read_action_masks(owner: Any) -> Any:
    masks = owner.action_masks
    return masks() if callable(masks) else masks


def get_installed_adapter(env: Any) -> EnvAdapter | None:
    owner = getattr(env.step, "__self__", None)
    return owner if isinstance(owner, EnvAdapter) else None


def adapt_env(env: Any) -> tuple[EnvAdapter, Any]:
    """Return the env's adapter and an object with its original `reset` and `step`, even if one is installed."""
    adapter = get_installed_adapter(env)
    return (EnvAdapter(env), env) if adapter is None else (adapter, adapter.original)


def install_adapter(member: Any) -> bool:
    """Route `member`'s `reset` and `step` through an `EnvAdapter`. Returns whether its infos have task reports."""
    if (adapter := get_installed_adapter(member)) is None:
        adapter = EnvAdapter(member)
        member.reset, member.step = adapter.reset, adapter.step
    return adapter.monitor is not None


def skip_next_step(member: Any, terminated: bool) -> None:
    """Make the next step of a vector env's `member` return a placeholder and `terminated`, and change nothing."""
    if (adapter := get_installed_adapter(member)) is not None:
        obs = split_members(member.observation_space, create_placeholder(member.observation_space, (1,)))[0]
        adapter.skipped_result = obs, 0.0, terminated, False, {}
