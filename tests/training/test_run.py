import asyncio
import random
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.toys import Counter, Spy, assert_runs_equal, create_small_run

ALGORITHMS = ["dqn", "sac", "td3", "ppo"]


def train_run(algorithm, *parts, **settings):
    run = create_small_run(algorithm, **settings)
    for steps in parts:
        run.train(steps, progress=False)
    return run


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("n_envs", [1, 3])
def test_split_training_matches_one_call(algorithm, n_envs):
    uninterrupted = train_run(algorithm, 150, n_envs=n_envs)
    assert uninterrupted.steps == 150
    assert uninterrupted.ctx.train_iter > 0
    assert_runs_equal(train_run(algorithm, 1, 1, 35, 0, 64, 49, n_envs=n_envs), uninterrupted)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_other_runs_and_inspection_do_not_affect_training(algorithm):
    def get_global_rng_state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    before, run = get_global_rng_state(), create_small_run(algorithm, normalize=True, threads=2)
    for _ in range(3):
        run.evaluate(1, max_steps=1000)
        run.watch(max_steps=2)
        train_run(algorithm, 40, seed=1)
        run.train(40, progress=False)
    assert_runs_equal(run, train_run(algorithm, 120, normalize=True, threads=2))
    assert get_global_rng_state() == before


def test_dropout_uses_the_generator_of_the_run():
    def create_dropout_run(*parts):
        torch.manual_seed(0)
        run = create_small_run("dqn", network=nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2)))
        for steps in parts:
            torch.rand(steps)
            run.train(steps, progress=False)
        return run

    assert_runs_equal(create_dropout_run(30, 30), create_dropout_run(60))


def test_schedules_count_absolute_steps():
    run = train_run("dqn", 250, 250, epsilon=wb.Linear(1, 0, 1000))
    assert (run.history.updates.epsilon.iloc[-1], len(run.buffer)) == (0.5, 500)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
@pytest.mark.parametrize("where", ["env", "update"])
def test_interrupt_does_not_affect_training(algorithm, where):
    def interrupt_once(now):
        if now and armed:
            signal.raise_signal(armed.pop())

    def make():
        def loss(agent, batch):
            interrupt_once(where == "update" and agent.updates == 2)
            return getattr(wb, f"{algorithm}_loss")(agent, batch)

        return create_small_run(
            algorithm,
            lambda: Counter(7, hook=lambda env: interrupt_once(where == "env" and env.total_steps == 25)),
            loss=loss,
        )

    armed, run, handler = [signal.SIGINT], make(), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run.train(128, progress=False)
    assert (run.session.state, signal.getsignal(signal.SIGINT)) == ("interrupted", handler)
    assert 0 < run.steps == run.buffer.added <= 50
    run.train(128 - run.steps, progress=False)
    expected = make()
    expected.train(128, progress=False)
    assert_runs_equal(run, expected)


def test_second_interrupt_aborts_a_hung_env_and_training_resumes():
    def block_step(env):
        while env.total_steps == 5:
            signal.raise_signal(signal.SIGINT)

    run = create_small_run("dqn", lambda: Counter(9, hook=block_step))
    with pytest.raises(KeyboardInterrupt):
        run.train(50, progress=False)
    run.train(10, progress=False)
    steps = run.buffer[:]
    assert len(steps) == run.steps == 14
    assert np.array_equal(steps.next_obs, steps.obs + 1)


def test_custom_stage_is_called_once_per_iteration_and_can_log_and_stop():
    def stage(ctx):
        ctx.log(updates=len(ctx.train_output))
        if ctx.env_step == 24:
            ctx.stop()

    run = create_small_run("dqn")
    run.stages.append(stage)
    run.train(3, progress=False)
    run.train(100, progress=False)
    assert run.history.logs.values.tolist() == [[step, step >= 20] for step in range(2, 25, 2)]
    assert run.session.state == "stopped"


def test_stages_without_env_steps():
    agent = Spy()
    run = wb.Run(agent, [lambda ctx: setattr(ctx, "train_data", ctx.iteration), wb.Trainer(agent)])
    run.iterate(3)
    assert agent.batches == [0, 1, 2]
    with pytest.raises(RuntimeError, match="Add a Collector"):
        run.train(1, progress=False)


