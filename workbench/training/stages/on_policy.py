"""The learner that trains on each rollout once it is collected."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

import numpy as np

from workbench.core.batch import split_evenly
from workbench.core.checks import Count, Positive, validate_arguments
from workbench.core.schedules import evaluate_schedule
from workbench.core.state import make_state_keys
from workbench.core.tunable import BatchSize, Discount, Tunable, TunableFraction
from workbench.nets.recurrent import Sequences
from workbench.replay import ReplayBuffer
from workbench.training.context import Context
from workbench.training.stages.learners import Learner

_KL_MARGIN = 1.5
EpochCount = Annotated[Count, Tunable(1, 30)]


class OnPolicyLearner(Learner):
    """Trains for `epochs` passes over the steps added since it last trained, once there are `batch_size` of them.

    The agent needs `prepare(rollout, successor, gae_lambda)`, whose rows are then passed to `update` in minibatches.
    With `target_kl`, the passes end at the first update whose metric `kl` exceeds 1.5 times it.
    """

    state_type = "wb.OnPolicyLearner"
    state_keys = Learner.state_keys | make_state_keys(
        "epochs", "gamma", "gae_lambda", first_id="_first_id", last_added="_last_added", rng="_rng"
    )
    tunable: ClassVar[dict[str, Any]] = {
        "gamma": Discount,
        "batch_size": BatchSize,
        "epochs": EpochCount,
        "gae_lambda": TunableFraction,
    }
    unsaved = ("target_kl", "time_horizon")

    @validate_arguments
    def __init__(
        self,
        agent: Any,
        buffer: ReplayBuffer,
        batch_size: Count = 64,
        epochs: Count = 10,
        *,
        gamma: Discount = 0.99,
        gae_lambda: TunableFraction = 0.95,
        target_kl: Positive | None = None,
        time_horizon: Count | None = None,
    ) -> None:
        super().__init__(agent, buffer)
        if not hasattr(agent, "prepare") or getattr(agent, "is_on_policy", None) is False:
            raise TypeError(f"{type(agent).__name__} cannot prepare rollouts; train it with an OffPolicyLearner")
        self.batch_size, self.epochs, self.gamma, self.gae_lambda = batch_size, epochs, gamma, gae_lambda
        self.target_kl, self.time_horizon = target_kl, time_horizon
        self._first_id = buffer.added
        self._last_added = buffer.added
        self._rng = getattr(agent, "rng", None) or np.random.default_rng(0)

    def work(self, ctx: Context) -> Iterator[bool]:
        buffer, first = self.buffer, self._first_id
        outputs: list[Any] = []
        ctx.train_output = outputs
        count, added_count, self._last_added = buffer.added - first, buffer.added - self._last_added, buffer.added
        history = (buffer.stack - 1) * 2 * buffer.n_envs
        # Wait for a whole batch only while another iteration's steps are sure to fit.
        if count == 0 or (count < self.batch_size and count + 2 * added_count + history <= buffer.capacity):
            return
        ids = np.arange(first, buffer.added)
        if count > buffer.capacity or not buffer.sampleable(ids).all():
            self._first_id = buffer.added
            raise ValueError(f"A rollout of {count:,} steps needs a buffer with capacity {count + history:,} or more")
        following = buffer.neighbours(ids, 1)
        successor = np.where(following < 0, -1, following - first)
        if self.time_horizon:
            successor[(buffer.outline(ids).back + 1) % self.time_horizon == 0] = -1
        gamma, gae_lambda = (evaluate_schedule(setting, ctx.env_step) for setting in (self.gamma, self.gae_lambda))
        steps = buffer.read(ids, gamma=gamma)
        if self.reward_mixer is not None:
            steps = self.reward_mixer.process_rollout(ctx, steps, gamma, self.batch_size, self.epochs, self._rng)
        rollout = self.agent.prepare(steps, successor, gae_lambda)
        self._first_id = buffer.added
        for pause in self._train_epochs(ctx, rollout, steps.env, outputs):
            if self.target_kl and outputs:
                if "kl" not in outputs[-1]:
                    raise ValueError(
                        f"target_kl={self.target_kl} needs the metric 'kl', which the loss does not return"
                    )
                if outputs[-1]["kl"] > _KL_MARGIN * self.target_kl:
                    return
            yield pause

    def _train_epochs(self, ctx: Context, rollout: Any, envs: np.ndarray, outputs: list[Any]) -> Iterator[bool]:
        """`envs` [N] is the env of each step. The rows of `rollout` are steps, or a recurrent agent's sequences."""
        # Next-step autoreset leaves gaps. Repeated rows fill them, since each batch size is captured separately.
        counts = np.bincount(envs)
        step_count = int(counts.max() * np.count_nonzero(counts))
        for _ in range(self.epochs):
            for batch in self._iterate_batches(rollout, step_count, len(rollout) == len(envs)):
                yield False
                self._train_on_batch(ctx, batch, outputs)

    def _iterate_batches(self, rollout: Any, step_count: int, has_step_rows: bool) -> Iterator[Any]:
        batch_count = max(1, round(step_count / self.batch_size))
        if isinstance(rollout, Sequences):
            return rollout.iterate_batches(self._rng, step_count, batch_count, self.agent.sequence_length)
        row_count = step_count if has_step_rows else len(rollout)
        shuffled = rollout[np.resize(self._rng.permutation(len(rollout)), row_count)]
        return (shuffled[rows] for rows in split_evenly(row_count, min(row_count, batch_count)))
