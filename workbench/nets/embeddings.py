"""TD7's networks (Fujimoto et al. 2023, section 4). The embeddings are as wide as the first hidden layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workbench.nets.encoders import Encoder
from workbench.nets.mlp import MLP


def normalize_mean_magnitude(x: Tensor) -> Tensor:
    """AvgL1Norm: x / mean |x|, over the last axis."""
    return x * (x.abs().mean(-1, keepdim=True) + 1e-8).reciprocal()


class Embedder(nn.Module):
    """Observations to state embeddings [B, W]. `embed_action` predicts the next state's."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, encoder: Encoder, hidden: Sequence[int], action_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.state_head = MLP(encoder.size, hidden, hidden[0], activation="elu")
        self.action_head = MLP(hidden[0] + action_size, hidden, hidden[0], activation="elu")

    def forward(self, obs: Any) -> Tensor:
        return normalize_mean_magnitude(self.state_head(self.encoder(obs)))

    def embed_action(self, state_embedding: Tensor, action: Tensor) -> Tensor:
        return self.action_head(torch.cat((state_embedding, action), 1))


class EmbeddingActor(nn.Module):
    """Observations to actions [B, C] before the tanh. `embedder` is frozen."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, embedder: Embedder, encoder: Encoder, hidden: Sequence[int], action_size: int) -> None:
        super().__init__()
        self.embedder, self.encoder = embedder, encoder
        self.projection, self.head = MLP(encoder.size, (), hidden[0]), MLP(2 * hidden[0], hidden, action_size)

    def forward(self, obs: Any) -> Tensor:
        features = normalize_mean_magnitude(self.projection(self.encoder(obs)))
        return self.head(torch.cat((features, self.embedder(obs)), 1))


class EmbeddingCritics(nn.Module):
    """Observations and actions [B, C] to the Q-values [E, B] of E critics. `embedder` is frozen."""

    capturable = True
    ignores_training_mode = True

    def __init__(
        self,
        embedder: Embedder,
        encoder: Encoder,
        hidden: Sequence[int],
        action_size: int,
        members: int,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self.embedder, self.encoder = embedder, encoder
        self.projection = MLP(encoder.size + action_size, (), hidden[0], members=members)
        self.head = MLP(3 * hidden[0], hidden, 1, activation="elu", members=members, layer_norm=layer_norm)

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        features = normalize_mean_magnitude(self.projection(torch.cat((self.encoder(obs), action), 1)))
        state_embedding = self.embedder(obs)
        embeddings = (state_embedding, self.embedder.embed_action(state_embedding, action))
        return self.head(torch.cat((features, *(part.expand_as(features) for part in embeddings)), 2)).squeeze(2)
