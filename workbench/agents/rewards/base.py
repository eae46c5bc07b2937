"""What the built-in reward signals share."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict
from pydantic.dataclasses import dataclass
from torch import Tensor

from workbench.agents.base import Agent
from workbench.agents.config import Metrics
from workbench.core.batch import Batch
from workbench.core.checks import Count, NonNegative, Positive, Widths
from workbench.core.schedules import Cosine, Linear
from workbench.execution.dispatcher import ExecutionMode

RECORD_CONFIG = ConfigDict(extra="forbid", arbitrary_types_allowed=True, defer_build=True)


@dataclass(frozen=True, kw_only=True, repr=False, config=RECORD_CONFIG)
class RewardSignal:
    strength: NonNegative | Linear | Cosine = 1.0
    """The factor of its reward in the sum that the agent learns from."""
    hidden: Widths = (64, 64)
    lr: Positive = 1e-3
    normalize: bool = True
    """Standardise `Box` vectors by running statistics."""
    update_every: Count = 1
    """Updates of the agent for each of the signal's."""

    def get_model_class(self) -> type[RewardModel]:
        raise NotImplementedError

    def __repr__(self) -> str:
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        changed = [f"{field.name}={value!r}" for field, value in values.items() if value != field.default]
        return f"{type(self).__name__}({', '.join(changed)})"


class RewardModel(Agent):
    """A signal's networks. As an `Agent` it has executors, input statistics and checkpoints; it never acts."""

    unsaved = (*Agent.unsaved, "signal")

    def __init__(self, signal: Any, agent: Agent, seed: int) -> None:
        self.signal = signal
        settings = {name: getattr(signal, name) for name in ("hidden", "lr", "normalize")}
        settings |= {"stack": agent.stack, "device": agent.device, "compile": agent.compile, "seed": seed}
        super().__init__(agent.observation_space, agent.action_space, **settings)

    def compute_score(self, batch: Batch) -> Tensor:
        """[B], for a prepared batch: the network's output that `compute_reward` converts."""
        raise NotImplementedError

    def compute_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        raise NotImplementedError

    def train_step(self, batch: Batch) -> Metrics:
        return self.apply_gradients(self.compute_loss(batch))

    def compute_reward(self, batch: Batch) -> np.ndarray:
        """[B], for transitions as NumPy arrays. It changes no state."""
        raise NotImplementedError

    def predict_score(self, batch: Batch) -> np.ndarray:
        """`compute_score` for transitions as NumPy arrays."""

        def score(fields: Batch) -> Tensor:
            with torch.no_grad():
                return self.compute_score(self.prepare_batch(fields))

        return self.execute(score, self.select_fields(batch), "compute_score", ExecutionMode.ACT).copy()

    def update(self, batch: Batch) -> Metrics:
        return super().update(self.select_fields(batch))

    def select_fields(self, batch: Batch) -> Batch:
        return Batch.wrap({name: batch[name] for name in ("obs", "action", "next_obs")})
