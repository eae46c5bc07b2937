"""What DQN, Rainbow and PQN share: a Q-network for one discrete choice, and ε-greedy exploration."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import nn

from workbench.agents.base import Agent, make_action_space_error
from workbench.agents.config import AgentConfig, Loss, Metrics, NetworkSetting
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.core.batch import Batch, iterate_leaves
from workbench.core.checks import Count, Positive
from workbench.core.schedules import Linear
from workbench.core.state import make_state_keys
from workbench.core.tunable import TunableFraction
from workbench.nets.encoders import Encoder
from workbench.nets.heads import Dueling, MLPNetwork


class QLearningConfig(AgentConfig):
    network: NetworkSetting = None
    """Observations to Q-values [B, A]. The default is built from `hidden`, `dueling` and `layer_norm`."""
    dueling: bool = True
    layer_norm: bool = False
    epsilon: TunableFraction = Linear(1.0, 0.05, 10_000)  # type: ignore[assignment]
    """The probability of a random legal action while collecting."""
    persistence: Count = 1
    """The mean number of steps for which that choice and the random action are held (compare Dabney et al. 2021)."""
    max_grad_norm: Positive | None = 10.0


class QLearningAgent(Agent):
    """A subclass provides a config with a `loss`."""

    state_keys = Agent.state_keys | make_state_keys(held_draws="_draws")
    network: nn.Module
    loss: Loss
    persistence: int

    def build_networks(self) -> None:
        if len(self.actions.branches) != 1 or self.actions.size:
            raise make_action_space_error(type(self).__name__, self.action_space, self.actions, needs_discrete=True)
        network = self.create_network() if self.config.network is None else self.config.network
        self.register_network("network", network, [[3, *self.get_output_shape()]])
        self.optimizer = self.create_optimizer(network)
        self._draws = np.empty(0)

    def create_network(self) -> nn.Module:
        """The default network."""
        config = self.config
        encoder = Encoder(self.observation_space, self.stack, layer_norm=config.layer_norm)
        network_class = Dueling if config.dueling else MLPNetwork
        return network_class(encoder, config.hidden, self.actions.branches[0], config.layer_norm)

    def get_output_shape(self) -> list[int]:
        """Of the network, for one observation."""
        return self.actions.branches

    def predict_q(self, obs: Any, is_exploring: bool = False) -> np.ndarray:
        """Q-values [B, A] at raw observations [B, ...]."""
        return self.run_inference(self.network, obs)

    def predict_value(self, obs: Any) -> np.ndarray:
        return self.predict_q(obs).max(1)

    def greedy(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        return self.actions.decode_scores(self.predict_q(obs), mask)

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        count = len(next(iterate_leaves(obs))[1])
        held = self._sample_held_draws(count) if self.persistence > 1 else None
        is_random = (self.rng.random((count, 1)) if held is None else held[:, :1]) < self.config.epsilon
        if not (random_count := np.count_nonzero(is_random)):
            return self.actions.decode_scores(self.predict_q(obs, True), mask)
        scores = self.rng.random((count, *self.actions.branches)) if held is None else held[:, 1:]
        if random_count < count:
            scores = np.where(is_random, scores, self.predict_q(obs, True))
        return self.actions.decode_scores(scores, mask)

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        q = self.predict_q(obs)
        labels = [str(self.actions.starts[0] + index) for index in range(q.shape[1])]
        return [PolicyDiagnostic("Q-values", labels, q if mask is None else np.where(mask, q, np.nan))]

    def train_step(self, batch: Batch) -> Metrics:
        return self.apply_gradients(self.loss(self, batch))

    def update(self, batch: Batch) -> Metrics:
        metrics = super().update(batch)
        metrics["epsilon"] = self.config.epsilon
        return metrics

    def _sample_held_draws(self, count: int) -> np.ndarray:
        """[B, 1 + A], uniform: whether to act at random, and a random score for each action."""
        draws = self.rng.random((count, 1 + self.actions.branches[0]))
        if self._draws.shape == draws.shape:
            draws = np.where(self.rng.random((count, 1)) < 1 / self.persistence, draws, self._draws)
        self.__dict__["_draws"] = draws
        return draws
