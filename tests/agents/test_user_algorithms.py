"""A user's own algorithm, written with the public API alone, in each pipeline."""

import inspect
from functools import partial
from typing import Annotated

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pydantic import Field
from torch import nn

import workbench as wb
from tests.toys import Counter, Masked, Signal, assert_runs_equal, create_small_run, flatten_weights
from workbench.algorithms import registry

QUICK = {"hidden": (16,), "batch_size": 16, "warmup_steps": 20, "capacity": 500}


class QConfig(wb.AgentConfig):
    penalty: Annotated[float, Field(ge=0), wb.Tunable(1e-3, 1, log=True)] = 0.0
    label: str = "plain"


class QLearning(wb.Agent):
    config_class = QConfig

    def build_networks(self):
        encoder = wb.Encoder(self.observation_space, self.stack)
        self.network = nn.Sequential(encoder, wb.MLP(encoder.size, self.config.hidden, self.actions.branches[0]))
        self.target, self.optimizer = self.create_target(self.network), self.create_optimizer(self.network)

    def greedy(self, obs, mask=None):
        return self.actions.decode_scores(self.run_inference(self.network, obs), mask)

    def explore(self, obs, mask=None):
        return self.random_actions(len(obs), mask)

    def predict_value(self, obs):
        return self.run_inference(self.network, obs).max(1)

    def train_step(self, batch):
        target = batch.reward + batch.discount * self.target(batch.next_obs).amax(1)
        error = self.network(batch.obs).gather(1, batch.action[:, None])[:, 0] - target
        metrics = self.apply_gradients(error.square().mean())
        self.target.update_weights(0.1)
        return metrics | {"last_loss": self.get_scalar("penalty"), "penalty": torch.tensor(self.config.penalty)}


class Reinforce(QLearning):
    def explore(self, obs, mask=None):
        logits = self.run_inference(self.network, obs)
        return self.actions.decode_scores(logits + self.rng.gumbel(size=logits.shape), mask)

    def predict_value(self, obs):
        return None

    def train_step(self, batch):
        log_prob = self.network(batch.obs).log_softmax(1).gather(1, batch.action[:, None])[:, 0]
        return self.apply_gradients(-(log_prob * batch.advantage).mean()) | {"returns": batch.returns}


ONLINE = wb.Algorithm("q-learning", QLearning, wb.OffPolicyPipeline)
OFFLINE = wb.Algorithm("offline-q", QLearning, wb.OfflinePipeline)
create_signal = partial(Signal, spaces.Discrete(2), spaces.Discrete(2), [0, 1], [1, 0])


@pytest.fixture(autouse=True)
def isolate_registry():
    before = dict(registry.ALGORITHMS)
    yield
    registry.ALGORITHMS.clear()
    registry.ALGORITHMS.update(before)


def train(run, steps):
    run.train(steps, progress=False)
    return run


def record_random_episodes(env, episodes=20):
    rng = np.random.default_rng(0)
    return wb.record(env, lambda obs: int(rng.integers(2)), episodes)


def test_off_policy_agent_learns_the_discounted_values():
    run = train(wb.experiment(ONLINE, Counter, gamma=0.5, lr=0.01, **QUICK | {"hidden": (64, 64)}), 500)
    np.testing.assert_allclose(run.agent.predict_value(np.float32([[0], [1], [2]])), [2.75, 3.5, 3], atol=0.1)


def test_on_policy_agent_without_a_critic_gets_discounted_returns_and_learns():
    algorithm, settings = wb.Algorithm("reinforce", Reinforce, wb.OnPolicyPipeline), {"n_envs": 2, "epochs": 1}
    run = train(wb.experiment(algorithm, Counter, steps_per_collect=3, batch_size=6, gamma=0.5, **settings), 6)
    assert run.history.updates.returns.tolist() == [pytest.approx((2.75 + 3.5 + 3) / 3)]
    run = wb.experiment(algorithm, create_signal, steps_per_collect=16, batch_size=32, lr=0.01, **settings)
    assert train(run, 1000).evaluate(20).mean == 0


