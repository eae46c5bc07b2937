"""A digest of any value by its content, code included, that is the same in every process.

Pickles are unsuitable: they hold line numbers, the file names of notebook cells and random class ids.
"""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import inspect
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import xxhash
from gymnasium import Space
from gymnasium.utils import EzPickle

from workbench.core.introspection import (
    GLOBAL_LOADS,
    MAPPING_TYPES,
    collect_names,
    get_module_name,
    get_package,
    get_wrapped_parts,
    is_installed,
    is_module_function,
    iterate_cells,
    resolve_lazy_import,
)

_ANNOTATION_FUNCTIONS = ("__annotate__", "__annotate_func__")


def fingerprint(value: Any, *, code: bool = True, module_globals: bool = True, ignoring: Collection[str] = ()) -> str:
    """Checkpoints store digests made with `code=False`, so those must not change between releases.

    Args:
        code: whether a user's functions and classes count by their code and the globals they use, or only by name.
            An object that cannot be pickled counts by its type if true, and raises pickle's exception if false.
        module_globals: if false, only functions of a notebook or script count by their globals, not those of a module.
        ignoring: packages whose objects all get the same digest.
    """
    return _Hasher(code, module_globals, ignoring).compute_digest(value)


class _Hasher:
    def __init__(self, code: bool, module_globals: bool, ignoring: Collection[str]) -> None:
        self._code, self._module_globals, self._ignoring = code, module_globals, ignoring
        self._visited: dict[int, tuple[Any, str]] = {}  # the value is kept so that its id is not reused
        self._depth = 0

    def compute_digest(self, value: Any) -> str:
        value = resolve_lazy_import(value)
        if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
            return xxhash.xxh128_hexdigest(ascii(value).encode())
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return xxhash.xxh128_hexdigest(f"{value.dtype}{value.shape}".encode() + value.tobytes())
        if id(value) not in self._visited:
            # The object count depends on which constants the compiler shares, and the depth does not.
            self._visited[id(value)] = (value, f"cycle {self._depth if self._code else len(self._visited)}")
            self._depth += 1
            parts = [type(value).__name__, *map(self.compute_digest, self._get_parts(value))]
            self._depth -= 1
            self._visited[id(value)] = (value, xxhash.xxh128_hexdigest(" ".join(parts).encode()))
        return self._visited[id(value)][1]

    def _get_parts(self, value: Any) -> Collection[Any]:
        if type(value) in (list, tuple):
            return value
        if type(value) in MAPPING_TYPES:
            return [part for pair in value.items() for part in pair]
        if type(value) in (set, frozenset):
            return sorted(map(self.compute_digest, value))
        match value:
            case ModuleType():
                return [value.__name__]
            case type():
                return self._get_class_parts(value)
            case FunctionType():
                return self._get_function_parts(value)
            case CodeType():
                return _get_code_parts(value)
            case np.random.Generator():
                return [value.bit_generator.state]
        if parts := get_wrapped_parts(value):
            return parts
        if callable(value) and hasattr(value, "__wrapped__"):  # caches and compiled functions
            is_user_decorator = self._code and not is_installed(get_module_name(type(value)))
            return self._get_instance_parts(value) if is_user_decorator else [value.__wrapped__]
        return self._get_instance_parts(value)

    def _get_name_parts(self, definition: Any) -> list[str]:
        return [get_module_name(definition), definition.__qualname__] if self._code else [definition.__qualname__]

    def _get_class_parts(self, cls: type) -> Collection[Any]:
        if not self._code or is_installed(get_module_name(cls)):
            return self._get_name_parts(cls)
        members = {name: member for name, member in vars(cls).items() if _affects_behavior(name, member)}
        return [cls.__qualname__, cls.__bases__, members]

    def _get_function_parts(self, function: FunctionType) -> Collection[Any]:
        installed = is_installed(get_module_name(function))
        if installed and hasattr(function, "__wrapped__"):
            return [function.__wrapped__]
        contents = {name: cell.cell_contents for name, cell in iterate_cells(function)}
        closure_values = list(map(contents.get, function.__code__.co_freevars))
        if installed or not self._code:
            return [*self._get_name_parts(function), closure_values]
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
        if not self._module_globals and is_module_function(function):
            return [*parts, closure_values]
        names = sorted(collect_names(function.__code__))
        # Attribute names do not count here: `batch.obs` does not read a notebook's variable `obs`.
        global_names = sorted(collect_names(function.__code__, *GLOBAL_LOADS) & function.__globals__.keys())
        used = {name: function.__globals__[name] for name in global_names}
        referenced = [*map(resolve_lazy_import, used.values()), *closure_values]
        for module in referenced:  # it grows: `project.losses.mine` leads through two modules
            if isinstance(module, ModuleType) and not is_installed(module.__name__):
                attributes = [resolve_lazy_import(vars(module)[name]) for name in names if name in vars(module)]
                referenced += [item for item in attributes if not any(item is known for known in referenced)]
        return [*parts, list(used), referenced]

    def _get_instance_parts(self, value: Any) -> Collection[Any]:
        cls = type(value)
        if get_package(cls) in self._ignoring:
            return []
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return [str(value.dtype), list(value.shape), value.requires_grad, raw]
        if dataclasses.is_dataclass(cls) and is_installed(get_module_name(cls)):
            return [cls, *(getattr(value, field.name) for field in dataclasses.fields(cls))]
        if isinstance(value, EzPickle | Space) or hasattr(cls, "unsaved"):
            # Drawing from a space changes no setting.
            caches = ["_np_random"] * self._code if isinstance(value, Space) else getattr(cls, "unsaved", ())
            return [cls, {name: item for name, item in vars(value).items() if name not in caches}]
        reducers = cloudpickle.Pickler.dispatch_table if self._code else copyreg.dispatch_table
        try:
            reduced = reducers.get(cls, lambda item: item.__reduce_ex__(4))(value)
        except Exception:
            if not self._code:
                raise
            return [cls]  # such as a lock in a module, which each process creates for itself
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _affects_behavior(name: str, member: Any) -> bool:
    """False for the class attributes that hold line numbers, caches and annotations."""
    if isinstance(member, FunctionType | staticmethod | classmethod):
        return name not in _ANNOTATION_FUNCTIONS
    return name == "__pydantic_fields__" or not name.startswith(("__", "_abc_"))


def _get_code_parts(code: CodeType) -> list[Any]:
    variadic_flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    signature = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, variadic_flags]
    if "__firstlineno__" not in code.co_names:
        return [code.co_code, code.co_consts, code.co_names, code.co_exceptiontable, *signature]
    # A class body loads its line number as a constant, just before it stores `__firstlineno__`.
    instructions = [(instruction.opname, instruction.argval) for instruction in dis.get_instructions(code)]
    with suppress(ValueError):
        del instructions[instructions.index(("STORE_NAME", "__firstlineno__")) - 1]
    return instructions
