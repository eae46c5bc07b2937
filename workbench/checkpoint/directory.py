"""Decides whether a run may write to a checkpoint directory, and locks it during the write."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from workbench.core.array_files import TEMPORARY_PREFIX, FileFormatError, read_metadata

FILE_NAME, FILE_KIND = "run.checkpoint", "run"


class Lineage:
    """A version vector of the saves that a run's state descends from. Each restore starts a new branch."""

    def __init__(self, header: dict[str, Any] | None = None) -> None:
        self.save_counts = {} if header is None else _get_save_counts(header)
        self._branch = uuid.uuid4().hex[:16]

    def count_save(self) -> None:
        self.save_counts[self._branch] = self.save_counts.get(self._branch, 0) + 1

    def descends_from(self, header: dict[str, Any]) -> bool:
        return all(self.save_counts.get(branch, -1) >= count for branch, count in _get_save_counts(header).items())


class Writer(NamedTuple):
    """The run that is being saved."""

    identity: str
    name: str
    steps: int
    lineage: Lineage


def _get_save_counts(header: dict[str, Any]) -> dict[str, int]:
    """A header without a lineage counts as one branch that was saved at each env step."""
    return dict(header.get("lineage", {header["identity"]: header["steps"]}))


def check_directory(directory: Path, run: Writer, overwrite: bool) -> None:
    """Raise unless `directory` is new, is empty, or holds an earlier state of `run` (with `overwrite`, of any run)."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file, and a checkpoint is a directory")
    names = {path.name for path in directory.iterdir() if not path.name.startswith((TEMPORARY_PREFIX, ".DS_Store"))}
    if not names:
        return
    if FILE_NAME not in names:
        raise FileExistsError(f"{directory} is not a checkpoint and has other files, such as {min(names)}")
    try:
        header = json.loads(read_metadata(directory / FILE_NAME, FILE_KIND)["header"])
        is_ancestor, description = run.lineage.descends_from(header), f"{header['name']}, step {header['steps']:,}"
    except (FileFormatError, ValueError, KeyError, TypeError) as error:
        raise FileExistsError(f"{directory / FILE_NAME} is not a checkpoint, so it is not replaced ({error})") from None
    if not (is_ancestor or overwrite):
        content = "a later or diverged save of this run" if header["identity"] == run.identity else "another run"
        raise FileExistsError(
            f"{directory} holds {content} ({description}), which saving step {run.steps:,} would destroy. "
            "Continue that one with wb.load, choose another directory, or pass overwrite=True."
        )


@contextmanager
def lock_directory(directory: Path, run: Writer, overwrite: bool) -> Iterator[None]:
    """Hold `directory` from `check_directory` until the new checkpoint is in place."""
    check_directory(directory, run, overwrite)  # before the lock file is created among other people's files
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / f"{TEMPORARY_PREFIX}lock"
    with FileLock(lock_path):
        try:
            check_directory(directory, run, overwrite)
            for temporary_directory in directory.glob(f"{TEMPORARY_PREFIX}*/"):  # left by a save that was killed
                shutil.rmtree(temporary_directory, ignore_errors=True)
            yield
        finally:
            with suppress(PermissionError):  # on Windows, filelock removes it
                lock_path.unlink()
