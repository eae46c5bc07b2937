"""Correct algorithms pass the probes, and each planted bug fails the probe that is meant for it."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.probes.agents import QLearning, Reinforce, SlowQLearning, SoftQLearning, create_algorithm
from workbench.algorithms.registry import get_algorithm
from workbench.probes import definitions, runner
from workbench.probes.settings import choose_settings

PROBES = ["value loss", "policy update", "observation dependence", "discounting", "termination", "truncation"]


class DiscretePPO(wb.PPO):
    """Halves the time of a test."""

    def build_networks(self):
        if self.actions.size:
            raise ValueError("discrete actions only")
        super().build_networks()


def select_probes(monkeypatch, probes):
    """Omit the tasks that have none of `probes`, because each failing task spends its whole update budget."""

    def create_tasks(gamma):
        return [task for task in definitions.create_tasks(gamma) if any(check.probe in probes for check in task.checks)]

    monkeypatch.setattr(runner, "create_tasks", create_tasks)


@pytest.mark.parametrize(
    ("name", "action_types"),
    [("dqn", ["discrete"]), ("sac", ["continuous"]), ("td3", ["continuous"]), ("ppo", ["discrete", "continuous"])],
)
def test_built_in_algorithm_passes(name, action_types):
    report = wb.check_algorithm(name)
    table = report.table()
    assert report.passed, table.to_string()
    assert list(table.action_space.unique()) == action_types
    assert list(table.probe.unique()) == PROBES
    values = table[table.quantity == "value difference"].actual.astype(float)
    assert list(values) == pytest.approx([2, 2, 2, 0, 2] * len(action_types), abs=0.25)


@pytest.mark.parametrize(
    ("agent_class", "pipeline", "probes"),
    [
        (SlowQLearning, None, PROBES[1:]),
        (SoftQLearning, None, PROBES),
        (QLearning, wb.OfflinePipeline, PROBES[1:]),
        (Reinforce, None, PROBES[1:-1]),
    ],
)
def test_correct_user_algorithm_passes(agent_class, pipeline, probes):
    report = wb.check_algorithm(create_algorithm(agent_class, pipeline=pipeline), compile=True)
    assert report.passed, report.table().to_string()
    assert list(report.table().probe.unique()) == probes
    assert ("Skipped truncation" in repr(report)) == (agent_class is Reinforce)


@pytest.mark.parametrize("agent_class", [wb.DQN, QLearning], ids=["with values", "without values"])
@pytest.mark.parametrize(
    ("bug", "probe", "is_only_failure"),
    [
        ("bootstrap sign", "discounting", False),
        ("missing discount", "discounting", False),
        ("bootstraps past termination", "termination", True),
        ("truncation as termination", "truncation", True),
        ("ignores the observation", "observation dependence", False),
        ("reward sign", "value loss", False),
    ],
)
def test_planted_bug_fails_its_probe(agent_class, bug, probe, is_only_failure, monkeypatch):
    probe = "policy update" if probe == "value loss" and agent_class is QLearning else probe
    select_probes(monkeypatch, PROBES[: PROBES.index(probe) + 1])
    settings = {"compile": True, "hidden": (32,), "warmup_steps": 200, "n_envs": 2, "batch_size": 64}
    report = wb.check_algorithm(create_algorithm(agent_class, bug), **settings)
    assert "exception" not in set(report.table().quantity), report
    assert (report.failed_probes if is_only_failure else report.failed_probes[:1]) == [probe]
    assert not report.table().query("probe == @probe").passed.any()


@pytest.mark.parametrize(
    ("agent_class", "bug", "hide_values", "probe"),
    [
        (DiscretePPO, "policy gradient sign", False, "policy update"),
        (Reinforce, "policy gradient sign", True, "policy update"),
        (DiscretePPO, "truncation as termination", True, "truncation"),
        (wb.TD3, "bootstraps past termination", True, "termination"),
        (QLearning, "discount applied twice", True, "discounting"),
        # Its values pass through the correct ones while the target network converges.
        (SlowQLearning, "missing discount", True, "discounting"),
    ],
)
def test_planted_bug_fails_its_probe_in_other_algorithms(agent_class, bug, hide_values, probe, monkeypatch):
    select_probes(monkeypatch, [probe])
    algorithm = create_algorithm(agent_class, bug, hide_values=hide_values)
    report = wb.check_algorithm(algorithm, compile=True, hidden=(32,), batch_size=64)
    assert "exception" not in set(report.table().quantity), report
    assert report.failed_probes[:1] == [probe]


def test_agent_that_accepts_no_action_space_fails_with_the_cause():
    class Rejecting(wb.Agent):
        def build_networks(self):
            raise ValueError(f"<b>unsupported</b> {object()}")

    report = wb.check_algorithm(create_algorithm(Rejecting))
    assert not report
    assert list(report.table().actual) == ["ValueError: <b>unsupported</b> <object object>"] * 2
    assert "&lt;b&gt;unsupported" in report._repr_html_()
    assert "<b>unsupported" not in report._repr_html_()


def test_exception_in_training_fails_every_probe_with_the_cause():
    class Raising(QLearning):
        def train_step(self, batch):
            raise KeyError("missing_field")

    report = wb.check_algorithm(create_algorithm(Raising), warmup_steps=0)
    assert report.failed_probes == PROBES
    assert "FAILED discounting (discrete, exception): The agent raised KeyError: 'missing_field'" in repr(report)


def test_result_is_repeatable_and_changes_no_global_state_or_argument(monkeypatch):
    select_probes(monkeypatch, ["observation dependence"])

    class GloballyRandom(wb.DQN):
        def explore(self, obs, mask=None):
            return (np.random.randint(2, size=len(obs)) + random.getrandbits(1)) % 2

        def predict_value(self, obs):
            return super().predict_value(obs) + 0.05 * (np.random.rand() + random.random() + torch.rand(()).item())

    def get_generator_states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    network = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 2))
    weights, reports = copy.deepcopy(network.state_dict()), []
    for _ in range(2):
        random.random(), np.random.rand(), torch.rand(())
        states = get_generator_states()
        reports.append(wb.check_algorithm(create_algorithm(GloballyRandom), network=network, compile=True))
        assert get_generator_states() == states
    assert reports[0] == reports[1]
    assert repr(reports[0]).startswith("subject passed all 2 checks, with discrete actions\n  Skipped continuous")
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)


def test_probe_settings_apply_only_where_accepted_and_not_given():
    class Config(wb.AgentConfig):
        hidden: int = 16
        tau: float = 0.7

    class Configured(QLearning):
        config_class = Config

    settings = choose_settings(create_algorithm(Configured), "discrete", {"lr": 0.01})
    assert (settings["lr"], settings["gamma"], settings["n_step"]) == (0.01, 0.5, 1)
    assert not settings.keys() & {"hidden", "tau", "target_every", "epochs"}
    settings = choose_settings(get_algorithm("sac"), "continuous", {"optimizer": torch.optim.RMSprop})
    assert settings["tau"] == 0.1
    assert "lr" not in settings


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dqm", {}, "Unknown algorithm"),
        ("muzero", {}, "model-free"),
        ("dqn", {"learning_rate": 0.1}, "Unknown setting 'learning_rate'"),
        ("dqn", {"lr": -1}, "lr=-1"),
        ("dqn", {"gamma": 0.99}, "gamma=0.99.*Omit gamma"),
        ("dqn", {"dataset": "steps.npz"}, "takes no dataset="),
    ],
)
def test_invalid_argument_raises(name, settings, message):
    with pytest.raises(ValueError, match=message):
        wb.check_algorithm(name, **settings)
