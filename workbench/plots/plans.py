"""Figures of a planning agent's searches and predictions."""

from typing import Any

from workbench.envs.board_pictures import render_board
from workbench.plots.style import COLOURS, Figure, style_axes
from workbench.plots.trees import draw_tree
from workbench.search import SearchResult
from workbench.training.evaluation.plans import Plans


def plan(plans: Plans, step: int = 0, result: SearchResult | None = None) -> Figure:
    """Plot the search at `step` and, for a learned model, its predictions against the observed values.

    `result` is drawn instead of the recorded search.
    """
    figure, predictions = Figure(10, 3.8), plans.foresight(step)
    grid = figure.add_gridspec(2, 2 if predictions else 1, width_ratios=[2, 1] if predictions else None)
    draw_tree(figure.add_subplot(grid[:, 0]), result or plans.searches[step], 0)
    for row, (name, (steps, predicted, actual)) in enumerate(predictions.items()):
        axes = figure.add_subplot(grid[row, 1])
        axes.plot(steps, predicted, "o-", color=COLOURS[0], markersize=3, label="imagined")
        axes.plot(steps, actual, "o-", color=COLOURS[1], markersize=3, label="real")
        axes.set_xticks(steps)
        axes.legend(frameon=False, fontsize=8, ncols=2)
        style_axes(axes, name, "step" * row)
    return figure


def position(board: Any, result: SearchResult | None = None) -> Figure:
    """A board as the first player sees it, and the visits of a search, with the chosen move in orange."""
    figure = Figure(7, 2.8)
    left, right = figure.subplots(1, 2)
    left.imshow(render_board(board))
    left.set_axis_off()
    if result is None:
        right.set_axis_off()
    else:
        edges = result.rank_actions().action
        moves = edges if result.sampled_actions is None else result.sampled_actions[0, edges]
        right.bar(moves, result.visits[0, edges], color=[COLOURS[1]] + [COLOURS[0]] * (len(edges) - 1))
        right.locator_params(integer=True, min_n_ticks=1)
        style_axes(right, f"visits (chose {result.action[0]}, value {result.value[0]:.2f})", "move")
    return figure
