"""The default networks of the agents that search. L is the size of a latent state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from workbench.core.spaces import get_image_shape
from workbench.nets.heads import DefaultNetwork
from workbench.nets.mlp import MLP
from workbench.nets.scaling import RangeScaler

_CHANNELS, _MAX_SIDE = 16, 6
_ACTION_GAIN = 4.0  # or one action would be lost beside L latent values of size 1


def _normalise_latent(latent: Tensor) -> Tensor:
    """Keeps predicted latents on one scale at any depth, as MuZero's min-max scaling does."""
    return layer_norm(latent, latent.shape[1:])


class Representation(DefaultNetwork):
    """h: observations to latents [B, L]."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, encoder: Any, hidden: Sequence[int], latent: int) -> None:
        super().__init__(encoder, MLP(encoder.size, hidden, latent))

    def forward(self, obs: Any) -> Tensor:
        return _normalise_latent(self.heads[0](self.encoder(obs)))


class Dynamics(DefaultNetwork):
    """g: latents [B, L] and actions [B, A] to the next latents, and to features [B, F] for the reward."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, latent: int, action_size: int, hidden: Sequence[int]) -> None:
        *inner, width = hidden
        super().__init__(MLP(latent + action_size, inner, width), MLP(width, (), latent))  # type: ignore[arg-type]

    def forward(self, latent: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(torch.cat((latent.flatten(1), action * _ACTION_GAIN), 1)).relu_()
        return _normalise_latent(latent + self.heads[0](features).view_as(latent)), features


class Prediction(DefaultNetwork):
    """f: what `encoder` takes to policy outputs [B, P] and value outputs [B, V], both zero at first."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, encoder: Any, hidden: Sequence[int], policy: int, value: int) -> None:
        super().__init__(encoder, _zero_output(MLP(encoder.size, hidden, policy + value)))
        self._sizes = [policy, value]

    def forward(self, inputs: Any) -> tuple[Tensor, ...]:
        return self.heads[0](self.encoder(inputs)).split_with_sizes(self._sizes, 1)


class Flatten(nn.Module):
    capturable = True
    ignores_training_mode = True

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.size = math.prod(shape)

    def forward(self, latent: Tensor) -> Tensor:
        return latent.flatten(1)


class Planes(nn.Module):
    """Images, stacked or not, or flat boards, as [B, `channels`, H, W]."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, space: Any, stack: int, board: bool) -> None:
        super().__init__()
        shape = (1, *space.shape, False) if board and len(space.shape) == 2 else get_image_shape(space)
        if shape is None:
            raise ValueError(f"convolutional=True needs images or flat boards, not {space}")
        channels, height, width, self._channels_last = shape
        self._shape = (stack, height, width, channels) if self._channels_last else (stack, channels, height, width)
        self._board, self.scaler = board, RangeScaler(space, None, byte_range=255)
        if board:
            self.scaler.freeze()
        self.channels, self.side = channels * stack * (1 + board), 0 if board else max(height, width)
        """`side` is 0 for a board, which is never shrunk."""

    def forward(self, x: Tensor) -> Tensor:
        x = self.scaler(x.reshape(len(x), *self._shape))
        x = (x.permute(0, 1, 4, 2, 3) if self._channels_last else x).flatten(1, 2)
        return torch.cat((x, -x), 1).relu() if self._board else x


class ConvRepresentation(DefaultNetwork):
    """h: images or boards to latents [B, 16, h, w]. An image is halved until it is at most 6 x 6."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, planes: Planes) -> None:
        channels, side = planes.channels, planes.side
        layers: list[nn.Module] = [planes]
        while side > _MAX_SIDE:
            layers += [nn.Conv2d(channels, _CHANNELS, 3, 2, 1), nn.ReLU(inplace=True)]
            channels, side = _CHANNELS, (side + 1) // 2
        super().__init__(nn.Sequential(*layers, nn.Conv2d(channels, _CHANNELS, 3, 1, 1)))  # type: ignore[arg-type]

    def forward(self, obs: Any) -> Tensor:
        return _normalise_latent(self.encoder(obs))


class ConvDynamics(DefaultNetwork):
    """g for latents [B, C, h, w]: a residual block, inside which each action has planes of its own."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, shape: Sequence[int], action_size: int, features: int) -> None:
        size, convolutions = math.prod(shape), [nn.Conv2d(shape[0], shape[0], 3, 1, 1) for _ in range(2)]
        super().__init__(nn.ModuleList(convolutions), MLP(action_size, (), size), MLP(size, (), features))  # type: ignore[arg-type]

    def forward(self, latent: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        convolutions: Any = self.encoder
        (first, second), (planes, summary) = convolutions, self.heads
        inner = (first(latent) + planes(action).view_as(latent)).relu_()
        return _normalise_latent(latent + second(inner)), summary(inner.flatten(1)).relu_()


class RewardHead(nn.Module):
    """Features [B, F] to reward logits [B, bins]. Given a `memory_size`, they pass through an LSTM cell first."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, features: int, bins: int, memory_size: int) -> None:
        super().__init__()
        self.memory_size = memory_size
        self.gates = MLP(features + memory_size, (), 4 * memory_size) if memory_size else None
        self.output = _zero_output(MLP(memory_size or features, (), bins))

    def forward(self, features: Tensor, memory: Sequence[Tensor] = ()) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`memory` is (h, c), each [B, `memory_size`], or empty without an LSTM."""
        if self.gates is None:
            return self.output(features), ()
        size = self.memory_size
        gates, candidate = self.gates(torch.cat((features, memory[0]), 1)).split_with_sizes([3 * size, size], 1)
        input_gate, forget_gate, output_gate = gates.sigmoid().split_with_sizes([size] * 3, 1)
        cell = forget_gate * memory[1] + input_gate * candidate.tanh()
        hidden = output_gate * cell.tanh()
        return self.output(hidden), (hidden, cell)


def _zero_output(network: MLP) -> MLP:
    """With a last layer of zeros, so that an untrained search has no reason to prefer any action."""
    network.zero_output_layer()
    return network
