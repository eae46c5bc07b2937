"""Chooses each run's directory, so that runs with other dependencies are neither reused nor overwritten."""

from __future__ import annotations

import itertools
from collections import defaultdict
from pathlib import Path

from workbench.core.workers.dependencies import DependencyChecker
from workbench.studies.jobs import read_dependencies
from workbench.studies.study import Trial


def assign_directories(trials: list[Trial], output_directory: Path) -> None:
    """Move each trial to the first revision (`DIGEST`, `DIGEST_2`, ...) whose saved runs are all up to date.

    All seeds share one revision, so that `load_study` never pools runs with different dependencies.
    """
    saved: dict[str, list[Path]] = defaultdict(list)
    for directory in output_directory.glob("*-seed-*"):
        saved[directory.name.rpartition("-seed-")[0]].append(directory)
    checker = DependencyChecker()

    def find_revision(digest: str) -> str:
        revisions = (f"{digest}_{number}" if number > 1 else digest for number in itertools.count(1))
        return next(name for name in revisions if all(map(checker.is_unchanged, map(read_dependencies, saved[name]))))

    digests = [trial.directory.name.rpartition("-seed-")[0] for trial in trials]
    revisions = {digest: find_revision(digest) for digest in set(digests)}
    for trial, digest in zip(trials, digests, strict=True):
        trial.directory = output_directory / f"{revisions[digest]}-seed-{trial.seed}"
