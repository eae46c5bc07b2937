import random
import signal

import pytest

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run

RUNS = {
    "dqn": lambda: create_small_run("dqn", prioritized=True, n_step=3, stack=2, eval_every=100, eval_episodes=1),
    "sac": lambda: create_small_run("sac", "workbench/Maze-v0", hindsight=True, n_envs=3),
    "ppo": lambda: create_small_run("ppo", normalize=True),
    "muzero": lambda: wb.experiment(
        "muzero", "CartPole-v1", hidden=(16,), simulations=3, warmup_steps=20, batch_size=8, n_envs=2
    ),
}


@pytest.fixture
def interrupt_in():
    """Sends SIGINT after some seconds. A timer signal needs no turn of a thread, so it can land on any line."""
    previous = signal.signal(signal.SIGALRM, lambda number, frame: signal.raise_signal(signal.SIGINT))
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")
@pytest.mark.parametrize("kind", RUNS)
def test_100_random_interrupts_do_not_affect_training(kind, interrupt_in):
    run, rng, reached = RUNS[kind](), random.Random(0), set()
    run.train(60, progress=False)  # past the compiling
    for _ in range(100):
        with pytest.raises(KeyboardInterrupt):
            interrupt_in(rng.uniform(1e-5, 6e-3))
            run.train(100_000, progress=False)
        reached.add((run.steps, run.ctx.train_iter))
    assert len(reached) > 20
    target = run.steps + 40
    run.train(40, progress=False)
    uninterrupted = RUNS[kind]()
    uninterrupted.train(target, progress=False)
    assert_runs_equal(run, uninterrupted)
    assert run.history.evaluations.equals(uninterrupted.history.evaluations)
