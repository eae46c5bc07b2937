"""Copies between a model's CPU tensors and the search's arrays, inside the kernel and by address.

Converting between a tensor and an array costs as much as a layer of a small network. So the first tensor of each field
is fully validated, and for later tensors with the same layout only the address is recorded. Other values are copied
immediately by NumPy.
"""

from typing import Any

import numpy as np
import torch

from workbench.core.addresses import copy_bytes
from workbench.core.jit import helper

_MAX_COPIES = 16
_SOURCE, _SOURCE_STRIDE, _TARGET, _TARGET_STRIDE, _NODE_STRIDE, _BYTES, _IS_GATHER = range(_COLUMNS := 7)
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("float32", "float64", "int64", "int32", "int8", "uint8")}


class CopyTable:
    def __init__(self) -> None:
        self.copies = np.zeros((_MAX_COPIES, _COLUMNS), np.int64)
        self.cells = self.copies.reshape(-1).data
        self.count = 0
        self.is_complete = False
        """Cleared by each field that `TensorCopier.try_schedule` refuses."""


class TensorCopier:
    """Copies one field into a target [B, ...] or, for a state, [N, B, ...]. The target must outlive it."""

    def __init__(self, copy_table: CopyTable) -> None:
        self._is_enabled = copy_table.count < _MAX_COPIES
        self._table, self._cells, self._offset = copy_table, copy_table.cells, copy_table.count * _COLUMNS
        self._layout: Any = None
        self._source_tensor: Any = None  # keeps the memory behind an address from being freed
        copy_table.count += 1

    def try_schedule(self, field: Any) -> bool:
        """Schedule `field` to be copied by the next kernel call. Return False if its layout does not allow that."""
        if type(field) is torch.Tensor and (field.shape, field.stride(), field.dtype, field.is_cpu) == self._layout:
            # A zero tensor or freed storage has no address, and a negated view stores the unnegated values.
            address = 0 if field.is_neg() else field.data_ptr()
            self._source_tensor, self._cells[self._offset] = field, address
            if address:
                return True
        self._table.is_complete = False
        return False

    def configure(self, field: Any, target: np.ndarray, node_stride: int = 0) -> None:
        """Accept tensors with the layout of `field`, if its rows are contiguous and have the dtype of `target`."""
        self._layout = None
        if not self._is_enabled or type(field) is not torch.Tensor or not field.is_cpu or field.shape != target.shape:
            return
        if field.dtype is not _DTYPES.get(target.dtype):
            return
        strides, count = field.stride(), 1
        for axis in range(target.ndim - 1, 0, -1):
            if strides[axis] != count and target.shape[axis] != 1:
                return
            count *= target.shape[axis]
        self._layout, size = (target.shape, strides, field.dtype, True), target.itemsize
        self._write_columns(
            _SOURCE_STRIDE, strides[0] * size, target.ctypes.data, target.strides[0], node_stride, count * size
        )

    def configure_gather(self, store: np.ndarray, model_inputs: np.ndarray) -> bool:
        """Gather each simulation's states from `store` into `model_inputs` [N, B, ...]. Return whether enabled."""
        if self._is_enabled:
            size = store.nbytes // (len(store) * store.shape[1])
            self._write_columns(
                _SOURCE, store.ctypes.data, size, model_inputs.ctypes.data, size, size * store.shape[1], size, 1
            )
        return self._is_enabled

    def close(self) -> None:
        self._layout = None
        if self._is_enabled:
            self._cells[self._offset] = 0

    def _write_columns(self, column: int, *values: int) -> None:
        for index, value in enumerate(values, self._offset + column):
            self._cells[index] = value


@helper
def copy_outputs(copies: np.ndarray, batch_size: int, node: int, is_static: int) -> None:
    for index in range(len(copies)):
        if copies[index, _SOURCE] and not copies[index, _IS_GATHER]:
            for row in range(batch_size):
                _copy_row(copies, index, node, row, row)
            if not is_static:
                copies[index, _SOURCE] = 0


@helper
def gather_inputs(copies: np.ndarray, plan: np.ndarray, node: int) -> None:
    for index in range(len(copies)):
        if copies[index, _SOURCE] and copies[index, _IS_GATHER]:
            for row in range(plan.shape[2]):
                _copy_row(copies, index, node, row, plan[2, node, row])


@helper
def _copy_row(copies: np.ndarray, index: int, node: int, row: int, source_row: int) -> None:
    target = copies[index, _TARGET] + node * copies[index, _NODE_STRIDE] + row * copies[index, _TARGET_STRIDE]
    copy_bytes(target, copies[index, _SOURCE] + source_row * copies[index, _SOURCE_STRIDE], copies[index, _BYTES])
