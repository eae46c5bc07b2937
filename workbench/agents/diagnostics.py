"""What an agent reports about its decisions."""

from typing import Any, NamedTuple

import numpy as np


class PolicyDiagnostic(NamedTuple):
    """One group of Q-values, probabilities or actions, for the episode player."""

    title: str
    labels: list[str]
    values: np.ndarray
    """[B, len(labels)]. NaN marks an illegal action."""
    spread: np.ndarray | None = None
    """[B, len(labels), 2]: the range that exploration mostly stays in."""
    limits: tuple[Any, Any] | None = None
    choices: bool = True
    """Whether each value belongs to one discrete action."""
    is_histogram: bool = False
    """Whether the labels are ascending numbers, and the values their probabilities."""
