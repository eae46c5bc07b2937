"""Imports the code that `module:name` refers to. Only text from the command line may get here."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import gymnasium as gym

from workbench.algorithms.algorithm import Algorithm
from workbench.algorithms.parsing import PATH_SETTINGS, get_setting_type, parse_setting, split_values
from workbench.algorithms.registry import ALGORITHMS, BUILT_IN, get_algorithm
from workbench.core.checks import suggest_name

LIST_SETTINGS = ("stages", "reward_signals")
_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def import_algorithm(text: str) -> Algorithm:
    """`text` is a registered name, or `module:Name` for an `Algorithm` or a name that the module registers."""
    module_name, colon, name = text.strip().rpartition(":")
    if not colon:
        return get_algorithm(name)
    module = _import_user_module(module_name)
    if isinstance(value := getattr(module, name, None), Algorithm):
        return value
    if name.lower() in ALGORITHMS:
        return ALGORITHMS[name.lower()]
    names = [key for key, value in vars(module).items() if isinstance(value, Algorithm)]
    names += [key for key, algorithm in ALGORITHMS.items() if algorithm not in BUILT_IN]
    raise ValueError(
        f"algorithm={text!r}: {module_name} has no wb.Algorithm called {name!r}, and registers none. "
        f"It has: {', '.join(names) or 'none'}"
    )


def import_env(text: str | None) -> Any:
    """In `module:Name`, the name is an id that the module registers, or else its class or function."""
    module_name, colon, name = (text or "").partition(":")
    if not colon:
        return text
    value = getattr(_import_user_module(module_name), name, None)
    registered = {spec.name for spec in gym.registry.values() if not str(spec.entry_point).startswith("gymnasium.")}
    return value if callable(value) and name not in registered else text


def parse_flag(name: str, text: str, algorithms: Collection[Algorithm]) -> Any:
    """`parse_setting`, but `module:name` is imported. Each of `LIST_SETTINGS` takes several items or lists."""
    if not refers_to_code(name, text, algorithms):
        return parse_setting(name, text, algorithms)
    if name not in LIST_SETTINGS:
        return _import_function(name, text.strip())
    values = [_import_function(name, reference) for reference in split_values(text)]
    return [stage for value in values for stage in (value if isinstance(value, list | tuple) else [value])]


def refers_to_code(name: str, raw: Any, algorithms: Collection[Algorithm]) -> bool:
    """False for a setting that takes strings, such as `device`."""
    if name in PATH_SETTINGS:
        return False
    if any(name in algorithm.code_settings for algorithm in algorithms):
        return True
    setting_type = get_setting_type(name, algorithms)
    takes_text = setting_type.is_text or setting_type.accepts(str) or setting_type.accepts(Literal)
    return not takes_text and isinstance(raw, str) and _REFERENCE.fullmatch(raw.strip()) is not None


def _import_function(setting: str, reference: str) -> Any:
    if not _REFERENCE.fullmatch(reference):
        raise ValueError(f"{setting}={reference!r:.80}: expected module:name")
    module_name, _, path = reference.partition(":")
    value: Any = _import_user_module(module_name)
    for name in path.split("."):
        if not hasattr(value, name):
            raise ValueError(f"{setting}={reference!r}: there is no {name!r}.{suggest_name(name, dir(value))}")
        value = getattr(value, name)
    return value


def _import_user_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # as with `python -m workbench`
        sys.path.append(os.getcwd())
    if name.endswith(".py"):
        raise ValueError(f"{name!r} is a file name; write the module's name, without .py")
    return import_module(name)
