"""One run of a sweep, as a worker executes it, and its result file."""

from __future__ import annotations

import gc
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from workbench.assembly import experiment
from workbench.checkpoint.codec import CheckpointCodec
from workbench.checkpoint.file import FILE_NAME as CHECKPOINT
from workbench.checkpoint.file import get_package_versions
from workbench.core.array_files import ArrayFile, FileFormatError, wrap_format_errors, write_arrays
from workbench.core.workers.dependencies import Dependencies
from workbench.core.workers.payloads import pack_object, unpack_object
from workbench.core.workers.snapshots import Patch, Request, Snapshot
from workbench.core.workers.tracking import RestartRequired, Tracker
from workbench.studies.labels import format_setting
from workbench.training.history.history import History
from workbench.training.history.table import Table
from workbench.training.run import Run

RESULT = "run.result"
DEPENDENCIES = "run.dependencies"
FAILURE = "run.failure"
_FILE_TYPES = {RESULT: "result of a sweep", DEPENDENCIES: "dependency list of a sweep", FAILURE: "failure of a sweep"}
_VERSION = 1
_REPORT_SECONDS = 0.25
Score = Literal["return", "success"]


class Report(NamedTuple):
    """From a worker. "saved" and "finished" mean that the run's directory has new files.

    With "restart", the job must start again with a snapshot that has the `requests`.
    """

    event: Literal["running", "saved", "finished", "failed", "lost", "restart"]
    steps: int = 0
    scores: tuple[float, ...] = ()
    error: str = ""
    requests: tuple[Request, ...] = ()

    @property
    def is_last(self) -> bool:
        return self.event not in ("running", "saved")


@dataclass(frozen=True)
class Job:
    algorithm: Any
    """An `Algorithm`, because workers lack the notebook's registrations. Only its name after `load_study`."""
    env: Any
    """None for a run that `load_study` found."""
    spec: EnvSpec | None
    """A worker does not know the ids that a notebook has registered."""
    settings: dict[str, Any]
    evaluation_steps: tuple[int, ...]
    """The steps at which the run is scored: env steps or, offline, updates."""
    episodes: int
    score: Score
    checkpoint_seconds: float
    keep_run: bool
    origin: dict[str, Any] | None = None
    """For `load_study`: the `row` of the table, and a name and a digest for the `env` and each of the `parts`."""
    resolved_settings: dict[str, str] | None = None
    """The repr of each setting, presets included."""
    patches: tuple[Patch, ...] = ()

    def build_run(self) -> Run:
        return experiment(self.algorithm, self.env, **self.settings)

    def read_scores(self, history: History) -> tuple[float, ...]:
        """A score for each of the `evaluation_steps` that the run has reached."""
        table = history.tables["scores"]
        if len(table) and (self.score not in table.names or not np.isfinite(table.column(self.score)).all()):
            raise ValueError(
                "score='success' needs info['is_success'] or info['success'] at the end of every episode"
                if self.score == "success"
                else "An evaluation's return is not finite"
            )
        return tuple(table.column(self.score).tolist()) if len(table) else ()


def pack_job(job: Job, snapshot: Snapshot) -> bytes:
    """The job and its patches are pickled separately, because unpickling them imports the user's modules."""
    return pack_object((snapshot, pack_object(job.patches), pack_object(replace(job, patches=()))))


def execute_job(payload: bytes, directory: Path) -> Iterator[Report]:
    """Execute a job from `pack_job`. It resumes from a checkpoint in `directory`."""
    snapshot, patches, packed_job = unpack_object(payload)
    tracker = Tracker(snapshot, patches, directory)
    try:
        with warnings.catch_warnings(record=True) as caught, tracker.track_job():
            warnings.simplefilter("default", UserWarning)
            warnings.filterwarnings("ignore", ".*Overriding environment")  # each job imports the user's modules again
            job: Job = unpack_object(packed_job, tracker.record_name)
            yield from _run_job(job, directory, tracker, caught)
        if not job.keep_run:
            _delete_checkpoint(directory)
        (directory / DEPENDENCIES).unlink(missing_ok=True)
    except RestartRequired as restart:
        yield Report("restart", requests=restart.requests)
    except (Exception, SystemExit):
        yield Report("failed", error=traceback.format_exc())
    else:
        yield Report("finished")


def read_header(path: Path) -> dict[str, Any]:
    """Read the header of a `RESULT`, `DEPENDENCIES` or `FAILURE` file."""
    return ArrayFile(path, _FILE_TYPES[path.name], _VERSION).header


def read_dependencies(directory: Path) -> Dependencies:
    """The dependencies of the result in `directory`, or else of its checkpoint. Empty if it has neither."""
    for name in (RESULT, DEPENDENCIES):
        with suppress(FileNotFoundError, FileFormatError):
            return read_header(directory / name).get("dependencies", {})
    return {}


