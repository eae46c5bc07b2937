"""Vector envs are collected on arrays, with the results of the same envs in a list."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import workbench as wb
from tests.toys import Spy, assert_runs_equal, create_small_run
from workbench.envs.source import EnvSource


class RandomInfoEnv(gym.Env):
    """Each key of its info is present at random."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), self.sample_info()

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.2).tolist()
        return self.np_random.random(1, np.float32), self.np_random.random(), terminated, truncated, self.sample_info()

    def sample_info(self):
        value = self.np_random.random()
        info = {"action_mask": np.array([1, value < 0.5, 0], np.int8), "is_success": value < 0.3, "success": True}
        info |= {"episode": {"r": value}, "nested": {"array": np.full(2, value), "text": f"{value:.2f}"}}
        return {key: item for key, item in info.items() if self.np_random.random() < 0.5}


def collect_steps(env, step_count, env_count):
    buffer, ctx = wb.ReplayBuffer(step_count * env_count, n_envs=env_count), wb.Context()
    wb.Collector(env, Spy(), buffer, steps_per_collect=step_count, seed=3)(ctx)
    return buffer[:], ctx.history.episodes


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_and_episodes_equal_those_of_single_envs(mode, as_list):
    env = SyncVectorEnv([RandomInfoEnv] * 3, autoreset_mode=mode)
    steps, episodes = collect_steps(gym.wrappers.vector.DictInfoToList(env) if as_list else env, 60, 3)
    expected_steps, expected_episodes = collect_steps(RandomInfoEnv, 60, 3)
    for index in range(3):
        actual = steps[steps.env == index]
        expected = expected_steps[expected_steps.env == index][: len(actual)]
        for batch in (actual, expected):
            batch.info.acting_mask = batch.info.acting_mask | ~batch.info["_acting_mask"][:, None]
            del batch["id"], batch.info["_acting_mask"]
        assert actual == expected
    actual, expected = (table.drop(columns="step").fillna(-1) for table in (episodes, expected_episodes))
    assert len(actual.merge(expected)) == len(actual) > 30
    assert set(actual.success) == {-1, 0, 1}
    assert mode is AutoresetMode.NEXT_STEP or episodes.equals(expected_episodes)


class ArrayEnv(VectorEnv):
    """Half of its envs end an episode at each step."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs, self.obs = num_envs, np.zeros((num_envs, 1), np.float32)

    def reset(self, *, seed=None, options=None):
        return self.obs, {"action_mask": np.ones((self.num_envs, 2), bool)}

    def step(self, action):
        is_done = np.arange(self.num_envs) % 2 == 0
        final_info = {"is_success": is_done, "episode": {"r": 5.0 * is_done}, "_episode": is_done}
        info = self.reset()[1] | {"final_obs": self.obs, "final_info": final_info, "level": 3}
        return self.obs, np.ones(self.num_envs), is_done, np.zeros_like(is_done), info


def test_python_line_count_does_not_grow_with_the_env_count():
    def count_lines(env_count):
        buffer, ctx, events = wb.ReplayBuffer(10_000, n_envs=env_count), wb.Context(), []
        collector = wb.Collector(ArrayEnv(env_count), Spy(), buffer, steps_per_collect=3)
        collector(ctx)

        def trace(frame, event, argument):
            events.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        collector(ctx)
        sys.settrace(previous)
        assert ctx.history.episodes[["return", "length", "success"]].values.tolist() == [[5, 1, 1]] * 3 * env_count
        return len(events)

    assert count_lines(4) == count_lines(256)


def register_env(monkeypatch, vector_entry_point):
    spec = EnvSpec("Pole-v0", CartPoleEnv, max_episode_steps=7, vector_entry_point=vector_entry_point)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return spec.id


def test_an_id_uses_its_vector_entry_point_with_the_time_limit_and_the_seed(monkeypatch):
    env_id = register_env(monkeypatch, CartPoleVectorEnv)
    runs = [create_small_run("ppo", env_id, n_envs=3, seed=seed) for seed in (0, 0, 1)]
    for run in runs:
        run.train(150, progress=False)
    assert type(runs[0].stages[0].envs.env) is CartPoleVectorEnv
    assert set(runs[0].history.episodes["return"]) == set(runs[0].evaluate(3).returns) == {7}
    assert_runs_equal(runs[0], runs[1])
    assert not np.array_equal(runs[0].buffer[0].obs, runs[2].buffer[0].obs)


@pytest.mark.parametrize(
    ("vector_entry_point", "message"),
    [(ArrayEnv, "max_episode_steps"), (lambda num_envs, max_episode_steps: ArrayEnv(num_envs), "spaces differ")],
)
def test_an_incompatible_vector_entry_point_is_skipped_with_a_warning(monkeypatch, vector_entry_point, message):
    with pytest.warns(UserWarning, match=f"Pole-v0 is not used: .*{message}"):
        steps, _ = collect_steps(register_env(monkeypatch, vector_entry_point), 8, 2)
    assert steps.truncated.nonzero()[0].tolist() == [12, 13]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("saved_steps", [0, 160])
def test_a_checkpoint_of_single_envs_by_id_resumes_on_single_envs(tmp_path, monkeypatch, saved_steps):
    with monkeypatch.context() as patch:
        patch.setattr(EnvSource, "uses_vector_entry_point", lambda self, count: False)
        run = create_small_run("ppo", n_envs=32, steps_per_collect=2)
    run.train(saved_steps, progress=False)
    run.save(tmp_path)
    loaded = wb.load(tmp_path)
    run.train(320, progress=False)
    loaded.train(320, progress=False)
    assert_runs_equal(loaded, run)


def test_minibatches_keep_their_size_when_reset_steps_are_dropped():
    run, batches = create_small_run("ppo", n_envs=32, steps_per_collect=12, batch_size=96, epochs=1), []
    run.agent.update = lambda batch: batches.append(batch) or {}
    for _ in range(4):
        batches.clear()
        first_step = run.steps
        run.iterate()
        assert [len(batch) for batch in batches] == [96] * 4
        assert len(np.unique(wb.Batch.cat(batches).obs, axis=0)) == run.steps - first_step
    assert run.steps < 4 * 384
