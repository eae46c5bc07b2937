"""IQL and ReBRAC, continuing online, and datasets in off-policy batches."""

import dataclasses
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb
from tests.toys import Masked, Signal, assert_runs_equal, create_small_run, flatten_weights
from workbench import cli

LINE = spaces.Box(-1, 1, (1,))
SMALL = {"hidden": (16,), "batch_size": 16}


class Constant(nn.Module):
    def __init__(self, *row):
        super().__init__()
        self.row = nn.Parameter(torch.tensor(row))

    def forward(self, obs):
        return self.row.expand(len(obs), -1)


class LinearCritics(nn.Module):
    """Q₁ = offset + a · slope, and Q₂ is 1 more."""

    def __init__(self, offset, *slope):
        super().__init__()
        self.offset, self.slope = nn.Parameter(torch.tensor([[offset], [offset + 1]])), torch.tensor(slope)

    def forward(self, obs, action):
        return self.offset + action @ self.slope


def create_batch(action, **fields):
    obs = np.zeros((2, 1), np.float32)
    return wb.Batch(obs=obs, action=np.array(action), reward=[1.0, 1.0], next_obs=obs, discount=[0.5, 0.0], **fields)


def record_random_episodes(env, episodes):
    action_space = (gym.make(env) if isinstance(env, str) else env()).action_space
    action_space.seed(0)
    return wb.record(env, lambda obs: action_space.sample(), episodes)


def train(run, steps):
    run.train(steps, progress=False)
    return run


@pytest.fixture(scope="module")
def pendulum():
    return record_random_episodes("Pendulum-v1", 1)


@pytest.mark.parametrize("is_discrete", [True, False])
@pytest.mark.parametrize(
    ("normalize", "weights"), [(False, [math.exp(-2), 100]), (True, np.exp([-2 / 5**0.5, 6 / 5**0.5]))]
)
def test_iql_loss(is_discrete, normalize, weights):
    # Q' is 1 and 5 for the two actions, and V is 2.
    if is_discrete:
        space, action, log_probs = spaces.Discrete(2, start=3), [3, 4], np.log([0.25, 0.75])
        networks = {"actor": Constant(0.0, math.log(3)), "critic": LinearCritics(0.0, 1.0, 5.0)}
    else:
        space, action, log_probs = (
            spaces.Box(0, 4, (1,)),
            [[0.0], [4.0]],
            np.full(2, -0.5 * math.log(2 * math.pi * math.e)),
        )
        networks = {"actor": Constant(0.0), "critic": LinearCritics(3.0, 2.0)}
    agent = wb.IQL(LINE, space, value_network=Constant(2.0), expectile=0.9, normalize_advantage=normalize, **networks)
    metrics = agent.update(create_batch(action))
    assert metrics["value_loss"] == pytest.approx((0.1 * 1 + 0.9 * 9) / 2)
    assert metrics["critic_loss"] == pytest.approx((1 + 0 + 16 + 25) / 4)
    assert metrics["actor_loss"] == pytest.approx(-np.mean(weights * log_probs))


def test_rebrac_losses():
    coefficients = {"actor_bc_coef": 0.1, "critic_bc_coef": 2, "target_noise": 0, "policy_delay": 1, "lr": 0}
    agent = wb.ReBRAC(LINE, LINE, actor=Constant(math.atanh(0.5)), critic=LinearCritics(3.0, 2.0), **coefficients)
    for has_next_action, target in [(True, 1 + 0.5 * (4 - 2 * 1.5**2)), (False, 1 + 0.5 * 4)]:
        info = {"next_action": np.float32([[-1], [0]]), "_next_action": [has_next_action, False]}
        metrics = agent.update(create_batch([[0.0], [1.0]], info=info))
        assert metrics["loss"] == pytest.approx(((3 - target) ** 2 + (4 - target) ** 2 + 16 + 25) / 4)
        assert metrics["actor_loss"] == pytest.approx(0.1 * 0.25 - 1)


def test_next_action_belongs_to_the_end_of_an_n_step_window(pendulum):
    batch = wb.experiment("rebrac", dataset=pendulum, **SMALL).buffer.read([0, 196, 197], n_step=3)
    np.testing.assert_allclose(batch.info.next_action[:2], pendulum.actions[[3, 199]] / 2)
    assert batch.info["_next_action"].tolist() == [True, True, False]


def test_iql_balances_cartpole_from_random_episodes():
    dataset = record_random_episodes("CartPole-v1", 100)
    run = train(wb.experiment("iql", "CartPole-v1", dataset=dataset), 1500)
    assert dataset.returns.mean() < 30 and run.evaluate(3).mean > 200
    assert set(run.describe_executors().executor) == {"cpu_replay"}


@pytest.mark.parametrize(
    ("algorithm", "space", "actions"),
    [
        ("rebrac", LINE, np.float32([[-0.5], [0.5]])),
        ("iql", spaces.Tuple((spaces.Discrete(3), LINE)), [(2, np.float32([-0.5])), (0, np.float32([0.5]))]),
    ],
)
def test_the_best_actions_are_found_in_random_data(algorithm, space, actions):
    def create_env():
        return Signal(spaces.Discrete(2), space, [0, 1], actions)

    dataset = record_random_episodes(create_env, 200)
    settings = {"inverse_temperature": 3, "normalize_advantage": False} if algorithm == "iql" else {}
    run = train(wb.experiment(algorithm, dataset=dataset, hidden=(32, 32), batch_size=64, lr=3e-3, **settings), 600)
    assert dataset.returns.mean() < -0.5 and run.evaluate(env=create_env).mean > -0.15


