import gymnasium as gym
import numpy as np
import pytest

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run


class CoinGuess(gym.Env):
    """Action 0 takes 0.6. Action 1 tosses a coin, with probability 0.7 of heads; naming its side then pays 1."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 0 and action == 1:
            self.state = 1 + int(self.np_random.random() < 0.7)
            return self.state, 0.0, False, False, {}
        return 3, float(action == self.state - 1) if self.state else 0.6, True, False, {}


def test_model_learns_the_outcomes_of_a_coin_and_a_reply_to_each():
    settings = {"hidden": (32,), "batch_size": 64, "unroll": 2, "n_step": 1, "reanalyse": 0, "gamma": 1, "epsilon": 0.4}
    run = wb.experiment("stochastic-muzero", CoinGuess, updates_per_collect=3, simulations=12, **settings)
    run.train(3500, progress=False)
    assert run.evaluate(20).mean == 1
    tree = run.agent.search(np.array([0]), simulations=200).tree
    afterstate, probabilities = tree.children(0, 0)[1], np.zeros(2)
    for code, node in tree.children(0, afterstate).items():
        probabilities[tree.prior[0, node, :2].argmax()] += tree.prior[0, afterstate, code]
    assert tree.chance[0, afterstate] and probabilities == pytest.approx([0.3, 0.7], abs=0.12)
    _, imagined, real = run.plans().foresight(1)["reward"]
    assert imagined == pytest.approx(real, abs=0.25)


def test_run_resumes_exactly(tmp_path):
    settings = {"simulations": 4, "consistency_coef": 1, "stack": 2, "unroll": 2}
    whole, first = (create_small_run("stochastic-muzero", **settings) for _ in range(2))
    whole.train(60, progress=False), first.train(40, progress=False), first.save(tmp_path)
    resumed = wb.load(tmp_path)
    resumed.train(20, progress=False)
    assert_runs_equal(whole, resumed)


def test_continuous_actions_are_rejected():
    with pytest.raises(ValueError, match="takes no continuous actions"):
        wb.experiment("stochastic-muzero", "Pendulum-v1")
