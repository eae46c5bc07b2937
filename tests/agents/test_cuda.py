"""Agents on the CUDA graph executor: on a GPU, and simulated on the CPU."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.simulated_cuda import NEEDS_CUDA, simulate_graphs
from tests.toys import assert_runs_equal, create_small_run, flatten_weights
from workbench.core.checks import NonFiniteError


class NoisyImages(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (1, 40, 40), np.uint8), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(1, 40, 40), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action == 1), self.np_random.random() < 0.1, False, {}


def create_batch_norm_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 2))


SIMULATED_CASES = {
    "dqn": ("dqn", None, {"prioritized": True, "target_every": 5}),
    "sac": ("sac", None, {"max_grad_norm": 0.5, "lr": wb.Linear(1e-2, 1e-3, 60)}),
    "ppo": ("ppo", None, {}),
    "pqn": ("pqn", None, {}),
    "rainbow": ("rainbow", None, {}),
    "td7": ("td7", None, {"target_every": 5}),
    "efficientzero": ("efficientzero", None, {"simulations": 4}),
}
CASES = SIMULATED_CASES | {
    "td3": ("td3", None, {"normalize": True}),
    "continuous ppo": ("ppo", "Pendulum-v1", {}),
    "image dqn": ("dqn", NoisyImages, {"stack": 2}),
    "image ppo": ("ppo", NoisyImages, {}),
    "bf16": ("sac", None, {"bf16": True}),
    "batch norm": ("dqn", None, {"network": create_batch_norm_network, "compile": True}),
    **{name: (name, None, {}) for name in ("muzero", "gumbel-muzero")},
}


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request, monkeypatch):
    if request.param == "simulated":
        simulate_graphs(monkeypatch)
    return "cpu" if request.param == "simulated" else "cuda"


def create_run(case, device):
    algorithm, env, settings = CASES[case]
    networks = {"network": settings["network"]()} if "network" in settings else {}
    return create_small_run(algorithm, env, device=device, **settings | networks)


def assert_graphs_equal_eager(case, device):
    graph_run, eager_run = create_run(case, device), create_run(case, device)
    eager_run.agent.tape = False
    for run in (graph_run, eager_run):
        run.train(64, progress=False)
    table = graph_run.describe_executors()
    assert set(table.reason) == {""} and set(table.executor) == {"cuda_graph"} and "update" in set(table.computation)
    assert_runs_equal(graph_run, eager_run)


@pytest.mark.parametrize("case", SIMULATED_CASES)
def test_simulated_graphs_equal_eager_torch(case, monkeypatch):
    simulate_graphs(monkeypatch)
    assert_graphs_equal_eager(case, "cpu")


@NEEDS_CUDA
@pytest.mark.parametrize("case", CASES)
def test_graphs_are_the_default_and_equal_eager_torch(case):
    assert_graphs_equal_eager(case, "cuda")


@pytest.mark.parametrize("case", ["dqn", "sac", "ppo"])
def test_clipping_on_the_device_equals_clipping_on_the_host(case, device, monkeypatch):
    device_run = create_run(case, device)
    device_run.train(40, progress=False)
    monkeypatch.undo()
    host_run = create_run(case, "cpu")
    host_run.train(40, progress=False)
    torch.testing.assert_close(flatten_weights(device_run).cpu(), flatten_weights(host_run), atol=1e-4, rtol=1e-3)


def test_a_buffer_on_the_device_changes_no_result_also_after_a_restore(device, tmp_path):
    runs = [create_small_run("dqn", NoisyImages, device=device, stack=2, capacity=30, batch_size=4) for _ in range(2)]
    runs[0].buffer.copy_to_device(device)
    for index, run in enumerate(runs):
        run.train(28, progress=False)
        run.save(tmp_path / str(index))
        run.train(6, progress=False)
        run.restore(tmp_path / str(index))
        run.train(12, progress=False)
    assert set(runs[0].describe_executors().executor) == {"cuda_graph"}
    assert_runs_equal(*runs)
    assert runs[0].buffer.sample(2).obs.device.type == device


@pytest.mark.parametrize("is_contiguous", [True, False], ids=["fused", "unfused"])
def test_a_non_finite_loss_raises_and_changes_neither_weights_nor_moments(device, is_contiguous):
    network = nn.Linear(4, 2, device=device)
    if not is_contiguous:
        network.weight.data = network.weight.data.T.contiguous().T
    run = create_small_run("dqn", device=device, network=network)
    run.train(40, progress=False)
    agent, batch = run.agent, run.buffer.sample(16)
    agent.update(batch)
    weights, moments = flatten_weights(run), agent.optimizer.state_dict()
    with pytest.raises(NonFiniteError, match=r"loss is nan .* batch\.reward is not finite"):
        agent.update(wb.Batch(batch, reward=batch.reward * np.float32("nan")))
    assert set(run.describe_executors().executor) == {"cuda_graph"}
    assert torch.equal(flatten_weights(run), weights)
    for name in ("means", "squares", "count"):
        torch.testing.assert_close(agent.optimizer.state_dict()[name], moments[name], atol=0, rtol=0)
    assert np.isfinite(agent.update(batch)["loss"]) and not torch.equal(flatten_weights(run), weights)


@NEEDS_CUDA
@pytest.mark.parametrize("case", [case for case in CASES if case != "batch norm"])
def test_a_checkpoint_resumes_exactly_on_the_gpu_and_opens_on_the_cpu(case, tmp_path):
    original, resumed, on_cpu = (create_run(case, device) for device in ("cuda", "cuda", "cpu"))
    original.train(40, progress=False)
    original.save(tmp_path)
    for run in (resumed, on_cpu):
        run.restore(tmp_path)
    assert torch.equal(flatten_weights(on_cpu), flatten_weights(original).cpu())
    for run in (original, resumed, on_cpu):
        run.train(24, progress=False)
    assert_runs_equal(original, resumed)


@NEEDS_CUDA
@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3", "ppo"])
def test_the_probes_pass_on_the_gpu(algorithm):
    assert wb.check_algorithm(algorithm, device="cuda").passed


@NEEDS_CUDA
@pytest.mark.parametrize(
    ("transform", "reason"),
    [(lambda x: x.cpu().cuda(), "from the GPU to the CPU"), (lambda x: x.view(1, 1).inverse().inverse().sum(), "")],
)
def test_a_loss_that_synchronises_runs_eagerly(transform, reason):
    def compute_loss(agent, batch):
        return transform(wb.dqn_loss(agent, batch)[0])

    runs = [create_small_run("dqn", device="cuda", loss=compute_loss, compile=flag) for flag in (True, False)]
    with pytest.warns(UserWarning, match=f"compile=True cannot speed up .*{reason}"):
        runs[0].train(64, progress=False)
    runs[1].train(64, progress=False)
    assert_runs_equal(*runs)
    assert torch.rand(3, device="cuda").isfinite().all()


@NEEDS_CUDA
def test_dropout_draws_what_eager_torch_draws():
    def create_network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 2))

    runs = [create_small_run("dqn", device="cuda", network=create_network(), compile=True) for _ in range(2)]
    runs[1].agent.tape = False
    for run in runs:
        run.train(64, progress=False)
    assert set(runs[0].describe_executors().executor) == {"cuda_graph"}
    assert_runs_equal(*runs)
