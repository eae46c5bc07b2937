"""Recorded operators, and their execution on new memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.execution.recording import OperatorRecorder
from workbench.execution.tensors import detach_tensors, iterate_tensors, map_tensors

_UNDECLARED_WRITES = ("running_mean", "running_var")  # batch norm's schemas do not mark them


class Operator(NamedTuple):
    """One call of `op`, with the tensors of the recorded call. A storage's address identifies a value."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any

    def iterate_inputs(self) -> Iterator[Tensor]:
        return iterate_tensors((self.args, self.kwargs))

    def iterate_written(self) -> Iterator[Tensor]:
        """The results, and the arguments that `op` mutates."""
        yield from iterate_tensors(self.result)
        for index, argument in enumerate(self.op._schema.arguments):
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in _UNDECLARED_WRITES:
                yield from iterate_tensors(
                    self.args[index] if index < len(self.args) else self.kwargs.get(argument.name)
                )


class OperatorLog(OperatorRecorder):
    def _record_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = self._call_operator(op, args, kwargs)
        if not self._capture.obstacle:
            self._capture.entries.append(Operator(op, *detach_tensors((args, kwargs, result))))
        return result


class Interpreter:
    """Executes operators again. Their results get new storages, which later operators read in place of the old."""

    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}
        self.external_tensors: list[Tensor] = []
        """The inputs that no operator allocated, such as weights."""

    def execute_operator(self, operator: Operator) -> None:
        args, kwargs = map_tensors(self.relocate_tensor, (operator.args, operator.kwargs))
        results = iterate_tensors(operator.op(*args, **kwargs))
        input_addresses = set(map(get_address, operator.iterate_inputs()))
        for recorded, result in zip(iterate_tensors(operator.result), results, strict=True):
            if recorded.numel() and get_address(recorded) not in input_addresses:
                if not recorded.new_empty(0).set_(result.untyped_storage(), *_get_layout(recorded)).is_set_to(result):
                    raise RuntimeError(f"{operator.op} returned another layout than in the recorded call")
                self._storages[get_address(recorded)] = result.untyped_storage()

    def relocate_tensor(self, tensor: Tensor) -> Tensor:
        if (storage := self._storages.get(get_address(tensor))) is None:
            self.external_tensors.append(tensor)
            return tensor
        return tensor.new_empty(0).set_(storage, *_get_layout(tensor))


def get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _get_layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()
