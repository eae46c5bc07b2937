"""Hindsight experience replay (Andrychowicz et al. 2017), applied while sampling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from workbench.core.batch import Batch, iterate_leaves, tree_map
from workbench.core.checks import NonFiniteError, validate_arguments
from workbench.core.spaces import convert_numbers, describe_value, get_success_flag
from workbench.core.state import make_state_keys
from workbench.replay.window import Relabelling, Window

Strategy = Literal["future", "final", "episode"]
GoalFunction = Callable[[Any, Any, Any], Any]
_BATCHING_ADVICE = (
    "It must map goals [N, ...] to [N], as `-(np.linalg.norm(a - b, axis=-1) > 0.05).astype(float)` does."
)


class Hindsight:
    """Relabels k / (k + 1) of the sampled steps with a goal achieved in their episode (section 4.5).

    Args:
        compute_reward: `(achieved_goal [N, ...], desired_goal [N, ...], info) -> reward [N]`.
        compute_terminated: the same signature, returning whether the goal terminates the episode. Omit it if it never
            does. Terminations unrelated to the goal, such as a crash, are preserved.
        strategy: the new goal is the one achieved by this step or a later one ("future"), by the
            episode's last stored step ("final"), or by any of its steps ("episode").
        k: the ratio of relabelled to original steps. `float("inf")` relabels all.
    """

    state_keys = make_state_keys("compute_reward", "compute_terminated", "strategy", "k")

    @validate_arguments
    def __init__(
        self,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
        strategy: Strategy = "future",
        k: float = 4,
    ) -> None:
        if not k >= 0:
            raise ValueError(f"k must be 0 or more, not {k}")
        self.compute_reward, self.compute_terminated = compute_reward, compute_terminated
        self.strategy, self.k = strategy, k

    def relabel(self, window: Window) -> Relabelling:
        rows = (window.rng.random(len(window)) >= 1 / (self.k + 1)).nonzero()[0]
        selected = window[rows]
        goal = selected.achieved_at(self.goal_offsets(selected))
        if len(rows) == 0:
            return Relabelling(rows, goal, np.zeros(0), np.zeros(0, bool))
        desired = goal if window.width == 1 else tree_map(lambda leaf: leaf.repeat(window.width, axis=0), goal)
        achieved, info = selected.next_obs("achieved_goal"), selected.info()
        reward = _call_batched("compute_reward", self.compute_reward, achieved, desired, info)
        reward = _validate_batched_result("compute_reward", reward, len(rows) * window.width)
        if not np.isfinite(reward).all():
            raise NonFiniteError("compute_reward returned a reward that is not finite")
        return Relabelling(rows, goal, reward, self._relabel_terminations(selected, achieved, desired, info))

    def goal_offsets(self, window: Window) -> np.ndarray:
        """[B]: the offset from each sampled step to the step that achieved its new goal. Override for a strategy."""
        back, ahead = window.reach()
        if self.strategy == "final":
            return ahead
        fractions = window.rng.random(len(window))
        if self.strategy == "future":
            return (fractions * (ahead + 1)).astype(np.int64)
        return (fractions * (back + ahead + 1)).astype(np.int64) - back

    def _relabel_terminations(self, window: Window, achieved: Any, desired: Any, info: Batch) -> np.ndarray:
        stored = window.terminated()
        if self.compute_terminated is None:
            success = get_success_flag(info)
            if success is not None and success.reshape(len(stored), -1)[stored].all(axis=1).any():
                raise ValueError(
                    "Episodes terminate on success, but compute_terminated is None. Pass Hindsight a "
                    "compute_terminated(achieved_goal, desired_goal, info), or define it on the env."
                )
            return stored
        terminated = _compute_terminations(self.compute_terminated, achieved, desired, info, len(stored))
        if stored.any():
            original_goal = window.next_obs("desired_goal")
            terminated = terminated | (
                stored & ~_compute_terminations(self.compute_terminated, achieved, original_goal, info, len(stored))
            )
        return terminated

    def __repr__(self) -> str:
        return f"Hindsight(strategy={self.strategy!r}, k={self.k:g})"


def _compute_terminations(function: GoalFunction, achieved: Any, desired: Any, info: Batch, count: int) -> np.ndarray:
    terminated = _call_batched("compute_terminated", function, achieved, desired, info)
    if np.ndim(terminated) == 0:
        # Gymnasium-Robotics returns one bool: always False (Fetch), or for a single step (mazes).
        goal = tree_map(lambda leaf: leaf[0], desired)
        if not terminated and not function(goal, goal, info[0]):
            return np.zeros(count, bool)
        steps = Batch.wrap({"achieved": achieved, "desired": desired, "info": info})
        terminated = [function(*steps[row].values()) for row in range(count)]
    return _validate_batched_result("compute_terminated", terminated, count).astype(bool, copy=False)


def _call_batched(name: str, function: GoalFunction, achieved: Any, desired: Any, info: Batch) -> Any:
    try:
        return function(achieved, desired, info)
    except (ValueError, TypeError, IndexError) as error:
        shapes = ", ".join(str(leaf.shape) for _, leaf in iterate_leaves(achieved))
        raise ValueError(
            f"{name} must be batched: for achieved_goal and desired_goal of shape {shapes} it raised "
            f"{type(error).__name__}: {error}. {_BATCHING_ADVICE}"
        ) from error


def _validate_batched_result(name: str, result: Any, count: int) -> np.ndarray:
    array = convert_numbers(result)
    if array is None or array.size != count:
        actual = describe_value(result) if array is None else f"shape {array.shape}"
        raise ValueError(f"{name} must be batched: for {count} goals it returned {actual}. {_BATCHING_ADVICE}")
    return array.reshape(count)
