"""Runs from a form, without code."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets
from IPython import get_ipython

from workbench.agents.planner import Planner
from workbench.algorithms.algorithm import Algorithm
from workbench.algorithms.parsing import parse_count
from workbench.algorithms.registry import ALGORITHMS
from workbench.assembly import experiment
from workbench.core.checks import validate_value
from workbench.plots.curves import plot_overlay
from workbench.plots.style import Figure, create_message_figure
from workbench.training.run import Run
from workbench.training.session import Session
from workbench.widgets.dashboard import Dashboard
from workbench.widgets.inspector import BufferInspector
from workbench.widgets.lab_form import SettingsForm
from workbench.widgets.lab_store import StoredRun, open_store
from workbench.widgets.lab_summary import RunSummary, format_stored_setting
from workbench.widgets.panel import Panel, bundle_scripts, format_error, pack_curve
from workbench.widgets.plan_explorer import PlanExplorer
from workbench.widgets.player import EpisodePlayer

_VIEWS = ("Controls", "Buffer", "Episode", "Search")
_RECORDED_VIEWS = ("Episode", "Search")


class Lab(Panel):
    """Pick an env and an algorithm, edit the settings, start runs, overlay them and look inside.

    Each control is also a method, and `lab.runs` has the `Run`s.

    Args:
        output_directory: where the runs are saved. Every Lab on this directory lists them, also in a new kernel.
    """

    _esm = bundle_scripts("lab")
    actions = (
        *("choose", "edit", "reset", "start", "overlay"),
        *("select", "open_view", "train_more", "resume", "remove", "undo_remove"),
    )

    def __init__(
        self,
        algorithm: str | Algorithm = "dqn",
        env: str = "CartPole-v1",
        *,
        output_directory: str | os.PathLike[str] = "runs/lab",
    ) -> None:
        self._detail = ipywidgets.VBox()
        self._frame = ipywidgets.VBox()
        super().__init__("", self._frame.model_id)
        self._frame.children = [self, self._detail]
        self._store = open_store(validate_value("output_directory", output_directory, Path))
        self._selected: StoredRun | None = None
        self._view, self._curve = "Controls", "return"
        self._detail_key: tuple[Any, ...] = ()
        self._removed_entries: list[StoredRun] = []
        self._form = SettingsForm(algorithm, env)
        self.refresh()
        self._store.notify_listeners()  # the directory was scanned again
        self._store.listeners.append(self._handle_store_update)
        if (shell := get_ipython()) is not None:
            shell.events.register("post_run_cell", self._handle_cell_end)

    @property
    def algorithm(self) -> str:
        return self._form.algorithm.name

    @property
    def env(self) -> str:
        return self._form.env

    @property
    def output_directory(self) -> Path:
        return self._store.directory

    @property
    def runs(self) -> list[Run]:
        """Loads the stored runs. One that fails to load is omitted, and its row says why."""
        entries = self._list_entries()
        for entry in entries:
            with suppress(Exception):
                entry.load_run(self.env)
        self.refresh()
        return [entry.run for entry in entries if entry.run is not None]

    # The form

    def choose(self, algorithm: str | Algorithm, env: str) -> None:
        """Edits stay if `algorithm` has those settings too. An offline algorithm accepts an empty `env`."""
        self._form.select_algorithm(algorithm, env)
        self.refresh()

    def edit(self, name: str, text: str) -> None:
        """Empty `text` restores the preset. Invalid text stays, so that `start` rejects it and does not ignore it."""
        self._form.set_text(name, text)
        self.refresh()

    def reset(self) -> None:
        self._form.clear_edits()
        self.refresh()

    def start(self, steps: int | str) -> Session:
        """Begin a run with the form's settings, in the background."""
        self._form.synchronize_registry()
        step_count, settings = parse_count("steps", steps), self._form.parse_settings()
        run = experiment(self.algorithm, self.env or None, **settings)
        texts = {name: format_stored_setting(name, getattr(run.settings, name, settings[name])) for name in settings}
        session = run.start(step_count, progress=False)
        try:
            entry = self._store.add_run(run, RunSummary(algorithm=self.algorithm, env=self.env, settings=texts))
        except OSError as error:
            run.close()
            raise OSError(f"Cannot save runs in output_directory={str(self.output_directory)!r}: {error}") from None
        entry.save_run()
        self._show_view(entry, "Controls")
        return session

    # The runs

    def select(self, number: int) -> None:
        """Runs are numbered from 1, as in the list."""
        self._show_view(self._load_entry(number), self._view)

    def open_view(self, view: str) -> None:
        """The selected run's "Controls", "Buffer", "Episode" or "Search", below the Lab."""
        entry = self._load_entry(None)
        if view not in _list_views(entry):
            raise ValueError(f"This run has {_list_views(entry)} to open, not {view!r}")
        self._show_view(entry, view)

    def train_more(self, steps: int | str) -> Session:
        """Add `steps` to the selected run's target, and train to it."""
        return self._extend_target(None, parse_count("steps", steps))

    def resume(self, number: int | None = None) -> Session:
        """Train a paused or interrupted run to its target, by default the selected one."""
        return self._extend_target(number, 0)

    def remove(self, number: int) -> None:
        """Stop a run and move it into the subdirectory `removed`."""
        entry = self._get_entry(number)
        self._store.remove_entry(entry)
        self._removed_entries.append(entry)
        self._store.notify_listeners()

    def undo_remove(self, number: int | None = None) -> None:
        """List a run that this Lab removed again, by default the last one."""
        entries = [entry for entry in self._removed_entries if number in (None, entry.number)]
        if not entries:
            raise ValueError("No run has been removed" if number is None else f"Run {number} has not been removed")
        self._store.restore_entry(entries[-1])
        self._removed_entries.remove(entries[-1])
        self._store.notify_listeners()

    def overlay(self, curve: str) -> None:
        """Choose the curve that is drawn for all runs."""
        self._curve = curve
        self.refresh()

    def code(self, number: int | None = None) -> str:
        """Python that reproduces a run, by default the selected one, with the setting changes made during training."""
        entry = self._get_entry(number)
        entry.update_summary()
        return entry.summary.format_code()

    # As a widget

    def figure(self) -> Figure:
        entries = self._list_entries()
        if not entries:
            return create_message_figure("Run this cell to open the Lab")
        for entry in entries:
            entry.update_summary()
        return plot_overlay(self._curve, {entry.label: entry.get_curve(self._curve) for entry in entries})

    def get_widget_bundle(self) -> Any:
        return self._frame._repr_mimebundle_(), {}

    def refresh(self) -> None:
        entries = self._list_entries()
        for entry in entries:
            entry.update_summary()
        if self._selected not in entries:
            self._selected = entries[-1] if entries else None
        self._update_detail()
        selected, curve_names = self._selected, [name for entry in entries for name in entry.curves]
        self._form.synchronize_registry()
        self.state = self._form.state | {
            "runs": [self._describe_entry(entry) for entry in entries],
            "removed": [{"number": entry.number, "name": entry.label} for entry in self._removed_entries],
            "directory": str(self.output_directory),
            "skipped": self._store.problems,
            "curve": self._curve,
            "curves": list(dict.fromkeys(["return", self._curve, *curve_names])),
            "selected": selected and selected.number,
            "view": self._view if self._detail.children else None,
            "views": _list_views(selected) if selected else [],
            "code": self.code() if selected else "",
        }

    def close(self) -> None:
        """The last Lab on a directory also interrupts and saves its runs."""
        if hasattr(self, "_store"):  # the destructor also calls this, even if the constructor raised
            for panel in self._detail.children:
                panel.close()
            if self._handle_store_update in self._store.listeners:
                self._store.listeners.remove(self._handle_store_update)
                if (shell := get_ipython()) is not None:
                    with suppress(ValueError):  # the Lab was created under another shell
                        shell.events.unregister("post_run_cell", self._handle_cell_end)
                if not self._store.listeners:
                    self._store.close()
        super().close()

    def _handle_cell_end(self, _: Any) -> None:
        if self._form.synchronize_registry():
            self.refresh()

    def _handle_store_update(self, force: bool) -> None:
        self._refresh_throttled(0.25, force)

    def _describe_entry(self, entry: StoredRun) -> dict[str, Any]:
        summary = entry.summary
        return pack_curve(entry.label, entry.get_curve(self._curve)) | {
            "number": entry.number,
            "status": summary.status,
            "steps": summary.steps,
            "target": summary.target if summary.is_unfinished else None,
            "message": entry.message or entry.registration_hint,
        }

    def _list_entries(self) -> list[StoredRun]:
        return [entry for entry in self._store.entries if entry.removed_directory is None]

    def _get_entry(self, number: int | None) -> StoredRun:
        entries = self._list_entries()
        entry = self._selected if number is None else next((item for item in entries if item.number == number), None)
        if entry not in entries or entry is None:
            raise ValueError("No run has been started" if number is None else f"There is no run {number}")
        return entry

    def _load_entry(self, number: int | None) -> StoredRun:
        entry = self._get_entry(number)
        with suppress(OSError, ValueError):  # a run in memory needs no files, and `load_run` reports corrupt ones
            entry.reload_summary()
        entry.load_run(self.env)
        return entry

    def _extend_target(self, number: int | None, steps: int) -> Session:
        entry = self._load_entry(number)
        entry.update_summary()
        if (session := entry.active_session) is not None:
            session.target += steps
            session.resume()
        else:
            run = entry.load_run(self.env)
            session = run.start(max(entry.summary.target - run.counted_steps, 0) + steps, progress=False)
        self._selected = entry
        self.refresh()
        return session

    def _show_view(self, entry: StoredRun, view: str) -> None:
        self._selected, self._view = entry, view
        self._replace_detail()
        self.refresh()

    def _compute_detail_key(self) -> tuple[Any, ...]:
        """The run, the view and, if it shows a recording of the agent, the progress of training."""
        run = None if self._selected is None else self._selected.run
        return run, self._view, (run.steps, run.ctx.train_iter) if run and self._view in _RECORDED_VIEWS else None

    def _update_detail(self) -> None:
        """A recording is renewed when training pauses or ends."""
        key = self._compute_detail_key()
        is_running = self._selected is not None and self._selected.summary.status == "running"
        if key[:2] != self._detail_key[:2] or (key != self._detail_key and not is_running):
            try:
                self._replace_detail()
            except Exception as error:  # an env may raise anything, which must not fail the session
                self.problem = format_error(error)

    def _replace_detail(self) -> None:
        entry, old_panels = self._selected, self._detail.children
        if entry is not None and self._view not in _list_views(entry):
            self._view = "Controls"
        self._detail_key, new_panels = self._compute_detail_key(), []
        try:
            if entry is not None and entry.run is not None:
                new_panels.append(_create_view(entry.run, entry.number, self._view))
        finally:  # after an error, the old view would show another run or step
            self._detail.children = new_panels
            for panel in old_panels:
                panel.close()


def _list_views(entry: StoredRun) -> list[str]:
    algorithm = ALGORITHMS.get(entry.summary.algorithm)
    has_search = algorithm is not None and issubclass(algorithm.agent_class, Planner)
    is_available = {"Search": has_search, "Episode": bool(entry.summary.env)}
    return [view for view in _VIEWS if is_available.get(view, True)]


def _create_view(run: Run, number: int, view: str) -> Panel:
    title = f"run {number}, {run.name}, at step {run.steps:,}"
    if view == "Episode":
        return EpisodePlayer(replace(run.watch(), name=title))
    if view == "Search":
        plans = run.plans()
        return PlanExplorer(replace(plans, episode=replace(plans.episode, name=title)))
    return Dashboard(run) if view == "Controls" else BufferInspector(run)
