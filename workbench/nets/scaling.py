"""Scales a `Box` observation by the values that it holds, whatever its dtype and declared bounds."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from workbench.core.state import make_state_keys

_UNSCALED_RANGE = (0.02, 50.0)
"""A vector of real numbers whose largest magnitude starts in this range is left as it is."""
_MAX_CODE = 16
"""Small codes, such as MiniGrid's, are left as they are: states differ in few cells, and by little."""
_FROZEN = -1.0


class RangeScaler(nn.Module):
    """x / m, where m is the largest magnitude that `update_statistics` has seen: of each feature, or of a whole image.

    Magnitudes up to 16 are not reduced, and none is amplified more than the vector's largest is. Until a value
    other than 0 is seen, `uint8` is divided by its declared bound and other types by 1.

    Args:
        stack: `forward` takes vectors [B, stack * features]. None for images, which may have any shape.
        path: of `space` in the observations that its network takes.
        byte_range: in place of the declared bound.
    """

    state_keys = make_state_keys("is_identity")
    capturable = True
    ignores_training_mode = True
    scale: Tensor
    magnitude: Tensor

    def __init__(
        self, space: spaces.Box, stack: int | None, path: tuple[Any, ...] = (), byte_range: int | None = None
    ) -> None:
        super().__init__()
        self._declared_scale = 1 / (byte_range or max(float(space.high.max()), 1)) if space.dtype == np.uint8 else 1.0
        self._space, self._path, self._stack, size = space, path, stack, space.high.size
        self.register_buffer("scale", torch.ones(() if stack is None else (stack * size,)))
        self.register_buffer("magnitude", torch.zeros(() if stack is None else (size,)))
        self._set_scale(self._declared_scale)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.is_identity else x * self.scale

    def applies_to(self, path: tuple[Any, ...], space: spaces.Space[Any]) -> bool:
        """Whether it scales the leaf at `path` of an agent's observations, of which its network may take a subtree."""
        return path[len(path) - len(self._path) :] == self._path and (self._space is space or self._space == space)

    def update_statistics(self, x: Tensor) -> None:
        """Update the scale with observations [..., *shape]."""
        previous_max = float(self.magnitude.max())
        if previous_max == _FROZEN:
            return
        x = x if x.dtype is torch.uint8 else x.float().abs()
        observed = x.amax() if self._stack is None else x.reshape(-1, len(self.magnitude)).amax(0)
        magnitude = torch.maximum(self.magnitude, observed.to(self.magnitude))
        if not 0 < (largest := float(magnitude.max())) < float("inf"):
            return
        is_unscaled = (
            not previous_max and self._stack is not None and _UNSCALED_RANGE[0] <= largest <= _UNSCALED_RANGE[1]
        )
        if is_unscaled and bool((x % 1).any()):
            self._set_scale(1.0)
            self.freeze()
        else:
            self.magnitude.copy_(magnitude)
            exponent = (magnitude / _MAX_CODE - 1).clamp(0, 1)  # so that a growing range causes no jump
            scale = 1 / (magnitude**exponent * min(largest, 1))
            self._set_scale(scale if self._stack is None else scale.repeat(self._stack))

    def freeze(self) -> None:
        """Stop updating the scale."""
        self.magnitude.fill_(_FROZEN)

    def use_declared_scale(self) -> None:
        """For weights that were saved without a scale, and were therefore trained on the declared one."""
        self._set_scale(self._declared_scale)
        self.freeze()

    def _set_scale(self, scale: float | Tensor) -> None:
        self.scale.copy_(torch.as_tensor(scale))
        # Multiplying a narrow vector by 1 would take several percent of a small update.
        self.is_identity = bool((self.scale == 1).all())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if f"{prefix}scale" in state_dict or self.magnitude.any():
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
            self._set_scale(self.scale)
        else:
            self.use_declared_scale()


def find_scalers(module: nn.Module) -> list[RangeScaler]:
    return [child for child in module.modules() if isinstance(child, RangeScaler)]
