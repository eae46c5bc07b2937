"""The uniform replay buffer, and the base class of the prioritised one."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.core.array_files import Arrays
from workbench.core.batch import Batch, tree_map
from workbench.core.checks import Count, Natural, validate_arguments
from workbench.core.display import Viewable
from workbench.core.jit import kernel
from workbench.core.memory import format_bytes, require_memory
from workbench.core.read_only import make_read_only
from workbench.core.state import Stateful, check_keys, make_state_keys
from workbench.replay import files
from workbench.replay.bulk import chunk_batch, chunk_store, validate_env_indices
from workbench.replay.infos import InfoEntry
from workbench.replay.layout import Layout
from workbench.replay.store import Store
from workbench.replay.timeline import ADDED, SIZE, STEP, Timeline
from workbench.replay.window import Relabeller, read_windows

if TYPE_CHECKING:
    from workbench.replay.device_table import DeviceTable

MAX_CAPACITY = 2**31 - 2**20
_MAX_SAMPLING_ATTEMPTS = 16


class ReplayBuffer(Viewable, Stateful):
    """The latest `capacity` steps of `n_envs` envs together, sampled uniformly.

    Observations and actions are arrays, or dicts and tuples of them. Each observation is stored once, and
    with `stack` > 1 it is read as [B, stack, ...], oldest first, padded with the episode's first frame.
    """

    state_keys = make_state_keys("capacity", "stack", "n_envs", "rng", "spaces", "players")
    _kinds: dict[str, type[ReplayBuffer]] = {}  # noqa: RUF012
    spaces: Any = None
    """The observation and action spaces, set by a collector."""
    players = 1
    """The number of alternating players, set by a collector."""
    unsaved: tuple[str, ...] = ("_device_table",)
    storage_attributes: tuple[str, ...] = ("_store", "_all_envs")
    """Those that hold the steps, which a checkpoint stores through `contents`."""

    @validate_arguments
    def __init__(self, capacity: Count, stack: Count = 1, n_envs: Count = 1, seed: Natural | None = None) -> None:
        require_memory(capacity * STEP.itemsize, f"The index of a buffer of {capacity:,} steps")
        if not n_envs <= capacity <= MAX_CAPACITY:
            raise ValueError(f"capacity must lie between n_envs ({n_envs}) and {MAX_CAPACITY:,}, not {capacity:,}")
        self.capacity, self.stack, self.n_envs = capacity, stack, n_envs
        self.rng = np.random.default_rng(seed)
        self._store: Store | None = None
        self._all_envs = np.arange(n_envs)
        self._device_table: DeviceTable | None = None

    def copy_to_device(self, device: Any) -> None:
        """From now on, keep a copy of the observations on a torch `device` (None for no copy).

        `sample` then gathers `obs` and `next_obs` there, and returns them as tensors, unless it relabels goals.
        """
        from workbench.replay.device_table import DeviceTable  # imports torch

        self._device_table = None if device is None else DeviceTable(device)

    # Writing

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        info: Any = None,
        *,
        env: Any = None,
    ) -> None:
        """Copy in one step of each env. With `n_envs` > 1 every argument has a leading env axis.

        An episode ends where a step is terminated or truncated, or its `next_obs` is not the next `obs`.

        Args:
            info: a dict. With an env axis, a list of dicts or Gymnasium's dict of arrays.
            env: [N], the envs that the N leading rows belong to, when only some of them stepped.
        """
        store = self._store
        is_single_step = env is None and self.n_envs == 1
        if env is not None:
            env = validate_env_indices(env, self.n_envs)
            if len(env) == 0:
                return
            if len(env) > self.n_envs:
                raise ValueError(f"env has {len(env)} entries, but add takes at most n_envs={self.n_envs}. Use extend.")
        if store is None:
            store = self._create_store(
                obs, action, () if is_single_step else (self.n_envs,) if env is None else env.shape
            )
        if is_single_step:
            store.stage_step(obs, action, reward, next_obs, terminated, truncated, info)
        else:
            store.stage(env, obs, action, reward, next_obs, terminated, truncated, info)
        if self._store is None:
            self._initialize_store(store)

    def extend(self, steps: ReplayBuffer | Mapping[str, Any]) -> None:
        """Add many steps atomically: another buffer, or a batch of `add`'s fields in time order.

        A batch's fields are [N, ...], with an optional field `env` [N], or [T, n_envs, ...]. A step that its
        optional field `next_obs_missing` marks is skipped, unless it is terminated and so needs no `next_obs`.
        """
        if isinstance(steps, ReplayBuffer):
            if len(steps) == 0:
                return
            chunks = chunk_store((copy.deepcopy(self) if steps is self else steps)._get_flushed_store(), self.n_envs)
        else:
            chunks = chunk_batch(steps, self.n_envs, self.stack)
        first_chunk = next(chunks(1), None)
        if first_chunk is None:
            return
        store = self._store or self._create_store(first_chunk[0]["obs"], first_chunk[0]["action"], (1,))
        # A new store is discarded on an error, so only an existing one needs a validation pass.
        for commit in (False, True) if self._store else (True,):
            for chunk, env, start in chunks(store.staging_capacity):
                store.stage_batch(env, chunk, start, commit)
        store.flush()
        if self._store is None:
            self._initialize_store(store)

    def update_info(self, ids: Any, info: Mapping[str, Any]) -> None:
        """Add or overwrite info fields, each [N, ...], of the stored steps `ids` [N]."""
        entries: list[InfoEntry] = []
        if len(self._get_slots(ids)):
            infos = self._get_flushed_store().infos
            infos.stage_columns(info, np.array(ids, np.int64), entries)
            infos.write(0, entries)

    def end_episodes(self, env: Any = None) -> None:
        """Mark the open episode of each env (or of the given envs) as truncated, as when envs are reset early."""
        for index in self._all_envs if env is None else validate_env_indices(np.atleast_1d(env), self.n_envs):
            if self._store is not None:
                self._store.truncate(int(index))

    def reserve(self, obs: Any, action: Any) -> None:
        """Allocate storage for steps like `obs` and `action` (no env axis), so that a MemoryError is raised now."""
        if self._store is None:
            self._initialize_store(self._create_store(obs, action, ()))

    def estimate_bytes(self, obs: Any, action: Any) -> int:
        """Return the size at capacity for steps like `obs` and `action`, without info and final observations."""
        return Store.estimate_bytes(
            self.capacity, self.n_envs, Layout.from_example("obs", obs, ()), Layout.from_example("action", action, ())
        )

    # Sampling

    def sample(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        hindsight: Relabeller | None = None,
        *,
        full_stacks_only: bool = False,
    ) -> Batch:
        """Sample B transitions with replacement. The target is `reward + discount * V(next_obs)`.

        `obs`, `action` and `id` belong to the sampled step. `reward` sums up to `n_step` steps of its episode, and
        `next_obs`, `terminated`, `truncated` and `info` belong to the last of them. Steps with a partly overwritten
        stack are excluded, and so are padded stacks with `full_stacks_only`.
        """
        return self._sample_batch(batch_size, None, n_step, gamma, hindsight, full_stacks_only)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        n_step: int = 1,
        gamma: float = 0.99,
        hindsight: Relabeller | None = None,
        *,
        full_stacks_only: bool = False,
    ) -> Batch:
        """Sample B steps and read up to T = `length` transitions from each, as [B, T, ...].

        `mask` [B, T] is False past the end of the episode, where `id` is -1 and the rest is zero. With
        hindsight a sequence has one goal.
        """
        return self._sample_batch(
            batch_size, _validate_count("length", length), n_step, gamma, hindsight, full_stacks_only
        )

    def can_sample(self) -> bool:
        """Return whether any step can be sampled."""
        if self.stack == 1 or len(self) == 0:
            return len(self) > 0
        return bool(self.sampleable(self.ids[-self.n_envs :]).any() or self.sampleable().any())

    # Reading

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def added(self) -> int:
        """The number of steps ever added, which is the id of the next one."""
        return 0 if self._store is None else self._store.added

    @property
    def ids(self) -> range:
        """The ids of the stored steps, oldest first."""
        return range(self.added - len(self), self.added)

    @property
    def nbytes(self) -> int:
        """The allocated bytes. The OS commits pages as the buffer fills."""
        return 0 if self._store is None else self._get_flushed_store().nbytes

    def __getitem__(self, index: Any) -> Batch:
        """Return a read-only copy of steps, oldest first, with their `env`. A single step has only its info keys."""
        ids = self.ids
        if isinstance(index, slice):
            return make_read_only(self.read(ids[index]))
        positions = np.asarray(index)
        if positions.dtype.kind == "b" and positions.shape == (len(ids),):
            positions = np.flatnonzero(positions)
        if positions.size and positions.dtype.kind not in "iu":
            raise TypeError(f"Index a buffer with integers, a slice or a mask, not {index!r:.60}")
        if positions.size and not -len(ids) <= positions.min() <= positions.max() < len(ids):
            raise IndexError(f"Index {index!r:.60} is outside a buffer of {len(ids)} steps")
        steps = self.read(ids.start + positions.ravel().astype(np.int64) % max(len(ids), 1))
        if positions.ndim != 0:
            return make_read_only(tree_map(lambda leaf: leaf.reshape(positions.shape + leaf.shape[1:]), steps))
        step = steps[0]
        step.info = self._get_flushed_store().infos.read_step(int(step.id))
        return make_read_only(step)

    def read(
        self,
        ids: Any,
        n_step: int = 1,
        gamma: float = 0.99,
        hindsight: Relabeller | None = None,
        *,
        length: int | None = None,
        seed: int | None = None,
        players: int = 1,
    ) -> Batch:
        """Return the batch of `sample` (with a `length`, `sample_sequences`) for the steps `ids` [B], plus `env`.

        Hindsight samples goals from `seed`, so reading does not advance `rng`. With two alternating `players`, `reward`
        and `discount` are signed for the player who moves first.
        """
        if self._store is None and len(ids) == 0:
            return Batch()
        n_step, gamma = _validate_horizon(n_step, gamma)
        if players not in (1, 2):
            raise ValueError(f"players must be 1 or 2, not {players!r}")
        gamma = gamma if players == 1 else -gamma
        length = None if length is None else _validate_count("length", length)
        slots, store = self._get_slots(ids), self._get_flushed_store()
        rng = self.rng if hindsight is None else np.random.default_rng(seed)
        fields = read_windows(store, slots, self.stack, n_step, gamma, length, hindsight, rng)
        return Batch.wrap({**fields, "env": store.timeline.steps["env"][slots].astype(np.int64)})

    def outline(self, ids: Any = None) -> Batch:
        """Return the metadata of the steps `ids` [N] (default: all), without reading observations.

        `id`, `env`, `reward`, `terminated` and `truncated` as added; `back` and `ahead`, the number of stored
        steps of the episode before and after; `ended`, whether the episode ends at this step.
        """
        slots = self._get_slots(self.ids if ids is None else ids)
        timeline = Timeline(np.zeros(1, STEP), 1) if self._store is None else self._get_flushed_store().timeline
        return Batch.wrap(timeline.get_metadata(slots))

    def neighbours(self, ids: Any, offsets: Any) -> np.ndarray:
        """The ids `offsets` steps later (or earlier) in the same episodes, or -1 where there are none."""
        ids, offsets = np.broadcast_arrays(ids, offsets)
        slots, timeline = self._get_slots(ids.ravel()), self._get_flushed_store().timeline
        flat_offsets = offsets.astype(np.int64).ravel()
        back, ahead = timeline.get_extents(slots)
        neighbour_ids = timeline.get_ids(timeline.shift_slots(slots, flat_offsets))
        return np.where((-back <= flat_offsets) & (flat_offsets <= ahead), neighbour_ids, -1).reshape(ids.shape)

    def id_in_slot(self, slot: int) -> int | None:
        """Return the id of the step in `slot` of the ring, or None if `slot` is empty."""
        return int(self._get_flushed_store().timeline.get_ids(np.array(slot))) if 0 <= slot < len(self) else None

    def episode(self, step_id: int) -> np.ndarray:
        """Return the ids of the stored steps of the episode that contains `step_id`."""
        step = self.outline([step_id])[0]
        return self.neighbours(step_id, np.arange(-step.back, step.ahead + 1))

    def episodes(self) -> Batch:
        """Return each stored episode's `last_id`, `env`, stored `length`, `terminated` and `truncated`.

        A time limit or a discontinuity in the observations truncates. An open episode has neither flag.
        """
        steps = self.outline()
        last = steps[steps.ahead == 0]
        truncated = last.truncated | (last.ended & ~last.terminated)
        return Batch(
            last_id=last.id, env=last.env, length=last.back + 1, terminated=last.terminated, truncated=truncated
        )

    def sampleable(self, ids: Any = None, full_stacks_only: bool = False) -> np.ndarray:
        """[N]: whether each of the steps `ids` (default: all) can be sampled."""
        slots = self._get_slots(self.ids if ids is None else ids)
        if self.stack == 1 or len(slots) == 0:
            return np.ones(len(slots), bool)
        return self._get_flushed_store().timeline.has_history(slots, self.stack, full_stacks_only)

    def probabilities(self) -> np.ndarray:
        """[N]: the sampling probability of each stored step, oldest first."""
        return self._normalise_probabilities(np.ones(len(self)))

    # Files

    def save(self, path: str | os.PathLike[str], *, skip_info: Collection[str] = ()) -> None:
        """Write the buffer to `path` atomically. Info keys that are not plain data must be listed in `skip_info`."""
        files.write_file(path, self.contents([skip_info] if isinstance(skip_info, str) else skip_info))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ReplayBuffer:
        """Load a uniform or prioritised buffer from `path`, with its RNG state."""
        with files.open_file(path) as file:
            return cls.from_contents(file)

    def contents(self, skip_info: Collection[str] = ()) -> files.Contents:
        """Return the header and arrays that `save` writes, for embedding in another file."""
        settings, arrays = self._serialize_settings()
        header = {"class": self._kind, "settings": settings, "rng": self.rng.bit_generator.state}
        store_header, steps = ({}, {}) if self._store is None else files.serialize_store(self._store, skip_info)
        return header | store_header, arrays | steps

    @classmethod
    def from_contents(cls, file: Arrays) -> ReplayBuffer:
        buffer = cls._kinds[file.header["class"]](**file.header["settings"])
        buffer.rng.bit_generator.state = file.header["rng"]
        with ThreadPoolExecutor(1) as pool:  # restoring priorities takes as long as loading the steps
            restoring = pool.submit(buffer._restore_arrays, file, file.header.get("added", 0))
            store = files.load_store(file, buffer.capacity, buffer.n_envs)
            restoring.result()
        buffer._attach_store(store)
        return buffer

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steps": copy.deepcopy(self.contents())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_keys(state, [*self.state_keys, "steps"], type(self).__name__)
        saved = self.from_contents(Arrays(*state["steps"]))
        super().load_state_dict({key: state[key] for key in self.state_keys})
        self.take_steps(saved)

    def take_steps(self, other: ReplayBuffer) -> None:
        """Move in the steps and priorities of `other`, which has the same settings and must not be used again."""
        vars(self).update({name: vars(other)[name] for name in other.storage_attributes})
        self._attach_store(other._store)

    def __repr__(self) -> str:
        extras = [f"{name}={value}" for name, value in (("stack", self.stack), ("n_envs", self.n_envs)) if value > 1]
        parts = [f"{len(self):,} of {self.capacity:,} steps", *extras, format_bytes(self.nbytes)]
        return f"{type(self).__name__}({', '.join(parts)})"

    # Hooks for sampling strategies

    _kind = "uniform"

    def _sample_slots(self, store: Store, count: int) -> np.ndarray:
        """Return `count` random slots, whose stacks may be partly overwritten."""
        slots = np.empty(count, np.int64)
        _scale_to_slots(self.rng.random(count), store.timeline.counters, slots)
        return slots

    def _add_weights(self, fields: dict[str, Any], slots: np.ndarray) -> None:
        """Add the fields that correct the bias of `_sample_slots`."""

    def _initialize_store(self, store: Store) -> None:
        """Attach a new `store`, which may already hold steps."""
        self._attach_store(store)

    def _attach_store(self, store: Store | None) -> None:
        self._store = store

    def _serialize_settings(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {"capacity": self.capacity, "stack": self.stack, "n_envs": self.n_envs}, {}

    def _restore_arrays(self, file: Arrays, added: int) -> None:
        """Read the arrays of `_serialize_settings`, concurrently with the steps."""

    # Internals

    def _sample_batch(
        self,
        count: int,
        length: int | None,
        n_step: int,
        gamma: float,
        hindsight: Relabeller | None,
        full_stacks_only: bool,
    ) -> Batch:
        count = _validate_count("batch_size", count)
        n_step, gamma = _validate_horizon(n_step, gamma)
        store = self._get_flushed_store()
        if not store.timeline.counters[ADDED]:
            raise ValueError("The buffer is empty")
        slots = (
            self._sample_slots(store, count)
            if self.stack == 1
            else self._sample_slots_with_history(store, count, full_stacks_only)
        )
        table = self._device_table if length is None and hindsight is None else None
        read_obs = Store.read_obs if table is None else table.read_obs
        fields = read_windows(store, slots, self.stack, n_step, gamma, length, hindsight, self.rng, read_obs)
        self._add_weights(fields, slots)
        return Batch.wrap(fields)

    def _sample_slots_with_history(self, store: Store, count: int, full_stacks_only: bool) -> np.ndarray:
        accepted = np.empty(0, np.int64)
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            slots = self._sample_slots(store, count)
            accepted = np.concatenate(
                (accepted, slots[store.timeline.has_history(slots, self.stack, full_stacks_only)])
            )
            if len(accepted) >= count:
                return accepted[:count]
        # Rejection sampling failed, so enumerate the valid slots.
        allowed = self.sampleable(None, full_stacks_only)
        if not allowed.any():
            state = "full" if full_stacks_only else "valid"
            raise ValueError(f"No stored step has a {state} stack of {self.stack} frames yet")
        probabilities = self.probabilities() * allowed
        probabilities = probabilities if probabilities.any() else allowed
        return self.rng.choice(self._get_slots(self.ids), count, p=probabilities / probabilities.sum())

    def _normalise_probabilities(self, weights: np.ndarray) -> np.ndarray:
        allowed = self.sampleable()
        weights = weights * allowed
        return weights / weights.sum() if weights.any() else allowed / max(allowed.sum(), 1)

    def _get_flushed_store(self) -> Store:
        if self._store is None:
            raise ValueError("The buffer is empty")
        self._store.flush()
        return self._store

    def _create_store(self, obs: Any, action: Any, leading_shape: tuple[int, ...]) -> Store:
        return Store(
            self.capacity,
            self.n_envs,
            Layout.from_example("obs", obs, leading_shape),
            Layout.from_example("action", action, leading_shape),
        )

    def _get_slots(self, ids: Any) -> np.ndarray:
        if isinstance(ids, range) and ids and ids == self.ids:
            return self._get_flushed_store().timeline.get_ordered_slots()
        ids = np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else np.asarray(ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(f"ids must be a 1-D sequence of integers, got {ids.dtype} of shape {ids.shape}")
        stored = self.ids
        if ids.size and not stored.start <= ids.min() <= ids.max() < stored.stop:
            raise IndexError(
                f"ids span {ids.min()} to {ids.max()}; only {stored.start} to {stored.stop - 1} are stored"
            )
        return ids.astype(np.int64) % self.capacity

    def __init_subclass__(cls) -> None:
        ReplayBuffer._kinds.setdefault(cls._kind, cls)


ReplayBuffer._kinds[ReplayBuffer._kind] = ReplayBuffer


@kernel
def _scale_to_slots(fractions: np.ndarray, counters: np.ndarray, slots: np.ndarray) -> None:
    """Map `fractions` in [0, 1) to `slots`: several times faster than `Generator.integers`."""
    for index in range(len(slots)):
        slots[index] = fractions[index] * counters[SIZE]


def _validate_count(name: str, value: int) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)


def _validate_horizon(n_step: int, gamma: float) -> tuple[int, float]:
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must lie between 0 and 1, not {gamma}")
    return _validate_count("n_step", n_step), float(gamma)
