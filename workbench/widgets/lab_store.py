"""The Lab's runs, each saved in a numbered subdirectory of its `output_directory`."""

from __future__ import annotations

import atexit
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from workbench.algorithms.registry import ALGORITHMS
from workbench.assembly import load
from workbench.checkpoint.directory import FILE_KIND, FILE_NAME
from workbench.core.array_files import TEMPORARY_PREFIX, read_metadata
from workbench.plots.curves import Curve, Curves
from workbench.training.run import Run
from workbench.training.session import Session
from workbench.widgets.lab_summary import RunSummary, read_summary, write_summary
from workbench.widgets.panel import format_error

_REMOVED_DIRECTORY_NAME = "removed"
_MIN_SAVE_INTERVAL_SECONDS = 5.0
_TRAIN_TO_SAVE_TIME_RATIO = 40
_stores: dict[Path, RunStore] = {}


class StoredRun:
    """A summary and curves, and the `Run` itself once it has been loaded."""

    def __init__(self, store: RunStore, number: int, summary: RunSummary, curves: dict[str, Curve]) -> None:
        self.store, self.number, self.summary, self.curves = store, number, summary, curves
        self.run: Run | None = None
        self.message = ""
        """Why the last load or save failed, or why the number changed."""
        self.removed_directory: Path | None = None
        self._curve_reader: Curves | None = None
        self._saved_summary: RunSummary | None = summary
        self._last_session_state: tuple[Session, str] | None = None
        self._next_save_time = self._next_save_training_seconds = 0.0

    @property
    def directory(self) -> Path:
        return self.store.directory / str(self.number)

    @property
    def label(self) -> str:
        settings = "".join(f", {name}={text}" for name, text in self.summary.settings.items())
        env = f" on {self.summary.env}" * bool(self.summary.env)
        return f"{self.number}. {self.summary.algorithm}{env}{settings}"

    @property
    def registration_hint(self) -> str:
        """How to open the run if its algorithm is not registered in this kernel, or else empty."""
        if self.summary.algorithm in ALGORITHMS:
            return ""
        return (
            f"To open run {self.number}, run the code that defines {self.summary.algorithm!r:.90} and calls "
            "wb.register_algorithm."
        )

    @property
    def active_session(self) -> Session | None:
        session = None if self.run is None else self.run.session
        return None if session is None or session.over else session

    def get_curve(self, name: str) -> Curve:
        return self.curves.get(name, (np.zeros(0), np.zeros(0)))

    def attach_run(self, run: Run) -> None:
        self.run = run
        run.observers.append(self._handle_session_update)

    def load_run(self, trusted_env: str) -> Run:
        """An env id like `module:Name` imports code, so it is opened only if it equals `trusted_env`."""
        if self.run is not None:
            return self.run
        if self.registration_hint:
            raise ValueError(self.registration_hint)
        env = self.summary.env if ":" in self.summary.env else None
        try:
            if env not in (None, trusted_env):
                raise ValueError(f"Run {self.number} imports a module. To allow that, enter {env!r} as the Lab's env.")
            run = load(self.directory, env)
        except Exception as error:  # an env may raise anything
            self.message = f"Not loaded: {format_error(error)}"
            raise
        self.message = ""
        self.attach_run(run)
        self.update_summary()
        self._saved_summary = self.summary
        return run

    def unload_run(self) -> None:
        """Free the run's memory, unless it is training or has unsaved progress."""
        self.update_summary()
        if self.run is not None and self.active_session is None and self.summary == self._saved_summary:
            self.run.observers.remove(self._handle_session_update)
            self.run.close()
            self.run = self._curve_reader = self._last_session_state = None

    def update_summary(self) -> None:
        if self.run is not None and (summary := self.summary.update_from(self.run)) != self.summary:
            if self._curve_reader is None or self._curve_reader.history is not self.run.history:
                self._curve_reader = Curves(self.run.history)
            self.summary, self.curves = summary, self._curve_reader.read()

    def reload_summary(self) -> None:
        """Follow what another kernel has saved. Progress made in this kernel is never discarded."""
        if self.active_session is not None:
            return
        summary, curves = _read_run_directory(self.directory)
        if summary != self._saved_summary:
            self.unload_run()
            if self.run is None:
                self.summary, self._saved_summary, self.curves = summary, summary, curves

    def save_run(self) -> None:
        """Save unsaved progress. A failure goes into `message`, and training continues."""
        self.update_summary()
        if self.run is None or self.summary == self._saved_summary or self.removed_directory is not None:
            return
        start_time, message = time.monotonic(), ""
        try:
            try:
                self.run.save(self.directory)
            except FileExistsError:
                old_number, self.number = self.number, self.store.allocate_number()
                message = f"Run {old_number} was changed on disk by another process, so this copy is run {self.number}."
                self.run.save(self.directory)
            self.update_summary()  # saving finishes pending updates
            write_summary(self.directory, self.summary, self.curves)
            self._saved_summary = self.summary
        except Exception as error:
            message = f"Not saved: {format_error(error)}"
        if message or self.message.startswith("Not saved"):
            self.message = message
        now, training_seconds = time.monotonic(), self.run.session.seconds if self.run.session else 0
        self._next_save_time = now + _MIN_SAVE_INTERVAL_SECONDS
        self._next_save_training_seconds = training_seconds + _TRAIN_TO_SAVE_TIME_RATIO * (now - start_time)

    def interrupt_training(self) -> None:
        """Unlike Stop, this keeps the target."""
        if self.active_session is not None:
            self.active_session.end("interrupted")
        self.save_run()

    def _handle_session_update(self, session: Session) -> None:
        if session.state == "stopped":  # `train` never ends with updates pending, and the code has to match
            session.run.finish_pending_updates()
        has_changed = (session, session.state) != self._last_session_state
        self._last_session_state = (session, session.state)
        is_affordable = session.state == "paused" or session.seconds >= self._next_save_training_seconds
        if has_changed or (is_affordable and time.monotonic() >= self._next_save_time):
            self.save_run()
        self.store.notify_listeners(force=has_changed)


