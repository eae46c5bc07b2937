"""Learning on tasks and settings from elsewhere."""

import gymnasium as gym
import pytest

import workbench as wb


def test_ppo_solves_minigrid_from_its_byte_codes():
    wrappers = pytest.importorskip("minigrid.wrappers")
    run = wb.experiment("ppo", lambda: wrappers.ImgObsWrapper(gym.make("MiniGrid-Empty-5x5-v0")), seed=1)
    while run.evaluate(1).mean < 0.9:
        assert run.steps < 16_000
        run.train(2048, progress=False)


def test_ppo_solves_cartpole_with_the_zoo_settings_and_normalisation():
    settings = {"n_envs": 8, "steps_per_collect": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "epochs": 20}
    schedules = {"lr": wb.Linear(1e-3, 0, 100_000), "clip": wb.Linear(0.2, 0, 100_000)}
    run = wb.experiment("ppo", "CartPole-v1", seed=10, entropy_coef=0, normalize=True, **settings, **schedules)
    run.train(100_000, progress=False)
    assert run.evaluate(5).mean == 500
