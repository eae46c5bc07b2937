"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018, "Algorithms and Applications")."""

from __future__ import annotations

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import FiniteFloat
from torch import Tensor, nn

from workbench.agents.config import (
    LossSetting,
    Metrics,
)
from workbench.agents.continuous import ContinuousAgent, ContinuousConfig, compute_critic_loss
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.core.batch import Batch
from workbench.core.checks import Positive
from workbench.core.tunable import Tunable
from workbench.nets.distributions import sample_squashed_gaussian

LOG_STD_RANGE = (-20.0, 2.0)


def sac_critic_loss(agent: SAC, batch: Batch) -> tuple[Tensor, Metrics]:
    """(Q(s, a) - y)², with y = r + γ (min Q'(s', a') - α log π(a'|s')) and a' ~ π(s') (eqs. 3 and 5)."""
    with torch.no_grad():
        action, log_prob = agent.sample(batch.next_obs)
        value = agent.critic_target(batch.next_obs, action).amin(0) - agent.temperature * log_prob
        target = batch.reward + batch.discount * value
    return compute_critic_loss(agent.critic(batch.obs, batch.action), target, batch.weight)


def sac_actor_loss(agent: SAC, batch: Batch) -> tuple[Tensor, Metrics]:
    """α log π(a|s) - min Q(s, a), with a ~ π(s) (eq. 9). The temperature is tuned on the `entropy` reported."""
    action, log_prob = agent.sample(batch.obs)
    loss = (agent.temperature * log_prob - agent.critic(batch.obs, action).amin(0)).mean()
    return loss, {"entropy": -log_prob.detach()}


class SACConfig(ContinuousConfig):
    """`actor` gives [B, 2C]: the means, and then the log standard deviations before the tanh."""

    loss: LossSetting = sac_critic_loss
    actor_loss: LossSetting = sac_actor_loss
    temperature: Positive = 1.0
    """α at the start. Unless `tune_temperature` is off, it is tuned towards `target_entropy` (by default -C)."""
    tune_temperature: bool = True
    target_entropy: Annotated[FiniteFloat | None, Tunable(-10, 2)] = None


class SAC(ContinuousAgent):
    """For continuous actions with bounds. `SACConfig` has its arguments."""

    capturable = True
    config_class, outputs_per_action = SACConfig, 2
    tune_temperature: bool

    def build_networks(self) -> None:
        super().build_networks()
        if self.config.target_entropy is None:
            self.target_entropy = -float(self.actions.size)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self.config.temperature), device=self.device))
        self.actor_optimizer = self.create_optimizer(self.actor, self.log_temperature)

    def reset_parameters(self) -> None:
        """Reset the temperature. `agent.apply` reaches the networks' layers too."""
        nn.init.constant_(self.log_temperature, math.log(self.config.temperature))

    @property
    def temperature(self) -> Tensor:
        """α, without a gradient."""
        return self.log_temperature.detach().exp()

    def sample(self, obs: Any) -> tuple[Tensor, Tensor]:
        """Reparameterised actions [B, C] and their log-probabilities [B], for a loss."""
        mean, log_std = self.actor(obs).chunk(2, 1)
        return sample_squashed_gaussian(mean, log_std.clamp(*LOG_STD_RANGE), self.noise(*mean.shape))

    def greedy(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        return self.actions.decode_values(np.tanh(self._predict_gaussian(obs)[0]))

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        mean, std = self._predict_gaussian(obs)
        return self.actions.decode_values(np.tanh(mean + std * self.rng.standard_normal(mean.shape, np.float32)))

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        mean, std = self._predict_gaussian(obs)
        return self.explain_action(obs, np.tanh(mean), np.tanh(mean - std), np.tanh(mean + std))

    def train_step(self, batch: Batch) -> Metrics:
        metrics = self.train_critic(batch)
        result = self.actor_loss(self, batch)
        tuning = self._compute_temperature_loss(result, batch) if self.tune_temperature else None
        metrics |= self.apply_gradients(result, self.actor_optimizer, "actor_loss", tuning)
        self.update_targets(self.get_scalar("tau"))
        return metrics | {"temperature": self.temperature}

    def _compute_temperature_loss(self, actor_result: Any, batch: Batch) -> Tensor:
        """log α (H - target): eq. 18, in log α so that the step does not shrink with α."""
        entropy = actor_result[1].get("entropy") if isinstance(actor_result, tuple) else None
        if entropy is None:
            with torch.no_grad():
                entropy = -self.sample(batch.obs)[1]
        return self.log_temperature * (torch.as_tensor(entropy).detach().mean() - self.get_scalar("target_entropy"))

    def _predict_gaussian(self, obs: Any) -> tuple[np.ndarray, np.ndarray]:
        outputs, size = self.run_inference(self.actor, obs), self.actions.size
        return outputs[:, :size], np.exp(np.minimum(np.maximum(outputs[:, size:], LOG_STD_RANGE[0]), LOG_STD_RANGE[1]))
