"""Validates what `reset` and `step` return, and converts it to NumPy arrays and dicts.

Each field is converted for all N envs at once. Single values are inspected only if that does not give the expected
dtype and shape.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.core.spaces import (
    convert_numbers,
    convert_tensors,
    describe_value,
    flatten_mask,
    get_parts,
    map_parts,
    stack_members,
)

STEP_OBS, RESET_OBS = "env.step()'s obs", "env.reset()'s obs"
_SIGNATURES = {
    "step": "env.step(action) must return (obs, reward, terminated, truncated, info)",
    "reset": "env.reset(seed=None, options=None) must return (obs, info)",
}
_OLD_API = "An env written for the Gym API before 0.26 has to be updated to Gymnasium's."
_PLAIN_TYPES = frozenset({int, float, bool, str, type(None), np.ndarray, *np.sctypeDict.values()})
NUMBER_TYPES = frozenset({float, int, np.float32, np.float64, np.int32, np.int64})
FINAL_KEYS = ("final_obs", "final_info")
_BOOL, _FLOAT64 = np.dtype(bool), np.dtype(np.float64)


def call_reset(reset: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Any, Any]:
    try:
        result = reset(**arguments)
    except (ValueError, TypeError) as error:
        _raise_if_api_error(error, "reset")
        raise
    if type(result) is tuple and len(result) == 2 and type(result[1]) is dict:
        return result
    # A pair without a dict is an observation of the old API's, from a `Tuple` space.
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | list)):
        raise TypeError(f"{_SIGNATURES['reset']} with a dict as info, got {describe_value(result)}. {_OLD_API}")
    return result[0], result[1]


def call_step(step: Callable[[Any], Any], action: Any) -> Sequence[Any]:
    try:
        result = step(action)
    except (ValueError, TypeError) as error:
        _raise_if_api_error(error, "step")
        raise
    return result if type(result) is tuple and len(result) == 5 else _require_step_result(result)


def step_envs(envs: Sequence[Any], actions: Sequence[Any]) -> Sequence[Any]:
    """Step N plain envs. Returns the five fields, each a tuple of N values."""
    try:
        results = [env.step(action) for env, action in zip(envs, actions, strict=True)]
    except (ValueError, TypeError) as error:
        _raise_if_api_error(error, "step")
        raise
    try:
        obs, reward, terminated, truncated, info = zip(*results, strict=True)
    except (ValueError, TypeError):
        for result in results:
            _require_step_result(result)
        raise
    return obs, reward, terminated, truncated, info


def _require_step_result(result: Any) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise TypeError(f"{_SIGNATURES['step']}, got {describe_value(result)}. {_OLD_API}") from None
    return result


def _raise_if_api_error(error: Exception, method: str) -> None:
    """Raise TypeError if `error` comes from the old Gym API, as when a wrapper fails to unpack the inner result."""
    source_line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    failed_to_unpack = "unpack" in str(error) and (f".{method}(" in source_line or "info = result" in source_line)
    if failed_to_unpack or f"{method}() got an unexpected keyword argument" in str(error):
        raise TypeError(f"{_SIGNATURES[method]}, but calling it failed: {error}. {_OLD_API}") from error


def convert_signals(reward: Any, terminated: Any, truncated: Any, count: int) -> tuple[np.ndarray, ...]:
    """The rewards as float64 [N] and both flags as bool [N], in new arrays."""
    if type(reward) is np.ndarray or (type(reward) is tuple and type(reward[0]) in NUMBER_TYPES):
        try:
            rewards, terminations, truncations = np.array(reward), np.array(terminated), np.array(truncated)
            has_shape = rewards.shape == terminations.shape == truncations.shape == (count,)
            if has_shape and terminations.dtype is truncations.dtype is _BOOL and rewards.dtype.kind in "fi":
                return rewards.astype(_FLOAT64, copy=False), terminations, truncations
        except (ValueError, TypeError, RuntimeError):
            pass
    return (
        convert_scalars(reward, count, "reward"),
        convert_scalars(terminated, count, "terminated", _BOOL),
        convert_scalars(truncated, count, "truncated", _BOOL),
    )


def convert_scalars(values: Any, count: int, name: str, dtype: np.dtype = _FLOAT64) -> np.ndarray:
    """[N] from N values, each a number or an array, list or tensor of one element."""
    array = convert_numbers(values)
    if array is not None and array.shape == (count,) and (dtype is not _BOOL or np.array_equal(array, array != 0)):
        return array.astype(dtype, copy=False)
    rows = split_rows(values, count, f"env.step()'s {name}")
    return np.array([convert_scalar(row, name, dtype) for row in rows], dtype)


def convert_scalar(value: Any, name: str, dtype: np.dtype = _FLOAT64) -> Any:
    """A Python float or bool from one env's reward or flag."""
    array = convert_numbers(value)
    if array is None or array.size != 1 or (dtype is _BOOL and array.item() not in (0, 1)):
        expected = "one bool" if dtype is _BOOL else "one number"
        raise ValueError(f"env.step()'s {name} must be {expected}, got {describe_value(value)}")
    return array.astype(dtype).item()


