"""Fixes to other packages that must be in effect before the user makes an env."""

from __future__ import annotations

import copyreg
import inspect
import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

from gymnasium.vector.utils import CloudpickleWrapper


def install_patches() -> None:
    copyreg.pickle(CloudpickleWrapper, _reduce_env_function)
    sys.meta_path.insert(0, _PatchingFinder())
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])


def _reduce_env_function(wrapper: CloudpickleWrapper) -> tuple[Any, ...]:
    """An `AsyncVectorEnv` worker that is not forked must import this package to know the built-in ids."""
    return _create_env_function, (), wrapper.__getstate__()


def _create_env_function() -> CloudpickleWrapper:
    return CloudpickleWrapper.__new__(CloudpickleWrapper)


class _MujocoWithIntegerJointTypes:
    """The `mujoco` module, with plain integers for the members of `mjtJoint`."""

    def __init__(self, mujoco: Any) -> None:
        self._mujoco = mujoco
        self.mjtJoint = SimpleNamespace(**{name: int(value) for name, value in mujoco.mjtJoint.__members__.items()})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mujoco, name)


def _patch_joint_types(mujoco_utils: Any) -> None:
    """Gymnasium-Robotics 1.4 asserts `np.int32 in (mjtJoint, ...)`, which is false from MuJoCo 3.12."""
    mujoco_utils.mujoco = _MujocoWithIntegerJointTypes(mujoco_utils.mujoco)


def _record_ale_arguments(vector_env: Any) -> None:
    """`AtariVectorEnv` does not keep its arguments, which `native` needs to copy it and to undo its clipping."""
    initialize = vector_env.AtariVectorEnv.__init__
    signature = inspect.signature(initialize)

    @wraps(initialize)
    def initialize_and_record(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        self.constructor_arguments = {name: value for name, value in bound.arguments.items() if name != "self"}

    vector_env.AtariVectorEnv.__init__ = initialize_and_record


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "gymnasium_robotics.utils.mujoco_utils": _patch_joint_types,
    "ale_py.vector_env": _record_ale_arguments,
}


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _PATCHES[self.name](module)


class _PatchingFinder:
    """Patches a module when it is imported, because importing these optional packages ahead of use is slow."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _PATCHES else None
        if spec is not None and spec.origin is not None:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec
