"""Each kind of observation and action is learnt, not only accepted."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import workbench as wb
from tests.toys import Masked, Signal, create_small_run, flatten_weights

DARK, LIT = np.zeros((2, 8, 8, 3), np.uint8)
LIT[2:5, 2:5] = 255
VECTOR = (spaces.Box(-1, 1, (2,), np.float64), [np.array([1.0, 0]), np.array([0, 1.0])])
OBSERVATIONS = {
    "matrix": (spaces.Box(0, 1, (2, 2)), [np.eye(2, dtype="f"), 1 - np.eye(2, dtype="f")]),
    "scalar": (spaces.Box(-1, 1, ()), [np.array(-1, "f"), np.array(1, "f")]),
    "image": (spaces.Box(0, 255, (8, 8, 3), np.uint8), [DARK, LIT]),
    "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
    "multi-discrete": (spaces.MultiDiscrete([2, 3]), [np.array([1, 0]), np.array([1, 2])]),
    "multi-binary": (spaces.MultiBinary(2), [np.int8([1, 0]), np.int8([1, 1])]),
    "nested": (
        spaces.Dict(a=spaces.Tuple((spaces.Discrete(2), VECTOR[0])), b=spaces.Box(0, 255, (8, 8, 3), np.uint8)),
        [{"a": (index, VECTOR[1][index]), "b": DARK} for index in range(2)],
    ),
}
CHOICE = (spaces.Discrete(3, start=1), [1, 3])
BOX = (spaces.Box(np.float32([0, -4]), np.float32([1, 0])), [np.float32([0.2, -3]), np.float32([0.8, -1])])
ACTIONS = {
    "multi-discrete": (spaces.MultiDiscrete([2, 3]), [np.array([0, 2]), np.array([1, 0])]),
    "multi-binary": (spaces.MultiBinary(2), [np.int8([1, 0]), np.int8([0, 1])]),
    "integer box": (spaces.Box(-1, 1, (1,), np.int64), [np.array([-1]), np.array([1])]),
    "unbounded": (spaces.Box(-np.inf, np.inf, (1,)), [np.float32([-1.5]), np.float32([1.5])]),
    "hybrid": (spaces.Dict(kind=CHOICE[0], at=BOX[0]), [{"kind": CHOICE[1][i], "at": BOX[1][i]} for i in range(2)]),
    "hybrid tuple": (spaces.Tuple((BOX[0], CHOICE[0])), [(BOX[1][i], CHOICE[1][i]) for i in range(2)]),
}


def task(observation, action):
    return lambda: Signal(observation[0], action[0], observation[1], action[1])


def assert_learns(algorithm, observation, action, **settings):
    options = {"steps_per_collect": 64, "batch_size": 64, "epochs": 4} if algorithm == "ppo" else {"batch_size": 32}
    options |= {"action_noise": 0.3} if algorithm == "td3" else {}
    run = create_small_run(algorithm, task(observation, action), lr=5e-3, hidden=(32,), **options, **settings)
    for _ in range(12):
        run.train(256, progress=False)
        if run.evaluate(10).returns.min() > -0.35:
            break
    for obs, expected in zip(observation[1], action[1], strict=True):
        chosen = run.act(obs, first=True)
        assert action[0].contains(chosen)
        assert spaces.flatten(action[0], chosen) == pytest.approx(spaces.flatten(action[0], expected), abs=0.35)


@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_agents_train_on_each_observation_space(algorithm, kind):
    assert_learns(algorithm, OBSERVATIONS[kind], CHOICE)


@pytest.mark.parametrize(("algorithm", "action"), [("dqn", CHOICE), ("ppo", CHOICE), ("sac", BOX), ("td3", BOX)])
def test_stacks_of_nested_observations(algorithm, action):
    assert_learns(algorithm, OBSERVATIONS["nested"], action, stack=2)


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_continuous_actions_with_priorities(algorithm):
    assert_learns(algorithm, VECTOR, BOX, prioritized=True)


@pytest.mark.parametrize("kind", ACTIONS)
def test_ppo_trains_on_each_action_space(kind):
    assert_learns("ppo", VECTOR, ACTIONS[kind])


@pytest.mark.parametrize(
    ("algorithm", "action", "advice"),
    [
        ("dqn", BOX, "Use SAC, TD3 or PPO"),
        ("dqn", ACTIONS["multi-discrete"], "Use PPO"),
        ("sac", CHOICE, "Use DQN or PPO"),
        ("td3", ACTIONS["hybrid"], "Use PPO"),
        ("sac", ACTIONS["unbounded"], "Use PPO, or give the space bounds"),
        ("ppo", (spaces.Text(3), []), "No algorithm takes a Text"),
    ],
)
def test_unsupported_action_space_error_suggests_an_algorithm(algorithm, action, advice):
    with pytest.raises(ValueError, match=advice):
        wb.experiment(algorithm, task(VECTOR, action))


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_masks_apply_in_warmup_exploration_and_evaluation(algorithm):
    run = create_small_run(algorithm, Masked, lr=0.01, n_envs=2)
    run.train(1500, progress=False)  # the env asserts that each action is legal
    assert [run.act(banned, [action not in (banned, 3) for action in range(4)]) for banned in range(3)] == [2, 2, 1]
    assert run.evaluate(20).mean > 5.5


def test_ppo_trains_on_the_masked_policy():
    run = create_small_run("ppo", Masked)
    run.train(32, progress=False)
    assert run.history.updates.entropy[0] == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_unavailable_gpu_raises():
    with pytest.raises(ValueError, match="device='cuda' cannot be used"):
        create_small_run("dqn", device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(
    ("algorithm", "action"), [("dqn", CHOICE), ("ppo", ACTIONS["hybrid"]), ("sac", BOX), ("td3", BOX)]
)
def test_agents_learn_on_a_gpu(algorithm, action):
    assert_learns(algorithm, OBSERVATIONS["nested"], action, device="cuda", normalize=True)
    assert flatten_weights(create_small_run(algorithm, task(VECTOR, action), device="cuda")).is_cuda
