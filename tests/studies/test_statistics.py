import math

import numpy as np
import pytest

import workbench as wb

# [6 runs, 3 tasks], with ties.
OURS = np.array([[0.9, 12, -3], [0.4, 15, -1], [0.7, 9, -2], [1.0, 30, -8], [0.2, 11, -1], [0.7, 14, 0]])
THEIRS = np.array([[0.3, 13, -4], [0.4, 8, -1], [0.1, 10, -6], [0.8, 9, -2], [0.5, 7, -5], [0.2, 12, -3]])


def test_interquartile_mean_drops_a_quarter_at_each_end():
    assert wb.interquartile_mean([-100, 1, 2, 3, 4, 5, 6, 1000]).value == 3.5


def test_bootstrap_is_stratified_by_task():
    """Each task is constant, so only a bootstrap that mixed tasks could give an interval any width."""
    assert wb.interquartile_mean({"a": [0, 0, 0, 0], "b": [10, 10, 10, 10]}) == (5, 5, 5)


def test_improvement_counts_ties_as_half_and_weights_tasks_equally():
    assert wb.probability_of_improvement([1, 2], [1, 0]).value == 0.875
    assert wb.probability_of_improvement({"a": [1] * 9, "b": [0, 0]}, {"b": [1, 1], "a": [0, 0]}).value == 0.5


def test_statistics_match_rliable():
    """What rliable gave for these scores. The intervals differ by chance alone."""
    mean = wb.interquartile_mean(OURS, resamples=50_000)
    chance = wb.probability_of_improvement(OURS, THEIRS, resamples=50_000)
    assert (mean.value, chance.value) == pytest.approx((2.29, 0.75))
    assert (*mean[1:], *chance[1:]) == pytest.approx((1.9, 2.96, 0.5787, 0.8935), abs=0.025)


@pytest.mark.parametrize("scores", [[3], [2, 4], [3] * 5, {"a": [3, 3], "b": [2, 3, 3, 3, 3, 4]}])
def test_too_few_runs_give_no_interval(scores):
    value, low, high = wb.interquartile_mean(scores)
    assert value == 3 and math.isnan(low) and math.isnan(high)


@pytest.mark.parametrize(
    ("scores", "baseline", "expected"),
    [
        ([3, 4], [1, 2], (1, math.nan, math.nan)),
        ([1] * 9, [1] * 9, (0.5, math.nan, math.nan)),
        ([4, 5, 6], [1, 2, 3], (1, 0.2924, 1)),  # the Clopper-Pearson bounds for 3 of 3 and 0 of 8
        ([0] * 8, [1] * 8, (0, 0, 0.3694)),
    ],
)
def test_improvement_never_has_an_interval_of_zero_width(scores, baseline, expected):
    assert wb.probability_of_improvement(scores, baseline) == pytest.approx(expected, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("scores", [[], [1, math.nan], np.zeros((2, 2, 2)), {"a": []}])
def test_invalid_scores_raise(scores):
    with pytest.raises(ValueError, match="scores"):
        wb.interquartile_mean(scores)
