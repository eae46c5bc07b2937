"""`load_study`: the finished runs in a sweep's output directory, whichever release or code trained them."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.array_files import wrap_format_errors
from workbench.core.checks import Count, validate_arguments
from workbench.studies.jobs import FAILURE, RESULT, Job, Score, read_header, read_result
from workbench.studies.labels import deduplicate_labels
from workbench.studies.migrations import read_origin_from_checkpoint
from workbench.studies.study import Study, Trial

_Identity = tuple[str, str]
"""A label, and a digest that distinguishes objects with the same label."""


class _SavedRun(NamedTuple):
    trial: Trial
    digest: str
    columns: dict[str, Any]
    """The algorithm, the release and the settings."""
    identities: dict[str, _Identity]
    """The `env`, and the networks, losses and files that it was given."""
    row: int


@validate_arguments
def load_study(
    folder: Path = Path("runs/sweeps"),
    *,
    score: Score = "return",
    env: str | None = None,
    steps: Count | None = None,
    evaluations: Count | None = None,
) -> Study:
    """A study of the finished and failed runs in `folder`. It trains nothing, and needs none of the code that they had.

    There is a row for each combination of the settings, networks and losses that differ.

    Args:
        env, steps, evaluations: which runs to take, if `folder` has sweeps that differ in these.
    """
    paths = [path for name in (RESULT, FAILURE) for path in folder.expanduser().resolve().glob(f"*-seed-*/{name}")]
    directories = sorted({path.parent for path in paths if re.fullmatch(r"\w+-seed-\d+", path.parent.name)})
    runs = _remove_superseded_failures([_read_saved_run(directory, score) for directory in directories])
    if not any(run.trial.status == "finished" for run in runs):
        raise FileNotFoundError(f"There are no finished runs of a sweep in {folder}")
    _label_runs(runs)
    if env not in (None, *(envs := sorted({run.trial.env for run in runs}))):
        raise ValueError(f"{folder} has runs on {envs}, and none on {env!r}")
    runs = [run for run in runs if env in (None, run.trial.env)]
    available = sorted({run.trial.job.evaluation_steps for run in runs})
    matching = [item for item in available if steps in (None, item[-1]) and evaluations in (None, len(item) - 1)]
    if len(matching) != 1:
        description = "; ".join(f"steps={item[-1]}, evaluations={len(item) - 1}" for item in available)
        raise ValueError(f"Choose one of the sweeps in {folder}: {description}")
    runs = [run for run in runs if run.trial.job.evaluation_steps == matching[0]]
    for trial, *_ in runs:
        trial.scores = trial.job.read_scores(trial.history) if trial.history else ()
    rows = _compute_rows(runs)
    row_indices = dict(sorted(zip(rows, (run.row for run in runs), strict=True), key=lambda pair: -pair[1]))
    table = sorted(
        row_indices, key=lambda row: (row_indices[row], [(isinstance(value, str), value) for _, value in row])
    )
    for run, row in zip(runs, rows, strict=True):
        run.trial.setting = table.index(row)
    trials = sorted((run.trial for run in runs), key=lambda trial: (trial.setting, trial.env, trial.seed))
    study = Study([dict(row) for row in table], trials)
    study.over = True
    return study


def _read_saved_run(directory: Path, score: Score) -> _SavedRun:
    path = directory / (RESULT if (directory / RESULT).exists() else FAILURE)
    history, header = read_result(directory) if path.name == RESULT else (None, read_header(path))
    digest, _, seed = directory.name.rpartition("-seed-")
    with wrap_format_errors(path, LookupError, TypeError, AttributeError):
        evaluation_steps = tuple(map(int, history.tables["scores"].steps() if history else header["marks"]))
        algorithm = str(header["algorithm"])
        columns = {name: _parse_label(text) for name, text in header["settings"].items() if name != "seed"}
        columns = {"algorithm": algorithm, **columns, "release": str(header["versions"]["workbench"])}
        job = Job(algorithm, None, None, {}, evaluation_steps, 0, score, 0, True)
        origin = header.get("origin") or read_origin_from_checkpoint(directory, header["name"].partition(" on ")[2])
        origins = origin["parts"] | {"env": origin["env"]}
        identities = {name: (str(label), str(code_digest)) for name, (label, code_digest) in origins.items()}
        trial = Trial(0, "", int(seed), job, directory, "finished", evaluation_steps[-1], history=history)
        if history is None:
            trial.status, trial.steps, trial.error = "failed", 0, str(header["error"])
        return _SavedRun(trial, digest, columns, identities, int(origin["row"]))


def _remove_superseded_failures(runs: list[_SavedRun]) -> list[_SavedRun]:
    """Without the code versions that never finished a run, where another version with the same names did."""

    def get_key(run: _SavedRun) -> str:
        return repr([run.columns | {name: label for name, (label, _) in run.identities.items()}, run.row])

    finished = [run for run in runs if run.trial.status == "finished"]
    finished_digests, finished_keys = {run.digest for run in finished}, set(map(get_key, finished))
    return [run for run in runs if run.digest in finished_digests or get_key(run) not in finished_keys]


def _label_runs(runs: list[_SavedRun]) -> None:
    """Set each run's env name and code columns. Different objects with the same label are numbered."""
    for key in dict.fromkeys(key for run in runs for key in run.identities):
        identities = [run.identities.get(key, (run.columns.get(key, "default"), "")) for run in runs]
        # Digests from different releases cannot be compared, so they count only where one release has several.
        versions = {(run.columns["release"], *identity) for run, identity in zip(runs, identities, strict=True)}
        counts = Counter((release, label) for release, label, _ in versions)
        shared = {label for (_, label), count in counts.items() if count > 1}
        keys = [(label, code_digest * (label in shared)) for label, code_digest in identities]
        distinct = sorted(set(keys), key=str)
        labels = dict(zip(distinct, deduplicate_labels([label for label, _ in distinct]), strict=True))
        for run, identity in zip(runs, keys, strict=True):
            if key == "env":
                run.trial.env = labels[identity]
            else:
                run.columns[key] = labels[identity]


def _parse_label(text: str) -> Any:
    """A setting's repr, as a sweep's table shows it."""
    return json.loads(text) if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d+)?", text) else text.strip("'")


def _compute_rows(runs: list[_SavedRun]) -> list[tuple[tuple[str, Any], ...]]:
    """Each run's row in the table. A setting that differs only between envs or algorithms came from their presets."""
    column_values: dict[Any, set[Any]] = defaultdict(set)
    for trial, _, columns, *_ in runs:
        for name, value in columns.items():
            group = None if name in ("algorithm", "release") else (trial.env, columns["algorithm"])
            column_values[name, group].add(value)
    varied = dict.fromkeys(name for (name, _), values in column_values.items() if len(values) > 1)
    rows = [tuple((name, run.columns.get(name, "")) for name in varied) for run in runs]
    digests: dict[Any, set[str]] = defaultdict(set)
    for run, row in zip(runs, rows, strict=True):
        digests[row, run.trial.env].add(run.digest)
    if all(len(row_digests) == 1 for row_digests in digests.values()):
        return rows
    warnings.warn(
        "Some runs differ in something that their files do not name, which may be their env. They have rows of their "
        "own, distinguished by `code`, and those rows can be compared only on one env at a time, with env=.",
        stacklevel=4,
    )
    return [(*row, ("code", run.digest)) for run, row in zip(runs, rows, strict=True)]
