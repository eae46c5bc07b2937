"""One call of `train` or `start`: its progress, and the controls that a dashboard uses."""

from __future__ import annotations

import asyncio
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol

from workbench.core.jit import before_compiling
from workbench.training.context import Context

State = Literal["running", "paused", "finished", "stopped", "interrupted", "failed"]
_SLICE_SECONDS = 0.02


class TrainingLoop(Protocol):
    """What a session needs of its `Run`."""

    ctx: Context
    observers: list[Callable[[Session], None]]

    @property
    def steps(self) -> int: ...

    @property
    def is_at_env_step(self) -> bool: ...

    def advance(self, target: int | None, should_continue: Callable[[], bool]) -> bool: ...

    def finish_pending_updates(self) -> None: ...

    def check(self, **settings: Any) -> dict[str, Any]: ...

    def set(self, **settings: Any) -> None: ...


class Session:
    """Trains in short slices. The controls only queue requests, so any thread may use them."""

    def __init__(self, run: TrainingLoop, target: int, live: bool) -> None:
        self.run: Any = run
        self.first_step, self.target = run.steps, target
        self.last_step: int | None = None
        self.live = live
        """Whether it came from `start`, so that clicks can reach it."""
        self.awaited = False
        self.state: State = "running"
        self.error: BaseException | None = None
        self.seconds = 0.0
        """Spent training, without pauses."""
        self.observers: list[Callable[[Session], None]] = []
        """Called between slices, and once more at the end."""
        self.before_compiling: Callable[[], None] = lambda: None
        """Called in the middle of a slice, which is about to take seconds."""
        self._requests: deque[Callable[[], None]] = deque()
        self._pause_iteration: int | None = None
        self._progress_samples: deque[tuple[float, int]] = deque([(0.0, run.steps)], maxlen=150)
        self._task: asyncio.Task[None] | None = None

    @property
    def over(self) -> bool:
        return self.state not in ("running", "paused")

    @property
    def steps_per_second(self) -> float:
        """Over the last few seconds."""
        (first_time, first_steps), (last_time, last_steps) = self._progress_samples[0], self._progress_samples[-1]
        return (last_steps - first_steps) / (last_time - first_time) if last_time > first_time else 0.0

    @property
    def seconds_left(self) -> float | None:
        rate = self.steps_per_second
        return max(self.target - self.run.steps, 0) / rate if rate else None

    def pause(self) -> None:
        self._requests.append(lambda: self._set_state("paused"))

    def resume(self) -> None:
        self._requests.append(lambda: self._set_state("running"))

    def step(self) -> None:
        """Collect and learn for one more iteration, then pause."""
        self._requests.append(
            lambda: self._set_state("running", self.run.ctx.iteration + (1 if self.run.is_at_env_step else 2))
        )

    def stop(self) -> None:
        self._requests.append(lambda: self._set_state("stopped"))

    def change(self, **settings: Any) -> None:
        """`run.set`, before the next env step, so that `train(a); set(...); train(b)` repeats it exactly."""
        self.run.check(**settings)
        self._requests.extend([self.run.finish_pending_updates, lambda: self.run.set(**settings)])

    def __await__(self) -> Generator[Any, None, None]:
        assert self._task is not None, "only start() can be awaited"
        self.awaited = True
        try:
            yield from self._task.__await__()
        except asyncio.CancelledError:
            self.end("interrupted")  # the task itself may not have begun
            raise
        if self.error is not None:
            raise self.error

    def __repr__(self) -> str:
        return f"Session(to step {self.target:,})"

    # For the run

    def block(self) -> None:
        try:
            with _defer_interrupts() as interrupted:
                while not self.over and not interrupted:
                    self._run_slice(interrupted)
                    if self.state == "paused":
                        time.sleep(_SLICE_SECONDS)
                if interrupted:
                    self.end("interrupted")
        except BaseException as error:
            self.end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", error)
            raise

    def launch_task(self, loop: asyncio.AbstractEventLoop) -> None:
        self._task = loop.create_task(self._run_in_background())

    def end(self, state: State, error: BaseException | None = None) -> None:
        if not self.over:
            self.state, self.error, self.last_step = state, error, self.run.steps
            self._notify_observers()

    async def _run_in_background(self) -> None:
        try:
            while not self.over:
                with _defer_interrupts() as interrupted:
                    self._run_slice(interrupted)
                    if interrupted:
                        self.end("interrupted")
                await asyncio.sleep(_SLICE_SECONDS if self.state == "paused" else 0)
        except asyncio.CancelledError:
            self.end("interrupted")
            raise
        except (Exception, KeyboardInterrupt) as error:
            # Raised by `await`. The session may never be awaited, so the observers show it too.
            self.end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", error)

    def _run_slice(self, interrupted: list[int]) -> None:
        while self._requests and not self.over:
            self._requests.popleft()()
        if self.state == "running":
            start_time, ctx = time.perf_counter(), self.run.ctx

            def should_continue() -> bool:
                if interrupted or self._requests or ctx.iteration == self._pause_iteration:
                    return False
                return time.perf_counter() - start_time < _SLICE_SECONDS

            outer = before_compiling.set(self.before_compiling)
            try:
                reached = self.run.advance(self.target, should_continue)
            finally:
                before_compiling.reset(outer)
            self.seconds += time.perf_counter() - start_time
            self._progress_samples.append((self.seconds, ctx.env_step))
            if reached:
                return self.end("finished" if ctx.env_step >= self.target else "stopped")
            if ctx.iteration == self._pause_iteration:
                self._set_state("paused")
        if not self.over:
            self._notify_observers()

    def _set_state(self, state: State, pause_iteration: int | None = None) -> None:
        if state == "stopped":
            self.end(state)
        else:
            self.state, self._pause_iteration = state, pause_iteration

    def _notify_observers(self) -> None:
        for observer in (*self.run.observers, *self.observers):
            observer(self)


@contextmanager
def _defer_interrupts() -> Iterator[list[int]]:
    """Record a SIGINT in the yielded list and deliver it on exit. A second one is raised at once."""
    deferred: list[int] = []
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield deferred
        return

    def defer(number: int, frame: Any) -> None:
        if deferred:
            raise KeyboardInterrupt
        deferred.append(number)

    signal.signal(signal.SIGINT, defer)
    try:
        yield deferred
    finally:
        signal.signal(signal.SIGINT, previous)
    if deferred:
        previous(signal.SIGINT, None)
