import copy
import math
import sys
import types

import numpy as np
import pytest
import torch

import workbench as wb
from tests.toys import Counter, Spy, assert_runs_equal, create_small_run
from workbench import cli


class Scaled:
    """Its reward is `factor` times the env's, and each update adds `increment` to `factor`."""

    strength = 0.5

    def __init__(self, factor=4.0, increment=0.0):
        self.factor, self.increment = factor, increment

    def compute_reward(self, batch):
        return self.factor * batch.reward

    def update(self, batch):
        self.factor += self.increment
        return {"rows": len(batch)}


def train(run, steps):
    run.train(steps, progress=False)
    return run


def record_counter(**options):
    return wb.record(lambda: Counter(**options), lambda obs: 1, 1)


def create_model(signal):
    agent = wb.DQN(Counter.observation_space, Counter.action_space, seed=0)
    return wb.RewardMixer(agent, [signal]).terms[0].model


def set_layer(mlp, weight, bias):
    with torch.no_grad():
        mlp.weight0[:], mlp.bias0[:] = torch.tensor(weight), torch.tensor(bias)


@pytest.fixture(scope="module")
def cartpole():
    return wb.record("CartPole-v1", wb.scripted_expert("CartPole-v1"), 1, max_steps=100)


def test_gail_loss_and_reward():
    model = create_model(wb.GAIL(record_counter(length=1), hidden=(), normalize=False, gradient_penalty=0.1))
    set_layer(model.head, [[0.0], [-3.0], [4.0], [0.0]], [1.0])  # the inputs: obs, action 0, action 1, terminated
    steps = wb.Batch(record_counter().transitions(), action=np.zeros(3, np.int64))
    assert model.compute_reward(steps).tolist() == [-2, -2, -2]
    metrics = model.update(steps)
    assert metrics["penalty"] == pytest.approx((5 - 1) ** 2)
    assert metrics["loss"] == pytest.approx(math.log1p(math.exp(-2)) + math.log1p(math.exp(-5)) + 1.6)


@pytest.mark.parametrize("constant", [-2.0, 3.0])
def test_a_constant_gail_reward_gives_episodes_of_any_length_the_same_return(constant):
    agent = wb.DQN(Counter.observation_space, Counter.action_space, seed=0)
    mixer = wb.RewardMixer(agent, [wb.GAIL(record_counter(), use_actions=False, hidden=())], 0)
    set_layer(mixer.terms[0].model.head, [[0.0]], [constant])
    for length in (1, 7):
        rewards = mixer(record_counter(length=length).transitions(), 0.9, 0, {})
        assert rewards @ 0.9 ** np.arange(length) == pytest.approx(10 * constant)
    assert mixer(record_counter(truncates=True).transitions(), 0.9, 0, {}).tolist() == [constant] * 3


def test_rnd_loss_and_standardised_reward():
    model, steps = create_model(wb.RND(hidden=(), normalize=False, lr=1e-12)), record_counter().transitions()
    set_layer(model.predictor.heads[0], [[1.0]], [0.0])
    set_layer(model.target.heads[0], [[0.0]], [1.0])
    assert model.compute_reward(steps).tolist() == [0, 0, 0]
    errors = np.array([0, 1, 4])
    assert model.update(steps)["loss"] == pytest.approx(errors.mean())
    np.testing.assert_allclose(model.compute_reward(steps), (errors - errors.mean()) / errors.std(), rtol=1e-5)


def test_curiosity_loss():
    model = create_model(wb.Curiosity(hidden=(), normalize=False))
    set_layer(model.encoder.heads[0], [[1.0]], [0.0])
    set_layer(model.forward_model, [[0.0]], [1.0])
    set_layer(model.inverse_model, [[0.0]], [0.0, math.log(3)])
    assert model.update(record_counter().transitions())["loss"] == pytest.approx(0.8 * -math.log(0.75) + 0.2 * 5 / 3)


@pytest.mark.parametrize("signal", [wb.RND(), wb.Curiosity()], ids=repr)
def test_unseen_transitions_get_the_highest_novelty_reward(signal):
    model, steps = create_model(signal), record_counter(length=12).transitions()
    for _ in range(150):
        model.update(steps[:6])
    reward = model.compute_reward(steps)
    assert reward[8:].min() > reward[:6].max()
    assert {choice.executor.name for choice in model.dispatcher.choices.values()} == {"cpu_replay"}


