"""A search tree, laid out for drawing."""

from __future__ import annotations

import textwrap
from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import LineCollection

from workbench.plots.style import COLOURS, MUTED, Figure, add_colour_bar, style_axes
from workbench.search import PUCT, SearchResult, Tree

_LABELLED_SHARE, _LABELLED_DEPTH, _MAX_BARS = 0.07, 4, 16


class Layout(NamedTuple):
    """For each of N nodes: its depth, and its subtree's interval of [0, 1], sized by visit count."""

    depth: np.ndarray
    top: np.ndarray
    height: np.ndarray

    @property
    def middle(self) -> np.ndarray:
        return self.top + self.height / 2


def compute_layout(tree: Tree, row: int) -> Layout:
    size, visits = tree.nodes.shape[1], tree.visits[row]
    depth, top, height = np.zeros(size, int), np.zeros(size), np.zeros(size)
    height[0] = 1
    for node in np.flatnonzero(visits).tolist():  # parents come before their children
        children = list(tree.children(row, node).values())
        # The square root leaves room to read rarely visited moves.
        shares = np.sqrt(visits[children])
        bands = height[node] * shares / max(shares.sum(), 1)
        depth[children], height[children], top[children] = depth[node] + 1, bands, top[node] + bands.cumsum() - bands
    return Layout(depth, top, height)


def get_edge_priors(tree: Tree, row: int) -> np.ndarray:
    """[N]: the prior of the edge into each node, or NaN."""
    parent, action = tree.parent[row], tree.action[row]
    return np.where(parent >= 0, tree.prior[row, parent, action], np.nan)


def get_edge_names(tree: Tree, row: int, node: int) -> list[str]:
    """Return the label of each edge of `node`. A chance outcome's begins with #."""
    if tree.nodes[row, node]["is_chance"]:
        return [f"#{outcome}" for outcome in range(tree.prior.shape[2])]
    sampled = tree.sampled_actions(row, node)
    if sampled is None or sampled.ndim == 1:
        return [str(action) for action in (range(tree.prior.shape[2]) if sampled is None else sampled)]
    return [",".join(f"{x:.2f}" for x in action[:2]) + ",…" * (len(action) > 2) for action in sampled]


def get_node_names(tree: Tree, row: int) -> list[str]:
    """[N]: the name of the edge into each node."""
    names, is_enumerated = ["root"] + [""] * (tree.nodes.shape[1] - 1), tree.sampled_actions(row, 0) is None
    is_chance = tree.chance[row]
    for node in np.flatnonzero(tree.visits[row]).tolist():
        if children := tree.children(row, node):
            edges = get_edge_names(tree, row, node) if is_chance[node] or not is_enumerated else None
            for action, child in children.items():
                names[child] = str(action) if edges is None else edges[action]
    return names


def explain_choice(result: SearchResult, row: int) -> str:
    """One sentence on why the search chose `result.choice[row]`."""
    edges, tree = result.rank_actions(row), result.tree
    chosen, names, is_puct = edges[0], get_edge_names(tree, row, 0), isinstance(tree.rule, PUCT)
    visits = f"{chosen.visits:,} of {result.visits[row].sum():,}"
    if np.count_nonzero(tree.prior[row, 0]) == 1:
        return "It is the only move available."
    if not np.isnan(proof := tree.proof[row, 0]):
        return f"It is proven to be a best move, with a return of {proof + 0:.4g}."
    if any(edges.visits[1:] > chosen.visits):
        if tree.solve and (result.policy[row, edges.action[edges.visits > chosen.visits]] == 0).all():
            return "Each move with more visits is a proven loss."
        if not is_puct:
            return "It won the sequential halving, which counts only the visits of this search."
    if len(edges) == 1:
        return f"No other move was visited, and it has the highest {'prior' if is_puct else 'g + logit'}."
    if is_puct and result.temperature:
        return f"It was sampled by visit count at temperature {result.temperature:g}, and has {visits} visits."
    runner_up, score_name = edges[1], "Q" if is_puct else "g + logit + σ(Q)"
    if chosen.visits > runner_up.visits:
        return f"It has the most visits: {visits}, against {runner_up.visits:,} for move {names[runner_up.action]}."
    tied = f"Of the {np.count_nonzero(edges.visits == chosen.visits)} moves with the most visits ({visits} each), it"
    if chosen.score == runner_up.score:
        return f"{tied} shares the highest {score_name} with move {names[runner_up.action]}, and won the tie-break."
    scores = f"{chosen.score:.4g}, against {runner_up.score:.4g}"
    return f"{tied} has the highest {score_name}: {scores} for move {names[runner_up.action]}."


def search_tree(result: SearchResult, row: int = 0) -> Figure:
    """The tree of one root with its chosen move and principal variation, beside the root's final ranking."""
    figure = Figure(10, 3.8)
    left, right = figure.subplots(1, 2, width_ratios=[3, 1])
    draw_tree(left, result, row)
    edges, names = result.rank_actions(row)[:_MAX_BARS], get_edge_names(result.tree, row, 0)
    ranks = np.arange(len(edges))
    right.barh(ranks, edges["visits"] / result.visits[row].sum(), color=COLOURS[0], label="visits")
    right.plot(edges["prior"], ranks, "o", color=COLOURS[1], markersize=4, label="prior")
    right.set_yticks(ranks, [f"{names[edge.action]}  (Q {edge.q:.3g})" for edge in edges])
    right.invert_yaxis()
    right.legend(frameon=False, fontsize=8)
    style_axes(right, f"ranking; root value {result.value[row]:.3g}", "share")
    return figure


def draw_tree(axes: Any, result: SearchResult, row: int) -> None:
    tree = result.tree
    layout, parent, visits, q = compute_layout(tree, row), tree.parent[row], tree.visits[row], tree.q[row]
    points, nodes = np.column_stack((layout.depth, layout.middle)), np.flatnonzero(parent >= 0)
    widths = 0.4 + 4 * np.sqrt(visits[nodes] / visits[0])
    edges: Any = np.stack((points[parent[nodes]], points[nodes]), 1)
    axes.add_collection(LineCollection(edges, linewidths=widths, colors=MUTED, alpha=0.4))
    axes.plot(*points[tree.principal_variation(row, int(result.choice[row]))].T, color=COLOURS[1], linewidth=2)
    dots = axes.scatter(*points[nodes].T, s=widths**2 * 9, c=q[nodes], zorder=3)
    add_colour_bar(axes, dots, "Q")
    for is_marked, marker, label in ((tree.chance[row], "D", "chance"), (np.isfinite(tree.proof[row]), "o", "proven")):
        if (is_marked := is_marked[nodes]).any():
            style = {"s": (3 * widths[is_marked] + 2) ** 2, "facecolors": "none", "edgecolors": MUTED, "zorder": 4}
            axes.scatter(*points[nodes[is_marked]].T, marker=marker, label=label, **style)
            axes.legend(frameon=False, fontsize=8, loc="lower left")
    names = get_node_names(tree, row)
    for node in nodes[(layout.height[nodes] > _LABELLED_SHARE) & (layout.depth[nodes] <= _LABELLED_DEPTH)]:
        axes.annotate(f"{names[node]} ×{visits[node]}", points[node], (0, 6), textcoords="offset points", fontsize=7)
    axes.set(ylim=(1.02, -0.04), yticks=[])
    axes.xaxis.get_major_locator().set_params(integer=True)
    title = f"Chosen move: {get_edge_names(tree, row, 0)[result.choice[row]]}. {explain_choice(result, row)}"
    style_axes(axes, textwrap.fill(title, 85), f"depth, after {tree.simulations:,} simulations")
