"""Selects the progress display for a notebook or a terminal."""

import sys
from collections import Counter
from typing import Any

from workbench.core.progress import create_progress_bar


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def create_widget(subject: Any) -> Any:
    if not is_in_notebook():
        return None
    from workbench import widgets

    return widgets.view(subject)


def show_training(session: Any) -> None:
    if is_in_notebook():
        from workbench import widgets

        widgets.show_training(session)
    else:
        session.observers.append(_ProgressBar(session))


def show_sweep(study: Any) -> None:
    if is_in_notebook():
        from workbench import widgets

        widgets.show_sweep(study)
    else:
        study.observers.append(_SweepBar(study))


class _SweepBar:
    def __init__(self, study: Any) -> None:
        total = len(study.trials) * study.marks[-1]
        self._bar = create_progress_bar(
            total=total, initial=self._count_completed_steps(study), desc=study.name, unit="step", unit_scale=True
        )

    def __call__(self, study: Any) -> None:
        counts = Counter(trial.status for trial in study.trials)
        self._bar.set_postfix_str(", ".join(f"{count} {status}" for status, count in counts.items()), refresh=False)
        self._bar.update(self._count_completed_steps(study) - self._bar.n)
        if study.over:
            self._bar.close()

    @staticmethod
    def _count_completed_steps(study: Any) -> int:
        final_step = study.marks[-1]
        return sum(final_step if trial.status == "failed" else min(trial.steps, final_step) for trial in study.trials)


class _ProgressBar:
    def __init__(self, session: Any) -> None:
        total = max(session.target - session.first_step, 0)
        self._bar = create_progress_bar(total=total, desc=session.run.name, unit="step")
        session.before_compiling = lambda: self._bar.set_postfix_str("compiling, once after installing")

    def __call__(self, session: Any) -> None:
        episodes = session.run.history.tables["episodes"]
        recent = episodes.column("return", max(0, len(episodes) - 20))
        self._bar.set_postfix_str(f"return {recent.mean():.4g}" if len(recent) else "", refresh=False)
        self._bar.update(min(session.run.steps - session.first_step, self._bar.total) - self._bar.n)
        if session.over:
            self._bar.close()
