"""Gymnasium spaces as nested arrays."""

import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.batch import Batch, Path, format_path, iterate_leaves, map_nested, unflatten_leaves

ArraySpace = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
_PLAIN_TYPES = frozenset({np.ndarray, int, np.int64})


def iterate_leaf_spaces(space: spaces.Space[Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The array spaces inside nested `Dict` and `Tuple` spaces, with their paths."""
    if isinstance(space, spaces.Dict) and not all(isinstance(key, str) for key in space.spaces):
        raise ValueError(f"The keys of a Dict space must be strings, not {list(space.spaces)}")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from iterate_leaf_spaces(part, (*path, key))
    elif isinstance(space, ArraySpace):
        yield path, space
    else:
        location = f" (at {format_path(path)!r})" if path else ""
        raise ValueError(
            f"No algorithm takes a {type(space).__name__} space{location}. Use a wrapper to turn it into "
            "Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
        )


def get_at_path(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def create_placeholder(space: spaces.Space[Any], leading_shape: tuple[int, ...] = ()) -> Any:
    """Return a member of `space`, repeated to [*leading_shape, ...], without advancing the space's generator."""

    def create_member(leaf: Any) -> np.ndarray:
        value = np.clip(0, leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else getattr(leaf, "start", 0)
        return np.full(leading_shape + leaf.shape, value, leaf.dtype)

    return unflatten_leaves([(path, create_member(leaf)) for path, leaf in iterate_leaf_spaces(space)])


def convert_tensors(value: Any) -> Any:
    """`value` with a NumPy array for each torch tensor in it, whatever the tensor's device and `requires_grad`."""
    return map_nested(_convert_tensor, value)


def _convert_tensor(leaf: Any) -> Any:
    if not hasattr(leaf, "requires_grad"):
        return leaf
    return (leaf.float() if str(leaf.dtype) == "torch.bfloat16" else leaf).numpy(force=True).copy()


def describe_value(value: Any) -> str:
    """The type of `value` and its shape or its abbreviated text, for error messages."""
    if getattr(value, "shape", ()):
        return f"{type(value).__name__} of shape {tuple(value.shape)} and dtype {value.dtype}"
    length = f" of length {len(value)}" if isinstance(value, tuple | list) else ""
    return "None" if value is None else f"{type(value).__name__}{length}: {reprlib.repr(value)}"


def convert_numbers(value: Any) -> np.ndarray | None:
    """A new array of booleans, integers or floats. None if `value` is ragged or holds anything else."""
    first = value[0] if type(value) in (list, tuple) and value else value
    if not hasattr(first, "requires_grad"):  # NumPy reads tensors slowly, and only on the CPU
        try:
            if (array := np.array(value)).dtype.kind in "biuf":
                return array
        except (ValueError, TypeError, RuntimeError):
            pass
    try:
        array = np.array(convert_tensors(value))
        array = np.array(convert_tensors(array.tolist())) if array.dtype == object else array
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def get_parts(space: spaces.Dict | spaces.Tuple, value: Any, name: str) -> list[Any]:
    """Return the parts of `value` in the order of `space`. Raise ValueError if the structures differ."""
    if isinstance(space, spaces.Dict):
        if hasattr(value, "keys") and space.spaces.keys() == set(value.keys()):
            return [value[key] for key in space.spaces]
        expected = f"a dict with the keys {list(space.spaces)}"
        actual = f"the keys {list(value.keys())}" if hasattr(value, "keys") else describe_value(value)
    else:
        is_sequence = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
        if is_sequence and len(value) == len(space.spaces):
            return list(value)
        expected, actual = f"a tuple of length {len(space.spaces)}", describe_value(value)
    raise ValueError(f"{name} does not have the parts of its space: expected {expected}, got {actual}")


def map_parts(space: spaces.Dict | spaces.Tuple, convert: Callable[..., Any], parts: Iterable[Any], name: str) -> Any:
    """A `Batch` or a tuple of `convert(subspace, part, its name)`."""
    if isinstance(space, spaces.Dict):
        pairs = zip(space.spaces.items(), parts, strict=True)
        return Batch.wrap({key: convert(subspace, part, f"{name}.{key}") for (key, subspace), part in pairs})
    return tuple(convert(space[index], part, f"{name}.{index}") for index, part in enumerate(parts))


def stack_members(space: Any, members: Sequence[Any], name: str = "obs") -> Any:
    """Copy N members of a space (arrays, lists or tensors) into arrays [N, ...] of the space's dtypes.

    Raises for a wrong structure or shape, a lossy conversion and a discrete value that is out of range. The bounds of
    a `Box` are not enforced, because many envs exceed theirs.
    """
    shape, dtype = space.shape, space.dtype
    if shape is None:
        return _stack_parts(space, members, name)
    try:
        is_plain = type(members) is np.ndarray or type(members[0]) in _PLAIN_TYPES
        array: Any = np.array(members) if is_plain else None
    except (ValueError, TypeError, RuntimeError, IndexError):
        array = None
    if array is None or array.dtype is not dtype or array.shape[1:] != shape:
        array = _cast_members(space, members, array, name)
    if type(space) is not spaces.Box and not _is_in_range(space, array):
        row = next(row for row in array if not _is_in_range(space, row[None]))
        raise ValueError(f"{name} is {reprlib.repr(row.tolist())}, which is not in {space}")
    return array


def _stack_parts(space: Any, members: Sequence[Any], name: str) -> Any:
    parts = space.spaces
    if type(parts) is dict and all(type(member) is dict and member.keys() == parts.keys() for member in members):
        return Batch.wrap(
            {key: stack_members(parts[key], [member[key] for member in members], f"{name}.{key}") for key in parts}
        )
    columns = zip(*[get_parts(space, member, name) for member in members], strict=True)
    return map_parts(space, stack_members, columns, name)


def _cast_members(space: Any, members: Sequence[Any], array: Any, name: str) -> np.ndarray:
    """Cast `members` to the space's dtype. `array` is `np.array(members)`, or None."""
    if array is None or array.dtype.kind not in "biuf":
        array = convert_numbers(members)
    if array is None or array.shape[1:] != space.shape:
        for member in members:
            if (row := convert_numbers(member)) is None:
                raise ValueError(f"{name} must be numbers of shape {space.shape}, got {describe_value(member)}")
            if row.shape != space.shape:
                raise ValueError(f"{name} has shape {row.shape}, but its space has {space.shape}")
        array = np.array([convert_numbers(member) for member in members]).reshape(len(members), *space.shape)
    if array.dtype != space.dtype:
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(space.dtype)
        if space.dtype.kind != "f" and (lossy := cast != array).any():
            raise ValueError(f"{name} holds {array[lossy][0]}, which does not fit its space's {space.dtype}")
        return cast
    return array


def _is_in_range(space: Any, array: np.ndarray) -> bool:
    """For a few envs, Python's own loops are faster than NumPy's reductions."""
    if isinstance(space, spaces.Discrete):
        values, start = array.tolist(), int(space.start)
        return not values or (start <= min(values) and max(values) < start + int(space.n))
    if isinstance(space, spaces.MultiBinary):
        return _is_binary(array)
    if isinstance(space, spaces.MultiDiscrete):
        return not np.count_nonzero((array < space.start) | (array - space.start >= space.nvec))
    return True


def _is_binary(array: np.ndarray) -> bool:
    if array.dtype.char in "?bB":
        return not array.tobytes().translate(None, b"\0\1")
    return array.dtype.kind in "iuf" and {0, 1}.issuperset(array.ravel().tolist())


def split_members(space: Any, batch: Any) -> list[Any]:
    """The inverse of `stack_members`: a list of dicts, tuples, ints and copied arrays, as an env expects."""
    if isinstance(space, spaces.Discrete):
        return batch.tolist()
    if isinstance(space, spaces.Dict):
        columns = [split_members(part, batch[key]) for key, part in space.spaces.items()]
        return [dict(zip(space.spaces, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(split_members, space.spaces, batch), strict=True))
    return list(batch.copy())


def clip_members(space: Any, batch: Any) -> Any:
    """Clip `batch` [N, ...] to the bounds of every `Box` in `space`."""
    if type(space) is spaces.Discrete:  # avoids the slow isinstance checks against abstract classes
        return batch
    if isinstance(space, spaces.Box):
        return np.minimum(np.maximum(batch, space.low), space.high)
    if isinstance(space, spaces.Dict):
        return {key: clip_members(part, batch[key]) for key, part in space.spaces.items()}
    return tuple(map(clip_members, space.spaces, batch)) if isinstance(space, spaces.Tuple) else batch


def count_choices(space: Any) -> int:
    """The length A of a flat action mask: the values of all discrete branches."""
    return sum(sum(get_branches(leaf)[1]) for _, leaf in iterate_leaf_spaces(space) if leaf.dtype.kind != "f")


def flatten_mask(space: Any, mask: Any, name: str = "action_mask") -> np.ndarray:
    """An action mask as one row of booleans, with the discrete branches in the space's order.

    It may be that row already, or nested as `space.sample` takes it, with None for a part that allows all.
    """
    if type(mask) is np.ndarray and mask.dtype != object:
        row = mask.ravel()
    elif mask is None:
        return np.ones(count_choices(space), bool)
    elif isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - space.spaces.keys():
            raise ValueError(f"{name} has the keys {sorted(unknown)}, which the action space does not")
        return np.concatenate([flatten_mask(part, mask.get(key), name) for key, part in space.spaces.items()])
    elif isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        parts = zip(space.spaces, get_parts(space, mask, name), strict=True)
        return np.concatenate([flatten_mask(subspace, part, name) for subspace, part in parts])
    else:
        nested = convert_tensors(tuple(mask) if isinstance(mask, list | np.ndarray) else mask)
        row = np.concatenate([np.zeros(0, bool), *(np.ravel(part) for _, part in iterate_leaves(nested))])
    # Indices of legal actions, or logits of 0 and -inf, would otherwise be misread as a mask.
    if not _is_binary(row):
        raise ValueError(f"{name} must hold booleans, or 0 and 1, got {reprlib.repr(row.tolist())}")
    return row.astype(bool)


def has_observation_mask(observation_space: Any, action_space: Any) -> bool:
    """Whether `obs["action_mask"]` gives the legal actions."""
    has_key = isinstance(observation_space, spaces.Dict) and "action_mask" in observation_space.spaces
    return has_key and count_choices(action_space) > 0


def get_stored_mask(info: Mapping[str, Any], name: str) -> Any:
    """Return the mask `info[name]` [B, A] (array or tensor), or None. A step without a mask allows all actions."""
    if name not in info:
        return None
    legal = info[name] != 0
    return legal | ~info[f"_{name}"][:, None] if f"_{name}" in info else legal


def get_branches(space: Any) -> tuple[list[int], list[int]]:
    """The first value and the number of values of each branch of a discrete array space."""
    if isinstance(space, spaces.Discrete):
        return [int(space.start)], [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.ravel().tolist(), space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [0] * math.prod(space.shape), [2] * math.prod(space.shape)
    low, high = (list(map(int, bound.ravel())) for bound in (space.low, space.high))
    return low, [upper - lower + 1 for lower, upper in zip(low, high, strict=True)]


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Two equal axes of the three are height and width. Otherwise the shorter outer axis holds the channels."""
    return shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] <= shape[0])


def get_image_shape(space: Any) -> tuple[int, int, int, bool] | None:
    """(channels, height, width, channels come last) if the space holds images."""
    if not isinstance(space, spaces.Box):
        return None
    shape = space.shape
    if len(shape) == 2 and min(shape) >= (5 if space.dtype == np.uint8 else 32):
        return 1, shape[0], shape[1], True
    if len(shape) == 3:
        channels_last = has_channels_last(shape)
        channels, height, width = (shape[2], shape[0], shape[1]) if channels_last else shape
        if min(height, width) >= 5:
            return channels, height, width, channels_last
    return None


def is_goal_space(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= set(space.spaces)


def get_success_flag(info: Mapping[str, Any]) -> Any:
    """Return `is_success` or `success` from `info`, or None."""
    return info.get("is_success", info.get("success"))
