"""A uniform interface for stepping several envs, in any of Gymnasium's autoreset modes."""

from __future__ import annotations

import math
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from workbench.core.batch import copy_containers, tree_map
from workbench.core.spaces import (
    clip_members,
    count_choices,
    create_placeholder,
    has_observation_mask,
    split_members,
    stack_members,
)
from workbench.core.state import Transient
from workbench.envs import boundary, native
from workbench.envs.adapter import (
    EnvAdapter,
    adapt_env,
    find_mask_owner,
    install_adapter,
    read_action_masks,
    skip_next_step,
)
from workbench.envs.infos import InfoColumns, convert_vector_info
from workbench.envs.layers import get_generator_state, list_members, map_envs, map_members
from workbench.envs.ownership import Lease
from workbench.envs.scoring import (
    NO_TASK_ENDS,
    TASK_CONTINUES,
    TASK_END,
    TASK_STEP,
    create_task_ends,
    get_reported_return,
    get_success,
    has_statistics_wrapper,
    monitor_task,
    read_reported_returns,
    read_successes,
)
from workbench.envs.scoring import Outcome as Outcome

_MASK_KEY, _OBSERVATION_MASK = ("action_mask",), 'obs["action_mask"]'


class Envs(ABC):
    """Auto-resetting envs. `obs` [n, ...] and `masks()` are the inputs for the next actions."""

    count: int
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    obs: Any
    began: list[int]
    """The envs whose `obs` is the first of an episode."""
    players = 1
    """The number of alternating players in each env. A reward belongs to the player who moved."""
    lease = Lease(())
    """On the user's env objects, which only one run at a time may step."""

    @abstractmethod
    def reset(self, seed: int | None) -> None:
        """Reset every env, env i with `seed + i`."""

    @abstractmethod
    def step(self, action: Any) -> Outcome:
        """Take actions [n, ...], clipped to the action space."""

    @abstractmethod
    def masks(self) -> np.ndarray | None:
        """Return the legal-action mask [n, A] at `obs`, or None if no env provides one."""

    @abstractmethod
    def close(self) -> None: ...


