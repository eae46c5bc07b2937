"""Runs the CUDA graph executor on the CPU: all of it except the calls into CUDA."""

import pytest
import torch

from workbench.execution.cuda import executor
from workbench.execution.cuda.streams import STREAM_COUNT, assign_streams

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def launch_in_reverse_priority(operators, launch):
    """Always launch the last operator that is ready, so that a missing dependency changes the result."""
    schedule, finished = assign_streams(operators, STREAM_COUNT), set()
    queues = [[index for index, (own, _) in enumerate(schedule) if own == stream] for stream in range(STREAM_COUNT)]
    while any(queues):
        index = max(queue for queue in queues if queue and finished.issuperset(schedule[queue[0]][1])).pop(0)
        launch(operators[index])
        finished.add(index)


def simulate_graphs(monkeypatch, is_on_host=lambda tensor: False):
    monkeypatch.setattr(executor, "_is_on_host", is_on_host)
    monkeypatch.setattr(executor, "_capture_graph", lambda launch, device: launch)
    monkeypatch.setattr(executor, "launch_concurrently", launch_in_reverse_priority)
    monkeypatch.setattr("workbench.execution.dispatcher._create_executor", executor.CudaGraphExecutor)
    monkeypatch.setattr("workbench.execution.dispatcher._TENSOR_INPUT_DEVICES", ("cpu",))
    monkeypatch.setattr("workbench.agents.gradient_step._DEVICES_WITHOUT_HOST_READS", ("cpu",))
