"""The part of the demonstration browser's state that compares a step with similar ones."""

from __future__ import annotations

import uuid
from typing import Any

import numpy as np

from workbench.demos import Demonstrations
from workbench.imitation.comparison import Comparison
from workbench.imitation.dataset import CloningDataset
from workbench.imitation.neighbourhoods import Neighbourhoods
from workbench.widgets.panel import pack_floats

_MAX_STRIP_COUNT, _SAMPLE_COUNT = 4, 64


class ConflictView:
    """A map of where demonstrators disagree, and at each step their actions beside the clone's."""

    def __init__(self, demos: Demonstrations, policy: Any, comparison: Comparison | None) -> None:
        self.neighbourhoods, self._comparison = Neighbourhoods(demos), comparison
        policy = getattr(policy, "agent", policy)
        is_flow = comparison is not None and getattr(policy, "head", None) == "flow"
        self._examples = CloningDataset(policy, demos) if is_flow else None
        steps, values = self.neighbourhoods.reference_steps, self.neighbourhoods.values[:, :_MAX_STRIP_COUNT]
        x, y = map(pack_floats, self.neighbourhoods.project_steps(steps).T)
        conflicts = pack_floats(self.neighbourhoods.compute_conflicts(steps))
        self._map = {"id": uuid.uuid4().hex, "x": x, "y": y, "conflicts": conflicts}
        is_constant = np.ptp(values, axis=0) == 0
        self._limits = np.stack((values.min(0) - is_constant, values.max(0) + is_constant), 1).tolist()

    def describe_step(self, step: int) -> dict[str, Any]:
        steps, values = np.array([step]), self.neighbourhoods.values
        rows = values[steps], self._sample_clone_values(steps), values[self.neighbourhoods.find_neighbours(steps)[0]]
        return {
            "map": self._map,
            "position": self.neighbourhoods.project_steps(steps)[0].tolist(),
            "limits": self._limits,
            "strips": [
                {"title": f"value {index}", "rows": [row[:, index].tolist() for row in rows]}
                for index in range(len(self._limits))
            ],
        }

    def _sample_clone_values(self, steps: np.ndarray) -> np.ndarray:
        """[count, C] on the env's scale: a flow's samples, another policy's greedy action, or no rows."""
        if self._examples is None:
            return self.neighbourhoods.values[:0] if self._comparison is None else self._comparison.values[steps]
        policy: Any = self._examples.policy
        samples = policy.sample_values(self._examples.batch(steps)[1].obs, _SAMPLE_COUNT)[0]
        return samples * policy.actions.half_range + policy.actions.centre
