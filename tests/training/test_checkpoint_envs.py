"""Env attributes that change during a run, and wrappers' statistics, come back with a checkpoint."""

import dataclasses
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import workbench as wb
from tests.toys import Counter, assert_runs_equal, create_small_run

pytestmark = pytest.mark.filterwarnings("error:.*(checkpoint|brought back|go on diff|may differ)")


@dataclasses.dataclass(frozen=True)
class Rewards:
    bonus: float = 0.0


class BonusEnv(Counter):
    def __init__(self):
        super().__init__(length=7)
        self.rewards, self.weights = Rewards(), {"count": 1.0}

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.weights["count"] * reward + self.rewards.bonus + getattr(self, "extra", 0), *rest


def train(run, steps):
    run.train(steps, progress=False)
    return run


def get_env(run):
    return run.source.first.unwrapped


@pytest.mark.parametrize("change_step", [0, 150, 230])
def test_changed_dynamics_resume_exactly(tmp_path, change_step):
    run = train(create_small_run("sac", warmup_steps=240), change_step)
    get_env(run).g = 2.0
    train(run, 250 - change_step).save(tmp_path)
    loaded = train(wb.load(tmp_path), 10)
    loaded.save(tmp_path)
    assert get_env(loaded).g == 2.0
    assert_runs_equal(train(wb.load(tmp_path), 160), train(run, 170))


def test_nested_and_added_attributes_resume_exactly(tmp_path):
    run = train(create_small_run("dqn", BonusEnv), 10)
    get_env(run).rewards, get_env(run).weights["count"], get_env(run).extra = Rewards(5.0), 2.0, 100
    train(run, 10).save(tmp_path)
    loaded = train(wb.load(tmp_path, BonusEnv), 20)
    assert loaded.buffer[-1].reward == 2 * 5 + 5 + 100
    assert_runs_equal(loaded, train(run, 20))


def test_restore_reverts_a_later_change(tmp_path):
    (run := train(create_small_run("sac"), 30)).save(tmp_path)
    get_env(run).g = 2.0
    train(run, 10).restore(tmp_path)
    assert_runs_equal(train(run, 20), train(create_small_run("sac"), 50))


def test_env_that_is_constructed_differently_keeps_its_attribute(tmp_path):
    train(create_small_run("sac"), 30).save(tmp_path)
    with pytest.warns(UserWarning, match=r"PendulumEnv\.g.*differ"):
        assert get_env(wb.load(tmp_path, partial(gym.make, "Pendulum-v1", g=5.0))).g == 5.0


def test_async_envs_restore_statistics_and_attributes(tmp_path):
    wrappers = [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward]
    create_env = partial(gym.make_vec, "CartPole-v1", 2, "async", {"context": "fork"}, wrappers)
    run = train(create_small_run("dqn", create_env, n_envs=2), 30)
    run.source.first.set_attr("gravity", [1.0, 2.0])
    train(run, 30).save(tmp_path)
    evaluated = wb.load(tmp_path, create_env, replay=False)
    with pytest.warns(UserWarning, match="closed as truncated"):
        resumed = wb.load(tmp_path, create_env)
    assert resumed.source.first.get_attr("gravity") == (1.0, 2.0)
    for name in ("obs_rms", "return_rms"):
        expected, *actual = (
            [statistics.var for statistics in r.source.first.get_attr(name)] for r in (run, evaluated, resumed)
        )
        np.testing.assert_array_equal(actual, [expected] * 2)
    run.close(), evaluated.close(), resumed.close()
