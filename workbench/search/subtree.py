"""The part of a search that the next one continues from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.batch import list_leaves
from workbench.core.support import as_array
from workbench.search import kernels
from workbench.search.layout import NONE
from workbench.search.states import ARRAY_TYPES, States


@dataclass(frozen=True, repr=False)
class Subtree:
    """B trees of up to K nodes, for `mcts(tree=...)`. A row without visits is empty, and its search starts anew."""

    nodes: np.ndarray
    """[B, K]"""
    prior: np.ndarray
    states: States
    state_indices: np.ndarray
    """[B, K], into `states`."""
    solve: bool

    @property
    def visits(self) -> np.ndarray:
        """[B]: the visits of each root."""
        return self.nodes["visits"][:, 0]

    def get_subtree(self, action: Any) -> Subtree:
        """Return the subtrees below the roots' edges `action` [B]. An untried or terminal edge gives an empty row."""
        action, nodes, rows = as_array(action), self.nodes, np.arange(len(self.nodes))[:, None]
        if action.dtype.kind not in "iu" or action.shape not in ((), (len(nodes),)):
            raise ValueError(f"action must be integers of shape [{len(nodes)}], not {action!r:.60}")
        if action.min() < 0 or action.max() >= self.prior.shape[2]:
            raise ValueError(f"action must lie in [0, {self.prior.shape[2]}), not {action!r:.60}")
        parent = np.where(nodes["visits"] > 0, nodes["parent"], NONE)
        is_kept = (parent == 0) & (nodes["action"] == action.reshape(-1, 1)) & (nodes["discount"] != 0)
        kernels.mark_subtrees(parent, is_kept)
        sources = np.argsort(~is_kept, 1, kind="stable")[:, : max(is_kept.sum(1).max(), 1)]
        new_indices = np.where(is_kept, is_kept.cumsum(1) - 1, NONE)
        kept, is_unused = nodes[rows, sources], ~is_kept[rows, sources]
        for name in ("parent", "child", "sibling"):
            kept[name] = np.where(kept[name] == NONE, NONE, new_indices[rows, kept[name]])
        kept["kept_visits"], prior = kept["visits"], self.prior[rows, sources]
        kept[is_unused], prior[is_unused] = 0, 0
        # An unused node may never have had a state, so it refers to the old root's.
        return Subtree(kept, prior, self.states, self.state_indices[rows, sources * ~is_unused], self.solve)

    def validate_roots(self, state: Any, prior_shape: tuple[int, int], solve: bool) -> None:
        """Raise unless this is the subtree of a search like the present one, from the roots `state`."""
        if (shape := (len(self.prior), self.prior.shape[2])) != prior_shape:
            raise ValueError(f"tree has {shape[0]} rows of {shape[1]} edges, but the search needs {list(prior_shape)}")
        if solve != self.solve:
            raise ValueError(f"tree comes from a search with solve={self.solve}, and this one has solve={solve}")
        if (is_chance := self.nodes["is_chance"][:, 0]).any():
            raise ValueError(f"Row {is_chance.argmax()} of tree is a chance node: call get_subtree with its outcome")
        kept_leaves, leaves = (
            list_leaves(value, ARRAY_TYPES) for value in (self.states.gather_states(self.state_indices[:, 0]), state)
        )
        if list(map(np.shape, kept_leaves)) != list(map(np.shape, leaves)):
            raise ValueError("The states in tree have another structure or shape than Root.state")
        for kept, given in zip(map(as_array, kept_leaves), map(as_array, leaves), strict=True):
            if kept.dtype.kind in "biuf":
                is_equal = np.isclose(kept, given, equal_nan=True) if kept.dtype.kind == "f" else kept == given
                if (differs := ~is_equal.reshape(len(kept), -1).all(1) & (self.visits > 0)).any():
                    raise ValueError(
                        f"In row {differs.argmax()}, the root of tree has another state than Root.state. "
                        "Call get_subtree once for each action and outcome since that search."
                    )

    def __repr__(self) -> str:
        return f"Subtree({len(self.nodes)} roots, {self.visits.mean():.3g} visits each)"
