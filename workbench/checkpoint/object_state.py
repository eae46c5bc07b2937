"""Saves the state of an agent and its stages, and restores it into newly constructed objects.

Each object becomes a node with its `type`. The library's objects store the `state` that their `state_keys` declare.
Any other attribute is a user's, and is stored by name unless its class lists it as `unsaved`.
"""

from __future__ import annotations

import copy
import os
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from inspect import isclass, isfunction, ismethod, ismodule, isroutine
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from workbench.agents import Agent
from workbench.agents.training_state import get_settings
from workbench.checkpoint.codec import RECORDS, CheckpointCodec, is_trained
from workbench.checkpoint.settings import dump_settings, load_setting
from workbench.checkpoint.type_names import describe_type
from workbench.core.array_files import Arrays
from workbench.core.batch import iterate_items
from workbench.core.display import Viewable
from workbench.core.introspection import get_module_name, get_package, list_slots
from workbench.core.plain_data import NotPlainDataError
from workbench.core.state import SHARED_KEYS, Stateful, StateUpdate, Transient, check_keys
from workbench.demos import Demonstrations
from workbench.envs.games import Game, Rules
from workbench.envs.source import EnvSource
from workbench.nets.actions import ActionLayout
from workbench.nets.optimizers import Adam
from workbench.replay import ReplayBuffer
from workbench.replay.files import UnsavableInfoError

Node = dict[str, Any]

_ENVS = (gym.Env, gym.vector.VectorEnv, EnvSource)
_STATELESS = (ActionLayout, torch.device, torch.dtype, np.dtype, os.PathLike, range, slice)
_FIXED = (gym.Space, Demonstrations, Game, Rules)
"""Immutable arguments, which are only compared."""
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    np.random.Generator: (
        lambda rng: rng.bit_generator.state,
        lambda rng, state: setattr(rng.bit_generator, "state", state),
    ),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
}
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}


class MismatchError(Exception):
    """The objects differ from the saved ones in type, shape or keys."""


class Saver:
    def __init__(self, codec: CheckpointCodec) -> None:
        self._codec = codec
        self._paths: dict[int, tuple[Any, str]] = {}
        self.arrays: dict[str, np.ndarray] = {}
        """Those of the replay buffers, which are too large to copy into the codec's block."""
        self.omitted: list[str] = []
        self.functions: list[tuple[Any, str]] = []
        """The functions that were visited, with their paths."""

    def has_saved(self, value: Any) -> bool:
        return id(value) in self._paths

    def save_object(self, value: Any, path: str) -> Node:
        """The node of an object that has to exist before it can be restored."""
        if isinstance(value, Enum):
            return {"type": describe_type(value), "enum": self.save_data(value.value, path)}
        if id(value) in self._paths:
            return {"same": self._paths[id(value)][1]}
        self._paths[id(value)] = (value, path)
        node: Node = {"type": describe_type(value)}
        if isfunction(value) or isinstance(value, partial):
            self.functions.append((value, path))
        if isinstance(value, torch.Tensor):
            return node | {"tensor": self._codec.encode(value.detach()), "trained": value.requires_grad}
        if type(value) in _GENERATORS:
            return node | {"generator": self._codec.encode(_GENERATORS[type(value)][0](value))}
        if _get_state_keys(value) or node["type"].startswith("wb."):
            node["version"] = getattr(value, "state_version", 1)
        if state_keys := _get_state_keys(value):
            node["state"] = self._save_members(value, _read_state(value, state_keys), path)
        if _has_state_dict(value):
            return node | {"state": node.get("state", {}) | {"state_dict": self.save_data(value.state_dict(), path)}}
        if isinstance(value, ReplayBuffer):
            node |= self._save_steps(value, path)
        attributes = _get_members(value, state_keys.values())
        setting_names = get_settings(value) if isinstance(value, Agent) else ()
        settings = {name: attributes.pop(name) for name in list(attributes) if name in setting_names}
        node["attributes"] = _drop_empty_nodes(self._save_members(value, attributes, path))
        if settings:
            dumped = {name: {"json": data} for name, data in dump_settings(value.config_class, settings).items()}
            others = {name: setting for name, setting in settings.items() if name not in dumped}
            node["settings"] = _drop_empty_nodes(self._save_members(value, others, path)) | dumped
        return node

    def _save_members(self, owner: Any, values: dict[str, Any], path: str) -> dict[str, Node]:
        return {name: self.save_member(owner, name, value, f"{path}.{name}") for name, value in values.items()}

    def save_data(self, value: Any, path: str) -> Node:
        """An empty node, and an entry in `omitted`, if the value is not plain data."""
        try:
            return {"data": self._codec.encode(value)}
        except (NotPlainDataError, RecursionError) as error:
            self.omitted.append(f"{path} ({error})")
            return {}

    def save_member(self, owner: Any, name: str, value: Any, path: str) -> Node:
        """The node of the attribute or variable `name` of `owner`: an object, data, or empty."""
        if _is_transient(value):
            return {}
        if name in getattr(owner, "_buffers", ()) or id(value) in self._paths or _is_restored_in_place(value):
            return self.save_object(value, path)
        if isinstance(value, list | tuple | dict):
            items = _get_members(value).values()
            if any(map(_is_restored_in_place, items)) or any(id(item) in self._paths for item in items):
                return self.save_object(value, path)
            if items and all(map(_is_transient, items)):
                return {}
        elif not _is_record(value) and hasattr(value, "__dict__"):
            package = get_package(type(value))
            definition = owner.func if isinstance(owner, partial) else owner if isroutine(owner) else type(owner)
            if package in ("workbench", "__main__", "types") or package == get_package(definition) != "torch":
                with suppress(NotPlainDataError):  # an enum's members are numbers or text
                    return {"data": self._codec.encode(value)}
                return self.save_object(value, path)
        return self.save_data(value, path)

    def _save_steps(self, buffer: ReplayBuffer, path: str) -> Node:
        skipped: list[str] = []
        while True:
            try:
                header, arrays = buffer.contents(skipped)
                break
            except UnsavableInfoError as error:
                skipped.append(error.key)
                self.omitted.append(f"info[{error.key!r}] in {path} (not plain data)")
        prefix = f"buffer{len(self._paths)}."
        self.arrays |= {prefix + name: array for name, array in arrays.items()}
        return {"steps": header, "prefix": prefix}


