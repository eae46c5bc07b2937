import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import workbench as wb
from tests.toys import Counter, create_small_run


def train_run(env):
    run = create_small_run("dqn", env, warmup_steps=1000)
    run.train(4, progress=False)
    return run


def assert_valid_transitions(run):
    steps = run.buffer[:]
    assert np.array_equal(steps.next_obs, steps.obs + 1)


@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: TimeLimit(env, 40), lambda env: SyncVectorEnv([lambda: env])]
)
def test_earlier_run_raises_until_the_newer_is_deleted(wrap):
    env = Counter(50)
    earlier, newer = train_run(env), train_run(wrap(env))
    newer.train(2, progress=False)
    with pytest.raises(RuntimeError, match="newer run has stepped this run's env"):
        earlier.train(4, progress=False)
    assert len(earlier.buffer) == 4
    newer.train(4, progress=False)
    assert newer.buffer[:].next_obs.ravel().tolist() == list(range(1, 11))
    del newer
    earlier.train(4, progress=False)
    assert_valid_transitions(earlier)
    assert earlier.buffer[3].truncated


def test_closing_the_earlier_run_leaves_the_env_open():
    env = SyncVectorEnv([Counter])
    earlier, newer = train_run(env), train_run(env)
    earlier.close()
    assert not env.closed
    newer.close()
    assert env.closed


def test_loaded_run_acquires_the_env(tmp_path):
    env = Counter(50, hook=lambda env: setattr(env, "total_steps", 0))
    run = train_run(env)
    run.save(tmp_path)
    loaded = wb.load(tmp_path, env=env)
    with pytest.raises(RuntimeError, match="newer run"):
        run.train(2, progress=False)
    loaded.train(2, progress=False)
    assert loaded.buffer[:].next_obs.ravel().tolist() == [1, 2, 3, 4, 5, 6]


def test_evaluating_and_recording_do_not_modify_a_training_env():
    env = Counter(7)
    run = train_run(env)
    assert run.evaluate(1, env=env).mean == wb.evaluate(env, run, 1).mean == wb.record(env, run, 1).returns[0] == 28
    run.train(2, progress=False)
    assert run.buffer[:].next_obs.ravel().tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: SyncVectorEnv([lambda: env])])
def test_reset_by_the_user_truncates_the_open_episode(wrap):
    env = wrap(Counter(6))
    run = train_run(env)
    env.reset()
    run.train(8, progress=False)
    assert run.buffer[:].next_obs.ravel().tolist()[:12] == [1, 2, 3, 4, 1, 2, 3, 4, 5, 6, 1, 2]
    assert run.buffer[:].truncated.nonzero()[0].tolist() == [3]
    assert_valid_transitions(run)


def test_vector_env_with_a_duplicate_member_is_rejected():
    env = Counter()
    with pytest.raises(ValueError, match="same env twice"):
        create_small_run("dqn", SyncVectorEnv([lambda: env] * 2), n_envs=2)
