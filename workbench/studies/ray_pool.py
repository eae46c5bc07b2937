"""Workers on a Ray cluster. Checkpoints and results travel with the reports, so no disk has to be shared."""

from __future__ import annotations

import tempfile
import uuid
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from workbench.core.array_files import replace_atomically
from workbench.core.extras import require_extra
from workbench.studies.jobs import CHECKPOINT, DEPENDENCIES, RESULT, Report, execute_job

Files = dict[str, bytes]
_FILE_NAMES = (DEPENDENCIES, CHECKPOINT, RESULT)
"""In write order: the dependencies must cover the checkpoint, and the result marks the run as finished."""


class RayPool:
    def __init__(self, size: int, gpus: int) -> None:
        require_extra("ray")
        self.size, self._ray = size, import_module("ray")
        if not self._ray.is_initialized():
            try:
                self._ray.init(address="auto")  # never starts a cluster, which would listen on the network
            except ConnectionError as error:
                raise ConnectionError(f"backend='ray' needs a running cluster, or ray.init() first. {error}") from None
        # Ray's own retries would start from the beginning, and the sweep's start from the last checkpoint.
        options = {"num_cpus": 1, "num_gpus": gpus, "max_retries": 0}
        # A unique runtime env gets new worker processes. Reused ones would hold modules that earlier tasks imported.
        runtime_env = {"env_vars": {"WORKBENCH_SWEEP_ID": uuid.uuid4().hex}}
        self._task = self._ray.remote(**options, runtime_env=runtime_env)(_execute_remote_job)
        self._busy: dict[Any, tuple[int, Path]] = {}

    def start(self, index: int, payload: bytes, directory: Path) -> None:
        self._busy[self._task.remote(payload, _read_files(directory, DEPENDENCIES, CHECKPOINT))] = index, directory

    def poll_reports(self, timeout: float) -> Iterator[tuple[int, Report]]:
        ray = self._ray
        ray.wait(list(self._busy), timeout=timeout)
        for stream in ray.wait(list(self._busy), num_returns=len(self._busy), timeout=0)[0]:
            index, directory = self._busy[stream]
            try:
                report, files = ray.get(next(stream))
            except (ray.exceptions.RayError, StopIteration) as error:
                report, files = Report("lost", error=f"The worker was lost: {error}"), {}
            _write_files(files, directory)
            if report.event == "finished":
                for name in {CHECKPOINT, DEPENDENCIES} - files.keys():
                    (directory / name).unlink(missing_ok=True)
            if report.is_last:
                del self._busy[stream]
            yield index, report

    def close(self) -> None:
        for stream in self._busy:
            self._ray.cancel(stream, force=True)


def _execute_remote_job(payload: bytes, files: Files) -> Iterator[tuple[Report, Files]]:
    with tempfile.TemporaryDirectory(prefix="workbench-") as temporary_directory:
        _write_files(files, directory := Path(temporary_directory))
        for report in execute_job(payload, directory):
            yield report, _read_files(directory, *_FILE_NAMES) if report.event in ("saved", "finished") else {}


def _read_files(directory: Path, *names: str) -> Files:
    return {name: (directory / name).read_bytes() for name in names if (directory / name).exists()}


def _write_files(files: Files, directory: Path) -> None:
    for name in _FILE_NAMES:
        if name in files:
            with replace_atomically(directory / name) as temporary_path:
                temporary_path.write_bytes(files[name])
