"""Where demonstrators act differently in similar states."""

from __future__ import annotations

import numpy as np

from workbench.core.batch import iterate_leaves
from workbench.demos import Demonstrations
from workbench.demos.fitting import split_action_columns
from workbench.imitation.comparison import compute_action_gaps

_MAX_REFERENCE_COUNT, _MAX_LEAF_FEATURES, _NEIGHBOUR_COUNT = 1500, 256, 8


class Neighbourhoods:
    """Compares a step with its nearest steps in other episodes, by standardised observation.

    They are searched among `reference_steps`, a random sample of the steps of `demos`, which has 2 episodes or more.
    """

    def __init__(self, demos: Demonstrations) -> None:
        self._demos, self._episodes = demos, demos.episode_of_step
        self.choices, self.values = split_action_columns(demos.action_space, demos.actions)
        self._span = np.ptp(self.values, axis=0)
        count = min(demos.steps, _MAX_REFERENCE_COUNT)
        self.reference_steps = np.random.default_rng(0).choice(demos.steps, count, replace=False)
        features = self._read_features(self.reference_steps)
        self._mean, self._std = features.mean(0), features.std(0) + 1e-8
        self._reference = (features - self._mean) / self._std
        if features.shape[1] <= 2:
            self._axes = np.eye(features.shape[1], 2)
        else:
            self._axes = np.linalg.eigh(self._reference.T @ self._reference)[1][:, :-3:-1]

    def project_steps(self, steps: np.ndarray) -> np.ndarray:
        """[N, 2]: the standardised observations or, if they have more than 2 values, their principal components."""
        return self._standardize(steps) @ self._axes

    def find_neighbours(self, steps: np.ndarray) -> np.ndarray:
        """[N, k]: the nearest steps of other episodes. The nearest is repeated if there are fewer than k."""
        distances = np.square(self._reference).sum(1) - 2 * self._standardize(steps) @ self._reference.T
        distances[self._episodes[steps, None] == self._episodes[self.reference_steps]] = np.inf
        nearest = distances.argpartition(range(min(_NEIGHBOUR_COUNT, len(self._reference))), 1)[:, :_NEIGHBOUR_COUNT]
        is_valid = np.isfinite(np.take_along_axis(distances, nearest, 1))
        return self.reference_steps[np.where(is_valid, nearest, nearest[:, :1])]

    def compute_conflicts(self, steps: np.ndarray) -> np.ndarray:
        """[N] in [0, 1]: the mean gap between each step's action and those of its neighbours."""
        neighbours, own = self.find_neighbours(steps), steps[:, None]
        own_actions, other_actions = ((self.choices[rows], self.values[rows]) for rows in (own, neighbours))
        return compute_action_gaps(own_actions, other_actions, self._span).mean(1)

    def _standardize(self, steps: np.ndarray) -> np.ndarray:
        return (self._read_features(steps) - self._mean) / self._std

    def _read_features(self, steps: np.ndarray) -> np.ndarray:
        """[N, F]. Of a large sensor, only evenly spaced values are read."""
        rows, parts = steps + self._episodes[steps], [np.zeros((len(steps), 0))]
        for _, leaf in iterate_leaves(self._demos.observations):
            size = leaf[0].size
            columns = np.linspace(0, size - 1, min(size, _MAX_LEAF_FEATURES)).astype(int)
            parts.append(leaf.reshape(len(leaf), size)[rows[:, None], columns])
        return np.hstack(parts)
