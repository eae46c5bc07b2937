"""Runs in several threads, and runs without env steps."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run, flatten_weights


def create_network():
    layers = [nn.Linear(4, 8), nn.Dropout(), nn.ReLU()]
    time.sleep(0.01)  # lets the other thread run
    return nn.Sequential(*layers, nn.Linear(8, 2))


def log_torch_state(ctx):
    time.sleep(0.001)
    ctx.log(draw=torch.rand(()), thread_count=torch.get_num_threads())


def train_with_dropout(seed):
    run = create_small_run("dqn", network=create_network, seed=seed, threads=1 + seed)
    run.stages.append(log_torch_state)
    for _ in range(2):
        run.train(30, progress=False)
        run.evaluate(1)
    return run


def test_runs_in_two_threads_match_sequential_runs():
    solo_runs = [train_with_dropout(seed) for seed in (0, 1)]
    state, thread_count = torch.get_rng_state(), torch.get_num_threads()
    with ThreadPoolExecutor(2) as pool:
        concurrent_runs = list(pool.map(train_with_dropout, (0, 1)))
    for actual, expected in zip(concurrent_runs, solo_runs, strict=True):
        assert_runs_equal(actual, expected)
        assert actual.history.logs.equals(expected.history.logs)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == thread_count


@pytest.fixture
def offline_run():
    collected = create_small_run("dqn", warmup_steps=100)
    collected.train(40, progress=False)
    return wb.Run(collected.agent, [wb.OffPolicyLearner(collected.agent, collected.buffer, 16, 2)])


def test_iterate_updates_and_advances_schedules_without_a_collector(offline_run):
    offline_run.set(lr=wb.Linear(0.1, 0, 10))
    offline_run.iterate(5)
    final_weights = flatten_weights(offline_run)
    offline_run.stages.append(lambda ctx: None)
    offline_run.agent.inputs.frozen, offline_run.agent.target_every = True, 1000
    offline_run.iterate(3)
    assert torch.equal(flatten_weights(offline_run), final_weights)
    assert (offline_run.agent.updates, offline_run.steps) == (16, 0)


@pytest.mark.parametrize("cause", ["warmup_steps", "Evaluator", "Checkpointer", "lr=", "less than one batch"])
def test_iterate_rejects_unreachable_conditions(offline_run, cause, tmp_path):
    run, learner = offline_run, offline_run.stages[0]
    {
        "warmup_steps": lambda: setattr(learner, "warmup_steps", 10),
        "Evaluator": lambda: run.stages.append(wb.Evaluator("CartPole-v1", run.agent, 2)),
        "Checkpointer": lambda: run.stages.append(wb.Checkpointer(tmp_path, 2)),
        "lr=": lambda: (run.set(lr=wb.Linear(0.1, 0, 10)), setattr(run.ctx, "env_step", 1)),
        "less than one batch": lambda: run.set(batch_size=64),
    }[cause]()
    with pytest.raises(ValueError, match=cause):
        run.iterate(5)
    assert run.agent.updates == 0


def test_iterate_accepts_a_stage_that_advances_the_step_count(offline_run):
    offline_run.stages.insert(0, lambda ctx: setattr(ctx, "env_step", ctx.env_step + 1))
    offline_run.stages.append(wb.Evaluator("CartPole-v1", offline_run.agent, 2, 1))
    offline_run.iterate(4)
    assert offline_run.history.evaluations.step.tolist() == [2, 4]
