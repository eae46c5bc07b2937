"""Runs greedy episodes on separate envs."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.agents.recall import PolicyState
from workbench.core.checks import NonFiniteError, find_non_finite_field
from workbench.core.evaluation import Evaluation as Evaluation
from workbench.core.state import Transient
from workbench.envs.scoring import accumulate_scores, get_success
from workbench.envs.self_play import vary_openings
from workbench.envs.source import EnvSource
from workbench.envs.stepping import Envs, Outcome

MAX_EPISODE_STEPS = 30_000
"""Where an episode is cut if the env has no time limit of its own. Atari's usual limit is just below."""


def summarize_episodes(results: list[tuple[float, int, float | None]], cutoff_count: int, max_steps: int) -> Evaluation:
    """Each episode's return, length and success, of which `cutoff_count` did not end."""
    if cutoff_count:
        warnings.warn(
            f"{cutoff_count} of {len(results)} episodes had not ended after {max_steps:,} steps", stacklevel=5
        )
    returns, lengths, successes = zip(*results, strict=True)
    reported = any(success is not None for success in successes)
    return Evaluation(np.array(returns), np.array(lengths), np.array(successes, bool) if reported else None)


def derive_evaluation_seed(seed: int) -> int:
    """Hashed, so that evaluation does not replay the episodes of training, or of the next seed."""
    return int(np.random.SeedSequence([seed, 1]).generate_state(1)[0]) // 4


def create_exploring_copy(agent: Any, seed: int) -> Any:
    """A copy whose `greedy` is `explore`, with its own generator. `explore` may change any of an agent's state."""
    copied = copy.deepcopy(agent)
    copied.rng = np.random.default_rng([seed, 2])
    return SimpleNamespace(
        greedy=copied.explore, stack=getattr(agent, "stack", 1), memory_size=getattr(agent, "memory_size", 0)
    )


def iterate_greedy_steps(agent: Any, envs: Envs, seed: int) -> Iterator[tuple[Any, np.ndarray | None, Any]]:
    """Reset the envs, then yield the observations, the mask and its actions. The caller steps the envs."""
    envs.reset(derive_evaluation_seed(seed))
    policy_state = PolicyState.of(agent)
    while True:
        if field := find_non_finite_field(envs.obs, "obs"):
            raise NonFiniteError(f"{field} from the evaluation env is not finite")
        obs, mask = policy_state.push(envs.obs, envs.began), envs.masks()
        yield obs, mask, agent.greedy(obs, mask)


def step_finite(envs: Envs, action: Any) -> Outcome:
    """`envs.step(action)`, raising `NonFiniteError` for a reward that would make the return meaningless."""
    outcome = envs.step(action)
    if not math.isfinite(sum(outcome.task_reward.tolist())):
        raise NonFiniteError(f"reward from the env is not finite: {outcome.task_reward.tolist()}")
    return outcome


class EpisodeEvaluator(Transient):
    """Evaluates agents, keeping its envs between calls because some take long to make."""

    def __init__(self, source: EnvSource) -> None:
        self.source = source
        self._envs: Envs | None = None
        self._episode_count = 0

    def evaluate(self, agent: Any, episodes: int, seed: int, max_steps: int = MAX_EPISODE_STEPS) -> Evaluation:
        if self._envs is None or episodes != self._episode_count or self.source.has_stale_evaluation_envs:
            self.close()
            self._envs, self._episode_count = self.source.create_evaluation_envs(episodes), episodes
        envs = self._envs
        # A quota for each env: taking the first episodes to finish would favour short ones.
        quota = np.bincount(np.arange(episodes) % envs.count, minlength=envs.count)
        results: list[tuple[float, int, float | None]] = []
        cutoff_count = 0
        with vary_openings():
            while quota.any():
                cutoff_count += _run_episodes(agent, envs, seed + len(results), quota, max_steps, results)
        return summarize_episodes(results, cutoff_count, max_steps)

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close()


def _run_episodes(agent: Any, envs: Envs, seed: int, quota: np.ndarray, max_steps: int, results: list[Any]) -> int:
    """Run until each env has met its quota or exceeds `max_steps`. Returns the number of cut-off episodes."""
    returns, lengths = np.zeros(envs.count), np.zeros(envs.count, np.int64)
    is_active, cutoff_count = quota > 0, 0
    for step_count, (_, _, action) in enumerate(iterate_greedy_steps(agent, envs, seed), 1):
        outcome = step_finite(envs, action)
        scores = accumulate_scores(outcome, returns, lengths)
        for env, episode_return, length, success in zip(*(column.tolist() for column in scores or ()), strict=True):
            if is_active[env]:
                results.append((episode_return, length, None if math.isnan(success) else success))
                quota[env] -= 1
                is_active[env] = quota[env] > 0
        for env in np.flatnonzero(is_active & (lengths >= max_steps)).tolist() if step_count >= max_steps else ():
            stepped_envs = outcome.list_envs()
            info = outcome.info[stepped_envs.index(env)] if env in stepped_envs else {}
            results.append((float(returns[env]), int(lengths[env]), get_success(info)))
            quota[env] -= 1
            cutoff_count += 1
            is_active[env] = False
        if not is_active.any():
            break
    return cutoff_count
