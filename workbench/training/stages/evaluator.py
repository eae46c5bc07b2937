"""The stage that evaluates the agent periodically."""

from typing import Any

from pydantic import FiniteFloat

from workbench.core.checks import Count, Natural, validate_arguments
from workbench.core.state import Stateful, make_state_keys
from workbench.envs.source import EnvSource
from workbench.training.context import Context
from workbench.training.evaluation.results import EpisodeEvaluator, create_exploring_copy


class Evaluator(Stateful):
    """Evaluates every `every` env steps, into `ctx.evaluation` and `history.evaluations`.

    Training stops once the mean return reaches `stop_at`. With `stochastic`, actions are those of `agent.explore`.
    """

    state_type = "wb.Evaluator"
    state_keys = make_state_keys("agent", "every", "episodes", "stop_at", "seed", last_step="_last_step")
    unsaved = ("_is_stochastic",)

    @validate_arguments
    def __init__(
        self,
        env: Any,
        agent: Any,
        every: Count = 1000,
        episodes: Count = 10,
        *,
        stop_at: FiniteFloat | None = None,
        seed: Natural = 0,
        stochastic: bool = False,
    ) -> None:
        self._evaluator, self.agent = EpisodeEvaluator(EnvSource.of(env)), agent
        self.every, self.episodes, self.stop_at, self.seed = every, episodes, stop_at, seed
        self._last_step, self._is_stochastic = 0, stochastic

    def __call__(self, ctx: Context) -> None:
        if ctx.env_step // self.every == self._last_step // self.every:
            return
        agent = create_exploring_copy(self.agent, self.seed) if self._is_stochastic else self.agent
        result = ctx.evaluation = self._evaluator.evaluate(agent, self.episodes, self.seed)
        self._last_step = ctx.env_step
        success = {} if result.success_rate is None else {"success": result.success_rate}
        ctx.history.tables["evaluations"].append(ctx.env_step, {"return": result.mean, **success})
        if self.stop_at is not None and result.mean >= self.stop_at:
            ctx.stop()

    def close(self) -> None:
        self._evaluator.close()
