"""The state of a policy between the steps of an episode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from workbench.core.batch import iterate_leaves
from workbench.core.state import make_state_keys
from workbench.envs.frames import FrameStack
from workbench.nets.inputs import as_tensor
from workbench.nets.recurrent import RecurrentInput


class PolicyState:
    """The recent frames and the LSTM's memory, for each of n envs. Each caller of an agent has its own."""

    state_keys = make_state_keys("frames", "memory_size", "memory")

    def __init__(self, stack: int, memory_size: int) -> None:
        self.frames, self.memory_size = FrameStack(stack), memory_size
        self.memory: np.ndarray | None = None
        """[n, memory_size], which the network updates in place when it acts."""

    @staticmethod
    def of(agent: Any) -> PolicyState:
        memory_size = getattr(agent, "acting_memory_size", 0) or getattr(agent, "memory_size", 0)
        return PolicyState(getattr(agent, "stack", 1), memory_size)

    def push(self, obs: Any, reset_indices: Sequence[int]) -> Any:
        """What the agent acts on, given the newest observations [n, ...]. The envs in `reset_indices` are reset."""
        self.frames.push(obs, reset_indices)
        if self.memory_size:
            if self.memory is None:
                self.memory = np.zeros((len(next(iterate_leaves(obs))[1]), self.memory_size), np.float32)
            self.memory[list(reset_indices)] = 0
        return self.current(obs)

    def current(self, obs: Any) -> Any:
        """What the last `push`, of these observations, returned."""
        stacked = self.frames.current(obs)
        return stacked if self.memory is None else RecurrentInput(stacked, self.memory.copy(), after=self.memory)


def execute_recurrent_step(
    execute: Callable[..., Any], forward: Callable[[Any], Any], inputs: Any, device: torch.device, *options: Any
) -> Any:
    """`execute(forward, inputs, *options)`, where the first of `inputs` is a one-step `RecurrentInput`.

    Its memory is passed as an array and returned as a result, so that the computation can be captured.
    """

    def forward_with_memory(arrays: tuple[Any, ...]) -> Any:
        after = (memory := as_tensor(arrays[1], device)).clone()
        return forward((RecurrentInput(arrays[0], memory, after=after), *arrays[2:])), after

    step, *more_inputs = inputs
    outputs, after = execute(forward_with_memory, (step.obs, step.memory, *more_inputs), *options)
    if step.after is not None:
        step.after[...] = after
    return outputs
