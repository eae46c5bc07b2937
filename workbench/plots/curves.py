"""Learning curves."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from workbench.plots.style import COLOURS, MUTED, Figure, escape_mathtext, style_axes
from workbench.training.history.history import Change, History

Curve = tuple[np.ndarray, np.ndarray]
"""Env steps [N] and values [N]."""

MAX_CHANGE_MARKERS = 40
_BINS = 512
_CHUNK_ROWS = 32_768


class Curves:
    """A history's columns, averaged into at most 512 points each. Each `read` processes only new rows."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._rows_read: dict[str, int] = {}
        self._bin_width = 1
        self._sums: dict[tuple[str, str], np.ndarray] = {}  # [3, bins]: count, step and value

    def read(self) -> dict[str, Curve]:
        """Return the curves by name, the episode return first."""
        for table_name, table in self.history.tables.items():
            for start in range(self._rows_read.get(table_name, 0), len(table), _CHUNK_ROWS):
                self._accumulate_rows(table_name, start, min(start + _CHUNK_ROWS, len(table)))
        curves: dict[str, Curve] = {"return": (np.zeros(0), np.zeros(0))}
        for table_name in self.history.tables:
            for (_, name), sums in (item for item in self._sums.items() if item[0][0] == table_name):
                label = "evaluation " * (table_name == "evaluations") + name
                label = f"{label} ({table_name})" if label in curves and table_name != "episodes" else label
                count, step, value = sums[:, sums[0] > 0]
                curves[label] = (step / count, value / count)
        return curves

    def _accumulate_rows(self, table_name: str, start: int, stop: int) -> None:
        table = self.history.tables[table_name]
        steps = table.steps(start, stop)
        while steps.max() >= self._bin_width * _BINS:
            self._bin_width *= 2
            for sums in self._sums.values():
                sums[:] = np.pad(sums[:, ::2] + sums[:, 1::2], ((0, 0), (0, _BINS // 2)))
        # Adjacent rows share a bin, and summing contiguous runs is much faster than counting per row.
        bins = steps // self._bin_width
        bin_starts = np.flatnonzero(np.diff(bins, prepend=-1))
        for name in table.names:
            values = table.column(name, start, stop)
            is_finite = np.isfinite(values)
            parts = [
                np.add.reduceat(part, bin_starts)
                for part in (is_finite, steps * is_finite, np.where(is_finite, values, 0))
            ]
            sums = self._sums.setdefault((table_name, name), np.zeros((3, _BINS)))
            sums += [np.bincount(bins[bin_starts], part, _BINS) for part in parts]
        self._rows_read[table_name] = stop


def describe_change(change: Change) -> str:
    return f"{change.setting} → {'schedule' if not isinstance(change.new, int | float) else f'{change.new:.3g}'}"


def learning_curves(history: History, title: str = "") -> Figure:
    """The episode return, with each change of a setting marked, above the losses and diagnostics."""
    return draw_curves(Curves(history), title)


def draw_curves(source: Curves, title: str) -> Figure:
    curves = source.read()
    returns, evaluated = curves.pop("return"), curves.pop("evaluation return", None)
    rows = -(-len(curves) // 4)
    figure = Figure(10, 2.8 + 1.5 * rows)
    grid = figure.add_gridspec(1 + rows, 4, height_ratios=[2.2] + [1] * rows)
    main = figure.add_subplot(grid[0, :])
    _draw_smoothed_curve(main, returns, COLOURS[0], "training episodes")
    if evaluated is not None:
        main.plot(*evaluated, "o-", color=COLOURS[1], markersize=3, label="greedy evaluation")
        main.legend(frameon=False, fontsize=8)
    if len(returns[0]) == 0:
        main.text(0.5, 0.5, "No episode has ended yet", ha="center", color=MUTED, transform=main.transAxes)
    style_axes(main, f"{title}: episode return" if title else "episode return", "steps")
    for index, (name, curve) in enumerate(curves.items()):
        axes = figure.add_subplot(grid[1 + index // 4, index % 4])
        _draw_smoothed_curve(axes, curve, COLOURS[0])
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        style_axes(axes, textwrap.fill(name, 26))
    for index, change in enumerate(source.history.changed[-MAX_CHANGE_MARKERS:]):
        for axes in figure.axes:
            axes.axvline(change.step, color=COLOURS[3], linestyle="--", linewidth=0.8)
        position = (change.step, 0.04 + 0.09 * (index % 5))
        main.text(
            *position, f" {describe_change(change)}", color=COLOURS[3], fontsize=8, transform=main.get_xaxis_transform()
        )
    for axes in figure.axes:
        axes.set_xlim(left=0)
    return figure


def select_comparison_curves(runs: Mapping[str, Any], column: str | None = None) -> tuple[str, dict[str, Curve]]:
    """Return a name and each run's curve of `column`: by default the first success or return metric all have."""
    curves = {label: Curves(getattr(run, "history", run)).read() for label, run in runs.items()}
    choices = [column] if column else ["evaluation success", "success", "evaluation return", "return"]
    shared = [name for name in choices if all(name in run_curves for run_curves in curves.values())]
    if not shared:
        raise ValueError(f"Not every run has a curve for column={column!r}")
    return shared[0], {label: run_curves[shared[0]] for label, run_curves in curves.items()}


def compare(runs: Mapping[str, Any], column: str | None = None) -> Figure:
    """Plot the curve `column` of several `runs`, by label."""
    figure = Figure(8, 3)
    draw_comparison(figure.add_subplot(), runs, column)
    return figure


def draw_comparison(axes: Axes, runs: Mapping[str, Any], column: str | None = None) -> None:
    _draw_overlay(axes, *select_comparison_curves(runs, column))


def plot_overlay(name: str, curves: Mapping[str, Curve]) -> Figure:
    """Plot `curves` by label. The legend lists the last 12."""
    figure = Figure(8, 3)
    _draw_overlay(figure.add_subplot(), name, curves, first_labelled_index=len(curves) - 12)
    return figure


def _draw_overlay(axes: Axes, name: str, curves: Mapping[str, Curve], first_labelled_index: int = 0) -> None:
    for index, (label, curve) in enumerate(curves.items()):
        _draw_smoothed_curve(
            axes, curve, COLOURS[index % len(COLOURS)], escape_mathtext(label) if index >= first_labelled_index else ""
        )
    axes.legend(frameon=False, fontsize=8)
    style_axes(axes, name, "steps")


def _draw_smoothed_curve(axes: Axes, curve: Curve, colour: str, label: str = "") -> None:
    """Draw the raw points translucently, under a centred moving average over 5% of the curve."""
    steps, values = curve
    smooth = values
    if len(values) >= 40:
        window = np.ones(len(values) // 40 * 2 + 1)
        smooth = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
    axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.8)
    axes.plot(steps, smooth, color=colour, linewidth=1.6, label=label, marker="o" if len(values) == 1 else "")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
