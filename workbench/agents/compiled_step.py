"""Replays a model's step function inside a search, with its states on the model's device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.core.batch import CONTAINER_TYPES, iterate_leaves, list_leaves, map_nested
from workbench.core.state import Transient
from workbench.core.support import as_array
from workbench.execution.dispatcher import Dispatcher, ExecutionMode
from workbench.nets.inputs import as_tensor
from workbench.search import Gaussian, Step
from workbench.search.model import StaticStep, StepFunction
from workbench.search.states import ARRAY_TYPES, find_first_tensor

_CPU = torch.device("cpu")


class DeviceState(Transient):
    """Keeps a step's state off the host. An executor exchanges only arrays, so the step updates these tensors."""

    def __init__(self) -> None:
        self._state: Any = None
        self._layout: Any = None
        self._row_count = 0

    @staticmethod
    def is_needed(device: torch.device) -> bool:
        return device.type != "cpu"

    def run_step(self, execute: Callable[[np.ndarray], Any], inputs: tuple[Any, np.ndarray]) -> tuple[Any, ...]:
        """Return the next state and the other outputs for `inputs` (state, action). `execute` calls `apply_step`."""
        state, action = inputs
        leaves = list_leaves(state, Tensor)
        layout = [(leaf.shape[1:], leaf.dtype, leaf.device) for leaf in leaves]
        if layout != self._layout or len(action) > self._row_count:
            with torch.inference_mode(False):
                self._state, self._layout, self._row_count = map_nested(torch.empty_like, state), layout, len(action)
        rows = self._get_rows(len(action))
        _copy_leaves(rows, leaves)
        return rows, *execute(action)

    def apply_step(self, step: Callable[[Any, Tensor], Sequence[Any]], action: Tensor) -> tuple[Any, ...]:
        """Replace the state with the first output of `step(state, action)`, and return the others."""
        rows = self._get_rows(len(action))
        state, *outputs = step(map_nested(Tensor.clone, rows), action)  # an output may be a view of the input
        _copy_leaves(rows, _align_leaves(rows, state))
        return tuple(outputs)

    def _get_rows(self, row_count: int) -> Any:
        return map_nested(lambda leaf: leaf[:row_count], self._state)


def _copy_leaves(target: Any, sources: Sequence[Tensor]) -> None:
    for leaf, source in zip(list_leaves(target, Tensor), sources, strict=True):
        if (source.shape, source.dtype) != (leaf.shape, leaf.dtype):
            raise ValueError(
                f"Step.state has {source.dtype} {list(source.shape)} where the Root has {leaf.dtype} {list(leaf.shape)}"
            )
        leaf.copy_(source)


def _align_leaves(example: Any, state: Any) -> tuple[Any, ...]:
    """The leaves of `state`, in the order of those of `example`."""
    expected, actual = (dict(iterate_leaves(value, (), CONTAINER_TYPES)) for value in (example, state))
    if actual.keys() != expected.keys():
        raise ValueError(f"Step.state must have the same keys as the Root's: {list(expected)}, not {list(actual)}")
    return tuple(actual[path] for path, leaf in expected.items() if leaf is not None)


def _replace_leaves(example: Any, leaves: Any) -> Any:
    iterator = iter(leaves)
    return map_nested(lambda _: next(iterator), example)


class _Owner(nn.Module):
    tape = compile = True  # type: ignore[assignment]
    device = _CPU

    def list_uncalled_attributes(self, mode: ExecutionMode) -> tuple[str, ...]:
        return ()


class CompiledStep(StaticStep):
    """The result of `compile_step`. Each call overwrites the arrays that the previous one returned."""

    def __init__(self, step: StepFunction) -> None:
        self._step, self._owner, self._dispatcher, self._device_state = step, _Owner(), Dispatcher(), DeviceState()
        self._outputs: Any = None
        self._replay: Any = None

    def __call__(self, state: Any, action: Any) -> Step:
        tensor = find_first_tensor(state)
        vars(self._owner)["device"], self._replay = _CPU if tensor is None else tensor.device, None
        if tensor is not None and DeviceState.is_needed(tensor.device):
            execute = partial(self._execute, self._call_in_place, "step")
            return _create_step(*self._device_state.run_step(execute, (state, as_array(action))))
        structure = map_nested(lambda _: 0, state)
        arrays = tuple(map(as_array, (*list_leaves(state, ARRAY_TYPES), action)))
        function, key = partial(self._call_on_arrays, structure), repr(structure)
        outputs = self._execute(function, key, arrays)
        if outputs is not self._outputs:
            leaves, *fields = map_nested(
                lambda leaf: torch.from_numpy(leaf) if type(leaf) is np.ndarray else leaf, outputs
            )
            self._outputs, self._step_output = outputs, _create_step(_replace_leaves(structure, leaves), *fields)
        elif [leaf.dtype for leaf in outputs[0]] == [array.dtype for array in arrays[:-1]]:
            # Only a replay returns the same arrays again, and its next inputs will have these dtypes too.
            self._replay = partial(self._dispatcher.choices[key].executor.run, function, arrays)
        return self._step_output

    def begin_search(self) -> StepFunction:
        """A replayed step has no side effects, so the dispatcher's guards are checked only at the start of a search."""
        self._replay = None
        return self._continue_search

    def _continue_search(self, state: Any, action: np.ndarray) -> Step:
        if self._replay is None:
            return self(state, action)
        self._replay((state, action) if type(state) is np.ndarray else (*list_leaves(state, np.ndarray), action))
        return self._step_output

    def _execute(self, function: Callable[[Any], Any], key: str, inputs: Any) -> Any:
        return self._dispatcher.run(self._owner, function, inputs, key, ExecutionMode.ACT)

    def _call_on_arrays(self, structure: Any, arrays: tuple[np.ndarray, ...]) -> tuple[Any, ...]:
        *leaves, action = (torch.from_numpy(array) for array in arrays)
        state, *fields = self._call_step(_replace_leaves(structure, leaves), action)
        return _align_leaves(structure, state), *fields

    def _call_in_place(self, action: np.ndarray) -> tuple[Any, ...]:
        return self._device_state.apply_step(self._call_step, as_tensor(action, self._owner.device))

    def _call_step(self, state: Any, action: Tensor) -> tuple[Any, ...]:
        """The fields of the `Step`. The kernel copies float32 outputs by address."""
        with torch.no_grad():
            step_output = self._step(state, action)
        if not isinstance(step_output, Step):
            raise TypeError(f"step must return a wb.Step, not {type(step_output).__name__}")
        state, *fields = step_output
        return state, *(field.float() if isinstance(field, Tensor) else field for field in fields)


def _create_step(state: Any, reward: Any, discount: Any, prior: Any, *fields: Any) -> Step:
    return Step(state, reward, discount, Gaussian(*prior) if isinstance(prior, tuple) else prior, *fields)


def compile_step(step: StepFunction) -> CompiledStep:
    """Return a `step` for `mcts` that replays the torch operators of `step`, as `compile=True` does for an agent.

    It follows changes to the weights and to the variables that `step` reads. Code that cannot be replayed, such as a
    branch on a tensor, runs eagerly with a warning.
    """
    if not callable(step):
        raise TypeError(f"compile_step takes a function (state, action) -> wb.Step, not {step!r:.60}")
    return step if isinstance(step, CompiledStep) else CompiledStep(step)