class GymnasiumEnvs(Envs):
    """Logic shared by single and vector envs: action masks and the task's episode boundaries."""

    def __init__(self, count: int, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        self.count, self.observation_space, self.action_space = count, observation_space, action_space
        self._choice_count = count_choices(action_space)
        self._has_observation_mask = has_observation_mask(observation_space, action_space)
        self._has_task_reports = False
        self._trusts_episode_info = True
        self._pending_ends: dict[int, float] = {}
        """The success of each episode that a wrapper ended, by env. The next reset shows whether the task continues."""

    @abstractmethod
    def map_envs(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        """`function(env, *row)` for the vector env, if there is one, and then for each single env in its process."""

    @abstractmethod
    def get_position(self) -> dict[str, Any]:
        """The state of this object, without that of its envs."""

    @abstractmethod
    def set_position(self, position: dict[str, Any]) -> None: ...

    def _defer_ends(self, ends: np.ndarray, is_final: np.ndarray) -> np.ndarray:
        """Return the `ends` [K] of training episodes for which `is_final` [K]. The others become pending."""
        deferred = ends[~is_final]
        self._pending_ends.update(zip(deferred["env"].tolist(), deferred["success"].tolist(), strict=True))
        return ends[is_final]

    def _resolve_pending_ends(self, ends: np.ndarray, get_info: Callable[[int], dict[str, Any]]) -> np.ndarray:
        """After the envs in `began` are reset, return `ends` and the pending ends for which the task restarted."""
        pending = [(env, math.nan, self._pending_ends.pop(env)) for env in self.began if env in self._pending_ends]
        restarted = [end for end in pending if not get_info(end[0]).get(TASK_CONTINUES)]
        return np.concatenate((ends, np.array(restarted, TASK_END))) if restarted else ends

    def _split_observation_masks(self, obs: Any) -> Any:
        masks = obs["action_mask"]
        return masks if type(masks) is np.ndarray else split_members(self.observation_space["action_mask"], masks)  # type: ignore[index]


class EnvList(GymnasiumEnvs, Transient):
    """Single envs in this process. It is faster than `SyncVectorEnv` and keeps one info per env.

    Without `autoreset`, an env is reset only if a wrapper ends an episode that the task has not ended. `step_envs`
    may be a `ThreadedStepper`.
    """

    def __init__(
        self,
        envs: Sequence[gym.Env[Any, Any]],
        autoreset: bool = True,
        step_envs: Callable[..., Any] = boundary.step_envs,
    ) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space)
        self.envs, self._autoreset, self._step_envs = list(envs), autoreset, step_envs
        self.lease = Lease([env.unwrapped for env in envs])
        self._adapters, self._steppers = zip(*map(adapt_env, envs), strict=True)
        self._monitors = [adapter.monitor for adapter in self._adapters]
        self._has_task_reports = any(self._monitors)
        self._has_mask_methods = any(adapter.mask_owner is not None for adapter in self._adapters)
        self._trusts_episode_info = not any(map(has_statistics_wrapper, envs))
        self.draws: list[Any] = [None] * self.count
        """The state of each env's generator before it last reset itself."""

    def reset(self, seed: int | None) -> None:
        self.obs, self.info = self._reset_envs(range(self.count), seed)
        self.began, self._pending_ends = list(range(self.count)), {}

    def step(self, action: Any) -> Outcome:
        actions = split_members(self.action_space, clip_members(self.action_space, action))
        observations, rewards, terminations, truncations, infos = self._step_envs(self._steppers, actions)
        obs = stack_members(self.observation_space, observations, boundary.STEP_OBS)
        reward, terminated, truncated = boundary.convert_signals(rewards, terminations, truncations, self.count)
        infos, task_reward = self._convert_infos(infos, obs, "step"), reward
        if self._has_mask_methods:
            infos = list(map(EnvAdapter.add_method_mask, self._adapters, infos, terminated))
        if self._has_task_reports:
            pairs = zip(self._monitors, reward.tolist(), strict=True)
            task_reward = np.array(
                [default if monitor is None else monitor.take_reward(default) for monitor, default in pairs]
            )
        self.obs, self.info, self.began = obs, infos.copy(), _find_done_rows(terminated, truncated)
        ends = self._end_episodes(infos, truncated) if self.began else NO_TASK_ENDS
        return Outcome(None, obs, reward, terminated, truncated, infos, task_reward, ends)

    def masks(self) -> np.ndarray | None:
        if not (self._choice_count and any(self.info)):
            return None
        rows = [info["action_mask"] for info in self.info if "action_mask" in info]
        if rows and len(rows) < self.count:
            rows = [info.get("action_mask", np.ones(self._choice_count, bool)) for info in self.info]
        return np.array(rows) if rows else None

    def map_envs(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        return [function(*row) for row in zip(self.envs, *columns, strict=True)]

    def get_position(self) -> dict[str, Any]:
        masks = [{key: info[key] for key in info.keys() & {"action_mask"}} for info in self.info]
        return {"obs": self.obs, "began": self.began, "infos": masks, "draws": self.draws}

    def set_position(self, position: dict[str, Any]) -> None:
        self.obs, self.began, self.info, self.draws = (position[key] for key in ("obs", "began", "infos", "draws"))

    def close(self) -> None:
        if self.lease.release():
            for env in self.envs:
                env.close()

    def _convert_infos(self, infos: Sequence[Any], obs: Any, method: str) -> list[dict[str, Any]]:
        """The infos of N envs, each with the one flat mask that it and its row of `obs` [N, ...] allow."""
        infos = boundary.convert_infos(infos, self.action_space, self._choice_count, method)
        for row, mask in enumerate(self._split_observation_masks(obs)) if self._has_observation_mask else ():
            infos[row] = boundary.add_mask(infos[row], mask, self.action_space, self._choice_count, _OBSERVATION_MASK)
        return infos

    def _end_episodes(self, infos: list[dict[str, Any]], truncated: np.ndarray) -> np.ndarray:
        """Reset the envs in `began`, and return the ends of the task's episodes."""
        rows, has_ended = [], []
        for index in self.began:
            infos[index] = info = copy_containers(infos[index]) if infos[index] else {}  # reset may refill the dict
            reported = get_reported_return(info) if info and self._trusts_episode_info else None
            monitor = self._monitors[index]
            has_task_ended, reported = (True, reported) if monitor is None else monitor.get_ending()
            rows.append((index, reported, get_success(info) if info else None))  # NumPy converts None to NaN
            has_ended.append(has_task_ended)
        ends = np.array(rows, TASK_END)
        if not all(has_ended):
            ends = self._defer_ends(ends, truncated[self.began] | has_ended)
        if not (indices := self.began if self._autoreset else list(self._pending_ends)):
            return ends
        for index in indices:
            self.draws[index] = get_generator_state(self.envs[index])
        obs, reset_infos = self._reset_envs(indices, None)
        self.obs = obs if len(indices) == self.count else _replace_rows(self.obs, indices, obs)
        for index, info in zip(indices, reset_infos, strict=True):
            self.info[index] = info
        return self._resolve_pending_ends(ends, self.info.__getitem__) if self._pending_ends else ends

    def _reset_envs(self, indices: Sequence[int], seed: int | None) -> tuple[Any, list[dict[str, Any]]]:
        observations, infos = [], []
        for index in indices:
            arguments = {"seed": None if seed is None else seed + index}
            obs, info = self._adapters[index].reset_task(self._steppers[index], arguments)
            observations.append(obs)
            infos.append(info)
        obs = stack_members(self.observation_space, observations, boundary.RESET_OBS)
        return obs, self._convert_infos(infos, obs, "reset")


def _find_done_rows(terminated: np.ndarray, truncated: np.ndarray) -> list[int]:
    done = terminated | truncated if 1 in truncated.tobytes() else terminated  # a tenth of the time of `any`
    return done.nonzero()[0].tolist()


def _replace_rows(tree: Any, indices: list[int], rows: Any) -> Any:
    """A copy of `tree` [n, ...] with `rows` [len(indices), ...] at `indices`."""
    if type(tree) is not np.ndarray:
        return tree_map(lambda leaf, new: _replace_rows(leaf, indices, new), tree, rows)
    tree = tree.copy()
    if len(indices) == 1:  # faster than indexing by a list
        tree[indices[0]] = rows[0]
    else:
        tree[indices] = rows
    return tree


class _IgnoreInterrupts:
    """Ignores SIGINT in the process that unpickles it. Ctrl-C would otherwise terminate an env's workers."""

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.signal, (signal.SIGINT, signal.SIG_IGN)


class Vectorised(GymnasiumEnvs, Transient):
    """A Gymnasium vector env in any of the three autoreset modes."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.env = env
        self.lease = Lease([env, env.unwrapped, *(member.unwrapped for member in list_members(env))])
        # The attribute first: older Gymnasium releases share `metadata` between all envs of a class.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if isinstance(env.unwrapped, AsyncVectorEnv):
            env.unwrapped.set_attr("_interrupt_handler", _IgnoreInterrupts())
        self._has_task_reports = any(map_members(env, install_adapter)) | native.install_task_reports(env)
        self._trusts_episode_info = not (has_statistics_wrapper(env) or any(map_members(env, has_statistics_wrapper)))
        self._monitor, self._mask_owner = monitor_task(env), find_mask_owner(env)

    def reset(self, seed: int | None) -> None:
        if seed is not None and native.is_ale_vector_env(self.env):
            seed %= 2**31 - self.count  # env i gets `seed + i`, as an int32
        if seed is not None and native.is_envpool(self.env):
            self.env, seed = native.rebuild_envpool(self.env, seed=seed), None
            native.install_task_reports(self.env)
            self._monitor = monitor_task(self.env)
        self.obs, infos = self._reset_envs(seed=seed)
        self.began, self._pending_ends, self._mask = list(range(self.count)), {}, self._get_mask(infos)
        self._resetting: list[int] = []

    def step(self, action: Any) -> Outcome:
        action = _convert_to_dicts(tree_map(np.array, clip_members(self.action_space, action)))
        obs, reward, terminated, truncated, raw_info = boundary.call_step(self.env.step, action)
        reward, terminated, truncated = boundary.convert_signals(reward, terminated, truncated, self.count)
        task_reward = reward if self._monitor is None else self._monitor.take_reward(reward)
        self.obs, next_infos = next_obs, infos = self._convert_batch(obs, raw_info, "step")
        self.began = done_rows = _find_done_rows(terminated, truncated)
        envs = None
        if self._mode is AutoresetMode.NEXT_STEP:  # the step after an episode's end only resets the env
            self.began, self._resetting = self._resetting, done_rows
            if self.began:
                is_real = np.ones(self.count, bool)
                is_real[self.began] = False
                envs = is_real.nonzero()[0]
                done_rows = done_rows and _find_done_rows(terminated & is_real, truncated & is_real)
        elif done_rows and self._mode is AutoresetMode.SAME_STEP:  # the last step is inside the next episode's info
            final_obs, raw_info = boundary.get_final_steps(self.observation_space, raw_info, done_rows, self.count)
            next_obs = _replace_rows(next_obs, done_rows, final_obs)
            final_infos = self._add_masks(convert_vector_info(raw_info, self.count, "step"), next_obs, None)
            infos = infos.replace_rows(terminated | truncated, final_infos)
        elif done_rows:
            obs, reset_infos = self._reset_envs(options={"reset_mask": terminated | truncated})
            self.obs = _replace_rows(next_obs, done_rows, tree_map(lambda leaf: leaf[done_rows], obs))
            next_infos = infos.replace_rows(terminated | truncated, reset_infos)
        self._mask = self._get_mask(next_infos)
        if self._mask is not None:
            self._mask[self._resetting] = True  # these actions are ignored, and their masks may allow none
        outcome = Outcome(None, next_obs, reward, terminated, truncated, infos, task_reward, NO_TASK_ENDS)
        if done_rows or self._has_task_reports:
            outcome = self._score_step(outcome, infos, done_rows, next_infos)
        return outcome if envs is None else _select_envs(outcome, envs)

    def masks(self) -> np.ndarray | None:
        return self._mask

    def map_envs(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        return map_envs(self.env, function, *columns)

    def get_position(self) -> dict[str, Any]:
        position = {"obs": self.obs, "began": self.began, "mask": self._mask, "resetting": self._resetting}
        return position | {"pending_ends": self._pending_ends}

    def set_position(self, position: dict[str, Any]) -> None:
        self.obs, self.began, self._mask = position["obs"], position["began"], position["mask"]
        self._resetting, self._pending_ends = position["resetting"], position["pending_ends"]
        base = self.env.unwrapped
        if self._mode is AutoresetMode.NEXT_STEP and isinstance(base, SyncVectorEnv | AsyncVectorEnv):
            # Only a step sets their autoreset flags, which an async worker keeps in a local variable.
            # The first step clears those that are set.
            for indices in ((), self._resetting):
                self.map_envs(skip_next_step, [False, *(index in indices for index in range(self.count))])
                base.step(_convert_to_dicts(create_placeholder(base.single_action_space, (self.count,))))

    def close(self) -> None:
        if self.lease.release():
            self.env.close()

    def _reset_envs(self, **arguments: Any) -> tuple[Any, InfoColumns]:
        return self._convert_batch(*boundary.call_reset(self.env.reset, arguments), "reset")

    def _score_step(
        self, outcome: Outcome, infos: InfoColumns, done_rows: list[int], next_infos: InfoColumns
    ) -> Outcome:
        """Fill in `task_reward` and `task_ends`. The members' reports are removed from the infos."""
        reported: Any = math.nan
        success: Any = math.nan
        if done_rows and infos.columns:
            final_infos = infos.select_rows(done_rows)
            success = read_successes(final_infos, len(done_rows))
            reported = read_reported_returns(final_infos, len(done_rows)) if self._trusts_episode_info else reported
        ends = create_task_ends(done_rows, reported, success)
        if not self._has_task_reports:
            return outcome._replace(task_ends=ends)
        defaults = np.ones((self.count, 3))
        defaults[:, 0], defaults[done_rows, 2] = outcome.task_reward, reported
        task_reward, has_ended, reported = infos.read_numbers((TASK_STEP,), defaults).T
        ends["reported_return"] = reported[done_rows]
        ends = self._defer_ends(ends, (outcome.truncated | (has_ended != 0))[done_rows])
        return outcome._replace(
            info=infos.drop_keys(TASK_STEP, TASK_CONTINUES),
            task_reward=task_reward,
            task_ends=self._resolve_pending_ends(ends, next_infos.__getitem__),
        )

    def _convert_batch(self, obs: Any, info: Any, method: str) -> tuple[Any, InfoColumns]:
        name = boundary.STEP_OBS if method == "step" else boundary.RESET_OBS
        obs = boundary.convert_batch(self.observation_space, obs, name, self.count)
        return obs, self._add_masks(convert_vector_info(info, self.count, method), obs, self._mask_owner)

    def _add_masks(self, infos: InfoColumns, obs: Any, mask_owner: Any) -> InfoColumns:
        """`infos`, with the one flat `action_mask` [n, A] that it, `obs` and `mask_owner` allow."""
        if not (self._choice_count and (infos.columns or self._has_observation_mask or mask_owner is not None)):
            return infos

        def convert(masks: Any, name: str) -> np.ndarray:
            rows = boundary.split_rows(masks, self.count, name)
            return boundary.convert_masks(rows, self.action_space, self._choice_count, name)

        masks, is_present = [], np.ones(self.count, bool)
        if self._has_observation_mask:
            masks.append(convert(self._split_observation_masks(obs), _OBSERVATION_MASK))
        if mask_owner is not None:
            masks.append(convert(read_action_masks(mask_owner), "action_masks()"))
        if "action_mask" in infos:
            values, has_mask = infos.columns.get(_MASK_KEY) or (
                [infos[row].get("action_mask") for row in range(self.count)],  # nested, as the action space is
                is_present,
            )
            is_present = is_present if masks else has_mask
            masks.append(convert(values, 'info["action_mask"]') | ~has_mask[:, None])
        if not masks:
            return infos
        return InfoColumns(infos.drop_keys("action_mask").columns | {_MASK_KEY: (np.all(masks, 0), is_present)})

    def _get_mask(self, infos: InfoColumns) -> np.ndarray | None:
        if not (self._choice_count and _MASK_KEY in infos.columns):
            return None
        legal, is_present = infos.columns[_MASK_KEY]
        return legal | ~is_present[:, None]


def _select_envs(outcome: Outcome, envs: np.ndarray) -> Outcome:
    _, next_obs, reward, terminated, truncated, infos, task_reward, ends = outcome
    next_obs, infos = tree_map(lambda leaf: leaf.take(envs, 0), next_obs), infos.select_rows(envs)  # type: ignore[union-attr]
    return Outcome(envs, next_obs, reward[envs], terminated[envs], truncated[envs], infos, task_reward[envs], ends)


def _convert_to_dicts(tree: Any) -> Any:
    if hasattr(tree, "keys"):
        return {key: _convert_to_dicts(part) for key, part in tree.items()}
    return tuple(map(_convert_to_dicts, tree)) if isinstance(tree, tuple) else tree
