"""One greedy episode of an agent that searches, with the search behind each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.agents.muzero import MuZero
from workbench.agents.planner import Planner
from workbench.core.batch import tree_map
from workbench.core.display import Viewable
from workbench.envs.source import EnvSource
from workbench.search import SearchResult
from workbench.training.evaluation.episodes import Episode, record_episode


class PredictionTrace(NamedTuple):
    steps: np.ndarray
    imagined: np.ndarray
    real: np.ndarray


@dataclass(frozen=True, repr=False)
class Plans(Viewable):
    """T steps, from each of which a learned model was unrolled for K along the actions really taken."""

    episode: Episode
    searches: list[SearchResult]
    returns: np.ndarray
    """[T]: the discounted return of the training rewards that followed, which is what the values predict, for the
    player to move. If the episode was cut short, the last search's value stands for the rest."""
    imagined_rewards: np.ndarray | None
    """[T, K], or None for AlphaZero, which has the rules."""
    imagined_values: np.ndarray | None
    """[T, K + 1]"""

    def foresight(self, step: int) -> dict[str, PredictionTrace]:
        """The reward and the value at this step and the following ones."""
        if self.imagined_rewards is None or self.imagined_values is None:
            return {}
        rewards = _get_training_rewards(self.episode)
        pairs = {"reward": (self.imagined_rewards, rewards), "value": (self.imagined_values, self.returns)}
        traces = {}
        for name, (imagined, real) in pairs.items():
            steps = np.arange(step, min(step + imagined.shape[1], len(real)))
            traces[name] = PredictionTrace(steps, imagined[step, : len(steps)], real[steps])
        return traces

    def __repr__(self) -> str:
        return f"Plans({self.episode.name})"


def _get_training_rewards(episode: Episode) -> np.ndarray:
    return episode.rewards if episode.training_rewards is None else episode.training_rewards


class RecordingAgent:
    """Wraps a planner, and records its observations, actions and search results."""

    def __init__(self, agent: Planner) -> None:
        self.agent, self.stack = agent, agent.stack
        self.obs: list[Any] = []
        self.actions: list[Any] = []
        self.searches: list[SearchResult] = []

    def greedy(self, obs: Any, mask: np.ndarray | None) -> Any:
        self.searches.append(self.agent.search(obs, mask))
        action = self.agent.decode_result(self.searches[-1])
        self.obs.append(tree_map(lambda leaf: leaf[0].copy(), obs))
        self.actions.append(tree_map(lambda leaf: leaf[0], action))
        return action

    def explain(self, obs: Any, mask: np.ndarray | None) -> list[PolicyDiagnostic]:
        readings = self.agent.readings(self.searches[-1])
        return [
            reading._replace(values=reading.values[:1], spread=None if reading.spread is None else reading.spread[:1])
            for reading in readings
        ]


def record_plans(agent: Any, source: EnvSource, seed: int, max_steps: int) -> Plans:
    if not isinstance(agent, Planner):
        raise TypeError(f"{type(agent).__name__} does not search. Use alphazero or one of the MuZero family.")
    recording_agent = RecordingAgent(agent)
    episode = record_episode(recording_agent, source, seed, max_steps)
    returns, count = _get_training_rewards(episode).astype(float), len(episode)
    if episode.ending != "terminated":
        returns[-1] = recording_agent.searches[-1].value[0]
    for step in range(count - 2, -1, -1):
        returns[step] += (agent.discount if step in episode.extra_turns else agent.edge_discount) * returns[step + 1]
    if not isinstance(agent, MuZero):
        return Plans(episode, recording_agent.searches, returns, None, None)
    step_indices = np.minimum(np.arange(count)[:, None] + np.arange(agent.unroll), count - 1)
    obs = tree_map(lambda *leaves: np.stack(leaves), *recording_agent.obs)
    actions = tree_map(lambda *leaves: np.stack(leaves)[step_indices], *recording_agent.actions)
    return Plans(episode, recording_agent.searches, returns, *agent.predict_unroll(obs, actions))
