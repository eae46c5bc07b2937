"""The task's unshaped rewards and episode boundaries, which wrappers may change for training."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import vector, wrappers

from workbench.core.spaces import convert_numbers, get_success_flag
from workbench.core.state import Stateful, make_state_keys
from workbench.envs import boundary
from workbench.envs.infos import InfoColumns
from workbench.envs.layers import list_layers

TASK_STEP = "workbench_task_step"
"""The info key of float64 [3]: the task's reward, whether it ended, and the return that it reported or NaN."""
TASK_CONTINUES = "workbench_task_continues"
"""The info key of whether a reset left the task's episode open."""

REWARD_WRAPPERS = (
    gym.RewardWrapper,
    wrappers.NormalizeReward,
    vector.VectorRewardWrapper,
    wrappers.vector.NormalizeReward,
)
_STATISTICS_WRAPPERS = (wrappers.RecordEpisodeStatistics, wrappers.vector.RecordEpisodeStatistics)
_TRANSPARENT_STEPS = {
    wrapper_type.step
    for wrapper_type in (
        *(gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper),
        *(vector.VectorWrapper, vector.VectorObservationWrapper, vector.VectorActionWrapper),
        *(wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.FrameStackObservation),
        *_STATISTICS_WRAPPERS,
    )
}


TASK_END = np.dtype([("env", np.int64), ("reported_return", np.float64), ("success", np.float64)])
"""The end of one of the task's episodes. `reported_return` is the task's own `info["episode"]["r"]`, which overrides
the sum of its rewards. It and `success` are NaN if the task does not report them."""


def create_task_ends(envs: Sequence[int], reported_return: Any = math.nan, success: Any = math.nan) -> np.ndarray:
    """[K] of dtype `TASK_END`."""
    ends = np.empty(len(envs), TASK_END)
    ends["env"], ends["reported_return"], ends["success"] = envs, reported_return, success
    return ends


NO_TASK_ENDS = create_task_ends([])


def compute_remainder(end: np.void, rewards: Sequence[float]) -> float:
    """The return of the episode that has the `TASK_END` `end`, minus the sum of `rewards`."""
    return 0.0 if math.isnan(end["reported_return"]) else float(end["reported_return"] - sum(rewards))


class Outcome(NamedTuple):
    """The real transitions of one vector step: N rows, for the envs `env` (None for all)."""

    env: np.ndarray | None
    next_obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: list[dict[str, Any]] | InfoColumns
    """`info[row]` is a dict. An `action_mask` in it is flat [A], whatever format the env used."""
    task_reward: np.ndarray
    """[N]: before any reward wrapper or clipping."""
    task_ends: np.ndarray
    """[K] of dtype `TASK_END`. The loss of a life may end a training episode, but not one of these."""

    def list_envs(self) -> Sequence[int]:
        """The env of each row."""
        return range(len(self.reward)) if self.env is None else self.env.tolist()


class Scores(NamedTuple):
    """K finished episodes. `success` is NaN where the task does not report it."""

    env: np.ndarray
    episode_return: np.ndarray
    length: np.ndarray
    success: np.ndarray


def accumulate_scores(outcome: Outcome, returns: np.ndarray, lengths: np.ndarray, players: int = 1) -> Scores | None:
    """Add a step to the running `returns` and `lengths` [n], and return the scores of the episodes that it finished.

    With two `players`, a return is the first mover's.
    """
    rewards, envs, ends = outcome.task_reward, outcome.env, outcome.task_ends
    if players > 1:
        rewards = np.where((lengths if envs is None else lengths[envs]) % players, -rewards, rewards)
    if envs is None:
        returns += rewards
        lengths += 1
    else:
        returns[envs] += rewards
        lengths[envs] += 1
    if not len(ends):
        return None
    envs, reported = ends["env"], ends["reported_return"]
    scores = Scores(envs, np.where(np.isnan(reported), returns[envs], reported), lengths[envs], ends["success"])
    returns[envs] = lengths[envs] = 0
    return scores


def get_success(info: Mapping[str, Any]) -> float | None:
    """Whether the last step of an episode reports success."""
    value = get_success_flag(info)
    return None if value is None else float(np.all(value))


