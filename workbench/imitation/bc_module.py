"""The stage that clones demonstrations, alone or beside RL."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.core.checks import Count, Natural, NonNegative, validate_arguments
from workbench.core.schedules import evaluate_schedule
from workbench.core.state import Stateful, make_state_keys
from workbench.imitation.dataset import CloningDataset
from workbench.training.context import Context, Stage


class BCModule(Stage, Stateful):
    """Trains a policy on `policy.bc_loss` with an optimiser of its own. The options are those of ML-Agents.

    Call `update()`, or put it behind a learner in a run, where it follows every iteration that had an RL update.

    Args:
        policy: a `Policy`, `PPO`, `SAC` or `TD3`.
        strength: its learning rate, as a fraction of the one that the policy starts with.
        steps: the env steps over which that rate falls to 0; 0 keeps it constant. As long as the policy has taken
            no env steps, updates are counted instead.
        batch_size: steps in one gradient step; by default those of the policy's learner, or 64.
        num_epoch: passes over the demonstrations in one update.
        samples_per_update: the random steps in one pass; 0 is all of them.
        seed: by default it comes from the policy's.
    """

    state_type = "wb.BCModule"
    state_keys = make_state_keys(
        "policy",
        "demos",
        "strength",
        "steps",
        "num_epoch",
        "samples_per_update",
        "optimizer",
        "rng",
        "updates",
        "gradient_steps",
        dataset="examples",
        batch_size="_batch_size",
    )

    @validate_arguments
    def __init__(
        self,
        policy: Any,
        demos: Any,
        strength: NonNegative = 1.0,
        steps: Natural = 0,
        batch_size: Count | None = None,
        num_epoch: Count = 3,
        samples_per_update: Natural = 0,
        *,
        seed: Natural | None = None,
    ) -> None:
        self.examples = CloningDataset(policy, demos)
        self.policy, self.demos, self.strength, self.steps = policy, demos, strength, steps
        self._batch_size, self.num_epoch, self.samples_per_update = batch_size, num_epoch, samples_per_update
        self.optimizer = policy.create_optimizer(policy.policy_network)
        self.rng = policy.rng.spawn(1)[0] if seed is None else np.random.default_rng(seed)
        self.updates = self.gradient_steps = 0

    @property
    def batch_size(self) -> int:
        return self._batch_size or self.policy.learner_batch_size

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self._batch_size = size

    @property
    def current_lr(self) -> float:
        """The rate of the next update."""
        progress = (self.policy.env_step or self.updates) / self.steps if self.steps else 0
        return evaluate_schedule(self.policy.lr, 0) * self.strength * max(0, 1 - progress)

    def update(self) -> dict[str, float]:
        """Make `num_epoch` passes. Returns `bc_lr` and, unless that is 0, the means of `bc_loss` and its metrics."""
        metrics: dict[str, float] = {}
        for _ in self._iterate_epochs(metrics):
            pass
        return metrics

    def work(self, ctx: Context) -> Iterator[bool]:
        if isinstance(ctx.train_output, list) and not ctx.train_output:  # the learner is still waiting
            return
        self.policy.env_step = ctx.env_step
        metrics: dict[str, float] = {}
        yield from self._iterate_epochs(metrics)
        if metrics["bc_lr"]:
            ctx.log(**metrics)

    def _iterate_epochs(self, metrics: dict[str, float]) -> Iterator[bool]:
        examples, results, sizes = self.examples, [], []
        metrics["bc_lr"] = self.optimizer.lr = self.current_lr
        if not self.optimizer.lr:
            return
        has_no_statistics = any(normaliser.count == 0 for normaliser in self.policy.inputs.normalisers)
        if has_no_statistics or not (self.policy.updates or self.gradient_steps):  # no RL update has observed any data
            examples.update_statistics()
        total = examples.demos.steps
        samples = min(self.samples_per_update or total, total)
        units = math.ceil(examples.units * samples / total)
        # Batches of nearly equal size: a last one of a few steps would give a high-variance update.
        batch_count = min(units, max(1, round(samples / self.batch_size)))
        for _ in range(self.num_epoch):
            for unit_indices in np.array_split(self.rng.choice(examples.units, units, replace=False), batch_count):
                yield False
                steps, batch = examples.batch(unit_indices)
                results.append(self.policy.update_imitation(batch, self.optimizer))
                sizes.append(len(steps))
                examples.propagate_memory(unit_indices, batch)
                self.gradient_steps += 1
        self.updates += 1
        for name in [name for name, value in results[0].items() if isinstance(value, float)]:
            metrics[name] = sum(size * result.get(name, 0) for size, result in zip(sizes, results, strict=True)) / sum(
                sizes
            )
