"""From any observation space to one vector of features."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from workbench.core.spaces import get_at_path, get_image_shape, iterate_leaf_spaces
from workbench.nets.scaling import RangeScaler


class Encoder(nn.Module):
    """Observations [B, ...], or [B, stack, ...], to features [B, `size`].

    A `Box` goes through a `RangeScaler` and, if it is an image, a CNN. Bits become ±1 and discrete values one-hot.
    The parts of a `Dict` or `Tuple` are joined. With `layer_norm`, each layer of a CNN is normalised.
    """

    capturable = True
    ignores_training_mode = True

    def __init__(self, space: spaces.Space[Any], stack: int = 1, *, layer_norm: bool = False) -> None:
        super().__init__()
        leaves = list(iterate_leaf_spaces(space))
        self._paths = [path for path, _ in leaves]
        parts = [_create_part(leaf, path, stack, layer_norm) for path, leaf in leaves]
        self.parts = nn.ModuleList(parts)
        self.size: int = sum(part.size for part in parts)

    def forward(self, obs: Any) -> Tensor:
        if len(self.parts) == 1:
            return self.parts[0](get_at_path(obs, self._paths[0]))
        return torch.cat([part(get_at_path(obs, path)) for path, part in zip(self._paths, self.parts, strict=True)], 1)


class _Part(nn.Module):
    size: int


def _create_part(space: Any, path: tuple[Any, ...], stack: int, layer_norm: bool) -> _Part:
    if isinstance(space, spaces.Discrete):
        return _OneHotEncoder([space.n], [space.start], stack)
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHotEncoder(space.nvec.ravel(), space.start.ravel(), stack)
    if shape := get_image_shape(space):
        return _ImageEncoder(*shape, stack, RangeScaler(space, None, path), layer_norm)
    return _VectorEncoder(space, stack, RangeScaler(space, stack, path) if isinstance(space, spaces.Box) else None)


class _VectorEncoder(_Part):
    capturable = True
    ignores_training_mode = True

    def __init__(self, space: Any, stack: int, scaler: RangeScaler | None) -> None:
        super().__init__()
        self.size, self.scaler = stack * math.prod(space.shape), scaler

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            x = x.reshape(len(x), self.size)
        return x.mul(2.0).add_(-1.0) if self.scaler is None else self.scaler(x)


class _OneHotEncoder(_Part):
    capturable = True
    ignores_training_mode = True
    shift: Tensor

    def __init__(self, sizes: Any, starts: Any, stack: int) -> None:
        super().__init__()
        sizes, starts = np.tile(sizes, stack).astype(np.int64), np.tile(starts, stack)
        self.size = int(sizes.sum())
        self.register_buffer("shift", torch.as_tensor(sizes.cumsum() - sizes - starts), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        columns = x.reshape(len(x), len(self.shift)) + self.shift
        return torch.zeros(len(x), self.size, device=x.device).scatter_(1, columns, 1.0)


class _ChannelNorm(nn.LayerNorm):
    """Normalises the channels of each pixel of [B, C, H, W]."""

    capturable = True
    ignores_training_mode = True

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _ImageEncoder(_Part):
    """The network of Mnih et al. 2015, or a lighter one for images too small for it."""

    capturable = True
    ignores_training_mode = True

    def __init__(
        self,
        channels: int,
        height: int,
        width: int,
        channels_last: bool,
        stack: int,
        scaler: RangeScaler,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self._shape = (stack, height, width, channels) if channels_last else (stack, channels, height, width)
        self._channels_last, self.scaler = channels_last, scaler
        side = min(height, width)
        if side >= 36:
            layer_specs, self.size = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 512
        else:
            layer_specs, self.size = [(16, 4, 2), (32, 3, 2)] if side >= 14 else [(16, 3, 1)], 128
        layers: list[nn.Module] = []
        channels *= stack
        for filters, kernel, stride in layer_specs:
            # Padding keeps the last rows and columns in view when the stride does not divide the size.
            padding = [-(-((kernel - length) % stride) // 2) for length in (height, width)]
            layers.append(nn.Conv2d(channels, filters, kernel, stride, (padding[0], padding[1])))
            layers += [_ChannelNorm(filters), nn.ReLU()] if layer_norm else [nn.ReLU(inplace=True)]
            height, width = (
                (length + 2 * pad - kernel) // stride + 1 for length, pad in zip((height, width), padding, strict=True)
            )
            channels = filters
        layers += [nn.Flatten(), nn.Linear(channels * height * width, self.size)]
        self.layers = nn.Sequential(*layers, *([nn.LayerNorm(self.size)] if layer_norm else []), nn.ReLU())
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), *self._shape)
        if self._channels_last:
            x = x.permute(0, 1, 4, 2, 3)
        return self.layers(self.scaler(x.flatten(1, 2)).contiguous(memory_format=torch.channels_last))