def test_iql_obeys_masks_offline_and_online():
    dataset = wb.record(Masked, lambda obs: (obs + 1) % 3, 5)
    run = train(wb.experiment("iql", Masked, dataset=dataset, offline_steps=20, **SMALL), 60)
    assert len(run.buffer) == 40 and run.buffer[:].action.max() == 2


@pytest.mark.parametrize("algorithm", ["iql", "rebrac"])
@pytest.mark.parametrize("saved_step", [7, 20, 45])
def test_resuming_is_exact_on_both_sides_of_offline_steps(algorithm, saved_step, pendulum, tmp_path):
    run = train(wb.experiment(algorithm, "Pendulum-v1", dataset=pendulum, offline_steps=20, **SMALL), saved_step)
    run.save(tmp_path)
    assert_runs_equal(train(wb.load(tmp_path), 60 - saved_step), train(run, 60 - saved_step))
    assert (len(run.buffer), run.agent.updates) == (40, 20 + 40 - 15)


def test_continue_online_copies_the_agent_and_leaves_the_offline_run_unchanged(pendulum, tmp_path):
    offline = train(wb.experiment("iql", dataset=pendulum, actor=Constant(0.0), **SMALL), 20)
    weights = flatten_weights(offline)
    online = wb.continue_online(offline, "Pendulum-v1", expectile=0.6, eval_every=20, eval_episodes=1)
    assert torch.equal(flatten_weights(online), weights) and online.agent.config.expectile == 0.6
    train(online, 30).save(tmp_path)
    assert (online.steps, len(online.buffer), online.history.evaluations.step.tolist()) == (50, 30, [40])
    assert online.history.updates[:20].equals(offline.history.updates)
    assert torch.equal(flatten_weights(offline), weights) and len(offline.history.updates) == 20
    assert_runs_equal(train(wb.load(tmp_path, actor=Constant(0.0)), 10), train(online, 10))
    for run, message in [
        (offline, "needs an env"),
        (online, "has been online"),
        (create_small_run("sac"), "offline run"),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.continue_online(run)


def test_unusable_datasets_are_refused_by_name(pendulum):
    def stand_still(obs):
        return [0.0]

    for algorithm, env, dataset, message in [
        ("iql", None, dataclasses.replace(pendulum, rewards=np.zeros(200)), "Pendulum-v1 has no rewards"),
        ("iql", None, pendulum[:0], "Pendulum-v1 has no complete transition"),
        ("iql", "CartPole-v1", pendulum, r"Pendulum-v1 does not fit: its obs has shape \(3,\)"),
        ("iql", None, wb.record("Pendulum-v1", stand_still, 1, driver=stand_still), "Another policy played"),
        ("rebrac", None, record_random_episodes("CartPole-v1", 1), "Discrete.*Use IQL"),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.experiment(algorithm, env, dataset=dataset)


def test_the_command_line_resumes_an_offline_run(pendulum, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pendulum.save("data.demos")
    command = ["train", "rebrac", "--dataset", "data.demos", "--hidden", "16", "--batch-size", "16", "--quiet"]
    assert [cli.main([*command, "--steps", steps, "--checkpoint-every", "9"]) for steps in ("3", "6")] == [0, 0]
    assert_runs_equal(wb.load("runs/rebrac-data-0"), train(wb.experiment("rebrac", dataset=pendulum, **SMALL), 6))


def test_a_dataset_fraction_outlasts_the_ring_and_combines_with_hindsight_and_priorities(tmp_path):
    dataset = record_random_episodes("workbench/Maze-v0", 2)
    dataset.rewards = np.full(dataset.steps, 7, np.float32)
    settings = {"dataset": dataset, "dataset_fraction": 0.25, "capacity": 30, "hindsight": True, "prioritized": True}
    run, batches = create_small_run("td3", "workbench/Maze-v0", **settings), []
    train(run, 60).save(tmp_path)
    run.stages.append(lambda ctx: batches.append(ctx.train_data))
    assert_runs_equal(train(wb.load(tmp_path), 40), train(run, 40))
    batch = wb.Batch.cat(batches)
    assert batch.is_demonstration.reshape(-1, 16).sum(1).tolist() == [4] * len(batches)
    recorded, collected = batch[batch.is_demonstration], batch[~batch.is_demonstration]
    assert set(recorded.reward[~recorded.relabelled]) == {7} and set(recorded.reward[recorded.relabelled]) == {-1, 0}
    assert collected.reward.max() <= 0 and (set(recorded.id), set(recorded.weight)) == ({-1}, {1})
    assert collected.info["_is_success"].all() and not recorded.info["_is_success"].any()
    with pytest.raises(ValueError, match=r"dataset_fraction=0\.5 has no effect without dataset="):
        create_small_run("dqn", dataset_fraction=0.5)
