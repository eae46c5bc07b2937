"""Stores the state of every node, in the model's array library and on its device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from workbench.core.batch import describe_container, list_leaves
from workbench.core.copying import choose_copy_function, copy_state
from workbench.core.support import as_array
from workbench.search.tensor_copy import CopyTable, TensorCopier

ARRAY_TYPES = (np.ndarray, torch.Tensor)
_MAX_GATHER_BYTES = 8192  # per simulation; above this, NumPy's call overhead is negligible


class ArrayStore:
    """One array or tensor of the state, for all N nodes of B trees."""

    def __init__(self, example: Any, name: str, node_count: int, batch_size: int, copy_table: CopyTable) -> None:
        if example.shape[:1] != (batch_size,):
            raise ValueError(f"Root.{name} has shape {list(example.shape)}, but there are {batch_size} rows")
        self._name, self._shape = name, tuple(example.shape)
        self.device = example.device if isinstance(example, torch.Tensor) else None
        # NumPy indexes small arrays faster, and shares a CPU tensor's memory.
        self._in_numpy = self.device is None or (example.is_cpu and example.dtype is not torch.bfloat16)
        example = self._convert_value(example)
        shape = (node_count, *self._shape)
        self._set_storage(np.empty(shape, example.dtype) if self._in_numpy else example.new_empty(shape))
        self._output_copier, self._input_copier = TensorCopier(copy_table), TensorCopier(copy_table)
        self._copy = choose_copy_function(example) if self._in_numpy and example.dtype.hasobject else None
        self._model_inputs: Any = None
        if self._in_numpy and not example.dtype.hasobject and 0 < example.nbytes <= _MAX_GATHER_BYTES:
            model_inputs = np.empty_like(self._nodes)
            if self._input_copier.configure_gather(self._nodes, model_inputs):
                self._model_inputs = unbind_rows(model_inputs, self.device)

    def get_model_input(self, simulation: int, indices: np.ndarray) -> Any:
        """Return the states for one model call, which may retain or mutate them. `indices` is [N, B]."""
        return self.gather_states(indices[simulation]) if self._model_inputs is None else self._model_inputs[simulation]

    def store_states(self, node: int, output: Any) -> None:
        if self._output_copier.try_schedule(output):
            return
        value = self._convert_value(output)
        if value.shape != self._shape:
            raise ValueError(f"Step.{self._name} has shape {list(value.shape)}, but the Root's has {list(self._shape)}")
        if value.dtype != self._nodes.dtype:
            self._promote_dtype(value.dtype)
        self._nodes[node] = value
        if self._in_numpy and node:
            self._output_copier.configure(output, self._nodes[0], self._nodes.strides[0])

    def copy_nodes(self, source: Any, indices: np.ndarray) -> None:
        """Fill the nodes from 1 on with the states of the store `source` at `indices` [K B]."""
        if source._nodes.dtype != self._nodes.dtype:
            self._promote_dtype(source._nodes.dtype)
        self._flat[self._shape[0] :][: len(indices)] = source._flat[indices]

    def gather_states(self, indices: np.ndarray) -> Any:
        """A copy of the states at `indices` [M], each node * B + row."""
        if not self._in_numpy:
            return self._flat[torch.from_numpy(indices).to(self.device)]
        states = self._flat.take(indices, 0)
        if states.dtype.hasobject:
            return np.frompyfunc(self._copy or copy_state, 1, 1)(states, out=states)
        return states if self.device is None else torch.from_numpy(states)

    def _convert_value(self, value: Any) -> Any:
        if not self._in_numpy:
            return torch.as_tensor(value)
        if type(value) is np.ndarray:
            return value
        return as_array(value)

    def _promote_dtype(self, dtype: Any) -> None:
        """Promote the storage to hold `dtype`: an integer root may have floating-point successors."""
        nodes, self._model_inputs = self._nodes, None
        self._input_copier.close()
        if not self._in_numpy:
            self._set_storage(nodes.to(torch.promote_types(nodes.dtype, dtype)))
        elif nodes.dtype.kind in "biu" and dtype.kind == "f" and self.device is not None:
            self._set_storage(nodes.astype(dtype))  # torch's promotion rule: NumPy's would give float64
        else:
            self._set_storage(nodes.astype(np.promote_types(nodes.dtype, dtype), copy=False))

    def _set_storage(self, nodes: Any) -> None:
        self._nodes, self._flat = nodes, nodes.reshape(len(nodes) * self._shape[0], *self._shape[1:])


class ContainerStore:
    """A dict, list or tuple of the state. It is rebuilt as the same type."""

    def __init__(self, example: Any, name: str, node_count: int, batch_size: int, copy_table: CopyTable) -> None:
        self._name = name
        self._keys, self._build = describe_container(example)
        self._children = [
            create_state_store(example[key], node_count, batch_size, copy_table, f"{name}[{key!r}]")
            for key in self._keys
        ]
        self._is_mapping = isinstance(example, Mapping)
        self.device: Any = next((child.device for child in self._children if child.device is not None), None)

    def store_states(self, node: int, value: Any) -> None:
        if self._is_mapping:
            has_same_structure = isinstance(value, Mapping) and value.keys() == set(self._keys)
        else:
            has_same_structure = isinstance(value, tuple | list) and len(value) == len(self._keys)
        if not has_same_structure:
            raise ValueError(f"Step.{self._name} must have the same keys as the Root's: {self._keys}")
        for key, child in zip(self._keys, self._children, strict=True):
            child.store_states(node, value[key])

    def copy_nodes(self, source: Any, indices: np.ndarray) -> None:
        for child, source_child in zip(self._children, source._children, strict=True):
            child.copy_nodes(source_child, indices)

    def gather_states(self, indices: np.ndarray) -> Any:
        return self._build([child.gather_states(indices) for child in self._children])

    def get_model_input(self, simulation: int, indices: np.ndarray) -> Any:
        return self._build([child.get_model_input(simulation, indices) for child in self._children])


class NoneStore:
    """The store for a state, or part of a state, that is None."""

    device = None

    def __init__(self, name: str) -> None:
        self._name = name

    def store_states(self, node: int, value: Any) -> None:
        if value is not None:
            raise ValueError(f"Step.{self._name} must be None, as the Root's is")

    def copy_nodes(self, source: Any, indices: np.ndarray) -> None:
        pass

    def gather_states(self, indices: np.ndarray) -> None:
        return None

    def get_model_input(self, simulation: int, indices: np.ndarray) -> None:
        return None


States = ArrayStore | ContainerStore | NoneStore


def create_state_store(
    example: Any, node_count: int, batch_size: int, copy_table: CopyTable, name: str = "state"
) -> States:
    """Allocate storage for `node_count` states like `example`, each with `batch_size` rows."""
    if isinstance(example, np.ndarray | torch.Tensor):
        return ArrayStore(example, name, node_count, batch_size, copy_table)
    if isinstance(example, Mapping | tuple | list):
        return ContainerStore(example, name, node_count, batch_size, copy_table)
    if example is None:
        return NoneStore(name)
    raise TypeError(
        f"Root.{name} must be a tensor or an array with a row for each root, not {type(example).__name__}. "
        "Other objects can go in an array of dtype object."
    )


def unbind_rows(array: np.ndarray, device: torch.device | None) -> Any:
    """Return views of the rows: tensors, created in one cheaper call, or arrays if `device` is None."""
    return array if device is None else torch.from_numpy(array).unbind()


def find_first_tensor(state: Any) -> torch.Tensor | None:
    return next(iter(list_leaves(state, torch.Tensor)), None)


def count_state_bytes(state: Any) -> int:
    """Return the host memory size of one row of `state`."""
    cpu_leaves = [leaf for leaf in list_leaves(state, ARRAY_TYPES) if getattr(leaf, "is_cpu", True)]
    return sum(leaf.nbytes // max((*leaf.shape, 1)[0], 1) for leaf in cpu_leaves)
