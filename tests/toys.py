"""Small envs and agents with known correct results."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import workbench as wb


class Counter(gym.Env):
    """Observes 0, 1, 2, ... in one reused array. The reward is the new count. `hook(env)` runs in each step."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncates=False, hook=None):
        self.length, self.truncates, self.hook = length, truncates, hook
        self.count, self.info, self.total_steps = np.zeros(1, np.float32), {}, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        self.info["count"] = 0
        return self.count, self.info

    def step(self, action):
        self.count += 1
        self.total_steps += 1
        self.info["count"], self.reward = int(self.count[0]), float(self.count[0])
        over = bool(self.count[0] == self.length)
        if self.hook:
            self.hook(self)
        return self.count, self.reward, over and not self.truncates, over and self.truncates, self.info


class Copying(gym.Wrapper):
    """Gymnasium's same-step mode keeps `final_obs` by reference, so it needs envs that do not reuse arrays."""

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs.copy(), reward, terminated, truncated, dict(info)


class Signal(gym.Env):
    """One-step episodes with one of two observations. The reward is minus the L1 distance to its target action."""

    def __init__(self, observation_space, action_space, observations, actions):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations, self.actions = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(2))
        return self.observations[self.shown], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        actual, expected = (
            spaces.flatten(self.action_space, a).astype(float) for a in (action, self.actions[self.shown])
        )
        return self.observations[self.shown], -float(np.abs(actual - expected).sum()), True, False, {}


class Masked(gym.Env):
    """Action 3 has the highest reward but is never legal, and one of the others is illegal at random."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._sample_observation()

    def step(self, action):
        assert self.mask[action], "an illegal action was taken"
        self.steps += 1
        obs, info = self._sample_observation()
        if self.steps == 4:
            info["action_mask"] = np.zeros(4, np.int8)
        return obs, float(action), self.steps == 4, False, info

    def _sample_observation(self):
        illegal_action = int(self.np_random.integers(3))
        self.mask = np.array([action not in (illegal_action, 3) for action in range(4)], np.int8)
        return illegal_action, {"action_mask": self.mask}


class Spy:
    """An agent that records its batches and returns fixed metrics."""

    def __init__(self, result=None):
        self.result, self.batches = result or {"loss": 0.1}, []

    def update(self, batch):
        self.batches.append(batch)
        return self.result

    def explore(self, obs, mask):
        return np.zeros(len(obs), np.int64)


def add_episode(buffer, observations, rewards=None, terminated=False, truncated=False, infos=None):
    """Add consecutive steps of one episode. The flags apply to the last step."""
    for index in range(len(observations) - 1):
        is_last = index == len(observations) - 2
        step = (observations[index], 0, rewards[index] if rewards else 0.0, observations[index + 1])
        buffer.add(*step, terminated and is_last, truncated and is_last, infos[index] if infos else None)
    return buffer


def create_goal_observations(achieved, desired=99):
    return [
        {"observation": np.array([x]), "achieved_goal": np.array([x]), "desired_goal": np.array([desired])}
        for x in achieved
    ]


def is_goal_reached(achieved, desired, info):
    return (achieved == desired).all(-1)


def compute_sparse_reward(achieved, desired, info):
    return is_goal_reached(achieved, desired, info) - 1.0


def create_small_run(algorithm, env=None, **settings):
    """Create a run that starts updating within a few dozen steps."""
    is_on_policy = algorithm in ("ppo", "pqn")
    defaults = {"steps_per_collect": 16, "n_envs": 2, "epochs": 2} if is_on_policy else {"warmup_steps": 20}
    if not is_on_policy:
        defaults |= {"steps_per_collect": 2, "updates_per_collect": 1, "capacity": 2000, "n_envs": 1}
    default_env = "Pendulum-v1" if algorithm in ("sac", "td3", "td7") else "CartPole-v1"
    return wb.experiment(algorithm, env or default_env, **{"hidden": (16,), "batch_size": 16, **defaults, **settings})


def flatten_weights(run):
    return torch.cat([tensor.flatten().double() for tensor in run.agent.state_dict().values()])


def assert_runs_equal(first, second):
    assert first.steps == second.steps
    assert torch.equal(flatten_weights(first), flatten_weights(second))
    assert first.buffer[:] == second.buffer[:]
    assert first.history.updates.equals(second.history.updates)
    assert first.history.episodes.equals(second.history.episodes)
