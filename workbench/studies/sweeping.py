"""`sweep`: schedules runs on workers and collects their reports."""

from __future__ import annotations

import warnings
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal

import joblib

from workbench.core import display
from workbench.core.array_files import FileFormatError
from workbench.core.checks import Count, NonNegative, validate_value
from workbench.core.workers.snapshots import Snapshot, find_patches, remove_version
from workbench.studies.grid import plan_study
from workbench.studies.jobs import FAILURE, Job, Score, pack_job, read_result, write_failure
from workbench.studies.local_pool import LocalPool
from workbench.studies.ray_pool import RayPool
from workbench.studies.revisions import assign_directories
from workbench.studies.study import Study, Trial

_MAX_WORKER_RETRIES = 2
_MAX_QUEUED_RAY_TASKS = 1000


def sweep(
    algorithm: Any,
    env: Any,
    grid: Mapping[str, Any] | None = None,
    *,
    steps: int,
    seeds: Any = 5,
    folder: Any = "runs/sweeps",
    workers: int | None = None,
    backend: Literal["local", "ray"] = "local",
    evaluations: int = 10,
    episodes: int = 10,
    score: Score = "return",
    checkpoint_seconds: float = 60,
    keep_runs: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Train every combination of the `grid` with every seed, in worker processes.

    Calling it again resumes the sweep. A failed run is reported, and the others continue.

    Args:
        algorithm, env: as for `experiment`, or a list of them. A variant in the `grid` may set its own `algorithm`.
        steps: of each run: env steps or, for an offline algorithm, updates.
        grid: for each setting, a list of the values to try. For settings that change together, give a dict of named
            variants under any heading: `{"agent": {"plain": {}, "mine": {"loss": my_loss, "lr": 1e-3}}}`.
        settings: the same for all runs, except where a variant has its own.
        seeds: the seeds, or their number.
        workers: by default one for each core, or as many as the cluster has room for.
        evaluations, episodes: how often each run is scored after its start, and on how many greedy episodes.
        score: what is compared: the episodes' mean "return", or their rate of "success".
        checkpoint_seconds: the interval between a run's checkpoints.
        keep_runs: keep each run's final checkpoint, for `study.load`.
    """
    backend = validate_value("backend", backend, Literal["local", "ray"])
    steps, workers = validate_value("steps", steps, Count), validate_value("workers", workers, Count | None)
    evaluations = min(validate_value("evaluations", evaluations, Count), steps)
    evaluation_steps = tuple(steps * index // evaluations for index in range(evaluations + 1))
    template = Job(
        algorithm,
        env,
        spec=None,
        settings=settings,
        evaluation_steps=evaluation_steps,
        episodes=validate_value("episodes", episodes, Count),
        score=validate_value("score", score, Score),
        checkpoint_seconds=validate_value("checkpoint_seconds", checkpoint_seconds, NonNegative),
        keep_run=validate_value("keep_runs", keep_runs, bool),
        patches=tuple(find_patches()),
    )
    grid = validate_value("grid", grid or {}, dict[str, Any])
    output_directory = Path(folder).expanduser().resolve()
    study = plan_study(template, grid, seeds, output_directory)
    assign_directories(study.trials, output_directory)

    warning_messages: list[str] = []
    for trial in study.trials:
        with suppress(FileNotFoundError, FileFormatError):
            warning_messages += _load_result(trial)
    pending = deque(index for index, trial in enumerate(study.trials) if trial.status == "waiting")
    if progress:
        display.hook.show_sweep(study)
    try:
        if pending:
            with closing(_create_pool(study, backend, workers, len(pending))) as pool:
                warning_messages += _run_pending_trials(study, pending, pool)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(study.describe_progress())
        raise
    finally:
        for trial in study.trials:
            trial.status = "waiting" if trial.status == "running" else trial.status
        study.over = True
        _notify_observers(study)
    if failures := study.failures:
        cause = study.runs.error[study.trials.index(failures[0])]
        warning_messages.append(
            f"{len(failures)} of {len(study.trials)} runs failed; see study.failures. The first: {cause}"
        )
    for message in dict.fromkeys(warning_messages):
        warnings.warn(message, stacklevel=2)
    return study


def _create_pool(study: Study, backend: str, workers: int | None, run_count: int) -> LocalPool | RayPool:
    if backend == "local":
        return LocalPool(min(workers or joblib.cpu_count(only_physical_cores=True), run_count))
    on_gpu = any("cuda" in str(trial.job.settings.get("device")) for trial in study.trials)
    return RayPool(workers or _MAX_QUEUED_RAY_TASKS, int(on_gpu))


def _run_pending_trials(study: Study, pending: deque[int], pool: LocalPool | RayPool) -> list[str]:
    """Returns the warnings that the runs gave."""
    warning_messages, active_count = [], 0
    lost_worker_counts: Counter[int] = Counter()
    snapshot = Snapshot()
    snapshot.add_values(("env_ids", remove_version(trial.job.spec.id)) for trial in study.trials if trial.job.spec)
    while pending or active_count:
        while pending and active_count < pool.size:
            trial = study.trials[index := pending.popleft()]
            (trial.directory / FAILURE).unlink(missing_ok=True)
            pool.start(index, pack_job(trial.job, snapshot), trial.directory)
            active_count += 1
        for index, report in pool.poll_reports(0.25):
            trial = study.trials[index]
            if not report.is_last:
                trial.status, trial.steps, trial.scores = "running", report.steps, report.scores
                continue
            active_count -= 1
            lost_worker_counts[index] += report.event == "lost"
            if report.event == "finished":
                warning_messages += _load_result(trial)
            elif report.event == "restart":
                snapshot.add_values(report.requests)
                pending.appendleft(index)
            elif report.event == "lost" and lost_worker_counts[index] <= _MAX_WORKER_RETRIES:
                trial.status = "waiting"
                pending.append(index)
            else:
                trial.status, trial.error = "failed", report.error
                with suppress(OSError):  # a full disk may be why the run failed, and must not stop the others
                    write_failure(trial.job, report.error, trial.directory)
        _notify_observers(study)
    return warning_messages


def _load_result(trial: Trial) -> list[str]:
    trial.history, header = read_result(trial.directory)
    trial.scores = trial.job.read_scores(trial.history)
    trial.status, trial.steps = "finished", trial.job.evaluation_steps[-1]
    return header["notes"]


def _notify_observers(study: Study) -> None:
    for observer in study.observers:
        observer(study)
