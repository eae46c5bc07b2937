"""One batched tree search for AlphaZero and the MuZero family, over any torch or NumPy model."""

from workbench.search.loop import mcts
from workbench.search.model import Root, Step
from workbench.search.prefixes import value_prefix
from workbench.search.result import SearchResult
from workbench.search.rules import PUCT, Gumbel
from workbench.search.sampling import Gaussian, sampled_actions
from workbench.search.subtree import Subtree
from workbench.search.tree import Tree

__all__ = [
    "PUCT",
    "Gaussian",
    "Gumbel",
    "Root",
    "SearchResult",
    "Step",
    "Subtree",
    "Tree",
    "mcts",
    "sampled_actions",
    "value_prefix",
]
