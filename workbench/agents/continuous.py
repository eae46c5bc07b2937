"""What SAC and TD3 share: bounded actions, and twin critics with a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.agents.base import make_action_space_error
from workbench.agents.config import (
    AgentConfig,
    Code,
    Loss,
    Metrics,
    NetworkSetting,
)
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.agents.imitation import Imitator
from workbench.agents.policy import PolicySetting
from workbench.core.batch import Batch
from workbench.core.checks import Count, Fraction, Natural
from workbench.core.tunable import OwnLearningRate, Tunable
from workbench.nets.encoders import Encoder
from workbench.nets.heads import Critics, Ensemble, MLPNetwork, leaky_tanh

CriticLike = nn.Module | list[nn.Module] | tuple[nn.Module, ...]
_CLONED_LOG_STD = -1.0


def compute_critic_loss(q: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Metrics]:
    """The weighted squared error of critics [E, B] against a target [B], with the usual metrics."""
    error = q - target
    return (weight * error.square()).mean(), {"q": q, "td_error": error.detach().abs().mean(0)}


class ContinuousConfig(AgentConfig):
    actor: NetworkSetting = None
    policy: PolicySetting = None
    """A clone to start from, in place of `actor`."""
    critic: Annotated[CriticLike | None, Code.NETWORK] = None
    """`(obs, action [B, C])` to [E, B], or a list of modules that each give [B]."""
    critics: Count = 2
    """The number of default critics to take the minimum of."""
    layer_norm: bool = False
    """Normalise the hidden layers of the default critics, and those of every default CNN."""
    critic_lr: OwnLearningRate = None
    """The critics' learning rate, if it differs from `lr`."""
    critic_head_start: Natural = 0
    """Updates in which only the critics learn, so that new ones do not spoil a clone."""
    tau: Annotated[Fraction, Tunable(1e-3, 1, log=True)] = 0.005


class ContinuousAgent(Imitator):
    """Networks and losses see actions as [B, C] in [-1, 1]; the env and the buffer see the env's own."""

    is_on_policy = False
    outputs_per_action = 1
    actor: nn.Module
    critic: nn.Module
    loss: Loss
    actor_loss: Loss
    critic_head_start: int

    @property
    def policy_network(self) -> nn.Module:
        return self.actor

    def compute_policy_outputs(self, obs: Any) -> Tensor:
        return leaky_tanh(self.actor(obs)[:, : self.actions.size])

    def build_networks(self) -> None:
        """The actor, and the critics with their target and optimiser."""
        config, size = self.config, self.actions.size
        if self.actions.branches or not self.actions.bounded:
            raise make_action_space_error(type(self).__name__, self.action_space, self.actions)
        actor, critic = config.actor, config.critic
        if config.policy is not None:
            if not config.policy.squash:
                raise ValueError(f"{type(self).__name__} squashes its actions, so it needs a clone with squash=True")
            actor = config.policy.initialize_agent(self, actor)
            actor.heads[0].add_outputs((self.outputs_per_action - 1) * size, _CLONED_LOG_STD)
        elif actor is None:
            actor = self.create_actor()
        if critic is None:
            critic = self.create_critic()
        self.register_network("actor", actor, [[3, self.outputs_per_action * size]])
        shapes, action = [[members, 3] for members in (2, 1, *range(3, 100))], torch.zeros(3, size, device=self.device)
        try:
            self.register_network(
                "critic", critic if isinstance(critic, nn.Module) else Ensemble(critic), shapes, action
            )
        except ValueError as error:
            raise ValueError(f"{error}. Give one module for all critics, or pass a list of modules.") from None
        self.critic_target, self.critic_optimizer = self.create_target(self.critic), self.create_optimizer(self.critic)
        self.critic_optimizer.lr = config.critic_lr  # type: ignore[union-attr]

    def create_encoder(self) -> Encoder:
        return Encoder(self.observation_space, self.stack, layer_norm=self.config.layer_norm)

    def create_actor(self) -> nn.Module:
        """The default actor."""
        return MLPNetwork(self.create_encoder(), self.config.hidden, self.outputs_per_action * self.actions.size)

    def create_critic(self) -> nn.Module:
        """The default critics."""
        config = self.config
        return Critics(self.create_encoder(), config.hidden, self.actions.size, config.critics, config.layer_norm)

    def predict_value(self, obs: Any) -> np.ndarray:
        action = np.tanh(self.run_inference(self.actor, obs)[:, : self.actions.size])
        return self.run_inference(self.critic, obs, action).min(0)

    def select_train_step(self) -> Callable[[Batch], Metrics]:
        return self.warm_up_critic if self.updates < self.critic_head_start else self.train_step

    def train_critic(self, batch: Batch) -> Metrics:
        return self.apply_gradients(self.loss(self, batch), self.critic_optimizer)

    def warm_up_critic(self, batch: Batch) -> Metrics:
        """An update during `critic_head_start`."""
        metrics = self.train_critic(batch)
        self.update_targets(self.get_scalar("tau"))
        return metrics

    def update_targets(self, tau: Tensor | float) -> None:
        self.critic_target.update_weights(tau)

    def explain_action(self, obs: Any, action: np.ndarray, low: np.ndarray, high: np.ndarray) -> list[PolicyDiagnostic]:
        """For greedy actions [B, C] and the range of exploration, all in [-1, 1]."""
        centre, half = self.actions.centre, self.actions.half_range
        spread = np.stack((low * half + centre, high * half + centre), -1)
        q = self.run_inference(self.critic, obs, action).T
        return [
            PolicyDiagnostic(
                "Action", self.actions.names, action * half + centre, spread, (centre - half, centre + half)
            ),
            PolicyDiagnostic("Q-values", [f"critic {index + 1}" for index in range(q.shape[1])], q, choices=False),
        ]
