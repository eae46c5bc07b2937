"""Executes each torch operator of one call, and records it as instructions or as a step that calls torch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from workbench.execution.cpu.interpreter import run_instructions
from workbench.execution.cpu.lowering import has_rule, lower_operator
from workbench.execution.cpu.program import Program, encode_instructions
from workbench.execution.cpu.symbolic import IRBuilder, NotLowerableError
from workbench.execution.cpu.torch_steps import TorchStep
from workbench.execution.executor import Capture, Step
from workbench.execution.recording import OperatorRecorder
from workbench.execution.tensors import iterate_tensors, map_tensors
from workbench.nets.layout import has_repeated_elements

_TORCH_GRAIN_SIZE = 32_768  # elements. Its threads and the interpreter's would spin against each other.
_aten = torch.ops.aten


class Recorder(OperatorRecorder):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._builder = IRBuilder()
        self._input_storages: dict[int, torch.UntypedStorage] = {}

    def _record_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        input_storages = {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in iterate_tensors((args, kwargs))
        }
        self._input_storages |= input_storages
        is_lowerable = has_rule(op) and ("out" not in kwargs or _is_flat_cat(op, args, kwargs["out"]))
        if is_lowerable and op._schema.is_mutable and _is_valid_in_place(op, args, kwargs):
            result = kwargs.get("out", args[0]) if op._schema.returns else None
            if self._try_lowering(op, result, args, kwargs):
                return result
        # Batch norm updates its running statistics, though its schema does not declare that. Only the replay may.
        has_side_effect = op is _aten.native_batch_norm.default
        result = self._call_operator(op, _clone_running_statistics(args) if has_side_effect else args, kwargs)
        if not self._capture.obstacle:
            self._builder.allocations += [
                tensor.untyped_storage()
                for tensor in iterate_tensors(result)
                if tensor.untyped_storage().data_ptr() not in input_storages
            ]
            if not (is_lowerable and not op._schema.is_mutable and self._try_lowering(op, result, args, kwargs)):
                self._capture.entries.append(step := TorchStep(op, result, args, kwargs))
                if has_side_effect:
                    step()
        return result

    def _try_lowering(self, op: Any, result: Any, args: Any, kwargs: Any) -> bool:
        instructions = self._builder.instructions = []
        try:
            lower_operator(self._builder, op, result, args, kwargs)
        except NotLowerableError:
            return False
        # The first call runs in the interpreter too, so results do not depend on when it was recorded.
        rows = encode_instructions(instructions)
        run_instructions(rows.ctypes.data, len(rows))
        self._capture.entries += instructions
        return True

    def build_program(self) -> tuple[list[Step], Any]:
        """The steps of a replay, and the memory that must stay alive for them."""
        builder = self._builder
        allocations = {
            storage.data_ptr(): (storage.nbytes(), StorageWeakRef(storage)) for storage in builder.allocations
        }
        live_storages = [storage for address, storage in self._input_storages.items() if address not in allocations]
        builder.allocations, self._input_storages = [], {}
        # Only instructions refer to an expired storage, so it may be relocated.
        private_blocks = [(address, size) for address, (size, weak) in allocations.items() if size and weak.expired()]
        live_storages += [
            torch.UntypedStorage._new_with_weak_ptr(weak.cdata)
            for _, weak in allocations.values()
            if not weak.expired()
        ]
        entries, self._capture.entries = self._capture.entries, []
        is_threaded = not any(isinstance(step, TorchStep) and step.size >= _TORCH_GRAIN_SIZE for step in entries)
        program = Program(entries, private_blocks, is_threaded)
        return program.steps, (program, live_storages, builder.constants)


def _clone_running_statistics(args: Any) -> tuple[Any, ...]:
    return *args[:3], *map_tensors(Tensor.clone, args[3:5]), *args[5:]


def _is_valid_in_place(op: Any, args: Any, kwargs: Any) -> bool:
    """An in-place operation is lowered without torch running it, so torch checks its arguments on a copy."""
    if not isinstance(target := args[0], Tensor):
        return True
    op(target.clone(), *args[1:], **kwargs)
    address = target.untyped_storage().data_ptr()
    is_aliased = any(tensor.untyped_storage().data_ptr() == address for tensor in iterate_tensors(args[1:]))
    return not is_aliased and not has_repeated_elements(target)


def _is_flat_cat(op: Any, args: Any, out: Tensor) -> bool:
    """As the optimiser gathers a gradient. Any other `out` might have to be resized."""
    return op is _aten.cat.out and args[0][0].ndim == 1 and out.shape == (sum(map(len, args[0])),)
