"""The state that a user's function keeps outside its own frame: bound arguments, closure cells and globals."""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.introspection import GLOBAL_LOADS, collect_names, get_package, iterate_cells
from workbench.core.read_only import ReadOnlyList

_LIBRARIES = {"workbench", "torch", "numpy", "gymnasium", *sys.stdlib_module_names} - {"__main__"}
CONTAINERS = (list, dict, set, deque, np.ndarray, torch.Tensor)


class Scope(Enum):
    ARGUMENT = auto()
    """Bound by `partial`, or a parameter's default."""
    OWNED = auto()
    """A closure cell, a function attribute, or a global that the function assigns."""
    SHARED = auto()
    """A global that the function does not assign, or a string in a cell that it does not assign."""


class Variable(NamedTuple):
    value: Any
    scope: Scope
    assign: Callable[[Any], None] | None = None


def get_variables(function: Any) -> dict[str, Variable]:
    """By name, without those that the function lists in its attribute `unsaved`."""
    if isinstance(function, partial):
        values = {f"args[{index}]": value for index, value in enumerate(function.args)} | function.keywords
        variables = {name: Variable(value, Scope.ARGUMENT) for name, value in values.items()}
        variables["func"] = Variable(function.func, Scope.ARGUMENT)
    elif isinstance(inner := inspect.unwrap(function), FunctionType):
        is_library = get_package(inner) in _LIBRARIES
        variables = {} if is_library else dict(_iterate_variables(inner))
    else:
        variables = {}
    return {
        name: item for name, item in variables.items() if name not in ("unsaved", *getattr(function, "unsaved", ()))
    }


def _iterate_variables(function: FunctionType) -> Iterator[tuple[str, Variable]]:
    code, namespace = function.__code__, function.__globals__
    assigned = collect_names(code, "STORE_GLOBAL", "STORE_DEREF")
    for name in sorted(collect_names(code, "STORE_GLOBAL", *GLOBAL_LOADS) & namespace.keys()):
        scope = Scope.OWNED if name in assigned else Scope.SHARED
        yield name, Variable(namespace[name], scope, partial(namespace.__setitem__, name))
    for name, cell in iterate_cells(function):
        # A constant string is often a path or a credential, which must not be stored or reverted.
        scope = Scope.SHARED if isinstance(cell.cell_contents, str) and name not in assigned else Scope.OWNED
        yield name, Variable(cell.cell_contents, scope, partial(setattr, cell, "cell_contents"))
    for name, value in vars(function).items():
        yield name, Variable(value, Scope.OWNED, partial(setattr, function, name))
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, value in (defaults | (function.__kwdefaults__ or {})).items():
        yield name, Variable(value, Scope.ARGUMENT)


def can_overwrite(target: Any, value: Any) -> bool:
    """Whether `overwrite_contents` can make `target` equal to the decoded `value`."""
    if not (isinstance(value, CONTAINERS) and issubclass(type(target), type(value))):
        return False
    if isinstance(value, np.ndarray | torch.Tensor):
        is_writable = not isinstance(target, np.ndarray) or target.flags.writeable
        return is_writable and (target.shape, target.dtype) == (value.shape, value.dtype)
    return not isinstance(target, ReadOnlyList)


def overwrite_contents(target: Any, value: Any) -> None:
    """In place, because other names may refer to `target`."""
    if isinstance(target, np.ndarray | torch.Tensor):
        target[...] = value
    else:
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(value)


def is_blank(value: Any) -> bool:
    """Whether `value` is a container as a cell first creates it: empty, or an array of zeros."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return not value.any()
    return isinstance(value, CONTAINERS) and not value


def is_numeric_container(value: Any, max_bytes: int = 1 << 24) -> bool:
    """Whether `value` is a container of numbers alone, such as a table of visit counts, and no dataset."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.nbytes <= max_bytes
    if not isinstance(value, (*CONTAINERS, tuple)) or sys.getsizeof(value) > max_bytes:
        return False
    items = value.values() if isinstance(value, dict) else value
    item_bytes = max_bytes // max(1, len(items))
    return all(isinstance(item, int | float | np.number) or is_numeric_container(item, item_bytes) for item in items)
