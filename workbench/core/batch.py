"""`Batch`, and functions that traverse nested data."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

Path = tuple[str | int, ...]
"""The keys (of mappings) and positions (in tuples) that lead to one leaf."""
CONTAINER_TYPES = (tuple, list, Mapping)
_MAX_DEPTH = 100


class Batch(Mapping[str, Any]):
    """A nested mapping of arrays or tensors that share their first axis.

    A string or an attribute picks a field; any other index applies to every leaf.
    `len` counts rows, and iteration gives the keys, as in a DataFrame.
    """

    __slots__ = ("_fields",)
    _fields: dict[str, Any]

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **keyword_fields: Any) -> None:
        merged = {**(fields or {}), **keyword_fields}
        _set_fields(self, {key: _as_field(value) for key, value in merged.items()})

    @staticmethod
    def wrap(fields: dict[str, Any]) -> Batch:
        """Wrap `fields` without converting or copying them."""
        batch = object.__new__(Batch)
        _set_fields(batch, fields)
        return batch

    @staticmethod
    def cat(batches: Sequence[Batch]) -> Batch:
        """Join batches with the same fields along their first axis."""
        return tree_map(lambda *parts: _join_leaves(parts, "concatenate"), *batches)

    @staticmethod
    def stack(rows: Sequence[Mapping[str, Any]]) -> Batch:
        """Stack `rows`, which have the same fields, along a new first axis."""
        return tree_map(lambda *parts: _join_leaves(parts, "stack"), *rows)

    def to(self, device: str | torch.device) -> Batch:
        """Return the fields as tensors on `device`. Strings and objects are unchanged; MPS gets no float64."""
        import torch

        def move_leaf(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf":
                leaf = torch.from_numpy(np.require(np.asarray(leaf), requirements=["C", "W"]))
            if not isinstance(leaf, torch.Tensor):
                return leaf
            lacks_dtype = leaf.dtype is torch.float64 and torch.device(device).type == "mps"
            return (leaf.float() if lacks_dtype else leaf).to(device)

        return tree_map(move_leaf, self)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._fields[index]
        return tree_map(lambda leaf: None if leaf is None else leaf[index], self)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str):
            self._fields[index] = _as_field(value)
        else:
            tree_map(lambda leaf, new: leaf is None or leaf.__setitem__(index, new), self, value)

    def __delitem__(self, key: str) -> None:
        del self._fields[key]

    def __getattr__(self, key: str) -> Any:
        try:
            return self._fields[key]
        except KeyError:
            raise AttributeError(f"The batch has no field {key!r}; it has {list(self._fields)}") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self._fields[key] = _as_field(value)

    def __len__(self) -> int:
        sizes = {path: np.shape(leaf)[:1] for path, leaf in iterate_leaves(self) if leaf is not None}
        if () in sizes.values():
            raise TypeError("This batch holds a single row, which has no length")
        if len(set(sizes.values())) > 1:
            description = ", ".join(f"{format_path(path)} has {size[0]}" for path, size in sizes.items())
            raise ValueError(f"The fields differ in length: {description}")
        return next(iter(sizes.values()), (0,))[0]

    def __bool__(self) -> bool:
        return bool(self._fields)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def values(self) -> ValuesView[Any]:
        return self._fields.values()

    def items(self) -> ItemsView[str, Any]:
        return self._fields.items()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        own_leaves, other_leaves = dict(iterate_leaves(self)), dict(iterate_leaves(other))
        return own_leaves.keys() == other_leaves.keys() and all(
            np.array_equal(own_leaves[path], other_leaves[path]) for path in own_leaves
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch.wrap, (dict(self._fields),)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._fields]

    def __repr__(self) -> str:
        lines = [f"    {format_path(path)}: {_summarize_leaf(leaf)}\n" for path, leaf in iterate_leaves(self)]
        return f"Batch(\n{''.join(lines)})" if lines else "Batch()"


_set_fields = Batch.__dict__["_fields"].__set__


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of nested mappings and tuples. Mappings become batches."""
    if type(tree) is np.ndarray:
        return function(tree, *others)
    if type(tree) is tuple and not others:
        return tuple([tree_map(function, part) for part in tree])
    if type(tree) is Batch or isinstance(tree, Mapping):
        if not others:
            return Batch.wrap({key: tree_map(function, value) for key, value in tree.items()})
        for other in others:
            if tree.keys() != other.keys():
                raise ValueError(f"The fields differ: {list(tree)} against {list(other)}")
        return Batch.wrap({key: tree_map(function, tree[key], *(o[key] for o in others)) for key in tree})
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf but None. Unlike `tree_map`, it enters lists and keeps the containers' types."""
    if not isinstance(value, CONTAINER_TYPES):
        return None if value is None else function(value)
    keys, build = describe_container(value)
    return build([map_nested(function, value[key]) for key in keys])