def convert_flag(value: Any, name: str) -> bool:
    return value if type(value) is bool else convert_scalar(value, name, _BOOL)


def split_rows(values: Any, count: int, name: str) -> Any:
    """Return a vector env's `values`, after checking that they have `count` rows."""
    if type(values) is np.ndarray and values.shape[:1] == (count,):
        return values
    values = convert_tensors(values)
    if not (isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0) or len(values) != count:
        raise ValueError(f"{name} must have one row for each of the {count} envs, got {describe_value(values)}")
    return values


def convert_batch(space: Any, batch: Any, name: str, count: int) -> Any:
    """A copy of a vector env's observations [N, ...], in the form that `stack_members` gives."""
    if space.shape is None:
        return map_parts(space, partial(convert_batch, count=count), get_parts(space, batch, name), name)
    return stack_members(space, split_rows(batch, count, name), name)


def convert_infos(infos: Sequence[Any], action_space: Any, choice_count: int, method: str) -> list[dict[str, Any]]:
    """N dicts without tensors, in which an `action_mask` is flat [A]. The env's own dicts are not changed."""
    for info in infos:
        if type(info) is not dict or (
            info and ("action_mask" in info or not _PLAIN_TYPES.issuperset(map(type, info.values())))
        ):
            return [convert_info(info, action_space, choice_count, method) for info in infos]
    return list(infos)


def convert_info(info: Any, action_space: Any, choice_count: int, method: str) -> dict[str, Any]:
    if type(info) is not dict:
        if not isinstance(info, Mapping):
            raise TypeError(f"env.{method}()'s info must be a dict, got {describe_value(info)}")
        info = dict(info)
    if not _PLAIN_TYPES.issuperset(map(type, info.values())):
        info = convert_tensors(info)
    if choice_count and "action_mask" in info:
        info = info.copy()
        return add_mask(info, info.pop("action_mask"), action_space, choice_count, 'info["action_mask"]')
    return info


def add_mask(info: dict[str, Any], mask: Any, action_space: Any, choice_count: int, name: str) -> dict[str, Any]:
    """A copy of `info` whose flat `action_mask` [A] also excludes what `mask` does."""
    if mask is None:
        return info
    legal = _convert_mask(mask, action_space, choice_count, name)
    return {**info, "action_mask": legal & info["action_mask"] if "action_mask" in info else legal}


def convert_masks(masks: Any, action_space: Any, choice_count: int, name: str) -> np.ndarray:
    """The masks of N envs as booleans [N, A]. None allows all actions."""
    if type(masks) is np.ndarray and masks.dtype != object and masks.size == len(masks) * choice_count:
        return flatten_mask(action_space, masks, name).reshape(-1, choice_count)
    return np.array([_convert_mask(mask, action_space, choice_count, name) for mask in masks])


def _convert_mask(mask: Any, action_space: Any, choice_count: int, name: str) -> np.ndarray:
    legal = flatten_mask(action_space, mask, name)
    if len(legal) != choice_count:
        raise ValueError(f"{name} has {len(legal)} entries, but there are {choice_count} choices in {action_space}")
    return legal


def get_final_steps(space: Any, info: Any, indices: list[int], count: int) -> tuple[Any, Any]:
    """The last observations [K, ...] of the envs `indices`, and all N last infos, from a same-step reset's info."""
    name = 'info["final_obs"]'
    if isinstance(info, list):
        info = {key: [row.get(key) for row in info] for key in FINAL_KEYS}
    if "final_obs" not in info:
        raise ValueError(f"In same-step autoreset mode, env.step() must return {name}, got the keys {list(info)}")
    observations, infos = split_rows(info["final_obs"], count, name), info.get("final_info", {})
    is_numeric = type(observations) is np.ndarray and observations.dtype != object
    obs = stack_members(space, observations[indices] if is_numeric else [observations[row] for row in indices], name)
    return obs, infos if isinstance(infos, Mapping) else [row or {} for row in infos]
