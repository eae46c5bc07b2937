"""Replay buffers. Priorities, n-step returns, frame stacks, sequences and hindsight share one store."""

from workbench.replay.buffer import ReplayBuffer
from workbench.replay.deque import DequeBuffer, Record
from workbench.replay.hindsight import Hindsight
from workbench.replay.prioritized import PrioritizedReplayBuffer
from workbench.replay.window import Relabeller, Relabelling, Window

__all__ = [
    "DequeBuffer",
    "Hindsight",
    "PrioritizedReplayBuffer",
    "Record",
    "Relabeller",
    "Relabelling",
    "ReplayBuffer",
    "Window",
]
