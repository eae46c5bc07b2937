"""A user's own agent is captured with `compile=True`, or when it declares `capturable`."""

import math
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.nets.test_user_edits import SPACES, create_agent, draw_batch
from workbench.execution.dispatcher import Dispatcher

pytestmark = pytest.mark.filterwarnings("error")


class UserConfig(wb.AgentConfig):
    delta: float = 1.0
    reward_scale: Annotated[float, wb.Tunable(0, 10)] = 1.0
    penalty: Annotated[float, wb.Tunable(0, 1)] = 0.0


class UserDQN(wb.Agent):
    config_class = UserConfig

    def build_networks(self):
        self.network = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))
        self.target, self.optimizer = self.create_target(self.network), self.create_optimizer(self.network)

    def train_step(self, batch):
        with torch.no_grad():
            target = self.config.reward_scale * batch.reward + batch.discount * self.target(batch.next_obs).amax(1)
        q = self.network(batch.obs).gather(1, batch.action[:, None])[:, 0]
        loss = nn.functional.huber_loss(q, target, delta=self.delta) + self.get_scalar("penalty") * q.square().mean()
        metrics = self.apply_gradients(loss)
        self.target.update_weights(torch.tensor(0.1))
        return metrics


class DeclaredDQN(UserDQN):
    capturable = True


def get_executor_name(agent):
    batch = draw_batch(np.random.default_rng(0))
    for _ in range(3):
        agent.update(batch)
    return agent.dispatcher.choices["train_step"].executor.name


@pytest.mark.parametrize(("agent_class", "compile"), [(UserDQN, True), (DeclaredDQN, False)])
def test_settings_and_schedules_apply_to_a_captured_train_step(agent_class, compile, monkeypatch):
    captures, capture = [], Dispatcher._capture
    monkeypatch.setattr(Dispatcher, "_capture", lambda *arguments: captures.append(1) or capture(*arguments))
    settings = {"seed": 0, "lr": wb.Cosine(0.01, 0, 200), "penalty": lambda step: 1 + math.sin(step)}
    agent, reference = (agent_class(*SPACES, compile=compile, **settings) for _ in range(2))
    reference.tape, rng = False, np.random.default_rng(0)
    changes = [("lr", settings["lr"], 2), ("reward_scale", 3.0, 2), ("delta", 0.1, 2), ("penalty", 0.5, 0)]
    for name, value, capture_count in [*changes, ("penalty", wb.Linear(0, 1, 200), 0), ("lr", lambda step: 1e-3, 0)]:
        captures.clear()
        for edited in (agent, reference):
            setattr(edited, name, value)
        for batch in [draw_batch(rng) for _ in range(12)]:
            agent.env_step = reference.env_step = agent.env_step + 1
            assert agent.update(batch) == pytest.approx(reference.update(batch), rel=1e-3)
        assert len(captures) == capture_count, name
    executor = agent.dispatcher.choices["train_step"].executor
    assert (executor.name, executor.fallback_operators) == ("cpu_replay", [])


def test_schedule_that_is_read_as_a_number_stays_correct_and_warns():
    agent, reference = (UserDQN(*SPACES, compile=flag, seed=0, reward_scale=float) for flag in (True, False))
    batch, losses = draw_batch(np.random.default_rng(0)), []
    with pytest.warns(UserWarning, match="reward_scale, which keeps changing"):
        for agent.env_step in range(14):
            reference.env_step = agent.env_step
            losses.append([agent.update(batch)["loss"], reference.update(batch)["loss"]])
    np.testing.assert_allclose(*np.transpose(losses), rtol=1e-3)


@pytest.mark.parametrize("base", [wb.DQN, DeclaredDQN])
def test_subclass_does_not_inherit_capturable(base):
    class Subclass(base):
        pass

    assert get_executor_name(base(*SPACES)) == "cpu_replay"
    assert get_executor_name(agent := Subclass(*SPACES)) == "eager"
    for Subclass.capturable, expected in [(True, "cpu_replay"), (False, "eager")]:
        assert get_executor_name(agent) == expected


def test_instance_and_loss_can_declare_capturable():
    def compute_loss(agent, batch):
        return wb.dqn_loss(agent, batch)

    class UserActivation(nn.Softsign):
        pass

    agent = create_agent(loss=compute_loss)
    agent.network[1] = UserActivation()
    assert get_executor_name(agent) == "eager"
    agent.network[1].capturable = True
    with pytest.warns(UserWarning, match="compute_loss, which does not declare"):
        assert get_executor_name(agent) == "eager"
    compute_loss.capturable = True
    assert get_executor_name(agent) == "cpu_replay"


def test_false_declaration_falls_back_with_a_warning():
    class Counting(nn.Linear):
        capturable, call_count = True, 0

        def forward(self, obs):
            self.call_count += 1
            return super().forward(obs)

    agent, batch = wb.DQN(*SPACES, network=Counting(4, 2), double=False), draw_batch(np.random.default_rng(0))
    agent.network.call_count = 0
    with pytest.warns(UserWarning, match="capturable=True cannot speed up code that uses call_count"):
        for _ in range(25):
            agent.update(batch)
    assert agent.network.call_count == 25


def test_adam_config_and_a_function_schedule_keep_a_builtin_update_in_the_interpreter():
    config = wb.AdamConfig(betas=(0.8, 0.99), eps=1e-5, weight_decay=0.01)
    agent = wb.DQN(*SPACES, optimizer=config, lr=lambda step: 1e-3 / (1 + step))
    assert get_executor_name(agent) == "cpu_replay"
    assert agent.dispatcher.choices["train_step"].executor.fallback_operators == []
