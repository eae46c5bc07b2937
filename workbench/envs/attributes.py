"""Reads and writes the attributes of one env and its wrappers. Each function can run in an async env's worker."""

from __future__ import annotations

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import xxhash

from workbench.core.fingerprint import fingerprint
from workbench.core.introspection import get_module_name
from workbench.core.spaces import convert_tensors
from workbench.envs.layers import list_layers

_ENGINES = ("mujoco", "Box2D", "pygame")
"""Their objects hold timers and pointers, so their state is verified only through observations."""
_EPISODE_RECORDERS = (gym.wrappers.RecordEpisodeStatistics, gym.wrappers.vector.RecordEpisodeStatistics)
_EPISODE_COUNTERS = ("episode_returns", "episode_lengths", "episode_count", "prev_dones")
_STATELESS_LAYERS = (
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.OrderEnforcing,
    gym.vector.SyncVectorEnv,
    gym.vector.AsyncVectorEnv,
    *_EPISODE_RECORDERS,
)
_NOT_STATE: tuple[str, ...] = ("env", "spec", "_cached_spec", "_np_random_seed", "mujoco_renderer")
_NOT_STATE += ("action_space", "_action_space", "observation_space", "_observation_space")
_NOT_STATE += ("single_action_space", "_single_action_space", "single_observation_space", "_single_observation_space")
_NOT_STATE += ("step", "reset")  # shadowed on the instance by `TaskMonitor` and `EnvAdapter`
_SCALARS = (type(None), bool, int, float, np.number, np.bool_)
_CONTAINERS = (list, tuple, set, deque, dict)
_MAX_DEPTH, _MAX_VALUE_BYTES = 3, 1 << 22


def hash_attributes(env: Any) -> dict[str, str | None]:
    """Return a process-independent digest of each attribute, or None for one that cannot be inspected."""
    digests: dict[str, str | None] = {}
    for label, layer, name in _iterate_attributes(env):
        digests[label] = None
        with suppress(Exception):
            digests[label] = fingerprint(vars(layer)[name], code=False, ignoring=_ENGINES)
    return digests


def has_engine_state(env: Any) -> bool:
    return any(
        get_module_name(type(vars(layer)[name])).startswith(_ENGINES) for _, layer, name in _iterate_attributes(env)
    )


def hash_values(env: Any) -> dict[str, int | None]:
    """Return a fast digest of each data value by label: the `baseline` argument below, valid in this process."""
    return {label: _hash_value(getattr(owner, name)) for label, owner, name in _iterate_values(env)}


def read_values(env: Any, baseline: dict[str, int | None]) -> dict[str, dict[str, Any]]:
    """The plain values that have `changed` since `baseline`, and the `unchanged` scalars."""
    values: dict[str, dict[str, Any]] = {"changed": {}, "unchanged": {}}
    for label, owner, name in _iterate_values(env):
        digest = _hash_value(value := getattr(owner, name))
        if digest is not None and digest != baseline.get(label) and _is_plain(value):
            values["changed"][label] = value
        elif isinstance(value, _SCALARS):
            values["unchanged"][label] = value
    return values


def write_values(env: Any, baseline: dict[str, int | None], values: dict[str, dict[str, Any]], revert: bool) -> None:
    """Apply `values` from `read_values`. A value that neither env has changed stays as `env` was constructed.

    Args:
        revert: also overwrite the values that `env` has changed since `baseline`, which may be handles.
    """
    pending, entries = dict(values["changed"]), list(_iterate_values(env))
    viewed = {id(value.base) for _, owner, name in entries if type(value := getattr(owner, name)) is np.ndarray}
    for label, owner, name in entries:
        is_unchanged = _hash_value(getattr(owner, name)) == baseline.get(label)
        if label in pending and (revert or is_unchanged):
            _assign_value(owner, name, pending.pop(label), viewed)
        elif label in values["unchanged"] and revert and not is_unchanged:
            _assign_value(owner, name, values["unchanged"][label], viewed)
    for depth, layer in enumerate(_list_stateful_layers(env)):  # attributes that were added during the run
        for label, value in pending.items():
            name = label.partition(".")[2].partition(" ")[0]
            if name.isidentifier() and label == _format_label(layer, name, depth):
                vars(layer).setdefault(name, value)


def revert_values(env: Any, values: dict[str, dict[str, Any]], baseline: dict[str, int | None]) -> None:
    """Undo the changes since `read_values(env, {})` returned `values` and `hash_values` returned `baseline`."""
    write_values(env, {}, values, revert=True)
    for label, layer, name in list(_iterate_attributes(env)):
        if label not in baseline and _is_plain(vars(layer)[name]):
            del vars(layer)[name]


def read_episode_counters(env: Any) -> list[dict[str, Any]]:
    """Those of `RecordEpisodeStatistics`. Its other attributes hold times, so they cannot be verified."""
    recorders = (vars(layer) for layer in list_layers(env) if isinstance(layer, _EPISODE_RECORDERS))
    return [{name: recorder[name] for name in _EPISODE_COUNTERS if name in recorder} for recorder in recorders]


def write_episode_counters(env: Any, saved: list[dict[str, Any]]) -> None:
    recorders = (vars(layer) for layer in list_layers(env) if isinstance(layer, _EPISODE_RECORDERS))
    for recorder, counters in zip(recorders, saved, strict=True):
        recorder.update(counters)


