"""The ring's index: all handling of wrap-around and episode boundaries.

Steps of all envs share one ring, in the order they were added: step `id` lies in slot `id % capacity`.
Each env has a lane that lists its own slots in time order, so any step of an episode is one look-up away.

An observation is stored once. A step's `follow` says where its `next_obs` is: in the slot of the
episode's next step or, when negative, in row `~follow` of the tails, which hold the final observation of
each episode.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.core.addresses import copy_bytes, prefetch
from workbench.core.jit import inlined, kernel, long_kernel

# Start codes: how a new step relates to the previous step of its env.
LINK, NEW_EPISODE, PARTIAL_EPISODE = 0, 1, 2
"""Continue if the observations match; start an episode; start one whose first steps were overwritten."""

STAGED_STEP = np.dtype(
    [("reward", "f4"), ("env", "i4"), ("terminated", "?"), ("truncated", "?"), ("start", "u1")], align=True
)
STEP = np.dtype(
    [
        ("position", "i8"),  # in the env's lane
        ("follow", "i4"),
        ("env", "i4"),
        ("before", "i4"),  # earlier steps of the episode, overwritten ones included
        ("after", "i4"),  # later steps, or -1 while the episode is open
        ("reward", "f4"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("headless", "?"),
    ],
    align=True,
)
LANE = np.dtype(
    [
        ("oldest", "i8"),  # position of the oldest stored step
        ("end", "i8"),  # position of the next step
        ("tail", "i4"),  # tail row of the open episode, or -1
        ("length", "i4"),  # steps in the open episode
        ("headless", "?"),
    ],
    align=True,
)

SAVED_COLUMNS = {"env": "i4", "reward": "f4", "terminated": "?", "truncated": "?", "start": "u1", "final": "?"}
"""The columns from which the index is rebuilt. A step is `final` if its `next_obs` is in the tails."""

# Entries of `Timeline.counters`. Kernels update them, so an interrupt cannot separate them from the data.
ADDED, SIZE, STAGED, COMMITTED, FREE_TAILS = range(5)
DONE, NEEDS_TAILS, NEEDS_LANES = range(3)
_PREFETCH_DISTANCE = 24

Rows = tuple[np.ndarray, np.ndarray]
"""A table of the ring, and a contiguous copy [N, bytes] of its first N slots."""
Overrides = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each slot, -1 or a row [N]; and the rewards and terminations [R, W] to use in that row's window."""
_NO_OVERRIDES = (np.zeros(0, np.int64), np.zeros((0, 1), np.float32), np.zeros((0, 1), np.bool_))


