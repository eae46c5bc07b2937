"""Shares large instructions among threads while that is measurably faster. The thread count changes no result."""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from time import perf_counter

import torch

from workbench.core.addresses import allocate_aligned_zeros
from workbench.execution.cpu.interpreter import SLOT_BYTES, poll_slot, run_instructions

replay_thread_count: ContextVar[int | None] = ContextVar("replay_thread_count", default=None)
"""The most threads that a replay may use. By default it is torch's number of threads."""

_MAX_THREAD_COUNT = 8
_CALIBRATION_COUNT = 3
_MIN_SERIAL_SECONDS = 50e-6  # the gain on a shorter step does not justify a core that polls
_MAX_TIME_RATIO = 0.9  # of a threaded run to a serial one, for the threads to count as a gain
_INITIAL_BUDGET_SECONDS, _MAX_BUDGET_SECONDS = 0.002, 0.02
_BACKOFF_RATIO, _MAX_BACKOFF_SECONDS = 50, 10.0


class _WorkerPool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._memory = allocate_aligned_zeros(_MAX_THREAD_COUNT * SLOT_BYTES)
        self.slots = self._memory.ctypes.data
        self._pool = ThreadPoolExecutor(_MAX_THREAD_COUNT, "workbench")
        self._futures: dict[int, Future[None]] = {}

    def start_workers(self, thread_count: int) -> None:
        for worker_index in range(1, thread_count):
            if worker_index not in self._futures or self._futures[worker_index].done():
                self._futures[worker_index] = self._pool.submit(poll_slot, self.slots, worker_index)


_worker_pool = _WorkerPool()


class ThreadedStep:
    """Runs `row_count` instructions from `address`, and compares each threaded run's duration with a serial one's.

    The time saved is added to a budget. When the budget is negative, as on busy cores, the step runs serially for
    `_BACKOFF_RATIO` times the loss, which bounds the slowdown at about 2%.
    """

    def __init__(self, address: int, row_count: int) -> None:
        self._address, self._row_count = address, row_count
        self._serial_seconds, self._serial_count = math.inf, 0
        self._budget_seconds, self._backoff_end_time = _INITIAL_BUDGET_SECONDS, 0.0

    def __call__(self) -> None:
        thread_count, start_time = (
            min(replay_thread_count.get() or torch.get_num_threads(), _MAX_THREAD_COUNT),
            perf_counter(),
        )
        is_worthwhile = self._serial_count >= _CALIBRATION_COUNT and self._serial_seconds >= _MIN_SERIAL_SECONDS
        if (
            thread_count > 1
            and is_worthwhile
            and start_time >= self._backoff_end_time
            and _worker_pool.lock.acquire(blocking=False)
        ):
            try:
                _worker_pool.start_workers(thread_count)
                run_instructions(self._address, self._row_count, _worker_pool.slots, thread_count)
            finally:
                _worker_pool.lock.release()
            self._update_budget(start_time, perf_counter())
        else:
            run_instructions(self._address, self._row_count)
            # A slowly rising minimum, which ignores preemptions.
            self._serial_seconds = min(perf_counter() - start_time, 1.05 * self._serial_seconds)
            self._serial_count += 1

    def _update_budget(self, start_time: float, end_time: float) -> None:
        saved_seconds = _MAX_TIME_RATIO * self._serial_seconds - (end_time - start_time)
        self._budget_seconds = min(self._budget_seconds + saved_seconds, _MAX_BUDGET_SECONDS)
        if self._budget_seconds < 0:
            lost_seconds, self._budget_seconds = _INITIAL_BUDGET_SECONDS - self._budget_seconds, _INITIAL_BUDGET_SECONDS
            self._backoff_end_time = end_time + min(_BACKOFF_RATIO * lost_seconds, _MAX_BACKOFF_SECONDS)