class Restorer(StateUpdate):
    """`plan_object` compares and decodes, and only `apply` changes anything.

    Args:
        roots: the top-level nodes by path, for objects that were first saved in a part that is not restored.
        optional: names of attributes that only training needs. One that differs goes into `missing` instead.
    """

    def __init__(
        self, codec: CheckpointCodec, file: Arrays, roots: dict[str, Node], optional: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.codec, self._file, self._optional = codec, file, optional
        self._nodes = dict(_walk_nodes(roots))
        self.missing: list[str] = []
        self.objects: dict[str, Any] = {}

    def plan_object(self, node: Node, value: Any, path: str) -> None:
        if "declared_scale" in node:  # from a migration
            self.changes += [] if value is None else [value.use_declared_scale]
            return
        if "same" in node and node["same"] not in self.objects:
            self.objects[node["same"]], node = value, self._nodes[node["same"]]
        if "same" in node:
            if (first := self.objects[node["same"]]) is not value and not _is_fixed(value):
                raise MismatchError(f"{path} was the same object as {node['same']}, and here it is not")
            node = {"type": describe_type(first), "is_reference": True}
        if node["type"] != describe_type(value) or _is_transient(value):
            raise MismatchError(f"{path} was {node['type']:.200}, and here it is {describe_type(value):.200}")
        self.objects[path] = value
        if "is_reference" in node:
            return
        if node.get("version", 1) != (version := getattr(value, "state_version", 1)):
            raise MismatchError(f"{path} has state version {node['version']}, and this release reads {version}")
        if node.get("enum") and (saved := self._decode_enum(node["enum"], value, path)) is not value:
            raise MismatchError(f"{path} was {saved}, and here it is {value}")
        if "tensor" in node:
            self.changes.append(partial(_copy_tensor, value, self.codec.decode(node["tensor"]), node["trained"]))
        if "generator" in node:
            self.changes.append(partial(_GENERATORS[type(value)][1], value, self.codec.decode(node["generator"])))
        # A migrated subclass that was not recognised has all of its state among its attributes.
        state_keys = _get_state_keys(value) if "state" in node or "version" in node else {}
        state = dict(node.get("state", {}))
        if "data" in (state_dict := state.pop("state_dict", {})):
            self.loads.append((value, self.codec.decode(state_dict["data"]), path))
        check_keys([key for key, child in state.items() if child or key in state_keys], state_keys, path, MismatchError)
        self._plan_members(state, _read_state(value, state_keys), value, path, state_keys)
        if "steps" in node:
            buffer = ReplayBuffer.from_contents(self._file.get_section(node["prefix"], node["steps"]))
            self.changes.append(partial(value.take_steps, buffer))
        if unknown := sorted(node.get("settings", {}).keys() - _list_settings(value)):
            raise MismatchError(f"{path} had the settings {unknown}, and here it does not")
        if "attributes" in node and (ismethod(value) or not _is_fixed(value)):  # a file must not write into a module
            nodes = node["attributes"] | node.get("settings", {})
            self._plan_members(nodes, _get_members(value, state_keys.values()), value, path, {})
        if isinstance(value, Agent):
            self.changes.append(value.invalidate_caches)

    def get_type(self, node: Node) -> str:
        return (self._nodes[node["same"]] if "same" in node else node)["type"]

    def _plan_members(
        self, nodes: dict[str, Node], members: dict[str, Any], owner: Any, path: str, attributes: dict[str, str]
    ) -> None:
        """`attributes` has the attribute name for each key of `nodes` that is not one itself."""
        for name, value in members.items():
            needs_node = _is_code(value) or is_trained(value) or isinstance(value, Adam)
            if needs_node and not _is_transient(value) and (not nodes.get(name) or "data" in nodes[name]):
                raise MismatchError(f"{path}.{name} is {describe_type(value)} here, which the saved run did not have")
        for name, node in nodes.items():
            attribute, member = attributes.get(name, name), members.get(name)
            is_skipped = _is_transient(member) and name not in _list_settings(owner)
            if not node or attribute in _list_excluded_names(owner) or is_skipped:
                continue
            is_optimizer = name.endswith("optimizer")
            is_optional = ("optimizer" if is_optimizer else name) in self._optional
            if "data" in node or "json" in node or (node.get("enum") and node["type"] == describe_type(member)):
                saved_value = self._decode_member(node, owner, name, member, f"{path}.{name}")
                self.changes.append(partial(_assign_member, owner, attribute, saved_value))
            elif is_optional and (saved := self.get_type(node)) != describe_type(member):
                self.missing.append(f"{path}.{name} ({saved:.80})")
            elif not (self.missing and is_optimizer):  # it may hold the parameters of a missing loss
                self.plan_object(node, member, f"{path}.{name}")

    def _decode_member(self, node: Node, owner: Any, name: str, current: Any, path: str) -> Any:
        if "json" in node:
            try:
                return load_setting(owner.config_class, name, node["json"])
            except ValueError as error:
                raise MismatchError(f"its setting {error}") from None
        if "enum" in node:
            return self._decode_enum(node["enum"], current, path)
        data = self.codec.decode(node["data"])
        # A member of an `IntEnum` or a `StrEnum` is stored as its number or text.
        members = type(current) if isinstance(current, Enum) and isinstance(data, int | str) else ()
        return next((member for member in members if member == data), data)

    def _decode_enum(self, node: Node, current: Enum, path: str) -> Enum:
        try:
            return type(current)(self.codec.decode(node["data"]))
        except ValueError as error:
            raise MismatchError(f"{path}: {error}") from None


def _drop_empty_nodes(nodes: dict[str, Node]) -> dict[str, Node]:
    return {name: node for name, node in nodes.items() if node}


def _walk_nodes(nodes: dict[str, Node], prefix: str = "") -> Iterator[tuple[str, Node]]:
    for name, node in nodes.items():
        if "type" in node:
            yield prefix + name, node
        for group in ("state", "attributes", "settings"):
            yield from _walk_nodes(node.get(group, {}), f"{prefix}{name}.")


def _get_state_keys(value: Any) -> dict[str, str]:
    """An overridden `state_dict` replaces all but the references to shared objects."""
    state_keys = getattr(type(value), "state_keys", {}) if _derives_from_library(value) else {}
    return {key: name for key, name in state_keys.items() if key in SHARED_KEYS or not _has_state_dict(value)}


def _derives_from_library(value: Any) -> bool:
    return any(get_package(base) == "workbench" for base in type(value).__mro__)


def _read_state(value: Any, state_keys: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(value, name, None) for key, name in state_keys.items()}


def _list_settings(value: Any) -> Collection[str]:
    return value.config_class.model_fields if isinstance(value, Agent) else ()


def _list_excluded_names(value: Any) -> tuple[str, ...]:
    return *getattr(type(value), "unsaved", ()), *(value.storage_attributes if isinstance(value, ReplayBuffer) else ())


def _get_members(value: Any, declared: Collection[str] = ()) -> dict[str, Any]:
    """The items of a container, or the attributes of an object except the `declared` ones."""
    if isinstance(value, list | tuple | dict):
        return {str(key): item for key, item in iterate_items(value)}
    if ismethod(value):
        return {"__self__": value.__self__}
    if _is_fixed(value):
        return {}
    value_type = type(value)
    slots = [name for name in list_slots(value_type) if not name.startswith("__")]
    attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    excluded = {*_list_excluded_names(value), *declared}
    attributes = {name: item for name, item in attributes.items() if name not in excluded}
    if not isinstance(value, nn.Module):
        return attributes
    # The attributes of the library's layers, and the private ones of torch's, are derived from constructor arguments.
    package = "" if isinstance(value, Agent) else get_package(value_type)
    attributes = {name: item for name, item in attributes.items() if name not in _MODULE_INTERNALS}
    if package in ("torch", "workbench"):
        names = [name for name in attributes if name == "training" or (package == "torch" and name[0] != "_")]
        attributes = {name: attributes[name] for name in names}
    registered = {**value._parameters, **value._buffers, **value._modules}
    return {name: item for name, item in registered.items() if item is not None} | attributes


def _is_transient(value: Any) -> bool:
    """Envs are replayed, and a run, its history and its widgets are not part of a stage that holds them."""
    if isinstance(value, Viewable):
        return not isinstance(value, ReplayBuffer | Demonstrations)
    is_widget = get_module_name(type(value)).startswith(("workbench.widgets", "ipywidgets"))
    return is_widget or isinstance(value, (*_ENVS, *_STATELESS, Transient))


def _is_record(value: Any) -> bool:
    return type(value) in RECORDS.values()


def _is_code(value: Any) -> bool:
    return callable(value) and not _is_record(value)


def _is_fixed(value: Any) -> bool:
    return isinstance(value, (*_FIXED, partial, Enum)) or isroutine(value) or isclass(value) or ismodule(value)


def _has_state_dict(value: Any) -> bool:
    has_both = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    is_declared = has_both and type(value).state_dict in (Stateful.state_dict, ReplayBuffer.state_dict)
    return has_both and not is_declared and not isinstance(value, nn.Module)


def _is_restored_in_place(value: Any) -> bool:
    return isinstance(value, (*_FIXED, Stateful)) or ismodule(value) or _is_code(value) or has_own_state(value)


def has_own_state(value: Any) -> bool:
    """Whether `value` is a generator, a parameter, or an object with `state_dict` other than an `nn.Module`."""
    return isinstance(value, tuple(_GENERATORS)) or is_trained(value) or _has_state_dict(value)


def _copy_tensor(tensor: torch.Tensor, values: Any, trained: bool) -> None:
    tensor.detach().copy_(torch.as_tensor(values))
    tensor.requires_grad_(trained)


def _assign_member(owner: Any, name: str, value: Any) -> None:
    """Bypasses `__setattr__`, since a setter's side effects were saved too."""
    if isinstance(owner, tuple):
        return
    if isinstance(owner, list | dict):
        keys = {str(key): key for key, _ in iterate_items(owner)}
        owner[keys.get(name, name)] = value
    elif name in (attributes := getattr(owner, "__dict__", {})) or not hasattr(type(owner), "__slots__"):
        if isinstance(old := attributes.get(name), dict) and type(value) is dict:  # a Counter stays one
            value, items = copy.copy(old), value
            value.clear()
            value.update(items)
        attributes[name] = value
    else:
        object.__setattr__(owner, name, value)
