"""Converts the array layouts of .npz files to one row for each step, in time order."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.core.batch import format_path, iterate_leaves, tree_map


@dataclass
class StepTable:
    """N steps. The observations have N rows, or one more for each episode."""

    fields: dict[str, Any]
    unused_keys: list[str]
    notes: list[str] = field(default_factory=list)
    boundaries: np.ndarray | None = None
    """The rows after which the layout itself starts another trajectory or env."""
    is_off_policy_buffer: bool = False
    next_obs_overwritten: bool = False
    """Whether the next observation of each episode's last step is the first of the next episode."""


def count_rows(tree: Any) -> int:
    return len(_get_first_leaf(tree))


def flatten_layout(fields: dict[str, Any], scalars: dict[str, float], unused_keys: list[str]) -> StepTable:
    """Identify the layout of `fields`, which are modified in place so that each array is freed once it is copied."""
    table = StepTable(fields, unused_keys)
    if not all(leaf.size for _, leaf in iterate_leaves(fields["actions"])):
        raise ValueError("it has no steps")
    if "indices" in fields and count_rows(fields["indices"]) == count_rows(fields["actions"]):
        del fields["indices"]  # one for each step, so not the split points of `imitation`
        unused_keys.append("indices")
    if "indices" in fields:
        _expand_trajectories(table)
    else:
        _flatten_buffer(table, scalars)
    if unused_keys:
        table.notes.insert(0, f"These keys are not used: {', '.join(unused_keys)!s:.300}.")
    return table


def _expand_trajectories(table: StepTable) -> None:
    """`imitation` stores the rows where trajectories start, and one `terminal` flag for each trajectory."""
    fields = table.fields
    step_count, indices = count_rows(fields["actions"]), fields.pop("indices")
    if np.ndim(indices) != 1 or (indices % 1).any() or (np.diff([0, *indices, step_count]) <= 0).any():
        raise ValueError(
            f"its indices must be increasing integers from 1 to {step_count - 1:,}, the first steps of all "
            f"trajectories but the first; got {indices!s:.80}"
        )
    table.boundaries = np.append(indices.astype(np.int64), step_count) - 1
    if "terminated" in fields and np.shape(fields["terminated"]) == table.boundaries.shape:
        flags = np.zeros(step_count, fields["terminated"].dtype)
        flags[table.boundaries] = fields["terminated"]
        fields["terminated"] = flags
        table.notes.append("`terminal` is read as termination, although imitation also sets it at a time limit.")


def _flatten_buffer(table: StepTable, scalars: dict[str, float]) -> None:
    """Stable-Baselines3 stores [capacity, n_envs, ...] in a ring, whose next row is `pos`."""
    fields = table.fields
    has_env_axis = _has_env_axis(fields, scalars)
    if not has_env_axis and not scalars.keys() & {"pos", "full"}:
        _reject_zero_padding(fields)
        return
    leading_shape = _get_first_leaf(fields["actions"]).shape[: 1 + has_env_axis]
    for path, leaf in iterate_leaves(fields):
        if leaf.shape[: len(leading_shape)] != leading_shape:
            axes = "[capacity, n_envs]" if has_env_axis else "[capacity]"
            raise ValueError(
                f"its {format_path(path)} has shape {leaf.shape}, but {axes} of its actions is {leading_shape}"
            )
    if not has_env_axis:
        fields.update(tree_map(lambda leaf: leaf[:, None], fields))
    elif not scalars.keys() & {"pos", "n_envs"} and leading_shape[1] > 1:
        _move_time_axis_first(fields)
    capacity, env_count = _get_first_leaf(fields["actions"]).shape[:2]
    rows = _get_filled_rows(fields, scalars)
    table.is_off_policy_buffer = has_env_axis and "done" in fields and ("pos" in scalars or "truncated" in fields)

    def gather_rows(tree: Any, time_rows: np.ndarray) -> Any:
        return tree_map(lambda leaf: _flatten_leaf(leaf, time_rows, has_env_axis), tree)

    next_observations = {}
    if _shares_observation_array(fields, scalars):
        rows = rows[1:] if len(rows) == capacity else rows  # row `pos` holds the newest next observation
        next_observations["next_observations"] = gather_rows(fields["observations"], (rows + 1) % capacity)
        table.next_obs_overwritten = True
        table.notes.append("It is read as a buffer with optimize_memory_usage=True, whose dones include time limits.")
    if not len(rows):
        raise ValueError("it has no steps")
    for name in fields:
        fields[name] = gather_rows(fields[name], rows)
    fields |= next_observations
    if env_count > 1:
        table.boundaries = np.arange(1, env_count + 1) * len(rows) - 1


def _flatten_leaf(leaf: np.ndarray, time_rows: np.ndarray, has_env_axis: bool) -> np.ndarray:
    """[T, n_envs, ...] to [n_envs * len(time_rows), ...], one env after another."""
    selected = leaf[time_rows[None, :], np.arange(leaf.shape[1])[:, None]]
    # Stable-Baselines3 stores a Discrete value with shape [1].
    is_discrete = has_env_axis and leaf.dtype.kind in "iu" and leaf.shape[2:] == (1,)
    return selected.reshape(leaf.shape[1] * len(time_rows), *(() if is_discrete else leaf.shape[2:]))


