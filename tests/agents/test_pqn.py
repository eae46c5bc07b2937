import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb


def create_agent():
    """Q(s) = (s, 2 s)."""
    network = nn.Linear(1, 2, bias=False)
    network.weight.data = torch.tensor([[1.0], [2.0]])
    return wb.PQN(spaces.Box(-10, 10, (1,)), spaces.Discrete(2), network=network)


def create_rollout(next_obs, reward, discount, **fields):
    next_obs, reward, discount = (np.array(values, np.float32) for values in (next_obs, reward, discount))
    obs, action = np.ones((len(reward), 1), np.float32), np.zeros(len(reward), np.int64)
    return wb.Batch(obs=obs, action=action, reward=reward, discount=discount, next_obs=next_obs[:, None], **fields)


def test_lambda_returns_follow_each_env_and_stop_at_episode_ends():
    # Two interleaved envs: rows 0 and 2 end in a termination, and rows 1 and 3 at the end of the rollout.
    rollout = create_rollout([1, 2, 3, 4], [1, 0, 5, 1], [0.5, 0.5, 0, 0.5])
    rollout.obs[2:] = rollout.next_obs[:2]
    returns = create_agent().prepare(rollout, np.array([2, 3, -1, -1]), 0.25).returns
    assert returns.tolist() == [1 + 0.5 * (0.25 * 5 + 0.75 * 2), 0.5 * (0.25 * 5 + 0.75 * 4), 5, 1 + 0.5 * 8]


def test_returns_bootstrap_from_legal_actions_only():
    masks = np.array([[True, False], [True, True], [False, False]])
    rollout = create_rollout([4, 4, 4], [1, 1, 1], [0.5, 0.5, 0], info={"action_mask": masks})
    assert create_agent().prepare(rollout, np.full(3, -1), 0.5).returns.tolist() == [3, 5, 1]


def test_loss_is_half_the_squared_error():
    batch = wb.Batch(obs=np.array([[1], [2]], np.float32), action=np.array([0, 1]), returns=np.array([3, 0], "f"))
    assert create_agent().update(batch)["loss"] == pytest.approx(0.5 * (2**2 + 4**2) / 2)