def write_failure(job: Job, error: str, directory: Path) -> None:
    """Record `error`, so that `load_study` counts the failed run too."""
    header = _build_header(job) | {"settings": job.resolved_settings, "marks": job.evaluation_steps, "error": error}
    write_arrays(directory / FAILURE, _FILE_TYPES[FAILURE], _VERSION, header, {}, "xxh128")


def read_result(directory: Path) -> tuple[History, dict[str, Any]]:
    """A finished run's history, and the header, whose `notes` are the warnings that it gave."""
    file = ArrayFile(directory / RESULT, _FILE_TYPES[RESULT], _VERSION)
    with wrap_format_errors(directory / RESULT, Exception):
        codec, tree = CheckpointCodec.from_file(file)
        return History.from_data(codec.decode(tree)), file.header | {"notes": list(file.header["notes"])}


def _run_job(job: Job, directory: Path, tracker: Tracker, caught: list[warnings.WarningMessage]) -> Iterator[Report]:
    if job.spec is not None:
        gym.registry[job.spec.id] = job.spec
    with closing(job.build_run()) as run:
        tracker.require_synchronized()
        _restore_checkpoint(run, directory, tracker)
        yield from _train_run(job, run, directory, tracker)
        if job.keep_run:
            _save_checkpoint(run, directory, tracker)
        warning_messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    _write_result(job, run, warning_messages, directory, tracker.collect_dependencies())


def _restore_checkpoint(run: Run, directory: Path, tracker: Tracker) -> None:
    """A checkpoint that is corrupt, or whose dependencies are unknown, is deleted."""
    if not (directory / CHECKPOINT).exists():
        return
    try:
        dependencies = read_header(directory / DEPENDENCIES)["dependencies"]
        run.restore(directory)
    except (FileNotFoundError, FileFormatError) as error:
        warnings.warn(f"{error}. That run was retrained.", stacklevel=1)
    else:
        tracker.restored_dependencies = dependencies
        tracker.require_synchronized()
        return
    _delete_checkpoint(directory)  # outside the handler, whose traceback keeps the file memory-mapped


def _delete_checkpoint(directory: Path) -> None:
    gc.collect()  # Windows refuses to delete a file that is memory-mapped, even by an unreachable object
    for name in (CHECKPOINT, DEPENDENCIES):
        (directory / name).unlink(missing_ok=True)


def _save_checkpoint(run: Run, directory: Path, tracker: Tracker) -> None:
    """The dependencies are written before a checkpoint is replaced, so that they always cover it."""
    if not (directory / CHECKPOINT).exists():
        for name in (DEPENDENCIES, RESULT):  # of a lost checkpoint, or corrupt; `save` requires an empty directory
            (directory / name).unlink(missing_ok=True)
        run.save(directory)
        _write_dependencies(tracker.collect_dependencies(), directory)
    else:
        _write_dependencies(tracker.collect_dependencies(), directory)
        run.save(directory)


def _write_dependencies(dependencies: Dependencies, directory: Path) -> None:
    header = {"dependencies": dependencies}
    write_arrays(directory / DEPENDENCIES, _FILE_TYPES[DEPENDENCIES], _VERSION, header, {}, "xxh128")


def _train_run(job: Job, run: Run, directory: Path, tracker: Tracker) -> Iterator[Report]:
    scores, saved_at = run.history.tables.setdefault("scores", Table("return")), time.monotonic()
    while len(scores) < len(job.evaluation_steps):
        target_step, deadline = job.evaluation_steps[len(scores)], time.monotonic() + _REPORT_SECONDS
        if run.advance(target_step, lambda: time.monotonic() < deadline):  # noqa: B023
            result = run.evaluate(job.episodes, seed=job.settings["seed"], stochastic=run.settings.eval_stochastic)
            success = {} if result.success_rate is None else {"success": result.success_rate}
            scores.append(target_step, {"return": result.mean, **success})
        tracker.require_synchronized()
        current_scores = job.read_scores(run.history)
        if is_save_due := time.monotonic() - saved_at >= job.checkpoint_seconds:
            _save_checkpoint(run, directory, tracker)
            saved_at = time.monotonic()
        yield Report("saved" if is_save_due else "running", run.steps, current_scores)


def _build_header(job: Job) -> dict[str, Any]:
    return {"algorithm": str(job.algorithm), "versions": get_package_versions(), "origin": job.origin}


def _write_result(job: Job, run: Run, warning_messages: list[str], directory: Path, dependencies: Dependencies) -> None:
    header = _build_header(job) | {"name": run.name, "notes": warning_messages, "dependencies": dependencies}
    header["settings"] = {name: format_setting(value) for name, value in run.settings}
    codec = CheckpointCodec()
    arrays = codec.to_arrays(codec.encode(run.history.data()))
    write_arrays(directory / RESULT, _FILE_TYPES[RESULT], _VERSION, header, arrays, "xxh128")
