import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn.utils import parameters_to_vector

import workbench as wb
from workbench.training.stages.policy_selector import PolicySelector

BOX = spaces.Box(-1, 1, (1,))
OBS = np.full((1, 1), 0.5, np.float32)


class ConstantCritics(nn.Module):
    def __init__(self, *values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, obs, action):
        return self.values[:, None] + 0 * action.sum(1)


def create_batch(reward):
    return wb.Batch(obs=OBS, action=OBS, reward=[reward], next_obs=-OBS, discount=[0.5])


def flatten_parameters(module):
    return parameters_to_vector(module.parameters()).detach()


def test_targets_are_clipped_to_the_range_seen_before_the_last_refresh():
    agent = wb.TD7(BOX, BOX, critic=ConstantCritics(6.0, 4.5), lr=0, target_every=2)
    first, second, third = (agent.update(create_batch(reward)) for reward in (4.0, 4.0, 1.0))
    assert (first["target"], second["target"], third["target"]) == (4, 4, 1 + 0.5 * 4)
    assert first["loss"] == (2 - 0.5) + 0.5 * 0.5**2
    assert (first["td_error"].tolist(), second["actor_loss"]) == ([2], -5.25)
    agent.value_range[1] = 100
    metrics = agent.update(create_batch(3.0))
    assert (metrics["target"], metrics["td_error"].tolist()) == (3 + 0.5 * 4.5, [1])  # both errors are 0.75


def test_embedding_loss_predicts_the_next_state_embedding():
    agent, obs = wb.TD7(BOX, BOX, hidden=(8,), seed=0), torch.from_numpy(OBS)
    with torch.no_grad():
        embedding, next_embedding = agent.embedder(obs), agent.embedder(-obs)
        expected = (agent.embedder.embed_action(embedding, obs) - next_embedding).square().mean()
    assert embedding.abs().mean() == pytest.approx(1)
    losses = [agent.update(create_batch(0.0))["embedding_loss"] for _ in range(5)]
    assert losses[0] == pytest.approx(expected) and losses[-1] < losses[0]


def test_the_networks_use_the_last_embedder_and_their_targets_the_one_before():
    agent, snapshots = wb.TD7(BOX, BOX, hidden=(8,), target_every=2, seed=0), []
    for _ in range(5):
        agent.update(create_batch(1.0))
        snapshots.append(flatten_parameters(agent.embedder))
    for network, target in ((agent.actor, agent.actor_target), (agent.critic, agent.critic_target)):
        assert torch.equal(flatten_parameters(network.embedder), snapshots[3])
        assert torch.equal(flatten_parameters(target.network.embedder), snapshots[1])


def test_the_greedy_policy_is_the_candidate_with_the_highest_minimum_return():
    agent = wb.TD7(BOX, BOX, actor=nn.Linear(1, 1), action_noise=0)
    selector, ctx = PolicySelector(agent, episodes=2, start=20), wb.Context()
    nn.init.zeros_(agent.actor.weight)
    versions = []
    for version, episode_return in enumerate([99, 99, 5, 9, 4, 7, 4, 6, 6], 1):
        nn.init.constant_(agent.actor.bias, np.arctanh(version / 10))
        ctx.env_step += 10
        ctx.history.tables["episodes"].append(ctx.env_step, {"return": episode_return, "length": 10})
        selector(ctx)
        versions.append([round(10 * act(OBS).item()) for act in (agent.explore, agent.greedy)])
    assert versions == [[1, 1], [2, 2], [2, 3], [4, 2], [5, 2], [5, 2], [7, 2], [7, 2], [9, 7]]


def test_an_episode_that_began_before_the_candidate_does_not_assess_it():
    agent, ctx = wb.TD7(BOX, BOX), wb.Context()
    selector = PolicySelector(agent, episodes=1, n_envs=2)
    for ctx.env_step, expected in ((20, False), (30, False), (40, True)):
        ctx.history.tables["episodes"].append(ctx.env_step, {"return": 1, "length": 10})
        selector(ctx)
        assert agent.has_checkpoint == expected
