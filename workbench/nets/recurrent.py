"""An LSTM behind the encoder, and the sequences that it is trained on.

Networks and losses see plain rows [N, ...] with or without it. Only the encoder knows that the rows form
sequences, so padding never reaches a loss.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from workbench.core.batch import Batch, iterate_leaves, split_evenly, tree_map
from workbench.nets.encoders import Encoder

_MIN_SEQUENCE_COUNT = 4
"""A batch must hold this many of the longest sequences to be of a fixed size, for which its last one is cut."""


@dataclass(frozen=True)
class RecurrentInput:
    """The observations of S sequences laid end to end, and the memory at the start of each."""

    obs: Any
    """[N, ...]"""
    memory: Any
    """[S, memory_size]"""
    present: Any = None
    """[S, T]: True for each sequence's steps, False for its padding. Without it, each sequence is one step."""
    after: Any = None
    """[S, memory_size], optional: the encoder writes the memory after T steps into it."""
    step_indices: Tensor | None = None
    """[N], optional: `np.flatnonzero(present)`, which a captured computation must be given."""

    @property
    def shape(self) -> tuple[int]:
        return (len(next(iterate_leaves(self.obs))[1]),)

    def __getitem__(self, rows: slice) -> RecurrentInput:
        """Some of the one-step sequences."""
        return RecurrentInput(tree_map(lambda leaf: leaf[rows], self.obs), self.memory[rows])


class RecurrentEncoder(nn.Module):
    """A `RecurrentInput` to features [N, `size`]: those of an `Encoder`, and the output of an LSTM over them.

    As in ML-Agents, `memory_size` counts the LSTM's hidden and cell states together.
    """

    capturable = True

    def __init__(self, space: spaces.Space[Any], stack: int = 1, memory_size: int = 64) -> None:
        super().__init__()
        if memory_size < 2 or memory_size % 2:
            raise ValueError(f"memory_size must be even, half for each of the LSTM's two states, not {memory_size}")
        self.encoder, self.memory_size, units = Encoder(space, stack), memory_size, memory_size // 2
        self.lstm = nn.LSTM(self.encoder.size, units, batch_first=True)
        self.size: int = self.encoder.size + units
        self._open_forget_gates()

    def reset_parameters(self) -> None:
        self.lstm.reset_parameters()
        self._open_forget_gates()

    def _open_forget_gates(self) -> None:
        """As in Gers et al. 2000."""
        with torch.no_grad():
            self.lstm.get_parameter("bias_ih_l0").view(4, -1)[1] += 2

    def forward(self, inputs: RecurrentInput) -> Tensor:
        if not isinstance(inputs, RecurrentInput):
            raise TypeError("A recurrent policy needs its memory with each observation; act keeps it for you")
        features = self.encoder(inputs.obs)
        hidden, cell = torch.as_tensor(inputs.memory, device=features.device)[None].chunk(2, 2)
        state = hidden.contiguous(), cell.contiguous()
        if inputs.present is None:
            outputs, state = self._run_lstm(features[:, None], state)
            outputs = outputs[:, 0]
        else:
            indices = np.flatnonzero(inputs.present) if inputs.step_indices is None else inputs.step_indices
            indices, (count, length) = torch.as_tensor(indices, device=features.device), inputs.present.shape
            padded = features.new_zeros(count * length, features.shape[1]).index_add(0, indices, features)
            outputs, state = self._run_lstm(padded.view(count, length, -1), state)
            outputs = outputs.flatten(0, 1).index_select(0, indices)
        if inputs.after is not None:
            torch.as_tensor(inputs.after).copy_(torch.cat(state, 2)[0].detach())
        return torch.cat((features, outputs), 1)

    def _run_lstm(self, features: Tensor, state: tuple[Tensor, Tensor]) -> Any:
        """In float32 under autocast too: torch's bfloat16 LSTM raises on a processor without that type."""
        if not torch.is_autocast_enabled(features.device.type):
            return self.lstm(features, state)
        with torch.autocast(features.device.type, enabled=False):
            return self.lstm(features.float(), state)


