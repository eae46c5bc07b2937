"""Notebook widgets. They read state and queue changes; attaching one never changes a seeded result."""

from typing import Any

from workbench.demos import Demonstrations
from workbench.replay import ReplayBuffer
from workbench.search import SearchResult
from workbench.studies import Study
from workbench.training.evaluation.episodes import Episode
from workbench.training.evaluation.plans import Plans
from workbench.training.run import Run
from workbench.widgets.browser import DemonstrationBrowser
from workbench.widgets.dashboard import Dashboard, show_training
from workbench.widgets.explorer import HindsightExplorer
from workbench.widgets.game_board import GameBoard
from workbench.widgets.inspector import BufferInspector
from workbench.widgets.lab import Lab
from workbench.widgets.overview import StudyOverview, show_sweep
from workbench.widgets.panel import Panel
from workbench.widgets.plan_explorer import PlanExplorer
from workbench.widgets.player import EpisodePlayer
from workbench.widgets.recorder import Recorder
from workbench.widgets.reward_explorer import RewardExplorer
from workbench.widgets.tree_explorer import TreeExplorer

__all__ = [
    "BufferInspector",
    "Dashboard",
    "DemonstrationBrowser",
    "EpisodePlayer",
    "GameBoard",
    "HindsightExplorer",
    "Lab",
    "PlanExplorer",
    "Recorder",
    "RewardExplorer",
    "StudyOverview",
    "TreeExplorer",
    "show_sweep",
    "show_training",
    "view",
]


def view(subject: Any) -> Panel | None:
    """The widget that shows a run, an episode, a buffer, demonstrations, a search or a study."""
    match subject:
        case Demonstrations():
            return DemonstrationBrowser(subject)
        case SearchResult():
            return TreeExplorer(subject)
        case Plans():
            return PlanExplorer(subject)
        case Study():
            return StudyOverview(subject)
        case Run():
            return Dashboard(subject)
        case Episode():
            return EpisodePlayer(subject)
        case ReplayBuffer():
            return BufferInspector(subject)
    return None
