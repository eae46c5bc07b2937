"""What the Lab lists for a run. It is stored beside the checkpoint, so that listing loads no run."""

from __future__ import annotations

from keyword import iskeyword
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from workbench.algorithms.parsing import PATH_SETTINGS, SettingType, format_code, format_value, parse_value
from workbench.algorithms.registry import BUILT_IN
from workbench.core.array_files import ArrayFile, wrap_format_errors, write_arrays
from workbench.plots.curves import Curve
from workbench.training.run import Run
from workbench.training.session import State

SUMMARY_FILE_NAME = "lab.summary"
_KIND, _VERSION = "lab summary", 1
_UNFINISHED_STATUSES = ("running", "paused", "interrupted", "saved")


class RunSummary(BaseModel, frozen=True):
    """Values of settings are text that parses without the algorithm, which need not be registered."""

    algorithm: str
    env: str
    """Empty for an offline run without an env."""
    settings: dict[str, str]
    """The keyword arguments of `experiment`."""
    changes: list[tuple[NonNegativeInt, str, str]] = []
    """The step, name and new value of each `run.set`."""
    status: State | Literal["saved"] = "saved"
    """A run that was training when it was stored is "saved": its kernel may or may not be alive."""
    steps: NonNegativeInt = 0
    update_count: NonNegativeInt = 0
    target: NonNegativeInt = 0
    """The step at which training ends, or has ended."""

    @property
    def is_unfinished(self) -> bool:
        return self.status in _UNFINISHED_STATUSES

    def update_from(self, run: Run) -> RunSummary:
        """A copy with the run's current progress. A loaded run has no session, and keeps its status and target."""
        status, target = self.status, max(self.target, run.counted_steps)
        if run.session is not None:
            status = run.session.state
            target = run.session.target if status in _UNFINISHED_STATUSES else run.counted_steps
        changes = [(change.step, change.setting, format_value(change.new)) for change in run.history.changed]
        progress = {"status": status, "steps": run.steps, "update_count": run.ctx.train_iter, "target": target}
        return self.model_copy(update=progress | {"changes": changes})

    def format_code(self) -> str:
        """Python that repeats the run."""
        arguments = [repr(self.algorithm), *[repr(self.env)] * bool(self.env)]
        arguments += [_format_argument(*item) for item in self.settings.items()]
        is_built_in = any(algorithm.name == self.algorithm for algorithm in BUILT_IN)
        lines, last_step = ["import workbench as wb", "", *["# Register your algorithm first."] * (not is_built_in)], 0
        lines.append(f"run = wb.experiment({', '.join(arguments)})")
        for step, name, text in self.changes:
            lines += [f"run.train({step - last_step:_})"] * (step > last_step)
            lines.append(f"run.set({_format_argument(name, text)})")
            last_step = step
        return "\n".join(lines + [f"run.train({self.target - last_step:_})"] * (self.target > last_step)) + "\n"


def write_summary(directory: Path, summary: RunSummary, curves: dict[str, Curve]) -> None:
    stored = summary.model_dump() | ({"status": "saved"} if summary.status == "running" else {})
    arrays = {str(index): np.stack(curve) for index, curve in enumerate(curves.values())}  # each [2, N]
    write_arrays(directory / SUMMARY_FILE_NAME, _KIND, _VERSION, {"run": stored, "curves": list(curves)}, arrays)


def read_summary(directory: Path) -> tuple[RunSummary, dict[str, Curve]]:
    path = directory / SUMMARY_FILE_NAME
    file = ArrayFile(path, _KIND, _VERSION)
    with wrap_format_errors(path, LookupError, TypeError):
        summary = RunSummary.model_validate(file.header["run"])
        summary.format_code()  # validates every name and value
        curves = {}
        for index, name in enumerate(file.header["curves"]):
            steps, values = file.read(str(index))
            curves[str(name)] = (steps, values)
    return summary, curves


def format_stored_setting(name: str, value: Any) -> str:
    return str(value) if name in PATH_SETTINGS else format_value(value, exact=name not in ("hidden", "device"))


def _format_argument(name: str, text: str) -> str:
    if not name.isidentifier() or iskeyword(name):  # it is written unquoted
        raise ValueError(f"{name!r:.80} is not the name of a setting")
    setting_type = SettingType.from_annotations([tuple[int, ...] if name == "hidden" else Any])
    return f"{name}={format_code(text if name in PATH_SETTINGS else parse_value(name, text, setting_type))}"
