"""What all stages that update an agent share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from workbench.agents import Agent
from workbench.agents.computing import compute_mean
from workbench.core.state import Stateful, make_state_keys
from workbench.training.context import Context, Stage


class Trainer(Stateful):
    """Calls `agent.update(ctx.train_data)`, if there is any data. The agent may return one result or a list."""

    state_type = "wb.Trainer"
    state_keys = make_state_keys("agent")

    def __init__(self, agent: Any) -> None:
        self.agent = agent

    def __call__(self, ctx: Context) -> None:
        if ctx.train_data is None:
            return
        if hasattr(self.agent, "env_step"):
            self.agent.env_step = ctx.env_step or ctx.train_iter  # without env steps, schedules count updates
        ctx.train_output = self.agent.update(ctx.train_data)
        for result in _as_list(ctx.train_output):
            ctx.train_iter += 1
            ctx.history.tables["updates"].append(ctx.env_step, get_scalar_metrics(result))


class Learner(Stage, Stateful):
    state_keys = make_state_keys("agent", "buffer", batch_size="_batch_size")
    reward_mixer: Any = None
    """A `RewardMixer`, which replaces the rewards that are read from the buffer."""

    def __init__(self, agent: Any, buffer: Any) -> None:
        self.agent, self.buffer = agent, buffer

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._batch_size = size
        if isinstance(self.agent, Agent):
            self.agent.learner_batch_size = size

    def _train_on_batch(self, ctx: Context, batch: Any, outputs: list[Any]) -> None:
        ctx.train_data = batch
        Trainer(self.agent)(ctx)
        outputs += _as_list(ctx.train_output)
        ctx.train_output = outputs


def _as_list(output: Any) -> Sequence[Any]:
    return output if isinstance(output, list | tuple) else [output]


def get_scalar_metrics(result: Any) -> dict[str, float]:
    """The mean of each numeric entry of an update's result. For `td_error`, it is the mean absolute value."""
    row = {}
    for name, value in result.items() if isinstance(result, dict | Mapping) else ():
        if type(value) is not float:
            if isinstance(value, torch.Tensor):
                value = value.numpy(force=True)
            if not (isinstance(value, Real) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")):
                continue
            value = compute_mean(abs(value) if name == "td_error" else value)
        row[name] = value
    return row