def test_registered_agent_resumes_exactly_by_name(tmp_path):
    train(wb.experiment(ONLINE, "CartPole-v1", penalty=wb.Cosine(1, 0, 100), label="Mine", **QUICK), 40).save(tmp_path)
    with pytest.raises(ValueError, match=r"Unknown algorithm 'q-learning'.*register_algorithm"):
        wb.load(tmp_path)
    assert wb.load(tmp_path, algorithm=ONLINE).agent.config.label == "Mine"
    wb.register_algorithm(ONLINE)
    uninterrupted = train(wb.experiment("Q-Learning", "CartPole-v1", penalty=wb.Cosine(1, 0, 100), **QUICK), 80)
    assert_runs_equal(train(wb.load(tmp_path), 40), uninterrupted)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [(0.25, 0.25), (wb.Linear(1, 0, 160), 0.75), (wb.Cosine(1, 0, 120), 0.75), (lambda step: step / 8, 5)],
)
def test_every_accessor_of_a_tunable_setting_follows_its_schedule(schedule, expected):
    run = train(wb.experiment(ONLINE, Counter, penalty=schedule, **QUICK), 40)
    assert run.history.updates.iloc[-1][["last_loss", "penalty"]].tolist() == pytest.approx([expected] * 2)
    run.set(penalty=2)
    assert train(run, 1).history.updates.iloc[-1][["last_loss", "penalty"]].tolist() == [2, 2]
    assert list(run.knobs()) == ["lr", "penalty", "gamma", "batch_size", "updates_per_collect"]


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        ("dqn", "gamma"),
        ("sac", "tau"),
        ("sac", "target_entropy"),
        ("td3", "action_noise"),
        ("ppo", "gae_lambda"),
        ("muzero", "gamma"),
        ("muzero", "reanalyse"),
    ],
)
def test_constant_schedule_matches_a_constant_value(algorithm, name):
    runs = [train(create_small_run(algorithm, **{name: value}), 70) for value in (0.5, lambda step: 0.5)]
    assert torch.equal(*map(flatten_weights, runs))


@pytest.mark.parametrize("value", [-1, wb.Linear(1, -1, 10), lambda step: -1, lambda step: float("nan"), "high"])
def test_invalid_tunable_value_error_names_the_setting(value):
    with pytest.raises(ValueError, match="penalty="):
        wb.experiment(ONLINE, Counter, penalty=value)


def test_optimizer_factory_uses_its_own_step_and_learning_rate(tmp_path):
    create_sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    run = train(create_small_run("dqn", optimizer=create_sgd, max_grad_norm=0.01, warmup_steps=50), 40)
    before = nn.utils.parameters_to_vector(run.agent.network.parameters()).detach()
    run.agent.update(run.buffer.sample(16))
    step = nn.utils.parameters_to_vector(run.agent.network.parameters()).detach() - before
    assert (step.norm().item(), run.settings.lr) == (pytest.approx(0.05 * 0.01, rel=1e-2), 0.05)

    train(run, 20).save(tmp_path)
    assert wb.load(tmp_path).evaluate(2).mean == run.evaluate(2).mean
    assert_runs_equal(train(wb.load(tmp_path, optimizer=create_sgd), 20), train(run, 20))
    run.set(lr=wb.Linear(0, 1, 1000))
    assert train(run, 20).agent.optimizer.param_groups[0]["lr"] == pytest.approx(0.1)


def test_lr_setting_overrides_the_rate_of_an_optimizer_factory():
    run = train(create_small_run("sac", optimizer=torch.optim.RMSprop, lr=0.002), 30)
    optimizers = run.agent.actor_optimizer, run.agent.critic_optimizer
    assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == [0.002] * 2


def test_stages_setting_is_appended_and_resumes(tmp_path):
    class SizeLogger:
        def __init__(self, run):
            self.buffer, self.call_count = run.buffer, 0

        def __call__(self, ctx):
            self.call_count += 1
            ctx.log(total=len(self.buffer) + self.call_count)

    train(create_small_run("dqn", stages=[SizeLogger]), 20).save(tmp_path)
    assert train(wb.load(tmp_path, stages=[SizeLogger]), 20).history.logs.total.iloc[-1] == 40 + 20
    with pytest.raises(ValueError, match=r"without .*SizeLogger.*stages=\.\.\."):
        train(wb.load(tmp_path), 2)
    with pytest.raises(TypeError, match="functions from the Run to a stage"):
        create_small_run("dqn", stages=[lambda ctx: None])


