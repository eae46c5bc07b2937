"""The tensors in operator arguments and in results."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from workbench.core.batch import list_leaves, map_nested, tree_map
from workbench.core.support import as_array


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    return iter(list_leaves(value, Tensor))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_nested(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def detach_tensors(value: Any) -> Any:
    return map_tensors(Tensor.detach, value)


def as_arrays(tree: Any) -> Any:
    return tree_map(lambda leaf: as_array(leaf) if isinstance(leaf, Tensor) else leaf, tree)
