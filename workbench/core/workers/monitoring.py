"""Interpreter hooks that report the names, files, directories and environment variables that a worker's code reads."""

from __future__ import annotations

import inspect
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import PurePath
from types import CodeType, FrameType, ModuleType
from typing import Any

from workbench.core.introspection import is_in_site_packages, is_installed
from workbench.core.workers.dependencies import ALL_GLOBALS

_TOOL_ID = 4  # sys.monitoring reserves 0, 1, 2 and 5
_REFLECTION_NAMES = {"getattr", "hasattr", "vars", "globals", "eval", "__dict__"}
_SOURCE_READERS = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "zipimport", "linecache")
_RUNTIME_PACKAGES = {"workbench", "torch", "numba", "llvmlite", "numpy", "ray", "joblib", "psutil"}
_MACHINE_VARIABLES = re.compile(r"HOME|PATH|PWD|TMPDIR|DISPLAY|LD_.*|.*_VISIBLE_DEVICES|.*_NUM_THREADS|(RAY|JPY)_.*")
_IGNORED_DIRECTORIES = ("/proc", "/sys", "/dev", sysconfig.get_path("stdlib"), str(PurePath(__file__).parents[2]))
_NATIVE_SUFFIXES = (
    *(".xml", ".mjb", ".urdf", ".sdf", ".h5", ".hdf5", ".parquet", ".arrow", ".feather"),
    *(".safetensors", ".onnx", ".png", ".jpg", ".db", ".sqlite", ".so", ".dylib", ".dll"),
)
"""Files that C libraries open, which raises no audit event. They are recognised as arguments of calls."""

_active: list[ReadMonitor] = []


class ReadMonitor:
    """Calls `record(category, key)` for "names", "variables", "files", "native_files", "directories" and "outputs"."""

    def __init__(self, record: Callable[[str, str], None], output_directory: str) -> None:
        self._record = record
        self._ignored_directories = tuple(os.path.join(path, "") for path in (*_IGNORED_DIRECTORIES, output_directory))
        self._known_paths: set[str] = set()
        self._known_native_paths: set[str] = set()
        self._thread_state = threading.local()

    @contextmanager
    def install_hooks(self) -> Iterator[None]:
        monitoring, environ_class = sys.monitoring, type(os.environ)

        def get_variable(environ: Any, name: str) -> str:
            self._handle_variable(name, sys._getframe(1))
            return environ_class.__getitem__(environ, name)

        _add_audit_hook()
        monitoring.use_tool_id(_TOOL_ID, "workbench")
        monitoring.register_callback(_TOOL_ID, monitoring.events.PY_START, self._handle_function_start)
        monitoring.register_callback(_TOOL_ID, monitoring.events.CALL, self._handle_call)
        monitoring.set_events(_TOOL_ID, monitoring.events.PY_START)
        monitoring.restart_events()
        os.environ.__class__ = type(environ_class.__name__, (environ_class,), {"__getitem__": get_variable})
        _active.append(self)
        try:
            yield
        finally:
            _active.remove(self)
            os.environ.__class__ = environ_class
            monitoring.set_events(_TOOL_ID, 0)
            monitoring.register_callback(_TOOL_ID, monitoring.events.CALL, None)
            monitoring.free_tool_id(_TOOL_ID)

    @contextmanager
    def ignore_reads(self) -> Iterator[None]:
        """For the file reads that compute digests."""
        previous, self._thread_state.is_ignoring = self._is_ignoring(), True
        try:
            yield
        finally:
            self._thread_state.is_ignoring = previous

    def handle_path_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if isinstance(path := arguments[0] or ".", int) or self._is_ignoring():
            return
        path = os.path.abspath(os.fsdecode(path))
        if path in self._known_paths or (package := _find_calling_package(frame)) in (None, "ray"):
            return
        if event != "open":
            if not is_installed(str(package)):
                self._record_path("directories", path)
        elif arguments[2] & (os.O_TRUNC | os.O_EXCL):
            self._record_path("outputs", path)
        elif not arguments[2] & os.O_WRONLY and not os.path.isdir(path):
            self._record_path("files", path)

    def _is_ignoring(self) -> bool:
        return getattr(self._thread_state, "is_ignoring", False)

    def _record_path(self, category: str, path: str) -> None:
        if category != "native_files":
            self._known_paths.add(path)
        is_kernel_cache = ".nbi" in path or ".nbc" in path
        if not (is_kernel_cache or path.startswith(self._ignored_directories) or is_in_site_packages(path)):
            # A relative key stays valid when the project's directory is moved or copied.
            self._record(category, os.path.relpath(path) if PurePath(path).is_relative_to(os.getcwd()) else path)

    def _handle_variable(self, name: str, frame: FrameType) -> None:
        package = _find_calling_package(frame)
        if package is not None and package not in _RUNTIME_PACKAGES and not _MACHINE_VARIABLES.fullmatch(name):
            self._record("variables", name)

    def _handle_function_start(self, code: CodeType, offset: int) -> Any:
        """Runs once for each code object, unless that receives the path of a native file."""
        frame = sys._getframe(1)
        module_name = str(frame.f_globals.get("__name__"))
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        if module_name.partition(".")[0] in sys.stdlib_module_names:
            return sys.monitoring.DISABLE
        if not is_installed(module_name):
            sys.monitoring.set_local_events(_TOOL_ID, code, sys.monitoring.events.CALL)
            for name in _list_read_names(code, frame.f_globals) if is_function else ():
                self._record("names", name)
        return self._record_native_files(frame.f_locals.values() if is_function else ())

    def _handle_call(self, code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
        return self._record_native_files([first_argument])

    def _record_native_files(self, values: Iterable[Any]) -> Any:
        if self._is_ignoring():
            return None
        texts = [str(value) for value in values if issubclass(type(value), str | PurePath)]
        paths = [os.path.abspath(text) for text in texts if text.endswith(_NATIVE_SUFFIXES)]
        for path in set(paths) - self._known_native_paths:
            self._known_native_paths.add(path)
            if os.path.isfile(path):  # otherwise it is the run's own output
                self._record_path("native_files", path)
        return None if paths else sys.monitoring.DISABLE


@cache
def _add_audit_hook() -> None:
    """Once for each process, since an audit hook cannot be removed."""
    events = {"open", "os.listdir", "os.scandir"}

    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and _active:
            _active[-1].handle_path_event(event, arguments, sys._getframe().f_back)

    sys.addaudithook(handle_event)


def _find_calling_package(frame: FrameType | None) -> str | None:
    """The innermost caller outside the standard library, or None if the import system or a traceback is reading."""
    while frame is not None and not (name := str(frame.f_globals.get("__name__"))).startswith(_SOURCE_READERS):
        if (package := name.partition(".")[0]) not in sys.stdlib_module_names:
            return package
        frame = frame.f_back
    return None


def _list_read_names(code: CodeType, namespace: dict[str, Any]) -> list[str]:
    """The globals that a function may read. With reflection, `module:*` stands for all those of a module it names."""
    names = [*code.co_names, *(text for text in code.co_consts if isinstance(text, str) and len(text) < 100)]
    if _REFLECTION_NAMES.isdisjoint(names):
        return names
    modules = [namespace[name].__name__ for name in names if issubclass(type(namespace.get(name)), ModuleType)]
    modules += [str(namespace.get("__name__"))] if {"globals", "eval", "__name__"}.intersection(names) else []
    return [*names, *(f"{module}:{ALL_GLOBALS}" for module in (*modules, *names))]
