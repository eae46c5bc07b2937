import numpy as np
import pytest

import workbench as wb


def test_advantage_at_a_time_limit_uses_the_final_value_and_stops_there():
    reward, discount = np.array([1.0, 50.0]), np.array([0.9, 0.9])
    result = wb.advantages(reward, discount, np.array([2.0, 100.0]), np.array([10.0, 0.0]), np.array([-1, -1]), 0.95)
    assert result[0] == pytest.approx(8)


def test_advantages_match_the_sum_of_discounted_errors():
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, 60))
    terminated, truncated = rng.random((2, 60)) < 0.1
    discount = 0.9 * ~terminated
    successor = np.where(terminated | truncated | (np.arange(60) >= 57), -1, np.arange(60) + 3)  # three envs
    errors = reward + discount * next_value - value
    for row, actual in enumerate(wb.advantages(reward, discount, value, next_value, successor, 0.8)):
        expected, factor = 0.0, 1.0
        while row >= 0:
            expected, factor, row = expected + factor * errors[row], factor * 0.9 * 0.8, successor[row]
        assert actual == pytest.approx(expected, abs=1e-5)


def test_linear_schedule():
    assert [wb.Linear(1, 0, 1000)(step) for step in (0, 500, 1000, 5000)] == [1, 0.5, 0, 0]
