"""The networks that Stochastic MuZero adds to a `WorldModel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from workbench.nets.latent import Flatten, Prediction
from workbench.nets.mlp import MLP
from workbench.nets.world_model import WorldModel, create_dynamics, create_encoder


class ChanceModel(nn.Module):
    """(σ, Q) = ψ(afterstate), (s, r) = g(afterstate, c), and the encoder of the code c, which is one of `codes`."""

    capturable = True

    def __init__(
        self,
        model: WorldModel,
        space: spaces.Space[Any],
        *,
        levels: int,
        stack: int,
        hidden: Sequence[int],
        codes: int,
        bins: int,
    ) -> None:
        super().__init__()
        self.prediction = Prediction(Flatten(model.latent_shape), hidden, codes, bins)
        self.dynamics = create_dynamics(model.latent_shape, codes, (*hidden[:-1], model.feature_count))
        self.encoder = create_encoder(space, levels, stack)
        self.code_head = MLP(2 * self.encoder.size + bins + 1, hidden, codes)

    def encode(self, obs: Any, next_obs: Any, events: Tensor) -> Tensor:
        """The code logits [B, C] of steps whose `events` [B, bins + 1] are the reward's bins and the end flag."""
        return self.code_head(torch.cat((self.encoder(obs), self.encoder(next_obs), events), 1))
