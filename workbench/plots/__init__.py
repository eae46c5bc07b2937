"""Functions that return matplotlib figures. Each widget has a corresponding figure."""

from workbench.plots.curves import compare, learning_curves
from workbench.plots.demos import demonstrations
from workbench.plots.goals import goal_story, hindsight
from workbench.plots.plans import plan, position
from workbench.plots.player import episode
from workbench.plots.rewards import reward_signals
from workbench.plots.ring import replay
from workbench.plots.studies import study
from workbench.plots.trees import search_tree

__all__ = [
    "compare",
    "demonstrations",
    "episode",
    "goal_story",
    "hindsight",
    "learning_curves",
    "plan",
    "position",
    "replay",
    "reward_signals",
    "search_tree",
    "study",
]
