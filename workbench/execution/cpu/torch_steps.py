"""Operators without a lowering, which a replay sends to torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.execution.tensors import detach_tensors, iterate_tensors

_aten = torch.ops.aten
_WITH_OUT = (_aten.mm.default, _aten.bmm.default, _aten.addmm.default, _aten.baddbmm.default)


class TorchStep:
    """Calls `op` again, and leaves what it returns in the memory of the first `result`."""

    def __init__(self, op: Any, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.name = op.overloadpacket.__name__
        self._op, self._args = op, detach_tensors(args)
        self._kwargs = {key: detach_tensors(value) for key, value in kwargs.items()}
        inputs, outputs = list(iterate_tensors((args, kwargs))), [tensor.detach() for tensor in iterate_tensors(result)]
        input_addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        self._new_outputs = [
            (index, output)
            for index, output in enumerate(outputs)
            if output.untyped_storage().data_ptr() not in input_addresses
        ]
        self.size = max((tensor.numel() for tensor in (*inputs, *outputs)), default=0)
        if op in _WITH_OUT:
            self._op, self._kwargs, self._new_outputs = op.overloadpacket.out, self._kwargs | {"out": outputs[0]}, []
        elif op is _aten._to_copy.default:
            self._op, self._args, self._kwargs, self._new_outputs = Tensor.copy_, (outputs[0], *self._args), {}, []

    def __call__(self) -> None:
        result = self._op(*self._args, **self._kwargs)
        if self._new_outputs:
            outputs = list(iterate_tensors(result))
            for index, target in self._new_outputs:
                target.copy_(outputs[index])
