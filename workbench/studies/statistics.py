"""The estimates of Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice".

Scores are [runs] for one task, [runs, tasks], or a mapping from each task to its [runs], whose numbers may differ.
Intervals are percentiles of a stratified bootstrap (section 4.1): each task's runs are resampled separately.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from workbench.core.checks import Count, Natural, validate_arguments

_MIN_RUN_COUNT = 3
Confidence = Annotated[float, Field(gt=0, lt=1)]


class Estimate(NamedTuple):
    """`low` and `high` are NaN where the scores cannot give an interval, as with fewer than 3 runs on a task."""

    value: float
    low: float
    high: float


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


@validate_arguments
def interquartile_mean(
    scores: Any, confidence: Confidence = 0.95, resamples: Count = 10_000, seed: Natural = 0
) -> Estimate:
    """The mean of the middle half of all runs on all tasks (section 4.3)."""
    from scipy.stats import trim_mean  # takes a second, and workers do not need it

    tasks, rng = list(_group_by_task(scores).values()), np.random.default_rng(seed)
    resampled = np.concatenate([rng.choice(runs, (resamples, len(runs))) for runs in tasks], 1)
    value, low, high = _compute_estimate(
        trim_mean(np.concatenate(tasks), 0.25), trim_mean(resampled, 0.25, 1), confidence, tasks
    )
    # The range of n runs misses the median with probability 2 ** (1 - n), so few equal scores prove nothing.
    if math.isclose(low, high) and 2.0 ** (1 - sum(map(len, tasks))) > 1 - confidence:
        return UNKNOWN._replace(value=value)
    return Estimate(value, low, high)


@validate_arguments
def probability_of_improvement(
    scores: Any, baseline: Any, confidence: Confidence = 0.95, resamples: Count = 10_000, seed: Natural = 0
) -> Estimate:
    """P(X > Y): the probability that a run beats one of the baseline on a random task. A tie counts half (eq. A.2)."""
    task_scores, baseline_scores, rng = _group_by_task(scores), _group_by_task(baseline), np.random.default_rng(seed)
    if task_scores.keys() != baseline_scores.keys():
        raise ValueError(
            f"The scores are for the tasks {list(task_scores)}, but the baseline's are for {list(baseline_scores)}"
        )
    values, resampled = [], []
    for task, runs in task_scores.items():
        wins = (1 + np.sign(runs[:, None] - baseline_scores[task])) / 2
        # How often each run is drawn, which avoids an array of resamples by runs by runs.
        rows, columns = (rng.multinomial(count, np.full(count, 1 / count), resamples) for count in wins.shape)
        values.append(wins.mean())
        resampled.append((rows @ wins * columns).sum(1) / wins.size)
    samples = [*task_scores.values(), *baseline_scores.values()]
    value, low, high = _compute_estimate(np.mean(values), np.mean(resampled, 0), confidence, samples)
    if not math.isclose(low, high):
        return Estimate(value, low, high)
    # The bootstrap is degenerate. If one side won every comparison, it won `pair_count` independent ones, which has
    # probability at most p ** pair_count.
    pair_count = len(task_scores) * min(map(len, samples))
    bound = ((1 - confidence) / 2) ** (1 / pair_count)
    return Estimate(value, *{1.0: (bound, 1.0), 0.0: (0.0, 1 - bound)}.get(value, (math.nan, math.nan)))


def _group_by_task(scores: Any) -> dict[Any, np.ndarray]:
    if not isinstance(scores, Mapping):
        table = np.asarray(scores, float)
        if table.ndim not in (1, 2):
            raise ValueError(f"scores must be [runs] or [runs, tasks], not {list(table.shape)}")
        scores = dict(enumerate(np.atleast_2d(table.T)))
    tasks = {task: np.asarray(runs, float) for task, runs in scores.items()}
    if not tasks or not all(runs.ndim == 1 and runs.size and np.isfinite(runs).all() for runs in tasks.values()):
        raise ValueError("Each task needs a list of one or more finite scores")
    return tasks


def _compute_estimate(value: Any, resampled: np.ndarray, confidence: float, tasks: Iterable[np.ndarray]) -> Estimate:
    if min(map(len, tasks)) < _MIN_RUN_COUNT:
        return UNKNOWN._replace(value=float(value))
    return Estimate(float(value), *np.quantile(resampled, [(1 - confidence) / 2, (1 + confidence) / 2]).tolist())
