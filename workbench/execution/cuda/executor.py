"""Replays a computation as one CUDA graph, from the upload of its inputs to the download of its results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from workbench.core.batch import iterate_leaves, tree_map
from workbench.core.memory import pause_garbage_collection
from workbench.execution.cpu.torch_steps import TorchStep
from workbench.execution.cuda.operators import Interpreter, Operator, OperatorLog
from workbench.execution.cuda.staging import StagingBlock
from workbench.execution.cuda.streams import launch_concurrently
from workbench.execution.executor import Capture, Computation, Step, ValueCheck
from workbench.execution.tensors import as_arrays, iterate_tensors, map_tensors


class CudaGraphExecutor:
    """A replay runs the host callbacks and CPU operators, then the graph, and then the value checks.

    The graph is captured from the recorded operators, so the computation's Python code runs only once.
    """

    name: ClassVar[str] = "cuda_graph"
    fallback_operators: Sequence[str] = ()

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inputs: Any = None
        self._steps: list[Step] = []

    def build(self, function: Computation, inputs: Any, capture: Capture) -> Any:
        """A second `build` keeps the input memory of the first, so that two captures can be compared."""
        arrays = [leaf for _, leaf in iterate_leaves(inputs)]
        with torch.inference_mode(False):
            if self._inputs is None:
                self._allocate_inputs(inputs, arrays)
            self._copy_inputs(arrays)
            result = OperatorLog(capture).record_call(function, self._inputs)
            entries, capture.entries = capture.entries, []
            capture.obstacle = capture.obstacle or _find_host_write(entries)
            if not capture.obstacle:
                try:
                    self._build_graph(entries, result)
                except RuntimeError as error:
                    capture.obstacle = f"cannot be captured as a CUDA graph ({str(error).splitlines()[0]})"
        return as_arrays(result)

    def run(self, function: Computation, inputs: Any, arrays: Sequence[np.ndarray]) -> Any:
        self._copy_inputs(arrays)
        for step in self._steps:
            step()
        return self._outputs

    def _allocate_inputs(self, inputs: Any, arrays: list[Any]) -> None:
        """Arrays get pinned memory, which the graph uploads. Tensors are on the device already."""
        examples = [torch.from_numpy(array.copy()) for array in arrays if isinstance(array, np.ndarray)]
        self._input_block = StagingBlock(examples, self._device)
        views = iter(self._input_block.host)
        self._inputs = tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else next(views).numpy(), inputs)
        self._input_buffers = [leaf for _, leaf in iterate_leaves(self._inputs)]

    def _copy_inputs(self, arrays: Sequence[np.ndarray]) -> None:
        for buffer, array in zip(self._input_buffers, arrays, strict=True):
            buffer[...] = array

    def _build_graph(self, entries: list[Any], result: Any) -> None:
        checks = [entry for entry in entries if isinstance(entry, ValueCheck)]
        host_steps, operators, upload_block = self._split_entries(
            [entry for entry in entries if not isinstance(entry, ValueCheck)]
        )
        leaves = [*(leaf for _, leaf in iterate_leaves(result)), *(check.tensors for check in checks)]
        outputs = {id(tensor): tensor for tensor in iterate_tensors(leaves) if not _is_on_host(tensor)}
        examples = [tensor.float() if tensor.dtype is torch.bfloat16 else tensor for tensor in outputs.values()]
        download_block = StagingBlock(examples, self._device)
        operators += [
            Operator(torch.ops.aten.copy_.default, (target, source), {}, target)
            for target, source in zip(download_block.device, outputs.values(), strict=True)
        ]
        input_block, memory = self._input_block, [upload_block, download_block]

        def launch_graph_work() -> None:
            input_block.upload()
            upload_block.upload()
            interpreter = Interpreter()
            launch_concurrently(operators, interpreter.execute_operator)
            download_block.download()
            memory[2:] = interpreter.external_tensors  # type: ignore[assignment]

        host_views = dict(zip(outputs, download_block.host, strict=True))
        download = partial(map_tensors, lambda tensor: host_views.get(id(tensor), tensor))
        deferred_checks: list[Any] = [ValueCheck(check.check, download(check.tensors)) for check in checks]
        self._steps = [*host_steps, _capture_graph(launch_graph_work, self._device), *deferred_checks]
        self._outputs, self._memory = as_arrays(tree_map(download, result)), memory
        self.fallback_operators = sorted({step.name for step in host_steps if isinstance(step, TorchStep)})

    def _split_entries(self, entries: list[Any]) -> tuple[list[Step], list[Operator], StagingBlock]:
        """The steps on the host, the operators on the device, and the block that carries values from those to these."""
        is_host_mutated = any(_is_host_operator(entry) and entry.op._schema.is_mutable for entry in entries)
        pairs = () if is_host_mutated else zip(self._input_block.host, self._input_block.device, strict=True)
        staged_inputs = {_identify_view(host): device for host, device in pairs}

        def list_uploads(entry: Any) -> list[Tensor]:
            tensors = entry.iterate_inputs() if isinstance(entry, Operator) and not _is_host_operator(entry) else ()
            return [tensor for tensor in tensors if _is_on_host(tensor) and _identify_view(tensor) not in staged_inputs]

        block = StagingBlock([tensor for entry in entries for tensor in list_uploads(entry)], self._device)
        views = zip(block.host, block.device, strict=True)
        host_steps: list[Step] = []

        def stage_tensor(tensor: Tensor) -> Tensor:
            if not _is_on_host(tensor):
                return tensor
            if (device_view := staged_inputs.get(_identify_view(tensor))) is None:
                host_view, device_view = next(views)
                host_steps.append(partial(host_view.copy_, tensor))
            return device_view

        operators = []
        for entry in entries:
            if not isinstance(entry, Operator):
                host_steps.append(entry)
            elif _is_host_operator(entry):
                host_steps.append(TorchStep(entry.op, entry.result, entry.args, entry.kwargs))
            else:
                args, kwargs = map_tensors(stage_tensor, (entry.args, entry.kwargs))
                operators.append(entry._replace(args=args, kwargs=kwargs))
        return host_steps, operators, block


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _is_host_operator(entry: Any) -> bool:
    return isinstance(entry, Operator) and all(map(_is_on_host, iterate_tensors(entry[1:])))


def _identify_view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.is_contiguous()


def _find_host_write(entries: list[Any]) -> str:
    operators = [entry for entry in entries if isinstance(entry, Operator) and not _is_host_operator(entry)]
    for operator in operators:
        if any(_is_on_host(tensor) and tensor.numel() for tensor in operator.iterate_written()):
            return f"moves a tensor from the GPU to the CPU, in {operator.op.overloadpacket.__name__}"
    return ""


def _capture_graph(launch: Callable[[], None], device: torch.device) -> Step:
    """A step that repeats the work that `launch` enqueues, and waits for it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with (
        pause_garbage_collection(),  # it could destroy an old graph, which CUDA forbids during a capture
        torch.cuda.stream(stream),  # torch 2.11 does not restore the stream after a failed capture
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),  # other threads may use the GPU
    ):
        launch()

    def replay_graph() -> None:
        graph.replay()
        torch.cuda.current_stream(device).synchronize()

    return replay_graph
