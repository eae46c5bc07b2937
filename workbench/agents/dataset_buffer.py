"""A dataset in a replay buffer of its own, so that it is sampled like collected steps and never overwritten."""

from typing import Any

import numpy as np
import torch

from workbench.core.batch import tree_map
from workbench.demos import Demonstrations
from workbench.replay import ReplayBuffer


def create_dataset_buffer(dataset: Demonstrations, agent: Any, seed: int | None = None) -> ReplayBuffer:
    """A buffer with all of `dataset`, in the spaces and the `stack` of `agent`."""
    # Each episode's final observation and stack history take slots too.
    buffer = ReplayBuffer(dataset.steps + agent.stack * len(dataset) or 1, agent.stack, seed=seed)
    buffer.spaces = (agent.observation_space, agent.action_space)
    if not (dataset.steps and dataset.add_to(buffer).can_sample()):
        raise ValueError(f"{dataset.name} has no complete transition to learn from")
    return buffer


def add_next_actions(buffer: ReplayBuffer, agent: Any) -> None:
    """Store `info["next_action"]` [C], the successor's continuous action in [-1, 1], for each step that has one."""
    for start in range(0, len(buffer), 4096) if agent.actions.size else ():  # chunks bound the memory for images
        ids = np.array(buffer.ids[start : start + 4096])
        successors = buffer.neighbours(ids, 1)
        if (has_successor := successors >= 0).any():
            action = tree_map(np.copy, buffer.read(successors[has_successor]).action)
            values = agent.actions.values(action, torch.device("cpu")).numpy()
            buffer.update_info(ids[has_successor], {"next_action": values})
