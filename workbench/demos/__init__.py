"""Recorded episodes, and the files that hold them. Nothing here imports torch."""

from workbench.demos.demonstrations import Demonstrations
from workbench.demos.loading import load_demonstrations

__all__ = ["Demonstrations", "load_demonstrations"]
