"""The contract that every executor meets, and how a run reports its executors."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.simulated_cuda import NEEDS_CUDA, simulate_graphs
from tests.toys import create_small_run
from workbench.core.batch import iterate_leaves
from workbench.execution.cpu.replay import CpuReplayExecutor
from workbench.execution.cuda.executor import CudaGraphExecutor
from workbench.execution.eager import EagerExecutor
from workbench.execution.executor import Capture, ValueCheck, add_host_callback, pause_capture
from workbench.nets.inputs import as_tensor
from workbench.nets.optimizers import Adam

BACK_ENDS = ["eager", "cpu_replay", "simulated_graph", pytest.param("cuda_graph", marks=NEEDS_CUDA)]


def bind_executor(executor, function):
    """A function of the inputs that builds `executor` in its first call, and runs it in later ones."""
    captures = []

    def run(inputs):
        if captures:
            return executor.run(function, inputs, [leaf for _, leaf in iterate_leaves(inputs)])
        captures.append(capture := Capture())
        result = executor.build(function, inputs, capture)
        assert capture.obstacle == ""
        return result

    return run


@pytest.fixture(params=BACK_ENDS)
def back_end(request, monkeypatch):
    device = torch.device("cuda:0" if request.param == "cuda_graph" else "cpu")
    if request.param == "simulated_graph":  # NumPy's memory stands for the host's
        simulate_graphs(monkeypatch, is_on_host=lambda tensor: not tensor.untyped_storage().resizable())
    executors = {"eager": EagerExecutor(), "cpu_replay": CpuReplayExecutor()}
    return executors.get(request.param, CudaGraphExecutor(device)), device


def test_outputs_follow_the_inputs_and_weights_and_the_inputs_are_not_written(back_end):
    (executor, device), rng = back_end, np.random.default_rng(0)
    weight = torch.ones(3, 2, device=device)

    def compute(batch):
        x = as_tensor(batch.x, device)
        return {"product": x @ weight, "sorted": (x.sort().values, as_tensor(batch.index, device) + 1)}

    run, history = bind_executor(executor, compute), []
    for index in range(4):
        weight.fill_(index)
        x = rng.standard_normal((5, 3), np.float32)
        history.append((x, x.copy()))
        result = run(wb.Batch(x=x, index=np.full(5, index)))
        np.testing.assert_allclose(result["product"], x @ np.full((3, 2), index), atol=1e-5)
        assert (result["sorted"][0].tolist(), result["sorted"][1].tolist()) == (np.sort(x).tolist(), [index + 1] * 5)
    assert all(np.array_equal(*pair) for pair in history)


def test_host_callbacks_run_once_a_call_and_between_the_right_operators(back_end):
    (executor, device), counter, factor = back_end, itertools.count(1), np.empty((), np.float32)

    def compute(x):
        total = as_tensor(x, device).sum()
        for _ in range(2):
            add_host_callback(lambda: factor.fill(next(counter)), factor)
            total = total * as_tensor(factor, device)
        return total

    run = bind_executor(executor, compute)
    assert [float(run(np.full(2, value, np.float32))) for value in (1, 2, 3)] == [2 * 1 * 2, 4 * 3 * 4, 6 * 5 * 6]


def test_a_value_check_gets_the_values_of_each_call_and_can_raise(back_end):
    (executor, device), inverses = back_end, []

    def compute(x):
        total = as_tensor(x, device).sum()
        add_host_callback(ValueCheck(lambda value: inverses.append(1 / value), [total]))
        return total + 1

    run = bind_executor(executor, compute)
    assert run(np.ones(1, np.float32)) == 2
    with pytest.raises(ZeroDivisionError):
        run(np.zeros(1, np.float32))
    assert (run(np.full(1, 4, np.float32)), inverses) == (5, [1, 0.25])


def test_operators_on_the_host_feed_those_on_the_device(back_end):
    executor, device = back_end
    run = bind_executor(
        executor, lambda x: as_tensor(x.T[::2], device, torch.float32) * torch.from_numpy(x)[0, 1].float()
    )
    for scale in (1, 2, 3):
        x = scale * np.arange(6.0).reshape(2, 3)
        assert run(x).tolist() == (x.T[::2] * scale).tolist()


@pytest.mark.parametrize("options", [{}, {"betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.3}], ids=str)
def test_clipped_gradient_steps_match_torch_adam(back_end, options):
    (executor, device), rng = back_end, np.random.default_rng(0)
    weight, expected = (nn.Parameter(torch.linspace(-1, 1, 6, device=device).view(3, 2).clone()) for _ in range(2))
    optimizer, reference = Adam([weight], wb.AdamConfig(**options)), torch.optim.Adam([expected], 0.1, **options)

    def train(x):
        gradient = optimizer.gradient(loss := (as_tensor(x, device) @ weight).tanh().sum(), pause_capture)
        add_host_callback(lambda: optimizer.prepare(0.1, divisor=4))
        optimizer.step(gradient)
        return loss

    run = bind_executor(executor, train)
    for x in rng.standard_normal((6, 4, 3), np.float32):
        reference.zero_grad()
        ((loss := (as_tensor(x, device) @ expected).tanh().sum()) / 4).backward()
        reference.step()
        assert run(x) == pytest.approx(loss.item(), abs=1e-4)
        torch.testing.assert_close(weight, expected)
    assert device.type == "cuda" or not executor.fallback_operators


def test_host_read_is_correct_and_prevents_replay(back_end):
    (executor, device), capture = back_end, Capture()
    assert executor.build(lambda x: as_tensor(x, device).sum().item(), np.full(2, 3), capture) == 6
    assert ("into a Python value" in capture.obstacle) == (executor.name != "eager")


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3", "ppo"])
def test_default_computations_are_replayed_without_torch(algorithm, monkeypatch):
    monkeypatch.setattr("workbench.execution.cpu.gemm.HAS_MATRIX_HARDWARE", False)
    settings = {"steps_per_collect": 16} if algorithm == "ppo" else {"warmup_steps": 100}
    run = wb.experiment(algorithm, "Pendulum-v1" if algorithm in ("sac", "td3") else "CartPole-v1", **settings)
    while run.agent.updates < 4:
        run.train(128, progress=False)
    table = run.describe_executors()
    assert set(table.computation) == {"act", "update"}
    assert set(zip(table.executor, table.reason, table.fallback_operators, strict=True)) == {("cpu_replay", "", "")}


def test_run_reports_each_fallback_with_its_reason():
    def compute_loss(agent, batch):
        return wb.dqn_loss(agent, batch)[0].cos()

    def describe_update(**attributes):
        for name, value in attributes.items():
            setattr(run.agent, name, value)
        run.train(40, progress=False)
        table = run.describe_executors().set_index("computation")
        return table.loc["update", ["executor", "reason", "fallback_operators"]].tolist()

    run = create_small_run("dqn", loss=compute_loss, epsilon=0)
    reason = "the code uses compute_loss, which does not declare capturable = True, and compile=False"
    assert describe_update() == ["eager", reason, ""]
    assert run.describe_executors().query("computation == 'act'").values.tolist() == [
        ["act", "network", "cpu_replay", "", ""]
    ]
    assert describe_update(compile=True) == ["cpu_replay", "", "cos, sin"]
    assert describe_update(tape=False) == ["eager", "tape=False", ""]
