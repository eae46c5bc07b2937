"""Plays a recorded episode."""

from typing import Any

import numpy as np

from workbench import plots
from workbench.agents.base import PolicyDiagnostic
from workbench.plots.style import Figure
from workbench.training.evaluation.episodes import Episode
from workbench.widgets.panel import Panel, bundle_scripts, format_value, pack_floats


class EpisodePlayer(Panel):
    """Frames, with the agent's Q-values or action distribution beside them. It plays without the kernel."""

    _esm = bundle_scripts("player")

    def __init__(self, episode: Episode) -> None:
        if not isinstance(episode, Episode):
            raise TypeError(f"EpisodePlayer needs an episode, as run.watch() gives, not {episode!r:.60}")
        super().__init__(episode.name)
        self.episode = episode
        self.refresh()

    def figure(self) -> Figure:
        return plots.episode(self.episode)

    def refresh(self) -> None:
        episode = self.episode
        actions = [format_value(action) for action in episode.actions]
        self.state = {
            "title": episode.name,
            "ending": episode.ending,
            "fps": episode.fps,
            "frames": episode.frames,
            "rewards": pack_floats(episode.rewards),
            "obs": [format_value(obs) for obs in episode.obs],
            "actions": actions,
            "readings": [_describe_bars(diagnostic, actions) for diagnostic in episode.readings],
        }


def _find_chosen_bars(diagnostic: PolicyDiagnostic, actions: list[str]) -> list[int] | None:
    """[T]: the bar of each step's action. After a tie or a Gumbel search, that need not be the largest."""
    if not diagnostic.choices or diagnostic.spread is not None:
        return None
    indices = {label: index for index, label in enumerate(diagnostic.labels)}
    largest = np.nan_to_num(diagnostic.values, nan=-np.inf).argmax(1).tolist()
    return [indices.get(action, index) for action, index in zip(actions, largest, strict=False)]


def _describe_bars(diagnostic: PolicyDiagnostic, actions: list[str]) -> dict[str, Any]:
    """Serialise `diagnostic`, with the limits of each bar's scale."""
    values = diagnostic.values if diagnostic.spread is None else diagnostic.spread
    low, high = diagnostic.limits or (np.nanmin(values), np.nanmax(values))
    return {
        "title": diagnostic.title,
        "labels": diagnostic.labels,
        "isHistogram": diagnostic.is_histogram,
        "chosen": _find_chosen_bars(diagnostic, actions),
        "values": pack_floats(diagnostic.values),
        "spread": None if diagnostic.spread is None else pack_floats(diagnostic.spread),
        "low": pack_floats(np.broadcast_to(low, len(diagnostic.labels))),
        "high": pack_floats(np.broadcast_to(high, len(diagnostic.labels))),
    }
