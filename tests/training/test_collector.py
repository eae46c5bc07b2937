import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import workbench as wb
from tests.toys import Copying, Counter, Masked, Spy, create_small_run, flatten_weights


def collect(env, steps, buffer):
    ctx = wb.Context()
    wb.Collector(env, Spy(), buffer, steps_per_collect=steps)(ctx)
    return ctx


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    ("mode", "stored"),
    [(AutoresetMode.NEXT_STEP, [4, 5]), (AutoresetMode.SAME_STEP, [6, 6]), (AutoresetMode.DISABLED, [6, 6])],
)
def test_all_autoreset_modes_store_only_real_steps(mode, stored, copy):
    env = SyncVectorEnv(
        [lambda: Copying(Counter(2)), lambda: Copying(Counter(3, truncates=True))], copy, autoreset_mode=mode
    )
    buffer = wb.ReplayBuffer(50, n_envs=2)
    ctx, steps = collect(env, 6, buffer), buffer[:]
    assert (np.bincount(steps.env).tolist(), ctx.env_step) == (stored, sum(stored))
    assert np.array_equal(steps.next_obs, steps.obs + 1)
    assert np.array_equal(steps.info["count"], steps.next_obs[:, 0])
    assert np.array_equal(steps.terminated, (steps.env == 0) & (steps.reward == 2))
    assert np.array_equal(steps.truncated, steps.reward == 3)
    assert set(ctx.history.episodes[["return", "length"]].itertuples(index=False, name=None)) == {(3, 2), (6, 3)}


def test_reused_observation_arrays_and_infos_are_copied():
    buffer = wb.ReplayBuffer(9)
    collect(Counter(2, truncates=True), 3, buffer)
    steps = buffer[:]
    assert list(zip(steps.obs[:, 0], steps.next_obs[:, 0], strict=True)) == [(0, 1), (1, 2), (0, 1)]
    assert (steps.info["count"].tolist(), steps.terminated.any()) == ([1, 2, 1], False)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_masks_and_stacks_in_vector_envs(algorithm, mode):
    run = create_small_run(algorithm, SyncVectorEnv([Masked] * 3, autoreset_mode=mode), n_envs=3, stack=3)
    seen, explore = [], run.agent.explore
    run.agent.explore = lambda obs, mask: seen.append(obs) or explore(obs, mask)
    run.train(100, progress=False)
    steps = run.buffer[-12:]
    assert {tuple(stack) for stack in steps.obs} <= {tuple(stack) for obs in seen[-8:] for stack in obs}
    assert not steps.info.acting_mask[np.arange(12), steps.obs[:, -1]].any()
    assert run.ctx.train_iter > 0
    assert run.evaluate(4).lengths.tolist() == [4] * 4


def test_seeding_is_the_same_in_every_form_and_differs_between_envs():
    def make_cartpole():
        return gym.make("CartPole-v1")

    same_step = {"autoreset_mode": AutoresetMode.SAME_STEP}
    forms = [
        "CartPole-v1",
        make_cartpole,
        SyncVectorEnv([make_cartpole] * 2, **same_step),
        AsyncVectorEnv([make_cartpole] * 2, **same_step),
    ]
    runs = [create_small_run("dqn", env, n_envs=2) for env in forms] + [create_small_run("dqn", n_envs=2, seed=1)]
    for run in runs:
        run.train(100, progress=False)
    returns = [run.evaluate(3).returns.tolist() for run in runs]
    for run in runs:
        run.close()
    assert all(run.buffer[:] == runs[0].buffer[:] for run in runs[:4])
    assert returns[:4] == [returns[0]] * 4
    assert len({tuple(obs) for run in (runs[0], runs[-1]) for obs in run.buffer[:2].obs}) == 4


def test_collector_steps_a_native_vector_env():
    run = create_small_run("ppo", gym.make_vec("CartPole-v1", 4), n_envs=4)
    run.train(400, progress=False)
    episodes, evaluation = run.history.episodes, run.evaluate(6)
    assert (episodes["return"] == episodes.length).all()
    assert np.array_equal(evaluation.returns, evaluation.lengths)
    assert len(evaluation.returns) == 6


@pytest.mark.parametrize("field", ["obs", "reward"])
def test_non_finite_value_raises_and_is_not_stored(field):
    def corrupt_step(env):
        if env.total_steps == 32:
            env.reward = np.inf if field == "reward" else env.reward
            env.count[:] = np.nan if field == "obs" else env.count

    run = create_small_run("dqn", lambda: Counter(5, hook=corrupt_step))
    with pytest.raises(wb.NonFiniteError, match=f"{field} from the env is not finite at env step 32"):
        run.train(100, progress=False)
    assert run.steps == len(run.buffer) == 31
    run.train(20, progress=False)
    assert (run.buffer[30].truncated, run.buffer[31].obs) == (True, 0)
    assert flatten_weights(run).isfinite().all()


def test_mismatched_buffer_or_shared_env_is_rejected():
    with pytest.raises(ValueError, match="n_envs=1, but the env and agent need 2"):
        wb.Collector(SyncVectorEnv([Counter] * 2), Spy(), wb.ReplayBuffer(9))
    with pytest.raises(ValueError, match="stack=4"):
        wb.Collector(Counter, Spy(), wb.ReplayBuffer(9, stack=4))
    env = Counter()
    with pytest.raises(ValueError, match="same env twice"):
        wb.Collector(lambda: env, Spy(), wb.ReplayBuffer(9, n_envs=2))


def test_workers_of_an_async_env_survive_an_interrupt():
    env = AsyncVectorEnv([Counter] * 2)
    run = create_small_run("dqn", env, n_envs=2)
    run.train(4, progress=False)
    for worker in env.processes:
        os.kill(worker.pid, signal.SIGINT)
    run.train(40, progress=False)
    run.close()
    assert set(run.history.episodes["return"]) == {6}
