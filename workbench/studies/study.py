"""The runs of a sweep and their aggregate statistics."""

from __future__ import annotations

import copy
import math
import os
import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from workbench.assembly import load
from workbench.core import display
from workbench.studies.jobs import Job
from workbench.studies.statistics import UNKNOWN, Estimate, interquartile_mean, probability_of_improvement
from workbench.training.history.export import sanitize_name, write_csv_files, write_tensorboard
from workbench.training.history.history import History
from workbench.training.run import Run

if TYPE_CHECKING:
    import pandas as pd

_STATISTICS = ("iqm", "low", "high", "p_better", "p_low", "p_high")
COLUMNS = ("runs", "failed", *_STATISTICS, "status", "score", "error", "progress")
"""The columns of a study's tables besides the settings, the env and the seed."""
Scale = Mapping[str, tuple[float, float]] | None
"""For each env, the returns that count as 0 and as 1."""
_FINAL_STATUSES = ("finished", "failed")
_FAILED_RANK = -sys.float_info.max / 2
"""A failed run's score in comparisons: below every finished run's, and finite also in a difference."""


class EnvScale(NamedTuple):
    offset: float
    span: float
    worst_score: float
    """What a failed run counts as, before scaling. NaN if no run on the env has finished."""

    def normalize_scores(self, scores: Any) -> np.ndarray:
        return (np.asarray(scores, float) - self.offset) / self.span


@dataclass
class Trial:
    """One setting on one env with one seed."""

    setting: int
    """A row of the table."""
    env: str
    seed: int
    job: Job
    directory: Path
    status: Literal["waiting", "running", "finished", "failed"] = "waiting"
    steps: int = 0
    scores: tuple[float, ...] = ()
    """At each of the study's `marks` so far."""
    history: History | None = None
    error: str = ""