def create_encoder(space: spaces.Space[Any], stack: int, memory_size: int, layer_norm: bool = False) -> Any:
    return RecurrentEncoder(space, stack, memory_size) if memory_size else Encoder(space, stack, layer_norm=layer_norm)


def cut_into_sequences(successor: np.ndarray, length: int) -> np.ndarray:
    """[S, T]: the rows of sequences of up to `length` steps, padded with -1. None crosses an episode.

    `successor` [N] is the row of each step's successor, or -1. Sequences come in time order within an episode.
    """
    next_rows = np.append(successor, -1)  # so that padding leads to padding
    column = np.setdiff1d(np.arange(len(successor)), successor)
    blocks: list[np.ndarray] = []
    while len(column):
        block: list[np.ndarray] = []
        while len(block) < length and (column >= 0).any():
            block.append(column)
            column = next_rows[column]
        width = len(blocks[0][0]) if blocks else len(block)
        blocks.append(np.pad(np.stack(block, 1), ((0, 0), (0, width - len(block))), constant_values=-1))
        column = column[column >= 0]
    return np.concatenate(blocks)


def remove_padding(sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows [N] in sequences [S, T], and `present` for them, no wider than the longest."""
    present = sequences >= 0
    return sequences[present], present[:, : present.sum(1).max()]


@dataclass(frozen=True)
class Sequences:
    """Steps that each have their `memory`, sampled as whole sequences."""

    steps: Batch
    rows: np.ndarray
    """[S, T]"""
    has_static_shape: bool = False
    """Whether S, T and the number of steps take few values, so that an update on them can be captured."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Sequences:
        return Sequences(self.steps, self.rows[index])

    def iterate_batches(
        self, rng: np.random.Generator, step_count: int, batch_count: int, max_length: int
    ) -> Iterator[Sequences]:
        """One epoch of `step_count` steps, which repeats some if there are fewer, in up to `batch_count` batches.

        Large batches have equal numbers of steps: the sequence at a boundary is cut, and its second part starts from
        the stored memory. Small ones consist of whole sequences, since most of theirs would be cut.
        """
        shuffled = self[rng.permutation(len(self))]
        if step_count // batch_count < _MIN_SEQUENCE_COUNT * self.rows.shape[1]:
            yield from (shuffled[rows] for rows in split_evenly(len(self), min(len(self), batch_count)))
            return
        present, length = shuffled.rows >= 0, min(_round_up_size(self.rows.shape[1]), max_length)
        rows, times = np.resize(shuffled.rows[present], step_count), np.resize(present.nonzero()[1], step_count)
        for batch in split_evenly(step_count, batch_count):
            sequence_indices = np.cumsum(times[batch] == 0) - (times[batch.start] == 0)
            padded = np.full((_round_up_size(sequence_indices[-1] + 1), length), -1)
            padded[sequence_indices, times[batch] - times[batch.start] * (sequence_indices == 0)] = rows[batch]
            yield Sequences(self.steps, padded, has_static_shape=True)

    def join_steps(self) -> Batch:
        """The steps [N, ...], for `unpack_sequences`.

        A static shape gives only arrays, which can be captured. Otherwise `obs` is already a `RecurrentInput`.
        """
        rows, present = remove_padding(self.rows)
        batch, memory = self.steps[rows], self.steps.memory[self.rows[:, 0]]
        if self.has_static_shape:
            batch.sequences = Batch(memory=memory, present=self.rows >= 0, step_indices=np.flatnonzero(self.rows >= 0))
        else:
            batch.obs = RecurrentInput(batch.obs, memory, present)
        return batch


def unpack_sequences(batch: Batch) -> Batch:
    """Move the field `sequences` from `Sequences.join_steps`, if `batch` has it, into `obs`."""
    if "sequences" in batch:
        batch.obs = RecurrentInput(batch.obs, **batch.sequences)
        del batch["sequences"]
    return batch


def _round_up_size(size: int) -> int:
    """To 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    power = 1 << int(size - 1).bit_length()
    return 3 * power // 4 if size <= 3 * power // 4 else power
