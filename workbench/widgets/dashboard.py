"""Live curves and controls for a run."""

from __future__ import annotations

import html
import traceback
from typing import Any, get_args
from weakref import WeakKeyDictionary

from IPython import get_ipython

from workbench.core.schedules import evaluate_schedule
from workbench.core.tunable import Tunable, find_marker
from workbench.plots.curves import MAX_CHANGE_MARKERS, Curves, describe_change, draw_curves
from workbench.plots.style import Figure
from workbench.training.run import Run
from workbench.training.session import Session
from workbench.widgets.panel import Panel, bundle_scripts, format_error, pack_curve

_started_by: WeakKeyDictionary[Session, tuple[str, str]] = WeakKeyDictionary()
"""The cell id and execution id that started each background session."""


class Dashboard(Panel):
    """Shows a run as it trains. The buttons need `start`, because `train` keeps the kernel busy."""

    _esm = bundle_scripts("dashboard")
    actions = ("pause", "resume", "step", "stop", "change")

    def __init__(self, run: Run) -> None:
        super().__init__(run.name)
        self.run = run
        self._curves = Curves(run.history)
        self._published_progress: tuple[Any, ...] = ()
        self._attach_run(run)
        self.refresh()

    def pause(self) -> None:
        self._require_session().pause()

    def resume(self) -> None:
        self._require_session().resume()

    def step(self) -> None:
        self._require_session().step()

    def stop(self) -> None:
        self._require_session().stop()

    def change(self, name: str, value: float) -> None:
        if self.run.session is None or self.run.session.over:
            self.run.set(**{name: value})
            self.refresh()
        else:
            self.run.session.change(**{name: value})

    def figure(self) -> Figure:
        return draw_curves(self._get_curves(), self.run.name)

    def refresh(self) -> None:
        run, session = self.run, self.run.session
        progress = {"status": "idle", "live": True}
        if session is not None:
            progress = {
                "status": session.state,
                "live": session.live or session.over,
                "first": session.first_step,
                "target": session.target,
                "rate": session.steps_per_second,
                "left": session.seconds_left,
                "error": format_error(session.error) if session.state == "failed" else "",
            }
        self.state = {
            "title": run.name,
            "steps": run.steps,
            **progress,
            "curves": [pack_curve(*item) for item in self._get_curves().read().items()],
            "marks": [
                {"x": change.step, "label": describe_change(change)}
                for change in run.history.changed[-MAX_CHANGE_MARKERS:]
            ],
            "settings": [
                _describe_slider(name, evaluate_schedule(value, run.steps), setting_type)
                for (name, value), setting_type in zip(
                    run.knobs().items(), run.get_tunable_types().values(), strict=True
                )
            ],
        }

    def show_compiling(self) -> None:
        """Show the compilation notice until the next refresh."""
        self.state = self.state | {"compiling": True}

    def _release_run(self) -> None:
        super()._release_run()
        if self.final_output is not None and hasattr(self, "run"):
            del self.run, self._curves  # or a cell that trains many runs would keep them all until it ends

    def _get_curves(self) -> Curves:
        if self._curves.history is not self.run.history:  # the run was restored
            self._curves = Curves(self.run.history)
        return self._curves

    def _require_session(self) -> Session:
        if self.run.session is None or self.run.session.over:
            raise RuntimeError("The run is not training. Call run.start(steps).")
        return self.run.session

    def _handle_session_update(self, session: Session) -> None:
        paused_seconds = session.state == "paused" and session.seconds
        progress = (session, session.state, len(self.run.history.changed), paused_seconds)
        if progress != self._published_progress or session.state == "running":
            self._refresh_throttled(0.25, force=progress != self._published_progress)
        self._published_progress = progress


def show_training(session: Session) -> None:
    """Display a dashboard for `session`, and replace it with its figure when the session ends."""
    if session.live:
        _stop_previous_cell_sessions(session)
    dashboard = Dashboard(session.run)
    replace_output, session.before_compiling = dashboard.display_until_replaced(), dashboard.show_compiling

    def replace_when_finished(session: Session) -> None:
        if session.over:
            bundle = dashboard.create_snapshot()
            if session.state == "failed" and session.live and not session.awaited:  # the error is reported nowhere else
                cause = html.escape(format_error(session.error))
                report = html.escape("".join(traceback.format_exception(session.error)))
                image = f'<img alt="learning curves" src="data:image/png;base64,{bundle["image/png"]}">'
                bundle["text/html"] = f"<p><b>Training failed.</b> <code>{cause}</code></p><pre>{report}</pre>{image}"
            replace_output(bundle)

    session.observers.append(replace_when_finished)


def _stop_previous_cell_sessions(session: Session) -> None:
    """Re-running a cell removes its dashboard, so the earlier session would continue invisibly."""
    request = get_ipython().kernel.get_parent()
    cell, execution = request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")
    if cell is not None:
        for earlier, (earlier_cell, earlier_execution) in _started_by.items():
            if earlier_cell == cell and earlier_execution != execution:
                earlier.stop()
        _started_by[session] = (cell, execution)


def _describe_slider(name: str, value: float, setting_type: Any) -> dict[str, Any]:
    tunable, is_integer = find_marker(setting_type, Tunable), get_args(setting_type)[0] is int
    assert tunable is not None
    low = tunable.low if tunable.log and value <= 0 else min(tunable.low, value)
    high = max(tunable.high, 4 * value if is_integer and tunable.log else value)
    return {"name": name, "value": value, "low": low, "high": high, "log": tunable.log, "isInteger": is_integer}
