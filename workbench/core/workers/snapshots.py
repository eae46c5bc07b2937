"""The state of the sweep's process that a worker must reproduce to train with the notebook's code.

A worker imports the user's modules from disk, and then replaces each global that differs from the notebook's. Modules,
registered ids and environment variables are sent only once a worker has requested them.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from workbench.core.fingerprint import fingerprint
from workbench.core.introspection import get_module_name, is_installed
from workbench.core.workers.dependencies import compute_value_digest, get_module_globals
from workbench.core.workers.payloads import pack_global

Request = tuple[str, str]
"""A category of state ("modules", "env_ids" or "variables") and its key."""
Patch = tuple[str, str, Any]
"""A library's module, the dotted name of an attribute in it, and the attribute's value in the notebook."""
_PATCHABLE_MODULES = re.compile(r"(workbench(?!\.studies)|gymnasium|torch\.nn|torch\.optim)\b")


class PackedValue(NamedTuple):
    digest: str
    payload: bytes | None
    """None if the value cannot be pickled."""
    error: str = ""


class Snapshot:
    def __init__(self) -> None:
        self.working_directory = os.getcwd()
        self.import_paths = [os.path.abspath(path) for path in sys.path]
        self.variable_digests = {name: fingerprint(value) for name, value in os.environ.items()}
        self.available = {("modules", name) for name in list(sys.modules) if not is_installed(name)}
        self.available |= {("env_ids", remove_version(env_id)) for env_id in gym.registry}
        self.values: dict[Request, Any] = {}
        """A `PackedValue` by name for a module or an unversioned env id, and the value of a variable."""

    def add_values(self, requests: Iterable[Request]) -> None:
        for category, key in set(requests) - self.values.keys():
            if category == "modules":
                self.values[category, key] = _pack_module(sys.modules[key])
            elif category == "env_ids":
                specs = {env_id: spec for env_id, spec in gym.registry.items() if remove_version(env_id) == key}
                self.values[category, key] = {env_id: _pack_value(spec) for env_id, spec in specs.items()}
            else:
                self.values[category, key] = os.environ.get(key)


def remove_version(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def find_patches() -> list[Patch]:
    """The user's functions that were assigned to modules and classes of workbench, Gymnasium and torch."""
    names = sorted(name for name in list(sys.modules) if _PATCHABLE_MODULES.match(name) and is_installed(name))
    return [
        (module_name, name, value)
        for module_name in names
        for name, value in _iterate_attributes(module_name)
        if type(value) is FunctionType and _is_user_module(get_module_name(value))
    ]


def find_env_constants(env: Any) -> list[Patch]:
    """The numeric constants in the module of an installed env, such as `lunar_lander.MAIN_ENGINE_POWER`."""
    if not is_installed(module_name := get_module_name(type(env.unwrapped))):
        return []
    values = vars(sys.modules[module_name]).items()
    return [(module_name, name, value) for name, value in values if name.isupper() and type(value) in (int, float)]


def _is_user_module(name: str) -> bool:
    return name == "__main__" or (name in sys.modules and not is_installed(name))


def _iterate_attributes(module_name: str) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(sys.modules[module_name], "__dict__", {}).copy().items():
        yield name, value
        if issubclass(type(value), type) and get_module_name(value) == module_name:
            yield from ((f"{name}.{member_name}", member) for member_name, member in vars(value).items())


def _pack_module(module: ModuleType) -> dict[str, PackedValue]:
    """Functions and classes come first, since other globals refer to them by name."""
    values = get_module_globals(module)
    definitions = {
        name: _pack_value(value, is_definition=True)
        for name, value in values.items()
        if issubclass(type(value), type | FunctionType)
        and (value.__module__, value.__qualname__) == (module.__name__, name)
    }
    return definitions | {name: _pack_value(value) for name, value in values.items() if name not in definitions}


def _pack_value(value: Any, is_definition: bool = False) -> PackedValue:
    digest = compute_value_digest(value)
    try:
        return PackedValue(digest, pack_global(value, is_definition=is_definition))
    except Exception as error:  # it matters only if the run reads this value and the worker's own differs
        return PackedValue(digest, None, str(error))
