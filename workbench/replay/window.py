"""Builds a batch from sampled slots, combining stacks, n-step returns, sequences and hindsight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.core.batch import Batch, iterate_leaves, tree_map
from workbench.replay.store import Store
from workbench.replay.timeline import Overrides

NEXT_OBS_MISSING = "next_obs_missing"
"""The field of a batch, and the info key of a stored step, that marks `next_obs` as a placeholder."""


class Window:
    """The input of a relabeller: B sampled steps, each with the W consecutive steps that its targets need.

    W is 1 for plain sampling, and grows with `n_step` and sequence length. Where an episode ends sooner,
    its last step is repeated. Everything read from a window is a copy.
    """

    def __init__(self, store: Store, slots: np.ndarray, rng: np.random.Generator) -> None:
        self._store, self._slots = store, slots
        self.rng = rng
        """The buffer's generator. Use it to keep seeded runs reproducible."""

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, rows: np.ndarray) -> Window:
        """Return the windows at `rows`."""
        return Window(self._store, self._slots.take(rows, axis=0), self.rng)

    def reach(self) -> np.ndarray:
        """[2, B]: the number of stored steps of the episode before each sampled step, and after it."""
        return self._store.timeline.get_extents(self._get_sampled_slots())

    def achieved_at(self, offsets: np.ndarray) -> Any:
        """[B, ...]: the goal achieved by the step `offsets` [B] after the sampled one, within its episode."""
        offsets = np.ascontiguousarray(offsets, np.int64)
        if offsets.shape != (len(self),):
            raise ValueError(f"offsets has shape {offsets.shape}, but there are {len(self)} sampled steps")
        return self._read_next_obs(
            self._store.timeline.shift_slots(self._get_sampled_slots(), offsets), "achieved_goal"
        )

    def next_obs(self, key: str) -> Any:
        """[B * W, ...]: one entry of the observation after each step, unstacked."""
        return self._read_next_obs(self._slots.ravel(), key)

    def terminated(self) -> np.ndarray:
        """[B * W]: the stored flags."""
        return self._store.timeline.steps["terminated"][self._slots.ravel()]

    def info(self) -> Batch:
        """The stored info, each field [B * W, ...]."""
        infos = self._store.infos
        return infos.read(self._store.timeline.get_ids(self._slots.ravel())) if infos.columns else Batch.wrap({})

    @property
    def width(self) -> int:
        return self._slots.shape[1]

    def _get_sampled_slots(self) -> np.ndarray:
        return np.ascontiguousarray(self._slots[:, 0])

    def _read_next_obs(self, slots: np.ndarray, key: str) -> Any:
        follow = self._store.timeline.steps["follow"][slots].astype(np.int64)
        return self._store.read_obs(follow, follow.shape, key)


class Relabelling(NamedTuple):
    """New goals for R of the sampled steps, and the rewards and terminations of their windows."""

    rows: np.ndarray
    """[R], indices into the window."""
    goal: Any
    """[R, ...]"""
    reward: np.ndarray
    """[R * W]"""
    terminated: np.ndarray
    """[R * W]"""


class Relabeller(Protocol):
    """The interface of the `hindsight` argument."""

    def relabel(self, window: Window) -> Relabelling: ...


