"""The operators and constants of a capture. User code is replayed after two consecutive traces match."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from workbench.execution.guards.call_log import CallLog
from workbench.execution.tensors import iterate_tensors


class _ExternalStorage(NamedTuple):
    """Memory that no recorded operator allocated: weights, inputs, or values computed in Python."""

    address: int
    digest: int


class Trace(CallLog):
    """Also logs the operators and their constants, for comparison with the `previous` capture."""

    def __init__(self, previous: Trace | None) -> None:
        super().__init__()
        self.is_confirmed = False
        self._previous = previous
        self._operators: list[Any] = []
        self._external_storages: list[_ExternalStorage] = []
        self._known_addresses: set[int] = set()
        self._written_addresses: set[int] = set()
        self._rng_states, self._is_rng_modified = _get_rng_states(), False

    def on_host_write(self, array: np.ndarray) -> None:
        self._known_addresses.add(array.ctypes.data)

    def on_operator_start(self, op: Any, args: Any, kwargs: Any) -> None:
        self._operators.append((op, _describe_layout((args, kwargs))))
        for storage in (tensor.untyped_storage() for tensor in iterate_tensors((args, kwargs))):
            if (address := storage.data_ptr()) not in self._known_addresses:
                self._known_addresses.add(address)
                is_readable = storage.device.type == "cpu" and storage.nbytes()
                values = (ctypes.c_char * storage.nbytes()).from_address(address) if is_readable else b""
                self._external_storages.append(_ExternalStorage(address, xxhash.xxh3_64_intdigest(values)))
        if op._schema.is_mutable and op._schema.returns and "out" not in kwargs:
            self._written_addresses.update(tensor.untyped_storage().data_ptr() for tensor in iterate_tensors(args[0]))
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._is_rng_modified |= _get_rng_states() != self._rng_states

    def on_operator_end(self, op: Any, result: Any) -> None:
        if op.is_view:
            self._operators.append((op, _describe_layout(result)))
        elif not op._schema.is_mutable:
            self._known_addresses.update(tensor.untyped_storage().data_ptr() for tensor in iterate_tensors(result))
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._rng_states = _get_rng_states()

    def compare_with_previous(self, result: Any) -> str:
        """Complete the trace with `result`. Returns why the call cannot be replayed, if so."""
        self._operators.append(_describe_layout(result))
        if self._is_rng_modified or _get_rng_states() != self._rng_states:
            return "seeds or restores torch's random generator"
        if (previous := self._previous) is None:
            return ""
        pairs = zip(previous._external_storages, self._external_storages, strict=False)
        reallocated = [(before, after) for before, after in pairs if before.address != after.address]
        has_new_values = any(before.digest != after.digest for before, after in reallocated)
        if has_new_values or self._operators != previous._operators:
            # The first call may differ because of one-time setup.
            return "does something else at each call, as by computing values with NumPy" if previous._previous else ""
        self.is_confirmed = True
        is_written = any(after.address in self._written_addresses for _, after in reallocated)
        return "writes into a new NumPy array" if is_written else ""


def _describe_layout(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    if isinstance(value, np.ndarray):
        return value.shape, value.strides, value.dtype
    if isinstance(value, list | tuple) or hasattr(value, "values"):
        return [_describe_layout(part) for part in (value if isinstance(value, list | tuple) else value.values())]
    return None if isinstance(value, torch.Generator) else repr(value)


def _get_rng_states() -> list[bytes]:
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return [state.numpy().tobytes() for state in states]
