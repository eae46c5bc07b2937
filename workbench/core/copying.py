"""Deep copies of objects that hold envs. `copy.deepcopy` constructs a new `EzPickle` env, without its state."""

import copy
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

_ATOMIC_TYPES = frozenset({int, float, bool, str, bytes, type(None), FunctionType})
_RENDERER_CLASSES = frozenset({"Clock", "OffScreenViewer", "WindowViewer"})
_RENDERER_PACKAGES = ("pygame", "gymnasium.")


def choose_copy_function(example: Any) -> Callable[[Any], Any]:
    """`copy_state` if `example` needs it, or else the faster `copy.deepcopy`."""
    memo: dict[int, Any] = {}
    return copy_state if _find_envs(example, memo) or memo else copy.deepcopy


def copy_state(value: Any, replacements: dict[int, Any] | None = None, *, will_reset: bool = False) -> Any:
    """A deep copy of `value` in which every env has the state of its original.

    Args:
        replacements: objects to use as the copies of the objects with these ids.
        will_reset: whether the envs are reset before use. If so, an attribute that cannot be copied, such as a Box2D
            world, is taken from a newly constructed env. If not, it raises `TypeError`.
    """
    memo = dict(replacements or {})
    envs = _find_envs(value, memo)
    for env in envs:
        memo[id(env)] = object.__new__(type(env))
    for env in envs:
        _copy_attributes(env, memo, will_reset)
    return copy.deepcopy(value, memo)


def _find_envs(root: Any, memo: dict[int, Any]) -> list[Any]:
    """Return the `EzPickle` objects reachable from `root`. Add shared and omitted objects to `memo`."""
    envs, visited, stack = [], set(), [root]
    while stack:
        value = stack.pop()
        value_type = type(value)
        if value_type in _ATOMIC_TYPES or id(value) in visited or id(value) in memo or isinstance(value, type):
            continue
        visited.add(id(value))
        if isinstance(value, ModuleType):
            memo[id(value)] = value
        elif _is_renderer(value):
            memo[id(value)] = None  # envs create these when they first render
        elif isinstance(value, dict):
            if value and all(map(_is_renderer, value.values())):
                memo[id(value)] = {}
            stack.extend(value.values())
        elif isinstance(value, list | tuple | set):
            stack.extend(value)
        elif isinstance(value, np.ndarray):
            stack.extend(value.flat if value.dtype == object else ())
        elif isinstance(value, MethodType):
            stack.append(value.__self__)
        elif not hasattr(value_type, "__deepcopy__"):
            if isinstance(value, EzPickle) and value_type.__getstate__ is EzPickle.__getstate__:
                envs.append(value)
            stack.extend(getattr(value, "__dict__", {}).values())
    return envs


def _is_renderer(value: Any) -> bool:
    return type(value).__name__ in _RENDERER_CLASSES and type(value).__module__.startswith(_RENDERER_PACKAGES)


def _copy_attributes(env: Any, memo: dict[int, Any], will_reset: bool) -> None:
    attributes, failures = vars(memo[id(env)]), {}
    for name, value in vars(env).items():
        memo_size = len(memo)
        try:
            attributes[name] = copy.deepcopy(value, memo)
        except (TypeError, ValueError, RuntimeError) as error:
            failures[name] = error
            while len(memo) > memo_size:  # partly copied objects
                memo.popitem()
    if not failures:
        return
    is_atari = failures.keys() == {"ale"}
    if not (will_reset or is_atari):
        name = next(iter(failures))
        raise TypeError(f"The state of {type(env).__name__} cannot be copied: attribute {name!r}: {failures[name]}")
    # Constructed in place, so that a handle that calls back into its env reaches the copy.
    copied = attributes.copy()
    type(env).__init__(memo[id(env)], *env._ezpickle_args, **env._ezpickle_kwargs)
    attributes.update(copied)
    if is_atari:
        attributes["ale"].restoreState(env.ale.cloneState(include_rng=True))