def describe_container(container: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return the keys of `container`, and a function that builds the same type from a list of children."""
    if isinstance(container, Mapping):
        keys, wrap = list(container), Batch.wrap if isinstance(container, Batch) else dict
        return keys, lambda children: wrap(dict(zip(keys, children, strict=True)))
    return list(range(len(container))), getattr(container, "_make", type(container))


def iterate_items(container: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and values of a mapping, or the indices and items of a list or tuple."""
    return enumerate(container) if isinstance(container, (tuple, list)) else container.items()


def iterate_leaves(tree: Any, path: Path = (), containers: Any = (tuple, Mapping)) -> Iterator[tuple[Path, Any]]:
    """Every leaf of nested instances of `containers`, with its path."""
    if type(tree) is np.ndarray or not isinstance(tree, containers):
        yield path, tree
    elif len(path) > _MAX_DEPTH:
        raise ValueError(f"{format_path(path[:3])}... is nested more than {_MAX_DEPTH} levels deep")
    else:
        for key, value in iterate_items(tree):
            yield from iterate_leaves(value, (*path, key), containers)


def list_leaves(value: Any, leaf_type: Any) -> list[Any]:
    """The instances of `leaf_type` in nested mappings, tuples and lists."""
    if isinstance(value, leaf_type):
        return [value]
    return [leaf for _, leaf in iterate_leaves(value, (), CONTAINER_TYPES) if isinstance(leaf, leaf_type)]


def unflatten_leaves(pairs: Sequence[tuple[Path, Any]]) -> Any:
    """The inverse of `iterate_leaves`: string keys make batches and positions make tuples."""
    if pairs and not pairs[0][0]:
        return pairs[0][1]
    groups: dict[Any, list[tuple[Path, Any]]] = {}
    for path, leaf in pairs:
        groups.setdefault(path[0], []).append((path[1:], leaf))
    fields = {key: unflatten_leaves(group) for key, group in groups.items()}
    return tuple(fields.values()) if 0 in fields else Batch.wrap(fields)


def split_evenly(row_count: int, batch_count: int) -> list[slice]:
    """Batches of nearly equal size: a last one of a few rows would give a high-variance update."""
    bounds = [index * row_count // batch_count for index in range(batch_count + 1)]
    return list(map(slice, bounds, bounds[1:]))


def format_path(path: Path) -> str:
    return ".".join(map(str, path))


def copy_containers(value: Any) -> Any:
    """Copy the containers that an env may mutate later. Other objects are kept by reference."""
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(map(copy_containers, value))
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return value.detach().clone() if hasattr(value, "requires_grad") else value


def _as_field(value: Any) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, Batch):
        return Batch(value)
    return np.asarray(value) if isinstance(value, list) else value


def _join_leaves(parts: Sequence[Any], function_name: str) -> Any:
    if parts[0] is None:
        return None
    if hasattr(parts[0], "requires_grad"):
        import torch

        return getattr(torch, function_name)(parts)
    return getattr(np, function_name)(parts)


def _summarize_leaf(leaf: Any) -> str:
    shape = tuple(getattr(leaf, "shape", ()))
    if not shape or np.prod(shape) <= 8:
        return repr(leaf.tolist() if hasattr(leaf, "tolist") else leaf)
    return f"{leaf.dtype} {list(shape)}"
