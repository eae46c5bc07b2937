"""Validates recorded arrays against spaces, and flattens actions into columns."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.batch import format_path, unflatten_leaves
from workbench.core.spaces import get_at_path, get_branches, iterate_leaf_spaces


def validate_members(space: Any, tree: Any, count: int, name: str, check_integer_bounds: bool = False) -> Any:
    """Validate `count` members of `space`, and cast them. `check_integer_bounds` also checks an integer `Box`."""
    pairs = []
    for path, leaf in iterate_leaf_spaces(space):
        label = format_path((name, *path))
        try:
            source = np.asarray(get_at_path(tree, path))
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"{label} is missing") from None
        if source.shape != (count, *leaf.shape) or source.dtype.kind not in "biuf":
            raise ValueError(
                f"{label} is {source.dtype} of shape {source.shape}, not numbers of shape {(count, *leaf.shape)}"
            )
        with np.errstate(invalid="ignore", over="ignore"):
            array = source.astype(leaf.dtype, copy=False)
        if leaf.dtype.kind == "f":
            _check_rows(np.isfinite(array), f"{label} is not finite")
        elif array is not source:
            _check_rows(array == source, f"{label} does not fit {leaf.dtype}")
        if leaf.dtype.kind != "f" and (check_integer_bounds or not isinstance(leaf, spaces.Box)):
            starts, counts = (np.reshape(numbers, leaf.shape) for numbers in get_branches(leaf))
            _check_rows((array >= starts) & (array < starts + counts), f"{label} lies outside {leaf}")
        pairs.append((path, array))
    return unflatten_leaves(pairs)


def get_branch_sizes(action_space: Any) -> list[int]:
    """The number of choices in each discrete branch."""
    return [n for _, leaf in iterate_leaf_spaces(action_space) if leaf.dtype.kind != "f" for n in get_branches(leaf)[1]]


def split_action_columns(action_space: Any, actions: Any) -> tuple[np.ndarray, np.ndarray]:
    """Actions [N, ...] as choices [N, K], counted from 0, and values [N, C] on the env's scale."""
    choices, values = [], []
    for path, leaf in iterate_leaf_spaces(action_space):
        array = get_at_path(actions, path)
        columns = array.reshape(len(array), math.prod(leaf.shape))
        is_continuous = leaf.dtype.kind == "f"
        choices.append(
            np.zeros((len(array), 0), np.int64) if is_continuous else columns - np.array(get_branches(leaf)[0])
        )
        values.append(columns if is_continuous else np.zeros((len(array), 0), np.float32))
    return np.hstack(choices), np.hstack(values)


def _check_rows(is_valid: np.ndarray, message: str) -> None:
    if not is_valid.all():
        raise ValueError(f"{message} in row {np.unravel_index(is_valid.argmin(), is_valid.shape)[0]:,}")
