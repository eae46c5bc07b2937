"""Settings that no preset changes."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.toys import create_small_run


@pytest.mark.parametrize("tune_temperature", [False, True])
def test_sac_temperature_changes_only_when_tuned(tune_temperature):
    run = create_small_run("sac", temperature=0.5, tune_temperature=tune_temperature)
    run.train(60, progress=False)
    assert np.allclose(run.history.updates.temperature, 0.5) != tune_temperature


@pytest.mark.parametrize("algorithm", ["ppo", "muzero"])
def test_value_coef_weights_the_value_loss(algorithm):
    runs = [create_small_run(algorithm, value_coef=value_coef) for value_coef in (0, 3)]
    for run in runs:
        run.train(32, progress=False)
    unweighted, weighted = (run.history.updates.iloc[0] for run in runs)
    assert weighted.value_loss > 0
    assert weighted.loss - unweighted.loss == pytest.approx(3 * weighted.value_loss, rel=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_search_temperature_zero_collects_the_most_visited_action(temperature):
    run = create_small_run("muzero", simulations=8, warmup_steps=0, epsilon=0, search_temperature=temperature)
    run.train(60, progress=False)
    steps = run.buffer[:]
    policy = steps.info.search_policy
    assert (policy[np.arange(len(steps)), steps.action] == policy.max(1)).all() == (temperature == 0)


@pytest.mark.parametrize(("convolutional", "latent_shape"), [(False, (8,)), (True, (16, 3, 3))])
def test_convolutional_gives_a_board_a_latent_of_planes(convolutional, latent_shape):
    agent = wb.experiment("muzero", "tic-tac-toe", convolutional=convolutional, latent_size=8).agent
    assert agent.network.representation(torch.zeros(2, 3, 3)).shape == (2, *latent_shape)