def _has_env_axis(fields: dict[str, Any], scalars: dict[str, float]) -> bool:
    names = ("rewards", "done", "terminated", "truncated", "starts", "not_done")
    column = next((_get_first_leaf(fields[name]) for name in names if name in fields), None)
    observations, actions = _get_first_leaf(fields["observations"]), _get_first_leaf(fields["actions"])
    if column is None:
        return actions.shape[1:2] == observations.shape[1:2] == (scalars.get("n_envs"),)
    if column.ndim < 2 or actions.shape[:2] != column.shape[:2]:
        return False
    # A column [N, 1] is also how many programs store the steps of a single env.
    has_single_env_axis = observations.shape[1:2] == (1,) and (actions.ndim > 2 or bool(scalars))
    return column.shape[1] > 1 or has_single_env_axis


def _move_time_axis_first(fields: dict[str, Any]) -> None:
    """Arrays [A, B, ...] may be [T, n_envs] or [episodes, T]. Time is the axis along which observations continue."""
    counts = [0, 0]
    if "next_observations" in fields:
        obs, next_obs = fields["observations"], fields["next_observations"]
        counts = [
            int(compare_rows(_slice_axis(obs, axis, slice(1, None)), _slice_axis(next_obs, axis, slice(-1)), 2).sum())
            for axis in (0, 1)
        ]
    if counts[0] == counts[1]:
        shape = list(_get_first_leaf(fields["actions"]).shape[:2])
        raise ValueError(
            f"its leading axes {shape} are ambiguous: they may be [steps, n_envs] or [episodes, steps]. Add the key "
            f"n_envs={shape[1]} for the former, or save one row for each step"
        )
    if counts[1] > counts[0]:
        fields.update(tree_map(lambda leaf: leaf.swapaxes(0, 1), fields))


def _slice_axis(tree: Any, axis: int, window: slice) -> Any:
    return tree_map(lambda leaf: leaf[(slice(None),) * axis + (window,)], tree)


def compare_rows(first: Any, second: Any, leading_axes: int = 1) -> np.ndarray:
    """Return, over the leading axes, where two nested observations are equal in the dtypes of `first`."""

    def compare_leaves(leaf_a: np.ndarray, leaf_b: np.ndarray) -> Any:
        return (leaf_a == leaf_b.astype(leaf_a.dtype, copy=False)).all(axis=tuple(range(leading_axes, leaf_a.ndim)))

    return np.all([leaf for _, leaf in iterate_leaves(tree_map(compare_leaves, first, second))], axis=0)


def _get_filled_rows(fields: dict[str, Any], scalars: dict[str, float]) -> np.ndarray:
    """Return the written rows of the ring, oldest first."""
    capacity = count_rows(fields["actions"])
    if "pos" not in scalars:
        if "full" in scalars:
            raise ValueError("it has the key full but no pos, so the order of its rows is unknown. Save both")
        _reject_zero_padding(fields)
        return np.arange(capacity)
    if not (scalars["pos"].is_integer() and 0 <= scalars["pos"] <= capacity):
        raise ValueError(f"its pos must be an integer from 0 to {capacity:,}, not {scalars['pos']:g}")
    position = int(scalars["pos"])
    if "full" not in scalars and _count_written_rows(fields) > position + 1:
        raise ValueError(f"it has data after row pos={position:,} but no key full to confirm it. Save both")
    return (position + np.arange(capacity)) % capacity if scalars.get("full") else np.arange(position)


def _shares_observation_array(fields: dict[str, Any], scalars: dict[str, float]) -> bool:
    """With `optimize_memory_usage`, a step's next observation is in the following row, and `timeouts` stays zero."""
    if "next_observations" in fields or "done" not in fields or "pos" not in scalars:
        return False
    if "optimize_memory_usage" in scalars:
        return bool(scalars["optimize_memory_usage"])
    has_timeouts = "truncated" in fields and np.any(fields["truncated"])
    return not has_timeouts and bool(scalars.get("full") or _count_written_rows(fields) > scalars["pos"])


def _count_written_rows(fields: dict[str, Any]) -> int:
    """Return the number of rows up to the last one with a nonzero value in any field."""
    nonzero_rows = (np.flatnonzero(leaf.any(axis=tuple(range(1, leaf.ndim)))) for _, leaf in iterate_leaves(fields))
    return max((int(rows[-1]) + 1 for rows in nonzero_rows if len(rows)), default=0)


def _reject_zero_padding(fields: dict[str, Any]) -> None:
    observations = [leaf for _, leaf in iterate_leaves(fields["observations"])]
    if all((leaf.ndim == 1 and leaf.dtype.kind != "f") or not leaf.any() for leaf in observations):
        return  # zero is an ordinary value of a discrete or constant observation
    row_count, written_count = count_rows(fields["actions"]), _count_written_rows(fields)
    if written_count < row_count - 1:
        raise ValueError(
            f"its last {row_count - written_count:,} rows are all zeros, like the unwritten part of a buffer. Save "
            "the keys pos (the number of written rows) and full too, or only the written rows"
        )


def _get_first_leaf(tree: Any) -> np.ndarray:
    return next(iterate_leaves(tree))[1]
