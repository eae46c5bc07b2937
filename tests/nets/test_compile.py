"""`compile=True` and `bf16=True`."""

import copy
import functools
import random
import time
import types
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run
from workbench.execution.dispatcher import Dispatcher

SCALE = 1.0
RAMP = torch.arange(999.0).sqrt().double()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 32), nn.LayerNorm(32)
        )
        self.head, self.gain = nn.Linear(32, 2), 1.0

    def forward(self, obs):
        return self.gain * self.head(self.layers(obs).relu())


def munchausen_loss(agent, batch):
    with torch.no_grad():
        now, after = (0.03 * (agent.target(obs) / 0.03).log_softmax(1) for obs in (batch.obs, batch.next_obs))
        bonus = 0.9 * now[torch.arange(len(now)), batch.action].clamp(-1, 0)
        value = ((after / 0.03).exp() * (agent.target(batch.next_obs) - after)).sum(1)
        target = batch.reward + bonus + batch.discount * value + 0.01 * torch.randn_like(value)
    q = agent.network(batch.obs)[torch.arange(len(now)), batch.action]
    total = torch.tensor(0.0)
    total += nn.functional.smooth_l1_loss(q, target)
    return total, {"td_error": target - q.detach()}


@pytest.fixture
def captures(monkeypatch):
    calls, capture = [], Dispatcher._capture
    monkeypatch.setattr(Dispatcher, "_capture", lambda self, *arguments: calls.append(1) or capture(self, *arguments))
    return calls


def wrap_loss(default):
    return lambda agent, batch: default(agent, batch)


@pytest.mark.filterwarnings("error")
def test_custom_loss_and_network_match_eager_torch_without_a_compiler(captures, monkeypatch):
    monkeypatch.setenv("CXX", "/nowhere")
    settings = {"loss": munchausen_loss, "lr": 1e-4, "epsilon": 0.5}
    runs = [create_small_run("dqn", network=Network(), compile=compile, **settings) for compile in (True, False)]
    for run in runs:
        run.train(80, progress=False)
    assert len(captures) == 4  # two for acting and two for learning
    actual, expected = (run.history.updates for run in runs)
    np.testing.assert_allclose(actual, expected, rtol=5e-3)
    torch.testing.assert_close(*(run.agent.network.layers[1].running_var for run in runs), rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("algorithm", "default"),
    [("sac", wb.sac_critic_loss), ("td3", wb.td3_critic_loss), ("ppo", wb.ppo_loss), ("muzero", wb.muzero_loss)],
)
def test_compiled_copy_matches_the_default_loss(algorithm, default):
    builtin, compiled = create_small_run(algorithm), create_small_run(algorithm, loss=wrap_loss(default), compile=True)
    for run in (builtin, compiled):
        run.train(64, progress=False)
    assert compiled.agent.dispatcher.program_count == builtin.agent.dispatcher.program_count
    assert_runs_equal(builtin, compiled)


def test_compiled_run_with_dropout_resumes_exactly(tmp_path):
    uninterrupted, part = (
        create_small_run("dqn", network=Network(), loss=munchausen_loss, compile=True) for _ in range(2)
    )
    uninterrupted.train(60, progress=False)
    part.train(40, progress=False)
    part.save(tmp_path)
    resumed = wb.load(tmp_path, network=Network(), loss=munchausen_loss)
    resumed.train(20, progress=False)
    assert resumed.agent.compile
    assert_runs_equal(uninterrupted, resumed)


def test_tunable_settings_apply_to_a_compiled_run(captures):
    run = create_small_run("dqn", loss=wrap_loss(wb.dqn_loss), compile=True, epsilon=0.1)
    run.train(40, progress=False)
    before, capture_count = copy.deepcopy(run.agent.network.state_dict()), len(captures)
    run.set(lr=0, epsilon=0.5, gamma=0.9, target_every=7)
    run.train(20, progress=False)
    torch.testing.assert_close(run.agent.network.state_dict(), before, rtol=0, atol=0)
    assert len(captures) == capture_count

    run = create_small_run("ppo", loss=wrap_loss(wb.ppo_loss), compile=True, lr=0.01)
    run.train(32, progress=False)
    run.set(clip=1e-9)
    run.train(32, progress=False)
    assert run.history.updates.clipped.iloc[-1] > 0.9


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_repeated_attribute_writes_cause_no_recapture(captures, algorithm):
    def anneal(ctx):
        ctx.run.agent.my_count = ctx.env_step
        ctx.run.set(tau=1 / (1 + ctx.env_step), **{"target_entropy": -ctx.env_step / 10} if algorithm == "sac" else {})

    runs = [create_small_run(algorithm), create_small_run(algorithm)]
    runs[1].agent.tape = False
    for run in runs:
        run.stages.append(anneal)
        run.train(60, progress=False)
    assert len(captures) <= 4
    torch.testing.assert_close(*(run.agent.state_dict() for run in runs), atol=2e-4, rtol=0)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "alphazero", "muzero"])
