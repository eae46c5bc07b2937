"""Plays an env with any policy, to record or to score it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from workbench.agents import Agent
from workbench.agents.recall import PolicyState
from workbench.core.batch import tree_map
from workbench.core.checks import Count, Natural, validate_arguments
from workbench.core.spaces import clip_members, iterate_leaf_spaces, split_members, stack_members
from workbench.demos import Demonstrations
from workbench.demos.demonstrations import CUT_OFF, encode_endings
from workbench.demos.fitting import get_branch_sizes
from workbench.envs.native import is_ale_vector_env, is_envpool
from workbench.envs.ownership import is_leased
from workbench.envs.scoring import compute_remainder, get_success
from workbench.envs.self_play import vary_openings
from workbench.envs.source import EnvSource
from workbench.envs.stepping import EnvList, Vectorised
from workbench.training.evaluation.results import (
    MAX_EPISODE_STEPS,
    Evaluation,
    derive_evaluation_seed,
    step_finite,
    summarize_episodes,
)
from workbench.training.rng import TorchStateScope
from workbench.training.run import Run

DRIVER_NOTE = "Another policy played, so rewards and next observations do not follow from the actions."


class EpisodeRecorder:
    """One episode while it is being recorded."""

    def __init__(self, env: Any, name: str, seed: int) -> None:
        if isinstance(env, VectorEnv) and not (env.num_envs == 1 and (is_ale_vector_env(env) or is_envpool(env))):
            raise TypeError("Recording needs a single env, an id or a function that makes one, not a vector env")
        self.envs = Vectorised(env) if isinstance(env, VectorEnv) else EnvList([env], autoreset=False)
        self.name = name
        self.envs.reset(seed)
        self.ending = CUT_OFF
        self.rewards: list[float] = []
        """The task's own, before any reward wrapper."""
        self.success: float | None = None
        self._observations, self._actions = [self.envs.obs], []  # type: ignore[var-annotated]
        self._masks: list[np.ndarray | None] = []

    @property
    def over(self) -> bool:
        return self.ending != CUT_OFF

    def step(self, action: Any, label: Any = None) -> None:
        """Take an action [1, ...], and record it or else `label`."""
        mask, outcome = self.envs.masks(), step_finite(self.envs, action)
        self._actions.append(clip_members(self.envs.action_space, action if label is None else label))
        # After the loss of a life the task goes on from what the wrapper's `reset` returned.
        self._observations.append(outcome.next_obs if len(outcome.task_ends) else self.envs.obs)
        self._masks.append(mask)
        self.rewards.append(float(outcome.task_reward[0]))
        self.success = get_success(outcome.info[0])
        for end in outcome.task_ends:
            self.rewards[-1] += compute_remainder(end, self.rewards)
            self.ending = int(encode_endings(outcome.terminated[0], outcome.truncated[0]))

    def get_demonstration(self) -> Demonstrations:
        envs, masks = self.envs, None
        if any(mask is not None for mask in self._masks):
            all_legal = np.ones((1, sum(get_branch_sizes(envs.action_space))), bool)
            masks = np.concatenate([all_legal if mask is None else mask for mask in self._masks])
        arrays = (tree_map(lambda *rows: np.concatenate(rows), *part) for part in (self._observations, self._actions))
        episode = np.array(self.rewards), np.array([len(self.rewards)]), np.array([self.ending])
        return Demonstrations(envs.observation_space, envs.action_space, *arrays, *episode, masks, self.name)  # type: ignore[call-arg]


def derive_episode_seed(seed: int, episode: int) -> int:
    """Hashed, so that recordings with neighbouring seeds share no episodes."""
    return int(np.random.SeedSequence([seed, 2, episode]).generate_state(1)[0])


