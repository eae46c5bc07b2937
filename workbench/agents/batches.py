"""Turns samples and rollouts into what a `train_step` takes."""

from collections.abc import Callable, Iterator, Mapping
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.core.batch import Batch, tree_map
from workbench.core.returns import advantages
from workbench.core.spaces import get_stored_mask
from workbench.nets.actions import ActionLayout
from workbench.nets.inputs import Inputs, as_tensor

ROLLOUT_CHUNK_SIZE = 1024
"""Rows in one forward pass over a rollout, which bounds the memory for images."""
_MIN_CHUNK_SIZE = 16
_MASKS = {"next_mask": "action_mask", "mask": "acting_mask"}


def convert_batch(batch: Mapping[str, Any], inputs: Inputs, actions: ActionLayout, device: torch.device) -> Batch:
    """Transitions [B, ...] as tensors, with a `weight` [B] and, if the env gives masks, `mask` and `next_mask` [B, A].

    `action` is [B] from 0 for one discrete choice, [B, C] in [-1, 1] for continuous values, and otherwise has
    `discrete` [B, K] and `continuous` [B, C].
    """
    action = convert_actions(batch["action"], actions, device)
    batch_size = len(next(iter(action.values())))
    fields: dict[str, Any] = {"obs": inputs(batch["obs"], device), "action": Batch.wrap(action)}
    if len(actions.branches) + bool(actions.size) == 1:
        fields["action"] = action["continuous"] if actions.size else action["discrete"].view(-1)
    for key, value in batch.items():
        if key in fields or value is None:
            continue
        if key == "next_obs":
            fields[key] = inputs(value, device)
        elif key in ("reward", "discount", "weight"):
            fields[key] = as_tensor(value, device, torch.float32)
            if fields[key].shape != (batch_size,):
                raise ValueError(f"{key} must have shape [{batch_size}], not {list(value.shape)}")
        elif key in ("terminated", "truncated", "id"):
            fields[key] = as_tensor(value, device)
        else:
            fields[key] = Batch.wrap({key: value}).to(device)[key]
    if "weight" not in fields:
        fields["weight"] = torch.ones(batch_size, device=device)
    for name, key in _MASKS.items() if actions.branches else ():
        if key in fields.get("info", ()):
            if not isinstance(fields["info"][key], Tensor):
                raise ValueError(f"info[{key!r}] must be added as a NumPy array of the same shape at every step")
            fields[name] = get_stored_mask(fields["info"], key)
    return Batch.wrap(fields)


def convert_actions(action: Any, actions: ActionLayout, device: torch.device) -> dict[str, Tensor]:
    """The env's actions [B, ...] as `discrete` [B, K] and `continuous` [B, C], whichever the space has."""
    parts = {"discrete": actions.choices(action, device)} if actions.branches else {}
    return parts | ({"continuous": actions.values(action, device)} if actions.size else {})


def evaluate_rollout(evaluate: Callable[[Batch], np.ndarray], steps: Batch, successor: np.ndarray) -> list[np.ndarray]:
    """The K results [N] of `evaluate` for `steps` [N, ...], followed by V(s') [N].

    `evaluate` maps B steps to [K, B], of which the last row is V(s) or, if they have `next_obs`, V(s'). Only steps
    without a `successor` are passed with it, since the others' V(s') is their successor's V(s).
    """

    def evaluate_rows(steps: Batch, rows: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(rows), ROLLOUT_CHUNK_SIZE):
            chunk = rows[start : start + ROLLOUT_CHUNK_SIZE]
            # Padded to a power of two, because each shape is captured separately.
            padded = np.resize(chunk, max(_MIN_CHUNK_SIZE, 1 << (len(chunk) - 1).bit_length()))
            yield evaluate(tree_map(methodcaller("take", padded, 0), steps))[:, : len(chunk)].copy()

    without_next_obs = Batch.wrap({name: field for name, field in steps.items() if name != "next_obs"})
    results = np.hstack(list(evaluate_rows(without_next_obs, np.arange(len(successor)))))
    next_value, last_rows = results[-1, successor], np.flatnonzero(successor < 0)
    next_value[last_rows] = np.hstack(list(evaluate_rows(steps, last_rows)))[-1]
    return [*results, next_value]


def add_advantages(
    rollout: Batch, successor: np.ndarray, gae_lambda: float, predict_value: Callable[[Any], np.ndarray | None]
) -> Batch:
    """`rollout` with GAE (Schulman et al. 2016, eq. 16). Without values, `returns` are discounted sums of rewards."""

    def predict_steps(steps: Batch) -> np.ndarray:
        return np.asarray(predict_value(steps.get("next_obs", steps.obs)), np.float32).reshape(1, -1)

    steps = Batch(obs=rollout.obs, next_obs=rollout.next_obs)
    if predict_value(steps[np.zeros(_MIN_CHUNK_SIZE, int)].obs) is None:
        gae_lambda, (value, next_value) = 1.0, np.zeros((2, len(successor)), np.float32)
    else:
        value, next_value = evaluate_rollout(predict_steps, steps, successor)
    advantage = advantages(rollout.reward, rollout.discount, value, next_value, successor, gae_lambda)
    return Batch(rollout, value=value, advantage=advantage, returns=advantage + value)
