"""The part of an agent that sends its computations to an executor."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.agents.config import Metrics
from workbench.agents.configured import ConfiguredModule
from workbench.agents.gradient_step import take_gradient_step
from workbench.agents.network_modes import call_in_mode
from workbench.agents.recall import execute_recurrent_step
from workbench.core.batch import tree_map
from workbench.core.checks import NonFiniteError, find_non_finite_field
from workbench.execution.dispatcher import Dispatcher, ExecutionMode
from workbench.execution.tensors import as_arrays
from workbench.nets.inputs import Inputs, as_tensor
from workbench.nets.optimizers import Optimizer
from workbench.nets.recurrent import RecurrentInput


class ComputingModule(ConfiguredModule):
    """Runs inference and gradient steps on its device, in the right training mode."""

    inputs: Inputs
    lr: Any
    optimizer: Optimizer
    max_grad_norm: float | None
    compile: bool  # type: ignore[assignment]  # hides Module.compile, which needs a forward
    bf16: bool

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.dispatcher = Dispatcher()
        self.rng = np.random.default_rng(self.config.seed)
        """The source of all of the agent's randomness."""
        self.updates = 0
        self.tape = True
        """With False, every computation runs eagerly."""

    def get_scalar(self, name: str) -> Tensor:
        """`get_value` as a 0-d tensor for a `train_step` or a loss, which is then not compiled anew when it changes."""
        return self.dispatcher.get_scalar(name, self.get_value, self.device)

    def noise(self, *shape: int) -> Tensor:
        """Standard normal values from the agent's generator, on its device."""
        return self.dispatcher.sample_normal(lambda: self.rng, shape, self.device)

    def run_inference(self, network: Callable[..., Any], obs: Any, *more_inputs: np.ndarray) -> Any:
        """The outputs of `network`, in evaluation mode, as NumPy arrays, for raw observations [B, ...]."""

        def forward(inputs: tuple[Any, ...]) -> Any:
            with torch.no_grad():
                return network(self.inputs(inputs[0], self.device), *(as_tensor(x, self.device) for x in inputs[1:]))

        key = id(network) if isinstance(network, nn.Module) else network
        if type(obs) is RecurrentInput and obs.present is None:
            arrays = execute_recurrent_step(
                self.execute, forward, (obs, *more_inputs), self.device, key, ExecutionMode.ACT
            )
        else:
            arrays = self.execute(forward, (obs, *more_inputs), key, ExecutionMode.ACT)
        arrays = tree_map(np.ndarray.copy, arrays)
        for array in arrays if type(arrays) is tuple else (arrays,):
            if not math.isfinite(np.add.reduce(array, None)):
                row = np.isfinite(array.reshape(len(array), -1)).all(1).argmin()
                raise NonFiniteError(f"The network's output is not finite in row {row}, at env step {self.env_step:,}")
        return arrays

    def apply_gradients(
        self, result: Any, optimizer: Optimizer | None = None, name: str = "loss", extra: Tensor | None = None
    ) -> Metrics:
        """Step `optimizer` (by default `self.optimizer`) with clipping, unless the loss or its gradient is not finite.

        Args:
            result: a loss, or `(loss, metrics)`.
            name: of the loss in the returned metrics, which also have its gradient's norm.
            extra: a term that is minimised too, but not reported.
        """
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            is_tensor = isinstance(loss, Tensor)
            actual = f"shape {list(loss.shape)}, requires_grad={loss.requires_grad}" if is_tensor else loss
            raise ValueError(f"{name} must be one number with a gradient, but the function returned {actual}")
        value, objective = loss.detach(), loss if extra is None else loss + extra
        norm = take_gradient_step(self, value, objective, self.optimizer if optimizer is None else optimizer, name)
        return {name: value, f"{name.removesuffix('loss')}grad_norm": norm, **metrics}

    def execute_update(self, function: Callable[[Any], Metrics], batch: Any, key: Hashable) -> Metrics:
        """`execute` in training mode, with the mean of each metric except `td_error`."""
        try:
            metrics = self.execute(function, batch, key, ExecutionMode.LEARN)
        except NonFiniteError as error:
            field = find_non_finite_field(as_arrays(batch), "batch")
            raise NonFiniteError(
                f"{error} at env step {self.env_step:,} (update {self.updates + 1:,})"
                f"{f', because {field} is not finite' if field else ''}. It has not reached the weights."
            ) from None
        if not isinstance(metrics, Mapping):
            raise TypeError(f"train_step must return a dict of metrics, but it returned {metrics!r:.80}")
        return {key: np.array(value) if key == "td_error" else compute_mean(value) for key, value in metrics.items()}

    def execute(self, function: Callable[[Any], Any], inputs: Any, key: Hashable, mode: ExecutionMode) -> Any:
        """`function(inputs)` as NumPy arrays that the next call may overwrite. `key` identifies `function`."""
        is_training = mode is ExecutionMode.LEARN

        def run_in_mode(inputs: Any) -> Any:
            if not self.bf16:
                return call_in_mode(self, is_training, function, inputs)
            # Without its cache, since weights change inside; and off for acting, even from inside a loss.
            with torch.autocast(self.device.type, torch.bfloat16, enabled=is_training, cache_enabled=False):
                return call_in_mode(self, is_training, function, inputs)

        # Known in advance, since an attempted capture rounds differently and would make a resume inexact.
        eager_reason = "it steps an optimiser of torch.optim" if is_training and self._has_torch_optimizer else ""
        return self.dispatcher.run(self, run_in_mode, inputs, key, mode, eager_reason)

    def list_uncalled_attributes(self, mode: ExecutionMode) -> list[str]:
        """For the dispatcher: schedules are evaluated outside a computation, and acting calls no loss."""
        return [*self.tunable, *(self.loss_names if mode is ExecutionMode.ACT else ())]


def compute_mean(value: Any) -> float:
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "b":  # a sum would convert each element
            return int(np.count_nonzero(value)) / value.size
        return float(np.add.reduce(value, None)) / value.size if value.ndim else float(value)
    return float(np.mean(value) if isinstance(value, list | tuple) else value)