@contextmanager
def freeze_statistics(env: Any) -> Iterator[None]:
    layers = [layer for layer in list_layers(env) if vars(layer).get("_update_running_mean")]
    for layer in layers:
        layer.update_running_mean = False
    try:
        yield
    finally:
        for layer in layers:
            layer.update_running_mean = True


def read_statistics(env: Any) -> list[dict[str, Any]]:
    """The running statistics of normalising wrappers, from the outermost."""
    return [dict(vars(statistics)) for statistics in _list_statistics(env)]


def write_statistics(env: Any, saved: list[dict[str, Any]]) -> None:
    for statistics, values in zip(_list_statistics(env), saved, strict=False):
        vars(statistics).update(values)


def _list_statistics(env: Any) -> list[Any]:
    return [
        vars(layer)[name] for layer in list_layers(env) for name in ("obs_rms", "return_rms") if name in vars(layer)
    ]


def _list_stateful_layers(env: Any) -> list[Any]:
    return [layer for layer in list_layers(env) if not isinstance(layer, _STATELESS_LAYERS)]


def _format_label(layer: Any, name: str, depth: int) -> str:
    return f"{type(layer).__name__}.{name}" + f" (layer {depth})" * bool(depth)


def _iterate_attributes(env: Any) -> Iterator[tuple[str, Any, str]]:
    for depth, layer in enumerate(_list_stateful_layers(env)):
        # A vectorised transform's `wrapper` is stateless, but holds spaces with unseeded generators.
        skipped = ("wrapper",) if isinstance(layer, gym.vector.VectorWrapper) else ()
        for name in sorted(vars(layer).keys() - {*_NOT_STATE, *skipped}):
            yield _format_label(layer, name, depth), layer, name


def _iterate_values(env: Any) -> Iterator[tuple[str, Any, str]]:
    """The label, owner and name of each data value, also inside generators and objects such as a config."""
    queue = deque((*attribute, 0) for attribute in _iterate_attributes(env))
    while queue:
        label, owner, name, depth = queue.popleft()
        value = getattr(owner, name)
        if isinstance(value, (*_SCALARS, *_CONTAINERS, str, np.ndarray)) or _is_constant_tensor(value):
            yield label, owner, name
        elif isinstance(value, np.random.Generator):
            yield f"{label}/state", value.bit_generator, "state"
        elif isinstance(value, random.Random):
            yield f"{label}/state", _GeneratorState(value.getstate, value.setstate), "state"
        elif isinstance(value, np.random.RandomState):  # the legacy format exists only for MT19937
            yield f"{label}/state", _GeneratorState(partial(value.get_state, legacy=False), value.set_state), "state"
        elif _is_torch_instance(value, "Generator"):
            yield f"{label}/state", _GeneratorState(value.get_state, value.set_state), "state"
        elif depth < _MAX_DEPTH and _is_data_object(value):
            queue.extend((f"{label}/{inner}", value, inner, depth + 1) for inner in vars(value))


class _GeneratorState:
    """Exposes a generator's state as an attribute."""

    def __init__(self, get_state: Callable[[], Any], set_state: Callable[[Any], Any]) -> None:
        self._get_state, self._set_state = get_state, set_state

    state = property(lambda self: self._get_state(), lambda self, state: self._set_state(state))


def _is_torch_instance(value: Any, class_name: str) -> bool:
    """Does not import torch, which would slow the start of an async env's worker."""
    return type(value) is getattr(sys.modules.get("torch"), class_name, None)


def _is_constant_tensor(value: Any) -> bool:
    return _is_torch_instance(value, "Tensor") and not value.requires_grad


def _is_data_object(value: Any) -> bool:
    is_library = get_module_name(type(value)).startswith((*_ENGINES, "builtins", "logging", "torch", "workbench"))
    is_code = callable(value) or isinstance(value, gym.Space | gym.Env | gym.vector.VectorEnv)
    return hasattr(value, "__dict__") and not (is_library or is_code)


def _hash_value(value: Any) -> int | None:
    """None for a value that is too large to store or cannot be serialised."""
    if _is_constant_tensor(value):  # its pickle holds an address
        return _hash_value(convert_tensors(value)) if value.nbytes <= _MAX_VALUE_BYTES else None
    if isinstance(value, Sized) and sys.getsizeof(value) > _MAX_VALUE_BYTES:
        return None
    buffers: list[pickle.PickleBuffer] = []  # so that a large array is not copied
    with suppress(Exception):
        chunks = [memoryview(pickle.dumps(value, 5, buffer_callback=buffers.append)), *(view.raw() for view in buffers)]
        if sum(map(len, chunks)) <= _MAX_VALUE_BYTES:
            return xxhash.xxh64_intdigest(b"".join(chunks))
    return None


def _is_plain(value: Any) -> bool:
    if type(value) in _CONTAINERS:
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in (*_SCALARS, str) or _is_constant_tensor(value)


def _assign_value(owner: Any, name: str, value: Any, viewed: set[int]) -> None:
    """Set `owner.name` to `value`. A view, or an array whose id is in `viewed`, is written in place to keep aliases."""
    current = getattr(owner, name)
    is_same_layout = type(current) is type(value) is np.ndarray and (current.shape, current.dtype) == (
        value.shape,
        value.dtype,
    )
    if is_same_layout and current.flags.writeable and (current.base is not None or id(current) in viewed):
        current[...] = value
    else:
        object.__setattr__(owner, name, value)