class Study(display.Viewable):
    """What `sweep` returns. A run's score is its mean greedy return, or success, at the end.

    A failed run loses to every finished run, and enters a mean as the study's lowest score on its env.
    """

    def __init__(self, settings: list[dict[str, Any]], trials: list[Trial]) -> None:
        """`trials` are in the order of their settings."""
        self.settings, self.trials = settings, trials
        self.envs = list(dict.fromkeys(trial.env for trial in trials))
        self.marks = trials[0].job.evaluation_steps
        """The steps at which each run is scored."""
        self.score = trials[0].job.score
        self.over = False
        self.observers: list[Callable[[Study], None]] = []
        """Called a few times a second during the sweep, and once more when it is `over`."""

    @property
    def name(self) -> str:
        algorithms = dict.fromkeys(str(trial.job.algorithm) for trial in self.trials)
        return f"{', '.join(algorithms)} on {', '.join(self.envs)}"

    @property
    def labels(self) -> list[str]:
        """A line of text for each setting."""
        return [", ".join(f"{name}={value}" for name, value in row.items()) or self.name for row in self.settings]

    @property
    def failures(self) -> list[Trial]:
        """Each has the traceback as its `error`."""
        return [trial for trial in self.trials if trial.status == "failed"]

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each of `trials`: its setting, `env`, `seed`, `status`, `score` and `error`."""
        import pandas as pd

        return pd.DataFrame(
            self._get_row_labels(trial)
            | {"status": trial.status, "score": trial.scores[-1] if trial.status == "finished" else math.nan}
            | {"error": trial.error.strip().rpartition("\n")[2]}
            for trial in self.trials
        )

    @property
    def is_interrupted(self) -> bool:
        return self.over and any(trial.status in ("waiting", "running") for trial in self.trials)

    def describe_progress(self) -> str:
        """The status text of an interrupted study."""
        finished_count = sum(trial.status == "finished" for trial in self.trials)
        return f"{finished_count} of {len(self.trials)} finished; run the sweep again to continue"

    def describe_score(self, scale: Scale = None) -> str:
        return "normalised score" if scale is not None or self._is_normalized() else f"greedy {self.score}"

    def scores(self, setting: int, mark: int = -1, scale: Scale = None) -> dict[str, np.ndarray]:
        """For each env, the scores [runs] of a setting's finished and failed runs, at one of the `marks`."""
        return self._collect_scores(setting, mark, self.compute_scales(scale, normalize=False))

    def compute_scales(
        self, scale: Scale = None, *, normalize: bool = True, include_running: bool = False
    ) -> dict[str, EnvScale]:
        """Without `scale`, the returns of several envs are normalised to their range over all runs and `marks`."""
        observed: dict[str, list[float]] = {env: [] for env in self.envs}
        for trial in self.trials:
            if trial.status == "finished" or (include_running and trial.status != "failed"):
                observed[trial.env] += trial.scores
        scales = {}
        for env, scores in observed.items():
            lowest, highest = min(scores, default=math.nan), max(scores, default=math.nan)
            if scale is None:
                zero_score, unit_score = (lowest, highest) if normalize and self._is_normalized() else (0, 1)
            elif env in scale and np.isfinite(scale[env]).all() and scale[env][0] != scale[env][1]:
                zero_score, unit_score = scale[env]
            else:
                raise ValueError(f"scale needs two different returns for {env!r}: those that count as 0 and as 1")
            scales[env] = EnvScale(
                zero_score, (unit_score - zero_score) or 1, highest if unit_score < zero_score else lowest
            )
        return scales

    def table(self, baseline: int = 0, confidence: float = 0.95, scale: Scale = None) -> pd.DataFrame:
        """A row for each setting: `iqm` within `low` and `high`, and the probability `p_better` (within `p_low` and
        `p_high`) that one of its runs beats one of the row `baseline`. An interrupted study has a column `progress`.

        Args:
            scale: for each env, the returns that count as 0 and 1. With several envs, the default is the lowest and
                the highest score that the study has on each.
        """
        import pandas as pd

        scales = self.compute_scales(scale)
        reference, rows = self._collect_scores(baseline, -1, scales, _FAILED_RANK), []
        for index, setting in enumerate(self.settings):
            statuses = [trial.status for trial in self._get_trials(index)]
            scores, ranks = (self._collect_scores(index, -1, scales, failed) for failed in (None, _FAILED_RANK))
            mean = interquartile_mean(scores, confidence) if _has_all_scores(scores) else UNKNOWN
            compared = index != baseline % len(self.settings) and _has_all_scores(ranks) and _has_all_scores(reference)
            probability = probability_of_improvement(ranks, reference, confidence) if compared else UNKNOWN
            statistics = dict(zip(_STATISTICS, (*mean, *probability), strict=True))
            rows.append(setting | {"runs": statuses.count("finished"), "failed": statuses.count("failed")} | statistics)
        table = pd.DataFrame(rows)
        return table.assign(progress=self.describe_progress()) if self.is_interrupted else table

    def curve(self, setting: int, confidence: float = 0.95, scale: Scale = None) -> list[Estimate]:
        """A setting's interquartile mean at each of the `marks`."""
        scales = self.compute_scales(scale)
        columns = [self._collect_scores(setting, mark, scales) for mark in range(len(self.marks))]
        return [
            interquartile_mean(scores, confidence, 2000) if _has_all_scores(scores) else UNKNOWN for scores in columns
        ]

    def plot(self, baseline: int = 0, confidence: float = 0.95, scale: Scale = None) -> Any:
        """A figure of each `curve`, and of the `table`."""
        return display.hook.plot_study(self, baseline, confidence, scale)

    def load(self, index: int, **code: Any) -> Run:
        """The trained run in row `index` of `runs`.

        Args:
            code: after `load_study`, what `wb.load` needs, such as an `algorithm` that is not registered.
        """
        trial = self.trials[index]
        if trial.job.env is None:
            return load(trial.directory, **code)
        if code:
            raise TypeError(f"load takes {min(code)}= only after load_study; this study has the code of its runs")
        run = copy.deepcopy(trial.job).build_run()  # the networks that the sweep was given stay as they are
        run.restore(trial.directory)
        return run

    def to_csv(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `table.csv`, `runs.csv`, and all histories joined as `episodes.csv`, `scores.csv` and so on.

        Unless `overwrite` is true, it raises instead of replacing files that hold anything but this study's runs.
        """
        import pandas as pd

        frames: dict[str, list[pd.DataFrame]] = {"table": [self.table()], "runs": [self.runs]}
        for trial in self.trials:
            for name, frame in trial.history.frames().items() if trial.history else ():
                row_labels = pd.DataFrame([self._get_row_labels(trial)]).iloc[[0] * len(frame)].reset_index(drop=True)
                row_labels.columns = [f"{key} setting" if key in frame else key for key in row_labels]
                frames.setdefault(name, []).append(row_labels.join(frame))
        joined = {name: pd.concat(parts) for name, parts in frames.items()}
        write_csv_files(joined, folder, overwrite, summaries=("table", "runs"))

    def to_tensorboard(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write each finished run into a subdirectory that names its setting, env and seed.

        Unless `overwrite` is true, it rejects a subdirectory that holds another run's events.
        """
        # With the row index and the seed, these limits keep a name below the 255 bytes that file systems allow.
        labels, env_names = [sanitize_name(label, 120) for label in self.labels], self._create_env_names(60)
        histories = {
            Path(folder, f"{trial.setting}_{labels[trial.setting]}_{env_names[trial.env]}_seed={trial.seed}"): history
            for trial in self.trials
            if (history := trial.history) is not None
        }
        write_tensorboard(histories, overwrite)

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        progress = f", {self.describe_progress()}" if self.is_interrupted else ""
        return f"Study({self.name}, {len(self.settings)} settings, {len(self.trials)} runs{failed}{progress})"

    def _is_normalized(self) -> bool:
        return len(self.envs) > 1 and self.score == "return"  # success rates already share a scale

    def _collect_scores(
        self, setting: int, mark: int, scales: dict[str, EnvScale], failed_score: float | None = None
    ) -> dict[str, np.ndarray]:
        """For each env, scaled scores [runs]. A failed run has `failed_score`, by default the env's worst score."""
        scores = {}
        for env, scale in scales.items():
            trials = [
                trial for trial in self._get_trials(setting) if trial.env == env and trial.status in _FINAL_STATUSES
            ]
            is_failed = np.array([trial.status == "failed" for trial in trials], bool)
            scores[env] = scale.normalize_scores(
                [scale.worst_score if trial.status == "failed" else trial.scores[mark] for trial in trials]
            )
            if failed_score is not None:
                scores[env][is_failed] = failed_score
        return scores

    def _create_env_names(self, max_bytes: int) -> dict[str, str]:
        """A directory name for each env, distinct also on a file system that ignores case."""
        names = {env: sanitize_name(env, max_bytes) for env in self.envs}
        if len({name.casefold() for name in names.values()}) == len(names):
            return names
        return {env: f"{name}_{index}" for index, (env, name) in enumerate(names.items())}

    def _get_trials(self, setting: int) -> list[Trial]:
        rows = len(self.settings)
        if setting not in range(-rows, rows):
            raise IndexError(f"There is no setting {setting!r}; the table's rows are numbered 0 to {rows - 1}")
        first, last = (
            bisect_left(self.trials, setting % rows + offset, key=lambda trial: trial.setting) for offset in (0, 1)
        )
        return self.trials[first:last]

    def _get_row_labels(self, trial: Trial) -> dict[str, Any]:
        return self.settings[trial.setting] | {"env": trial.env, "seed": trial.seed}


def _has_all_scores(scores: dict[str, np.ndarray]) -> bool:
    return all(len(runs) and np.isfinite(runs).all() for runs in scores.values())
