"""The result of a search."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.display import Viewable
from workbench.search import kernels
from workbench.search.rules import Gumbel
from workbench.search.subtree import Subtree
from workbench.search.tree import Tree


@dataclass(repr=False)
class SearchResult(Viewable):
    """NumPy arrays for B roots with A edges each. As the result of a cell, it opens in the tree explorer."""

    visits: np.ndarray
    """[B, A]. Each row sums to the number of simulations, plus the visits that `tree=` kept."""
    q: np.ndarray
    """[B, A], or NaN for an action never tried."""
    policy: np.ndarray
    """[B, A], the target for a prior: the visit shares under PUCT, and softmax(logit + σ(Q)) under Gumbel."""
    choice: np.ndarray
    """[B]: the edge to play."""
    value: np.ndarray
    """[B]: the mean of the model's value and the returns of all simulations, or the exact value once it is proven."""
    sampled_actions: np.ndarray | None
    """[B, A] or [B, A, D]: the action of each edge, in a search over sampled actions."""
    tree: Tree
    again: Callable[..., SearchResult]
    """Reruns the search from the same roots, with overrides for any arguments of `mcts`."""
    game: Any
    """The value of `Root.game`."""
    temperature: float = 0.0
    """Above 0, PUCT's `choice` was sampled in proportion to visits^(1 / temperature)."""

    @property
    def action(self) -> np.ndarray:
        """[B], or [B, D] for continuous actions: the action to play."""
        if self.sampled_actions is None:
            return self.choice
        return self.sampled_actions[np.arange(len(self.choice)), self.choice]

    @property
    def proof(self) -> np.ndarray:
        """[B, A]: the undiscounted return of each action that `solve=True` has proven, or else NaN."""
        proof, (rows, nodes) = np.full(self.q.shape, np.nan, np.float32), np.nonzero(self.tree.parent == 0)
        proof[rows, self.tree.action[rows, nodes]] = self.tree.edge_proof[rows, nodes]
        return proof

    def get_subtree(self, action: Any) -> Subtree:
        """Return the subtrees below the roots' edges `action` [B], for `mcts(tree=...)`."""
        return self.tree.get_subtree(action)

    def rank_actions(self, row: int = 0) -> np.recarray:
        """The visited edges of one root: the chosen one, then the others by `visits` and then by `score`.

        The records are those of `Decision.candidates`. Under PUCT `score` is Q. Under Gumbel it is the sum of
        `exploit` = σ(Q) and `explore` = g + logit.
        """
        row, candidates = range(len(self.choice))[row], self.tree.allocate_candidates()
        count, _ = kernels.score_node(*self.tree.arrays, row, 0, candidates)
        edges = candidates[:count]
        edges = edges[(edges["visits"] > 0) | (edges["action"] == self.choice[row])]
        edges["score"] = edges["exploit"] + edges["explore"] if isinstance(self.tree.rule, Gumbel) else edges["q"]
        order = np.lexsort((edges["action"], -edges["score"], -edges["visits"], edges["action"] != self.choice[row]))
        return edges[order].view(np.recarray)

    def __repr__(self) -> str:
        rule = type(self.tree.rule).__name__
        return f"SearchResult({len(self.choice)} roots, {self.tree.simulations} simulations, {rule})"
