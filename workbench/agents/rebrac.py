"""ReBRAC (Tarasov et al. 2023): TD3 with layer-normalised critics and penalties for leaving the dataset's actions."""

from __future__ import annotations

from typing import Annotated

import torch
from torch import Tensor

from workbench.agents.config import LossSetting, Metrics
from workbench.agents.continuous import compute_critic_loss
from workbench.agents.td3 import TD3, TD3Config
from workbench.core.batch import Batch
from workbench.core.checks import NonNegative
from workbench.core.tunable import Tunable


def rebrac_critic_loss(agent: ReBRAC, batch: Batch) -> tuple[Tensor, Metrics]:
    """(Q(s, a) - y)², with y = r + γ (min Q'(s', a') - β₂ |a' - â'|²) and a' = π'(s') + ε (eq. 4).

    â' is the dataset's `info.next_action`. A step without one, such as an episode's last, has no penalty.
    """
    with torch.no_grad():
        action = agent.target_action(batch.next_obs)
        value = agent.critic_target(batch.next_obs, action).amin(0)
        if "next_action" in (info := batch.get("info", ())):
            distance = (action - info["next_action"]).square().sum(1) * info["_next_action"]
            value = value - agent.get_scalar("critic_bc_coef") * distance
        target = batch.reward + batch.discount * value
    return compute_critic_loss(agent.critic(batch.obs, batch.action), target, batch.weight)


def rebrac_actor_loss(agent: ReBRAC, batch: Batch) -> tuple[Tensor, Metrics]:
    """β₁ |π(s) - a|² - min Q(s, π(s)) / mean |Q| (eq. 3). The division makes β₁ independent of the reward's scale."""
    action = agent.actor(batch.obs).tanh()
    q, distance = agent.critic(batch.obs, action).amin(0), (action - batch.action).square().sum(1)
    loss = agent.get_scalar("actor_bc_coef") * distance.mean() - q.mean() / (q.detach().abs().mean() + 1e-8)
    return loss + agent.action_penalty * action.square().mean(), {"action_distance": distance}


class ReBRACConfig(TD3Config):
    loss: LossSetting = rebrac_critic_loss
    actor_loss: LossSetting = rebrac_actor_loss
    layer_norm: bool = True
    actor_bc_coef: Annotated[NonNegative, Tunable(1e-4, 1, log=True)] = 0.01
    """β₁. Raise it for a dataset with little variety, and lower it for a diverse one."""
    critic_bc_coef: Annotated[NonNegative, Tunable(1e-4, 1, log=True)] = 0.01
    """β₂, in units of reward."""


class ReBRAC(TD3):
    """For continuous actions with bounds. `ReBRACConfig` has its arguments."""

    capturable = True
    config_class = ReBRACConfig

    def build_networks(self) -> None:
        if self.actions.branches or not self.actions.bounded:
            raise ValueError(
                f"ReBRAC needs continuous actions with bounds, but the action space is {self.action_space}. Use IQL."
            )
        super().build_networks()
