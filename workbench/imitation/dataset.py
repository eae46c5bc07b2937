"""Demonstrations in the form that one policy learns from."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.agents.imitation import Imitator
from workbench.core.batch import Batch, iterate_leaves, tree_map
from workbench.core.spaces import clip_members
from workbench.core.state import make_state_keys
from workbench.demos import Demonstrations
from workbench.demos.demonstrations import take_rows
from workbench.demos.fitting import split_action_columns
from workbench.nets.recurrent import RecurrentInput, cut_into_sequences, remove_padding

_CHUNK_VALUES = 1 << 22  # of observations in one forward pass, which bounds the memory for images
_CHUNK_STEPS = 1024


class CloningDataset:
    """Sampled in units: single steps or, for a recurrent policy, sequences within an episode."""

    state_type = "wb.CloningDataset"
    state_keys = make_state_keys("policy", "demos", "memory")
    unsaved = ("fields", "rows", "units", "sequences", "next_unit")  # they follow from the demonstrations

    def __init__(self, policy: Imitator, demos: Demonstrations) -> None:
        if not isinstance(policy, Imitator):
            raise TypeError(
                f"Cloning needs a Policy, PPO, SAC or TD3, not {type(policy).__name__}. For DQN, put the "
                "demonstrations into its buffer with demos.add_to(buffer)."
            )
        if not isinstance(demos, Demonstrations):
            raise TypeError(f"Expected Demonstrations, from wb.load_demonstrations or wb.record, not {demos!r:.60}")
        self.policy = policy
        self.demos = demos = require_examples(demos).in_spaces(policy.observation_space, policy.action_space)
        self.fields = _create_targets(policy, demos)
        rows, episode = demos.observation_rows, demos.episode_of_step
        if policy.stack > 1:
            rows = np.maximum(
                rows[:, None] + np.arange(1 - policy.stack, 1), (demos.starts[episode] + episode)[:, None]
            )
        self.rows = rows
        """[N] or [N, stack]: where each step's observation is."""
        self.units = demos.steps
        if policy.memory_size:
            successor = np.where(np.diff(episode, append=-1) == 0, np.arange(1, demos.steps + 1), -1)
            self.sequences = cut_into_sequences(successor, policy.sequence_length)
            self.units = len(self.sequences)
            unit_of_row = np.full(demos.steps + 1, -1)
            unit_of_row[self.sequences[:, 0]] = np.arange(self.units)
            self.next_unit = unit_of_row[np.append(successor, -1)[self.sequences[:, -1]]]
            self.memory = np.zeros((self.units, policy.memory_size), np.float32)
            """The latest recurrent state at the start of each sequence (Kapturowski et al. 2019)."""

    def update_statistics(self) -> None:
        """Update the policy's running statistics."""
        rows = self.demos.observation_rows
        for start in range(0, len(rows), self._chunk_size):
            obs = take_rows(self.demos.observations, rows[start : start + self._chunk_size])
            self.policy.inputs.update_statistics(obs, self.policy.device)
            self.policy.inputs.observe_ranges(obs, self.policy)

    def batch(self, units: np.ndarray) -> tuple[np.ndarray, Batch]:
        """The steps in these units, and their fields. Call `propagate_memory` once the policy has seen them."""
        steps, present = remove_padding(self.sequences[units]) if self.policy.memory_size else (units, None)
        batch, obs = self.fields[self._get_target_steps(steps)], take_rows(self.demos.observations, self.rows[steps])
        if present is not None:
            obs = RecurrentInput(obs, self.memory[units], present, np.zeros_like(self.memory[units]))
        batch.obs = obs
        return steps, batch

    def propagate_memory(self, units: np.ndarray, batch: Batch) -> None:
        """Store each sequence's final recurrent state as the initial state of its successor."""
        if self.policy.memory_size:
            following = self.next_unit[units]
            self.memory[following[following >= 0]] = batch.obs.after[following >= 0]

    def iterate_in_order(self) -> Iterator[tuple[np.ndarray, Batch]]:
        """Every `batch`, in an order that gives a recurrent policy the state that it would have when acting."""
        recurrent = self.policy.memory_size > 0
        size = max(1, self._chunk_size * self.units // self.demos.steps)
        ready_units = np.setdiff1d(np.arange(self.units), self.next_unit if recurrent else [])
        while len(ready_units):
            for start in range(0, len(ready_units), size):
                steps, batch = self.batch(ready_units[start : start + size])
                yield steps, batch
                self.propagate_memory(ready_units[start : start + size], batch)
            ready_units = self.next_unit[ready_units] if recurrent else ready_units[:0]
            ready_units = ready_units[ready_units >= 0]

    def loss(self) -> float:
        """The mean over all steps."""
        return (
            sum(len(steps) * self.policy.measure_bc_loss(batch) for steps, batch in self.iterate_in_order())
            / self.demos.steps
        )

    def predicted(self) -> Any:
        """The policy's greedy actions [N, ...], in the env's terms."""
        masks = self.fields.get("mask")
        parts = [
            (steps, self.policy.greedy(batch.obs, None if masks is None else masks[steps]))
            for steps, batch in self.iterate_in_order()
        ]
        steps, actions = tree_map(lambda *arrays: np.concatenate(arrays), *parts)
        return take_rows(clip_members(self.policy.action_space, actions), steps.argsort())

    def _get_target_steps(self, steps: np.ndarray) -> np.ndarray:
        """[B * action_chunk]: each of `steps` and its successors. An episode's last step is repeated past its end."""
        if self.policy.action_chunk == 1:
            return steps
        episode = np.searchsorted(self.demos.starts, steps, "right") - 1
        last_steps = self.demos.starts[episode] + self.demos.lengths[episode] - 1
        return np.minimum(steps[:, None] + np.arange(self.policy.action_chunk), last_steps[:, None]).ravel()

    @property
    def _chunk_size(self) -> int:
        values = self.policy.stack * sum(leaf[0].size for _, leaf in iterate_leaves(self.demos.observations))
        return min(_CHUNK_STEPS, max(1, _CHUNK_VALUES // values))


def require_examples(demos: Demonstrations) -> Demonstrations:
    if not any(leaf.size for _, leaf in iterate_leaves(demos.observations)):
        raise ValueError(f"{demos.name} has no {'observations' if len(demos) else 'episodes'} to learn from")
    return demos


def _create_targets(policy: Imitator, demos: Demonstrations) -> Batch:
    """`action` as `bc_loss` takes it, and `mask`."""
    layout, fields = policy.actions, Batch(action={})
    choices, values = split_action_columns(demos.action_space, demos.actions)
    if layout.branches:
        fields.action.discrete = choices
    if layout.size:
        values = ((values - layout.centre) / np.where(layout.half_range > 0, layout.half_range, 1)).astype(np.float32)
        if layout.bounded and (outside_count := int((np.abs(values) > 1.001).any(1).sum())):
            warnings.warn(
                f"{outside_count:,} actions in {demos.name} lie outside {policy.action_space}; they are clipped",
                stacklevel=4,
            )
        fields.action.continuous = values.clip(-1, 1) if layout.bounded else values
    if demos.masks is not None and layout.branches:
        fields.mask, columns = demos.masks.copy(), choices + np.cumsum([0, *layout.branches[:-1]])
        if forbidden_count := int((~np.take_along_axis(fields.mask, columns, 1)).any(1).sum()):
            warnings.warn(
                f"{forbidden_count:,} actions in {demos.name} are forbidden by their own masks, and are allowed for "
                "cloning. "
                "Are they paired with the right observations?",
                stacklevel=4,
            )
        np.put_along_axis(fields.mask, columns, True, 1)
    return fields
