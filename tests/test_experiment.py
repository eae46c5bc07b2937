import subprocess
import sys
from functools import partial

import gymnasium as gym
import pytest
import torch

import workbench as wb
from workbench.algorithms.registry import BUILT_IN


@pytest.mark.parametrize(
    ("algorithm", "env", "goal", "budget", "settings"),
    [
        ("dqn", "CartPole-v1", 475, 60_000, {}),
        ("ppo", "CartPole-v1", 475, 60_000, {}),
        ("ppo", "Pendulum-v1", -400, 80_000, {}),
        ("sac", "Pendulum-v1", -200, 12_000, {}),
        ("td3", "Pendulum-v1", -200, 16_000, {}),
        ("dqn", "workbench/Catch-v0", 0.9, 16_000, {}),
        ("dqn", lambda: gym.make("workbench/BitFlip-v0", bits=15), -10, 80_000, {"hindsight": True}),
        ("sac", "workbench/Maze-v0", -15, 30_000, {"hindsight": True}),
    ],
)
def test_presets_learn(algorithm, env, goal, budget, settings):
    run = wb.experiment(algorithm, env, threads=1, **settings)
    assert run.evaluate(20).mean < goal
    while run.evaluate(20).mean < goal:
        assert run.steps < budget
        run.train(budget // 20, progress=False)


@pytest.mark.filterwarnings("ignore")
def test_hindsight_finds_the_callbacks_of_gymnasium_robotics():
    pytest.importorskip("gymnasium_robotics")
    run = wb.experiment("td3", "FetchReach-v4", hindsight=True, threads=1)
    while run.evaluate(5).success_rate < 1:
        assert run.steps < 10_000
        run.train(1000, progress=False)


def test_every_preset_is_valid():
    for algorithm, preset in [(item, preset) for item in BUILT_IN for preset in item.presets.values()]:
        settings = algorithm.settings_class(**preset)
        assert {name: getattr(settings, name) for name in preset} == preset


def test_settings_apply_to_their_components():
    run = wb.experiment(
        "SAC", "Pendulum-v1", hidden=[8], lr="3e-4", capacity=1e3, n_step=2, n_envs=2, stack=3, prioritized=True
    )
    assert (run.agent.actor.heads[0].sizes, run.agent.lr, run.stages[1].n_step) == ((9, 8, 2), 3e-4, 2)
    assert (type(run.buffer), run.buffer.capacity, run.buffer.n_envs) == (wb.PrioritizedReplayBuffer, 1000, 2)


def test_update_ratio_is_independent_of_n_envs():
    def compute_update_ratio(**settings):
        resolved = wb.experiment("sac", "Pendulum-v1", **settings).settings
        return resolved.updates_per_collect / (resolved.n_envs * resolved.steps_per_collect)

    assert compute_update_ratio(n_envs=8) == compute_update_ratio()


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("dqn", {"learning_rate": 0.1}, "Did you mean 'lr'"),
        ("dqn", {"batchsize": 8}, "Did you mean 'batch_size'"),
        ("dqn", {"gamma": 1.5}, "gamma=1.5"),
        ("dqn", {"lr": float("nan")}, "lr=nan"),
        ("ppo", {"prioritized": True}, "does not apply to ppo; it is a setting of dqn, sac, td3"),
        ("dqn", {"hindsight": True}, "achieved_goal"),
        ("dqnn", {}, "Did you mean 'dqn'"),
    ],
)
def test_invalid_settings_raise(algorithm, settings, message):
    with pytest.raises(ValueError, match=message):
        wb.experiment(algorithm, "CartPole-v1", **settings)


def test_every_public_name_exists_and_replay_needs_no_torch():
    assert all(
        getattr(wb, name) if name.endswith("Setting") else getattr(wb, name).__name__ == name for name in wb.__all__
    )
    code = "import sys, workbench as wb; wb.ReplayBuffer(9); print({'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_network_class_is_initialised_from_the_seed(tmp_path):
    create_network, before = partial(torch.nn.Linear, 4, 2), torch.get_rng_state()
    first, same_seed, other = (
        wb.experiment("dqn", "CartPole-v1", network=create_network, seed=seed) for seed in (1, 1, 2**100)
    )
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first.agent.network.weight, same_seed.agent.network.weight)
    assert not torch.equal(first.agent.network.weight, other.agent.network.weight)
    first.save(tmp_path)
    assert torch.equal(wb.load(tmp_path, network=create_network).agent.network.weight, first.agent.network.weight)
