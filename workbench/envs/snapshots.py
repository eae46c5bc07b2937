"""Captures the state of envs as plain data, so that restoring it need not replay every step."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from workbench.core.batch import iterate_leaves, tree_map
from workbench.core.fingerprint import fingerprint
from workbench.core.spaces import stack_members
from workbench.envs import attributes
from workbench.envs.adapter import get_installed_adapter
from workbench.envs.layers import set_generator_state
from workbench.envs.scoring import monitor_task
from workbench.envs.stepping import EnvList, GymnasiumEnvs


class OpenEpisode(NamedTuple):
    """What replays one env's open episode."""

    seed: int | None
    """Of the env's first reset."""
    generator_states: list[Any]
    """Before the first reset and, unless that began this episode, before the latest one."""
    actions: Iterable[Any]
    """Each [1, ...]."""

    def replay(self, env: Any) -> EnvList:
        single = EnvList([env], autoreset=False)
        for state, seed in zip(self.generator_states, (self.seed, None), strict=False):
            set_generator_state(env, state)
            single.reset(seed)
        for action in self.actions:
            single.step(action)
        return single


def hash_observations(obs: Any) -> str:
    return fingerprint([leaf for _, leaf in iterate_leaves(obs)])


def read_all_values(envs: GymnasiumEnvs) -> list[Any]:
    """A copy of the plain attributes of each env of `map_envs`, whether or not they have changed."""
    return copy.deepcopy(envs.map_envs(_read_all_values))


def take_snapshot(envs: GymnasiumEnvs) -> dict[str, Any]:
    """The state of `envs` other than its attributes' values, and digests that verify those."""
    states = envs.map_envs(_capture_env)
    if isinstance(envs, EnvList):  # a vector env's members have an installed adapter, which records these
        for index, state in enumerate(states):
            state |= {"generator_state": envs.draws[index], "last_obs": select_env_row(envs.obs, index)}
    return copy.deepcopy({"position": envs.get_position(), "envs": states})


def apply_snapshot(envs: GymnasiumEnvs, snapshot: dict[str, Any], baselines: list[Any], values: list[Any]) -> bool:
    """Write `snapshot` and `values` into `envs`, which has been reset. Returns whether all digests then match."""
    snapshot, values = copy.deepcopy((snapshot, values))
    envs.set_position(snapshot["position"])
    return all(envs.map_envs(_restore_env, snapshot["envs"], baselines, values))


def is_state_in_attributes(envs: GymnasiumEnvs, actions: Sequence[Any]) -> bool:
    """Whether a snapshot from partway through `actions` repeats the remaining steps and a reset.

    It does not if a simulator, a closure or a global holds some of the state. `envs` must just have been reset.
    """

    def hash_steps_and_reset() -> list[str]:
        digests = [hash_observations(envs.step(action)[1:5]) for action in actions[split:]]
        if isinstance(envs, EnvList) or len(values) > 1:  # a vector env without members resets inside `step`
            envs.reset(None)
        return [*digests, hash_observations(envs.obs)]

    if any(envs.map_envs(attributes.has_engine_state)):
        return False
    split = len(actions) // 4
    for action in actions[:split]:
        envs.step(action)
    snapshot, values = take_snapshot(envs), read_all_values(envs)
    expected = hash_steps_and_reset()
    return apply_snapshot(envs, snapshot, [{}] * len(values), values) and hash_steps_and_reset() == expected


def replay_open_episodes(
    envs: GymnasiumEnvs, snapshot: dict[str, Any], seed: int | None, starts: np.ndarray, actions: Sequence[Any]
) -> bool:
    """Replay each single env's open episode. Returns whether all of them reach their saved observations.

    Args:
        starts: [n], the step at which each episode began.
        actions: [n, ...] for each step from the earliest of the `starts`.
    """
    states = [state for state in snapshot["envs"] if "last_obs" in state]
    if len(states) != envs.count:
        return False
    episodes: list[OpenEpisode | None] = [None] * (len(snapshot["envs"]) - envs.count)  # for a vector env itself
    for index, (state, start) in enumerate(zip(states, starts, strict=True)):
        rows = [select_env_row(action, index) for action in actions[start - starts.min() :]]
        generator_states = [state["generator_state"]] * (2 if start else 1)
        episodes.append(OpenEpisode(None if seed is None else seed + index, generator_states, rows))
    return all(envs.map_envs(_replay_env, snapshot["envs"], episodes))


def select_env_row(batch: Any, index: int) -> Any:
    return tree_map(lambda leaf: leaf[index : index + 1], batch)


def _read_all_values(env: Any) -> Any:
    return attributes.read_values(env, {})


def _capture_env(env: Any) -> dict[str, Any]:
    monitor, adapter = monitor_task(env), get_installed_adapter(env)
    state = {
        "digests": attributes.hash_attributes(env),
        "monitor": monitor and monitor.state_dict(),
        "statistics": attributes.read_statistics(env),
        "episode_counters": attributes.read_episode_counters(env),
    }
    if adapter is None or adapter.last_obs is None:
        return state
    obs = stack_members(env.observation_space, [adapter.last_obs])
    return state | {"generator_state": adapter.generator_state, "last_obs": obs}


def _restore_env(env: Any, state: dict[str, Any], baseline: Any, values: Any) -> bool:
    with suppress(Exception):  # it would terminate an async env's worker
        attributes.write_values(env, baseline, values, revert=True)
        attributes.write_episode_counters(env, state["episode_counters"])
        if monitor := monitor_task(env):
            monitor.load_state_dict(state["monitor"])
        if adapter := get_installed_adapter(env):
            adapter.generator_state = state["generator_state"]
            adapter.last_obs = tree_map(lambda leaf: leaf[0], state["last_obs"])
        return attributes.hash_attributes(env) == state["digests"]
    return False


def _replay_env(env: Any, state: dict[str, Any], episode: OpenEpisode | None) -> bool:
    if episode is None:
        return True
    # With the final statistics, a normalising wrapper reproduces the last observation.
    with suppress(Exception), attributes.freeze_statistics(env):
        attributes.write_statistics(env, state["statistics"])
        return hash_observations(episode.replay(env).obs) == hash_observations(state["last_obs"])
    return False
