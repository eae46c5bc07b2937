"""The conditions under which a capture stays valid, compiled into one function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.execution.guards.modifications import modification_count, watch_dict

ChangeDetector = Callable[[], str]
"""Returns the label of the first condition that no longer holds, or an empty string."""


_DETECTOR = """
def find_change():
    global checked_count
    try:
        if (count := modification_count.value) != checked_count:
            pass{watched}
            checked_count = count{unwatched}
    except (LookupError, AttributeError, ValueError, RuntimeError):
        return "a deleted value"
    return ""
"""


class Guards:
    """Collects conditions as source text, because bytecode checks them faster than a loop over closures.

    A condition that `is_watched` depends only on watched dicts, or on a function's code and defaults. It is checked
    only after one of those has changed somewhere in the process.
    """

    def __init__(self) -> None:
        self._labels: dict[tuple[str, bool], str] = {}
        self._namespace: dict[str, Any] = {"modification_count": modification_count, "checked_count": -1}
        self._watched_ids: set[int] = set()

    def __len__(self) -> int:
        return len(self._labels)

    def watch_dict(self, table: Any) -> None:
        """For a dict that rarely changes. Later conditions on its length and items are watched."""
        watch_dict(table)
        self._watched_ids.add(id(table))
        self._bind_operand(table)

    def require(self, label: str, template: str, *operands: Any, is_watched: bool = False) -> None:
        """Add the condition `template`, whose format fields stand for `operands`. Operands never become source."""
        self._labels.setdefault((template.format(*map(self._bind_operand, operands)), is_watched), label or "a value")

    def require_value(self, label: str, value: Any, template: str, *operands: Any, is_watched: bool = False) -> None:
        """The expression `template` must give the object `value` or, for a number or a string, an equal one."""
        expected = f"{{{len(operands)}}}"
        condition = f"{template} is {expected}"
        if type(value) in (int, float, str):
            condition += f" or type({template}) is type({expected}) and {template} == {expected}"
        self.require(label, condition, *operands, value, is_watched=is_watched)

    def require_item(self, label: str, container: Any, key: Any) -> None:
        is_watched = id(container) in self._watched_ids
        self.require_value(label, container[key], "{0}[{1}]", container, key, is_watched=is_watched)

    def require_length(self, label: str, container: Any) -> None:
        condition = f"len({{0}}) == {len(container)}" if len(container) else "not {0}"
        self.require(label, condition, container, is_watched=id(container) in self._watched_ids)

    def require_tensor(self, label: str, tensor: Tensor, with_autograd: bool) -> None:
        """Its memory and layout. Each replay reads the current values."""
        if with_autograd:
            hooks = "" if tensor._backward_hooks else " and not {0}._backward_hooks"
            self.require(label, "{0}.requires_grad is {1}" + hooks, tensor, tensor.requires_grad)
        if tensor.layout is torch.strided and not (tensor.is_nested or torch.nn.parameter.is_lazy(tensor)):
            condition = "{0}.data_ptr() == {1} and {0}.shape == {2} and {0}.stride() == {3} and {0}.dtype is {4}"
            self.require(label, condition, tensor, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)

    def require_array(self, label: str, array: np.ndarray) -> None:
        condition = "{0}.tobytes() == {1} and {0}.shape == {2} and {0}.dtype is {3}"
        self.require(label, condition, array, array.tobytes(), array.shape, array.dtype)

    def compile_detector(self) -> ChangeDetector:
        lines = {True: "", False: ""}
        for (condition, is_watched), label in self._labels.items():
            lines[is_watched] += f"\n{'    ' * (2 + is_watched)}if not ({condition}): return {label!r}"
        exec(
            compile(_DETECTOR.format(watched=lines[True], unwatched=lines[False]), "<guards>", "exec"), self._namespace
        )
        return self._namespace.pop("find_change")

    def _bind_operand(self, operand: Any) -> str:
        self._namespace[name := f"v{id(operand):x}"] = operand
        return name
