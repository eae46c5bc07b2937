"""Intercepts each torch operator of one call, forward and backward, and detects what a replay could not repeat."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.core.batch import tree_map
from workbench.execution.executor import Capture, Computation, active_capture
from workbench.execution.tensors import detach_tensors, iterate_tensors

_aten = torch.ops.aten
_UNDECLARED_VIEWS = (_aten._unsafe_view.default, _aten.unsafe_split.Tensor)
_MAX_DECOMPOSED_LSTM_SIZE = 1 << 17  # of a tensor. Beyond it, oneDNN has the faster backward pass.
_HOST_READ_METHODS = (
    Tensor.numpy,
    Tensor.tolist,
    Tensor.__array__,
    Tensor.__repr__,
    Tensor.__format__,
    Tensor.register_hook,
)
_TENSOR_FACTORIES = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_HOST_READ_OBSTACLE = "turns a tensor into a Python value (as .item(), `if` and torch.distributions' validate_args do)"


class OperatorRecorder(TorchDispatchMode):
    """A subclass defines `_record_operator`, which gets each operator that is not a view."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def record_call(self, function: Computation, inputs: Any) -> Any:
        """`function(inputs)`, detached."""
        token = active_capture.set(self._capture)
        try:
            # The backward pass stays on this thread, where calls are logged.
            with (
                torch.inference_mode(False),
                torch.autograd.set_multithreading_enabled(False),
                _HostReadDetector(self._capture),
                self,
                self._capture.monitor_calls(),
            ):
                result = function(inputs)
        finally:
            active_capture.reset(token)
        return tree_map(detach_tensors, result)  # its autograd graph would keep private memory alive

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_inside, self._capture.is_inside_operator = self._capture.is_inside_operator, True
        try:
            return self._dispatch_operator(op, args, kwargs or {})
        finally:
            self._capture.is_inside_operator = was_inside

    def _dispatch_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        capture = self._capture
        if not capture.is_paused:
            capture.obstacle = capture.obstacle or _find_obstacle(op, args, kwargs)
        if capture.is_paused or capture.obstacle:
            return op(*args, **kwargs)
        if op is _aten.lift_fresh.default and args[0].untyped_storage().resizable():
            op = _aten.clone.default  # the result of torch.tensor(...) may be mutated, so each replay copies it
        if op.is_view or op in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags:
            result = op(*args, **kwargs)
        else:
            capture.on_operator_start(op, args, kwargs)
            result = self._record_operator(op, args, kwargs)
        if not capture.obstacle:
            capture.on_operator_end(op, result)
        return result

    def _record_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Execute `op`, add it to the capture's entries, and return its result."""
        raise NotImplementedError

    def _call_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Execute `op`, and set the capture's obstacle if a replay could not hold its result."""
        result = op(*args, **kwargs)
        if not (result is None or isinstance(result, Tensor | tuple | list)):
            self._capture.obstacle = _HOST_READ_OBSTACLE
        elif not all(map(_has_plain_memory, outputs := list(iterate_tensors(result)))):
            self._capture.obstacle = _find_obstacle(op, outputs, {})
        return result


class _HostReadDetector(TorchFunctionMode):
    """Detects the reads of a tensor that bypass torch's dispatcher, and decomposes LSTMs on the CPU."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _HOST_READ_METHODS and not self._capture.is_paused:
            self._capture.obstacle = f"calls {function.__name__} on a tensor"
        if function in _TENSOR_FACTORIES and list(
            iterate_tensors([arg for arg in args if isinstance(arg, list | tuple)])
        ):
            self._capture.obstacle = f"gives {function.__name__} a list of tensors (torch.stack is fine)"
        if function is torch.lstm and _should_decompose_lstm(args):
            with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
                return function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _should_decompose_lstm(args: Any) -> bool:
    """Without oneDNN, torch decomposes an LSTM into operators that have lowerings, but only for float32."""
    is_large = max(tensor.numel() for tensor in iterate_tensors(args)) > _MAX_DECOMPOSED_LSTM_SIZE
    return not (is_large and torch.is_grad_enabled()) and not torch.is_autocast_enabled("cpu")


def _find_obstacle(op: Any, args: Any, kwargs: Any) -> str:
    if torch.is_inference_mode_enabled():  # in it, an operation that is called a view may copy
        return "uses torch.inference_mode (torch.no_grad is fine)"
    if not all(map(_has_plain_memory, iterate_tensors((args, kwargs)))):
        return f"has {op.overloadpacket.__name__} work on a sparse tensor, or on one without memory"
    if op.namespace not in ("aten", "prim", "prims"):
        return f"calls the custom operator {op}"
    is_masked = op is _aten.index.Tensor and any(
        tensor.dtype in (torch.bool, torch.uint8) for tensor in iterate_tensors(args[1])
    )
    if is_masked or (torch.Tag.dynamic_output_shape in op.tags and op is not _aten.index.Tensor):
        return f"calls {op.overloadpacket.__name__}, whose result's shape depends on the values"
    return ""


def _has_plain_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor._is_zerotensor() or tensor.is_nested or tensor.is_meta)
