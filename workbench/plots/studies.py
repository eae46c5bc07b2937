"""A study's learning curves and final scores, with their intervals."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from workbench.plots.style import COLOURS, MUTED, Figure, escape_mathtext, style_axes
from workbench.studies.study import Scale, Study

_DASHES = ("-", "--", ":", "-.")


def study(subject: Study, baseline: int = 0, confidence: float = 0.95, scale: Scale = None) -> Figure:
    """The interquartile mean over training and at its end, and each setting's probability of beating the baseline."""
    table, rows = subject.table(baseline, confidence, scale), len(subject.settings)
    labels = [
        escape_mathtext(textwrap.fill(label, 56, max_lines=2)) + (f" ({failed} failed)" if failed else "")
        for label, failed in zip(subject.labels, table.failed, strict=True)
    ]
    figure = Figure(10, 4.1 + 0.28 * rows)
    if subject.is_interrupted:
        figure.suptitle(f"Interrupted: {subject.describe_progress()}", color=COLOURS[1], fontweight="bold")
    grid = figure.add_gridspec(2, height_ratios=[3.2, 0.9 + 0.28 * rows])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    curves, (finals, probabilities) = top.add_subplot(), bottom.subplots(1, 2, sharey=True)
    for index, row in enumerate(table.to_dict("records")):
        colour, dashes = COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % len(_DASHES)]
        mean, low, high = np.array(subject.curve(index, confidence, scale)).T
        curves.plot(subject.marks, mean, dashes, color=colour, label=labels[index])
        curves.fill_between(subject.marks, low, high, color=colour, alpha=0.14, linewidth=0)
        _draw_interval(finals, index, row["iqm"], row["low"], row["high"], colour)
        _draw_interval(probabilities, index, row["p_better"], row["p_low"], row["p_high"], colour)
    if rows <= 12:
        curves.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    curves.xaxis.set_major_formatter(EngFormatter(sep=""))
    score = subject.describe_score(scale)
    style_axes(curves, f"{subject.name}: interquartile mean of the {score}, with {confidence:.0%} intervals", "steps")
    style_axes(finals, f"After {subject.marks[-1]:,} steps", score)
    style_axes(probabilities, "Probability of improvement", "that a run beats one of the baseline")
    finals.set_yticks(range(rows), labels, color="black")
    finals.set_ylim(rows - 0.4, -0.6)
    probabilities.set_xlim(-0.02, 1.02)
    probabilities.axvline(0.5, color=MUTED, linestyle="--", linewidth=0.8)
    probabilities.text(0.51, baseline % rows, "baseline", color=MUTED, fontsize=8, va="center")
    return figure


def _draw_interval(axes: Axes, row: int, value: float, low: float, high: float, colour: str) -> None:
    axes.plot([low, high], [row, row], color=colour, alpha=0.35, linewidth=9, solid_capstyle="butt")
    axes.plot(value, row, "|", color=colour, markersize=11, markeredgewidth=2)
