"""The reward explorer, and the demonstration browser's view of disagreements."""

import numpy as np
import pytest

import workbench as wb
from tests.toys import Counter, assert_runs_equal, create_small_run
from workbench.imitation.neighbourhoods import Neighbourhoods
from workbench.widgets import DemonstrationBrowser, RewardExplorer

OBSTACLE = "workbench/Obstacle-v0"


def test_reward_explorer_shows_each_reward_and_changes_nothing():
    signals = [wb.GAIL(wb.record(Counter, lambda obs: 1, 1), strength=0.5, hidden=(8,)), wb.RND(hidden=(8,))]
    watched, unwatched = (create_small_run("dqn", Counter, reward_signals=signals, gamma=0.9) for _ in range(2))
    watched.train(30, progress=False)
    explorer = RewardExplorer(watched)
    explorer.play_episode(1)
    env, gail, rnd, total = (np.frombuffer(curve["y"], "<f4") for curve in explorer.state["curves"])
    assert env.tolist() == [1, 2, 3] and explorer.create_snapshot()["image/png"]
    np.testing.assert_allclose(total, env + 0.5 * gail * [1, 1, 10] + rnd, atol=1e-5)
    expected = np.histogram(1 / (1 + np.exp(-gail)), 20, (0, 1))[0] / 3
    np.testing.assert_allclose(explorer.state["histograms"][0]["shares"][1], expected)
    watched.train(10, progress=False)
    unwatched.train(40, progress=False)
    assert_runs_equal(watched, unwatched)
    with pytest.raises(ValueError, match="has no reward_signals"):
        RewardExplorer(create_small_run("dqn"))


def test_demonstrators_conflict_only_where_their_routes_part():
    demos = wb.record(OBSTACLE, wb.scripted_expert(OBSTACLE), 60)
    conflicts, (x, y) = Neighbourhoods(demos).compute_conflicts(np.arange(demos.steps)), demos.transitions().obs.T
    assert conflicts[(abs(x) < 0.2) & (y > -0.4)].mean() > 0.35
    assert conflicts[(y < -0.8) | (y > 0.3)].max() == 0
    browser = DemonstrationBrowser(demos, wb.Policy(demos.observation_space, demos.action_space, head="flow", seed=0))
    browser.show_map_point(int(np.frombuffer(browser.state["conflicts"]["map"]["conflicts"], "<f4").argmax()))
    expert, samples, nearby = browser.state["conflicts"]["strips"][0]["rows"]
    assert expert == [demos.episodes[browser.state["episode"]].action[browser.state["step"], 0]]
    assert -expert[0] in nearby and len(samples) == 64 and np.std(samples) > 0.3
