"""Mixes a dataset into each off-policy batch (Ball et al. 2023, "symmetric sampling")."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from workbench.core.batch import Batch, iterate_leaves, unflatten_leaves
from workbench.core.checks import validate_arguments
from workbench.core.state import Stateful, make_state_keys
from workbench.execution.tensors import as_arrays
from workbench.replay import ReplayBuffer

DatasetFraction = Annotated[float, Field(ge=0, lt=1)]


class DatasetMixer(Stateful):
    """As a learner's `dataset_mixer`, it takes `fraction` of each batch from `buffer`, to which nothing is added."""

    state_type = "wb.DatasetMixer"
    state_keys = make_state_keys("buffer", "fraction")

    @validate_arguments
    def __init__(self, buffer: ReplayBuffer, fraction: DatasetFraction = 0.5) -> None:
        self.buffer, self.fraction = buffer, fraction

    def get_row_count(self, batch_size: int) -> int:
        """The dataset's rows in a batch. Each source has at least one, unless `fraction` is 0 or `batch_size` is 1."""
        return min(max(round(self.fraction * batch_size), int(self.fraction > 0)), batch_size - 1)

    def join_samples(self, collected: Batch, recorded: Batch) -> Batch:
        """The rows of both, with `is_demonstration` [B]. An info field is absent in the rows whose source lacks it.

        The rows of `recorded` have `weight` 1 and `id` -1, so that they change no priority.
        """
        counts = len(collected.reward), len(recorded.reward)
        recorded.id = np.full(counts[1], -1)
        if "weight" in collected:
            recorded.weight = np.ones(counts[1], collected.weight.dtype)
        leaves = [dict(iterate_leaves(as_arrays(sample))) for sample in (collected, recorded)]
        pairs: list[tuple[Any, np.ndarray]] = [(("is_demonstration",), np.arange(sum(counts)) >= counts[0])]
        for path, example in (leaves[1] | leaves[0]).items():
            parts = [
                source[path] if path in source else np.zeros_like(example, shape=(count, *example.shape[1:]))
                for source, count in zip(leaves, counts, strict=True)
            ]
            pairs.append((path, np.concatenate([part.reshape(len(part), *example.shape[1:]) for part in parts])))
        return unflatten_leaves(pairs)