@pytest.mark.parametrize("n_step", [1, 4])
def test_signals_combine_with_n_step_returns_hindsight_stacks_and_priorities(n_step):
    settings = {"hindsight": True, "prioritized": True, "stack": 2, "n_envs": 2}
    source = train(create_small_run("td3", "workbench/Maze-v0", **settings), 150)
    buffer, hindsight, agent = source.buffer, source.stages[1].hindsight, Spy({"td_error": np.ones(200)})
    expected = copy.deepcopy(buffer).sample(200, n_step, 0.9, hindsight)
    learner = wb.HERLearner(agent, buffer, hindsight, 200, gamma=0.9, n_step=n_step)
    learner.reward_mixer, learner._can_sample = wb.RewardMixer(agent, [Scaled()], extrinsic_strength=3), lambda: True
    learner(wb.Context())
    (actual,) = agent.batches
    np.testing.assert_allclose(actual.reward, (3 + 0.5 * 4) * expected.reward, rtol=1e-6)
    np.testing.assert_allclose(actual.discount, expected.discount, rtol=1e-6)
    assert wb.Batch(actual, reward=expected.reward, discount=expected.discount) == expected
    assert expected.terminated.any() and len(set(expected.discount)) > min(n_step, 2)


def test_an_on_policy_agent_learns_from_the_sum_and_reports_the_envs_return():
    signal = Scaled()
    signal.update_every = 2
    run = train(create_small_run("ppo", lambda: Counter(1), reward_signals=[signal], extrinsic_strength=0.25), 32)
    np.testing.assert_allclose(run.agent.return_stats.mean, 0.25 + 0.5 * 4, rtol=1e-5)
    assert set(run.history.episodes["return"]) == set(run.buffer[:].reward) == {1}
    assert run.history.logs.to_dict("records") == [{"step": 32, "scaled_reward": 4, "scaled_rows": 16}]


def test_gail_learns_cartpole_without_the_envs_reward(cartpole):
    run = wb.experiment("ppo", "CartPole-v1", reward_signals=[wb.GAIL(cartpole, update_every=2)], extrinsic_strength=0)
    while run.evaluate(3).mean < 200:
        assert train(run, 2048).steps < 25_000


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_built_in_signals_resume_exactly_from_the_checkpoint_alone(algorithm, cartpole, tmp_path):
    cartpole.save(path := tmp_path / "expert.demos")
    options = {"hidden": (8,), "strength": wb.Linear(1, 0, 200)}
    signals = [wb.GAIL(path, **options), wb.RND(update_every=3, **options), wb.Curiosity(**options)]
    settings = {"dataset": cartpole, "dataset_fraction": 0.5} if algorithm == "dqn" else {}
    run = train(create_small_run(algorithm, reward_signals=signals, **settings), 50)
    run.save(tmp_path / "run")
    path.unlink()
    loaded = train(wb.load(tmp_path / "run"), 50)
    assert_runs_equal(loaded, train(run, 50))
    assert loaded.history.logs.equals(run.history.logs) and run.history.logs.rnd_reward.iloc[-1] != 0


def test_a_users_signal_resumes_exactly_and_is_required_again(tmp_path):
    run = train(create_small_run("dqn", reward_signals=[Scaled(increment=1)]), 30)
    run.save(tmp_path)
    assert_runs_equal(train(wb.load(tmp_path, reward_signals=[Scaled()]), 20), train(run, 20))
    with pytest.raises(ValueError, match=r"reward_signals=\.\.\."):
        wb.load(tmp_path)


def test_the_command_line_refuses_to_resume_with_other_signals(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "signals", types.SimpleNamespace(weak=wb.RND(strength=0.1), strong=[wb.RND()]))
    command = ["train", "dqn", "CartPole-v1", "--steps", "1", "--quiet", "--reward-signals"]
    statuses = [cli.main([*command, f"signals:{name}"]) for name in ("weak", "weak", "strong")]
    assert statuses[:2] == [0, 0] and "reward_signals=other signals" in capsys.readouterr().err


def test_an_offline_run_takes_its_rewards_from_a_signal():
    dataset = record_counter()
    dataset.rewards = np.zeros(3, np.float32)
    run = wb.experiment("iql", dataset=dataset, reward_signals=[wb.GAIL(dataset)], extrinsic_strength=0, batch_size=8)
    assert len(train(run, 3).history.logs.gail_reward) == 3


def test_invalid_signals_are_refused(cartpole):
    for settings, message in [
        ({"reward_signals": wb.RND()}, "expected a list"),
        ({"reward_signals": [wb.RND]}, "expected an instance"),
        ({"extrinsic_strength": 0}, "leaves no reward"),
        ({"reward_signals": [wb.GAIL(record_counter())]}, "does not fit"),
        ({"reward_signals": [Scaled(np.nan)]}, "compute_reward of scaled .* not finite"),
        ({"reward_signals": [Scaled(np.ones((2, 1)))]}, r"shape \[2, 16\]; expected \[16\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            train(create_small_run("dqn", n_step=1, **settings), 30)
    with pytest.raises(ValueError, match="strenght"):
        wb.RND(strenght=1)
    with pytest.raises(ValueError, match="model-free learner"):
        wb.experiment("muzero", "CartPole-v1", reward_signals=[wb.RND()])
