"""Adapts a model to search over actions sampled from its prior, as in Sampled MuZero."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from workbench.core.checks import Count, NonFiniteError, validate_value
from workbench.core.jit import helper, kernel
from workbench.core.support import as_array, match_device
from workbench.search.model import Root, Step, StepFunction
from workbench.search.states import find_first_tensor


class Sampled(NamedTuple):
    inner: Any
    actions: np.ndarray
    """[B, K] or [B, K, D]"""
    key: np.ndarray
    """[B]: the node's RNG state. It makes `step` a pure function, so a search is reproducible."""


class Gaussian(NamedTuple):
    """A prior over continuous actions tanh(mean + std ξ) in [-1, 1], passed instead of `prior_logits`."""

    mean: Any
    """[B, D]"""
    std: Any
    """[B, D]"""


def sampled_actions(
    root: Root, step: StepFunction, samples: int = 20, seed: int | np.random.Generator | None = 0
) -> tuple[Root, StepFunction]:
    """Give each node K = `samples` edges, drawn with replacement from its prior (Hubert et al. 2021, section 5).

    The prior of an edge is then its share of the draws: 1 / K under a `Gaussian`, and count / K under logits,
    where an action that was drawn several times has one legal edge. `step` gets the drawn actions, [B] or [B, D].
    """
    samples, tensor = validate_value("samples", samples, Count), find_first_tensor(root.state)
    if root.outcome_count:
        raise ValueError(f"sampled_actions takes no chance nodes, but Root.outcome_count is {root.outcome_count}")

    def sampled_step(state: Sampled, edge: Any) -> Step:
        edge = as_array(edge)
        step_output = step(state.inner, match_device(tensor, state.actions[np.arange(len(edge)), edge]))
        key = state.key ^ (edge + 1)
        actions, logits = _sample_edges(
            "Step", step_output.prior_logits, step_output.legal, key, samples, as_array(step_output.discount)
        )
        return Step(
            Sampled(step_output.state, actions, key),
            step_output.reward,
            step_output.discount,
            logits,
            step_output.value,
        )

    key = np.random.default_rng(seed).integers(2**63, size=len(root.value))
    actions, logits = _sample_edges("Root", root.prior_logits, root.legal, key, samples, np.ones(()))
    return Root(Sampled(root.state, actions, key), logits, root.value, game=root.game), sampled_step


def _sample_edges(
    source: str, prior: Any, legal: Any, key: np.ndarray, samples: int, discount: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sampled actions and their logits [B, K], and advance `key` in place."""
    row_count, logits = len(key), np.zeros((len(key), samples), np.float32)
    fields = (
        [np.asarray(as_array(part), np.float32, order="C") for part in prior] if isinstance(prior, Gaussian) else []
    )
    if fields:
        mean, std = fields
        if mean.ndim != 2 or len(mean) != row_count or std.shape != mean.shape or legal is not None:
            raise ValueError(
                f"{source}'s Gaussian needs a mean and a std of one shape [{row_count}, D] and no legal=, "
                f"not {list(mean.shape)} and {list(std.shape)}"
            )
        actions = np.empty((row_count, samples, mean.shape[1]), np.float32)
        if not _sample_gaussian(mean, std, key, actions):
            is_valid = (np.isfinite(mean) & np.isfinite(std) & (std >= 0)).all(1) | (discount.reshape(-1) == 0)
            if not is_valid.all():
                raise NonFiniteError(
                    f"In row {is_valid.argmin()} of the {source}, the Gaussian is not finite or its std is negative"
                )
        return np.tanh(actions, actions), logits
    scores = np.array(as_array(prior), np.float32, order="C")
    if scores.ndim != 2 or len(scores) != row_count or not scores.size:
        raise ValueError(f"{source}.prior_logits has shape {list(scores.shape)}, but must have [{row_count}, A]")
    if legal is not None:
        if np.shape(legal) != scores.shape:
            raise ValueError(f"{source}.legal has shape {list(np.shape(legal))}, but must have {list(scores.shape)}")
        scores[as_array(legal) == 0] = -np.inf
    actions = np.zeros((row_count, samples), np.int64)
    _sample_discrete(scores, key, actions, logits)
    return actions, logits


@helper
def _next_uniform(key: np.ndarray, row: int) -> float:
    """In (0, 1), by SplitMix64 (Steele et al. 2014) with its output as the next state."""
    bits = np.uint64(key[row]) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    key[row] = np.int64(bits)
    return (np.int64(bits >> np.uint64(12)) + 0.5) / 2.0**52


@kernel
def _sample_gaussian(mean: np.ndarray, std: np.ndarray, key: np.ndarray, draws: np.ndarray) -> bool:
    """Fill `draws` with mean + std ξ by the Box-Muller method. Return whether every row was valid."""
    is_valid = True
    for row in range(len(draws)):
        for axis in range(draws.shape[2]):
            location, scale = mean[row, axis], std[row, axis]
            is_valid &= math.isfinite(location) and 0 <= scale < np.inf
            for index in range(0, draws.shape[1], 2):
                radius = scale * np.sqrt(np.float32(-2) * np.log(np.float32(_next_uniform(key, row))))
                angle = np.float32(2 * math.pi * _next_uniform(key, row))
                draws[row, index, axis] = location + radius * np.cos(angle)
                if index + 1 < draws.shape[1]:
                    draws[row, index + 1, axis] = location + radius * np.sin(angle)
    return is_valid


@kernel
def _sample_discrete(scores: np.ndarray, key: np.ndarray, actions: np.ndarray, logits: np.ndarray) -> None:
    """`logits` is log count at an action's first draw, and -inf at its others.

    A row with no legal action or a NaN propagates that to `logits`, and the search reports it.
    """
    first_index = np.full(scores.shape[1], -1)
    for row in range(len(scores)):
        max_score = scores[row].max()
        if not math.isfinite(max_score):
            logits[row] = max_score
            continue
        cumulative = np.exp(scores[row].astype(np.float64) - max_score).cumsum()
        for index in range(actions.shape[1]):
            action = actions[row, index] = np.searchsorted(cumulative, _next_uniform(key, row) * cumulative[-1])
            first_index[action] = index if first_index[action] < 0 else first_index[action]
            logits[row, first_index[action]] += 1
        for index in range(actions.shape[1]):
            logits[row, index], first_index[actions[row, index]] = np.log(logits[row, index]), -1
