"""Threads change no result, and are used only while they are faster."""

import threading

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import workbench as wb
from tests.nets.test_executors import bind_executor
from tests.toys import assert_runs_equal, create_small_run
from workbench.execution.cpu import threads
from workbench.execution.cpu.replay import CpuReplayExecutor


@pytest.fixture
def thread_counts(monkeypatch):
    """The thread count of each step, with threads used whatever the timings."""
    counts, run_instructions = [], threads.run_instructions

    def record_and_run(first, count, slots=0, thread_count=1):
        counts.append(thread_count)
        run_instructions(first, count, slots, thread_count)

    monkeypatch.setattr("workbench.execution.cpu.gemm.HAS_MATRIX_HARDWARE", False)
    monkeypatch.setattr(threads, "run_instructions", record_and_run)
    monkeypatch.setattr(threads, "_MIN_SERIAL_SECONDS", 0)
    monkeypatch.setattr(threads, "_BACKOFF_RATIO", 0)
    return counts


def run_wide_layers(arrays):
    x, weight = (torch.from_numpy(array).requires_grad_() for array in arrays)
    images = F.conv2d(x.view(4, 4, 64, 64).tanh(), weight[:2].view(8, 4, 4, 4))
    pooled = F.max_pool2d(F.batch_norm(images, None, None, training=True), 2).square().sum()
    rows = F.gelu(F.layer_norm((x @ weight).relu_() @ weight, (256,))).tanh().sum(1) + (x[:32] @ weight).sum(0)
    return torch.cat([rows, *(part.flatten() for part in torch.autograd.grad(rows.sum() + pooled, (x, weight)))])


def test_results_are_bitwise_independent_of_thread_count(thread_counts):
    arrays = tuple(np.random.default_rng(0).standard_normal((2, 256, 256), np.float32) / 8)
    expected, results = bind_executor(CpuReplayExecutor(), run_wide_layers)(arrays).copy(), []

    def replay_repeatedly(count):
        threads.replay_thread_count.set(count)
        run = bind_executor(CpuReplayExecutor(), run_wide_layers)
        results.extend(np.array_equal(run(arrays), expected) for _ in range(20))

    callers = [threading.Thread(target=replay_repeatedly, args=(count,)) for count in (1, 2, 3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert results == [True] * 60 and max(thread_counts) > 1
    assert any(thread.name.startswith("workbench") for thread in threading.enumerate())


def test_small_network_uses_the_callers_threads_unless_the_run_limits_them(thread_counts, tmp_path):
    sizes = {"hidden": (64, 64), "n_envs": 16, "steps_per_collect": 64, "batch_size": 1024, "epochs": 6}
    limited, unlimited = (create_small_run("ppo", threads=limit, **sizes) for limit in (1, None))
    limited.save(tmp_path)
    limited, outer_count = wb.load(tmp_path), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        limited.train(1024, progress=False)
        assert max(thread_counts) == 1
        unlimited.train(1024, progress=False)
        assert max(thread_counts) == 3
    finally:
        torch.set_num_threads(outer_count)
    assert_runs_equal(limited, unlimited)


@pytest.mark.parametrize(("threaded_seconds", "max_mean_seconds"), [(0.6e-3, 0.61e-3), (1e-3, 1e-3), (8e-3, 1.03e-3)])
def test_threads_are_used_only_while_they_are_faster(threaded_seconds, max_mean_seconds, monkeypatch):
    durations, clock = [], [0.0]

    def simulate_run(first, count, slots=0, thread_count=1):
        durations.append(threaded_seconds if thread_count > 1 else 1e-3)
        clock[0] += durations[-1]

    monkeypatch.setattr(threads, "run_instructions", simulate_run)
    monkeypatch.setattr(threads, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(threads._worker_pool, "start_workers", lambda thread_count: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    step = threads.ThreadedStep(0, 0)
    for _ in range(5000):
        step()
    assert np.mean(durations) <= max_mean_seconds * 1.001
    assert threaded_seconds in durations[-1000:]  # they are tried again, since the load can change
