"""Any action space as K discrete branches and C continuous values."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from workbench.core.batch import format_path, unflatten_leaves
from workbench.core.spaces import get_at_path, get_branches, iterate_leaf_spaces
from workbench.nets.inputs import as_tensor

_MAX_HALF_RANGE = 1e6  # wider bounds only stand for "none"
_MAX_CHOICE_COUNT = 100_000


class ActionLayout:
    """Translates between the env's terms and the networks': choices counted from 0, and values in [-1, 1].

    A continuous value without bounds is left as it is.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.branches: list[int] = []
        """The number of choices in each branch."""
        self.names: list[str] = []
        """Of the continuous values."""
        self._parts: list[tuple[Any, Any, bool, slice]] = []
        starts: list[int] = []
        low: list[float] = []
        high: list[float] = []
        for path, leaf in iterate_leaf_spaces(space):
            size = math.prod(leaf.shape)
            continuous = leaf.dtype.kind == "f"
            first = len(low) if continuous else len(starts)
            self._parts.append((path, leaf, continuous, slice(first, first + size)))
            if continuous:
                low, high = low + leaf.low.ravel().tolist(), high + leaf.high.ravel().tolist()
                self.names += [f"{format_path(path) or 'action'}[{index}]" for index in range(size)]
            else:
                start, count = get_branches(leaf)
                starts, self.branches = starts + start, self.branches + count
        if sum(self.branches) > _MAX_CHOICE_COUNT:
            raise ValueError(f"{space} has over {_MAX_CHOICE_COUNT:,} choices; make it a Box of floats, for SAC or TD3")
        self.size = len(low)
        """C"""
        lows, highs = np.array(low), np.array(high)
        finite = highs / 2 - lows / 2 < _MAX_HALF_RANGE
        self.bounded = bool(finite.all())
        lows, highs = np.where(finite, lows, -1), np.where(finite, highs, 1)
        self.centre = ((highs + lows) / 2).astype(np.float32)
        self.half_range = ((highs - lows) / 2).astype(np.float32)
        self._per_unit = 1 / np.where(self.half_range > 0, self.half_range, 1)
        self.starts = np.array(starts, np.int64)

    def decode_actions(self, choices: np.ndarray | None, values: np.ndarray | None) -> Any:
        """Choices [B, K] and values [B, C] as actions [B, ...]."""
        discrete = None if choices is None else choices + self.starts
        scaled = None if values is None else values * self.half_range + self.centre
        pairs = []
        for path, leaf, continuous, columns in self._parts:
            source: Any = scaled if continuous else discrete
            pairs.append((path, source[:, columns].reshape(len(source), *leaf.shape).astype(leaf.dtype)))
        return unflatten_leaves(pairs)

    def decode_scores(self, scores: np.ndarray, mask: np.ndarray | None = None) -> Any:
        """The actions [B, ...] with the highest `scores` [B, Σ branches] among those that `mask` allows."""
        return self.decode_actions(self.select_best(scores, mask), None)

    def decode_values(self, values: np.ndarray) -> Any:
        """Continuous `values` [B, C] in [-1, 1] as actions [B, ...]."""
        return self.decode_actions(None, values)

    def choices(self, action: Any, device: torch.device) -> Tensor:
        """The discrete part of actions [B, ...] as [B, K]."""
        choices = self._concatenate_parts(action, False, device, torch.int64)
        return choices - as_tensor(self.starts, device) if self.starts.any() else choices

    def values(self, action: Any, device: torch.device) -> Tensor:
        """The continuous part of actions [B, ...] as [B, C]."""
        values = self._concatenate_parts(action, True, device, torch.float32)
        return (values - as_tensor(self.centre, device)).mul_(as_tensor(self._per_unit, device))

    def random(self, count: int, rng: np.random.Generator, mask: np.ndarray | None = None) -> Any:
        """Actions [count, ...], uniform over those that `mask` [count, Σ branches] allows."""
        choices = self.select_best(rng.random((count, sum(self.branches))), mask) if self.branches else None
        return self.decode_actions(
            choices, rng.uniform(-1, 1, (count, self.size)).astype(np.float32) if self.size else None
        )

    def select_best(self, scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """[B, K]: the legal choice with the highest of the scores [B, Σ branches] in each branch."""
        if mask is not None:
            self.check_mask(mask)
            scores = np.where(mask, scores, -np.inf)
        if len(self.branches) == 1:
            return scores.argmax(1)[:, None]
        return np.column_stack([branch.argmax(1) for branch in self.split(scores)])

    def split(self, columns: np.ndarray) -> list[np.ndarray]:
        """[B, Σ branches] as one array for each branch."""
        return np.split(columns, np.cumsum(self.branches)[:-1], axis=1) if len(self.branches) > 1 else [columns]

    def check_mask(self, mask: np.ndarray) -> None:
        if mask.shape[1] != sum(self.branches):
            raise ValueError(f"action_mask has {mask.shape[1]} entries, but there are {sum(self.branches)} choices")
        for branch in self.split(mask):
            if not (legal := branch.any(1)).all():
                raise ValueError(f"action_mask allows no action in row {legal.argmin()}")

    def _concatenate_parts(self, action: Any, continuous: bool, device: torch.device, dtype: torch.dtype) -> Tensor:
        parts = [
            as_tensor(get_at_path(action, path), device, dtype)
            for path, _, is_continuous, _ in self._parts
            if is_continuous == continuous
        ]
        columns = [part.reshape(len(part), -1) for part in parts]
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)
