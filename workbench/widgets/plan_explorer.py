"""Shows the search at each step of an episode, and the model's predictions."""

from __future__ import annotations

from typing import Any

from workbench.plots.plans import plan
from workbench.plots.style import Figure
from workbench.training.evaluation.plans import Plans
from workbench.training.run import Run
from workbench.widgets.panel import bundle_scripts, format_value, pack_floats
from workbench.widgets.tree_explorer import TreeExplorer


class PlanExplorer(TreeExplorer):
    """Shows `run.plans()`. Given the run itself, it records them.

    Once the rule, its constants or the simulations differ from the recorded ones, each step is searched again.
    """

    _esm = bundle_scripts("board", "tree_view", "plan_explorer")
    actions = (*TreeExplorer.actions, "show_step", "reset_search")

    def __init__(self, plans: Plans | Run, step: int = 0) -> None:
        self.plans = plans.plans() if isinstance(plans, Run) else plans
        self.step = range(len(self.plans.searches))[step]
        super().__init__(self.plans.searches[step])
        self._label = self.plans.episode.name

    def show_step(self, step: int) -> None:
        step = range(len(self.plans.searches))[step]
        result, current = self.plans.searches[step], self.result.tree
        if (current.rule, current.simulations) != (result.tree.rule, result.tree.simulations):
            result = result.again(rule=current.rule, simulations=current.simulations)
        self.step = step
        self._set_result(result, 0, self._get_replay_position())

    def reset_search(self) -> None:
        """Show the recorded searches again."""
        recorded = self.plans.searches[self.step]
        self._rules = {type(recorded.tree.rule).__name__: recorded.tree.rule}
        self._set_result(recorded, 0)

    def figure(self) -> Figure:
        return plan(self.plans, self.step, self.result)

    def _build_state(self) -> dict[str, Any]:
        plans, step, episode = self.plans, self.step, self.plans.episode
        curves = {name: [pack_floats(part) for part in parts] for name, parts in plans.foresight(step).items()}
        return super()._build_state() | {
            "title": episode.name,
            "step": step,
            "is_recorded": self.result is plans.searches[step],
            "frame": episode.frames[step] if episode.frames else None,
            "moment": f"observation {format_value(episode.obs[step])}" * (not episode.frames),
            "action": format_value(episode.actions[step]),
            "searched": pack_floats([result.value[0] for result in plans.searches]),
            "returns": pack_floats(plans.returns),
            "foresight": curves,
        }