def test_set_takes_effect_and_is_recorded():
    run = train_run("sac", 40, lr=0.001)
    run.set(lr=0, batch_size=5)
    before = run.agent.actor.heads[0].weight0.clone()
    run.stages.append(lambda ctx: ctx.log(rows=len(ctx.train_data)))
    run.train(10, progress=False)
    assert torch.equal(run.agent.actor.heads[0].weight0, before)
    assert (run.settings.lr, set(run.history.logs.rows)) == (0, {5})
    assert run.history.changes.values.tolist() == [[40, "lr", 0.001, 0], [40, "batch_size", 16, 5]]
    for bad, message in [({"gamma": 2}, "gamma=2"), ({"hidden": (4,)}, "cannot change")]:
        with pytest.raises(ValueError, match=message):
            run.set(tau=0.5, **bad)
    assert run.agent.tau != 0.5


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def test_pause_step_and_resume_leave_the_result_unchanged():
    async def control_session():
        session = run.start(1000, progress=False)
        await wait_until(lambda: run.steps > 0)
        session.pause()
        await wait_until(lambda: session.state == "paused")
        steps = run.steps
        await asyncio.sleep(0.1)
        assert run.steps == steps
        session.step()
        await asyncio.sleep(0.1)
        await wait_until(lambda: session.state == "paused")
        assert (1 <= run.steps - steps <= 2, run.steps % 2, run.is_at_env_step) == (True, 0, True)
        session.resume()
        await session

    run = create_small_run("dqn")
    asyncio.run(control_session())
    assert_runs_equal(run, train_run("dqn", 1000))


def test_session_restart_stop_cancel_and_failure():
    async def control_session():
        first, second = run.start(10**6, progress=False), run.start(10**6, progress=False)
        await first
        second.stop()
        await second
        assert (first.state, second.state) == ("stopped", "stopped")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.start(10**6, progress=False), 0.05)
        assert run.session.state == "interrupted"
        run.stages.append(lambda ctx: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await run.start(100, progress=False)

    run = create_small_run("dqn")
    asyncio.run(control_session())
    with pytest.raises(RuntimeError, match="use train"):
        run.start(1)


def test_evaluation_has_its_own_env_even_when_given_an_instance():
    env = Counter(3)
    run = create_small_run("dqn", env)
    run.train(4, progress=False)
    result = run.evaluate(episodes=13)
    assert (result.returns.tolist(), result.mean, result.success_rate, env.total_steps) == ([6] * 13, 6, None, 4)


def test_nonterminating_episode_is_truncated_with_a_warning():
    with pytest.warns(UserWarning, match="12 of 12 episodes had not ended"):
        assert create_small_run("dqn", lambda: Counter(-1)).evaluate(12, max_steps=5).lengths.tolist() == [5] * 12


def test_evaluator_records_and_stops():
    run = create_small_run("dqn", Counter, eval_every=10)
    run.train(35, progress=False)
    assert run.history.evaluations.values.tolist() == [[10, 6], [20, 6], [30, 6]]
    run.stages[-1].stop_at = 6
    run.train(100, progress=False)
    assert run.steps == 40


@pytest.mark.parametrize("stack", [1, 3])
def test_watch_records_the_actions_of_act(stack):
    run = create_small_run("dqn", lambda: gym.make("CartPole-v1"), stack=stack)
    episode = run.watch()
    assert [run.act(obs, first=index == 0) for index, obs in enumerate(episode.obs)] == episode.actions
    assert episode.readings[0].values.argmax(1).tolist() == episode.actions
    assert len(set(episode.frames)) > 3
    assert (len(episode.frames), episode.ending) == (len(episode) + 1, "terminated")


def test_terminal_shows_a_progress_bar(capsys):
    create_small_run("dqn", Counter).train(30)
    assert "30/30" in (bar := capsys.readouterr().err)
    assert "return 6" in bar


def test_stages_can_be_edited_in_the_middle_of_an_iteration():
    run = train_run("ppo", 40)
    run.stages.insert(0, lambda ctx: None)
    run.train(40, progress=False)
    run.stages.append(broken := lambda ctx: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.train(48, progress=False)
    run.stages.remove(broken)
    run.train(128 - run.steps, progress=False)
    assert_runs_equal(run, train_run("ppo", 128))


def test_custom_stage_may_yield_nothing():
    class Slow(wb.Stage):
        def work(self, ctx):
            yield
            ctx.log(finished=1)

    run = wb.Run(Spy(), [Slow()])
    run.iterate(2)
    assert len(run.history.logs) == 2
