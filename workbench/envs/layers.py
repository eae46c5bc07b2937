"""Traverses wrappers and the members of vector envs."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv


def iterate_layers(env: Any) -> Iterator[Any]:
    """Yield the layers from the outermost wrapper inwards, through the first member of a vector env."""
    yield env
    if env is not env.unwrapped:
        yield from iterate_layers(env.env)
    elif hasattr(env, "env_fns"):
        yield from iterate_layers(env.envs[0] if hasattr(env, "envs") else env.env_fns[0]())


def iterate_wrappers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of `env`, excluding those of a vector env's members."""
    return takewhile(lambda layer: layer is not env.unwrapped, iterate_layers(env))


def list_members(env: Any) -> list[Any]:
    """Return the members of a synchronous vector env, or else `[env]`."""
    return getattr(env.unwrapped, "envs", [env])


def get_member_factories(env: Any) -> Sequence[Callable[[], Any]]:
    """Return the member factories of an unwrapped vector env, whose members are equivalent to it."""
    return getattr(env, "env_fns", ()) if env is env.unwrapped else ()


def list_layers(env: Any) -> list[Any]:
    """The env's own wrappers, from the outermost, and then the unwrapped env."""
    return [*iterate_wrappers(env), env.unwrapped]


def map_members(env: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    """`function(member, *args)` for each member of a sync or async vector env, in the member's own process."""
    base = env.unwrapped
    if isinstance(base, AsyncVectorEnv):
        base.set_attr("_apply_function_installer", _ApplyFunctionInstaller())
        return list(base.call("_apply_function", function, *args))
    return [function(member, *args) for member in getattr(base, "envs", ()) if isinstance(member, gym.Env)]


def map_envs(env: Any, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """`function(target, *row)` for the vector env `env` and then for each member, in the member's own process."""
    targets, workers = [env, *getattr(env.unwrapped, "envs", ())], getattr(env.unwrapped, "processes", [])
    rows = list(zip(*columns, strict=True)) if columns else [()] * (len(targets) + len(workers))
    results = [function(target, *row) for target, row in zip(targets, rows, strict=False)]
    if workers:
        rows_by_pid = {worker.pid: row for worker, row in zip(workers, rows[1:], strict=True)}
        results += map_members(env, _call_with_own_row, function, rows_by_pid)
    return results


def get_generator_state(env: gym.Env[Any, Any]) -> Any:
    """None for an env that has put something else in place of Gymnasium's `np_random`."""
    return rng.bit_generator.state if isinstance(rng := env.np_random, np.random.Generator) else None


def set_generator_state(env: gym.Env[Any, Any], state: Any) -> None:
    if state is not None:
        env.np_random.bit_generator.state = state


def _call_with_own_row(env: Any, function: Callable[..., Any], rows_by_pid: dict[int, tuple[Any, ...]]) -> Any:
    return function(env, *rows_by_pid[os.getpid()])


def _apply_function(env: Any, function: Callable[..., Any], *args: Any) -> Any:
    return function(env, *args)


class _ApplyFunctionInstaller:
    """Adds a method to `gym.Env` in the worker that unpickles it: `AsyncVectorEnv.call` reaches only methods."""

    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, (gym.Env, "_apply_function", _apply_function)