class PolicyAdapter:
    """One interface to a function, an agent or a run that acts in one env."""

    def __init__(self, policy: Any) -> None:
        owner = getattr(policy, "__self__", None)
        if isinstance(owner, Run | Agent) and policy == owner.act:  # which would not be told where episodes begin
            policy = owner
        self.policy = policy.agent if isinstance(policy, Run) else policy
        self.is_agent = hasattr(self.policy, "greedy")
        if not self.is_agent and not callable(policy):
            raise TypeError(f"A policy is a function of the observation, an agent or a run, not {policy!r:.60}")
        self._policy_state = PolicyState.of(self.policy)

    def select_action(self, envs: EnvList | Vectorised, first: bool) -> Any:
        """The action [1, ...] for the current observation of `envs`."""
        if self.is_agent:
            if first and isinstance(self.policy, Agent) and _list_shapes(self.policy) != _list_shapes(envs):
                raise ValueError(
                    f"The policy is for {self.policy.observation_space} and {self.policy.action_space}, but the env "
                    f"has {envs.observation_space} and {envs.action_space}"
                )
            return self.policy.greedy(self._policy_state.push(envs.obs, envs.began), envs.masks())
        if first and hasattr(self.policy, "reset"):
            self.policy.reset()
        action = self.policy(split_members(envs.observation_space, envs.obs)[0])
        return stack_members(envs.action_space, [action], "The policy's action")


def _list_shapes(owner: Any) -> list[Any]:
    return [
        leaf.shape for space in (owner.observation_space, owner.action_space) for _, leaf in iterate_leaf_spaces(space)
    ]


def _record_episodes(
    env: Any, expert: Any, driver: Any, episodes: int, seed: int, max_steps: int
) -> Iterator[EpisodeRecorder]:
    source, expert_adapter, driver_adapter = (
        EnvSource(env),
        PolicyAdapter(expert),
        None if driver is None else PolicyAdapter(driver),
    )
    recording_env = source.create_spare() if is_leased(source.first) else source.first
    torch_state = TorchStateScope((driver_adapter or expert_adapter).policy, seed, None)
    try:
        for episode in range(episodes):
            with torch_state():
                recorder = EpisodeRecorder(recording_env, source.name, derive_episode_seed(seed, episode))
                while not recorder.over and len(recorder.rewards) < max_steps:
                    label = expert_adapter.select_action(recorder.envs, not recorder.rewards)
                    recorder.step(
                        label
                        if driver_adapter is None
                        else driver_adapter.select_action(recorder.envs, not recorder.rewards),
                        label,
                    )
            yield recorder
    finally:
        if recording_env is not env:
            recording_env.close()


@validate_arguments
def record(
    env: Any,
    expert: Any,
    episodes: Count = 20,
    seed: Natural = 0,
    *,
    driver: Any = None,
    max_steps: Count = MAX_EPISODE_STEPS,
) -> Demonstrations:
    """Record whole episodes, or their first `max_steps`.

    Args:
        env: a Gymnasium id, a function that makes an env, or an env, which is played itself and left open. Of an
            env that a run is training on, a copy is played.
        expert: a function from observation to action, an agent or a run. If a function has a `reset` method,
            that is called before each episode.
        driver: another such policy, which plays while the expert's actions are recorded.
    """
    demos = Demonstrations.join(
        [recorder.get_demonstration() for recorder in _record_episodes(env, expert, driver, episodes, seed, max_steps)]
    )
    if driver is not None:
        demos.notes = (DRIVER_NOTE,)
    return demos


@validate_arguments
def evaluate(
    env: Any, policy: Any, episodes: Count = 10, seed: Natural = 0, *, max_steps: Count = MAX_EPISODE_STEPS
) -> Evaluation:
    """Score any policy that `record` takes, one episode after another. The same seed gives the same starts."""
    results, cutoff_count = [], 0
    with vary_openings():
        for recorder in _record_episodes(env, policy, None, episodes, derive_evaluation_seed(seed), max_steps):
            results.append((sum(recorder.rewards), len(recorder.rewards), recorder.success))
            cutoff_count += not recorder.over
    return summarize_episodes(results, cutoff_count, max_steps)
