"""Behavioural cloning (Pomerleau 1991), for any agent with a policy network."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from workbench.agents.base import Agent
from workbench.agents.config import (
    Loss,
    Metrics,
)
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.core.batch import Batch
from workbench.execution.dispatcher import ExecutionMode
from workbench.nets.distributions import compute_branch_log_probs, gather_log_probs
from workbench.nets.inputs import as_tensor
from workbench.nets.optimizers import Optimizer


def bc_loss(agent: Imitator, batch: Batch) -> Tensor:
    """-log π(a|s), averaged over the branches, plus the mean (μ(s) - a)² on the env's scale.

    `batch` has `obs`, `action.discrete` [B, K], `action.continuous` [B, C] in [-1, 1] and, if recorded, `mask`.
    """
    actions, terms = agent.actions, []
    outputs, split = agent.compute_policy_outputs(batch.obs), sum(actions.branches)
    if split:
        log_probs = compute_branch_log_probs(
            outputs[:, :split] if actions.size else outputs, actions.branches, batch.get("mask")
        )
        terms += [-chosen.mean() / len(log_probs) for chosen in gather_log_probs(log_probs, batch.action.discrete)]
    if actions.size:
        mean, target = outputs[:, split:] if split else outputs, batch.action.continuous
        error = (mean - target) * as_tensor(actions.half_range, agent.device)
        if actions.bounded:  # the env clips, so going beyond a bound that the expert reached is no error
            error = error.masked_fill(torch.logical_and(target.abs() >= 1, mean * target > 1), 0)
        terms.append(error.square().mean())
    return sum(terms[1:], terms[0])


def squash_values(outputs: np.ndarray, count: int) -> np.ndarray:
    """`outputs` [..., Σ branches + C], after a tanh in place on the last `count` of each row."""
    values = outputs[..., outputs.shape[-1] - count :]
    np.tanh(values, out=values)
    return outputs


class Imitator(Agent):
    """An agent that a `BCModule` can train. Subclasses provide `policy_network` and `compute_policy_outputs`."""

    loss_names: ClassVar[tuple[str, ...]] = ("bc_loss",)
    bc_loss: Loss = staticmethod(bc_loss)
    action_chunk = 1
    """The consecutive actions that `bc_loss` gets for each observation, as adjacent rows."""

    @property
    def policy_network(self) -> nn.Module:
        raise NotImplementedError

    def compute_policy_outputs(self, obs: Any) -> Tensor:
        """[B, Σ branches + C]: each branch's logits, then the greedy values in [-1, 1], for `obs` from `inputs`."""
        raise NotImplementedError

    def update_imitation(self, batch: Batch, optimizer: Optimizer) -> Metrics:
        """One step of `optimizer` on `bc_loss`. It does not count among the agent's own `updates`."""

        def train(batch: Batch) -> Metrics:
            return self.apply_gradients(self.bc_loss(self, self._prepare_examples(batch)), optimizer, "bc_loss")

        return self.execute_update(train, batch, optimizer)

    def measure_bc_loss(self, batch: Batch) -> float:
        """`bc_loss`, without learning."""

        def measure(batch: Batch) -> Tensor:
            with torch.no_grad():
                result = self.bc_loss(self, self._prepare_examples(batch))
            return result[0] if isinstance(result, tuple) else result

        return float(self.execute(measure, batch, "measure_bc_loss", ExecutionMode.MEASURE))

    def _prepare_examples(self, batch: Batch) -> Batch:
        batch = batch.to(self.device)
        return Batch(batch, obs=self.inputs(batch.obs, self.device))

    def decode_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> Any:
        """The actions that `compute_policy_outputs` stand for."""
        split = sum(self.actions.branches)
        choices = self.actions.select_best(outputs[:, :split], mask) if split else None
        return self.actions.decode_actions(choices, outputs[:, split:] if self.actions.size else None)

    def explain_policy(self, outputs: np.ndarray, mask: np.ndarray | None, std: Any) -> list[PolicyDiagnostic]:
        actions, readings, split = self.actions, [], sum(self.actions.branches)
        legal = np.ones((len(outputs), split), bool) if mask is None else mask
        branches = compute_branch_log_probs(
            torch.from_numpy(outputs[:, :split]), actions.branches, torch.from_numpy(legal)
        )
        for index, (log_probs, allowed) in enumerate(zip(branches, actions.split(legal), strict=False)):
            title = "Probabilities" if len(actions.branches) == 1 else f"Probabilities, branch {index}"
            labels = [str(actions.starts[index] + choice) for choice in range(actions.branches[index])]
            readings.append(
                PolicyDiagnostic(title, labels, np.where(allowed, log_probs.exp().numpy(), np.nan), None, (0, 1))
            )
        if actions.size:
            mean, std = outputs[:, split:] * actions.half_range + actions.centre, std * actions.half_range
            limits = (actions.centre - actions.half_range, actions.centre + actions.half_range)
            spread = np.stack((mean - std, mean + std), -1)
            readings.append(
                PolicyDiagnostic("Action", actions.names, mean, spread, limits if actions.bounded else None)
            )
        return readings
