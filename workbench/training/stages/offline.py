"""The stages of a run that learns from a dataset, and may then continue online."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from workbench.core.state import make_state_keys
from workbench.core.tunable import BatchSize, Discount
from workbench.envs.source import EnvSource
from workbench.replay import ReplayBuffer
from workbench.training.context import Context
from workbench.training.stages.collector import Collector
from workbench.training.stages.off_policy import OffPolicyLearner


class OfflineLearner(OffPolicyLearner):
    """Takes one update an iteration from a filled buffer, and counts it as a step of the run.

    `train(n)`, schedules, evaluation and checkpoints therefore count updates.

    Args:
        env: is only evaluated on.
        end_step: the step of the run from which it does nothing.
    """

    state_type = "wb.OfflineLearner"
    state_keys = OffPolicyLearner.state_keys | make_state_keys("end_step")
    tunable: ClassVar[dict[str, Any]] = {"gamma": Discount, "batch_size": BatchSize}

    def __init__(
        self,
        agent: Any,
        buffer: Any,
        batch_size: int = 256,
        *,
        env: Any = None,
        end_step: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(agent, buffer, batch_size, **options)
        self.source, self.end_step = None if env is None else EnvSource.of(env), end_step

    def work(self, ctx: Context) -> Iterator[bool]:
        if self.end_step is not None and ctx.env_step >= self.end_step:
            return
        if not self._can_sample():
            raise ValueError(f"The buffer has {len(self.buffer)} transitions, and none of them can be sampled")
        yield from super().work(ctx)
        ctx.env_step += len(ctx.train_output)

    def _can_sample(self) -> bool:
        return self.buffer.can_sample() if isinstance(self.buffer, ReplayBuffer) else super()._can_sample()


class DelayedCollector(Collector):
    """A `Collector` that takes no env step before step `start_step` of the run."""

    state_type = "wb.DelayedCollector"
    state_keys = Collector.state_keys | make_state_keys("start_step")

    def __init__(self, *arguments: Any, start_step: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.start_step = start_step

    def work(self, ctx: Context) -> Iterator[bool]:
        if ctx.env_step >= self.start_step:
            yield from super().work(ctx)

    @property
    def can_save_while_paused(self) -> bool:
        return True
