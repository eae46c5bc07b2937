"""Actions of any space as the input of a critic or a discriminator."""

import torch
from torch import Tensor

from workbench.core.batch import Batch
from workbench.nets.actions import ActionLayout


def split_action(action: Tensor | Batch, layout: ActionLayout) -> Batch:
    """The `action` of a prepared batch as `discrete` [B, K] and `continuous` [B, C], whichever the space has."""
    if isinstance(action, Batch):
        return action
    return Batch.wrap({"continuous": action} if layout.size else {"discrete": action.unsqueeze(1)})


def encode_action(action: Tensor | Batch, layout: ActionLayout) -> Tensor:
    """[B, Σ branches + C]: each choice one-hot, then the values, clipped to their bounds as the env receives them."""
    parts, columns = split_action(action, layout), []
    for index, size in enumerate(layout.branches):
        choice = parts.discrete[:, index : index + 1]
        ones = torch.ones(len(choice), 1, device=choice.device)
        columns.append(ones.new_zeros(len(choice), size).scatter_add_(1, choice, ones))
    if layout.size:
        columns.append(parts.continuous.clamp(-1, 1) if layout.bounded else parts.continuous)
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)
