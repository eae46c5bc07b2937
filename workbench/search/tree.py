"""The trees of one search, and methods that inspect them."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np

from workbench.core.batch import map_nested
from workbench.core.support import Support
from workbench.search import kernels, layout
from workbench.search.model import Root
from workbench.search.prefixes import Prefixed
from workbench.search.rules import PUCT, Rule
from workbench.search.sampling import Sampled
from workbench.search.states import States
from workbench.search.subtree import Subtree


class Decision(NamedTuple):
    """The edge selection of one simulation at one node."""

    node: int
    candidates: np.ndarray
    """Records for the node's children and its likeliest untried action, which beats all other untried ones:
    `action`, `node` (-1 if untried), `visits`, `prior`, `q`, and `score` = `exploit` + `explore`."""
    winner: int
    """The index of the selected edge in `candidates`."""


def _create_node_property(name: str, doc: str) -> Any:
    return property(lambda tree: tree.nodes[name], doc=doc)


def _unwrap_state(state: Any) -> Any:
    """Return `state` without the adapters' wrappers."""
    return _unwrap_state(state.inner) if isinstance(state, Prefixed | Sampled) else state


class Tree:
    """B trees with a capacity of N nodes each. Node 0 is the root.

    The first `kept_count` nodes precede the search: the root, or a kept subtree. Each simulation creates the next node,
    unless it reaches a terminal or proven one. Unused nodes have no visits.
    """

    visits = _create_node_property("visits", "[B, N], counting the node's own evaluation.")
    value = _create_node_property("value", "[B, N]: the mean return, or the exact one, for the player to move there.")
    estimate = _create_node_property("estimate", "[B, N]: the model's value of the node, or 0 if it is terminal.")
    reward = _create_node_property("reward", "[B, N], of the edge into the node.")
    discount = _create_node_property("discount", "[B, N], of the edge into the node.")

    def __init__(
        self,
        root: Root,
        simulations: int,
        rule: Rule,
        support: Support | None,
        states: States,
        kept: Subtree | None,
        solve: bool,
        salt: int,
    ) -> None:
        self.rule, self.states, self.simulations, self.solve = rule, states, simulations, solve
        self.kept_count = 1 if kept is None else kept.nodes.shape[1]
        (batch_size, action_count), size = np.shape(root.prior_logits), self.kept_count + simulations
        self.nodes = np.zeros((batch_size, size), layout.NODE)
        self.prior = np.zeros((batch_size, size, max(action_count, root.outcome_count)), np.float32)
        """[B, N, max(A, C)], with the root's noise. It is 0 exactly for illegal actions and impossible outcomes."""
        self.gumbel = np.zeros((batch_size, action_count))
        """[B, A]: the Gumbel rule's noise at the root."""
        self.plan = np.zeros((3, size, batch_size), np.int64)
        max_visits = simulations + 1
        if kept is not None:
            self.nodes[:, : self.kept_count], self.prior[:, : self.kept_count] = kept.nodes, kept.prior
            states.copy_nodes(kept.states, kept.state_indices[:, 1:].T.ravel())
            max_visits += int(kept.visits.max())
        constants = (0, 0) if isinstance(rule, PUCT) else (1, min(rule.considered, action_count))
        sizes = (simulations, action_count, root.outcome_count)
        bins = (1, 0, 0, 0) if support is None else (support.bins, support.low, support.spacing, support.transform)
        weights = rule.compute_prior_weights(max_visits + 1) if isinstance(rule, PUCT) else ()
        scalars = (*constants, salt, *sizes, solve, root.max_return * (1 - 1e-7), *bins)
        self.settings = np.concatenate((scalars, weights), dtype=np.float64)
        self._noisy_logits = np.zeros((batch_size, action_count))

    def prepare_roots(self, rng: np.random.Generator) -> None:
        """Add the rule's noise to the roots that the kernel has read, and record the initial state for `after`."""
        if not isinstance(self.rule, PUCT):
            self.gumbel[:] = self.rule.sample_noise(rng, self.gumbel.shape)
        elif self.rule.noise_fraction:
            self.rule.mix_noise(self.prior[:, 0, : self.gumbel.shape[1]], rng)
        kernels.prepare_roots(*self.arrays, self.gumbel)
        self._initial_nodes = self.nodes[:, : self.kept_count].copy()

    @property
    def chance(self) -> np.ndarray:
        """[B, N]: whether the node is a chance node, whose edges are outcomes."""
        return (self.nodes["is_chance"] != 0) & (self.visits > 0)

    @property
    def proof(self) -> np.ndarray:
        """[B, N]: the proven undiscounted return of the player to move at the node, or NaN."""
        return np.where((self.nodes["is_proven"] != 0) & (self.visits > 0), self.nodes["proof"], np.nan)

    @property
    def edge_proof(self) -> np.ndarray:
        """[B, N]: the proven undiscounted return of the edge into the node, for the player who takes it; or NaN."""
        return np.where(self.parent >= 0, self.reward + np.sign(self.discount) * self.proof, np.nan)

    @property
    def parent(self) -> np.ndarray:
        """[B, N], or -1 for the root and for unused nodes."""
        return np.where(self.visits > 0, self.nodes["parent"], -1)

    @property
    def action(self) -> np.ndarray:
        """[B, N]: the action that leads to the node, or -1."""
        return np.where(self.parent >= 0, self.nodes["action"], -1)

    @property
    def q(self) -> np.ndarray:
        """[B, N]: r + d V of the edge into the node, for the player who takes it; or NaN."""
        return np.where(self.parent >= 0, self.reward + self.discount * self.value, np.nan)

    @property
    def leaves(self) -> np.ndarray:
        """[B, S]: the node where each simulation ended."""
        return self.plan[0, self.kept_count :].T

    def get_subtree(self, action: Any) -> Subtree:
        """Return the subtrees below the roots' edges `action` [B], for `mcts(tree=...)`."""
        state_indices = np.arange(self.nodes.size).reshape(self.nodes.shape[::-1]).T
        return Subtree(self.nodes, self.prior, self.states, state_indices, self.solve).get_subtree(action)

    def children(self, row: int, node: int) -> dict[int, int]:
        """Map each tried action of `node` to its child node."""
        nodes, children = self.nodes[row], {}
        child = nodes[node]["child"] if nodes[node]["visits"] else layout.NONE
        while child != layout.NONE:
            children[int(nodes[child]["action"])] = int(child)
            child = nodes[child]["sibling"]
        return dict(sorted(children.items()))

    def path(self, row: int, node: int) -> list[int]:
        """Return the nodes from the root to `node`."""
        nodes = [int(node)]
        while nodes[-1]:
            nodes.append(int(self.nodes[row, nodes[-1]]["parent"]))
        return nodes[::-1]

    def principal_variation(self, row: int = 0, first_action: int | None = None) -> list[int]:
        """The nodes from the root along the most visited edges, of which the better Q wins a tie.

        Where a player's return is proven, it follows the best proven move.
        """
        line, visits, q, is_proven = [0], self.visits[row], self.q[row], ~np.isnan(self.proof[row])
        is_solved = is_proven & ~self.chance[row]
        if first_action is not None:
            if first_action not in (children := self.children(row, 0)):
                return line
            line.append(children[first_action])
        while children := self.children(row, line[-1]):
            ranking = (is_proven, q, visits) if is_solved[line[-1]] else (visits, q)
            line.append(max(children.values(), key=lambda child: [key[child] for key in ranking]))
        return line

    def state(self, row: int, node: int) -> Any:
        """The model's state at one node, without a batch axis."""
        return _unwrap_state(self._get_stored_state(row, node))

    def sampled_actions(self, row: int, node: int) -> np.ndarray | None:
        """[K] or [K, D]: the actions of the K edges of `node`, in a search over sampled actions."""
        state = self._get_stored_state(row, node)
        return state.actions if isinstance(state, Sampled) else None

    def after(self, simulations: int) -> Tree:
        """Return the trees as they were after `simulations` simulations."""
        if not 0 <= simulations <= self.simulations:
            raise IndexError(f"The search had {self.simulations} simulations, not {simulations}")
        snapshot = copy.copy(self)
        snapshot.nodes = self.nodes.copy()
        snapshot.nodes["visits"] = 0
        snapshot.nodes[:, : self.kept_count] = self._initial_nodes
        for row in range(len(self.nodes)):
            kernels.replay_backups(*snapshot.arrays, row, self.leaves[row, :simulations].copy())
        return snapshot

    def explain(self, row: int, simulation: int) -> list[Decision]:
        """Return the edge selections of `simulation` (counted from 1), from the root down."""
        if not 1 <= simulation <= self.simulations:
            raise IndexError(f"The simulations are counted from 1 to {self.simulations}, not {simulation}")
        row = range(len(self.nodes))[row]
        snapshot, decisions = self.after(simulation - 1), []
        for node in self.path(row, self.leaves[row, simulation - 1])[:-1]:
            candidates = self.allocate_candidates()
            count, winner = kernels.score_node(*snapshot.arrays, row, node, candidates)
            decisions.append(Decision(node, candidates[:count].view(np.recarray), winner))
        return decisions

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The leading arguments of every kernel."""
        return self.nodes, self.prior, self._noisy_logits, self.settings

    def allocate_candidates(self) -> np.ndarray:
        return np.empty(self.prior.shape[2], layout.CANDIDATE)

    def _get_stored_state(self, row: int, node: int) -> Any:
        batch_size, size = self.nodes.shape
        if not self.visits[row, node]:
            raise IndexError(f"The tree of row {row} has no node {node}")
        return map_nested(
            lambda leaf: leaf[0], self.states.gather_states(np.array([node % size * batch_size + row % batch_size]))
        )

    def __repr__(self) -> str:
        return f"Tree({len(self.nodes)} roots, {self.simulations} simulations)"
