"""Generative adversarial imitation (Ho and Ermon 2016), with the absorbing states of Kostrikov et al. 2019."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
from pydantic import InstanceOf
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import softplus

from workbench.agents.action_features import encode_action
from workbench.agents.config import Metrics
from workbench.agents.dataset_buffer import create_dataset_buffer
from workbench.agents.flow import sample_fractions
from workbench.agents.rewards.base import RECORD_CONFIG, RewardModel, RewardSignal
from workbench.core.batch import Batch
from workbench.core.checks import NonNegative
from workbench.demos import Demonstrations, load_demonstrations
from workbench.nets.encoders import Encoder
from workbench.nets.mlp import MLP


@dataclass(frozen=True, repr=False, config=RECORD_CONFIG)
class GAIL(RewardSignal):
    """Rewards the steps that a discriminator takes for the expert's. `demos` may be a path."""

    demos: InstanceOf[Demonstrations] | str | InstanceOf[os.PathLike]
    use_actions: bool = True
    """Without actions, the discriminator sees each observation and the next one."""
    gradient_penalty: NonNegative = 1.0

    def get_model_class(self) -> type[RewardModel]:
        return Discriminator

    def load_demos(self) -> Demonstrations:
        return self.demos if isinstance(self.demos, Demonstrations) else load_demonstrations(self.demos)


class Discriminator(RewardModel):
    """D, the probability that a transition is the expert's. The reward is its logit, log D - log(1 - D)."""

    capturable = True
    unsaved = (*RewardModel.unsaved, "expert_buffer")
    repeats_after_termination = True

    def build_networks(self) -> None:
        self.expert_buffer = create_dataset_buffer(self.signal.load_demos(), self)
        self.encoder = Encoder(self.observation_space, self.stack)
        second_size = sum(self.actions.branches) + self.actions.size if self.signal.use_actions else self.encoder.size
        self.head = MLP(self.encoder.size + second_size + 1, self.config.hidden, 1)
        self.optimizer = self.create_optimizer(self.encoder, self.head)

    def select_fields(self, batch: Batch) -> Batch:
        fields = {"obs": batch.obs, "action": batch.action, "is_terminal": batch.terminated.astype(np.float32)}
        return Batch.wrap(fields if self.signal.use_actions else fields | {"next_obs": batch.next_obs})

    def compute_features(self, batch: Batch) -> Tensor:
        second = encode_action(batch.action, self.actions) if self.signal.use_actions else self.encoder(batch.next_obs)
        return torch.cat((self.encoder(batch.obs), second, batch.is_terminal.unsqueeze(1)), 1)

    def compute_score(self, batch: Batch) -> Tensor:
        return self.head(self.compute_features(batch)).view(-1)

    def compute_reward(self, batch: Batch) -> np.ndarray:
        return self.predict_score(batch)

    def update(self, batch: Batch) -> Metrics:
        self.expert_buffer.rng = self.rng
        expert = self.expert_buffer.sample(len(batch.terminated))
        fields = Batch.cat([self.select_fields(batch), self.select_fields(expert)])
        self.observe_batch(fields)
        return self.run_train_step(self.train_step, fields)

    def compute_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """-log(1 - D(agent)) - log D(expert) + λ (|∇ logit D(x)| - 1)², x between the two (Gulrajani et al. 2017).

        The first half of `batch` is the agent's, and the second the expert's.
        """
        features = self.compute_features(batch)
        agent_logit, expert_logit = self.head(features).view(2, -1).unbind()
        loss = (softplus(agent_logit) + softplus(-expert_logit)).mean()
        metrics: dict[str, Any] = {
            "agent_probability": agent_logit.sigmoid(),
            "expert_probability": expert_logit.sigmoid(),
        }
        if self.signal.gradient_penalty:
            agent_features, expert_features = features.detach().chunk(2)
            fraction = sample_fractions(self, len(agent_features))
            between = (agent_features + fraction * (expert_features - agent_features)).requires_grad_()
            (gradient,) = torch.autograd.grad(self.head(between).sum(), between, create_graph=True)
            metrics["penalty"] = ((gradient.square().sum(1) + 1e-8).sqrt() - 1).square().mean()
            loss = loss + self.signal.gradient_penalty * metrics["penalty"]
        return loss, metrics
