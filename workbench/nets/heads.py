"""The default networks: an `Encoder` with `MLP` heads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.nets.encoders import Encoder
from workbench.nets.mlp import MLP


class DefaultNetwork(nn.Module):
    """Acts the same in training and evaluation mode."""

    def __init__(self, encoder: Encoder, *heads: MLP) -> None:
        super().__init__()
        self.encoder, self.heads = encoder, nn.ModuleList(heads)


class MLPNetwork(DefaultNetwork):
    """Observations to [B, outputs]."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, encoder: Encoder, hidden: Sequence[int], outputs: int, layer_norm: bool = False) -> None:
        super().__init__(encoder, MLP(encoder.size, hidden, outputs, layer_norm=layer_norm))

    def forward(self, obs: Any) -> Tensor:
        return self.heads[0](self.encoder(obs))


class Dueling(MLPNetwork):
    """Q = V + A - mean A (Wang et al. 2016, eq. 9), with both read from the last hidden layer."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, encoder: Encoder, hidden: Sequence[int], actions: int, layer_norm: bool = False) -> None:
        super().__init__(encoder, hidden, actions + 1, layer_norm)

    def forward(self, obs: Any) -> Tensor:
        outputs = super().forward(obs)
        value, advantage = outputs.split_with_sizes([1, outputs.shape[1] - 1], 1)
        return advantage + (value - advantage.mean(1, keepdim=True))


class Critics(DefaultNetwork):
    """Observations and actions [B, C] to the Q-values [E, B] of E critics, in one pass."""

    capturable = True
    ignores_training_mode = True

    def __init__(
        self, encoder: Encoder, hidden: Sequence[int], action_size: int, members: int, layer_norm: bool = False
    ) -> None:
        super().__init__(encoder, MLP(encoder.size + action_size, hidden, 1, members=members, layer_norm=layer_norm))

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        return self.heads[0](torch.cat((self.encoder(obs), action), 1)).squeeze(2)


class ActorCritic(DefaultNetwork):
    """Observations to policy outputs [B, outputs] and values [B]. Only an image's CNN is shared."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, encoder: Encoder, hidden: Sequence[int], outputs: int, layer_norm: bool = False) -> None:
        create_head = partial(MLP, encoder.size, hidden, activation="tanh", layer_norm=layer_norm)
        super().__init__(encoder, create_head(outputs, output_gain=0.01), create_head(1, output_gain=1.0))

    def forward(self, obs: Any) -> tuple[Tensor, Tensor]:
        actor, critic = self.heads
        features = self.encoder(obs)
        return actor(features), critic(features).squeeze(1)


class ClonedActorCritic(DefaultNetwork):
    """An `ActorCritic` around a cloned policy, whose features the new critic reads but does not train."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, cloned: Any, hidden: Sequence[int], squashed_outputs: int) -> None:
        critic = MLP(cloned.encoder.size, hidden, 1, activation="tanh", output_gain=1.0)
        super().__init__(cloned.encoder, cloned.heads[0], critic)
        self._squashed_outputs = squashed_outputs

    def forward(self, obs: Any) -> tuple[Tensor, Tensor]:
        actor, critic = self.heads
        features = self.encoder(obs)
        return squash_outputs(actor(features), self._squashed_outputs), critic(features.detach()).squeeze(1)


def leaky_tanh(x: Tensor) -> Tensor:
    """tanh x, with 0.1 added to its slope: a squared error could not pull back an output saturated at the wrong end."""
    return torch.add(x.tanh(), x - x.detach(), alpha=0.1)


def squash_outputs(outputs: Tensor, count: int, tanh: Callable[[Tensor], Tensor] = torch.tanh) -> Tensor:
    """[B, outputs], with the last `count` through a tanh."""
    if count in (0, outputs.shape[1]):
        return tanh(outputs) if count else outputs
    return torch.cat((outputs[:, :-count], tanh(outputs[:, -count:])), 1)


class Ensemble(nn.Module):
    """Separate critics, each giving [B] or [B, 1], as one that gives [E, B]."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        return torch.stack([member(obs, action).reshape(len(action)) for member in self.members])
