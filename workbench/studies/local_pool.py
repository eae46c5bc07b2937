"""Worker processes on this machine, each on a pipe of its own, so that one's crash leaves the others running."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe, set_start_method
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from joblib.externals.loky.backend import get_context

from workbench.studies.jobs import Report, execute_job

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class LocalPool:
    """loky's processes are new interpreters but, unlike `spawn`'s, do not run the user's script again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._processes: dict[Any, Any] = {}
        self._busy: dict[Any, int] = {}

    def start(self, index: int, payload: bytes, directory: Path) -> None:
        while len(self._processes) < self.size:  # all at once, since a large payload waits for its worker
            parent_pipe, child_pipe = Pipe()
            process = get_context("loky").Process(target=_serve_jobs, args=(child_pipe,), env=_ONE_THREAD)
            process.start()
            self._processes[parent_pipe] = process
            child_pipe.close()
        pipe = next(pipe for pipe in self._processes if pipe not in self._busy)
        self._busy[pipe] = index
        with suppress(OSError):  # `reports` will find the worker dead
            pipe.send((payload, directory))

    def poll_reports(self, timeout: float) -> Iterator[tuple[int, Report]]:
        ready = wait(list(self._busy), timeout)
        for pipe, index in list(self._busy.items()):
            # A dead worker's pipe stays open while the processes of its vector env live.
            if pipe not in ready and self._processes[pipe].is_alive():
                continue
            report = None
            with suppress(EOFError, OSError):
                report = pipe.recv() if pipe.poll() else None
            report = report or Report("lost", error=f"The worker died with exit code {self._terminate_worker(pipe)}")
            if report.is_last:
                del self._busy[pipe]
            yield index, report

    def close(self) -> None:
        for pipe in list(self._processes):
            self._terminate_worker(pipe)

    def _terminate_worker(self, pipe: Any) -> int:
        process = self._processes.pop(pipe)
        pipe.close()
        process.terminate()
        process.join()
        return process.exitcode


def _serve_jobs(pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep's process decides what an interrupt means
    set_start_method(None, force=True)  # an AsyncVectorEnv cannot share its memory under loky's
    with suppress(EOFError, OSError):  # the parent process has exited
        while True:
            for report in execute_job(*pipe.recv()):
                pipe.send(report)
