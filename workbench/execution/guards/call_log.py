"""Logs the Python functions that run during a capture, and reads from their bytecode the names that they use."""

from __future__ import annotations

import builtins
import dis
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from workbench.core.batch import iterate_leaves
from workbench.core.introspection import GLOBAL_LOADS
from workbench.core.memory import pause_garbage_collection
from workbench.execution.executor import Capture

_NEVER_LOGGED = re.compile(r"(workbench\.execution|numba|llvmlite)(\.|$)")
_LIBRARY = re.compile(r"(workbench|torch\.nn(?!\.modules\.module$)|torch\.distributions)(\.|$)")
_FRAMEWORK = re.compile(
    r"(torch|numpy|einops|math|_?operator|builtins|_?functools|itertools|collections\.abc|contextlib|typing|_?abc|enum"
    r"|typing_extensions|namedtuple_\w+)(\.|$)"
)
_INCIDENTAL = ("importlib", "_frozen_importlib", "warnings", "_py_warnings")
_CAPTURING_MODULE = "workbench.execution.recording"
ATTRIBUTE_BUILTINS = {"getattr", "hasattr", "setattr", "delattr"}
_REFLECTION = {"__dict__", "__getattribute__", "attrgetter", "methodcaller"}
_MONITORING_LOCK = threading.Lock()  # sys.monitoring is process-wide


class Origin(Enum):
    LIBRARY = auto()
    """This library and torch's layers: free of side effects, but the values that they read can be replaced."""
    FRAMEWORK = auto()
    """Trusted to depend on its arguments alone."""
    USER = auto()


@cache
def get_origin(module_name: str) -> Origin:
    if _LIBRARY.match(module_name):
        return Origin.LIBRARY
    is_framework = _FRAMEWORK.match(module_name) and not module_name.startswith("numpy.random")
    return Origin.FRAMEWORK if is_framework else Origin.USER


class CodeNames(NamedTuple):
    global_paths: set[tuple[str, ...]]
    """Each global with the attributes that are read from it directly, such as `("torch", "cat")`."""
    attributes: set[str]
    strings: set[str]
    imports: set[str]
    uses_reflection: bool
    """Whether it can read attributes whose names are neither in its bytecode nor logged."""


@lru_cache(maxsize=2048)
def read_names(code: CodeType) -> CodeNames:
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    global_paths, attributes, imports, uses_reflection = set(), set(), set(), False
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in (*GLOBAL_LOADS, "STORE_GLOBAL", "DELETE_GLOBAL"):
            following = instructions[index + 1 : index + 12]
            chain = takewhile(lambda item: item.opname == "LOAD_ATTR", following)
            global_paths.add((name, *(item.argval for item in chain)))
        elif instruction.opname == "IMPORT_NAME":
            imports |= {name, name.partition(".")[0]}
        elif instruction.opcode in dis.hasname:
            attributes.add(name)
        elif instruction.opname == "MATCH_CLASS":  # positional patterns read the names in __match_args__
            uses_reflection |= bool(instruction.arg)
    uses_reflection |= not _REFLECTION.isdisjoint(code.co_names)
    strings = {constant for _, constant in iterate_leaves(code.co_consts) if isinstance(constant, str)}
    return CodeNames(global_paths, attributes, strings, imports, uses_reflection)


class CallLog(Capture):
    """The calls of one thread. Code objects are keyed by identity, because equal ones can have other globals."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        """Each code object that ran, with its globals."""
        self.modules: dict[int, nn.Module] = {}
        """The modules that were the first argument of a call."""
        self.switched_module_ids: set[int] = set()
        """Those whose `train` was called first, so that their earlier mode has no effect."""
        self.computed_names: set[str] = set()
        """The names that were passed to `getattr` and its relatives."""
        self.attribute_reads: dict[int, set[str]] = {}
        """By the id of each object that reports them."""
        self.scalar_names: set[str] = set()
        """The settings that each replay reads again."""
        self._shadowed_builtins: list[tuple[dict[str, Any], str]] = []
        self.has_user_code = False
        self._thread_id = threading.get_ident()

    def on_attribute_read(self, owner: Any, name: str) -> None:
        if not self.is_paused:
            self.attribute_reads.setdefault(id(owner), set()).add(name)

    def on_scalar_read(self, name: str) -> None:
        self.scalar_names.add(name)

    @contextmanager
    def monitor_calls(self) -> Iterator[None]:
        monitoring, event = sys.monitoring, sys.monitoring.events.PY_START
        with _MONITORING_LOCK, pause_garbage_collection():  # finalizers of unrelated objects would be logged
            tool_id = next(index for index in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(index) is None)
            monitoring.use_tool_id(tool_id, "workbench")
            try:
                monitoring.register_callback(tool_id, event, self._log_call)
                monitoring.set_events(tool_id, event)
                monitoring.restart_events()  # calls that an earlier holder of this id disabled would stay unlogged
                yield
            finally:
                monitoring.set_events(tool_id, 0)
                monitoring.register_callback(tool_id, event, None)
                monitoring.free_tool_id(tool_id)
                for scope, name in self._shadowed_builtins:
                    del scope[name]

    def _log_call(self, code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        module_name = frame.f_globals.get("__name__") or ""
        if _NEVER_LOGGED.match(module_name):
            return sys.monitoring.DISABLE
        if self.is_paused or self.is_inside_operator or threading.get_ident() != self._thread_id:
            return None
        origin = get_origin(module_name)
        if id(code) not in self.calls:
            if _is_incidental(frame):
                return None
            self.calls[id(code)] = code, frame.f_globals
            if origin is not Origin.FRAMEWORK:
                for name in ATTRIBUTE_BUILTINS.intersection(code.co_names) - frame.f_globals.keys():
                    self._shadow_builtin(frame.f_globals, name)
            self.has_user_code |= origin is Origin.USER and module_name.partition(".")[0] not in sys.stdlib_module_names
        module = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if issubclass(type(module), nn.Module) and id(module) not in self.modules:
            self.modules[id(module)] = module  # type: ignore[assignment]
            if code.co_name == "train":
                self.switched_module_ids.add(id(module))
        return None

    def _shadow_builtin(self, scope: dict[str, Any], builtin_name: str) -> None:
        """Log the attribute name of each call from `scope`: monitoring shows only a call's first argument."""

        def call_builtin(owner: Any, name: str, *args: Any) -> Any:
            if not (self.is_paused or self.is_inside_operator):
                self.computed_names.add(name)
            return getattr(builtins, builtin_name)(owner, name, *args)

        scope[builtin_name] = call_builtin
        self._shadowed_builtins.append((scope, builtin_name))


def _is_incidental(frame: FrameType | None) -> bool:
    """Whether `frame` runs for a first import or a warning inside the monitored call."""
    while frame is not None and (name := frame.f_globals.get("__name__") or "") != _CAPTURING_MODULE:
        if name.partition(".")[0] in _INCIDENTAL:
            return True
        frame = frame.f_back
    return False