def test_offline_budget_schedules_evaluation_and_checkpoints_count_updates(tmp_path):
    dataset = record_random_episodes(create_signal)
    settings = {"dataset": dataset, "batch_size": 32, "lr": 0.01, "penalty": wb.Linear(0, 1, 100), "eval_every": 25}
    run = wb.experiment(OFFLINE, create_signal, **settings)
    run.stages.append(wb.Checkpointer(tmp_path, every=40))
    history = train(run, 100).history
    assert (run.steps, run.agent.updates, len(run.buffer), len(history.episodes)) == (100, 100, 20, 0)
    assert (history.evaluations.step.tolist(), history.evaluations["return"].iloc[-1]) == ([25, 50, 75, 100], 0)
    assert history.updates.penalty.iloc[50] == 0.5
    loaded = wb.load(tmp_path, create_signal, algorithm=OFFLINE)
    assert loaded.steps == 80
    assert_runs_equal(train(loaded, 20), run)


def test_offline_run_needs_no_env(tmp_path):
    record_random_episodes(Counter, 5).save(tmp_path / "data")
    train(wb.experiment(OFFLINE, dataset=tmp_path / "data", gamma=0.5, lr=0.01), 10).save(tmp_path / "run")
    run = train(wb.load(tmp_path / "run", algorithm=OFFLINE), 400)
    np.testing.assert_allclose(run.agent.predict_value(np.float32([[0], [1], [2]])), [2.75, 3.5, 3], atol=0.1)
    assert run.evaluate(1, env=Counter).mean == 6
    for arguments, message in [
        ({}, "needs dataset="),
        ({"dataset": tmp_path / "data", "eval_every": 5}, "needs an env"),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.experiment(OFFLINE, **arguments)


def test_dataset_fills_the_buffer_of_an_off_policy_run():
    run = train(create_small_run("dqn", Counter, dataset=record_random_episodes(Counter, 2)), 2)
    assert run.buffer[:].reward.tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    with pytest.raises(ValueError, match="takes no dataset"):
        create_small_run("ppo", Counter, dataset=record_random_episodes(Counter, 2))


def test_batch_has_the_masks_of_both_observations():
    run = train(wb.experiment(ONLINE, Masked, **QUICK), 30)
    batch = run.agent.prepare_batch(run.buffer.sample(30))
    assert not batch.mask.gather(1, batch.obs[:, None]).any() and batch.mask.gather(1, batch.action[:, None]).all()
    assert not batch.next_mask.gather(1, batch.next_obs[:, None]).any()


def test_subclass_of_a_built_in_agent_keeps_its_presets_except_for_its_own_defaults():
    class Config(wb.DQNConfig):
        target_every: int = 7

    class Subclass(wb.DQN):
        config_class = Config

    settings = wb.experiment(wb.Algorithm("mine", Subclass, wb.OffPolicyPipeline), "CartPole-v1").settings
    assert dict(settings) == dict(wb.experiment("dqn", "CartPole-v1").settings) | {"target_every": 7}
    assert inspect.signature(Subclass).parameters["target_every"].default == 7


def test_networks_are_in_training_mode_only_during_an_update():
    modes = []

    class Probe(nn.Module):
        def forward(self, x):
            modes.append(self.training)
            return x

    class Agent(QLearning):
        def build_networks(self):
            self.network = nn.Sequential(Probe(), nn.Linear(1, 2))
            self.target, self.optimizer = self.create_target(self.network), self.create_optimizer(self.network)

    run = train(wb.experiment(wb.Algorithm("modes", Agent, wb.OffPolicyPipeline), Counter, **QUICK), 20)
    run.act([0.0])
    assert modes == [False, True, False]  # the target, the online network, and acting
    run.agent.last_loss = 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.register_algorithm(wb.Algorithm("DQN", QLearning, wb.OffPolicyPipeline)), "built-in"),
        (lambda: wb.register_algorithm(QLearning), r"takes a wb.Algorithm"),
        (lambda: wb.Algorithm("../a", QLearning, wb.OffPolicyPipeline), "name="),
        (lambda: wb.Algorithm("a", wb.OffPolicyPipeline, QLearning), "agent_class="),
        (lambda: wb.experiment(wb.Algorithm("a", QLearning, wb.SearchPipeline), Counter), "subclass of wb.AlphaZero"),
        (lambda: wb.experiment(ONLINE, Counter, penality=1), "Did you mean 'penalty'"),
        (lambda: wb.experiment(ONLINE), "needs an env"),
        (lambda: wb.experiment(ONLINE, Counter, optimizer=lambda parameters: None), "expected a torch.optim.Optimizer"),
    ],
)
def test_invalid_definitions_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
