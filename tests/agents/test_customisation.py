"""Losses with parameters, parameter resets, optimiser assignment and users' own algorithms."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run


class OffsetLoss(nn.Module):
    """Adds a term whose gradient is 1 for `offset`, so that each Adam step lowers it by the learning rate."""

    def __init__(self, base_loss, network=None):
        super().__init__()
        self.base_loss, self.network, self.offset = base_loss, network, nn.Parameter(torch.zeros(()))

    def forward(self, agent, batch):
        result = self.base_loss(agent, batch)
        return (result[0] if isinstance(result, tuple) else result) + self.offset


@pytest.mark.parametrize("compile", [False, True])
def test_loss_parameters_are_trained_and_saved(compile, tmp_path):
    run = create_small_run("dqn", loss=OffsetLoss(wb.dqn_loss), lr=0.01, max_grad_norm=None, compile=compile)
    run.train(30, progress=False)
    assert run.agent.state_dict()["loss.offset"].item() == pytest.approx(-0.01 * run.agent.updates, rel=1e-4)
    run.save(tmp_path)
    resumed = wb.load(tmp_path, loss=OffsetLoss(wb.dqn_loss))
    for item in (run, resumed):
        item.train(10, progress=False)
    assert_runs_equal(run, resumed)
    assert run.agent.to(torch.float64).loss.offset.dtype is torch.float64


def test_assigned_loss_starts_with_new_state_and_leaves_other_networks_unchanged():
    run, reference = create_small_run("td3", lr=0.01, policy_delay=1), create_small_run("td3", lr=0.01, policy_delay=1)
    for _ in range(2):
        update_count = run.agent.updates
        run.agent.actor_loss = loss = OffsetLoss(wb.td3_actor_loss, run.agent.critic)
        for item in (run, reference):
            item.train(26, progress=False)
        assert loss.offset.item() == pytest.approx(-0.01 * (run.agent.updates - update_count), rel=1e-4)
    torch.testing.assert_close(run.agent.critic.state_dict(), reference.agent.critic.state_dict(), atol=1e-3, rtol=0)
    run.agent.actor_loss = wb.td3_actor_loss
    assert run.agent.state_dict().keys() == reference.agent.state_dict().keys()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("sac", None, {}),
        ("ppo", "Pendulum-v1", {"memory_size": 8}),
        ("dqn", "workbench/Catch-v0", {}),
        ("efficientzero", None, {}),
    ],
)
def test_reset_parameters_restores_the_initial_distribution(algorithm, env, settings):
    agent = create_small_run(algorithm, env, **settings).agent
    initial = copy.deepcopy(dict(agent.named_parameters()))
    for parameter in agent.parameters():
        parameter.data.fill_(100)
    torch.manual_seed(0)
    agent.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    for name, parameter in agent.named_parameters():
        assert parameter.abs().max() < 3, name
        if len(initial[name].unique()) == 1 and name.count("bias") <= (parameter.numel() > 1):
            assert torch.equal(parameter, initial[name]), name
        elif parameter.numel() >= 64:
            assert parameter.std().item() == pytest.approx(initial[name].std().item(), rel=0.3), name


@pytest.mark.parametrize(
    ("algorithm", "name", "network"), [("dqn", "optimizer", "network"), ("sac", "actor_optimizer", "actor")]
)
def test_assigned_torch_optimizer_uses_its_own_learning_rate(algorithm, name, network):
    run = create_small_run(algorithm)
    run.train(30, progress=False)
    parameters = list(getattr(run.agent, network).parameters())
    before = nn.utils.parameters_to_vector(parameters).detach()
    setattr(run.agent, name, torch.optim.SGD(parameters, lr=0))
    run.train(10, progress=False)
    assert torch.equal(nn.utils.parameters_to_vector(parameters), before)
    run.set(lr=0.1)
    run.train(10, progress=False)
    assert not torch.equal(nn.utils.parameters_to_vector(parameters), before)


class UserAgent(wb.Agent):
    """Its only parameter has the gradient 4."""

    def __init__(self, has_optimizer=True, **settings):
        env = gym.make("CartPole-v1")
        defaults = {"lr": 0.5, "max_grad_norm": None, "normalize": False, "stack": 1, "seed": 0}
        super().__init__(env.observation_space, env.action_space, **defaults | settings)
        self.weight = nn.Parameter(torch.zeros(()))
        self.optimizer = torch.optim.SGD([self.weight], lr=0.5) if has_optimizer else None

    def update(self, batch):
        self.optimizer.zero_grad()
        (4 * self.weight).backward()
        self.optimizer.step()
        return {}


BATCH = wb.Batch(obs=np.float32([[1] * 4, [5] * 4]))


def test_settings_apply_to_a_users_algorithm():
    run = wb.Run(agent := UserAgent(), [])
    changes = [lambda: None, lambda: run.set(lr=0.25), lambda: setattr(agent, "max_grad_norm", 1.0)]
    for change, expected in zip(changes, [-2, -3, -3.25], strict=True):
        change()
        agent.update(BATCH)
        assert agent.weight.item() == pytest.approx(expected)

    class NormalizingAgent(UserAgent):
        def update(self, batch):
            return {"obs": self.inputs(batch.obs, self.device)[:, 0].tolist()}

    assert NormalizingAgent(normalize=True).update(BATCH)["obs"] == pytest.approx([-1, 1])


def test_inapplicable_settings_are_rejected():
    with pytest.raises(ValueError, match="'lr' cannot change"):
        wb.Run(UserAgent(has_optimizer=False), []).set(lr=0.1)
    with pytest.raises(ValueError, match=r"max_grad_norm=1\.0 has no effect"):
        UserAgent(has_optimizer=False, max_grad_norm=1).update(BATCH)
    with pytest.raises(ValueError, match="normalize=True has no effect"):
        UserAgent(normalize=True).update(BATCH)


def test_batch_is_moved_to_mps_without_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: self)
    batch = wb.Batch(obs=np.ones(2), action=np.ones(2, np.int64))
    assert [leaf.dtype for leaf in batch.to("mps").values()] == [torch.float32, torch.int64]
    assert batch.to("cpu").obs.dtype is torch.float64
