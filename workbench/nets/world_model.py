"""MuZero's three functions as one model, whether they are the default networks or a user's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from workbench.core.batch import tree_map
from workbench.core.spaces import get_image_shape
from workbench.nets.actions import ActionLayout
from workbench.nets.boards import BoardEncoder
from workbench.nets.encoders import Encoder
from workbench.nets.latent import (
    ConvDynamics,
    ConvRepresentation,
    Dynamics,
    Flatten,
    Planes,
    Prediction,
    Representation,
    RewardHead,
)
from workbench.nets.mlp import MLP

_MIN_STD, _MAX_STD, _MAX_MEAN = 0.2, 1.8, 2.0


class WorldModel(nn.Module):
    """s⁰ = h(o), (sᵏ, rᵏ) = g(sᵏ⁻¹, aᵏ) and (pᵏ, vᵏ) = f(sᵏ). A state is a latent and the reward head's memory.

    Args:
        networks: the user's h, g and f, each of which may be None.
        example: a batch of 3 observations, on which the shapes are found and checked.
        levels: of a game's board, or 0 for other observations.
    """

    capturable = True
    ignores_training_mode = True

    def __init__(
        self,
        space: spaces.Space[Any],
        actions: ActionLayout,
        networks: Sequence[nn.Module | None],
        *,
        example: Any,
        levels: int,
        stack: int,
        convolutional: bool | None,
        hidden: Sequence[int],
        latent_size: int,
        bins: int,
        value_prefix: bool,
        device: torch.device,
    ) -> None:
        super().__init__()
        (representation, dynamics, prediction), board = networks, levels > 0
        self.continuous, self.action_size = bool(actions.size), actions.size or actions.branches[0]
        policy_size = self.action_size * (1 + self.continuous)
        if representation is None and (
            bool(get_image_shape(space)) and not board if convolutional is None else convolutional
        ):
            representation = ConvRepresentation(Planes(space, stack, board))
        elif representation is None:
            representation = Representation(create_encoder(space, levels, stack), hidden, latent_size)
        self.representation = representation
        latent = _check_outputs("representation", representation, device, [(3, ...)], example)[0]
        shape, action = latent.shape[1:], torch.zeros(3, self.action_size, device=device)
        if dynamics is None:
            dynamics = create_dynamics(shape, self.action_size, hidden or (latent_size,))
        self.dynamics = dynamics
        features = _check_outputs("dynamics", dynamics, device, [latent.shape, (3, ...)], latent, action)[1]
        self.prediction = Prediction(Flatten(shape), hidden, policy_size, bins) if prediction is None else prediction
        _check_outputs("prediction", self.prediction, device, [(3, policy_size), (3, bins)], latent)
        self.latent_shape, self.feature_count = shape, features[0].numel()
        self.reward = RewardHead(self.feature_count, bins, latent_size if value_prefix else 0)
        self.projector = MLP(shape.numel(), (), latent_size)
        self.predictor = MLP(latent_size, (latent_size,), latent_size)
        self.to(device)

    def infer_initial(self, obs: Any) -> tuple[Any, Any, Tensor]:
        """The state, policy and value logits of observations [B, ...]."""
        latent = self.representation(obs)
        return (latent, self._create_memory(latent)), *self._predict(latent)

    def recurrent(self, state: Any, action: Tensor) -> tuple[Any, Tensor, Any, Tensor]:
        """The next state, and its reward logits, policy and value logits."""
        latent, features = self.dynamics(state[0], action)
        reward, memory = self.reward(features.flatten(1), state[1])
        return (latent, memory), reward, *self._predict(latent)

    def unroll(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The latents [B, K + 1, ...] and reward logits [B, K, bins] along `actions` [B, K, ...]."""
        latents, rewards = [self.representation(obs)], []
        latent, memory = latents[0], self._create_memory(latents[0])
        for action in actions.unbind(1):
            latent, features = self.dynamics(latent, action)
            reward, memory = self.reward(features.flatten(1), memory)
            latents.append(latent)
            rewards.append(reward)
            latent = (latent + latent.detach()) * 0.5  # halves the gradient, so that it stays bounded (appendix G)
        return torch.stack(latents, 1), torch.stack(rewards, 1)

    def get_gaussian(self, policy: Tensor) -> tuple[Tensor, Tensor]:
        """Policy outputs [..., 2 D] as a mean and a std before the tanh. Both are bounded, so that draws vary."""
        mean, std_output = policy.tanh().split_with_sizes([self.action_size] * 2, -1)
        return _MAX_MEAN * mean, (_MAX_STD + _MIN_STD) / 2 + (_MAX_STD - _MIN_STD) / 2 * std_output

    def encode_action(self, action: np.ndarray) -> np.ndarray:
        """As the dynamics takes them: choices [...] become one-hot [..., A], and values stay."""
        return action if self.continuous else (action[..., None] == np.arange(self.action_size)).astype(np.float32)

    def _predict(self, latent: Tensor) -> tuple[Any, Tensor]:
        policy, value = self.prediction(latent)
        return self.get_gaussian(policy) if self.continuous else policy, value

    def _create_memory(self, latent: Tensor) -> tuple[Tensor, ...]:
        size = self.reward.memory_size
        return (latent.new_zeros(len(latent), size),) * 2 if size else ()


def create_encoder(space: spaces.Space[Any], levels: int, stack: int) -> Any:
    """`levels` is that of a game's board, or 0 for other observations."""
    return BoardEncoder(space.shape or (), levels) if levels else Encoder(space, stack)


def create_dynamics(shape: torch.Size, action_size: int, hidden: Sequence[int]) -> nn.Module:
    """The default dynamics for latents [B, *shape], with `hidden[-1]` features."""
    if len(shape) == 3:
        return ConvDynamics(shape, action_size, hidden[-1])
    return Dynamics(shape.numel(), action_size, hidden)


def _check_outputs(
    name: str, network: nn.Module, device: torch.device, shapes: list[Any], *inputs: Any
) -> list[Tensor]:
    """The outputs of `network`, checked against `shapes`, in which `...` stands for any further axes."""
    with torch.no_grad():
        outputs = network.to(device).eval()(*inputs)
    parts = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    if len(parts) != len(shapes) or not all(map(_has_shape, parts, shapes)):
        expected = " and ".join(str(list(shape)).replace("Ellipsis", "...") for shape in shapes)
        actual = tree_map(lambda part: list(getattr(part, "shape", ())), tuple(parts))
        raise ValueError(
            f"For a batch of 3, {name} must return {expected}, but it returned {', '.join(map(str, actual))}"
        )
    return parts


def _has_shape(part: Any, shape: Any) -> bool:
    if not isinstance(part, Tensor):
        return False
    return part.ndim > 1 and len(part) == shape[0] if shape[-1] is ... else part.shape == shape
