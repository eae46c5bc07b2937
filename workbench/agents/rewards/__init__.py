"""Learned rewards. Each signal is a record of settings, from which every run creates its own model."""

from workbench.agents.rewards.base import RewardModel, RewardSignal
from workbench.agents.rewards.gail import GAIL
from workbench.agents.rewards.novelty import RND, Curiosity

__all__ = ["GAIL", "RND", "Curiosity", "RewardModel", "RewardSignal"]
