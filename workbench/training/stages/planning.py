"""The stages for agents that search."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench.agents.planner import Planner
from workbench.core.batch import Batch
from workbench.core.checks import Count, Natural, NonNegative, validate_arguments
from workbench.core.schedules import evaluate_schedule
from workbench.core.spaces import get_stored_mask
from workbench.core.state import Stateful, make_state_keys
from workbench.core.tunable import Tunable
from workbench.replay import ReplayBuffer
from workbench.training.context import Context
from workbench.training.stages.off_policy import OffPolicyLearner

_REANALYSIS_BATCH_SIZE = 256
ReanalyseRatio = Annotated[NonNegative, Tunable(0, 8)]


class SequenceLearner(OffPolicyLearner):
    """An `OffPolicyLearner` for AlphaZero and MuZero, which learn from sequences of `agent.unroll` + 1 steps.

    A batch is what `sample_sequences` gives, and `n_step`: the n-step `reward`, `discount` and `next_obs` from
    each of its steps. The sequences of a game are transformed by random symmetries.
    """

    state_type = "wb.SequenceLearner"
    state_keys = {key: name for key, name in OffPolicyLearner.state_keys.items() if key != "gamma"}  # noqa: RUF012

    @validate_arguments
    def __init__(
        self,
        agent: Planner,
        buffer: ReplayBuffer,
        batch_size: Count = 128,
        updates_per_collect: Count = 1,
        *,
        n_step: Count = 10,
        warmup_steps: Natural = 0,
    ) -> None:
        options: Any = {"gamma": agent.gamma, "n_step": n_step, "warmup_steps": warmup_steps}
        super().__init__(agent, buffer, batch_size, updates_per_collect, **options)

    @property
    def gamma(self) -> Any:
        return self.agent.gamma

    @gamma.setter
    def gamma(self, gamma: Any) -> None:
        self.agent.gamma = gamma

    def _sample(self, gamma: float) -> Batch:
        agent, length = self.agent, self.agent.unroll + 1
        batch = self.buffer.sample_sequences(self.batch_size, length)
        batch.id = batch.id[:, 0]
        n_step_batch = self.buffer.read(batch.id, self.n_step, gamma, length=length, players=agent.players)
        batch.n_step = Batch.wrap({name: n_step_batch[name] for name in ("reward", "discount", "next_obs")})
        if (rules := agent.rules) is not None and rules.has_extra_turns:
            self._apply_turn_signs(batch, gamma)
        if rules is not None and len(rules.cell_orders) > 1:
            symmetry_indices = self.buffer.rng.integers(len(rules.cell_orders), size=self.batch_size)
            for part, name in ((batch, "obs"), (batch, "next_obs"), (batch.n_step, "next_obs")):
                part[name] = rules.transform_boards(part[name], symmetry_indices)
            batch.action = rules.transform_moves(batch.action, symmetry_indices)
            if "search_policy" in batch.get("info", ()):
                batch.info.search_policy = rules.transform_policies(batch.info.search_policy, symmetry_indices)
        return batch

    def _apply_turn_signs(self, batch: Batch, gamma: float) -> None:
        """Sign `batch.n_step` by the stored `keeps_turn` flags, since the buffer assumes that players alternate."""
        steps = self.buffer.read(batch.id, length=self.agent.unroll + self.n_step)
        signs = np.where(steps.info.keeps_turn | ~steps.mask, 1, -1)
        signs, rewards = (sliding_window_view(field, self.n_step, 1) for field in (signs, steps.reward * steps.mask))
        cumulative = signs.cumprod(2)
        batch.n_step.reward[:] = (rewards * cumulative * signs * gamma ** np.arange(self.n_step)).sum(2)
        batch.n_step.discount[:] = abs(batch.n_step.discount) * cumulative[:, :, -1]


class Reanalyser(Stateful):
    """Repeats the search of stored steps with the current model, to renew their targets (Schrittwieser et al. 2021).

    It takes `reanalyse` steps for each new env step, 256 at a time, cycling through the buffer from old to new.
    """

    state_type = "wb.Reanalyser"
    state_keys = make_state_keys(
        "agent", "buffer", "reanalyse", last_added="_last_added", pending_steps="_pending_steps", next_id="_next_id"
    )
    tunable: ClassVar[dict[str, Any]] = {"reanalyse": ReanalyseRatio}

    @validate_arguments
    def __init__(self, agent: Planner, buffer: ReplayBuffer, reanalyse: ReanalyseRatio = 1.0) -> None:
        self.agent, self.buffer, self.reanalyse = agent, buffer, reanalyse
        self._last_added, self._pending_steps, self._next_id = buffer.added, 0.0, 0

    def __call__(self, ctx: Context) -> None:
        agent, buffer = self.agent, self.buffer
        self._pending_steps += (
            evaluate_schedule(self.reanalyse, ctx.env_step) * (buffer.added - self._last_added) * bool(agent.updates)
        )
        self._last_added = buffer.added
        while self._pending_steps >= _REANALYSIS_BATCH_SIZE:
            stored = buffer.ids
            ids = stored.start + (max(self._next_id - stored.start, 0) + np.arange(_REANALYSIS_BATCH_SIZE)) % len(
                stored
            )
            steps = buffer.read(ids)
            mask = get_stored_mask(steps.get("info", {}), "acting_mask")
            buffer.update_info(ids, agent.targets(agent.search(steps.obs, mask, explore=True)))
            self._pending_steps, self._next_id = self._pending_steps - _REANALYSIS_BATCH_SIZE, int(ids[-1]) + 1
