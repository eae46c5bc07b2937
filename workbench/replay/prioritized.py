"""Prioritised replay, proportional variant (Schaul et al. 2016)."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from workbench.core.array_files import Arrays
from workbench.core.checks import Count, Natural, NonFiniteError, NonNegative, validate_arguments, validate_value
from workbench.core.jit import kernel
from workbench.core.memory import require_memory
from workbench.core.schedules import Linear, evaluate_schedule
from workbench.core.state import make_state_keys
from workbench.core.tunable import LinearFraction
from workbench.replay.buffer import ReplayBuffer
from workbench.replay.layout import as_numeric_array
from workbench.replay.store import Store
from workbench.replay.sum_tree import SumTree

MAX_PRIORITY = 1e30
MAX_ALPHA = 8  # with MAX_PRIORITY, keeps the total finite


class PrioritizedReplayBuffer(ReplayBuffer):
    """Samples step i with probability P(i) = p_i^α / Σ p^α, where p_i = |δ_i| + ε (eq. 1).

    A sample has `weight` [B] = (N P(i))^-β, divided by the batch's largest (section 3.4). A new step gets
    the largest priority seen so far. `beta` is a number, or a `Linear` over the steps added.
    """

    state_keys = ReplayBuffer.state_keys | make_state_keys("epsilon", "max_priority", alpha="_alpha", beta="_beta")
    _kind = "prioritized"
    storage_attributes = (*ReplayBuffer.storage_attributes, "_priorities", "_tree")

    @validate_arguments
    def __init__(
        self,
        capacity: Count,
        alpha: NonNegative = 0.6,
        beta: LinearFraction = 0.4,
        stack: Count = 1,
        n_envs: Count = 1,
        seed: Natural | None = None,
        epsilon: NonNegative = 1e-6,
    ) -> None:
        super().__init__(capacity, stack=stack, n_envs=n_envs, seed=seed)
        require_memory(capacity * 18, f"Storing priorities for {capacity:,} steps")
        self.beta, self.epsilon = beta, epsilon
        self.max_priority = 1.0
        self._priorities = np.zeros(capacity)
        self.alpha = alpha

    @property
    def alpha(self) -> float:
        """The priority exponent α. Setting it rebuilds the tree for all stored steps."""
        return self._alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        if not 0 <= alpha <= MAX_ALPHA:
            raise ValueError(f"alpha must lie between 0 and {MAX_ALPHA}, not {alpha}")
        self._flush_staged()
        self._alpha, self._tree = float(alpha), self._build_tree(alpha, len(self))

    @property
    def beta(self) -> float | Linear:
        return self._beta

    @beta.setter
    def beta(self, beta: float | Linear) -> None:
        self._beta: float | Linear = validate_value("beta", beta, LinearFraction)

    @property
    def current_beta(self) -> float:
        return evaluate_schedule(self._beta, self.added)

    @property
    def tree(self) -> SumTree:
        """The sum tree: `tree.leaves` holds p^α by slot, and `tree.total` their sum."""
        self._flush_staged()
        return self._tree

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._priorities.nbytes + self._tree.leaves.nbytes * 8 // 7

    def update_priorities(self, ids: Any, td_errors: Any) -> None:
        """Set p = |δ| + ε for the steps `ids`. Overwritten steps and padding (id -1) are ignored."""
        ids, errors = as_numeric_array("ids", ids), as_numeric_array("td_errors", td_errors)
        if ids.shape != errors.shape:
            raise ValueError(f"ids has shape {ids.shape}, but td_errors has {errors.shape}")
        if ids.size == 0:
            return
        if ids.dtype.kind not in "iu":
            raise TypeError(f"ids must be the integers of batch.id, not {ids.dtype}")
        ids, priorities = ids.astype(np.int64).ravel(), errors.astype(np.float64).ravel()
        kept_count, max_priority = _filter_stored(
            ids, priorities, self._get_flushed_store().added, self.capacity, self.epsilon
        )
        if kept_count < 0:
            if max_priority == 0:
                raise IndexError(f"No step has had the id {ids[~kept_count]} yet")
            row = ~kept_count
            raise NonFiniteError(
                f"td_errors must be finite and below {MAX_PRIORITY:g}, but entry {row} is {errors.flat[row]}"
            )
        self.max_priority = max(self.max_priority, max_priority)
        self._set_priorities(ids[:kept_count], priorities[:kept_count])

    def priorities(self, ids: Any = None) -> np.ndarray:
        """[N]: p, before the exponent, of the steps `ids` (default: all, oldest first)."""
        self._flush_staged()
        return self._priorities[self._get_slots(self.ids if ids is None else ids)]

    def probabilities(self, alpha: float | None = None) -> np.ndarray:
        """[N]: P(i) of each stored step, oldest first, under `alpha` (default: the buffer's)."""
        return self._normalise_probabilities(self.priorities() ** (self._alpha if alpha is None else alpha))

    def _flush_staged(self) -> None:
        """Commit the staged steps, which assigns their priorities."""
        if self._store is not None:
            self._store.flush()

    def _build_tree(self, alpha: float, size: int) -> SumTree:
        tree = SumTree(self.capacity)
        if size:
            tree.leaves[:size] = self._priorities[:size] ** alpha
            tree.recompute_sums()
        return tree

    def _set_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._tree.set(slots, priorities**self._alpha)
        self._priorities[slots] = priorities

    def _assign_max_priority(self, first_id: int, count: int) -> None:
        self._set_priorities(np.arange(first_id, first_id + count) % self.capacity, np.full(count, self.max_priority))

    def _initialize_store(self, store: Store) -> None:
        store.flush()
        size = min(store.added, self.capacity)
        self._assign_max_priority(store.added - size, size)
        super()._initialize_store(store)

    def _attach_store(self, store: Store | None) -> None:
        if store is not None:
            store.on_commit = self._assign_max_priority
        super()._attach_store(store)

    def _sample_slots(self, store: Store, count: int) -> np.ndarray:
        return self._tree.find(self.rng.random(count)) if self._tree.total > 0 else super()._sample_slots(store, count)

    def _add_weights(self, fields: dict[str, Any], slots: np.ndarray) -> None:
        fields["weight"] = compute_importance_weights(self._tree.leaves[slots], self.current_beta)

    def _serialize_settings(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        settings, _ = super()._serialize_settings()
        beta = dataclasses.asdict(self._beta) if isinstance(self._beta, Linear) else self._beta
        settings |= {"alpha": self._alpha, "beta": beta, "epsilon": self.epsilon}
        self._flush_staged()
        ordered_slots = np.roll(self._priorities[: len(self)], len(self) - self.added)
        return settings, {"priority": ordered_slots, "max_priority": np.array([self.max_priority])}

    def _restore_arrays(self, file: Arrays, added: int) -> None:
        priorities, max_priority = (
            file.view("priority").astype(np.float64, copy=False),
            file.read("max_priority").item(),
        )
        size, head = min(added, self.capacity), added % self.capacity  # the newest steps are in the slots before `head`
        if (
            priorities.shape != (size,)
            or not 0 <= priorities.min(initial=0) <= priorities.max(initial=0) <= max_priority
        ):
            raise ValueError(f"priority has shape {priorities.shape}; expected {size} values from 0 to {max_priority}")
        if not 0 < max_priority <= MAX_PRIORITY:
            raise ValueError(f"max_priority={max_priority} is out of range (0, {MAX_PRIORITY:g}]")
        self.max_priority = max_priority
        self._priorities[head:size], self._priorities[:head] = np.split(priorities, [size - head])
        self._tree = self._build_tree(self._alpha, size)


def compute_importance_weights(probabilities: np.ndarray, beta: float) -> np.ndarray:
    """[B]: (N P(i))^-β divided by its maximum. `probabilities` [B] need not be normalised."""
    weights = np.ones(len(probabilities), np.float32)
    _fill_weights(probabilities, float(beta), weights)
    return weights


@kernel
def _fill_weights(probabilities: np.ndarray, beta: float, weights: np.ndarray) -> None:
    min_probability = probabilities.min()
    if min_probability > 0:  # otherwise every priority is 0, and sampling was uniform
        for row in range(len(probabilities)):
            weights[row] = np.float32(min_probability / probabilities[row]) ** np.float32(beta)


@kernel
def _filter_stored(ids: np.ndarray, errors: np.ndarray, added: int, capacity: int, epsilon: float) -> tuple[int, float]:
    """Compact `ids` and `errors` in place to the slots and priorities of the steps that are still stored.

    Returns their count and maximum priority; or (~row, 0) for an unknown id, and (~row, 1) for an invalid error.
    """
    kept_count, max_priority = 0, 0.0
    for row in range(len(ids)):
        if ids[row] >= added:
            return ~row, 0.0
        priority = abs(errors[row]) + epsilon
        if not priority <= MAX_PRIORITY:
            return ~row, 1.0
        if ids[row] >= max(0, added - capacity):
            ids[kept_count], errors[kept_count] = ids[row] % capacity, priority
            kept_count, max_priority = kept_count + 1, max(max_priority, priority)
    return kept_count, max_priority
