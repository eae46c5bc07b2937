"""Flow matching (Lipman et al. 2023): a policy head that samples one of the demonstrated modes, not their mean."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.core.batch import Batch
from workbench.nets.encoders import Encoder
from workbench.nets.heads import DefaultNetwork
from workbench.nets.mlp import MLP


class FlowNetwork(DefaultNetwork):
    """Observations and standard normal noise [B, size] to samples [B, size], in `step_count` Euler steps."""

    state_type = "wb.FlowNetwork"
    ignores_training_mode = True
    capturable = True

    def __init__(self, encoder: Encoder, hidden: Sequence[int], size: int, step_count: int) -> None:
        super().__init__(encoder, MLP(encoder.size + size + 1, hidden, size))
        self.step_count = step_count

    def predict_velocity(self, features: Tensor, x: Tensor, time: Tensor) -> Tensor:
        """v(s, x, t) [B, size], for the encoder's `features` and `time` [B, 1] in [0, 1]."""
        return self.heads[0](torch.cat((features, x, time), 1))

    def forward(self, obs: Any, noise: Tensor) -> Tensor:
        features, x = self.encoder(obs), noise
        for step in range(self.step_count):
            time = torch.full((len(x), 1), step / self.step_count, device=x.device)
            x = torch.add(x, self.predict_velocity(features, x, time), alpha=1 / self.step_count)
        return x


def flow_matching_loss(agent: Any, batch: Batch) -> Tensor:
    """(v(s, ξ + t (a - ξ), t) - (a - ξ))², with ξ normal and t about uniform (eq. 23). a is a whole chunk."""
    features = agent.network.encoder(batch.obs)
    action = batch.action.continuous.reshape(len(features), -1)
    noise, time = agent.noise(*action.shape), sample_fractions(agent, len(action))
    velocity = action - noise
    return (agent.network.predict_velocity(features, noise + time * velocity, time) - velocity).square().mean()


def sample_fractions(agent: Any, count: int) -> Tensor:
    """[count, 1], about uniform in (0, 1): this sigmoid is within 0.01 of the normal distribution function."""
    return (1.702 * agent.noise(count, 1)).sigmoid()
