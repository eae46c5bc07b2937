"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.agents.config import (
    LossSetting,
    Metrics,
)
from workbench.agents.continuous import ContinuousAgent, ContinuousConfig, compute_critic_loss
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.core.batch import Batch
from workbench.core.checks import Count, Fraction, NonNegative
from workbench.core.tunable import Tunable


def td3_critic_loss(agent: TD3, batch: Batch) -> tuple[Tensor, Metrics]:
    """(Q(s, a) - y)², with y = r + γ min Q'(s', π'(s') + ε) (eqs. 10 and 14)."""
    with torch.no_grad():
        value = agent.critic_target(batch.next_obs, agent.target_action(batch.next_obs)).amin(0)
        target = batch.reward + batch.discount * value
    return compute_critic_loss(agent.critic(batch.obs, batch.action), target, batch.weight)


def td3_actor_loss(agent: TD3, batch: Batch) -> Tensor:
    """-Q₁(s, π(s)) (algorithm 1), plus `action_penalty` times the mean squared action."""
    action = agent.actor(batch.obs).tanh()
    return agent.action_penalty * action.square().mean() - agent.critic(batch.obs, action)[0].mean()


class TD3Config(ContinuousConfig):
    """`actor` gives actions [B, C] before the tanh. All noise is in units of half the action's range."""

    loss: LossSetting = td3_critic_loss
    actor_loss: LossSetting = td3_actor_loss
    action_noise: Annotated[NonNegative, Tunable(0, 1)] = 0.1
    epsilon: Fraction = 0.0
    """The probability of a random action while collecting."""
    target_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5
    policy_delay: Count = 2
    action_penalty: NonNegative = 0.0
    """Keeps the tanh from saturating, which helps with sparse rewards."""


class TD3(ContinuousAgent):
    """For continuous actions with bounds. `TD3Config` has its arguments."""

    capturable = True
    config_class = TD3Config
    epsilon: float
    target_noise: float
    target_noise_clip: float
    policy_delay: int
    action_penalty: float

    def build_networks(self) -> None:
        super().build_networks()
        self.actor_target, self.actor_optimizer = self.create_target(self.actor), self.create_optimizer(self.actor)

    def target_action(self, obs: Any) -> Tensor:
        """[B, C]: the target actor's action with clipped noise, drawn anew for each row (eq. 14)."""
        action = self.actor_target(obs).tanh()
        noise = (self.target_noise * self.noise(*action.shape)).clamp_(-self.target_noise_clip, self.target_noise_clip)
        return (action + noise).clamp_(-1, 1)

    def get_acting_network(self, is_exploring: bool) -> nn.Module:
        return self.actor

    def predict_action(self, obs: Any, is_exploring: bool = False) -> np.ndarray:
        """[B, C] in [-1, 1], without noise."""
        return np.tanh(self.run_inference(self.get_acting_network(is_exploring), obs))

    def greedy(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        return self.actions.decode_values(self.predict_action(obs))

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        action = self.predict_action(obs, True)
        action += self.config.action_noise * self.rng.standard_normal(action.shape, np.float32)
        if self.epsilon:
            random = self.rng.random(len(action)) < self.epsilon
            action[random] = self.rng.uniform(-1, 1, action[random].shape)
        return self.actions.decode_values(np.minimum(np.maximum(action, -1), 1))

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        action, noise = self.predict_action(obs), self.config.action_noise
        return self.explain_action(obs, action, (action - noise).clip(-1, 1), (action + noise).clip(-1, 1))

    def select_train_step(self) -> Callable[[Batch], Metrics]:
        return self.train_critic if (self.updates + 1) % self.policy_delay else super().select_train_step()

    def train_actor(self, batch: Batch) -> Metrics:
        return self.apply_gradients(self.actor_loss(self, batch), self.actor_optimizer, "actor_loss")

    def train_step(self, batch: Batch) -> Metrics:
        metrics = self.train_critic(batch) | self.train_actor(batch)
        self.update_targets(self.get_scalar("tau"))
        return metrics

    def update_targets(self, tau: Tensor | float) -> None:
        self.actor_target.update_weights(tau)
        super().update_targets(tau)
