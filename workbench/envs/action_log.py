"""Restores the state of envs from a snapshot of their attributes, or by replaying their seed and actions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import groupby, islice
from typing import Any

import numpy as np

from workbench.core.batch import iterate_leaves, tree_map
from workbench.core.progress import create_progress_bar
from workbench.core.state import check_keys
from workbench.envs import attributes, snapshots
from workbench.envs.layers import get_generator_state, set_generator_state
from workbench.envs.pages import MAX_ACTION_BYTES, Pages
from workbench.envs.source import EnvSource
from workbench.envs.stepping import EnvList, Envs, GymnasiumEnvs, Outcome, Vectorised

_PAGE_STEPS = 256
_TRIAL_STEPS = 128
"""The first steps of the log, which show whether a snapshot holds the envs' whole state."""


class ActionLog:
    """Resets and steps envs, and logs the seed, the actions, and each env's generator before its episode began."""

    def __init__(self, envs: Envs, source: EnvSource) -> None:
        self._source = source
        self.attach_envs(envs)
        self._actions: list[Any]
        self._trial_actions: list[Any]
        self._start_log(None, [])
        self._target: dict[str, Any] = {}

    def attach_envs(self, envs: Envs) -> None:
        self._envs = envs
        self._is_replayed = isinstance(envs, GymnasiumEnvs)  # self-play is plain data, which is saved as it is
        self._baselines = self._map_envs(attributes.hash_values)

    @property
    def was_env_list(self) -> bool:
        """Whether the loaded log, of several envs, has one entry for each and none for a vector env."""
        return len(self._target.get("values") or self._target.get("draws", ())) == self._envs.count

    def reset(self, seed: int | None) -> None:
        self._start_log(seed, [get_generator_state(env) for env in self._list_local_envs()])
        self._envs.reset(seed)

    def step(self, action: Any) -> Outcome:
        if not self._is_replayed:
            return self._envs.step(action)
        self._actions.append(tree_map(np.array, action))
        outcome = self._envs.step(action)
        self._steps += 1
        if self._envs.began:
            self._episode_starts[self._envs.began] = self._steps
        if len(self._actions) == _PAGE_STEPS:
            self._flush_page()
        return outcome

    def state_dict(self) -> dict[str, Any]:
        target: dict[str, Any] = {}
        if self._is_replayed:
            target["values"] = self._map_envs(attributes.read_values, self._baselines)
        if self._is_replayed and hasattr(self._envs, "obs"):
            target |= {
                "obs": snapshots.hash_observations(self._envs.obs),
                "began": self._envs.began,
                "draws": getattr(self._envs, "draws", []),
            }
            target["attributes"] = [attributes.hash_attributes(env) for env in self._list_local_envs()]
            target["statistics"] = [
                statistics for group in self._map_envs(attributes.read_statistics) for statistics in group
            ]
        if isinstance(self._envs, EnvList) and hasattr(self._envs, "obs"):
            target["position"] = (self._envs.obs, self._envs.get_position()["infos"])
        if isinstance(self._envs, GymnasiumEnvs) and self._trial_actions:
            target |= {"snapshot": snapshots.take_snapshot(self._envs), "trial_actions": self._trial_actions}
        fields = {
            "seed": self._seed,
            "first_draws": self._initial_rng_states,
            "steps": self._steps,
            "pages": self._pages.read(),
        }
        return fields | {
            "actions": _stack_actions(self._actions),
            "began_at": self._episode_starts.tolist(),
            "goal": target,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads only the log. `replay` steps the envs."""
        check_keys(state, ("seed", "first_draws", "steps", "pages", "actions", "began_at", "goal"), type(self).__name__)
        if len(state["began_at"]) != self._envs.count:
            raise ValueError(f"it had {len(state['began_at'])} envs, and has {self._envs.count} here")
        self._start_log(state["seed"], state["first_draws"])
        self._steps, self._pages, self._episode_starts = (
            state["steps"],
            Pages(state["pages"]),
            np.array(state["began_at"]),
        )
        self._actions, self._target = list(_iterate_rows(state["actions"])), state["goal"]
        first_page = state["pages"][0] if state["pages"] else None
        self._trial_actions = self._target.get("trial_actions", first_page["actions"] if first_page else [])

    def replay(self) -> list[str]:
        """Bring the envs to the loaded state. Raises if that fails, and else names their attributes that differ.

        Of single envs, only the open episodes are repeated if that gives, on a spare env, the same attributes.
        Otherwise the snapshot is applied where that can be verified, or else all steps are repeated. Attributes that
        were changed from outside during the run are then set to their saved values.
        """
        envs, target = self._envs, self._target
        if not isinstance(envs, GymnasiumEnvs):
            return []
        try:
            if isinstance(envs, EnvList) and all(map(self._is_episode_replayable, range(envs.count))):
                singles = [self._replay_episode(env, index) for index, env in enumerate(envs.envs)]
                obs = tree_map(lambda *rows: np.concatenate(rows), *(single.obs for single in singles))
                self._set_position(obs, [single.info[0] for single in singles])
            elif self._restore_snapshot(envs):
                return []
            else:
                self._replay_all()
            _check_observations(envs, target["obs"])
        except Exception as error:
            self.restore_attributes(revert := self._is_deterministic())
            if differing := self._list_differing_attributes():
                raise ValueError(f"{error}; {', '.join(differing)} differ from the saved values") from error
            if not (revert and self._is_state_in_attributes()):
                raise
            self._set_position(*target["position"])
            return []
        self.restore_attributes(bool(self._list_differing_attributes()) and self._is_deterministic())
        return self._list_differing_attributes()

    def restore_attributes(self, revert: bool = False) -> None:
        """Set the attributes that changed during the saved run, such as a curriculum's level, to their values."""
        if values := self._target.get("values"):
            self._map_envs(attributes.write_values, self._baselines, values, [revert] * len(values))

    def restore_statistics(self) -> None:
        """Those of normalising wrappers, which the agent relies on even if the episodes are lost."""
        if saved := list(self._target.get("statistics", ())):
            counts = map(len, self._map_envs(attributes.read_statistics))
            groups = [[saved.pop(0) for _ in range(min(count, len(saved)))] for count in counts]
            self._map_envs(attributes.write_statistics, groups)

    def derive_next_seed(self, env_step: int) -> int | None:
        """For envs that have to start anew: repeatable, but not the episodes that training began with."""
        return None if self._seed is None else int(np.random.SeedSequence([self._seed, env_step]).generate_state(1)[0])

    def _start_log(self, seed: int | None, draws: list[Any]) -> None:
        self._seed, self._initial_rng_states, self._steps = seed, draws, 0
        self._episode_starts = np.zeros(self._envs.count, np.int64)
        self._actions, self._pages, self._trial_actions = [], Pages(), []

    def _flush_page(self) -> None:
        digest = snapshots.hash_observations(self._envs.obs)
        self._pages.append({"actions": _stack_actions(self._actions), "obs": digest})
        if self._steps == _PAGE_STEPS:  # kept separately, because the page may be dropped
            self._trial_actions = _stack_actions(self._actions[:_TRIAL_STEPS])
        self._actions = []
        self._pages.drop_if_too_large(before=int(self._episode_starts.min()) // _PAGE_STEPS)

    def _read_pages(self, step: int) -> list[Any]:
        pages = self._pages.read(step // _PAGE_STEPS)
        if not all(pages):
            raise ValueError(
                f"its actions took over {MAX_ACTION_BYTES >> 20} MB or filled the disk, so the early ones were not kept"
            )
        return pages

    def _iterate_actions(self, pages: list[Any]) -> Iterator[Any]:
        """The actions in `pages`, followed by those that are not yet in a page."""
        segments = [segment for page in pages for segment in page["actions"]]
        return _iterate_rows([*segments, *_stack_actions(self._actions)])

    def _iterate_actions_from(self, step: int) -> Iterator[Any]:
        return islice(self._iterate_actions(self._read_pages(step)), step % _PAGE_STEPS, None)

    def _repeat_first_reset(self) -> None:
        for env, state in zip(self._list_local_envs(), self._initial_rng_states, strict=False):
            set_generator_state(env, state)
        self._envs.reset(self._seed)

    def _restore_snapshot(self, envs: GymnasiumEnvs) -> bool:
        """Returns whether that succeeded. If not, the envs' plain attributes are as they were."""
        snapshot, starts = self._target.get("snapshot"), self._episode_starts
        if snapshot is None or any(None in state["digests"].values() for state in snapshot["envs"]):
            return False
        initial_values, initial_baselines = snapshots.read_all_values(envs), self._map_envs(attributes.hash_values)
        with suppress(Exception):  # replaying all steps then reports the cause
            self._repeat_first_reset()
            is_restorable = snapshots.is_state_in_attributes(
                envs, list(islice(_iterate_rows(self._trial_actions), _TRIAL_STEPS))
            )
            self._repeat_first_reset()
            is_restorable = is_restorable or snapshots.replay_open_episodes(
                envs, snapshot, self._seed, starts, list(self._iterate_actions_from(int(starts.min())))
            )
            if is_restorable and snapshots.apply_snapshot(envs, snapshot, self._baselines, self._target["values"]):
                return True
        self._map_envs(attributes.revert_values, initial_values, initial_baselines)
        return False

    def _replay_all(self) -> None:
        actions = self._iterate_actions(pages := self._read_pages(0))
        self._repeat_first_reset()
        progress = create_progress_bar(actions, "Replaying the env", self._steps, leave=False, delay=5)
        for step, action in enumerate(progress, 1):
            self._envs.step(action)
            if step % _PAGE_STEPS == 0:
                _check_observations(self._envs, pages[step // _PAGE_STEPS - 1]["obs"])

    def _replay_episode(self, env: Any, index: int) -> EnvList:
        start, states = int(self._episode_starts[index]), [self._initial_rng_states[index]]
        actions = (snapshots.select_env_row(action, index) for action in self._iterate_actions_from(start))
        states += [self._target["draws"][index]] if start else []
        return snapshots.OpenEpisode(None if self._seed is None else self._seed + index, states, actions).replay(env)

    def _set_position(self, obs: Any, infos: list[dict[str, Any]]) -> None:
        envs: Any = self._envs
        envs.set_position({"obs": obs, "infos": infos, "began": self._target["began"], "draws": self._target["draws"]})

    def _replay_on_spare(self, index: int) -> dict[str, str | None] | None:
        """The digests of a new env's attributes after the open episode of env `index`, or None if that raises."""
        with suppress(Exception), closing(self._source.create_twin()) as spare:
            self._replay_episode(spare, index)
            return attributes.hash_attributes(spare)
        return None

    def _is_episode_replayable(self, index: int) -> bool:
        expected = self._target["attributes"][index]
        return None not in expected.values() and self._replay_on_spare(index) == expected

    def _is_deterministic(self) -> bool:
        """Whether the same seed and actions give the same attributes. It is not established for vector envs."""
        return isinstance(self._envs, EnvList) and self._replay_on_spare(0) == (self._replay_on_spare(0) or {})

    def _is_state_in_attributes(self) -> bool:
        """Whether envs with the saved attributes are in the saved state, as far as that can be established."""
        is_opaque = any(None in digests.values() for digests in self._target["attributes"])
        return "position" in self._target and not (
            is_opaque or any(map(attributes.has_engine_state, self._list_local_envs()))
        )

    def _list_differing_attributes(self) -> list[str]:
        pairs = zip(map(attributes.hash_attributes, self._list_local_envs()), self._target["attributes"], strict=False)
        return sorted({name for actual, saved in pairs for name in saved if actual.get(name) != saved[name]})

    def _list_local_envs(self) -> list[Any]:
        """The envs that run in this process."""
        holder = self._envs.env.unwrapped if isinstance(self._envs, Vectorised) else self._envs
        return getattr(holder, "envs", [])

    def _map_envs(self, function: Callable[..., Any], *columns: list[Any]) -> list[Any]:
        return self._envs.map_envs(function, *columns) if isinstance(self._envs, GymnasiumEnvs) else []


def _check_observations(envs: Envs, digest: str) -> None:
    if snapshots.hash_observations(envs.obs) != digest:
        raise ValueError("the same seed and actions gave other observations")


def _stack_actions(actions: list[Any]) -> list[Any]:
    """In segments of one dtype, because an env may treat float32 and float64 differently."""

    def get_dtypes(action: Any) -> Any:
        return action.dtype if type(action) is np.ndarray else [leaf.dtype for _, leaf in iterate_leaves(action)]

    return [tree_map(lambda *rows: np.array(rows), *segment) for _, segment in groupby(actions, get_dtypes)]


def _iterate_rows(segments: list[Any]) -> Iterator[Any]:
    for segment in segments:
        for row in range(len(next(iterate_leaves(segment))[1])):
            yield tree_map(lambda leaf, row=row: leaf[row], segment)
