"""The inputs that a run read besides its job, as digests, and the check that they are unchanged."""

from __future__ import annotations

import ast
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import xxhash

from workbench.core.fingerprint import fingerprint

Dependencies = dict[str, dict[str, str | None]]
"""For each category, such as "files", the digest of each input by its key. None means that the input does not exist."""
ALL_GLOBALS = "*"
"""In place of a global's name: the list of the module's names."""


def compute_value_digest(value: Any) -> str:
    """The digest of a module global or an `EnvSpec`. The globals that its functions read are separate dependencies."""
    try:
        return fingerprint(value, module_globals=False)
    except Exception:  # a module can hold any object, such as a proxy that raises on attribute access
        return fingerprint(type(value).__qualname__)


def compute_file_digest(path: str) -> str | None:
    """Comments and formatting do not count in Python source."""
    if not os.path.isfile(path):
        return None
    with suppress(OSError), open(path, "rb") as file:
        if path.endswith(".py"):
            with suppress(SyntaxError, ValueError, RecursionError):
                return fingerprint(ast.dump(ast.parse(file.read())))
            file.seek(0)
        return hashlib.file_digest(file, xxhash.xxh128).hexdigest()
    return None


def compute_directory_digest(path: str) -> str | None:
    with suppress(OSError):
        return fingerprint(sorted(set(os.listdir(path)) - {"__pycache__", ".ipynb_checkpoints", ".DS_Store"}))
    return None


def get_module_globals(module: ModuleType) -> dict[str, Any]:
    """Without dunder names and submodules, which the import system sets."""
    return {
        name: value
        for name, value in vars(module).copy().items()
        if not name.startswith("__") and sys.modules.get(f"{module.__name__}.{name}", ...) is not value
    }


class Packages:
    """Digests of top-level packages: by the distributions that installed them, or else by their source files."""

    @cached_property
    def _records(self) -> dict[str, dict[metadata.Distribution, list[str]]]:
        """The RECORD lines of each package. `metadata.packages_distributions` takes ten times as long."""
        records: Any = defaultdict(lambda: defaultdict(list))
        for distribution in metadata.distributions():
            for line in (distribution.read_text("RECORD") or "").splitlines():
                if ".pyc," not in line:
                    records[line.partition("/")[0].partition(".")[0]][distribution].append(line)
        return records

    def compute_digest(self, name: str) -> str | None:
        if (spec := _find_module_spec(name)) is None:
            return None
        directories = [Path(path) for path in spec.submodule_search_locations or ()]
        location = directories[0] if directories else Path(spec.origin or "")
        installed = [
            (distribution.version, "\n".join(sorted(lines)))
            for distribution, lines in self._records[name].items()
            if Path(str(distribution.locate_file(""))) == location.parent
        ]
        if installed:
            return fingerprint(sorted(installed))
        paths = sorted({path for directory in directories for path in directory.rglob("*.py")}) or [location]
        return fingerprint([xxhash.xxh128_hexdigest(path.read_bytes()) for path in paths if path.is_file()])


class DependencyChecker:
    """Compares recorded dependencies with this process and its files. Each digest is computed once."""

    def __init__(self) -> None:
        functions: dict[str, Callable[[str], str | None]] = {
            "packages": Packages().compute_digest,
            "modules": _compute_module_digest,
            "globals": _compute_global_digest,
            "env_ids": lambda env_id: compute_value_digest(gym.registry.get(env_id)),
            "variables": lambda name: fingerprint(os.environ.get(name)),
            "files": compute_file_digest,
            "directories": compute_directory_digest,
        }
        self._digest_functions = {category: cache(function) for category, function in functions.items()}

    def is_unchanged(self, dependencies: Dependencies) -> bool:
        return all(
            self._is_input_unchanged(category, key, digest, dependencies)
            for category in self._digest_functions
            for key, digest in dependencies.get(category, {}).items()
        )

    def _is_input_unchanged(self, category: str, key: str, digest: str | None, dependencies: Dependencies) -> bool:
        if category == "globals" and key.partition(":")[0] not in sys.modules:
            return key not in dependencies.get("overrides", {})  # the worker would get the value from the source file
        if category == "env_ids" and key not in gym.registry:
            return True  # a module that only the worker imports registers it
        current = self._digest_functions[category](key)
        return current == digest or (category == "packages" and current is None)  # installed only on a cluster's nodes


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Unlike `find_spec`, this imports no parent package."""
    parent, _, child = name.rpartition(".")
    with suppress(ImportError, ValueError):
        if not parent or name in sys.modules:
            return find_spec(name)
        if (spec := _find_module_spec(parent)) and spec.submodule_search_locations:
            return PathFinder.find_spec(child, list(spec.submodule_search_locations))
    return None


def _compute_module_digest(name: str) -> str | None:
    spec = _find_module_spec(name)
    return compute_file_digest(spec.origin) if spec and spec.origin else None


def _compute_global_digest(key: str) -> str | None:
    module_name, _, name = key.partition(":")
    values = get_module_globals(sys.modules[module_name])
    values[ALL_GLOBALS] = sorted(values)
    return compute_value_digest(values[name]) if name in values else None
