"""Steps single envs in threads, which is faster for envs that release the GIL. It changes no result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain, pairwise
from time import perf_counter
from typing import Any

from workbench.envs.boundary import call_step

MAX_THREAD_COUNT = 32
_COMPARISON_INTERVAL, _MAX_GROWTH = 64, 1.1
_pool = ThreadPoolExecutor(MAX_THREAD_COUNT, "workbench-env")


class ThreadedStepper:
    """Divides the envs among `thread_count` threads.

    Args:
        is_adaptive: time threaded and sequential steps, and use the faster kind except at every 64th step.
    """

    def __init__(self, thread_count: int, is_adaptive: bool = False) -> None:
        self._thread_count, self._is_adaptive = min(thread_count, MAX_THREAD_COUNT), is_adaptive
        self._step_count, self._seconds = 0, [math.inf, math.inf]
        """The estimated duration of a sequential step, and of a threaded one."""

    def __call__(self, envs: Sequence[Any], actions: Sequence[Any]) -> Sequence[Any]:
        """Like `boundary.step_envs`."""
        if not self._is_adaptive:
            return _step_in_threads(envs, actions, self._thread_count)
        seconds, start_time = self._seconds, perf_counter()
        is_comparison = self._step_count % _COMPARISON_INTERVAL == 1
        is_threaded, self._step_count = (seconds[1] < seconds[0]) != is_comparison, self._step_count + 1
        results = _step_in_threads(envs, actions, self._thread_count if is_threaded else 1)
        # A slowly rising minimum, so that one preemption does not switch the kind.
        seconds[is_threaded] = min(perf_counter() - start_time, _MAX_GROWTH * seconds[is_threaded])
        return results


def _step_in_threads(envs: Sequence[Any], actions: Sequence[Any], thread_count: int) -> Sequence[Any]:
    def step_range(start: int, stop: int) -> list[Any]:
        return [call_step(envs[index].step, actions[index]) for index in range(start, stop)]

    own_range, *ranges = pairwise(len(envs) * part // thread_count for part in range(thread_count + 1))
    futures = [_pool.submit(step_range, *bounds) for bounds in ranges]
    try:
        results = step_range(*own_range)
    finally:
        wait(futures)  # after an error, no env may still be stepping when it is reset
    return tuple(zip(*results, *chain.from_iterable(future.result() for future in futures), strict=True))
