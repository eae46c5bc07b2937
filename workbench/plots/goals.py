"""One episode under its real goal and under substituted ones."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.batch import iterate_leaves
from workbench.plots.curves import draw_comparison
from workbench.plots.style import COLOURS, MUTED, Figure, add_colour_bar, style_axes
from workbench.replay import Hindsight, ReplayBuffer, Window

MAX_GOALS = 12


@dataclass(frozen=True)
class RelabelledEpisode:
    """T stored steps, and K goals sampled for one of them. Row 0 of the [1 + K, ...] fields is the real goal."""

    step: int
    achieved: np.ndarray
    """[T + 1, G]: before the first step, then after each."""
    goals: np.ndarray
    """[1 + K, G]"""
    sources: np.ndarray
    """[K]: the step that achieved each substituted goal."""
    rewards: np.ndarray
    """[1 + K, T]"""
    terminated: np.ndarray
    """[1 + K, T]"""

    @property
    def labels(self) -> list[str]:
        return ["real goal", *(f"goal from step {source}" for source in self.sources)]

    @property
    def is_spatial(self) -> bool:
        return self.achieved.shape[1] in (2, 3)


def goal_story(buffer: ReplayBuffer, relabeller: Hindsight, step_id: int, seed: int = 0) -> RelabelledEpisode:
    """Sample k goals (at most 12) for `step_id` as training would, and relabel its whole episode with each."""
    ids = buffer.episode(step_id)
    step, original = int(np.searchsorted(ids, step_id)), buffer.read(ids)
    forced_relabeller: Any = copy.copy(relabeller)
    forced_relabeller.k = np.inf
    offsets: list[int] = []

    def record_offsets(window: Window) -> np.ndarray:
        offsets.extend(relabeller.goal_offsets(window).tolist())
        return np.array(offsets)

    forced_relabeller.goal_offsets = record_offsets
    buffer.read(np.full(int(np.ceil(min(relabeller.k, MAX_GOALS))), step_id), hindsight=forced_relabeller, seed=seed)
    sources = np.sort(step + np.array(offsets, int)).clip(0, len(ids) - 1)
    batches = [original]
    for source in sources:
        forced_relabeller.goal_offsets = lambda window, source=source: source - np.arange(len(ids))
        batches.append(buffer.read(ids, hindsight=forced_relabeller, seed=seed))

    def flatten_goal(goal: Any) -> np.ndarray:
        newest = [leaf[:, -1] if buffer.stack > 1 else leaf for _, leaf in iterate_leaves(goal)]
        return np.hstack([leaf.reshape(len(ids), -1) for leaf in newest]).astype(float)

    return RelabelledEpisode(
        step,
        np.vstack((flatten_goal(original.obs.achieved_goal)[:1], flatten_goal(original.next_obs.achieved_goal))),
        np.array([flatten_goal(batch.obs.desired_goal)[step] for batch in batches]),
        sources,
        np.array([batch.reward for batch in batches]),
        np.array([batch.terminated for batch in batches]),
    )


def hindsight(
    story: RelabelledEpisode, runs: Mapping[str, Any] | None = None, walls: np.ndarray | None = None
) -> Figure:
    """The trajectory with its goals, the reward of each step under each goal and, given `runs`, their curves."""
    figure = Figure(10, 5.4 if runs else 3.4)
    grid = figure.add_gridspec(2 if runs else 1, 2, width_ratios=[2, 3], height_ratios=[3, 2] if runs else [1])
    path, table = figure.add_subplot(grid[0, 0]), figure.add_subplot(grid[0, 1])
    if story.is_spatial:
        if walls is not None:
            path.imshow(walls, cmap="Greys", vmax=2, extent=(0, walls.shape[1], walls.shape[0], 0))
        path.plot(*story.achieved[:, :2].T, ".-", color=MUTED, linewidth=0.8, markersize=3)
        path.plot(
            *story.achieved[story.step : story.step + 2, :2].T, "o-", color=COLOURS[0], label=f"step {story.step}"
        )
        path.plot(*story.goals[0, :2], "*", color=COLOURS[2], markersize=14, label="real goal")
        path.plot(*story.goals[1:, :2].T, "o", color=COLOURS[1], fillstyle="none", markersize=11, label="substituted")
        path.legend(fontsize=7)
        style_axes(path, "achieved goals")
    else:
        path.imshow(np.vstack((story.achieved, np.nan * story.goals[:1], story.goals)), cmap="Blues", aspect="auto")
        path.set_yticks([0, story.step + 1, len(story.achieved) + 1], ["start", f"step {story.step}", "goals"])
        style_axes(path, "achieved goals, then the real and substituted ones", "component")
    add_colour_bar(table, table.imshow(story.rewards, aspect="auto", interpolation="nearest"), "reward")
    table.axvline(story.step, color=COLOURS[1])
    table.set_yticks(range(len(story.goals)), story.labels)
    style_axes(table, "reward of each step under each goal", "step")
    for axes in (path, table):
        axes.grid(False)
    if runs:
        draw_comparison(figure.add_subplot(grid[1, :]), runs)
    return figure
