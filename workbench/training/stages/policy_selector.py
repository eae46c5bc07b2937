"""The stage that keeps TD7's policy checkpoint (Fujimoto et al. 2023, section 5)."""

import math
from typing import Any

from workbench.core.checks import Count, Natural, validate_arguments
from workbench.core.state import Stateful, make_state_keys
from workbench.training.context import Context

_MIN_EPISODE_FRACTION = 0.9
"""An episode assesses a candidate only if that took this fraction of its steps."""


class PolicySelector(Stateful):
    """From env step `start`, makes the greedy policy the one whose lowest return in `episodes` episodes is highest.

    The agent collects with a frozen candidate while its updates continue. A candidate is replaced as soon as one of its
    returns is below the best policy's lowest.

    Args:
        agent: has `freeze_candidate()` and `accept_candidate()`.
    """

    state_type = "wb.PolicySelector"
    state_keys = make_state_keys(
        "agent", "episodes", "start", "n_envs", "best_return", "returns", "candidate_step", "row_count"
    )

    @validate_arguments
    def __init__(self, agent: Any, episodes: Count = 20, start: Natural = 0, n_envs: Count = 1) -> None:
        self.agent, self.episodes, self.start, self.n_envs = agent, episodes, start, n_envs
        self.best_return, self.row_count = -math.inf, 0
        self.returns: list[float] = []
        self.candidate_step: int | None = None

    def __call__(self, ctx: Context) -> None:
        table, first_row = ctx.history.tables["episodes"], self.row_count
        self.row_count = len(table)
        if self.row_count == first_row or ctx.env_step < self.start:
            return
        if self.candidate_step is not None:
            durations = table.column("length", first_row) * self.n_envs
            is_valid = table.steps(first_row) - self.candidate_step >= _MIN_EPISODE_FRACTION * durations
            self.returns += table.column("return", first_row)[is_valid].tolist()
            if (lowest_return := min(self.returns, default=math.inf)) >= self.best_return:
                if len(self.returns) < self.episodes:
                    return
                self.best_return = lowest_return
                self.agent.accept_candidate()
        self.agent.freeze_candidate()
        self.returns, self.candidate_step = [], ctx.env_step
