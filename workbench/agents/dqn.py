"""DQN (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and a dueling head."""

from __future__ import annotations

from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from workbench.agents.config import LossSetting, Metrics
from workbench.agents.q_learning import QLearningAgent, QLearningConfig
from workbench.core.batch import Batch
from workbench.core.checks import Count, Fraction
from workbench.core.tunable import Tunable


def dqn_loss(agent: DQN, batch: Batch) -> tuple[Tensor, Metrics]:
    """Huber(y - Q(s, a)), with y = r + γ Q'(s', argmax_a Q(s', a)) (van Hasselt et al. 2016, eq. 4).

    `batch.action` is [B], counted from 0. `batch.next_mask` [B, A], if the env gives masks, is the legal actions.
    """
    with torch.no_grad():
        next_q = agent.target(batch.next_obs)
        scores = agent.network(batch.next_obs) if agent.double else next_q
        if "next_mask" in batch:
            scores = scores.masked_fill(~batch.next_mask, -torch.inf)
        target = batch.reward + batch.discount * next_q.gather(1, scores.argmax(1, keepdim=True)).squeeze(1)
    q = agent.network(batch.obs).gather(1, batch.action.unsqueeze(1)).squeeze(1)
    loss = (batch.weight * huber_loss(q, target, reduction="none")).mean()
    return loss, {"q": q, "td_error": target - q.detach()}


class DQNConfig(QLearningConfig):
    loss: LossSetting = dqn_loss
    double: bool = True
    target_every: Annotated[Count, Tunable(1, 5000, log=True)] = 100
    tau: Fraction = 1.0
    """The Polyak coefficient of each target update."""


class DQN(QLearningAgent):
    """For one discrete choice. `DQNConfig` has its arguments."""

    capturable = True
    config_class, is_on_policy = DQNConfig, False
    double: bool  # type: ignore[assignment]  # hides Module.double, which float32 inputs make useless
    target_every: int
    tau: float

    def build_networks(self) -> None:
        super().build_networks()
        self.target = self.create_target(self.network)

    def update(self, batch: Batch) -> Metrics:
        metrics = super().update(batch)
        if self.updates % self.target_every == 0:
            self.target.update_weights(self.tau)
        return metrics
