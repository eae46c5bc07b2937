import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import workbench as wb

GOAL_TASKS = [
    ("workbench/BitFlip-v0", {"bits": 3}),
    ("workbench/Maze-v0", {}),
    ("workbench/Maze-v0", {"continuous": False}),
]


@pytest.mark.parametrize(("name", "options"), [*GOAL_TASKS, ("workbench/Catch-v0", {})])
def test_built_in_envs_pass_check_env_and_render_their_state(name, options):
    env = gym.make(name, render_mode="rgb_array", **options)
    check_env(env.unwrapped)
    images = {env.reset(seed=seed) and env.render().tobytes() for seed in range(5)}
    assert len(images) > 1


@pytest.mark.parametrize(("name", "options"), GOAL_TASKS)
def test_batched_callbacks_agree_with_step(name, options):
    env, steps = gym.make(name, **options), []
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(1000):
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
        assert env.observation_space.contains(obs)
        steps.append({**obs, "reward": reward, "terminated": terminated, "success": info["is_success"]})
        if terminated or truncated:
            env.reset()
    batch = wb.Batch.stack(steps)
    goals = batch.achieved_goal, batch.desired_goal, {}
    assert batch.terminated.any()
    assert np.array_equal(env.unwrapped.compute_reward(*goals), batch.reward)
    assert np.array_equal(env.unwrapped.compute_terminated(*goals), batch.terminated)
    assert np.array_equal(batch.success, batch.terminated)


def test_walls_cannot_be_crossed():
    env = wb.Maze([".#."])
    start = env.reset(seed=0)[0]["observation"][0]
    for move in np.random.default_rng(0).uniform(-3, 3, (200, 2)):
        assert int(env.step(move)[0]["observation"][0]) == int(start)
