"""Inputs are scaled by their values, not by their dtype or declared bounds."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb
from tests.toys import Signal, create_small_run
from workbench.nets import inputs
from workbench.nets.scaling import RangeScaler, find_scalers

SPELLINGS = [(np.uint8, 255), (np.int64, 10**6), (np.float32, 255), (np.float64, np.inf)]


def create_env(shape, largest, dtype, high):
    observations = np.zeros((2, *shape), dtype)
    observations[0].flat[0] = observations[1].flat[-1] = largest
    return Signal(spaces.Box(0, high, shape, dtype), spaces.Discrete(2), observations, [0, 1])


@pytest.mark.parametrize("shape", [(3,), (5, 5, 2)])
@pytest.mark.parametrize("largest", [3, 200])
def test_dqn_learns_the_same_values_for_every_dtype_and_bound(shape, largest):
    q_values = []
    for spelling in SPELLINGS:
        run = create_small_run("dqn", partial(create_env, shape, largest, *spelling), lr=5e-3, epsilon=1.0)
        run.train(300, progress=False)
        q_values.append(run.agent.explain(create_env(shape, largest, *spelling).observations)[0].values)
    np.testing.assert_allclose(q_values, [q_values[0]] * len(SPELLINGS), atol=1e-6)
    np.testing.assert_allclose(q_values[0], [[0, -2], [-2, 0]], atol=0.2)


@pytest.mark.parametrize(
    ("batches", "stack", "expected"),
    [
        ([[[0, 0]]], 1, [1, 1]),
        ([[[0.5, -20]], [[400, 0]]], 1, [1, 1]),
        ([[[0.5, -200]], [[4, 0]]], 2, [1, 1 / 200] * 2),
        ([[[8, 0]], [[40, 24]], [[2, 0]]], 1, [1 / 40, 24**-0.5]),
        ([[[1e-3, 1e-6]]], 1, [1e3, 1e3]),
        ([[[np.nan, 5]], [[np.inf, 5]]], 1, [1, 1]),
        ([[[8, 1]]], None, 1),
        ([[[8, 1]], [[0, 255]]], None, 1 / 255),
        ([[[0.04, 0]]], None, 25),
    ],
)
def test_scale_follows_observed_magnitudes(batches, stack, expected):
    scaler = RangeScaler(spaces.Box(-np.inf, np.inf, (2,)), stack)
    for batch in batches:
        scaler.update_statistics(torch.tensor(batch))
    np.testing.assert_allclose(scaler.scale, expected, rtol=1e-6)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "muzero"])
def test_every_encoder_of_an_agent_gets_the_scale(algorithm):
    run = create_small_run(algorithm, partial(create_env, (5, 5, 2), 200, np.float32, np.inf))
    run.train(70, progress=False)
    assert {round(1 / scaler.scale.item()) for scaler in find_scalers(run.agent)} == {200}


def test_encoder_of_a_subspace_gets_the_scale():
    make_env = partial(create_env, (2,), 200, np.uint8, 255)
    space = spaces.Dict(a=make_env().observation_space, b=spaces.Box(0, 1, (2,)))

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = wb.Encoder(space["a"]), nn.Linear(2, 2)

        def forward(self, obs):
            return self.head(self.encoder(obs["a"]))

    env = gym.wrappers.TransformObservation(make_env(), lambda obs: {"a": obs, "b": np.ones(2, np.float32)}, space)
    run = create_small_run("dqn", env, network=Network)
    run.train(30, progress=False)
    np.testing.assert_allclose(run.agent.network.encoder(torch.tensor([[200.0, 100.0]])), [[1, 0.5]], rtol=1e-6)


def test_clone_keeps_its_scale_in_a_file_and_in_rl(tmp_path):
    demos = wb.record(partial(create_env, (5, 5, 2), 100, np.uint8, 255), lambda obs: int(obs.flat[-1] > 0), 10)
    wb.clone(demos, max_updates=5).save(tmp_path / "policy")
    run = create_small_run("ppo", partial(create_env, (5, 5, 2), 200, np.uint8, 255), policy=tmp_path / "policy")
    run.train(70, progress=False)
    assert [scaler.scale.item() for scaler in find_scalers(run.agent)] == [pytest.approx(1 / 100)]


def test_state_dict_without_scales_keeps_the_declared_scale():
    run = create_small_run("dqn", partial(create_env, (3,), 3, np.uint8, 255))
    run.agent.load_state_dict(
        {name: tensor for name, tensor in run.agent.state_dict().items() if ".scaler." not in name}
    )
    run.train(40, progress=False)
    np.testing.assert_allclose(run.agent.network.encoder(torch.full((1, 3), 255.0)), [[1, 1, 1]], rtol=1e-6)


def test_float64_is_avoided_on_a_device_without_support(monkeypatch):
    monkeypatch.setattr(inputs, "_DEVICES_WITHOUT_FLOAT64", ("meta",))
    normaliser = inputs.Normaliser((2,)).to("meta")
    normaliser.update_statistics(torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
    assert (normaliser.mean.tolist(), normaliser.scale.device.type) == ([2, 4], "meta")
    assert inputs.as_tensor(np.zeros(2), torch.device("meta")).dtype is torch.float32


@pytest.mark.parametrize(
    ("centering", "offset", "std"),
    [("ALWAYS", [1, 2.5, 20], [1, 1, 1]), ("LARGE_MEANS", [0, 1.25, 20], [1, 1, 1]), ("NEVER", [0, 0, 0], [1, 1, 4])],
)
def test_normaliser_subtracts_the_means_that_its_mode_allows(centering, offset, std):
    normaliser = inputs.Normaliser((3,), centering=inputs.Centering[centering])
    normaliser.update_statistics(torch.tensor([[0, 1.5, 19], [2, 3.5, 21]]))
    assert (normaliser.offset.tolist(), (1 / normaliser.scale).tolist()) == (offset, std)
