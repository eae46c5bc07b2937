"""Rainbow's network: noisy layers and a dueling head over return distributions."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

_INITIAL_NOISE_SCALE = 0.5


class NoisyLinear(nn.Module):
    """y = (μ_w + σ_w ⊙ ε_out ε_inᵀ) x + μ_b + σ_b ⊙ ε_out (Fortunato et al. 2018, eqs. 9 to 11)."""

    capturable = True
    ignores_training_mode = True

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.scale.parameters():
            nn.init.constant_(parameter, _INITIAL_NOISE_SCALE / math.sqrt(self.scale.in_features))

    def forward(self, x: Tensor, input_noise: Tensor, output_noise: Tensor) -> Tensor:
        return torch.addcmul(self.mean(x), self.scale(x * input_noise), output_noise)


class RainbowNetwork(nn.Module):
    """Observations to `output_shape` for each: logits [B, A, atoms], or Q-values [B, A].

    `forward` takes standard normal `noise` [B or 1, N]. Its default is the buffer `noise` [1, N], which is 0 except
    during an update. Without `noisy`, N is 0.
    """

    capturable = True
    ignores_training_mode = True
    noise: Tensor

    def __init__(
        self,
        encoder: Any,
        hidden: Sequence[int],
        output_shape: Sequence[int],
        *,
        dueling: bool,
        noisy: bool,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self._is_dueling, self._has_layer_norm = dueling, layer_norm
        self._head_shape = (output_shape[0] + dueling, *output_shape[1:])
        sizes = list(pairwise((encoder.size, *hidden, math.prod(self._head_shape))))
        self.encoder = encoder
        self.layers = nn.ModuleList((NoisyLinear if noisy else nn.Linear)(*pair) for pair in sizes)
        self._noise_sizes = [size for pair in sizes for size in pair] if noisy else []
        self.register_buffer("noise", torch.zeros(1, sum(self._noise_sizes)), persistent=False)

    def forward(self, obs: Any, noise: Tensor | None = None) -> Tensor:
        x, factors = self.encoder(obs), self._split_noise(self.noise if noise is None else noise)
        for index, layer in enumerate(self.layers):
            if index:
                x = (layer_norm(x, x.shape[1:]) if self._has_layer_norm else x).relu()
            x = layer(x, *factors[2 * index : 2 * index + 2])
        x = x.view(len(x), *self._head_shape)
        if not self._is_dueling:
            return x
        value, advantage = x.split_with_sizes([1, x.shape[1] - 1], 1)
        return advantage + (value - advantage.mean(1, keepdim=True))

    def _split_noise(self, noise: Tensor) -> Sequence[Tensor]:
        """ε = sign(ξ) √|ξ| for the inputs and the outputs of each layer."""
        return (noise.sign() * noise.abs().sqrt()).split(self._noise_sizes, 1) if self._noise_sizes else ()