def read_windows(
    store: Store,
    slots: np.ndarray,
    stack: int = 1,
    n_step: int = 1,
    gamma: float = 1.0,
    length: int | None = None,
    hindsight: Relabeller | None = None,
    rng: np.random.Generator | None = None,
    read_obs: Callable[[Store, np.ndarray, tuple[int, ...]], Any] = Store.read_obs,
) -> dict[str, Any]:
    """The fields of the transitions at `slots` [B] or, given a `length` T, of the sequences [B, T] from there."""
    timeline, sequence_length = store.timeline, length or 1
    if hindsight is None:
        columns = timeline.compute_transitions(slots, sequence_length, n_step, gamma)
    else:
        if not hasattr(hindsight, "relabel"):
            raise TypeError(f"hindsight must be a Hindsight or have a relabel method like it, not {hindsight!r}")
        width = sequence_length + n_step - 1
        window = Window(store, timeline.get_window_slots(slots, width), rng or np.random.default_rng())
        relabelling = hindsight.relabel(window)
        if (NEXT_OBS_MISSING,) in store.infos.columns:
            relabelling = _exclude_missing_next_obs(relabelling, window)
        columns = timeline.compute_transitions(
            slots, sequence_length, n_step, gamma, _create_overrides(relabelling, len(slots), width)
        )
    leading_shape: tuple[int, ...] = (len(slots),) if length is None else (len(slots), length)
    if length is not None:
        columns = (*(column.reshape(leading_shape) for column in columns[:-1]), columns[-1])
    returns, discount, terminated, truncated, ids, indices = columns

    first = indices[0]
    obs_indices, frames_shape = indices[:2].ravel(), leading_shape
    if stack > 1:
        next_indices = np.column_stack((timeline.get_stack_slots(indices[2], stack - 1), indices[1]))
        obs_indices, frames_shape = (
            np.concatenate((timeline.get_stack_slots(first, stack), next_indices)).ravel(),
            (*leading_shape, stack),
        )
    obs, next_obs = _split_obs_pair(read_obs(store, obs_indices, (2, *frames_shape)))
    fields = {
        "obs": obs,
        "action": store.read_actions(first, leading_shape),
        "reward": returns,
        "next_obs": next_obs,
        "terminated": terminated,
        "truncated": truncated,
        "discount": discount,
    }
    if store.infos.columns:
        fields["info"] = store.infos.read(timeline.get_ids(indices[2]).reshape(leading_shape))
    if hindsight is not None:
        _substitute_goals(fields, relabelling, len(frames_shape))
    if length is not None:
        padding = ids < 0
        for _, leaf in iterate_leaves(fields):
            leaf[padding] = None if leaf.dtype.hasobject else 0
        fields["mask"] = ~padding
    fields["id"] = ids
    return fields


def _exclude_missing_next_obs(relabelling: Relabelling, window: Window) -> Relabelling:
    """Drop the rows of `relabelling` whose window has a step without a recorded achieved goal."""
    missing = window.info()[NEXT_OBS_MISSING].reshape(len(window), window.width)
    kept = ~missing[relabelling.rows].any(axis=1)
    reward, terminated = (
        np.reshape(values, (-1, window.width))[kept] for values in (relabelling.reward, relabelling.terminated)
    )
    goal = tree_map(lambda leaf: leaf[kept], relabelling.goal)
    return Relabelling(np.asarray(relabelling.rows)[kept], goal, reward.ravel(), terminated.ravel())


def _split_obs_pair(pair: Any) -> tuple[Any, Any]:
    """Split `pair` [2, ...] into `obs` and `next_obs`. One read saves a call and lets the allocator reuse blocks."""
    if type(pair) is not Batch and type(pair) is not tuple:
        return pair[0], pair[1]
    first, second = zip(*map(_split_obs_pair, pair.values() if type(pair) is Batch else pair), strict=True)
    if type(pair) is tuple:
        return first, second
    return Batch.wrap(dict(zip(pair, first, strict=True))), Batch.wrap(dict(zip(pair, second, strict=True)))


def _create_overrides(relabelling: Relabelling, count: int, width: int) -> Overrides:
    shape, override_rows = (len(relabelling.rows), width), np.full(count, -1, np.int64)
    override_rows[relabelling.rows] = np.arange(len(relabelling.rows))
    reward, terminated = np.array(relabelling.reward, np.float32), np.array(relabelling.terminated, np.bool_)
    if reward.size != terminated.size or reward.size != shape[0] * width:
        raise ValueError(
            f"relabel must return {shape[0]} x {width} rewards and terminations, "
            f"not {reward.size} and {terminated.size}"
        )
    return override_rows, reward.reshape(shape), terminated.reshape(shape)


def _substitute_goals(fields: dict[str, Any], relabelling: Relabelling, leading_ndim: int) -> None:
    def substitute(stored: np.ndarray, goal: np.ndarray) -> np.ndarray:
        expected = stored.shape[leading_ndim:]
        if goal.shape != (len(relabelling.rows), *expected):
            raise ValueError(f"A new goal has shape {goal.shape[1:]}, but desired_goal has {expected}")
        if goal.dtype != stored.dtype:
            stored = stored.astype(np.promote_types(stored.dtype, goal.dtype))
        stored[relabelling.rows] = goal[(slice(None), *[None] * (leading_ndim - 1))]
        return stored

    for obs in (fields["obs"], fields["next_obs"]):
        obs["desired_goal"] = tree_map(substitute, obs["desired_goal"], relabelling.goal)
    fields["relabelled"] = np.zeros(fields["reward"].shape, bool)
    fields["relabelled"][relabelling.rows] = True