def get_reported_return(info: Any) -> float | None:
    if not isinstance(info, dict) or not isinstance(info.get("episode"), dict):
        return None
    value = convert_numbers(info["episode"].get("r"))
    return None if value is None or value.size != 1 else float(value.item())


def read_successes(infos: InfoColumns, count: int) -> np.ndarray:
    """`get_success` of each of the `count` rows, with NaN for None."""
    preferred, other = (
        infos.reduce_rows((name,), count, lambda values: values.all(1), get_success)
        for name in ("is_success", "success")
    )
    return np.where(np.isnan(preferred), other, preferred)


def read_reported_returns(infos: InfoColumns, count: int) -> np.ndarray:
    """`get_reported_return` of each of the `count` rows, with NaN for None."""
    return infos.reduce_rows(
        ("episode", "r"), count, lambda values: values[:, 0] if values.shape[1] == 1 else math.nan, get_reported_return
    )


class TaskMonitor(Stateful):
    """Sums the rewards of one layer of a plain or vector env, by shadowing `step` and `reset` on that instance.

    A wrapper inserted there would hide the layer's attributes from the wrapper around it.
    """

    state_keys = make_state_keys(
        "was_reset", "is_active", reward="_reward", has_ended="_has_ended", reported_return="_reported_return"
    )

    def __init__(self, layer: Any) -> None:
        self._reset, self._step = layer.reset, layer.step
        self._env_count = layer.num_envs if isinstance(layer, vector.VectorEnv) else None
        self._reward: Any = 0.0
        self._has_ended, self._reported_return = False, math.nan
        self.was_reset = False
        self.is_active = False
        """False if the layer's results are not a task's, as when a wrapper makes one reward of several."""
        layer.reset, layer.step = self.reset, self.step

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._reward, self._has_ended, self._reported_return, self.was_reset = 0.0, False, math.nan, True
        return self._reset(*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(*args, **kwargs)
        try:
            _, reward, terminated, truncated, info = result
            if self._env_count is not None:
                self._reward = self._reward + boundary.convert_scalars(reward, self._env_count, "reward")
            else:
                is_number = type(reward) in boundary.NUMBER_TYPES
                self._reward += float(reward) if is_number else boundary.convert_scalar(reward, "reward")
                self._has_ended = bool(terminated or truncated)
                if self._has_ended and (reported := get_reported_return(info)) is not None:
                    self._reported_return = reported
            self.is_active = True
        except (ValueError, TypeError):
            self.is_active = False
        return result

    def take_reward(self, default: Any) -> Any:
        """The sum of the rewards since the last call: a float, or [n] for a vector env."""
        reward, self._reward = self._reward, 0.0
        return reward if self.is_active else default

    def get_ending(self) -> tuple[bool, float]:
        """Whether the task's episode has ended, and the return that it reported or NaN."""
        return self._has_ended or not self.is_active, self._reported_return


def monitor_task(env: Any) -> TaskMonitor | None:
    """The monitor on the layer that defines the task, or None if no wrapper around that layer can change a reward."""
    layers = list_layers(env)
    index = _find_task_index(layers)
    if all(type(layer).step in _TRANSPARENT_STEPS for layer in layers[:index]):
        return None
    installed = getattr(layers[index].step, "__self__", None)
    return installed if isinstance(installed, TaskMonitor) else TaskMonitor(layers[index])


def has_statistics_wrapper(env: Any) -> bool:
    """Whether a statistics wrapper, and not the task, writes `info["episode"]`."""
    return any(isinstance(layer, _STATISTICS_WRAPPERS) for layer in list_layers(env))


def _find_task_index(layers: list[Any]) -> int:
    """Return the index of the unwrapped env, or of a wrapper that is marked as part of the task.

    The marks are a `RecordEpisodeStatistics` around it, and the innermost `compute_reward`. A reward wrapper is never
    part of the task.
    """
    recorded = [index + 1 for index, layer in enumerate(layers) if isinstance(layer, _STATISTICS_WRAPPERS)]
    with_goals = [index for index, layer in enumerate(layers) if hasattr(layer, "compute_reward")]
    unshaped = [index + 1 for index, layer in enumerate(layers) if isinstance(layer, REWARD_WRAPPERS)]
    return max([min([len(layers) - 1, *recorded[-1:], *with_goals[-1:]]), *unshaped])