def test_inference_is_replayed_with_a_custom_loss(captures, algorithm):
    run, calls = create_small_run(algorithm, "tic-tac-toe" if algorithm == "alphazero" else None), []

    def loss(agent, batch, default=run.agent.loss):
        calls.append(1)
        agent.max_grad_norm = 1 + len(calls)
        return default(agent, batch)

    run.agent.loss = loss
    run.train(128, progress=False)
    capture_count = len(captures)
    run.train(128, progress=False)
    assert len(calls) == run.agent.updates > 2
    assert 0 < run.agent.dispatcher.program_count <= capture_count == len(captures)


def test_attribute_read_by_a_computed_name_is_guarded():
    run = create_small_run(
        "dqn", loss=create_reporting_loss(lambda agent: getattr(agent, f"weight{agent.stack}")), compile=True
    )
    for value in (1, 2):
        run.agent.weight1 = value
        run.train(60, progress=False)
        assert run.history.updates.read.iloc[-1] == value


@pytest.mark.filterwarnings("ignore:compile=True cannot")
@pytest.mark.parametrize("changes", [9, 10, 11])
def test_frequently_modified_loss_uses_its_current_values(changes):
    run = create_small_run("dqn", compile=True)
    run.train(40, progress=False)
    for loss in [
        *(wrap_loss(wb.dqn_loss) for _ in range(changes)),
        wb.dqn_loss,
        create_reporting_loss(lambda agent: 7),
    ]:
        run.agent.loss = loss
        metrics = run.agent.update(run.buffer.sample(8))
    assert metrics["read"] == 7


def test_inference_follows_layer_options_and_stays_float32_inside_a_loss():
    def loss(agent, batch):
        agent.greedy(obs)
        return wb.dqn_loss(agent, batch)

    run, obs = create_small_run("dqn", loss=loss, bf16=True, normalize=False), np.ones((7, 4), np.float32)
    run.train(40, progress=False)
    for activation in ("relu", "tanh"):
        run.agent.network.heads[0].activation = activation
        expected = run.agent.network(torch.from_numpy(obs)).detach().numpy()
        assert run.agent.explain(obs)[0].values == pytest.approx(expected, abs=1e-5)


def create_reporting_loss(read):
    def loss(agent, batch):
        value = wb.dqn_loss(agent, batch)[0]
        return value, {"read": torch.ones(()) * read(agent)}

    return loss


class Slotted:
    __slots__ = ("value",)


@pytest.mark.filterwarnings("error")
def test_values_read_by_a_compiled_loss_are_guarded(monkeypatch):
    table, options, array, tensor = {"a": [1.0]}, types.SimpleNamespace(value=1.0), np.ones(2), torch.ones(())
    enclosed, slotted, network, bound = 1.0, Slotted(), Network(), functools.partial(lambda x: x, x=1.0)
    slotted.value = 1.0

    def read(agent):
        parts = SCALE, table["a"][0], options.value, float(array[1]), enclosed, slotted.value, bound()
        return sum(parts) + tensor + agent.network.gain + agent.lr

    def change_enclosed():
        nonlocal enclosed
        enclosed = 2.0

    run = create_small_run("dqn", network=network, loss=create_reporting_loss(read), compile=True, lr=0)
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: table["a"].insert(0, 2.0),
        lambda: setattr(options, "value", 2.0),
        lambda: array.fill(2),
        change_enclosed,
        lambda: setattr(slotted, "value", 2.0),
        lambda: bound.keywords.update(x=2.0),
        lambda: tensor.fill_(2),
        lambda: setattr(network, "gain", 2.0),
        lambda: run.set(lr=1),
    ]
    for expected, change in enumerate(changes, 9):
        change()
        run.train(120 if expected < 19 else 2, progress=False)
        assert run.history.updates.read.iloc[-1] == expected
        assert run.agent.dispatcher.program_count


def sample_with_forked_rng():
    with torch.random.fork_rng():
        return torch.rand(())


def create_unreplayable_reads():
    calls, count, rng, runs = [], iter(range(1000)), np.random.default_rng(0), []
    uniform = random.random

    def counting(agent):
        counting.calls += 1
        return counting.calls

    counting.calls = 0
    return {
        "updates, which keeps changing": lambda agent: agent.updates,
        "env_step, which keeps changing": lambda agent: runs[0].steps,
        "calls, which keeps changing": lambda agent: calls.append(1) or len(calls),
        "count, a range_iterator": lambda agent: next(count),
        "rng, a Generator": lambda agent: rng.uniform(),
        "np.random": lambda agent: np.random.random(),
        "calls random": lambda agent: random.random(),
        "calls perf_counter": lambda agent: time.perf_counter() % 1,
        "calls uniform": lambda agent: uniform(),
        "uses calls, which": counting,
        "kept, which keeps changing": lambda agent: setattr(agent, "kept", torch.rand(())) or agent.kept,
        "something else at each call": lambda agent: torch.from_numpy(agent.random_actions(999) * 1.0).dot(RAMP),
        "inference_mode": torch.inference_mode()(lambda agent: torch.rand(())),
        "list of tensors": lambda agent: torch.tensor([torch.rand(())]).sum(),
        "restores torch's random generator": lambda agent: torch.rand(()) + sample_with_forked_rng(),
        "writes into a new NumPy array": lambda agent: torch.from_numpy(np.zeros(1)).add_(torch.rand(()))[0],
        "sparse tensor": lambda agent: torch.rand(2, 2).to_sparse().sum(),
        "calls print": lambda agent: print(end="") or torch.rand(()),
        "Python value": lambda agent: torch.rand(()).item(),
        "calls tolist": lambda agent: torch.rand(()).tolist(),
        "calls __array__": lambda agent: float(np.asarray(torch.rand(()))),
        "shape depends on the values": lambda agent: (x := torch.rand(9))[x > 0.1].sum(),
    }, runs


