"""What happens to an observation before any network, a user's included, sees it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from workbench.core.batch import format_path, unflatten_leaves
from workbench.core.checks import NonFiniteError
from workbench.core.spaces import get_at_path, get_image_shape, iterate_leaf_spaces
from workbench.core.state import make_state_keys
from workbench.nets.recurrent import RecurrentInput
from workbench.nets.scaling import find_scalers

_DEVICES_WITHOUT_FLOAT64 = ("mps",)


class Centering(IntEnum):
    ALWAYS = 0
    LARGE_MEANS = 1
    NEVER = 2


class Normaliser(nn.Module):
    """(x - mean) / std, clipped to ±10, over all that `update_statistics` has seen (Chan et al. 1979).

    Args:
        centering: with `LARGE_MEANS`, a mean within 2 standard deviations of 0 is not subtracted, and one beyond 3
            is. With `NEVER`, the divisor is at least a fifth of the mean's magnitude.
    """

    capturable = True
    count: Tensor
    mean: Tensor
    var: Tensor
    offset: Tensor
    scale: Tensor
    centering: Tensor

    def __init__(self, shape: tuple[int, ...], min_std: float = 1e-4, centering: Centering = Centering.ALWAYS) -> None:
        super().__init__()
        self._least_std = min_std
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("offset", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("centering", torch.tensor(float(centering)))

    def update_statistics(self, x: Tensor) -> None:
        """Update the statistics with `x` [..., *shape]."""
        x = x.reshape(-1, *self.mean.shape).to(self.mean.device).double()
        batch_fraction = len(x) / (self.count + len(x))
        mean = x.mean(0)
        mean_difference = mean - self.mean
        self.var += batch_fraction * (
            (x - mean).square().mean(0) - self.var + (1 - batch_fraction) * mean_difference**2
        )
        self.mean += batch_fraction * mean_difference
        self.count += len(x)
        offset, std = self.mean, self.var.sqrt().clamp(min=self._least_std)
        if (centering := self.centering.item()) == Centering.LARGE_MEANS:
            offset = offset * (offset.abs() / std - 2).clamp(0, 1)
        elif centering == Centering.NEVER:
            offset, std = torch.zeros_like(offset), std.maximum(offset.abs() / 5)
        self.offset.copy_(offset)
        self.scale.copy_(1 / std)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.offset).mul_(self.scale).clamp_(-10, 10)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}mean" in state_dict:  # statistics that were saved without the mode were always centred
            state_dict.setdefault(f"{prefix}centering", torch.tensor(float(Centering.ALWAYS)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Normaliser":
        """On a device without float64, what only `update_statistics` reads stays on the CPU."""
        if fn(torch.empty(0)).device.type not in _DEVICES_WITHOUT_FLOAT64:
            return super()._apply(fn, recurse)
        return super()._apply(lambda x: fn(x) if x is self.offset or x is self.scale else x.cpu(), recurse)


class Inputs(nn.Module):
    """Observations [B, ...] as tensors of the same structure and shapes.

    `Box` and `MultiBinary` parts become float32, unscaled, and discrete ones int64. With `normalize`, each
    `Box` that is not an image is standardised by running statistics.
    """

    state_keys = make_state_keys("frozen")
    capturable = True

    def __init__(self, space: spaces.Space[Any], normalize: bool = False) -> None:
        super().__init__()
        self._parts: list[tuple[Any, torch.dtype, Normaliser | None]] = []
        self._spaces = [leaf for _, leaf in iterate_leaf_spaces(space)]
        self.normalisers = nn.ModuleList()
        self.frozen = False
        """Whether `update_statistics` does nothing."""
        for path, leaf in iterate_leaf_spaces(space):
            is_normalised = (
                normalize and isinstance(leaf, spaces.Box) and leaf.dtype != np.uint8 and not get_image_shape(leaf)
            )
            normaliser = (
                Normaliser(leaf.shape, min_std=1e-2 * min(1.0, _get_half_range(leaf))) if is_normalised else None
            )
            self.normalisers.extend([normaliser] if normaliser else [])
            is_discrete = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
            self._parts.append((path, torch.int64 if is_discrete else torch.float32, normaliser))

    def forward(self, obs: Any, device: torch.device) -> Any:
        if type(obs) is RecurrentInput:
            return replace(obs, obs=self.forward(obs.obs, device))
        pairs = []
        for path, dtype, normaliser in self._parts:
            x = as_tensor(get_at_path(obs, path), device, dtype)
            pairs.append((path, x if normaliser is None else normaliser(x)))
        return unflatten_leaves(pairs)

    def update_statistics(self, obs: Any, device: torch.device) -> None:
        """Update the running statistics. Acting and evaluating never do."""
        for path, dtype, normaliser in self._parts:
            if normaliser is not None and not self.frozen:
                x = as_tensor(get_at_path(obs, path), device, dtype)
                if not x.isfinite().all():
                    raise NonFiniteError(f"{format_path(('obs', *path))} is not finite")
                normaliser.update_statistics(x)

    def observe_ranges(self, obs: Any, networks: nn.Module) -> None:
        """Update each `RangeScaler` in `networks`, from the values that it would be given."""
        scalers = find_scalers(networks)
        for (path, dtype, normaliser), space in zip(self._parts, self._spaces, strict=True):
            if readers := [scaler for scaler in scalers if scaler.applies_to(path, space)]:
                values = torch.as_tensor(get_at_path(obs, path))
                if normaliser is not None:
                    values = normaliser(as_tensor(values, normaliser.scale.device, dtype))
                for scaler in readers:
                    scaler.update_statistics(values)

    def copy_statistics(self, other: "Inputs", device: torch.device) -> None:
        """Copy and freeze the statistics of `other`: a network that was trained on it expects that."""
        copied = copy.deepcopy(other).to(device)
        self._parts, self.normalisers, self.frozen = copied._parts, copied.normalisers, True


def as_tensor(value: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Transfers the narrower type, so that images travel to a GPU as bytes."""
    tensor = torch.from_numpy(value) if type(value) is np.ndarray else torch.as_tensor(value)
    if tensor.device != device:
        if tensor.dtype is torch.float64 and (dtype is torch.float32 or device.type in _DEVICES_WITHOUT_FLOAT64):
            tensor = tensor.float()
        tensor = tensor.to(device)
    return tensor if dtype is None or tensor.dtype is dtype else tensor.to(dtype)


def _get_half_range(space: spaces.Box) -> float:
    return max(float((space.high.astype(float) / 2 - space.low.astype(float) / 2).min()), 1e-6)
