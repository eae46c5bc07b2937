"""The stage that steps the envs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.agents.recall import PolicyState
from workbench.checkpoint.file import warn_caller
from workbench.core.batch import copy_containers, tree_map
from workbench.core.checks import Count, Natural, NonFiniteError, find_non_finite_field, validate_arguments
from workbench.core.spaces import create_placeholder
from workbench.core.state import Stateful, make_state_keys
from workbench.envs.action_log import ActionLog
from workbench.envs.infos import InfoColumns
from workbench.envs.scoring import accumulate_scores
from workbench.envs.source import EnvSource, Vectorization
from workbench.envs.stepping import EnvList, Outcome
from workbench.replay import DequeBuffer, ReplayBuffer
from workbench.training.context import Context, Stage


class Collector(Stage, Stateful):
    """Takes `steps_per_collect` steps in each env an iteration, and adds them to the buffer.

    Args:
        env: a Gymnasium id, a function that makes an env, an env or a vector env. An id or function is
            made as many times as the buffer has envs.
        agent: anything with `explore(obs, mask)`. Arrays that it puts in `agent.policy_info` join the info.
        vectorization: how the envs of an id or a function step: "sync" sequentially, in "threads", or "async" in one
            process each. "auto" uses an id's own vector implementation, threads for MuJoCo ids, and otherwise "sync".
        warmup_steps: actions are random until this env step.
    """

    state_type = "wb.Collector"
    state_keys = make_state_keys(
        "agent",
        "buffer",
        "envs",
        "steps_per_collect",
        "warmup_steps",
        seed="_seed",
        action_log="_action_log",
        policy_state="_policy_state",
        is_ready="_is_ready",
        step_count="_step_count",
        returns="_returns",
        lengths="_lengths",
    )
    unsaved = ("_stacked", "_mask")
    _returns: np.ndarray
    _lengths: np.ndarray

    @validate_arguments
    def __init__(
        self,
        env: Any,
        agent: Any,
        buffer: Any,
        *,
        steps_per_collect: Count = 1,
        n_envs: Count | None = None,
        vectorization: Vectorization = "auto",
        warmup_steps: Natural = 0,
        seed: Natural | None = None,
    ) -> None:
        self.source, self.agent, self.buffer = EnvSource.of(env), agent, buffer
        self.steps_per_collect, self.warmup_steps = steps_per_collect, warmup_steps
        n_envs = n_envs or self.source.fixed_count or getattr(buffer, "n_envs", 1)
        self.envs = self.source.create_vectorized_envs(n_envs, vectorization)
        count, stack = self.envs.count, getattr(agent, "stack", 1)
        for name, expected in (("n_envs", count), ("stack", stack)):
            if not isinstance(buffer, DequeBuffer) and getattr(buffer, name, expected) != expected:
                raise ValueError(
                    f"The buffer has {name}={getattr(buffer, name)}, but the env and agent need {expected}"
                )
        if (players := getattr(agent, "players", 1)) != self.envs.players:
            raise ValueError(
                f"The agent learns for {players} player(s), but {self.envs.players} take turns in this env. "
                "An agent that was given a game goes with wb.SelfPlay(game), and no other does."
            )
        if isinstance(buffer, DequeBuffer) and stack > 1:
            raise ValueError("Frame stacks need a ReplayBuffer")
        if isinstance(buffer, ReplayBuffer):
            buffer.reserve(create_placeholder(self.envs.observation_space), create_placeholder(self.envs.action_space))
            buffer.spaces, buffer.players = (self.envs.observation_space, self.envs.action_space), players
        self._seed = seed
        self._action_log = ActionLog(self.envs, self.source)
        self._policy_state = PolicyState.of(agent)
        self._is_ready = False
        self._step_count = 0

    def work(self, ctx: Context) -> Iterator[bool]:
        while self._step_count < self.steps_per_collect:
            yield True
            self._step_envs(ctx)
            self._step_count += 1
        self._step_count = 0

    @property
    def can_save_while_paused(self) -> bool:
        return type(self).work is Collector.work

    def close(self) -> None:
        self.envs.close()

    def on_restore(self, ctx: Context, replay: bool) -> None:
        """Return the envs to their saved state, or else truncate their open episodes."""
        warning, count, was_env_list = "", self.envs.count, self._action_log.was_env_list
        if self.source.uses_vector_entry_point(count) and was_env_list != isinstance(self.envs, EnvList):
            self.envs.close()  # an id's two implementations draw different random numbers
            self.envs = self.source.create_env_list(count) if was_env_list else self.source.create_training_envs(count)
            self._action_log.attach_envs(self.envs)
        if self._is_ready and replay:
            try:
                self.envs.lease.acquire()
                if differing := self._action_log.replay():
                    warning = (
                        f"{self.source.name} shows the saved observations, but training may go on differently: "
                        f"replaying it did not bring back {', '.join(differing)}."
                    )
                self._stacked, self._mask = self._policy_state.current(self.envs.obs), self.envs.masks()
                self._returns, self._lengths = np.array(self._returns), np.array(self._lengths)
                self.envs.lease.is_revoked = False
            except Exception as error:
                self._is_ready = False
                warning = (
                    f"{self.source.name} could not be brought back to where it stood ({error}). Its open episodes "
                    "are closed as truncated, and training goes on with new ones."
                )
        elif replay:
            self._action_log.restore_attributes()
        self._action_log.restore_statistics()
        if not (self._is_ready and replay):
            self._is_ready = False
            self._seed = self._action_log.derive_next_seed(ctx.env_step) if self._seed is None else self._seed
            if isinstance(self.buffer, ReplayBuffer):
                self.buffer.end_episodes()
        if warning:
            warn_caller(warning)

    def _reset_envs(self, ctx: Context) -> None:
        self.envs.lease.acquire()
        self._is_ready = False
        if isinstance(self.buffer, ReplayBuffer):
            self.buffer.end_episodes()
        self._action_log.reset(self._seed)
        self._seed = None
        self._returns, self._lengths = np.zeros(self.envs.count), np.zeros(self.envs.count, np.int64)
        self._read_observations(ctx)

    def _read_observations(self, ctx: Context) -> None:
        """Update the policy's input and the action masks from the envs' current observations."""
        if self.envs.began:
            _require_finite(self.envs.obs, ctx.env_step, "after a reset")
        self._stacked, self._mask = self._policy_state.push(self.envs.obs, self.envs.began), self.envs.masks()
        self._is_ready, self.envs.lease.is_revoked = True, False

    def _step_envs(self, ctx: Context) -> None:
        if not self._is_ready or self.envs.lease.is_revoked:
            self._reset_envs(ctx)
        agent, obs, mask = self.agent, self.envs.obs, self._mask
        agent.env_step = ctx.env_step
        if ctx.env_step < self.warmup_steps:
            action = agent.random_actions(self.envs.count, mask)
        else:
            action = agent.explore(self._stacked, mask)
        # If anything fails from here on, the envs' state is unknown, so the next call resets them.
        self._is_ready = False
        outcome = self._action_log.step(action)
        acting_info = {} if mask is None else {"acting_mask": mask}
        if self._policy_state.memory_size:
            acting_info = {"acting_memory": self._stacked.memory} | acting_info
        if (envs := outcome.env) is not None:
            obs, action = tree_map(lambda leaf: leaf[envs], (obs, action))
            acting_info = {name: rows[envs] for name, rows in acting_info.items()}
        _require_finite(outcome.next_obs, ctx.env_step + 1, "from the env")
        if not math.isfinite(sum(outcome.reward.tolist())):
            _require_finite(outcome.reward, ctx.env_step + 1, "from the env", "reward")
        self._store_transitions(obs, action, acting_info, outcome)
        if ctx.env_step >= self.warmup_steps and getattr(agent, "policy_info", None):
            self._store_policy_info(agent.policy_info, outcome.env)
        self._record_episodes(ctx, outcome)
        self._read_observations(ctx)

    def _store_transitions(self, obs: Any, action: Any, acting_info: dict[str, np.ndarray], outcome: Outcome) -> None:
        envs, next_obs, reward, terminated, truncated, infos = outcome[:6]
        infos = _add_info_fields(infos, acting_info) if acting_info else infos
        arrays = (obs, action, reward, next_obs, terminated, truncated)
        if isinstance(self.buffer, DequeBuffer):
            for row, env in enumerate(outcome.list_envs()):
                names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
                record = dict(zip(names, tree_map(lambda leaf, row=row: leaf[row].copy(), arrays), strict=True))
                self.buffer.push(record, {"env": env, "info": copy_containers(infos[row])})
        elif envs is not None or len(reward) > 1:
            info = (infos.to_dict() or None) if isinstance(infos, InfoColumns) else infos if any(infos) else None
            self.buffer.add(*arrays, info, **{} if envs is None else {"env": envs})
        else:
            obs, action, next_obs = (
                tree_map(_get_first_row, obs),
                tree_map(_get_first_row, action),
                tree_map(_get_first_row, next_obs),
            )
            self.buffer.add(obs, action, reward.item(), next_obs, terminated.item(), truncated.item(), infos[0] or None)

    def _store_policy_info(self, policy_info: dict[str, np.ndarray], envs: np.ndarray | None) -> None:
        policy_info = policy_info if envs is None else {name: rows[envs] for name, rows in policy_info.items()}
        count = self.envs.count if envs is None else len(envs)
        self.buffer.update_info(range(self.buffer.added - count, self.buffer.added), policy_info)

    def _record_episodes(self, ctx: Context, outcome: Outcome) -> None:
        ctx.env_step += len(outcome.reward)
        if scores := accumulate_scores(outcome, self._returns, self._lengths, self.envs.players):
            episodes = {"return": scores.episode_return, "length": scores.length}
            if 0 in np.isnan(scores.success).tobytes():
                episodes["success"] = scores.success
            ctx.history.tables["episodes"].extend(ctx.env_step, episodes)
            ctx.env_episode += len(scores.env)


def _add_info_fields(infos: Any, fields: dict[str, np.ndarray]) -> Any:
    """A copy of an `Outcome`'s `infos` with the `fields` [N, ...]."""
    if isinstance(infos, InfoColumns) or not any(infos):
        columns = infos.columns if isinstance(infos, InfoColumns) else {}
        return InfoColumns(columns | {(name,): (rows, np.ones(len(rows), bool)) for name, rows in fields.items()})
    return [{**info, **{name: rows[row] for name, rows in fields.items()}} for row, info in enumerate(infos)]


def _get_first_row(leaf: np.ndarray) -> np.ndarray:
    return leaf[0, ...]


def _is_finite(tree: Any) -> bool:
    if type(tree) is np.ndarray:
        return tree.dtype.kind != "f" or 0 not in np.isfinite(tree).tobytes()  # faster than `all`
    return all(map(_is_finite, tree if type(tree) is tuple else tree.values()))


def _require_finite(tree: Any, step: int, origin: str, name: str = "obs") -> None:
    if not _is_finite(tree):
        field = find_non_finite_field(tree, name)
        raise NonFiniteError(f"{field} {origin} is not finite at env step {step:,}. It has not been stored.")
