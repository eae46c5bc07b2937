"""Rainbow (Hessel et al. 2018): DQN with return distributions and noisy layers. The buffer adds its other parts."""

from __future__ import annotations

import warnings
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, FiniteFloat
from torch import Tensor, nn

from workbench.agents.config import LossSetting, Metrics
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.agents.dqn import DQN, DQNConfig, dqn_loss
from workbench.core.batch import Batch, iterate_leaves
from workbench.core.checks import Count
from workbench.nets.encoders import Encoder
from workbench.nets.noisy import RainbowNetwork

_MAX_CLIPPED_FRACTION = 0.2


def rainbow_loss(agent: Rainbow, batch: Batch) -> tuple[Tensor, Metrics]:
    """KL(Φ d' ‖ d(s, a)), with d' = (r + γ z, p'(s', argmax_a Q(s', a))) (eq. 3). It is also the priority.

    Φ splits each atom's probability between its two nearest atoms z (Bellemare et al. 2017, eq. 7).
    """
    if not agent.distributional:
        return dqn_loss(agent, batch)
    atoms, low, high = agent.atom_values, agent.min_value, agent.max_value
    with torch.no_grad():
        next_probs = agent.target(batch.next_obs).softmax(2)
        scores = ((agent.network(batch.next_obs).softmax(2) if agent.double else next_probs) * atoms).sum(2)
        if "next_mask" in batch:
            scores = scores.masked_fill(~batch.next_mask, -torch.inf)
        next_probs = _select_actions(next_probs, scores.argmax(1))
        returns = batch.reward[:, None] + batch.discount[:, None] * atoms
        # Dense [B, atoms, atoms] weights, because scatter_add is not deterministic on CUDA.
        spacing = (high - low) / (len(atoms) - 1)
        weights = (1 - (returns.clamp(low, high)[:, :, None] / spacing - atoms / spacing).abs()).clamp(min=0)
        target = torch.bmm(next_probs[:, None], weights).squeeze(1)
        target_mean = (next_probs * returns).sum(1)
        is_clipped = (target_mean - target_mean.clamp(low, high)).abs() > 0.01 * spacing
    log_probs = _select_actions(agent.network(batch.obs), batch.action).log_softmax(1)
    divergence = (target * (target.clamp(min=1e-12).log() - log_probs)).sum(1)
    metrics = {"q": (log_probs.detach().exp() * atoms).sum(1), "td_error": divergence.detach(), "clipped": is_clipped}
    return (batch.weight * divergence).mean(), metrics


def _select_actions(values: Tensor, actions: Tensor) -> Tensor:
    """[B, atoms], from `values` [B, A, atoms] and `actions` [B]."""
    return values.gather(1, actions.view(-1, 1, 1).expand(-1, 1, values.shape[2])).squeeze(1)


class RainbowConfig(DQNConfig):
    """With `distributional`, `network` gives logits [B, A, atoms]."""

    loss: LossSetting = rainbow_loss
    distributional: bool = True
    atoms: Annotated[Count, Field(ge=2, le=1001)] = 51
    min_value: FiniteFloat = -100.0
    max_value: FiniteFloat = 100.0
    """The atoms are evenly spaced from `min_value` to `max_value`, and discounted returns are clipped to that range."""
    noisy: bool = True
    """Whether the default network explores with learned weight noise, in addition to `epsilon`."""


class Rainbow(DQN):
    """For one discrete choice. `RainbowConfig` has its arguments."""

    state_type = "wb.Rainbow"
    capturable = True
    config_class = RainbowConfig
    distributional: bool
    atoms: int
    min_value: float
    max_value: float
    atom_values: Tensor

    def build_networks(self) -> None:
        if self.min_value >= self.max_value:
            raise ValueError(f"min_value={self.min_value} must be less than max_value={self.max_value}")
        self.register_buffer("atom_values", torch.linspace(self.min_value, self.max_value, self.atoms))
        super().build_networks()

    def create_network(self) -> nn.Module:
        config = self.config
        encoder = Encoder(self.observation_space, self.stack, layer_norm=config.layer_norm)
        options = {"dueling": config.dueling, "noisy": config.noisy, "layer_norm": config.layer_norm}
        return RainbowNetwork(encoder, config.hidden, self.get_output_shape(), **options)

    def get_output_shape(self) -> list[int]:
        return self.actions.branches + [self.atoms] * self.distributional

    def predict_q(self, obs: Any, is_exploring: bool = False) -> np.ndarray:
        noise = []
        if is_exploring and (noise_size := self._get_noise_size()):  # each env gets its own weights
            noise.append(self.rng.standard_normal((len(next(iterate_leaves(obs))[1]), noise_size), np.float32))
        return self.run_inference(self._compute_q if self.distributional else self.network, obs, *noise)

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        diagnostics = super().explain(obs, mask)
        if not self.distributional:
            return diagnostics
        logits, actions = self.run_inference(self.network, obs), np.nanargmax(diagnostics[0].values, 1)
        probs = _select_actions(torch.from_numpy(logits), torch.from_numpy(actions)).softmax(1).numpy()
        labels = [f"{value:.4g}" for value in self.atom_values.tolist()]
        return [*diagnostics, PolicyDiagnostic("Return distribution", labels, probs, choices=False, is_histogram=True)]

    def train_step(self, batch: Batch) -> Metrics:
        buffers: list[Any] = [self.network.noise, self.target.network.noise] if self._get_noise_size() else []
        for noise in buffers:
            noise.copy_(self.noise(*noise.shape))
        metrics = super().train_step(batch)
        for noise in buffers:
            noise.zero_()
        return metrics

    def update(self, batch: Batch) -> Metrics:
        metrics = super().update(batch)
        if self.updates % self.target_every == 0 and metrics.get("clipped", 0) > _MAX_CLIPPED_FRACTION:
            warnings.warn(
                f"Over {_MAX_CLIPPED_FRACTION:.0%} of the targets lie outside min_value={self.min_value:g} to "
                f"max_value={self.max_value:g}, and are clipped. Widen that range, or set normalize_rewards=True.",
                stacklevel=1,
            )
        return metrics

    def _compute_q(self, *inputs: Any) -> Tensor:
        return (self.network(*inputs).softmax(2) * self.atom_values).sum(2)

    def _get_noise_size(self) -> int:
        return self.network.noise.shape[1] if isinstance(self.network, RainbowNetwork) else 0
