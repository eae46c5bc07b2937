"""Replays a search, one simulation at a time."""

from __future__ import annotations

import dataclasses
import textwrap
from typing import Any

import numpy as np

from workbench.core.batch import map_nested
from workbench.core.images import encode_image
from workbench.core.support import as_array
from workbench.envs.board_pictures import convert_to_json
from workbench.plots import trees
from workbench.plots.style import Figure
from workbench.search import PUCT, Gumbel, SearchResult, Tree
from workbench.search.tree import Decision
from workbench.widgets.panel import Panel, bundle_scripts, format_value, pack_floats, to_json_number

_RULES = {"PUCT": PUCT, "Gumbel": Gumbel}
_MAX_DECISIONS, _MAX_CANDIDATES, _MAX_SIMULATIONS = 12, 7, 5000
_MAX_RANKED_ACTIONS = 100


class TreeExplorer(Panel):
    """The tree of one root of a search. The controls search again from the same roots; `result` is the latest."""

    _esm = bundle_scripts("board", "tree_view", "tree_explorer")
    actions: tuple[str, ...] = ("go", "move_replay", "select", "show_row", "search")

    def __init__(self, result: SearchResult, row: int = 0) -> None:
        if not isinstance(result, SearchResult):
            raise TypeError(f"TreeExplorer shows what wb.mcts or agent.search returns, not {type(result).__name__}")
        super().__init__(f"{result.tree.simulations} simulations")
        self._rules = {type(result.tree.rule).__name__: result.tree.rule}
        """The latest constants of each rule, for when it is selected again."""
        self._set_result(result, row)

    def go(self, simulation: int) -> None:
        """Show the tree after `simulation`, and the selection scores along its path."""
        self._tree, self.simulation = self.result.tree.after(simulation), simulation
        self.select(self.node if self._tree.visits[self.row, self.node] else 0)

    def move_replay(self, offset: int) -> None:
        """Go `offset` simulations forward or back, stopping at either end."""
        self.go(min(max(self.simulation + offset, 0), self.result.tree.simulations))

    def select(self, node: int) -> None:
        if not 0 <= node < self._tree.nodes.shape[1] or not self._tree.visits[self.row, node]:
            raise IndexError(f"There is no node {node} after {self.simulation} simulations")
        self.node = node
        self.refresh()

    def show_row(self, row: int) -> None:
        self._set_result(self.result, row, self._get_replay_position())

    def search(self, rule: str | None = None, simulations: int | None = None, **constants: Any) -> None:
        """Search again with the rule "PUCT" or "Gumbel", other `simulations`, or other constants of the rule."""
        tree = self.result.tree
        name = rule or type(tree.rule).__name__
        if name not in _RULES:
            raise ValueError(f"rule must be one of {list(_RULES)}, not {rule!r}")
        new_rule = dataclasses.replace(self._rules.get(name) or _RULES[name](), **constants)
        result = self.result.again(rule=new_rule, simulations=tree.simulations if simulations is None else simulations)
        self._rules[name] = new_rule
        self._set_result(result, self.row)

    def figure(self) -> Figure:
        return trees.search_tree(self.result, self.row)

    def refresh(self) -> None:
        self.state = self._build_state()

    def _get_replay_position(self) -> int | None:
        """The simulation shown, or None for the finished search."""
        return self.simulation if self.simulation < self.result.tree.simulations else None

    def _set_result(self, result: SearchResult, row: int, simulation: int | None = None) -> None:
        if not 0 <= row < len(result.value):
            raise IndexError(f"The search has {len(result.value)} rows, so there is no row {row}")
        self.result, self.row, self.node = result, row, 0
        layout, self._names = trees.compute_layout(result.tree, row), trees.get_node_names(result.tree, row)
        self._shape = {
            **{name: pack_floats(values) for name, values in layout._asdict().items()},
            "parent": pack_floats(result.tree.parent[row]),
            "prior": pack_floats(trees.get_edge_priors(result.tree, row)),
            "over": pack_floats(result.tree.discount[row] == 0),
            "chance": pack_floats(result.tree.chance[row]),
            "names": self._names,
            "ranking": _describe_ranking(result, row),
        }
        self.go(result.tree.simulations if simulation is None else min(simulation, result.tree.simulations))

    def _build_state(self) -> dict[str, Any]:
        tree, row, final_tree, simulation = self._tree, self.row, self.result.tree, self.simulation
        decisions = final_tree.explain(row, simulation) if simulation else []
        return {
            **self._shape,
            "row": row,
            "rows": len(self.result.value),
            "simulation": simulation,
            "simulations": final_tree.simulations,
            "most_simulations": max(_MAX_SIMULATIONS, final_tree.simulations),
            "rule": type(tree.rule).__name__,
            "constants": dataclasses.asdict(tree.rule),
            "visits": pack_floats(tree.visits[row]),
            "q": pack_floats(tree.q[row]),
            "proof": pack_floats(tree.edge_proof[row]),
            "best": tree.principal_variation(
                row, int(self.result.choice[row]) if simulation == final_tree.simulations else None
            ),
            "path": tree.path(row, final_tree.leaves[row, simulation - 1]) if simulation else [],
            "decisions": [self._describe_decision(decision) for decision in decisions[:_MAX_DECISIONS]],
            "node": self._describe_node(tree, row, self.node),
        }

    def _describe_decision(self, decision: Decision) -> dict[str, Any]:
        table, names = decision.candidates, trees.get_edge_names(self._tree, self.row, decision.node)
        order = sorted(range(len(table)), key=lambda index: (index != decision.winner, -table[index]["score"]))
        is_chosen = (table["action"] == self.result.choice[self.row]) & (decision.node == 0)
        skips_refuted = decision.node or isinstance(self._tree.rule, PUCT) or np.isfinite(self._tree.proof[self.row, 0])
        is_refuted = np.isinf(table["score"]) & bool(skips_refuted)
        rows = [
            _describe_edge(table[index], names)
            | {"chosen": bool(is_chosen[index]), "is_refuted": bool(is_refuted[index])}
            for rank, index in enumerate(order)
            if rank < _MAX_CANDIDATES or is_chosen[index]
        ]
        is_chance = bool(self._tree.chance[self.row, decision.node])
        return {"node": decision.node, "is_chance": is_chance, "candidates": rows}

    def _describe_node(self, tree: Tree, row: int, node: int) -> dict[str, Any]:
        path, game = tree.path(row, node), self.result.game
        state, sampled = map_nested(as_array, tree.state(row, node)), tree.sampled_actions(row, node)
        statistics = {"visits": tree.visits, "mean value": tree.value, "model's value": tree.estimate}
        statistics |= {"reward": tree.reward, "discount": tree.discount} if node else {}
        statistics |= {} if np.isnan(tree.proof[row, node]) else {"proven return": tree.proof}
        description: dict[str, Any] = {
            "id": node,
            "path": [self._names[index] for index in path],
            "facts": {name: to_json_number(values[row, node]) for name, values in statistics.items()},
        }
        if game is not None:
            turn_count = np.count_nonzero(tree.discount[row, path[1:]] <= 0) - (node and self._keeps_last_turn(path))
            description["board"] = convert_to_json(game.describe_board(state, int(turn_count % game.players)))
        elif isinstance(state, np.ndarray) and state.dtype == np.uint8 and state.ndim in (2, 3):
            description["picture"] = encode_image(state)
        else:
            description["state"] = textwrap.shorten(format_value(state), 240, placeholder=" …")
        if sampled is not None and sampled.ndim == 2 and tree.discount[row, node]:
            children = tree.children(row, node)
            description["drawn"] = [
                {"at": action.tolist(), "node": children.get(edge)} for edge, action in enumerate(sampled)
            ]
        return description

    def _keeps_last_turn(self, path: list[int]) -> bool:
        """Whether `path` ends at a terminal board that has its parent's perspective, which its discount cannot say."""
        tree, row, (parent, node) = self._tree, self.row, path[-2:]
        if tree.discount[row, node]:
            return False
        game, is_chance = self.result.game, tree.chance[row, parent]
        boards, edges = tree.state(row, parent)[None], tree.action[row, [node]].astype(np.int64)
        _, _, _, *flags = (game.apply_chance if is_chance else game.play)(boards, edges)
        return bool(flags[0][0] if flags else is_chance)


def _describe_edge(edge: Any, names: list[str]) -> dict[str, Any]:
    values = {name: to_json_number(edge[name]) for name in ("visits", "prior", "q", "exploit", "explore", "score")}
    return values | {"name": names[edge["action"]]}


def _describe_ranking(result: SearchResult, row: int) -> dict[str, Any]:
    edges, names = result.rank_actions(row), trees.get_edge_names(result.tree, row, 0)
    columns = ("policy", result.policy[row]), ("proof", result.proof[row])
    return {
        "reason": trees.explain_choice(result, row),
        "visited_count": len(edges),
        "moves": [
            _describe_edge(edge, names) | {name: to_json_number(values[edge["action"]]) for name, values in columns}
            for edge in edges[:_MAX_RANKED_ACTIONS]
        ],
    }
