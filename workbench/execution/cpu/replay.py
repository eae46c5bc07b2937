"""Records the operators of one real call, forward and backward, and replays them on the same memory."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from workbench.core.batch import iterate_leaves, tree_map
from workbench.execution.cpu.recorder import Recorder
from workbench.execution.cpu.torch_steps import TorchStep
from workbench.execution.executor import Capture, Computation
from workbench.execution.tensors import as_arrays


class CpuReplayExecutor:
    """Replays operators as instructions of the numba interpreter, and through torch those that have no lowering."""

    name: ClassVar[str] = "cpu_replay"
    fallback_operators: Sequence[str] = ()

    def __init__(self) -> None:
        self._inputs: Any = None

    def build(self, function: Computation, inputs: Any, capture: Capture) -> Any:
        """A second `build` keeps the input memory of the first, so that two captures can be compared."""
        if self._inputs is None:
            self._inputs = tree_map(np.ndarray.copy, inputs)
            self._input_buffers = [leaf for _, leaf in iterate_leaves(self._inputs)]
        else:
            for buffer, (_, array) in zip(self._input_buffers, iterate_leaves(inputs), strict=True):
                buffer[...] = array
        recorder = Recorder(capture)
        result = recorder.record_call(function, self._inputs)
        if not capture.obstacle:
            with torch.inference_mode(False):
                self._steps, self._memory = recorder.build_program()
            self.fallback_operators = sorted({step.name for step in self._steps if isinstance(step, TorchStep)})
            self._must_copy_outputs = not all(_is_shared_with_numpy(leaf) for _, leaf in iterate_leaves(result))
            self._outputs = result if self._must_copy_outputs else as_arrays(result)
        return as_arrays(result)

    def run(self, function: Computation, inputs: Any, arrays: Sequence[np.ndarray]) -> Any:
        for buffer, array in zip(self._input_buffers, arrays, strict=True):
            buffer[...] = array
        for step in self._steps:
            step()
        return as_arrays(self._outputs) if self._must_copy_outputs else self._outputs


def _is_shared_with_numpy(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor) or (leaf.is_cpu and leaf.dtype is not torch.bfloat16)
