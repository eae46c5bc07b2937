"""Cloning with a flow head and with action chunks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import workbench as wb
from tests.toys import Counter
from workbench.agents.flow import flow_matching_loss
from workbench.imitation.dataset import CloningDataset

OBSTACLE = "workbench/Obstacle-v0"
LINE = spaces.Box(-1, 1, (1,))


def test_flow_loss_and_euler_steps():
    policy = wb.Policy(LINE, LINE, head="flow", hidden=(), flow_steps=2, normalize=False)
    with torch.no_grad():  # v = x + 4 t
        policy.network.heads[0].weight0[:, 0], policy.network.heads[0].bias0[:] = torch.tensor([0.0, 1, 4]), 0
    assert policy.network(torch.zeros(1, 1), torch.ones(1, 1)).item() == 1.5 + (1.5 + 2) / 2
    draws = iter([torch.tensor([[-1.0]]), torch.zeros(1, 1)])  # ξ = -1 and t = 0.5
    policy.noise = lambda *shape: next(draws)
    batch = wb.Batch(obs=torch.zeros(1, 1), action={"continuous": torch.tensor([[0.5]])})
    assert flow_matching_loss(policy, batch).item() == (-0.25 + 2 - 1.5) ** 2


def test_a_flow_passes_the_obstacle_that_the_mean_hits(tmp_path):
    demos = wb.record(OBSTACLE, wb.scripted_expert(OBSTACLE), 60)
    assert demos.returns.min() == 1
    assert wb.evaluate(OBSTACLE, wb.clone(demos, hidden=(64, 64), max_updates=300), 30).success_rate < 0.5
    wb.clone(demos, head="flow", action_chunk=2, max_updates=3000).save(tmp_path / "flow.policy")
    policy = wb.Policy.load(tmp_path / "flow.policy")
    episodes = wb.record(OBSTACLE, policy, 30)
    assert episodes.returns.mean() >= 0.8
    assert 0.2 < np.mean([episode.next_obs[-1, 0] > 0 for episode in episodes]) < 0.8
    np.testing.assert_array_equal(wb.record(OBSTACLE, policy, 3).actions, episodes[:3].actions)
    assert wb.Run(policy, []).watch(env=OBSTACLE).readings[0].values.shape[1] == 2


def test_chunks_stop_at_the_end_of_an_episode_and_are_taken_without_new_observations():
    demos = wb.record(lambda: Counter(4), lambda obs: int(obs[0] in (1, 3)), 2)
    policy = wb.clone(demos, action_chunk=3, hidden=(16,), validation=0, max_updates=200, lr=0.03)
    targets = CloningDataset(policy, demos).batch(np.array([0, 2, 4]))[1].action.discrete
    assert targets.reshape(3, 3).tolist() == [[0, 1, 0], [0, 1, 1], [0, 1, 0]]
    assert [policy.act([count], first=step == 0) for step, count in enumerate([0, 0, 3, 3, 0])] == [0, 1, 0, 1, 1]
    assert [policy.act([0], first=True), policy.act([0], action_mask=[1, 0])] == [0, 0]
    assert wb.compare_actions(policy, demos).agreement == 1
    np.testing.assert_array_equal(wb.record(lambda: Counter(4), policy, 2).actions, demos.actions)


def test_unsupported_combinations_are_refused():
    with pytest.raises(ValueError, match="needs continuous actions"):
        wb.Policy(LINE, spaces.Discrete(2), head="flow")
    with pytest.raises(ValueError, match="takes no memory_size"):
        wb.Policy(LINE, LINE, action_chunk=2, memory_size=8)
    with pytest.raises(ValueError, match="RL cannot start from a policy with head='flow'"):
        wb.PPO(LINE, LINE, policy=wb.Policy(LINE, LINE, head="flow"))
