"""An agent's one way to run a computation: chooses its executor, and checks the guards before each replay."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from workbench.core.batch import Batch
from workbench.execution.cpu.replay import CpuReplayExecutor
from workbench.execution.cuda.executor import CudaGraphExecutor
from workbench.execution.eager import EagerExecutor
from workbench.execution.executor import Computation, Executor, active_capture, add_host_callback, pause_capture
from workbench.execution.guards.call_log import CallLog
from workbench.execution.guards.capture_policy import CapturePolicy
from workbench.execution.guards.dependencies import Dependencies
from workbench.execution.guards.guards import ChangeDetector
from workbench.execution.guards.trace import Trace
from workbench.nets.inputs import as_tensor

_MAX_PROGRAM_COUNT, _MAX_COMPUTATION_COUNT = 16, 64
_MAX_INPUT_SIZE = 20_000_000  # a program keeps its memory, and a capture holds every intermediate array at once
_MIN_USEFUL_CALL_COUNT, _MAX_EARLY_INVALIDATIONS = 20, 10
_EAGER = EagerExecutor()
_TENSOR_INPUT_DEVICES = ("cuda",)
_NOT_ARRAYS = "an input is a CPU tensor or sequences of varying shape, not a NumPy array"


class ExecutionMode(Enum):
    ACT = "act"
    """Calls no loss, so a user's loss does not prevent its capture."""
    MEASURE = "measure"
    LEARN = "update"


class Owner(Protocol):
    """The `nn.Module` whose computations a dispatcher runs."""

    device: torch.device
    tape: bool
    """With False, nothing is captured."""
    compile: bool
    """With True, code is captured even if it does not declare `capturable`."""

    def list_uncalled_attributes(self, mode: ExecutionMode) -> Collection[str]:
        """The callable attributes that a computation of `mode` does not call, and so cannot prevent its capture."""


class Choice(NamedTuple):
    """How the latest call of a computation ran."""

    mode: ExecutionMode
    executor: Executor
    reason: str
    """Why the executor is the eager one."""


@dataclass(slots=True)
class _Entry:
    """A choice, and the guards under which it holds."""

    choice: Choice
    find_change: ChangeDetector
    is_user_code: bool
    early_invalidation_count: int
    """How many of its predecessors in a row were invalidated too soon to repay their capture."""
    call_count: int = 0
    obstacle: str = ""
    unconfirmed_trace: Trace | None = None
    checked_scope: object = None


