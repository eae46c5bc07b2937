"""Where a policy disagrees with the expert."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from workbench.demos import Demonstrations
from workbench.demos.fitting import split_action_columns
from workbench.imitation.dataset import CloningDataset
from workbench.training.rng import TorchStateScope
from workbench.training.run import Run

DISAGREEMENT_THRESHOLD = 0.1
"""A gap above this counts as disagreement."""
ActionColumns = tuple[np.ndarray, np.ndarray]
"""Choices [..., K] and values [..., C]."""


class Comparison(NamedTuple):
    """A policy's actions at the N steps of some demonstrations."""

    actions: Any
    """[N, ...]: its greedy actions, having seen each episode up to there."""
    gap: np.ndarray
    """[N]: 1 if any choice differs, or else the largest difference in a value as a fraction of the value's range."""
    choices: np.ndarray
    """[N, K], counted from 0."""
    values: np.ndarray
    """[N, C]"""

    @property
    def agreement(self) -> float:
        """The fraction of steps with a gap of at most 0.1."""
        return float((self.gap <= DISAGREEMENT_THRESHOLD).mean())

    def __repr__(self) -> str:
        return f"Comparison({len(self.gap):,} steps, agreement {self.agreement:.1%})"


def compare_actions(policy: Any, demos: Demonstrations) -> Comparison:
    policy = policy.agent if isinstance(policy, Run) else policy
    examples = CloningDataset(policy, demos)
    with TorchStateScope(policy, 0, None)():
        actions = examples.predicted()
    choices, values = split_action_columns(policy.action_space, actions)
    expert_choices, expert_values = split_action_columns(policy.action_space, examples.demos.actions)
    span = 2 * policy.actions.half_range if policy.actions.bounded else np.ptp(expert_values, axis=0)
    return Comparison(
        actions, compute_action_gaps((choices, values), (expert_choices, expert_values), span), choices, values
    )


def compute_action_gaps(first: ActionColumns, second: ActionColumns, span: np.ndarray) -> np.ndarray:
    """[...]: 1 if any choice differs, or else the largest difference in a value as a fraction of its `span` [C]."""
    differences = first[0] != second[0], np.abs(first[1] - second[1]) / np.where(span > 0, span, 1)
    return np.minimum(np.concatenate(differences, -1).max(-1), 1)