class RunStore:
    """One for each directory in a kernel, shared by its Labs. Get it from `open_store`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.entries: list[StoredRun] = []
        """Includes those removed by this kernel, which can be restored."""
        self.problems: list[str] = []
        """One for each subdirectory that cannot be listed."""
        self.listeners: list[Callable[[bool], None]] = []

    def notify_listeners(self, force: bool = True) -> None:
        for listener in list(self.listeners):
            listener(force)

    def scan_directory(self) -> None:
        known = {entry.number: entry for entry in self.entries if entry.removed_directory is None}
        entries = [entry for entry in self.entries if entry.run is not None or entry.removed_directory is not None]
        self.problems = []
        for path in _list_directories(self.directory):
            try:
                number = _parse_number(path.name)
                if number in known:
                    known[number].reload_summary()
                    entries.append(known[number])
                elif number is None:
                    raise ValueError("its name is not a run number")
                else:
                    entries.append(StoredRun(self, number, *_read_run_directory(path)))
            except (OSError, ValueError) as error:
                if path.name != _REMOVED_DIRECTORY_NAME and not _is_empty(path):
                    self.problems.append(f"Skipped {path}: {error}")
        self.entries = sorted(dict.fromkeys(entries), key=lambda entry: entry.number)

    def allocate_number(self) -> int:
        """Creates the run's directory. `mkdir` is atomic, so two kernels never get the same number."""
        self.directory.mkdir(parents=True, exist_ok=True)
        paths = [*_list_directories(self.directory), *_list_directories(self.directory / _REMOVED_DIRECTORY_NAME)]
        numbers = [_parse_number(path.name.partition("-")[0]) or 0 for path in paths]
        number = max([0, *numbers, *(entry.number for entry in self.entries)])
        while True:
            number += 1
            with suppress(FileExistsError):
                (self.directory / str(number)).mkdir()
                return number

    def add_run(self, run: Run, summary: RunSummary) -> StoredRun:
        entry = StoredRun(self, self.allocate_number(), summary, {})
        entry.attach_run(run)
        self.entries.append(entry)
        return entry

    def remove_entry(self, entry: StoredRun) -> None:
        entry.interrupt_training()
        destination = self.directory / _REMOVED_DIRECTORY_NAME / f"{entry.number}-{uuid.uuid4().hex[:8]}"
        destination.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # another kernel has removed it
            entry.directory.rename(destination)
        entry.removed_directory = destination
        entry.unload_run()

    def restore_entry(self, entry: StoredRun) -> None:
        assert entry.removed_directory is not None
        if not entry.removed_directory.exists():
            raise FileNotFoundError(f"Run {entry.number} cannot be restored: {entry.removed_directory} does not exist")
        if entry.directory.exists():  # another kernel has saved its copy there since
            entry.number = self.allocate_number()
            entry.directory.rmdir()
        entry.removed_directory.rename(entry.directory)
        entry.removed_directory = None

    def close(self) -> None:
        """Interrupt and save every run."""
        self.listeners.clear()
        for entry in self.entries:
            entry.interrupt_training()
        atexit.unregister(self.close)
        _stores.pop(self.directory, None)


def open_store(output_directory: Path) -> RunStore:
    """Nothing is written until a run is added."""
    directory = output_directory.expanduser().resolve()
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"output_directory={str(output_directory)!r} is a file")
    if directory not in _stores:
        _stores[directory] = RunStore(directory)
        atexit.register(_stores[directory].close)
    _stores[directory].scan_directory()
    return _stores[directory]


def _read_run_directory(directory: Path) -> tuple[RunSummary, dict[str, Curve]]:
    read_metadata(directory / FILE_NAME, FILE_KIND)  # detects a missing or truncated file without reading it
    return read_summary(directory)


def _list_directories(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("[!.]*") if path.is_dir())


def _parse_number(name: str) -> int | None:
    return int(name) if name.isdecimal() and str(int(name)) == name else None


def _is_empty(directory: Path) -> bool:
    """True also while another kernel is writing the first checkpoint."""
    return all(path.name.startswith(TEMPORARY_PREFIX) for path in directory.glob("*"))
