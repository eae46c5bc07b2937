"""Decides from a module's structure, before anything runs, whether its computations may be captured."""

from __future__ import annotations

from collections.abc import Collection
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from workbench.core.introspection import get_module_name
from workbench.execution.guards.call_log import Origin, get_origin
from workbench.execution.guards.guards import Guards

HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOK_NAMES]
DECLARATION = "capturable"
_CAPTURABLE_TORCH_MODULES = {
    layer
    for layer in (*vars(nn.modules).values(), nn.modules.linear.NonDynamicallyQuantizableLinear)
    if isinstance(layer, type) and not issubclass(layer, nn.modules.lazy.LazyModuleMixin)
} - {nn.Module, nn.SyncBatchNorm}
"""torch's layers cannot declare it themselves. These keep their state in tensors, and communicate with no process."""


class CapturePolicy:
    """A replay repeats only arithmetic, so each module must declare `capturable = True`, unless `is_compiled`.

    The declaration counts on the instance or in the body of its own class. It is never inherited.

    Args:
        uncalled_names: the attributes of `root` that this computation never calls.
    """

    def __init__(self, root: nn.Module, is_compiled: bool, uncalled_names: Collection[str] = ()) -> None:
        self.root, self._is_compiled = root, is_compiled
        self.guards = Guards()
        """While they hold, so does this decision."""
        self.obstacle = "has a hook" if any(GLOBAL_HOOKS) else ""
        self.opt_in = "compile=True" if is_compiled else ""
        """How the user asked for capture, if at all. Only then is user code traced, and a fallback a warning."""
        self.is_builtin = True
        """Whether `root` consists of the library's capturable parts alone."""
        for hooks in GLOBAL_HOOKS:
            self.guards.watch_dict(hooks)
            self.guards.require_length("a global hook", hooks)
        children = [child for name, child in root.named_children() if name not in uncalled_names]
        self._inspect_module(root, uncalled_names)
        modules = [module for child in children for module in child.modules()]
        for module in modules:
            self._inspect_module(module, ())
        tables = [table for module in (root, *modules) for table in (module._parameters, module._buffers)]
        tensors = [tensor for table in tables for tensor in table.values() if tensor is not None]
        for tensor in tensors:
            self._inspect_hooks(tensor._backward_hooks)
        if not all(tensor.is_cpu or tensor.is_cuda for tensor in tensors):
            self.guards.require("a device", "not all(tensor.is_cpu or tensor.is_cuda for tensor in {0})", tensors)
            if not is_compiled:
                self.obstacle, self.opt_in = self.obstacle or "is not on the CPU or CUDA, and compile=False", ""

    def _inspect_module(self, module: nn.Module, uncalled_names: Collection[str]) -> None:
        attributes, label = vars(module), type(module).__name__
        self._inspect_declaration(module)
        self.guards.require_value(label, type(module), "type({0})", module)
        self.guards.watch_dict(module._modules)
        self.guards.require_length(label, module._modules)
        for name in module._modules:
            self.guards.require_item(name, module._modules, name)
        for name, value in attributes.items():
            if callable(value) and name not in uncalled_names:
                self._inspect_declaration(value)
                self.guards.require_item(name, attributes, name)
        for name in HOOK_NAMES:
            self._inspect_hooks(attributes.get(name))

    def _inspect_hooks(self, hooks: Any) -> None:
        if hooks:
            self.obstacle = "has a hook"
            self.guards.require_length("a hook", hooks)

    def _inspect_declaration(self, value: Any) -> None:
        """`value` is a module, or a callable attribute of one, such as a loss."""
        is_function = isinstance(value, FunctionType)
        definition = value if is_function else type(value)
        is_library = get_origin(get_module_name(definition)) is Origin.LIBRARY
        is_declared = _get_declaration(value)
        if is_declared is None:  # the library's functions and schedules have no class body to declare it in
            is_declared = definition in _CAPTURABLE_TORCH_MODULES or (is_library and not isinstance(value, nn.Module))
        if is_declared and is_library and DECLARATION not in getattr(value, "__dict__", ()):
            return
        self.is_builtin = False
        self.guards.require_value(DECLARATION, _get_declaration(value), "{0}({1})", _get_declaration, value)
        if is_declared:
            self.opt_in = self.opt_in or "capturable=True"
        elif not self._is_compiled:
            name = definition.__name__
            self.obstacle = self.obstacle or f"uses {name}, which does not declare capturable = True, and compile=False"


def _get_declaration(value: Any) -> bool | None:
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:  # functools.wraps copies the declaration of another function
        return None
    return attributes.get(DECLARATION, vars(type(value)).get(DECLARATION))
