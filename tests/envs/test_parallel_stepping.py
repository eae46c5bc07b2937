import os
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import workbench as wb
from tests.toys import Counter, assert_runs_equal, create_small_run
from workbench.envs import threads


def train(run, steps):
    run.train(steps, progress=False)
    return run


@pytest.mark.parametrize("vectorization", ["threads", "async"])
def test_parallel_envs_train_evaluate_and_resume_like_sequential_ones(vectorization, tmp_path):
    def create_normalized_env():  # local, so that a worker need not import this module
        return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))

    expected = train(create_small_run("ppo", create_normalized_env, vectorization="sync"), 160)
    run = train(create_small_run("ppo", create_normalized_env, vectorization=vectorization), 100)
    run.save(tmp_path)
    run.close()
    run = wb.load(tmp_path, create_normalized_env)
    assert_runs_equal(train(run, 60), expected)
    assert np.array_equal(run.watch(max_steps=3).obs, expected.watch(max_steps=3).obs)
    run.close()


def test_async_workers_know_an_id_that_only_this_process_registered(monkeypatch):
    spec = EnvSpec("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    run = train(create_small_run("dqn", spec.id, vectorization="async"), 6)
    assert run.history.episodes.length.tolist() == [3, 3]
    run.close()


def test_threads_step_concurrently_and_report_an_error():
    barrier = threading.Barrier(3, timeout=60)

    def synchronize(env):
        if barrier.wait() == 1 and env.total_steps == 4:
            raise OSError("the simulator failed")

    run = create_small_run("dqn", lambda: Counter(hook=synchronize), n_envs=3, vectorization="threads")
    with pytest.raises(OSError, match="the simulator failed"):
        train(run, 30)
    assert run.steps == 9
    assert train(run, 9).history.episodes["return"].tolist() == [6] * 6


@pytest.mark.parametrize(("threaded_seconds", "expected_count"), [(0.5, 252), (2.0, 4)])
def test_an_adaptive_stepper_uses_the_faster_kind(monkeypatch, threaded_seconds, expected_count):
    durations = []

    def record_step(envs, actions, thread_count):
        durations.append(threaded_seconds if thread_count > 1 else 1.0)

    monkeypatch.setattr(threads, "_step_in_threads", record_step)
    monkeypatch.setattr(threads, "perf_counter", lambda: sum(durations))
    stepper = threads.ThreadedStepper(2, is_adaptive=True)
    for _ in range(256):
        stepper([], [])
    assert durations.count(threaded_seconds) == expected_count


def test_a_mujoco_id_gives_the_same_run_on_any_core_count(monkeypatch):
    pytest.importorskip("mujoco")
    runs = []
    for core_count in (1, 3):
        monkeypatch.setattr(os, "cpu_count", lambda core_count=core_count: core_count)
        runs.append(train(create_small_run("ppo", "InvertedPendulum-v5", n_envs=4), 300))
    assert isinstance(runs[1].stages[0].envs._step_envs, threads.ThreadedStepper)
    assert_runs_equal(*runs)


@pytest.mark.parametrize("env", [Counter(), lambda: gym.vector.SyncVectorEnv([Counter])])
def test_vectorization_rejects_an_instance_or_a_vector_env(env):
    with pytest.raises(ValueError, match="vectorization='async' needs an id or a function"):
        create_small_run("dqn", env, vectorization="async")
