"""Finds the Python values that a recorded call can have read, and guards each of them.

A program has those values as constants. The walk starts at the function and at the globals of the code that ran,
and follows closures, containers and the attributes that this code names. State that it cannot see is an `obstacle`.
"""

from __future__ import annotations

import builtins
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.core.introspection import (
    LAZY_IMPORT_TYPE,
    MAPPING_TYPES,
    get_module_name,
    get_wrapped_parts,
    iterate_cells,
    list_slots,
)
from workbench.execution.guards.attribute_reads import ReportsAttributeReads
from workbench.execution.guards.call_log import ATTRIBUTE_BUILTINS, CallLog, CodeNames, Origin, get_origin, read_names
from workbench.execution.guards.capture_policy import DECLARATION, GLOBAL_HOOKS, HOOK_NAMES
from workbench.execution.guards.guards import Guards

_IMPURE_BUILTINS = {"print", "display", "breakpoint", "input", "open", "eval", "exec", "globals", "vars", "dir"}
_IMMUTABLE = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, Enum, PurePath, CodeType),
    *(np.generic, np.dtype, np.ufunc, type(np.mean), torch.dtype, torch.device, torch.memory_format, torch.finfo),
    *(types.GetSetDescriptorType, MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, types.GenericAlias, types.UnionType, type(CodeNames.strings)),
    LAZY_IMPORT_TYPE or bool,  # unresolved, so the code that ran did not read it
)
_TRANSPARENT_BASES = {object, tuple, torch.Size, frozenset, list, deque, set, OrderedDict, defaultdict, *MAPPING_TYPES}
_TRANSPARENT_BASES |= {types.SimpleNamespace, partial, property, staticmethod, classmethod}
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_IMMUTABLE_TYPE_FLAG = 1 << 8
_MAX_GUARD_COUNT, _MAX_ITEM_COUNT, _MAX_ARRAY_BYTES = 20_000, 2000, 1 << 16


