"""Visualises hindsight relabelling of an episode."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from workbench import plots
from workbench.plots.curves import select_comparison_curves
from workbench.plots.goals import MAX_GOALS
from workbench.plots.style import Figure
from workbench.replay import Hindsight, ReplayBuffer
from workbench.replay.hindsight import Strategy
from workbench.training.run import Run
from workbench.training.stages.off_policy import HERLearner
from workbench.widgets.panel import Panel, bundle_scripts, pack_curve, pack_floats

_REWARD_SAMPLE_SIZE = 2000


class HindsightExplorer(Panel):
    """A stored episode with its real and substituted goals, by strategy and k. It changes nothing in the run.

    Args:
        subject: a run, or a buffer of goal observations.
        hindsight: by default the run's own, or one made from its env.
        runs: runs or histories, by label, whose learning curves are compared below.
    """

    _esm = bundle_scripts("explorer")
    actions = ("show", "resample_goals")

    def __init__(
        self, subject: Run | ReplayBuffer, hindsight: Hindsight | None = None, runs: Mapping[str, Any] | None = None
    ) -> None:
        run = subject if isinstance(subject, Run) else None
        buffer = subject if run is None else run.buffer
        if not isinstance(buffer, ReplayBuffer) or len(buffer) == 0:
            raise ValueError("HindsightExplorer needs a ReplayBuffer with steps in it, or a run that has trained")
        source = None if run is None else run.source
        if hindsight is None and run is not None:
            hindsight = next((stage.hindsight for stage in run.stages if isinstance(stage, HERLearner)), None)
        if hindsight is None and source is not None:
            hindsight = Hindsight(*source.get_goal_callbacks())
        if not isinstance(hindsight, Hindsight):
            raise TypeError("HindsightExplorer needs hindsight=wb.Hindsight(...)")
        super().__init__(type(buffer).__name__ if run is None else run.name)
        self.buffer, self.hindsight = buffer, copy.copy(hindsight)
        self.runs = dict(runs or ({} if run is None else {run.name: run}))
        self._walls = None if source is None else getattr(source.first.unwrapped, "walls", None)
        self._step, self._seed = 0, 0
        self._episode_step_id = -1
        """A step of the episode shown. Unlike the episode's index, it stays valid as older ones are overwritten."""
        self.refresh()

    def show(
        self, episode: int | None = None, step: int | None = None, strategy: str | None = None, k: float | None = None
    ) -> None:
        """Select a stored `episode` (oldest first), a `step` of it, and the goal `strategy` and `k`."""
        if strategy is not None:
            if strategy not in get_args(Strategy):
                raise ValueError(f"strategy must be one of {get_args(Strategy)}, not {strategy!r}")
            self.hindsight.strategy = strategy  # type: ignore[assignment]
        self.hindsight.k = self.hindsight.k if k is None else max(k, 0)
        if episode is not None:
            self._episode_step_id = int(self._last_ids[min(max(int(episode), 0), len(self._last_ids) - 1)])
        self._step = self._step if step is None else int(step)
        if self._added == self.buffer.added:
            self._publish_state()
        else:
            self.refresh()

    def resample_goals(self) -> None:
        """Sample new goals for the same step."""
        self._seed += 1
        self.show()

    def figure(self) -> Figure:
        return plots.hindsight(self.story, self.runs, self._walls)

    def refresh(self) -> None:
        self._added, self._last_ids = self.buffer.added, self.buffer.episodes().last_id
        self._curve_name, self._curves = select_comparison_curves(self.runs)
        self._publish_state()

    def _publish_state(self) -> None:
        buffer = self.buffer
        ids = buffer.episode(self._episode_step_id if self._episode_step_id in buffer.ids else int(self._last_ids[0]))
        self._episode_step_id = int(ids[-1])
        step_id = int(ids[min(max(self._step, 0), len(ids) - 1)])
        relabelled = self.story = plots.goal_story(buffer, self.hindsight, step_id, self._seed)
        sample_size = min(len(buffer), _REWARD_SAMPLE_SIZE)
        sample_ids = buffer.ids.start + np.random.default_rng(0).choice(len(buffer), sample_size, replace=False)
        self.state = {
            "title": self._label,
            "episodes": len(self._last_ids),
            "episode": int(np.searchsorted(self._last_ids, ids[-1])),
            "step": relabelled.step,
            "length": len(ids),
            "strategy": self.hindsight.strategy,
            "k": min(self.hindsight.k, MAX_GOALS),
            "exact_k": f"{self.hindsight.k:g}",
            "sample_size": sample_size,
            "buffer_size": len(buffer),
            "max_goal_count": MAX_GOALS,
            "spatial": relabelled.is_spatial,
            "walls": None if self._walls is None else np.asarray(self._walls).tolist(),
            "components": relabelled.achieved.shape[1],
            "achieved": pack_floats(relabelled.achieved),
            "goals": pack_floats(relabelled.goals),
            "labels": relabelled.labels,
            "rewards": pack_floats(relabelled.rewards),
            "terminated": pack_floats(relabelled.terminated),
            "mean_rewards": [
                float(buffer.read(sample_ids, hindsight=relabeller, seed=0).reward.mean())
                for relabeller in (None, self.hindsight)
            ],
            "curve_name": self._curve_name,
            "curves": [pack_curve(*item) for item in self._curves.items()],
        }