class Timeline:
    """Maps slots to episodes. Arguments called `slots` are int64 [N] and must hold stored steps."""

    def __init__(self, steps: np.ndarray, n_envs: int, first_id: int = 0) -> None:
        """`steps` is zeroed memory [capacity] of dtype STEP."""
        capacity = self.capacity = len(steps)
        self.steps = steps
        self.lanes = np.zeros(n_envs, LANE)
        self.lanes["tail"] = -1
        self.lanes["oldest"] = self.lanes["end"] = first_id
        # A single env's positions are its ids, so it needs no table.
        self.order = np.zeros((n_envs, 0 if n_envs == 1 else capacity // n_envs + 2), np.int32)
        self.counters = np.array([first_id, 0, 0, 0, 0], np.int64)

    def get_window_slots(self, slots: np.ndarray, width: int) -> np.ndarray:
        """[N, W]: from each slot, the next W steps of its episode. Where there are fewer, the last is repeated."""
        if width == 1:
            return slots[:, None]
        offsets = np.arange(len(slots) * width, dtype=np.int64) % width
        return self.shift_slots(slots.repeat(width), offsets).reshape(-1, width)

    def compute_transitions(
        self, slots: np.ndarray, length: int, n_step: int, gamma: float, overrides: Overrides = _NO_OVERRIDES
    ) -> tuple[np.ndarray, ...]:
        """The T = `length` consecutive transitions from each slot, each spanning up to `n_step` steps.

        Returns six arrays, flat over [N, T]. With m the steps taken: the return Σ_{i<m} γ^i r_{t+i}
        (Sutton and Barto 2018, eq. 7.1); the discount γ^m, or 0 after termination; the last step's terminated
        and truncated flags; the first step's id, or -1 beyond the episode's end; and the indices [3, N * T]:
        the first slot, the last step's `follow`, and the last slot.
        """
        count = len(slots) * length
        results = (
            np.empty(count, np.float32),
            np.empty(count, np.float32),
            np.empty(count, np.bool_),
            np.empty(count, np.bool_),
            np.empty(count, np.int64),
            np.empty((3, count), np.int64),
        )
        _compute_transitions(self.steps, self.counters, slots, length, n_step, gamma, *overrides, *results)
        return results

    def get_extents(self, slots: np.ndarray) -> np.ndarray:
        """[2, N]: how many stored steps of its episode lie before each slot, and how many after."""
        result = np.empty((2, len(slots)), np.int64)
        _get_extents(self.steps, self.lanes, slots, result)
        return result

    def get_metadata(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """The fields of `ReplayBuffer.outline`, in one pass over the rows."""
        numbers, flags = np.empty((4, len(slots)), np.int64), np.empty((3, len(slots)), np.bool_)
        reward = np.empty(len(slots), np.float32)
        _get_metadata(self.steps, self.lanes, self.counters, slots, numbers, flags, reward)
        names = ("id", "env", "back", "ahead", "terminated", "truncated", "ended", "reward")
        return dict(zip(names, (*numbers, *flags, reward), strict=True))

    def shift_slots(self, slots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """[N]: the slot `offsets` steps later (or earlier), stopping at the stored ends of the episode."""
        result = np.empty(len(slots), np.int64)
        _shift_slots(self.steps, self.lanes, self.order, slots, offsets, result)
        return result

    def get_stack_slots(self, slots: np.ndarray, depth: int) -> np.ndarray:
        """[N, depth]: the slots up to each slot, oldest first, padded with the episode's first."""
        offsets = np.arange(len(slots) * depth, dtype=np.int64) % depth - (depth - 1)
        return self.shift_slots(np.repeat(slots, depth), offsets).reshape(-1, depth)

    def has_history(self, slots: np.ndarray, depth: int, unpadded: bool = False) -> np.ndarray:
        """[N]: whether the stack of `depth` frames at each slot is the one that the agent observed."""
        back = self.get_extents(slots)[0]
        if unpadded:
            return back >= depth - 1
        return (back >= depth - 1) | ((back == self.steps["before"][slots]) & ~self.steps["headless"][slots])

    def get_start_codes(self, slots: np.ndarray) -> np.ndarray:
        """[N]: the start code that reproduces each step's episode boundary in another store."""
        return self.export_columns(slots)[0]["start"]

    def export_columns(self, slots: np.ndarray, *tables: Rows) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the `SAVED_COLUMNS` [N] of `slots`, and the tail row of each final step.

        Two optional `tables` have their rows at `slots` copied out of the ring while those are in the CPU cache.
        """
        columns = {name: np.empty(len(slots), dtype) for name, dtype in SAVED_COLUMNS.items()}
        tail_rows, empty = np.empty(len(slots), np.int32), np.empty((0, 0), np.uint8)
        obs, actions = tables or [(empty, empty)] * 2
        arrays = [*columns.values(), tail_rows, *obs, *actions]
        return columns, tail_rows[: _export_columns(self.steps, self.lanes, slots, *arrays)]

    def rebuild(self, columns: Mapping[str, np.ndarray], obs: Rows, actions: Rows) -> None:
        """Fill an empty ring from untrusted `columns`, oldest first. Final step k gets tail row k."""
        env, count = columns["env"], len(columns["env"])
        if count and (env.min() < 0 or env.max() >= len(self.lanes) or columns["start"].max() > PARTIAL_EPISODE):
            raise ValueError(f"a step has no env below n_envs={len(self.lanes)}, or has an invalid start code")
        if len(self.lanes) > 1:
            max_length = np.bincount(env, minlength=1).max()
            while self.order.shape[1] < max_length:
                self.grow_lanes()
        arrays = [*(columns[name] for name in SAVED_COLUMNS), *obs, *actions]
        if not _rebuild_index(self.steps, self.lanes, self.order, self.counters, *arrays):
            raise ValueError("an episode has no final observation")

    def get_ordered_slots(self) -> np.ndarray:
        """The slots of all stored steps."""
        added, size = self.counters[ADDED], self.counters[SIZE]
        slots = np.arange(size) if added == size else np.arange(added % size, added % size + size)
        slots[size - added % max(size, 1) :] -= size
        return slots

    def get_ids(self, slots: np.ndarray) -> np.ndarray:
        added = self.counters[ADDED]
        return _compute_ids(slots, added, added % self.capacity, self.capacity)

    def truncate(self, env: int, free_tails: np.ndarray) -> None:
        """Mark the open episode of `env`, if any, as truncated."""
        _truncate_episode(self.steps, self.lanes, self.order, free_tails, self.counters, env)

    def grow_lanes(self) -> None:
        """Grow `order` for an env that holds more than its share of the ring."""
        old = self.order.shape[1]
        order = np.zeros((len(self.lanes), old + old // 2 + 1), np.int32)
        for env, lane in enumerate(self.lanes):
            positions = np.arange(lane["oldest"], lane["end"])
            order[env, positions % order.shape[1]] = self.order[env, positions % old]
        self.order = order


@inlined
def _get_slot(order: np.ndarray, capacity: int, env: int, position: int) -> int:
    if order.shape[1] == 0:
        return position % capacity
    return order[env, position % order.shape[1]]


def _compute_ids(slots: Any, added: int, head: int, capacity: int) -> Any:
    """Return the ids of `slots` (an array or an integer). `head` is the slot of the next step."""
    return added - head + slots - capacity * (slots >= head)


_compute_id = inlined(_compute_ids)


@inlined
def _get_extent(steps: np.ndarray, lanes: np.ndarray, slot: int) -> tuple[int, int]:
    step = steps[slot]
    lane = lanes[step.env]
    ahead = step.after if step.after >= 0 else lane.end - 1 - step.position
    return min(step.before, step.position - lane.oldest), ahead


@kernel
def _close_episode(
    steps: np.ndarray, lanes: np.ndarray, order: np.ndarray, free_tails: np.ndarray, counters: np.ndarray, env: int
) -> None:
    lane = lanes[env]
    first = max(lane.oldest, lane.end - lane.length)
    slot = _get_slot(order, len(steps), env, first)
    for after in range(lane.end - 1 - first, -1, -1):
        step = steps[np.uint64(slot)]
        step.after, slot = after, step.follow
    if lane.oldest == lane.end:  # no stored step is left to own the tail
        free_tails[counters[FREE_TAILS]] = lane.tail
        counters[FREE_TAILS] += 1
    lane.tail, lane.length = -1, 0


@kernel
def _truncate_episode(
    steps: np.ndarray, lanes: np.ndarray, order: np.ndarray, free_tails: np.ndarray, counters: np.ndarray, env: int
) -> None:
    lane = lanes[env]
    if lane.tail >= 0:
        if lane.oldest < lane.end:
            steps[_get_slot(order, len(steps), env, lane.end - 1)].truncated = True
        _close_episode(steps, lanes, order, free_tails, counters, env)


@kernel
def commit(
    staged_steps: np.ndarray,
    new_obs: np.ndarray,
    new_next_obs: np.ndarray,
    new_actions: np.ndarray,
    obs: np.ndarray,
    actions: np.ndarray,
    tails: np.ndarray,
    free_tails: np.ndarray,
    steps: np.ndarray,
    lanes: np.ndarray,
    order: np.ndarray,
    counters: np.ndarray,
) -> int:
    """Move the staged steps into the ring. Return DONE, or the code of the array that must grow first."""
    capacity, obs_size, action_size = len(steps), obs.shape[1], actions.shape[1]
    for row in range(counters[COMMITTED], counters[STAGED]):
        staged = staged_steps[row]
        env = staged.env + 0  # as int64, like every other caller of _close
        lane = lanes[env]
        if counters[FREE_TAILS] == 0:
            return NEEDS_TAILS
        if 0 < order.shape[1] <= lane.end - lane.oldest:
            return NEEDS_LANES

        if lane.tail >= 0:
            differs = False
            tail = lane.tail
            for byte in range(obs_size):
                differs |= tails[tail, byte] != new_obs[row, byte]
            if differs or staged.start != LINK:
                _close_episode(steps, lanes, order, free_tails, counters, env)

        slot = counters[ADDED] % capacity
        step = steps[slot]
        if counters[SIZE] < capacity:
            counters[SIZE] += 1
        else:
            lanes[step.env].oldest += 1
            if step.after == 0:
                free_tails[counters[FREE_TAILS]] = ~step.follow
                counters[FREE_TAILS] += 1

        if lane.tail < 0:
            counters[FREE_TAILS] -= 1
            lane.tail, lane.headless = free_tails[counters[FREE_TAILS]], staged.start == PARTIAL_EPISODE
        elif lane.oldest < lane.end:
            steps[_get_slot(order, capacity, env, lane.end - 1)].follow = slot

        step.position, step.follow, step.env = lane.end, ~lane.tail, env
        step.before, step.after, step.headless = lane.length, -1, lane.headless
        step.reward, step.terminated, step.truncated = staged.reward, staged.terminated, staged.truncated
        _copy_row(obs, slot, new_obs, row, obs_size)
        _copy_row(tails, lane.tail, new_next_obs, row, obs_size)
        _copy_row(actions, slot, new_actions, row, action_size)
        if order.shape[1] > 0:
            order[env, lane.end % order.shape[1]] = slot
        lane.end += 1
        lane.length += 1
        if staged.terminated or staged.truncated:
            _close_episode(steps, lanes, order, free_tails, counters, env)
        counters[ADDED] += 1
        counters[COMMITTED] += 1
    counters[STAGED] = counters[COMMITTED] = 0
    return DONE


@kernel
def _export_columns(
    steps: np.ndarray,
    lanes: np.ndarray,
    slots: np.ndarray,
    env: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    start: np.ndarray,
    final: np.ndarray,
    tail_rows: np.ndarray,
    obs: np.ndarray,
    packed_obs: np.ndarray,
    actions: np.ndarray,
    packed_actions: np.ndarray,
) -> int:
    final_count = 0
    obs_rows, action_rows = _get_table_addresses(packed_obs, obs), _get_table_addresses(packed_actions, actions)
    for row in range(len(slots)):
        slot = slots[row]
        step = steps[np.uint64(slot)]
        _copy_slot(obs_rows, slot)
        _copy_slot(action_rows, slot)
        env[row], reward[row], terminated[row], truncated[row] = step.env, step.reward, step.terminated, step.truncated
        if step.before == 0:
            start[row] = PARTIAL_EPISODE if step.headless else NEW_EPISODE
        else:
            start[row] = PARTIAL_EPISODE if step.position == lanes[step.env].oldest else LINK
        final[row], tail_rows[final_count] = step.follow < 0, ~step.follow
        final_count += step.follow < 0
    return final_count


@long_kernel
def _rebuild_index(
    steps: np.ndarray,
    lanes: np.ndarray,
    order: np.ndarray,
    counters: np.ndarray,
    env: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    start: np.ndarray,
    final: np.ndarray,
    obs: np.ndarray,
    new_obs: np.ndarray,
    actions: np.ndarray,
    new_actions: np.ndarray,
) -> bool:
    """Equivalent to `commit` on an empty ring, but several times faster: nothing is compared or overwritten."""
    capacity, tail = len(steps), 0
    newest, no_free_tails = np.zeros(len(lanes), np.int64), np.zeros(0, np.int32)
    slot, obs_rows, action_rows = (
        counters[ADDED] % capacity,
        _get_table_addresses(obs, new_obs),
        _get_table_addresses(actions, new_actions),
    )
    for row in range(len(env)):
        lane, step = lanes[np.uint64(env[row])], steps[np.uint64(slot)]
        if lane.tail >= 0:  # a discontinuity in the observations
            _close_episode(steps, lanes, order, no_free_tails, counters, env[row] + 0)
        if lane.length:
            steps[np.uint64(newest[env[row]])].follow = slot
        else:
            lane.headless = start[row] == PARTIAL_EPISODE
        step.position, step.follow, step.env = lane.end, ~tail, env[row]
        step.before, step.after, step.headless = lane.length, -1, lane.headless
        step.reward, step.terminated, step.truncated = reward[row], terminated[row], truncated[row]
        _copy_slot(obs_rows, slot)
        _copy_slot(action_rows, slot)
        if order.shape[1] > 0:
            order[env[row], lane.end % order.shape[1]] = slot
        lane.end, lane.length, newest[env[row]] = lane.end + 1, lane.length + 1, slot
        if final[row]:
            lane.tail, tail = tail, tail + 1
        if terminated[row] or truncated[row]:
            if not final[row]:
                return False
            _close_episode(steps, lanes, order, no_free_tails, counters, env[row] + 0)
        slot = slot + 1 if slot + 1 < capacity else 0
    counters[ADDED] += len(env)
    counters[SIZE] = len(env)
    for lane in lanes:  # noqa: SIM110 - numba has no generator expressions
        if lane.length and lane.tail < 0:
            return False
    return True


@inlined
def _copy_row(target: np.ndarray, target_index: int, source: np.ndarray, source_index: int, size: int) -> None:
    copy_bytes(
        np.intp(target.ctypes.data) + target_index * target.strides[0],
        np.intp(source.ctypes.data) + source_index * size,
        size,
    )


@inlined
def _get_table_addresses(target: np.ndarray, source: np.ndarray) -> tuple[np.intp, int, np.intp, int, int]:
    """Return addresses, strides and row size: passing arrays in a loop costs more than copying a short row."""
    return (
        np.intp(target.ctypes.data),
        target.strides[0],
        np.intp(source.ctypes.data),
        source.strides[0],
        target.shape[1],
    )


@inlined
def _copy_slot(tables: tuple[np.intp, int, np.intp, int, int], slot: int) -> None:
    target, source, size = tables[0] + slot * tables[1], tables[2] + slot * tables[3], tables[4]
    if 8 <= size <= 16:  # two constant-size moves instead of a call
        copy_bytes(target, source, 8)
        copy_bytes(target + size - 8, source + size - 8, 8)
    else:
        copy_bytes(target, source, size)


@kernel
def _compute_transitions(
    steps: np.ndarray,
    counters: np.ndarray,
    slots: np.ndarray,
    length: int,
    n_step: int,
    gamma: float,
    override_rows: np.ndarray,
    new_reward: np.ndarray,
    new_terminated: np.ndarray,
    returns: np.ndarray,
    discount: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    ids: np.ndarray,
    indices: np.ndarray,
) -> None:
    base, stride = np.intp(steps.ctypes.data), steps.strides[0]
    for slot in slots[:_PREFETCH_DISTANCE]:
        prefetch(base + slot * stride)
    head = counters[ADDED] % len(steps)
    for row in range(len(slots)):
        # Prefetch upcoming rows, and later their successors.
        upcoming = slots[min(row + _PREFETCH_DISTANCE, len(slots) - 1)]
        prefetch(base + upcoming * stride)
        prefetch(base + upcoming * stride + 64)
        successor = max(steps[np.uint64(slots[min(row + _PREFETCH_DISTANCE // 2, len(slots) - 1)])].follow, 0)
        prefetch(base + successor * stride)
        prefetch(base + successor * stride + 64)
        first, exists = slots[row], True
        override_row = override_rows[row] if len(override_rows) else -1
        for time in range(length):
            total, factor, last, step_count = 0.0, 1.0, first, 0
            while True:
                step = steps[np.uint64(last)]
                reward, is_terminated = step.reward, step.terminated
                if override_row >= 0 and exists:
                    reward, is_terminated = (
                        new_reward[override_row, time + step_count],
                        new_terminated[override_row, time + step_count],
                    )
                total += factor * reward
                factor *= gamma
                step_count += 1
                is_last = is_terminated or step.follow < 0
                if step_count == n_step or is_last:
                    break
                last = step.follow
            index = np.uint64(row * length + time)
            returns[index], discount[index] = total, 0.0 if is_terminated else factor
            terminated[index], truncated[index] = is_terminated, step.truncated
            ids[index] = _compute_id(first, counters[ADDED], head, len(steps)) if exists else -1
            indices[0, index], indices[1, index], indices[2, index] = first, step.follow, last
            if is_last and step_count == 1:
                exists = False
            elif exists:
                first = steps[np.uint64(first)].follow


@kernel
def _get_extents(steps: np.ndarray, lanes: np.ndarray, slots: np.ndarray, result: np.ndarray) -> None:
    for row in range(len(slots)):
        result[0, row], result[1, row] = _get_extent(steps, lanes, slots[row])


@kernel
def _get_metadata(
    steps: np.ndarray,
    lanes: np.ndarray,
    counters: np.ndarray,
    slots: np.ndarray,
    numbers: np.ndarray,
    flags: np.ndarray,
    reward: np.ndarray,
) -> None:
    head = counters[ADDED] % len(steps)
    for row, slot in enumerate(slots):
        step = steps[slot]
        numbers[0, row], numbers[1, row] = _compute_id(slot, counters[ADDED], head, len(steps)), step.env
        numbers[2, row], numbers[3, row] = _get_extent(steps, lanes, slot)
        flags[0, row], flags[1, row], flags[2, row] = step.terminated, step.truncated, step.after == 0
        reward[row] = step.reward


@kernel
def _shift_slots(
    steps: np.ndarray, lanes: np.ndarray, order: np.ndarray, slots: np.ndarray, offsets: np.ndarray, result: np.ndarray
) -> None:
    for row in range(len(slots)):
        step = steps[slots[row]]
        back, ahead = _get_extent(steps, lanes, slots[row])
        result[row] = _get_slot(order, len(steps), step.env, step.position + max(-back, min(offsets[row], ahead)))
