"""Pickling of jobs and notebook state for workers. Only bytes from the sweep's own process are ever unpickled."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle
from pydantic import BaseModel

from workbench.core.introspection import (
    LAZY_IMPORT_TYPE,
    get_module_name,
    is_installed,
    is_module_function,
    resolve_lazy_import,
)

_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
_original_functions: dict[str, FunctionType] = {}
"""Library functions that a user's patch has replaced, by `module:qualname`."""


class _JobPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is LAZY_IMPORT_TYPE:
            return resolve_lazy_import, (resolve_lazy_import(value),)
        if type(value) is FunctionType and (name := _find_patched_name(value)):
            _original_functions[name] = value
            return _load_original_function, (name,)
        if isinstance(value, type) and issubclass(value, BaseModel) and not is_installed(value.__module__):
            # A worker reuses a class for its next job, and a deferred validator would replace the one that it built.
            value.model_rebuild(raise_errors=False)
        if getattr(type(value), "__getstate__", None) is EzPickle.__getstate__:  # which keeps only the arguments
            attributes = {name: member for name, member in vars(value).items() if _is_picklable(member)}
            return _create_instance, (type(value),), attributes, None, None, _set_env_state
        try:
            return super().reducer_override(value)
        except NameError:  # cloudpickle evaluates annotations, whose names may exist only for type checkers
            copy = FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
            _set_function_state(copy, (_get_function_attributes(value), ()))
            return super().reducer_override(copy)


class _GlobalPickler(_JobPickler):
    """Pickles `definition` by value although it is importable. Functions keep sharing their module's globals."""

    definition: Any = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and is_module_function(value):
            if not self._is_in_definition(value) and cloudpickle.cloudpickle._should_pickle_by_reference(value):
                return NotImplemented
            state = _get_function_attributes(value), value.__closure__ or ()
            return _create_function, (value.__code__, get_module_name(value)), state, None, None, _set_function_state
        if isinstance(value, type) and self._is_in_definition(value):
            return cloudpickle.cloudpickle._dynamic_class_reduce(value)
        return super().reducer_override(value)

    def _is_in_definition(self, value: Any) -> bool:
        """True for `definition` and for its methods and nested classes."""
        outermost = value.__module__, value.__qualname__.partition(".")[0]
        return self.definition is not None and outermost == (self.definition.__module__, self.definition.__qualname__)


class _Unpickler(pickle.Unpickler):
    record_name: Callable[[str], None]

    def find_class(self, module: str, name: str) -> Any:
        self.record_name(name.partition(".")[0])
        return super().find_class(module, name)


def pack_object(job: Any) -> bytes:
    """Code from a notebook or script is pickled by value, and that of modules by reference."""
    _JobPickler(file := io.BytesIO()).dump(job)
    return file.getvalue()


def pack_global(value: Any, *, is_definition: bool = False) -> bytes:
    """With `is_definition`, `value` is a function or class that replaces the one in the worker's copy of its module."""
    pickler = _GlobalPickler(file := io.BytesIO())
    pickler.definition = value if is_definition else None
    pickler.dump(value)
    return file.getvalue()


def unpack_object(payload: bytes, record_name: Callable[[str], None] = lambda name: None) -> Any:
    """`record_name` is called with the name of each module global that `payload` refers to."""
    unpickler = _Unpickler(io.BytesIO(payload))
    unpickler.record_name = record_name
    return unpickler.load()


def _find_patched_name(function: FunctionType) -> str | None:
    """The name of a library's function, if that name now refers to a user's function."""
    name = f"{function.__module__}:{function.__qualname__}"
    with suppress(ValueError, AttributeError, ImportError):
        if is_installed(get_module_name(function)) and type(current := resolve_name(name)) is FunctionType:
            return None if is_installed(get_module_name(current)) else name
    return None


def _load_original_function(name: str) -> FunctionType:
    """A worker unpickles the patches before it applies them, so `name` still refers to the original."""
    return _original_functions.setdefault(name, resolve_name(name))


def _is_picklable(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _create_instance(cls: Any) -> Any:
    return cls.__new__(cls)


def _set_env_state(env: Any, attributes: dict[str, Any]) -> None:
    """The constructor supplies the attributes that cannot be pickled, such as a Box2D world."""
    type(env).__init__(env, *attributes["_ezpickle_args"], **attributes["_ezpickle_kwargs"])
    vars(env).update(attributes)


def _get_function_attributes(function: FunctionType) -> dict[str, Any]:
    return {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}


def _create_function(code: CodeType, module_name: str) -> FunctionType:
    return FunctionType(code, vars(import_module(module_name)), closure=tuple(CellType() for _ in code.co_freevars))


def _set_function_state(function: FunctionType, state: tuple[dict[str, Any], tuple[CellType, ...]]) -> None:
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for target, source in zip(function.__closure__ or (), cells, strict=False):
        if source != CellType():  # an empty cell has no contents to read
            target.cell_contents = source.cell_contents
