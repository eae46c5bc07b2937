"""The interface of the back ends, and the calls through which a computation talks to the one that captures it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor

Computation = Callable[[Any], Any]
"""From a tree of NumPy arrays to a tree of tensors."""
Step = Callable[[], Any]


class ValueCheck(NamedTuple):
    """A host callback that only validates the values of one-element `tensors`, so that a back end may defer it."""

    check: Callable[..., Any]
    tensors: Sequence[Tensor]

    def __call__(self) -> None:
        self.check(*(tensor.item() for tensor in self.tensors))


class Capture:
    """The state of one capture. Guards subclass it to observe the call; executors use only these members."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        """The executor's record of the call. A callable among them is a host callback."""
        self.obstacle = ""
        """Why the call cannot be replayed, if so. It completes "code that ..."."""
        self.is_paused = False
        """While it is set, operators are neither recorded nor guarded."""
        self.is_inside_operator = False

    def monitor_calls(self) -> AbstractContextManager[None]:
        """A context around the captured call."""
        return nullcontext()

    def on_operator_start(self, op: Any, args: Any, kwargs: Any) -> None:
        """Called before each recorded operator that is not a view."""

    def on_operator_end(self, op: Any, result: Any) -> None:
        """Called after each recorded operator."""

    def on_host_write(self, array: np.ndarray) -> None:
        """Called for an `array` that a host callback fills in every replay."""

    def on_attribute_read(self, owner: Any, name: str) -> None:
        """Called by objects that report which of their attributes are read."""

    def on_scalar_read(self, name: str) -> None:
        """Called for a setting that a host callback reads in every replay."""


active_capture: ContextVar[Capture | None] = ContextVar("active_capture", default=None)


class Executor(Protocol):
    """Runs one computation, on inputs of one structure, shape and dtype. It checks none of that: guards do.

    A replay repeats the operators of the captured call, on the present values of the inputs and of all other tensors.
    It runs no Python code of the computation except what `add_host_callback` registered.
    """

    name: ClassVar[str]
    fallback_operators: Sequence[str]
    """The operators that a replay still sends through torch's dispatcher one at a time."""

    def build(self, function: Computation, inputs: Any, capture: Capture) -> Any:
        """Call `function(inputs)` once and return its result as NumPy arrays.

        Unless that sets `capture.obstacle`, `run` may follow.
        """

    def run(self, function: Computation, inputs: Any, arrays: Sequence[np.ndarray]) -> Any:
        """`function(inputs)` as NumPy arrays that the next call may overwrite. `arrays` are the leaves of `inputs`."""


def add_host_callback(callback: Step, output: np.ndarray | None = None) -> None:
    """Call `callback` now, and at this point of every replay. `output` is the array that it fills, if any.

    On CUDA, callbacks run before the graph and so must read no tensor of it. A `ValueCheck` runs after the graph.
    """
    if (capture := active_capture.get()) is None or capture.is_paused:
        callback()
        return
    with pause_capture():
        callback()
    capture.entries.append(callback)
    if output is not None:
        capture.on_host_write(output)


def pause_capture(obstacle: str = "") -> AbstractContextManager[None]:
    """A context whose code is neither replayed nor guarded: one-time setup or, given an `obstacle`, eager code."""
    capture = active_capture.get()
    return _NOT_CAPTURING if capture is None else _pause(capture, obstacle)


_NOT_CAPTURING = nullcontext()


@contextmanager
def _pause(capture: Capture, obstacle: str) -> Iterator[None]:
    was_paused, capture.is_paused, capture.obstacle = capture.is_paused, True, capture.obstacle or obstacle
    try:
        yield
    finally:
        capture.is_paused = was_paused
