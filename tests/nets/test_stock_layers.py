"""Networks of torch's own layers are replayed without a flag, and train as they do eagerly."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb

SPACES = spaces.Box(-1, 1, (32,)), spaces.Discrete(2)


def wrap_for_shape(shape, *layers):
    return nn.Sequential(nn.Unflatten(1, shape), *layers, nn.Flatten())


NATIVE_LAYERS = {
    "LayerNorm": lambda: nn.Sequential(nn.LayerNorm(32), nn.SiLU(inplace=True)),
    "RMSNorm": lambda: nn.Sequential(nn.RMSNorm(32), nn.Mish()),
    "BatchNorm1d": lambda: nn.Sequential(nn.GELU(), nn.BatchNorm1d(32)),
    "BatchNorm2d": lambda: wrap_for_shape((2, 4, 4), nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ELU()),
    "GroupNorm": lambda: wrap_for_shape((4, 8), nn.GroupNorm(2, 4), nn.LeakyReLU()),
    "pooling": lambda: wrap_for_shape((1, 4, 8), nn.MaxPool2d(2), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(1)),
    "1-D pooling": lambda: wrap_for_shape((2, 16), nn.MaxPool1d(2), nn.AvgPool1d(2)),
}
OTHER_LAYERS = {
    "dropout": lambda: wrap_for_shape((2, 4, 4), nn.Dropout(0.3), nn.Dropout2d(0.3), nn.AlphaDropout(0.2), nn.RReLU()),
    "InstanceNorm": lambda: wrap_for_shape((4, 8), nn.Tanh(), nn.InstanceNorm1d(4, track_running_stats=True)),
    "activations": lambda: nn.Sequential(
        nn.PReLU(), nn.GLU(), nn.CELU(2), nn.Hardswish(), nn.Softsign(), nn.Softmax(1)
    ),
    "convolutions": lambda: wrap_for_shape(
        (2, 16), nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular"), nn.ConvTranspose1d(2, 1, 2)
    ),
    "resampling": lambda: wrap_for_shape(
        (4, 2, 4), nn.PixelShuffle(2), nn.ReflectionPad2d(1), nn.Upsample(scale_factor=2), nn.AdaptiveMaxPool2d(3)
    ),
    "attention": lambda: wrap_for_shape((4, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
}


def train_agent(network, observation_space, tape):
    agent = wb.DQN(observation_space, SPACES[1], network=network, seed=0, optimizer=wb.AdamConfig(eps=1e-3), lr=1e-2)
    agent.tape, rng, outputs = tape, np.random.default_rng(0), []
    torch.manual_seed(0)
    observation_space.seed(0)
    for _ in range(5):
        obs, next_obs = (np.array([observation_space.sample() for _ in range(8)]) for _ in range(2))
        fields = {"action": rng.integers(2, size=8), "reward": rng.random(8), "discount": np.full(8, 0.9)}
        outputs += [agent.update(wb.Batch(obs=obs, next_obs=next_obs, **fields))["loss"], *agent.predict_value(obs)]
    return agent, outputs


def assert_trains_as_eager(network, observation_space=SPACES[0]):
    """Returns the replayed agent's executors."""
    (agent, actual), (reference, expected) = (
        train_agent(copy.deepcopy(network), observation_space, tape) for tape in (True, False)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(agent.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)
    return [choice.executor for choice in agent.dispatcher.choices.values()]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NATIVE_LAYERS | OTHER_LAYERS)
def test_stock_layers_are_replayed_and_match_eager_torch(name, monkeypatch):
    monkeypatch.setattr("workbench.execution.cpu.gemm.HAS_MATRIX_HARDWARE", False)
    torch.manual_seed(0)
    layers = (NATIVE_LAYERS | OTHER_LAYERS)[name]()
    feature_count = copy.deepcopy(layers)(torch.zeros(2, 32)).shape[1]
    executors = assert_trains_as_eager(nn.Sequential(nn.Linear(32, 32), layers, nn.Linear(feature_count, 2)))
    assert [executor.name for executor in executors] == ["cpu_replay"] * 2
    assert name in OTHER_LAYERS or [executor.fallback_operators for executor in executors] == [[], []]


def test_embedding_is_replayed_and_matches_eager_torch():
    network = nn.Sequential(nn.Embedding(5, 8, padding_idx=0), nn.Linear(8, 2))
    executors = assert_trains_as_eager(network, spaces.Discrete(5))
    assert [(executor.name, executor.fallback_operators) for executor in executors] == [("cpu_replay", [])] * 2


@pytest.mark.filterwarnings("error")
def test_batch_norm_with_a_cumulative_average_trains_eagerly():
    executors = assert_trains_as_eager(nn.Sequential(nn.BatchNorm1d(32, momentum=None), nn.Linear(32, 2)))
    assert [executor.name for executor in executors] == ["eager", "cpu_replay"]


def test_edits_of_a_stock_layer_reach_the_replay():
    agent, _ = train_agent(nn.Sequential(nn.BatchNorm1d(32), nn.Linear(32, 2)), SPACES[0], tape=True)
    norm, obs = agent.network[0], np.ones((8, 32), np.float32)
    batch = wb.Batch(obs=obs, next_obs=obs, action=np.zeros(8, int), reward=np.zeros(8), discount=np.zeros(8))
    norm.momentum = 1.0
    agent.update(batch)
    assert norm.running_mean.tolist() == [1] * 32