@pytest.mark.parametrize("cause", create_unreplayable_reads()[0])
def test_unreplayable_code_runs_eagerly_and_warns_with_the_cause(cause, captures):
    reads, runs = create_unreplayable_reads()
    runs.append(run := create_small_run("dqn", loss=create_reporting_loss(reads[cause]), compile=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.train(100, progress=False)
    assert {cause in str(warning.message) for warning in caught if warning.category is UserWarning} == {True}
    assert len(captures) < 25
    assert run.history.updates.read.is_unique


def test_subclass_helper_object_and_teacher_mode_are_guarded(monkeypatch):
    class Schedule:
        def __init__(self):
            self.scale = SCALE

        def __float__(self):
            return self.scale

    class Student(wb.DQN):
        def offset(self):
            return float(Schedule()) + self.teacher(torch.ones(())) + self.extra

    env = gym.make("CartPole-v1")
    agent = Student(env.observation_space, env.action_space, loss=create_reporting_loss(Student.offset), compile=True)
    agent.teacher, agent.extra = nn.Dropout(1.0), 0
    batch = wb.Batch(
        obs=(obs := np.ones((4, 4))), action=np.zeros(4, int), reward=obs[0], next_obs=obs, discount=obs[0]
    )
    changes = [lambda: None, agent.teacher.eval, lambda: monkeypatch.setitem(globals(), "SCALE", 2.0)]
    for expected, change in enumerate([*changes, lambda: setattr(agent, "extra", 1)], 1):
        change()
        assert [agent.update(batch)["read"] for _ in range(3)] == [expected] * 3
        assert agent.dispatcher.program_count == 1


def test_sparse_buffer_and_a_gradient_penalty_run_in_torch():
    def penalised_loss(agent, batch):
        obs = batch.obs.clone().requires_grad_()
        return torch.autograd.grad(agent.network(obs).abs().sum(), obs, create_graph=True)[0].square().mean()

    losses = []
    for compile in (True, False):
        (network := Network()).register_buffer("links", torch.eye(4).to_sparse())
        run = create_small_run("dqn", network=nn.Sequential(nn.Linear(4, 2)), loss=penalised_loss, compile=compile)
        run.agent.unused = network
        with warnings.catch_warnings(action="ignore"):
            run.train(40, progress=False)
        losses.append(run.history.updates.loss)
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_reassigned_module_buffer_is_updated_on_every_call():
    class Counting(Network):
        def forward(self, obs):
            self.calls = self.calls + self.training
            return super().forward(obs)

    network = Counting()
    network.register_buffer("calls", torch.zeros(()))
    run = create_small_run("dqn", network=network, double=False, compile=True)
    with pytest.warns(UserWarning, match="keeps changing"):
        run.train(60, progress=False)
    assert network.calls == run.agent.updates > 10


def test_nan_in_a_compiled_loss_leaves_the_weights_unchanged():
    factor = torch.ones(())
    run = create_small_run("dqn", loss=lambda agent, batch: wb.dqn_loss(agent, batch)[0] * factor, compile=True)
    run.train(40, progress=False)
    factor.fill_(torch.nan)
    with pytest.raises(wb.NonFiniteError, match="loss is nan"):
        run.train(40, progress=False)
    assert all(weight.isfinite().all() for weight in run.agent.parameters())


@pytest.mark.parametrize("tape", [True, False])
@pytest.mark.parametrize("algorithm", ["dqn", "sac", "ppo", "efficientzero"])
def test_bf16_updates_differ_only_by_rounding(algorithm, tape):
    runs = [create_small_run(algorithm, bf16=bf16, hidden=(16, 16)) for bf16 in (True, False)]
    for run in runs:
        run.agent.tape = tape
        run.train(32, progress=False)
    actual, expected = (run.history.updates[["loss", "grad_norm"]].to_numpy()[:3] for run in runs)
    assert not np.array_equal(actual, expected)
    np.testing.assert_allclose(actual, expected, rtol=0.05)
    assert {weight.dtype for weight in runs[0].agent.parameters()} == {torch.float32}
    assert not torch.is_autocast_enabled("cpu")