class Dispatcher:
    """The executors of one `Owner`, by computation and by the shapes of its inputs."""

    def __init__(self) -> None:
        self.choices: dict[Hashable, Choice] = {}
        """By the computation's key."""
        self._programs: dict[tuple[Any, ...], _Entry] = {}
        self._refusals: dict[Hashable, _Entry] = {}
        self._scope: object = None

    @property
    def program_count(self) -> int:
        return len(self._programs)

    def run(
        self,
        owner: Owner,
        function: Computation,
        inputs: Any,
        key: Hashable,
        mode: ExecutionMode,
        eager_reason: str = "",
    ) -> Any:
        """`function(inputs)` as NumPy arrays that the next call may overwrite. `key` identifies `function`."""
        if eager_reason or not owner.tape:
            return self._run_eagerly(function, inputs, key, Choice(mode, _EAGER, eager_reason or "tape=False"))
        cache_key = key, owner.compile
        if (entry := self._refusals.get(cache_key)) is not None:
            if not (change := entry.find_change()):
                entry.call_count += 1
                return self._run_eagerly(function, inputs, key, entry.choice)
            del self._refusals[cache_key]
        parts: list[Any] = [cache_key]
        arrays: list[Any] = []
        if reason := _find_eager_context(mode) if _flatten_inputs(inputs, parts, arrays) else _NOT_ARRAYS:
            return self._run_eagerly(function, inputs, key, Choice(mode, _EAGER, reason))
        signature, unconfirmed = tuple(parts), None
        if entry is None and (entry := self._programs.get(signature)) is not None:
            scope = self._scope
            is_checked = scope is not None and entry.checked_scope is scope and not entry.is_user_code
            if is_checked or not (change := entry.find_change()):
                entry.checked_scope = scope
                entry.call_count += 1
                if entry.unconfirmed_trace is None:
                    self.choices[key] = choice = entry.choice
                    return choice.executor.run(function, inputs, arrays)
                unconfirmed = entry
        self._programs.pop(signature, None)
        if (size := sum(math.prod(array.shape) for array in arrays)) > _MAX_INPUT_SIZE:
            reason = f"the inputs have {size:,} values; the limit is {_MAX_INPUT_SIZE:,}"
            return self._run_eagerly(function, inputs, key, Choice(mode, _EAGER, reason))
        policy = CapturePolicy(owner, owner.compile, owner.list_uncalled_attributes(mode))  # type: ignore[arg-type]
        invalidation_count, obstacle = 0, policy.obstacle
        if entry is not None and entry.is_user_code and entry.call_count < _MIN_USEFUL_CALL_COUNT:
            invalidation_count = entry.early_invalidation_count + (unconfirmed is None)
            if invalidation_count >= _MAX_EARLY_INVALIDATIONS:
                obstacle = obstacle or entry.obstacle or f"uses {change}, which keeps changing"
        executor = unconfirmed.choice.executor if unconfirmed else _create_executor(owner.device)
        is_unstable = invalidation_count >= _MAX_EARLY_INVALIDATIONS and not policy.is_builtin
        entry = _Entry(Choice(mode, executor, ""), str, is_unstable, invalidation_count, obstacle=obstacle)
        if not obstacle:
            return self._capture(function, inputs, signature, policy, entry, unconfirmed)
        entry.find_change = policy.guards.compile_detector()
        self._refuse(cache_key, entry, policy)
        return _EAGER.run(function, inputs, arrays)

    def get_scalar(self, name: str, read_value: Callable[[str], float], device: torch.device) -> Tensor:
        """A 0-d tensor that holds `read_value(name)` in every execution."""
        value = np.empty((), np.float32)
        add_host_callback(lambda: value.fill(read_value(name)), value)
        if (capture := active_capture.get()) is not None:
            capture.on_scalar_read(name)
        return as_tensor(value, device)

    def sample_normal(self, get_rng: Callable[[], np.random.Generator], shape: Any, device: torch.device) -> Tensor:
        """Standard normal values that every execution draws anew from `get_rng()`."""
        values = np.empty(shape, np.float32)
        add_host_callback(lambda: get_rng().standard_normal(dtype=np.float32, out=values), values)
        return as_tensor(values, device)

    add_host_callback = staticmethod(add_host_callback)
    pause_capture = staticmethod(pause_capture)

    @contextmanager
    def assume_unchanged(self) -> Iterator[None]:
        """Inside, the caller changes nothing, so the guards of built-in code are checked only once."""
        self._scope = object()
        try:
            yield
        finally:
            self._scope = None

    def invalidate(self) -> None:
        self.choices, self._programs, self._refusals = {}, {}, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, ()  # a copy of the owner has other memory

    def _run_eagerly(self, function: Computation, inputs: Any, key: Hashable, choice: Choice) -> Any:
        _store_bounded(self.choices, key, choice, _MAX_COMPUTATION_COUNT)
        return _EAGER.run(function, inputs, ())

    def _refuse(self, cache_key: tuple[Hashable, bool], entry: _Entry, policy: CapturePolicy) -> None:
        entry.choice = Choice(entry.choice.mode, _EAGER, f"the code {entry.obstacle}")
        _store_bounded(self._refusals, cache_key, entry, _MAX_COMPUTATION_COUNT)
        _store_bounded(self.choices, cache_key[0], entry.choice, _MAX_COMPUTATION_COUNT)
        if policy.opt_in:
            message = f"{policy.opt_in} cannot speed up code that {entry.obstacle}, so it runs in plain torch"
            warnings.warn(message, stacklevel=1)

    def _capture(
        self,
        function: Computation,
        inputs: Any,
        signature: tuple[Any, ...],
        policy: CapturePolicy,
        entry: _Entry,
        unconfirmed: _Entry | None,
    ) -> Any:
        """Call `function` and complete `entry`. User code is captured until it matches an `unconfirmed` trace."""
        trace = Trace(unconfirmed.unconfirmed_trace if unconfirmed else None) if policy.opt_in else None
        log, (cache_key, *_) = trace or CallLog(), signature
        result = entry.choice.executor.build(function, inputs, log)
        if not log.calls:  # a debugger's prompt suspends monitoring
            return result
        obstacle = log.obstacle or (trace.compare_with_previous(result) if trace else "")
        entry.is_user_code = log.has_user_code or not policy.is_builtin
        with_autograd = entry.choice.mode is ExecutionMode.LEARN
        dependencies = Dependencies(function, log, policy.root, with_autograd, entry.is_user_code)
        entry.find_change, entry.obstacle = dependencies.guards.compile_detector(), obstacle or dependencies.obstacle
        if entry.is_user_code and trace is None:
            entry.obstacle = "was patched into the library"
        if entry.obstacle:
            self._refuse(cache_key, entry, policy)
            return result
        if unconfirmed is not None and unconfirmed.find_change():
            # The call has a side effect, so the next call must find the program invalid.
            entry.find_change, entry.unconfirmed_trace = unconfirmed.find_change, trace
        elif entry.is_user_code and trace is not None and not trace.is_confirmed:
            entry.unconfirmed_trace = trace
        _store_bounded(self._programs, signature, entry, _MAX_PROGRAM_COUNT)
        _store_bounded(self.choices, cache_key[0], entry.choice, _MAX_COMPUTATION_COUNT)
        return result


def _create_executor(device: torch.device) -> Executor:
    return CudaGraphExecutor(device) if device.type == "cuda" else CpuReplayExecutor()


def _find_eager_context(mode: ExecutionMode) -> str:
    """Why nothing may be captured or replayed in the caller's context, if so."""
    if active_capture.get() is not None:
        return "it was called during the capture of another computation"
    if torch._C._is_any_autocast_enabled():
        return "it was called under torch.autocast"
    if mode is ExecutionMode.LEARN and not torch.is_grad_enabled():
        return "it was called under torch.no_grad"
    return ""


def _store_bounded(table: dict[Any, Any], key: Hashable, value: Any, max_count: int) -> None:
    table[key] = value
    if len(table) > max_count:
        del table[next(iter(table))]


def _flatten_inputs(tree: Any, signature: list[Any], arrays: list[Any]) -> bool:
    """Collect the structure and the leaves of `tree`. Returns whether all of them are NumPy arrays or GPU tensors."""
    if type(tree) is np.ndarray:
        signature += (tree.shape, tree.dtype)
        arrays.append(tree)
        return True
    if type(tree) is Batch or isinstance(tree, Mapping):
        signature += tree.keys()
        tree = tree.values()
    elif type(tree) is Tensor and tree.device.type in _TENSOR_INPUT_DEVICES and not tree.requires_grad:
        signature += (tree.shape, tree.dtype, tree.device)
        arrays.append(tree)
        return True
    elif type(tree) is not tuple:
        return False
    for part in tree:  # noqa: SIM110 - a generator costs more here
        if not _flatten_inputs(part, signature, arrays):
            return False
    return True
