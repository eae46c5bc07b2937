"""Where a definition comes from, and what it refers to. Guards, digests and checkpoints all traverse objects by it."""

from __future__ import annotations

import builtins
import dis
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)  # Python 3.15
MAPPING_TYPES = (dict, MappingProxyType, getattr(builtins, "frozendict", dict))
GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def get_module_name(definition: Any) -> str:
    """The module of a class or function. `functools.wraps` copies `__module__`, so a function's globals decide."""
    if isinstance(definition, FunctionType):
        return definition.__globals__.get("__name__", "")
    return getattr(definition, "__module__", None) or ""


def get_package(definition: Any) -> str:
    """The top-level package of a class, a function or a method."""
    return get_module_name(getattr(definition, "__func__", definition)).partition(".")[0]


def is_installed(module: str) -> bool:
    """As opposed to a notebook, a script or a project that the user is editing, such as an editable install."""
    package = module.partition(".")[0]
    if package == "workbench" or package in sys.stdlib_module_names:
        return True
    attributes = getattr(sys.modules.get(package), "__dict__", {})
    paths = [attributes.get("__file__") or "", *attributes.get("__path__", ())]
    return package != "__main__" and any(map(is_in_site_packages, paths))


def is_in_site_packages(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path).parts)


def is_module_function(function: FunctionType) -> bool:
    """Whether the function's globals are those of an imported module, as opposed to a notebook or script."""
    name = get_module_name(function)
    return name != "__main__" and getattr(sys.modules.get(name), "__dict__", None) is function.__globals__


def resolve_lazy_import(value: Any) -> Any:
    """The target of a `lazy import`, or None if the import fails. Any other value is returned unchanged."""
    if type(value) is not LAZY_IMPORT_TYPE:
        return value
    with suppress(ImportError):
        return value.resolve()
    return None


@lru_cache(maxsize=2048)
def collect_names(code: CodeType, *opnames: str) -> frozenset[str]:
    """The operands of the instructions `opnames` in `code` and its nested functions; without them, all `co_names`."""
    names = {item.argval for item in dis.get_instructions(code) if item.opname in opnames} if opnames else code.co_names
    nested = (collect_names(constant, *opnames) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(names).union(*nested)


def iterate_cells(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    """The closure cells that have been assigned, with their variables' names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():
            yield name, cell


def get_wrapped_parts(value: Any) -> list[Any]:
    """What a bound method or a method's descriptor forwards to. Empty for any other value."""
    match value:
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
    return []


def list_slots(cls: type) -> list[str]:
    """The attribute names of the `__slots__` of `cls` and its bases."""
    tables = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for table in tables for name, member in table.items() if type(member) is MemberDescriptorType]
