"""A progress overview of a sweep's runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.plots.style import Figure
from workbench.studies.study import EnvScale, Study, Trial
from workbench.widgets.panel import Panel, bundle_scripts, pack_curve, to_json_number

_MAX_ERRORS = 5


class StudyOverview(Panel):
    """A cell for each run, and each setting's mean score so far."""

    _esm = bundle_scripts("overview")

    def __init__(self, study: Study) -> None:
        super().__init__(study.name)
        self.study = study
        self.refresh()

    def figure(self) -> Figure:
        return self.study.plot()

    def refresh(self) -> None:
        study, labels = self.study, self.study.labels
        groups: list[list[Trial]] = [[] for _ in labels]
        for trial in study.trials:
            groups[trial.setting].append(trial)
        scales = study.compute_scales(include_running=True)
        self.state = {
            "title": study.name,
            "score": study.describe_score(),
            "interruption": study.describe_progress() if study.is_interrupted else "",
            "steps": study.marks[-1],
            "settings": [
                self._describe_setting(label, trials, scales) for label, trials in zip(labels, groups, strict=True)
            ],
            "errors": [
                {"title": f"{labels[trial.setting]}, seed {trial.seed} failed", "text": trial.error}
                for trial in study.failures[:_MAX_ERRORS]
            ],
        }

    def _describe_setting(self, label: str, trials: list[Trial], scales: dict[str, EnvScale]) -> dict[str, Any]:
        mark_count = max((len(trial.scores) for trial in trials if trial.status != "failed"), default=0)
        curves = [
            scales[trial.env].normalize_scores(
                [scales[trial.env].worst_score] * mark_count if trial.status == "failed" else trial.scores
            )
            for trial in trials
        ]
        means = [np.mean([curve[index] for curve in curves if index < len(curve)]) for index in range(mark_count)]
        runs = [
            {"name": f"{trial.env}, seed {trial.seed}", "status": trial.status, "steps": trial.steps}
            | {"score": to_json_number(trial.scores[-1]) if trial.scores else None}
            for trial in trials
        ]
        return pack_curve(label, (self.study.marks[: len(means)], means)) | {"runs": runs}


def show_sweep(study: Study) -> None:
    """Display a sweep's progress, and replace the widget with its figure when the sweep ends."""
    panel = StudyOverview(study)
    replace_output = panel.display_until_replaced()

    def update_panel(study: Study) -> None:
        panel._refresh_throttled(0.25, force=study.over)
        if study.over:
            progress = {"text/plain": repr(study)} if study.is_interrupted else {}
            replace_output(panel.create_snapshot() | progress)

    study.observers.append(update_panel)