class Dependencies:
    """The `guards` of one call of `function`, made after that call.

    A library class may list in `guarded_by_identity` the attributes that it replaces whenever guards must fail.
    """

    def __init__(
        self, function: Callable[..., Any], log: CallLog, root: nn.Module, with_autograd: bool, is_user_code: bool
    ) -> None:
        self._root = root
        self.guards, self.obstacle = Guards(), ""
        self._log, self._with_autograd, self._is_user_code = log, with_autograd, is_user_code
        self._names = {"forward", "__call__", "_call_impl", DECLARATION, *log.computed_names}
        self._user_names = set(log.computed_names)
        self._visited: dict[tuple[int, bool], Any] = {}
        self._queue: deque[tuple[str, Any, bool]] = deque()
        self._is_strict = True
        """False for values that only the library's globals lead to, which are never obstacles."""
        self.guards.require_value("torch's default dtype", torch.get_default_dtype(), "{0}()", torch.get_default_dtype)
        for hooks in GLOBAL_HOOKS:
            self.guards.watch_dict(hooks)
            self.guards.require_length("a global hook", hooks)
        for code, scope in log.calls.values():
            self._visit_code(code, scope)
        self._is_strict = True
        self._enqueue_values("the function", function, torch.Tensor, *log.modules.values())
        while self._queue and len(self.guards) < _MAX_GUARD_COUNT:
            label, value, self._is_strict = self._queue.popleft()
            self._visit_value(label, value)
        if self._queue:
            self.obstacle = "can reach too many Python values to watch"

    def _enqueue_values(self, label: str, *values: Any) -> None:
        self._queue += ((label, value, self._is_strict) for value in values)

    def _set_obstacle(self, obstacle: str) -> None:
        if self._is_strict and self._is_user_code:
            self.obstacle = self.obstacle or obstacle

    def _follow_items(self, container: Any, keys: Iterable[Any], label: str = "") -> None:
        for key in keys:
            self.guards.require_item(label or str(key), container, key)
            self._enqueue_values(label or str(key), container[key])

    def _follow_attributes(self, label: str, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            value = getattr(owner, name, ...)
            self.guards.require_value(label or name, value, "getattr({0}, {1}, ...)", owner, name)
            self._enqueue_values(label or name, value)

    def _select_names(self, table: Mapping[str, Any]) -> list[str]:
        return [name for name in table if name in self._names]

    def _visit_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        origin = get_origin(scope.get("__name__") or "")
        if origin is Origin.FRAMEWORK:
            return
        names, self._is_strict = read_names(code), origin is Origin.USER
        self._names |= names.attributes
        if origin is Origin.LIBRARY:
            for path in names.global_paths:
                self._follow_path(scope, *path)
            return
        self._user_names |= names.attributes | names.strings
        self._names |= names.strings - self._log.scalar_names
        if names.uses_reflection:
            self._set_obstacle(f"reads an attribute by a computed name in {code.co_qualname}")
        self._follow_items(sys.modules, names.imports & sys.modules.keys())
        for name, *_ in sorted(names.global_paths):
            if name in scope:
                self._follow_items(scope, [name])
            else:
                self.guards.require(name, "{0} not in {1}", name, scope)
                if name in _IMPURE_BUILTINS:
                    self._set_obstacle(f"calls {name}")
                elif name not in ATTRIBUTE_BUILTINS and name in vars(builtins):
                    self._follow_items(vars(builtins), [name])

    def _follow_path(self, scope: dict[str, Any], name: str, *attributes: str) -> None:
        """Guards only the module attributes on the path: torch has a function for most method names."""
        if name in scope:
            self.guards.watch_dict(scope)
            self.guards.require_item(name, scope, name)
            if not isinstance(scope[name], ModuleType):
                self._enqueue_values(name, scope[name])
            elif attributes:
                self._follow_path(vars(scope[name]), *attributes)

    def _visit_value(self, label: str, value: Any) -> None:
        if issubclass(type(value), _IMMUTABLE) or (id(value), self._is_strict) in self._visited:
            return
        self._visited[id(value), self._is_strict] = value
        if isinstance(value, torch.Tensor):
            self.guards.require_tensor(label, value, self._with_autograd)
            self._follow_items(vars(value), self._user_names & vars(value).keys())
            if "grad" in self._user_names and value.is_leaf:
                self._follow_attributes(label, value, ["grad"])
        elif isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES and not value.dtype.hasobject:
            self.guards.require_array(label, value)
        elif isinstance(value, ModuleType):
            self._visit_python_module(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif type(value) is weakref.ref:  # as torch's recurrent layers keep of their weights
            self.guards.require_value(label, value(), "{0}()", value)
            self._enqueue_values(label, value())
        elif isinstance(value, MethodType):
            self._enqueue_values(label, *get_wrapped_parts(value))
        elif isinstance(value, BuiltinFunctionType | types.MethodWrapperType):
            self._visit_builtin(label, value)
        elif not get_module_name(type(value)).startswith("workbench.execution."):
            self._visit_contents(label, value)
            self._visit_object(label, value)

    def _visit_builtin(self, label: str, function: Any) -> None:
        is_method = not isinstance(function.__self__, ModuleType | None)
        module_name = get_module_name(type(function.__self__) if is_method else function)
        if is_method:
            self._enqueue_values(label, function.__self__)
        is_pure = get_origin(module_name) is not Origin.USER or module_name == "collections"
        if not is_pure or function.__name__ in _IMPURE_BUILTINS | ATTRIBUTE_BUILTINS:
            self._set_obstacle(f"calls {label}")

    def _visit_python_module(self, module: ModuleType) -> None:
        if module.__name__ == "numpy.random" or (module is np and "random" in self._user_names):
            self._set_obstacle("draws from np.random (agent.noise and torch's own functions are fine)")
            return
        is_user_module = get_origin(module.__name__) is Origin.USER
        if is_user_module:
            self.guards.require_length(module.__name__, vars(module))
            self._follow_items(vars(module), {"__getattr__"} & vars(module).keys())
        else:
            self.guards.watch_dict(vars(module))
        self._follow_items(vars(module), sorted(self._user_names & vars(module).keys()))

    def _visit_function(self, function: FunctionType) -> None:
        origin, label = get_origin(get_module_name(function)), function.__name__
        if origin is Origin.USER:
            self._is_strict = True
            self.guards.require_length(label, vars(function))
            self._follow_items(vars(function), self._select_names(vars(function)))
        if id(function.__code__) not in self._log.calls:
            return
        for name, cell in iterate_cells(function):
            self._enqueue_values(name, cell.cell_contents)
            if origin is Origin.USER:
                self.guards.require_value(name, cell.cell_contents, "{0}.cell_contents", cell)
        if origin is not Origin.FRAMEWORK:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):  # %autoreload swaps them
                self.guards.require_value(label, getattr(function, name), "{0}." + name, function, is_watched=True)
                self._enqueue_values(label, getattr(function, name))

    def _visit_class(self, value_type: type) -> None:
        is_user_class = get_origin(get_module_name(value_type)) is Origin.USER
        if is_user_class:
            self._enqueue_values(value_type.__name__, type(value_type))
        for base in value_type.__mro__:
            if base.__flags__ & _IMMUTABLE_TYPE_FLAG or (id(base), None) in self._visited:
                continue
            self._visited[id(base), None] = members = vars(base)  # type: ignore[index]
            self.guards.watch_dict(members)
            self.guards.require_length(base.__name__, members)  # a new member can override or shadow another
            is_user_base = get_origin(get_module_name(base)) is Origin.USER
            for name, member in members.items():
                is_special = name.startswith("__") and name.endswith("__")
                has_run = isinstance(member, FunctionType) and id(member.__code__) in self._log.calls
                if name in self._names or has_run or (is_special and is_user_base and hasattr(member, "__get__")):
                    self._follow_items(members, [name])

    def _visit_contents(self, label: str, value: Any) -> None:
        if isinstance(value, partial):
            self._enqueue_values(label, value.func, value.args, value.keywords)
        elif parts := get_wrapped_parts(value):
            self._enqueue_values(label, *parts)
        elif not issubclass(type(value), (tuple, frozenset, set, list, deque, *MAPPING_TYPES)):
            return
        elif len(value) > _MAX_ITEM_COUNT:
            self._set_obstacle(f"reads {label}, which is too long to watch")
        elif isinstance(value, tuple | frozenset) or (
            type(value) is list and label[0] == "_" and not self._is_user_code
        ):
            self._enqueue_values(label, *value)  # the library replaces the private lists that its own captures read
        elif isinstance(value, set):
            self.guards.require(label, "{0} == {1}", value, frozenset(value))
            self._enqueue_values(label, *value)
        elif isinstance(value, list | deque):
            self.guards.require_length(label, value)
            self._follow_items(value, range(len(value)), label)
        else:
            # A subclass's __getitem__ may compute its result, so the stored items are read through dict's own.
            stored = dict.items(value) if isinstance(value, dict) else value.items()
            self.guards.require(label, "tuple({0}) == {1}", value, tuple(value))
            for key, item in stored:
                template = "dict.get({0}, {1})" if isinstance(value, dict) else "{0}[{1}]"
                self.guards.require_value(label, item, template, value, key)
                self._enqueue_values(label, key, item)

    def _visit_object(self, label: str, value: Any) -> None:
        value_type = type(value)
        native_bases = {
            base for base in value_type.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        }
        is_opaque = value_type.__flags__ & _IMMUTABLE_TYPE_FLAG and value_type not in _TRANSPARENT_BASES
        if is_opaque or not native_bases <= _TRANSPARENT_BASES:
            self._set_obstacle(
                f"uses {label}, a {value_type.__name__} whose hidden state may do something else at each call"
            )
            return
        if not value_type.__flags__ & _IMMUTABLE_TYPE_FLAG:
            self.guards.require_value(label, value_type, "type({0})", value)
            self._enqueue_values(label, value_type)
            self._follow_attributes("", value, self._names.intersection(list_slots(value_type)))
        if not value_type.__dictoffset__ or isinstance(value, staticmethod | classmethod):
            return
        attributes, module_name = vars(value), get_module_name(value_type)
        if get_origin(module_name) is Origin.USER:
            self._is_strict |= callable(value)
            self.guards.require_value(label, attributes, "{0}.__dict__", value)
        is_switched = id(value) in self._log.switched_module_ids
        if isinstance(value, nn.Module) and value is not self._root and not is_switched:  # those change at each step
            self.guards.watch_dict(attributes)
        self.guards.require_length(label, attributes)
        names = self._select_names(attributes)
        if isinstance(value, ReportsAttributeReads):
            reads = self._log.attribute_reads.get(id(value), set())
            names = [name for name in attributes if name in reads or "__dict__" in reads]
        elif isinstance(value, nn.Module):
            self._visit_torch_module(label, value)
            names = [name for name in names if name not in _MEMBER_TABLES and not (is_switched and name == "training")]
        elif get_origin(module_name) is not Origin.USER and not module_name.startswith("workbench."):
            names = list(attributes)  # the names that such code reads are not collected, or are computed
        for name in names:
            self.guards.require_item(name, attributes, name)
            if name not in getattr(value_type, "guarded_by_identity", ()):
                self._enqueue_values(name, attributes[name])

    def _visit_torch_module(self, label: str, module: nn.Module) -> None:
        attributes = vars(module)
        for table_name in (*HOOK_NAMES, *_MEMBER_TABLES):
            self.guards.watch_dict(table := attributes[table_name])
            self.guards.require_length(label, table)
            if module is not self._root or table_name in _MEMBER_TABLES:  # the root is not called
                self.guards.require_item(label, attributes, table_name)
            for name, member in table.items() if table_name in _MEMBER_TABLES else ():
                self.guards.require_item(name, table, name)
                # The library uses a child by name or by calling it, and the modules that were called are all roots.
                if table_name != "_modules" or self._is_user_code or name in self._names:
                    self._enqueue_values(name, member)
