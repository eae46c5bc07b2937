"""Runs a job with the notebook's state, and records the job's `Dependencies`."""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from unittest.mock import patch

import gymnasium as gym
from gymnasium.envs import registration

from workbench.core.fingerprint import fingerprint
from workbench.core.introspection import is_in_site_packages, is_installed
from workbench.core.workers.dependencies import (
    ALL_GLOBALS,
    Dependencies,
    Packages,
    compute_directory_digest,
    compute_file_digest,
    compute_value_digest,
    get_module_globals,
)
from workbench.core.workers.monitoring import ReadMonitor
from workbench.core.workers.payloads import unpack_object
from workbench.core.workers.snapshots import PackedValue, Request, Snapshot, remove_version

_package_digests: dict[str, str | None] = {}
"""For the life of the process, which keeps the version that it imported."""
_child_contexts = ExitStack()


class RestartRequired(Exception):
    """The job has used state of the notebook that its snapshot lacks."""

    def __init__(self, requests: tuple[Request, ...]) -> None:
        super().__init__(requests)
        self.requests = requests


class Tracker:
    """Processes that the job starts, as for an `AsyncVectorEnv`, get a copy, which reports through a log file."""

    def __init__(self, snapshot: Snapshot, patches: bytes, output_directory: Path) -> None:
        self._snapshot, self._patches, self._output_directory = snapshot, patches, output_directory
        self._records: Dependencies = defaultdict(dict)
        self._process_id, self._log_path, self._log_offset = os.getpid(), "", 0
        self._monitor = ReadMonitor(self._record_read, str(output_directory))
        self._initial_variables: dict[str, str] = {}
        self._preloaded_packages = {name.partition(".")[0] for name in list(sys.modules)}
        self._imported_modules: list[str] = []
        self._unsynchronized: dict[tuple[ModuleType, str], PackedValue] = {}
        self.restored_dependencies: Dependencies = {}
        """Those of the checkpoint that the job continues from."""

    @contextmanager
    def track_job(self) -> Iterator[None]:
        snapshot = self._snapshot
        if os.path.isdir(snapshot.working_directory):  # it may not exist on a cluster's node
            os.chdir(snapshot.working_directory)
        _set_variables({name: value for (category, name), value in snapshot.values.items() if category == "variables"})
        self._initial_variables = dict(os.environ)
        invalidate_caches()
        # Every new `Process` copies `_config`, and unpickles it before its target and arguments.
        process_config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        with (
            tempfile.TemporaryDirectory(prefix="workbench-") as log_directory,
            patch.object(sys, "path", list(dict.fromkeys([*snapshot.import_paths, *sys.path]))),
            patch.dict(process_config, workbench_tracker=self),
        ):
            self._log_path = os.path.join(log_directory, "dependencies.jsonl")
            Path(self._log_path).touch()
            try:
                with self._install_hooks():
                    yield
            except RestartRequired:
                raise
            except (Exception, SystemExit):
                self.require_synchronized()  # the job may have failed only because it ran without the notebook's state
                raise
            finally:
                for name in self._imported_modules:  # the next job imports them again, without this job's state
                    sys.modules.pop(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._monitor.ignore_reads():
            variables = dict(os.environ)
        arguments = self._snapshot, self._patches, self._output_directory
        return _track_child_process, (arguments, self._process_id, self._log_path, variables)

    def record_name(self, name: str) -> None:
        self._add_record("names", name)

    def require_synchronized(self) -> None:
        """Raises unless everything that the job has read so far had the notebook's value."""
        self._read_log()
        snapshot, records = self._snapshot, self._records
        used = {("modules", name) for name in records["modules"]}
        used |= {("env_ids", name) for name in records["lookups"]}
        differing = {
            ("variables", name)
            for name in records["variables"]
            if fingerprint(self._initial_variables.get(name)) != snapshot.variable_digests.get(name, fingerprint(None))
        }
        if requests := ((used & snapshot.available) | differing) - snapshot.values.keys():
            raise RestartRequired(tuple(requests))
        for key, error in self._records["errors"].items():
            if error and self._is_global_used(key):
                raise ValueError(
                    f"{key.replace(':', '.')} differs from its module's source file and cannot be sent to a worker "
                    f"({error}). Set the value in the source file and reload the module."
                )

    def collect_dependencies(self) -> Dependencies:
        self._read_log()
        records = self._records
        with self._monitor.ignore_reads():
            names = {name for name in _list_packages() if is_installed(name) or name in self._preloaded_packages}
            packages = Packages()
            _package_digests.update({name: packages.compute_digest(name) for name in names - _package_digests.keys()})
        files = {path: digest for path, digest in records["native_files"].items() if path not in records["outputs"]}
        current: Dependencies = {
            "packages": {name: digest for name in sorted(names) if (digest := _package_digests[name])},
            "files": files | records["files"],
            "variables": {name: fingerprint(self._initial_variables.get(name)) for name in records["variables"]},
            **{category: dict(records[category]) for category in ("modules", "env_ids", "directories")},
            **{
                category: {key: digest for key, digest in records[category].items() if self._is_global_used(key)}
                for category in ("globals", "overrides")
            },
        }
        return {
            category: digests | self.restored_dependencies.get(category, {}) for category, digests in current.items()
        }

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """The `sys.meta_path` protocol: the other finders' spec, with a `_TrackedLoader` for the user's source."""
        package = name.partition(".")[0]
        if package in self._preloaded_packages or is_installed(package):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or any(map(is_in_site_packages, [spec.origin or "", *(spec.submodule_search_locations or ())])):
            return spec
        self._imported_modules.append(name)
        if spec.origin is not None:
            with self._monitor.ignore_reads():
                self._add_record("modules", name, compute_file_digest(spec.origin))
            if type(spec.loader) is SourceFileLoader:
                spec.loader = _TrackedLoader(name, spec.origin, self)
        return spec

    def synchronize_module(self, module: ModuleType) -> None:
        """Replace the globals of a newly imported module that differ from the notebook's."""
        with self._monitor.ignore_reads():
            digests = {name: compute_value_digest(value) for name, value in get_module_globals(module).items()}
        if (expected := self._snapshot.values.get(("modules", module.__name__))) is not None:
            differing = [name for name, packed in expected.items() if digests.get(name) != packed.digest]
            self._unsynchronized |= {(module, name): expected[name] for name in differing}
            digests = {name: packed.digest for name, packed in expected.items()}
        for name, digest in (digests | {ALL_GLOBALS: compute_value_digest(sorted(digests))}).items():
            self._add_record("globals", f"{module.__name__}:{name}", digest)
        # Earlier failures are retried, because a value may refer to a module that was only partly imported.
        pending, self._unsynchronized = self._unsynchronized, {}
        for (owner, name), packed in pending.items():
            self._add_record("overrides", key := f"{owner.__name__}:{name}")
            if error := _replace_global(owner, name, packed):
                self._unsynchronized[owner, name] = packed
            self._add_record("errors", key, error, replace=True)

    @contextmanager
    def _install_hooks(self) -> Iterator[None]:
        find_env_spec = registration._find_spec

        def find_notebook_spec(env_id: str) -> registration.EnvSpec:
            module_name, _, name = env_id.rpartition(":")
            if module_name:
                import_module(module_name)  # first, since it may register the id
            self._add_record("lookups", remove_version(name))
            expected = self._snapshot.values.get(("env_ids", remove_version(name)), {})
            for registered_id, packed in expected.items():
                if packed.payload is not None:
                    gym.registry[registered_id] = unpack_object(packed.payload, self.record_name)
                elif compute_value_digest(gym.registry.get(registered_id)) != packed.digest:
                    raise ValueError(f"The registration of {registered_id} cannot be sent to a worker: {packed.error}")
            spec = find_env_spec(env_id)
            for entry_point in (spec.entry_point, spec.vector_entry_point):
                if isinstance(entry_point, str):
                    self.record_name(entry_point.rpartition(":")[2])
            digest = expected[spec.id].digest if spec.id in expected else compute_value_digest(spec)
            self._add_record("env_ids", spec.id, digest)
            return spec

        with ExitStack() as stack:
            stack.enter_context(patch.object(registration, "_find_spec", find_notebook_spec))
            sys.meta_path.insert(0, self)
            stack.callback(sys.meta_path.remove, self)
            stack.enter_context(self._monitor.install_hooks())
            for module_name, dotted_name, value in unpack_object(self._patches, self.record_name):
                *owner_names, name = dotted_name.split(".")
                owner = reduce(getattr, owner_names, import_module(module_name))
                stack.enter_context(patch.object(owner, name, value, create=True))
            yield

    def _is_global_used(self, key: str) -> bool:
        module_name, _, name = key.partition(":")
        names = self._records["names"]
        return f"{module_name}:{ALL_GLOBALS}" in names or (name != ALL_GLOBALS and name in names)

    def _record_read(self, category: str, key: str) -> None:
        if category in ("names", "variables", "outputs"):
            self._add_record(category, key)
            return
        with self._monitor.ignore_reads():
            self._add_record(
                category, key, (compute_directory_digest if category == "directories" else compute_file_digest)(key)
            )

    def _add_record(self, category: str, key: str, value: str | None = None, replace: bool = False) -> None:
        if key in self._records[category] and not replace:
            return
        self._records[category][key] = value
        if os.getpid() != self._process_id:
            with open(self._log_path, "ab", buffering=0) as log:
                log.write(json.dumps([category, key, value, replace]).encode() + b"\n")

    def _read_log(self) -> None:
        with self._monitor.ignore_reads(), open(self._log_path, "rb") as log:
            log.seek(self._log_offset)
            while (line := log.readline()).endswith(b"\n"):
                self._log_offset += len(line)
                self._add_record(*json.loads(line))


class _TrackedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, tracker: Tracker) -> None:
        super().__init__(name, path)
        self._tracker = tracker

    def get_code(self, name: str) -> CodeType:
        """Ignores cached bytecode, which misses an edit that keeps the file's size and modification second."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._tracker.synchronize_module(module)


def _track_child_process(arguments: Any, process_id: int, log_path: str, variables: dict[str, str]) -> Tracker:
    os.environ.update(variables)  # a fork server has the environment of the job that started it
    tracker = Tracker(*arguments)
    tracker._process_id, tracker._log_path = process_id, log_path
    _child_contexts.enter_context(tracker._install_hooks())
    return tracker


def _list_packages() -> list[str]:
    """The imported top-level packages outside the standard library, without aliases such as `__mp_main__`."""
    return sorted(
        name
        for name, module in sys.modules.copy().items()
        if "." not in name and name not in sys.stdlib_module_names and name != "__main__"
        if getattr(getattr(module, "__spec__", None), "name", None) == name
    )


def _replace_global(module: ModuleType, name: str, packed: PackedValue) -> str:
    """Returns the cause if the global could not be replaced."""
    if packed.payload is None:
        return packed.error
    try:
        value = unpack_object(packed.payload)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if hasattr(value, "__wrapped__") and value is vars(module).get(name):
        return "it is pickled by name"  # as `functools.cache` does
    setattr(module, name, value)
    return ""


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
