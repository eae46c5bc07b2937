"""Implicit Q-learning (Kostrikov et al. 2022), which never evaluates an action outside its data."""

from __future__ import annotations

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from workbench.agents.action_features import encode_action, split_action
from workbench.agents.config import AgentConfig, Loss, LossSetting, Metrics, NetworkSetting
from workbench.agents.continuous import compute_critic_loss
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.agents.imitation import Imitator, squash_values
from workbench.core.batch import Batch
from workbench.core.checks import Count, Fraction, NonNegative
from workbench.core.tunable import Tunable
from workbench.nets.distributions import PolicyDistribution
from workbench.nets.encoders import Encoder
from workbench.nets.heads import Critics, MLPNetwork, squash_outputs

_MAX_LOG_WEIGHT = math.log(100)
_LOG_STD_RANGE = (-5.0, 2.0)


def iql_loss(agent: IQL, batch: Batch) -> tuple[Tensor, Metrics]:
    """|τ - 1(A < 0)| A² + (r + γ V(s') - Q(s, a))² - min(exp βA, 100) log π(a|s), A = min Q'(s, a) - V(s) (eqs. 5-7).

    Each term trains one network: V, the critics and the actor.
    """
    action, value = encode_action(batch.action, agent.actions), agent.value_network(batch.obs).view(-1)
    with torch.no_grad():
        dataset_q = agent.critic_target(batch.obs, action).amin(0)
        target = batch.reward + batch.discount * agent.value_network(batch.next_obs).view(-1)
        score = dataset_q - value
        if agent.normalize_advantage:
            score = score / (score.square().mean() + 1e-12).sqrt()
        weight = (agent.get_scalar("inverse_temperature") * score).clamp(max=_MAX_LOG_WEIGHT).exp()
    advantage, expectile = dataset_q - value, agent.get_scalar("expectile")
    value_loss = (batch.weight * torch.where(advantage < 0, 1 - expectile, expectile) * advantage.square()).mean()
    critic_loss, metrics = compute_critic_loss(agent.critic(batch.obs, action), target, batch.weight)
    log_prob = agent.get_distribution(batch.obs, batch.get("mask")).log_prob(split_action(batch.action, agent.actions))
    actor_loss = -(weight * log_prob).mean()
    terms = {"value_loss": value_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
    return value_loss + critic_loss + actor_loss, metrics | terms | {"advantage_weight": weight}


class IQLConfig(AgentConfig):
    actor: NetworkSetting = None
    """Observations to [B, Σ branches + C]: each branch's logits, then the means before the tanh."""
    critic: NetworkSetting = None
    """`(obs, action [B, Σ branches + C])` to [E, B]. Choices are one-hot."""
    value_network: NetworkSetting = None
    """Observations to [B] or [B, 1]."""
    loss: LossSetting = iql_loss
    critics: Count = 2
    expectile: Annotated[float, Field(gt=0, lt=1), Tunable(0.5, 0.99)] = 0.7
    """τ. At 0.5, V is the value of the dataset's policy; towards 1, that of its best actions."""
    inverse_temperature: Annotated[NonNegative, Tunable(0, 20)] = 2.0
    """β. At 0, the actor clones the dataset."""
    normalize_advantage: bool = True
    """Divide A by its root mean square in the actor's weights. The paper does not, so its β depends on the rewards."""
    tau: Annotated[Fraction, Tunable(1e-3, 1, log=True)] = 0.005


class IQL(Imitator):
    """Takes any action space: discrete branches, continuous values, or both. `IQLConfig` has its arguments."""

    capturable = True
    config_class, is_on_policy = IQLConfig, False
    actor: nn.Module
    critic: nn.Module
    value_network: nn.Module
    loss: Loss
    normalize_advantage: bool

    def build_networks(self) -> None:
        config, size = self.config, sum(self.actions.branches) + self.actions.size
        actor, critic, value_network = config.actor, config.critic, config.value_network
        if actor is None:
            actor = MLPNetwork(Encoder(self.observation_space, self.stack), config.hidden, size)
        if critic is None:
            critic = Critics(Encoder(self.observation_space, self.stack), config.hidden, size, config.critics)
        if value_network is None:
            value_network = MLPNetwork(Encoder(self.observation_space, self.stack), config.hidden, 1)
        self.register_network("actor", actor, [[3, size]])
        self.register_network("critic", critic, [[config.critics, 3]], torch.zeros(3, size, device=self.device))
        self.register_network("value_network", value_network, [[3], [3, 1]])
        self.log_std = nn.Parameter(torch.zeros(self.actions.size, device=self.device))
        self.squashed_outputs = self.actions.size * self.actions.bounded
        self.critic_target = self.create_target(critic)
        self.optimizer = self.create_optimizer(actor, critic, value_network, self.log_std)

    def reset_parameters(self) -> None:
        """Reset `log_std`. `agent.apply` reaches the networks' layers too."""
        nn.init.zeros_(self.log_std)

    @property
    def policy_network(self) -> nn.Module:
        return self.actor

    def compute_policy_outputs(self, obs: Any) -> Tensor:
        return squash_outputs(self.actor(obs), self.squashed_outputs)

    def get_distribution(self, obs: Any, mask: Tensor | None = None) -> PolicyDistribution:
        """π(·|s) for a loss. The Gaussian's standard deviation does not depend on the observation."""
        log_std = self.log_std.clamp(*_LOG_STD_RANGE) if self.actions.size else self.log_std
        return PolicyDistribution(self.compute_policy_outputs(obs), self.actions.branches, log_std, mask)

    def greedy(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        return self.decode_actions(self._predict_outputs(obs), mask)

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        outputs, split = self._predict_outputs(obs), sum(self.actions.branches)
        outputs[:, :split] += self.rng.gumbel(size=(len(outputs), split))
        outputs[:, split:] += self._get_std() * self.rng.standard_normal((len(outputs), self.actions.size))
        if self.squashed_outputs:  # the buffer stores this action, and the actor regresses onto it
            outputs[:, split:] = outputs[:, split:].clip(-1, 1)
        return self.decode_actions(outputs, mask)

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        outputs = self._predict_outputs(obs)
        value = PolicyDiagnostic("Value", ["V"], self.predict_value(obs)[:, None])
        return [*self.explain_policy(outputs, mask, self._get_std()), value]

    def predict_value(self, obs: Any) -> np.ndarray:
        return self.run_inference(self.value_network, obs).reshape(-1)

    def train_step(self, batch: Batch) -> Metrics:
        metrics = self.apply_gradients(self.loss(self, batch))
        self.critic_target.update_weights(self.get_scalar("tau"))
        return metrics

    def _predict_outputs(self, obs: Any) -> np.ndarray:
        return squash_values(self.run_inference(self.actor, obs), self.squashed_outputs)

    def _get_std(self) -> np.ndarray:
        return np.exp(self.log_std.numpy(force=True).clip(*_LOG_STD_RANGE))
