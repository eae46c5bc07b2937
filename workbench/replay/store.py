"""The arrays of a replay buffer, and its write path.

Steps are validated and copied into a small staging area. One kernel call commits them to the ring when the area is full
or before a read. A step is added only once the counter advances, so an error or interrupt changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.core.addresses import allocate_aligned_zeros
from workbench.core.memory import require_memory
from workbench.replay import timeline as tl
from workbench.replay.infos import InfoEntry, Infos
from workbench.replay.layout import Layout, PromotionRequired, as_numeric_array, gather_tree

REQUIRED_FIELDS = ("obs", "action", "reward", "next_obs", "terminated")
_LARGE_OBS_BYTES = 1024
_STAGING_BYTES = 1 << 18
_STAGED_STEP_BYTES = tl.STAGED_STEP.itemsize
_BOOL = np.dtype(bool)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Store:
    """Storage for `capacity` steps. Call `flush` before reading any array."""

    def __init__(self, capacity: int, n_envs: int, obs: Layout, action: Layout, first_id: int = 0) -> None:
        require_memory(self.estimate_bytes(capacity, n_envs, obs, action), f"A buffer of {capacity:,} steps")
        steps, self.actions, self.obs = _allocate_tables(capacity, action.size, obs.size)
        self.timeline = tl.Timeline(steps, n_envs, first_id)
        self._n_envs = n_envs
        self.infos = Infos(capacity)
        self.obs_layout, self.action_layout = obs, action
        self.tails = np.zeros((0, obs.size), np.uint8)
        self._free_tails = np.zeros(0, np.int32)
        self.on_commit: Callable[[int, int], None] | None = None
        """Called with the first id and the count of the steps about to be committed."""
        self.staging_capacity = min(capacity, max(n_envs, _STAGING_BYTES // (2 * obs.size + action.size + 12)))
        """The maximum number of steps that one call can stage."""
        self._counters = self.timeline.counters.data  # a memoryview indexes faster than an array
        self._staged_info: dict[int, list[InfoEntry]] = {}
        self._build_staging()

    @staticmethod
    def estimate_bytes(capacity: int, n_envs: int, obs: Layout, action: Layout) -> int:
        """Return the size at `capacity`, without info and final observations."""
        return capacity * (obs.size + action.size + tl.STEP.itemsize + 4 * (n_envs > 1))

    @property
    def added(self) -> int:
        counters = self._counters
        return counters[tl.ADDED] + counters[tl.STAGED] - counters[tl.COMMITTED]

    @property
    def nbytes(self) -> int:
        arrays: list[np.ndarray] = [
            self.obs,
            self.actions,
            self.tails,
            self._free_tails,
            self.timeline.steps,
            self.timeline.order,
        ]
        arrays += [array for column in self.infos.columns.values() for array in (column.values, column.lap)]
        return sum(array.nbytes for array in arrays)

    def stage_step(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        """Stage one step of env 0."""
        row = self._counters[tl.STAGED]
        if row == self.staging_capacity:
            self.flush()
            row = 0
        if type(reward) is not float or not -_FLOAT32_MAX <= reward <= _FLOAT32_MAX:
            reward = _validate_rewards(reward, ())
        if type(terminated) is not bool:
            terminated = _validate_flags("terminated", terminated, ())
        if type(truncated) is not bool:
            truncated = _validate_flags("truncated", truncated, ())
        try:
            self._write_obs(row, obs, ())
            self._write_next_obs(row, next_obs, ())
            self._write_action(row, action, ())
        except PromotionRequired as promotion:
            self._promote_field(promotion)
            return self.stage_step(obs, action, reward, next_obs, terminated, truncated, info)
        self._staged_steps[row] = (reward, 0, terminated, truncated, tl.LINK)
        if info is not None or self._staged_info:
            self._stage_info([info], row, 1)
        self._counters[tl.STAGED] = row + 1

    def stage(
        self,
        env: np.ndarray | None,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        start: Any = tl.LINK,
        commit: bool = True,
    ) -> None:
        """Stage N ≤ `staging_capacity` steps, whose fields are [N, ...]. With `commit=False`, only validate them.

        `env` [N] is None for one step of each env, continuing its episode.
        """
        count, row = self._n_envs if env is None else len(env), self._counters[tl.STAGED]
        if row + count > self.staging_capacity:
            self.flush()
            row = 0
        rows, leading_shape = slice(row, row + count), (count,)
        if env is None:  # one copy of bytes is far faster than filling three columns
            self._staged_bytes[row * _STAGED_STEP_BYTES : (row + count) * _STAGED_STEP_BYTES] = self._all_envs_template
        else:
            self._env[rows], self._start[rows], self._truncated[rows] = env, start, False
        self._reward[rows] = _validate_rewards(reward, leading_shape)
        self._terminated[rows] = _validate_flags("terminated", terminated, leading_shape)
        if truncated is not False:
            self._truncated[rows] = _validate_flags("truncated", truncated, leading_shape)
        try:
            self._write_obs(rows, obs, leading_shape)
            self._write_next_obs(rows, next_obs, leading_shape)
            self._write_action(rows, action, leading_shape)
        except PromotionRequired as promotion:
            self._promote_field(promotion)
            return self.stage(env, obs, action, reward, next_obs, terminated, truncated, info, start, commit)
        if info is not None or self._staged_info:
            self._stage_info(info, row, count)
        if commit:
            self._counters[tl.STAGED] = row + count

    def stage_batch(self, env: np.ndarray, steps: Mapping[str, Any], start: Any, commit: bool = True) -> None:
        required = (steps[name] for name in REQUIRED_FIELDS)
        self.stage(env, *required, steps.get("truncated", False), steps.get("info"), start, commit)  # type: ignore[call-arg]

    def flush(self) -> None:
        counters, timeline = self._counters, self.timeline
        staged = counters[tl.STAGED]
        if not staged:
            return
        first_id = counters[tl.ADDED] - counters[tl.COMMITTED]
        # Both calls are idempotent, in case of an interrupt before the commit.
        if self._staged_info:
            for row, entries in self._staged_info.items():
                if row < staged:
                    self.infos.write(first_id, entries)
            self._staged_info = {}
        if self.on_commit is not None:
            self.on_commit(first_id, staged)
        while status := tl.commit(
            *self._staging,
            self.obs,
            self.actions,
            self.tails,
            self._free_tails,
            timeline.steps,
            timeline.lanes,
            timeline.order,
            timeline.counters,
        ):
            self._grow_tails() if status == tl.NEEDS_TAILS else timeline.grow_lanes()

    def load_steps(
        self, columns: Mapping[str, np.ndarray], obs: np.ndarray, actions: np.ndarray, tails: np.ndarray
    ) -> None:
        """Load N ≤ capacity steps into an empty store: `SAVED_COLUMNS`, rows [N, bytes] by slot, and final obs."""
        self.timeline.rebuild(columns, (self.obs, obs), (self.actions, actions))
        self.tails, self._free_tails = tails.copy(), np.zeros(len(tails), np.int32)

    def truncate(self, env: int) -> None:
        self.flush()
        self.timeline.truncate(env, self._free_tails)

    def read_obs(self, indices: np.ndarray, leading_shape: tuple[int, ...], key: str | None = None) -> Any:
        """Read observations, or their entry `key`, at `indices` [N] (slots or `follow` values)."""
        node = self.obs_layout.tree
        if key is not None:
            if not isinstance(node, Mapping) or key not in node:
                raise ValueError(
                    f"The stored observations have no {key!r}. Hindsight needs dict observations with "
                    "'achieved_goal' and 'desired_goal'."
                )
            node = node[key]
        return gather_tree(node, self.obs, self.tails, indices, leading_shape)

    def read_actions(self, slots: np.ndarray, leading_shape: tuple[int, ...]) -> Any:
        return gather_tree(self.action_layout.tree, self.actions, self.actions, slots, leading_shape)

    def _stage_info(self, info: Any, row: int, count: int) -> None:
        entries: list[InfoEntry] = []
        if isinstance(info, Mapping):
            self.infos.stage_columns(info, np.arange(row, row + count), entries)
        elif info is not None:
            if not isinstance(info, Sequence | np.ndarray) or len(info) != count:
                raise ValueError(f"info must be a dict of arrays, or {count} dicts: one for each step")
            for offset, step_info in enumerate(info):
                if not (step_info is None or isinstance(step_info, dict | Mapping)):
                    raise TypeError(f"info must be a dict, not {type(step_info).__name__}")
                if step_info:
                    self.infos.stage_step(step_info, row + offset, entries)
        if entries:
            self._staged_info[row] = entries
        else:
            self._staged_info.pop(row, None)  # stale entries of a rejected step

    def _build_staging(self) -> None:
        self._staged_steps = np.zeros(self.staging_capacity, tl.STAGED_STEP)
        self._reward, self._env, self._terminated, self._truncated, self._start = (
            self._staged_steps[name] for name in ("reward", "env", "terminated", "truncated", "start")
        )
        self._env[: self._n_envs] = range(self._n_envs)
        self._staged_bytes = self._staged_steps.view(np.uint8).data
        self._all_envs_template = self._staged_bytes[: self._n_envs * _STAGED_STEP_BYTES].tobytes()
        obs, next_obs = np.zeros((2, self.staging_capacity, self.obs_layout.size), np.uint8)
        actions = np.zeros((self.staging_capacity, self.action_layout.size), np.uint8)
        self._staging = (self._staged_steps, obs, next_obs, actions)
        self._write_obs = self.obs_layout.create_writer("obs", obs)
        self._write_next_obs = self.obs_layout.create_writer("next_obs", next_obs)
        self._write_action = self.action_layout.create_writer("action", actions)

    def _grow_tails(self) -> None:
        old_size = len(self.tails)
        max_rows = self.timeline.capacity + len(self.timeline.lanes) + 1
        # Large rows grow in small increments, to stay close to one stored copy of each frame.
        new_size = min(
            max_rows, old_size + 16 + (old_size // 16 if self.obs_layout.size > _LARGE_OBS_BYTES else old_size)
        )
        require_memory(new_size * self.obs_layout.size, f"Storing the final observations of {new_size:,} episodes")
        tails = np.zeros((new_size, self.obs_layout.size), np.uint8)
        tails[:old_size] = self.tails
        free = np.arange(new_size - 1, -1, -1, dtype=np.int32)
        self.tails, self._free_tails, self._counters[tl.FREE_TAILS] = tails, free, new_size - old_size

    def _promote_field(self, promotion: PromotionRequired) -> None:
        self.flush()
        is_obs = promotion.leaf in self.obs_layout.leaf_specs
        old_layout = self.obs_layout if is_obs else self.action_layout
        new_layout = old_layout.promote_leaf(promotion.leaf, promotion.dtype)
        require_memory(self.timeline.capacity * new_layout.size, f"Promoting a field to {promotion.dtype}")
        row_count = len(self.obs) if self.added > self._counters[tl.SIZE] else self._counters[tl.SIZE]
        updated = object.__new__(Store)
        vars(updated).update(vars(self))
        if is_obs:
            updated.obs, updated.tails = (
                old_layout.repack_rows(self.obs, row_count, new_layout),
                old_layout.repack_rows(self.tails, len(self.tails), new_layout),
            )
            updated.obs_layout = new_layout
        else:
            updated.actions, updated.action_layout = (
                old_layout.repack_rows(self.actions, row_count, new_layout),
                new_layout,
            )
        updated._build_staging()
        vars(self).update(vars(updated))  # atomic, so that the rows always match the layout

    def __getstate__(self) -> dict[str, Any]:
        """For `copy.deepcopy`: the writers and views belong to this object's staging area."""
        self.flush()
        return {
            key: value
            for key, value in vars(self).items()
            if not key.startswith(("_write", "_counters", "_staged_bytes"))
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._counters = self.timeline.counters.data
        self._build_staging()


def _allocate_tables(capacity: int, action_size: int, obs_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Allocate steps, actions and observations interleaved by row, so that a random read has one cache miss.

    Large observations get a separate table, which can be saved without a copy.
    """
    step_size, is_interleaved = tl.STEP.itemsize, obs_size <= _LARGE_OBS_BYTES
    row_bytes = step_size + action_size + is_interleaved * obs_size
    rows = allocate_aligned_zeros(capacity * -(-row_bytes // 8) * 8).reshape(capacity, -1)
    steps, actions, obs, _ = np.split(rows, [step_size, step_size + action_size, row_bytes], axis=1)
    return steps.view(tl.STEP)[:, 0], actions, obs if is_interleaved else np.zeros((capacity, obs_size), np.uint8)


def _validate_rewards(value: Any, leading_shape: tuple[int, ...]) -> Any:
    if not leading_shape and isinstance(value, np.floating | np.integer | int) and abs(float(value)) <= _FLOAT32_MAX:
        return value
    array = value if type(value) is np.ndarray and value.dtype.kind == "f" else as_numeric_array("reward", value)
    if array.shape != leading_shape:
        raise ValueError(f"reward has shape {array.shape}, but the buffer expects {leading_shape}")
    if (
        not math.hypot(*(array.tolist() if leading_shape else [array.item()])) <= _FLOAT32_MAX
    ):  # on a few numbers, faster than NumPy
        raise ValueError(f"reward must be finite as a float32, not {value!r:.60}")
    return array


def _validate_flags(name: str, value: Any, leading_shape: tuple[int, ...]) -> Any:
    if value is False or (type(value) is np.ndarray and value.dtype is _BOOL and value.shape == leading_shape):
        return value
    if type(value) is np.bool_ and not leading_shape:
        return value
    array = np.asarray(value)
    if array.dtype.kind != "b" and not (array.dtype.kind in "iuf" and ((array == 0) | (array == 1)).all()):
        raise TypeError(f"{name} must be True or False, not {value!r:.60}")
    if array.shape != leading_shape:
        raise ValueError(f"{name} has shape {array.shape}, but the buffer expects {leading_shape}")
    return array
