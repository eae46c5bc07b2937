"""Splits bulk insertions into chunks that fit a store's staging area."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from workbench.core.batch import Batch, format_path, iterate_leaves, tree_map
from workbench.replay.layout import as_numeric_array
from workbench.replay.store import REQUIRED_FIELDS, Store
from workbench.replay.timeline import LINK
from workbench.replay.window import NEXT_OBS_MISSING, read_windows

Chunk = tuple[Mapping[str, Any], np.ndarray, Any]
"""Steps [N, ...], their env indices [N] and their `start` codes."""
Chunks = Callable[[int], Iterator[Chunk]]
"""Maps a chunk size to an iterator of chunks with at most that many steps."""


def validate_env_indices(env: Any, n_envs: int) -> np.ndarray:
    envs = np.asarray(env)
    if envs.ndim != 1 or (envs.size and (envs.dtype.kind not in "iu" or envs.min() < 0 or envs.max() >= n_envs)):
        raise ValueError(f"env must be a list of indices below n_envs ({n_envs}), not {env!r:.60}")
    return envs


def chunk_batch(steps: Mapping[str, Any], n_envs: int, stack: int) -> Chunks:
    if not isinstance(steps, Mapping):
        raise TypeError(f"extend takes a batch or a buffer, not {type(steps).__name__}")
    if steps and (missing := [name for name in REQUIRED_FIELDS if name not in steps]):
        raise ValueError(f"extend needs the fields {missing}")
    names = [name for name in (*REQUIRED_FIELDS, "truncated", "env", NEXT_OBS_MISSING) if name in steps]
    fields = {name: tree_map(partial(as_numeric_array, name), steps[name]) for name in names}
    if (info := steps.get("info")) is not None:
        fields["info"] = tree_map(np.asarray, info) if isinstance(info, Mapping) else np.asarray(info)
    leading_shape = fields["reward"].shape if fields else (0,)
    if not leading_shape or leading_shape[1:] not in ((), (n_envs,)):
        raise ValueError(f"reward must have shape [N] or [T, {n_envs}], not {list(leading_shape)}")
    for path, leaf in iterate_leaves(fields):
        if leaf.shape[: len(leading_shape)] != leading_shape:
            raise ValueError(f"{format_path(path)} has shape {leaf.shape}, but reward has {leading_shape}")
    count = int(np.prod(leading_shape))
    batch = tree_map(lambda leaf: leaf.reshape(count, *leaf.shape[len(leading_shape) :]), fields)
    if stack > 1 and "id" in steps and _is_stacked(batch, stack):
        raise ValueError(
            f"obs and next_obs are stacks already (stack={stack}). Pass the source buffer to extend instead."
        )
    default_envs = np.arange(count) % n_envs if len(leading_shape) == 2 else np.zeros(count, np.int64)
    envs = validate_env_indices(batch.env, n_envs) if "env" in batch else default_envs
    rows = _select_transitions(batch, envs) if NEXT_OBS_MISSING in batch else None

    def generate_chunks(size: int) -> Iterator[Chunk]:
        for start in range(0, count if rows is None else len(rows), size):
            index = slice(start, start + size) if rows is None else rows[start : start + size]
            yield batch[index], envs[index], LINK

    return generate_chunks


def _select_transitions(batch: Batch, envs: np.ndarray) -> np.ndarray:
    """Return the rows that need no missing `next_obs`, and mark in `batch` the episodes that end earlier."""
    missing, terminated = batch[NEXT_OBS_MISSING].astype(bool), batch.terminated.astype(bool)
    skipped = missing & ~terminated
    order = np.argsort(envs, kind="stable")
    precedes_skipped = np.zeros(len(envs), bool)
    precedes_skipped[order[:-1]] = skipped[order[1:]] & (np.diff(envs[order]) == 0)
    batch.truncated = np.where(precedes_skipped & ~terminated, True, batch.get("truncated", False))
    # Only hindsight reads the `next_obs` of a terminated step, and an info column slows sampling.
    if isinstance(batch.obs, Batch) and "achieved_goal" in batch.obs and (missing & terminated).any():
        batch.info = Batch(batch.get("info"), **{NEXT_OBS_MISSING: missing})
    return np.flatnonzero(~skipped)


def _is_stacked(batch: Batch, stack: int) -> bool:
    pairs = zip(iterate_leaves(batch.obs), iterate_leaves(batch.next_obs), strict=True)
    return all(
        obs.shape[1:2] == (stack,) and np.array_equal(obs[:, 1:], next_obs[:, :-1]) for (_, obs), (_, next_obs) in pairs
    )


def chunk_store(store: Store, n_envs: int) -> Chunks:
    """Return the unstacked steps of `store`, with env indices modulo `n_envs`."""
    timeline = store.timeline
    slots = timeline.get_ordered_slots()
    # Source envs that map to the same index are inserted consecutively.
    slots = slots[np.argsort(timeline.steps["env"][slots] // n_envs, kind="stable")]
    envs = timeline.steps["env"][slots] % n_envs

    def generate_chunks(size: int) -> Iterator[Chunk]:
        for start in range(0, len(slots), size):
            chunk_slots = slots[start : start + size]
            yield read_windows(store, chunk_slots), envs[start : start + size], timeline.get_start_codes(chunk_slots)

    return generate_chunks
