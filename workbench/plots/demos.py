"""Demonstrations, and a cloned policy's disagreement with them."""

from typing import Any, NamedTuple

import numpy as np

from workbench.core.spaces import get_branches, iterate_leaf_spaces
from workbench.demos import Demonstrations
from workbench.demos.fitting import get_branch_sizes, split_action_columns
from workbench.imitation.comparison import DISAGREEMENT_THRESHOLD, Comparison, compare_actions
from workbench.imitation.neighbourhoods import Neighbourhoods
from workbench.plots.style import COLOURS, Figure, add_colour_bar, escape_mathtext, style_axes

_BINS, _MAX_BARS, _HISTOGRAMS_PER_FIGURE = 21, 64, 3


class Histogram(NamedTuple):
    """The distribution of one discrete branch or continuous action dimension."""

    title: str
    centres: np.ndarray
    frequencies: list[np.ndarray]
    """The expert's relative frequencies, followed by the clone's if there is one."""


def compute_action_histograms(demos: Demonstrations, comparison: Comparison | None, max_count: int) -> list[Histogram]:
    """Return histograms of the first `max_count` action branches and dimensions."""
    action_sets = [split_action_columns(demos.action_space, demos.actions)]
    action_sets += [] if comparison is None else [(comparison.choices, comparison.values)]
    counts, histograms = get_branch_sizes(demos.action_space), []

    discrete = [leaf for _, leaf in iterate_leaf_spaces(demos.action_space) if leaf.dtype.kind != "f"]
    starts = [start for leaf in discrete for start in get_branches(leaf)[0]]

    def add_histogram(title: str, columns: list[np.ndarray], edges: np.ndarray) -> None:
        frequencies = [np.histogram(column, edges)[0] / max(len(column), 1) for column in columns]
        histograms.append(Histogram(title, (edges[1:] + edges[:-1]) / 2, frequencies))

    for index, count in enumerate(counts[:max_count]):
        edges = starts[index] + np.linspace(-0.5, count - 0.5, min(count, _MAX_BARS) + 1)
        columns = [starts[index] + choices[:, index] for choices, _ in action_sets]
        add_histogram("choice" if len(counts) == 1 else f"branch {index}", columns, edges)
    for index in range(min(action_sets[0][1].shape[1], max_count - len(histograms))):
        columns = [values[:, index].astype(float) for _, values in action_sets]
        add_histogram(f"value {index}", columns, np.histogram_bin_edges(np.concatenate(columns), _BINS))
    return histograms


def demonstrations(demos: Demonstrations, policy: Any = None) -> Figure:
    """Plot conflicts between demonstrators, returns, action histograms and, given `policy`, its disagreement rate."""
    return draw_demonstrations(demos, None if policy is None else compare_actions(policy, demos))


def draw_demonstrations(demos: Demonstrations, comparison: Comparison | None) -> Figure:
    histograms = compute_action_histograms(demos, comparison, _HISTOGRAMS_PER_FIGURE)
    curves = {"return": demos.returns}
    if comparison is not None:
        curves["disagreement"] = (
            np.add.reduceat(comparison.gap > DISAGREEMENT_THRESHOLD, demos.starts, dtype=float) / demos.lengths
        )
    figure = Figure(10, 2.4)
    figure.suptitle(escape_mathtext(f"{demos.name}: {len(demos):,} episodes, {demos.steps:,} steps"), fontsize=10)
    panels = iter(figure.subplots(1, len(curves) + len(histograms) + (len(demos) > 1)))
    if len(demos) > 1:
        _draw_conflicts(next(panels), Neighbourhoods(demos))
    for (title, values), axes in zip(curves.items(), panels, strict=False):
        axes.plot(values, ".", color=COLOURS[0])
        axes.locator_params(axis="x", integer=True)
        style_axes(axes, title, "episode")
    for (title, centres, frequencies), axes in zip(histograms, panels, strict=True):
        width = 0.8 * (centres[1] - centres[0] if len(centres) > 1 else 1) / len(frequencies)
        for index, (frequency, label) in enumerate(zip(frequencies, ("expert", "clone"), strict=False)):
            offset = (index - (len(frequencies) - 1) / 2) * width
            axes.bar(centres + offset, frequency, width, color=COLOURS[index], label=label)
        axes.locator_params(axis="x", integer=True)
        style_axes(axes, f"steps by {title}")
    if comparison is not None:
        axes.legend(frameon=False, fontsize=8)
    return figure


def _draw_conflicts(axes: Any, neighbourhoods: Neighbourhoods) -> None:
    conflicts = neighbourhoods.compute_conflicts(neighbourhoods.reference_steps)
    order = conflicts.argsort()
    x, y = neighbourhoods.project_steps(neighbourhoods.reference_steps[order]).T
    add_colour_bar(axes, axes.scatter(x, y, 4, conflicts[order], vmin=0, vmax=max(0.1, conflicts.max())), "")
    style_axes(axes, "expert conflict", "observations")
