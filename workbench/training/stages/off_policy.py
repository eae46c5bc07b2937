"""The learners that sample from a replay buffer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Annotated, Any, ClassVar

import numpy as np

from workbench.agents.planner import Planner
from workbench.core.batch import Batch
from workbench.core.checks import Count, Natural, validate_arguments
from workbench.core.collation import collate
from workbench.core.schedules import evaluate_schedule
from workbench.core.state import make_state_keys
from workbench.core.tunable import BatchSize, Discount, Tunable
from workbench.replay import DequeBuffer, ReplayBuffer
from workbench.training.context import Context
from workbench.training.dataset_mixer import DatasetMixer
from workbench.training.stages.learners import Learner

UpdateCount = Annotated[Count, Tunable(1, 64, log=True)]


class OffPolicyLearner(Learner):
    """Takes `updates_per_collect` updates an iteration, once `warmup_steps` are over and a batch is stored.

    It needs only `agent.update(batch)` and `buffer.sample(n)`. If the buffer has priorities, each update's
    `td_error` goes back to it at once.
    """

    state_type = "wb.OffPolicyLearner"
    state_keys = Learner.state_keys | make_state_keys(
        "updates_per_collect", "gamma", "n_step", "warmup_steps", "hindsight"
    )
    tunable: ClassVar[dict[str, Any]] = {"gamma": Discount, "batch_size": BatchSize, "updates_per_collect": UpdateCount}
    hindsight: Any = None
    dataset_mixer: DatasetMixer | None = None

    @validate_arguments
    def __init__(
        self,
        agent: Any,
        buffer: Any,
        batch_size: Count = 64,
        updates_per_collect: Count = 1,
        *,
        gamma: Discount = 0.99,
        n_step: Count = 1,
        warmup_steps: Natural = 0,
    ) -> None:
        super().__init__(agent, buffer)
        if getattr(agent, "is_on_policy", False):
            raise TypeError(f"{type(agent).__name__} learns from fresh rollouts; train it with an OnPolicyLearner")
        if isinstance(agent, Planner) and type(self)._sample is OffPolicyLearner._sample:
            raise TypeError(f"{type(agent).__name__} learns from sequences; train it with a SequenceLearner")
        if n_step > 1 and not isinstance(buffer, ReplayBuffer) and not isinstance(self, HERLearner):
            raise ValueError(f"n_step={n_step} needs a ReplayBuffer, which knows where episodes end")
        self.batch_size, self.updates_per_collect = batch_size, updates_per_collect
        self.gamma, self.n_step, self.warmup_steps = gamma, n_step, warmup_steps

    def work(self, ctx: Context) -> Iterator[bool]:
        outputs: list[Any] = []
        ctx.train_output = outputs
        if ctx.env_step < self.warmup_steps or not self._can_sample():
            return
        for update in range(self.updates_per_collect):
            if update:
                yield False
            batch = self._create_batch(ctx)
            self._train_on_batch(ctx, batch, outputs)
            if hasattr(self.buffer, "update_priorities"):
                if "td_error" not in outputs[-1]:
                    raise ValueError(
                        "A prioritised buffer needs each step's error: make the loss return (loss, {'td_error': ...})"
                    )
                self.buffer.update_priorities(batch["id"], outputs[-1]["td_error"])

    def _can_sample(self) -> bool:
        buffer = self.buffer
        if isinstance(buffer, ReplayBuffer):
            return len(buffer) >= min(self.batch_size, buffer.capacity) and buffer.can_sample()
        return not isinstance(buffer, Sized) or len(buffer) >= min(
            self.batch_size, getattr(buffer, "capacity", self.batch_size)
        )

    def _create_batch(self, ctx: Context) -> Any:
        gamma, mixer = evaluate_schedule(self.gamma, ctx.env_step), self.dataset_mixer
        if mixer is None and self.reward_mixer is None:
            return self._sample(gamma)
        dataset_count = 0 if mixer is None else mixer.get_row_count(self.batch_size)
        batch = self._sample_from(ctx, self.buffer, self.batch_size - dataset_count, gamma)
        if mixer is None or not dataset_count:
            return batch
        return mixer.join_samples(batch, self._sample_from(ctx, mixer.buffer, dataset_count, gamma))

    def _sample_from(self, ctx: Context, buffer: Any, count: int, gamma: float) -> Batch:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"reward_mixer and dataset_mixer need a ReplayBuffer, not {type(buffer).__name__}")
        arguments = count, self.n_step, gamma, self.hindsight
        if self.reward_mixer is None:
            return buffer.sample(*arguments)
        return self.reward_mixer.sample_batch(ctx, buffer, *arguments, learn=buffer is self.buffer)

    def _sample(self, gamma: float) -> Any:
        if isinstance(self.buffer, ReplayBuffer):
            return self.buffer.sample(self.batch_size, self.n_step, gamma, self.hindsight)
        sample = self.buffer.sample(self.batch_size)
        if not isinstance(self.buffer, DequeBuffer):
            return sample
        if not hasattr(sample[0].data, "keys"):
            return [record.data for record in sample]
        batch = collate(sample)
        masks = [record.meta.get("info", {}).get("action_mask") for record in sample]
        if given_masks := [mask for mask in masks if mask is not None]:
            batch.info = {
                "action_mask": np.array([np.ones_like(given_masks[0]) if mask is None else mask for mask in masks])
            }
        ended = batch.get("terminated", batch.get("done"))
        if "discount" not in batch and ended is not None:
            batch.discount = gamma * (1 - ended.float())
        return batch


class HERLearner(OffPolicyLearner):
    """An `OffPolicyLearner` whose samples are relabelled by a `Hindsight`, or by anything with its `relabel`.

    The buffer is a `ReplayBuffer`, or a `DequeBuffer` of whole episodes, each a list of steps or a `Batch`.
    """

    state_type = "wb.HERLearner"

    def __init__(
        self,
        agent: Any,
        buffer: Any,
        hindsight: Any,
        batch_size: int = 64,
        updates_per_collect: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(agent, buffer, batch_size, updates_per_collect, **options)
        if not hasattr(hindsight, "relabel"):
            raise TypeError(f"hindsight must be a Hindsight or have a relabel method like it, not {hindsight!r}")
        if not isinstance(buffer, ReplayBuffer | DequeBuffer):
            raise TypeError(f"HERLearner needs a ReplayBuffer or a DequeBuffer, not {type(buffer).__name__}")
        self.hindsight = hindsight

    def _can_sample(self) -> bool:
        return len(self.buffer) > 0 if isinstance(self.buffer, DequeBuffer) else super()._can_sample()

    def _sample(self, gamma: float) -> Any:
        if isinstance(self.buffer, ReplayBuffer):
            return super()._sample(gamma)
        records = self.buffer.sample(min(self.batch_size, len(self.buffer)))
        episodes = [
            record.data if isinstance(record.data, Mapping) else _stack_steps(record.data) for record in records
        ]
        if any(np.ndim(episode["reward"]) == 0 for episode in episodes):
            raise ValueError("HERLearner needs each record of a DequeBuffer to be a whole episode, not one step")
        episode_buffer = ReplayBuffer(
            sum(len(episode["reward"]) for episode in episodes), seed=int(self.buffer.rng.integers(2**63))
        )
        for episode in episodes:
            episode_buffer.extend(episode)
            episode_buffer.end_episodes()
        return episode_buffer.sample(self.batch_size, self.n_step, gamma, self.hindsight)


def _stack_steps(steps: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """An episode's steps as the fields that `extend` takes."""
    batch = Batch.stack([{key: value for key, value in step.items() if key != "info"} for step in steps])
    return {**batch, "info": [step.get("info") for step in steps]}
