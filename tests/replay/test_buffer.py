import copy
import sys

import numpy as np
import psutil
import pytest
import torch

import workbench as wb
from tests.toys import add_episode


def add_corridor_steps(buffer, steps, size=5):
    position = 0
    for step in range(steps):
        action = int(step % 4 != 3)
        next_position = position + 1 if action else max(position - 1, 0)
        info = {"key": step, "env": buffer} if action else {}
        buffer.add(
            {"position": position, "step": step},
            action,
            int(next_position == size),
            {"position": next_position, "step": step + 1},
            next_position == size,
            info=info,
        )
        assert len(buffer) == min(buffer.capacity, step + 1)
        position = 0 if next_position == size else next_position
    return buffer


def test_overflow_keeps_the_newest_steps():
    buffer = add_corridor_steps(wb.ReplayBuffer(20, seed=0), 25)
    batch = buffer.sample(40)
    assert len(batch) == 40
    assert set(batch.id) <= set(range(5, 25))
    assert np.array_equal(batch.obs.step, batch.id)
    assert (buffer[0].id, buffer[-1].id, buffer[-3:].id.tolist(), buffer[::-10].id.tolist()) == (
        5,
        24,
        [22, 23, 24],
        [24, 14],
    )


def test_sampling_is_uniform():
    counts = np.bincount(add_episode(wb.ReplayBuffer(10, seed=0), range(16)).sample(50_000).id, minlength=15)
    assert counts[:5].sum() == 0
    assert counts[5:] == pytest.approx(5000, rel=0.06)


def test_extend_from_a_buffer():
    source, target = add_corridor_steps(wb.ReplayBuffer(20), 25), wb.ReplayBuffer(20)
    target.extend(wb.ReplayBuffer(5))
    target.extend(source)
    copied, original = target[:], source[:]
    assert (len(target), copied.obs.step[0], copied.obs.step[-1]) == (20, 5, 24)
    del copied["id"], original["id"]
    assert copied == original


def test_extend_into_fewer_envs_preserves_episode_boundaries():
    source, target = wb.ReplayBuffer(10, n_envs=2), wb.ReplayBuffer(10)
    obs = np.array([[0, 2], [1, 3]])  # env 1 starts where env 0 stops
    source.extend({"obs": obs, "action": obs, "reward": obs, "next_obs": obs + 1, "terminated": obs < 0})
    target.extend(source)
    assert target[:].obs.tolist() == [0, 1, 2, 3]
    assert target.episodes().length.tolist() == [2, 2]


def test_extend_is_atomic():
    buffer = add_episode(wb.ReplayBuffer(4), np.arange(3, dtype=np.uint8))
    before, values = buffer[:], np.array([*range(20), 300])
    with pytest.raises(ValueError, match="uint8"):
        buffer.extend(
            {"obs": values, "action": 0 * values, "reward": values, "next_obs": values, "terminated": values < 0}
        )
    assert buffer[:] == before


def test_info_types():
    buffer, opaque = wb.ReplayBuffer(5), object()
    add_episode(buffer, [0, 1], infos=[{"a": 3, "b": {"c": 5.0}, "text": "hi", "thing": opaque}])
    info = buffer[:].info
    assert (info.a.dtype.kind, info.b.c.dtype.kind, info.text.dtype) == ("i", "f", object)
    assert (info.a[0], info.b.c[0], info.text[0], info.thing[0]) == (3, 5.0, "hi", opaque)


def test_info_keys_may_vary_between_steps():
    buffer = add_episode(wb.ReplayBuffer(3), [0, 1, 2, 3], infos=[{}, {"success": 1}, {}])
    assert [dict(buffer[index].info) for index in range(3)] == [{}, {"success": 1}, {}]
    assert buffer[:].info["_success"].tolist() == [False, True, False]
    add_episode(buffer, [3, 4, 5], infos=[{}, {}])
    assert [dict(buffer[index].info) for index in range(3)] == [{}, {}, {}]
    assert not buffer[:].info.success.any()


@pytest.mark.parametrize("values", [[1, 0.5, "x", None], [{"a": 1}, None, {"a": 2}], [None, {"a": 1}], [True, 7]])
def test_info_field_may_change_its_type(values):
    buffer = add_episode(wb.ReplayBuffer(5), range(len(values) + 1), infos=[{"x": value} for value in values])
    assert [buffer[index].info.x for index in range(len(values))] == values


def test_vector_infos_in_both_forms():
    buffer, zeros = wb.ReplayBuffer(6, n_envs=2), np.zeros(2)
    buffer.add(zeros, zeros, zeros, zeros, zeros, info=[{"a": 1}, {}])
    buffer.add(zeros, zeros, zeros, zeros, zeros, info={"a": np.array([0, 2]), "_a": np.array([False, True])})
    assert [step.get("a") for step in (buffer[index].info for index in range(4))] == [1, None, None, 2]


def test_nested_observations_and_actions():
    buffer = wb.ReplayBuffer(10)
    for step in range(12):
        obs, next_obs = ({"a": {"b": np.full(2, x)}, "pair": (x, x / 2)} for x in (step, step + 1))
        buffer.add(obs, {"kind": step, "where": torch.tensor([step + 3.0])}, step, next_obs, step % 3 == 2)
    index = np.array([0, 3, -1])
    batch = buffer[index]
    assert isinstance(batch, wb.Batch)
    assert batch == buffer[index]
    assert index.tolist() == [0, 3, -1]
    assert batch.next_obs == {"a": {"b": [[3, 3], [6, 6], [12, 12]]}, "pair": ([3, 6, 12], [1.5, 3, 6])}
    assert batch.action.where.tolist() == [[5], [8], [14]]


def test_each_frame_is_stored_once():
    buffer, frames = (
        wb.ReplayBuffer(1000, stack=4),
        np.random.default_rng(0).integers(256, size=(101, 84, 84), dtype=np.uint8),
    )
    for _ in range(12):
        add_episode(buffer, frames, truncated=True)
    assert buffer.nbytes < 1.05 * 1000 * 84 * 84
    assert buffer[-1].next_obs.dtype == np.uint8
    assert np.array_equal(buffer[-1].next_obs, frames[-4:])
    assert wb.ReplayBuffer(1_000_000, stack=4).estimate_bytes(frames[0], 0) == pytest.approx(7.1e9, rel=0.01)


def test_oversized_buffer_raises_memory_error_with_its_size(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=4e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    buffer, frame = wb.ReplayBuffer(1_000_000), np.zeros((84, 84), np.uint8)
    with pytest.raises(MemoryError, match=r"7\.10 GB.*4\.00 GB"):
        buffer.add(frame, 0, 0, frame, False)
    assert len(buffer) == 0
    with pytest.raises(MemoryError, match="GB"):
        wb.ReplayBuffer(10**12)


def format_stacks(stacks):
    return ["".join(map(str, stack)) for stack in stacks]


def test_four_frame_stacks():
    buffer = wb.ReplayBuffer(9, stack=4, seed=0)
    for step in range(15):
        buffer.add(step % 4 + 1, 0, 0, step % 4 + 2, step % 4 == 3)
    assert format_stacks(buffer[:].obs) == ["3333", "3334", "1111", "1112", "1123", "1234", "1111", "1112", "1123"]
    assert set(buffer.sample(500).id) == set(range(8, 15))
    assert set(format_stacks(buffer.sample(50, full_stacks_only=True).obs)) == {"1234"}


def test_stack_never_crosses_the_write_position():
    buffer = add_episode(wb.ReplayBuffer(4, stack=3, seed=0), range(7))
    assert set(format_stacks(buffer.sample(200).obs)) == {"234", "345"}


def test_stack_of_an_episode_shorter_than_the_stack():
    steps = add_episode(add_episode(wb.ReplayBuffer(9, stack=4), [10, 11], terminated=True), [20, 21])[:]
    assert steps.obs.tolist() == [[10] * 4, [20] * 4]
    assert steps.next_obs[0].tolist() == [10, 10, 10, 11]


def test_full_stacks_only_samples_rare_stacks_and_raises_without_any():
    buffer = wb.ReplayBuffer(5000, stack=3, seed=0)
    for _ in range(2000):
        add_episode(buffer, [0, 1], terminated=True)
    with pytest.raises(ValueError, match="full stack"):
        buffer.sample(1, full_stacks_only=True)
    assert set(format_stacks(add_episode(buffer, [5, 6, 7, 8]).sample(20, full_stacks_only=True).obs)) == {"567"}


def compute_target(buffer, step_id, value=8):
    step = buffer.read([step_id], n_step=3, gamma=0.5)[0]
    return step.reward + step.discount * value


def test_n_step_stops_at_the_write_position():
    step = add_episode(wb.ReplayBuffer(4), range(7), [1, 2, 3, 4, 5, 6]).read([4], n_step=3, gamma=0.5)[0]
    assert (step.reward, step.discount, step.next_obs) == (8, 0.25, 6)


def test_n_step_discount_is_per_sample():
    buffer = add_episode(wb.ReplayBuffer(9), range(4), [1, 1, 1])
    assert (compute_target(buffer, 0), compute_target(buffer, 2)) == (2.75, 5)


@pytest.mark.parametrize(("ending", "expected"), [({"truncated": True}, 4), ({"terminated": True}, 2), ({}, 4)])
def test_n_step_stops_at_an_episode_end_or_discontinuity(ending, expected):
    buffer = add_episode(add_episode(wb.ReplayBuffer(9), [6, 7, 8], [1, 2], **ending), [0, 1], [100])
    assert compute_target(buffer, 0) == expected
    assert (buffer[1].next_obs, buffer[1].terminated) == (8, "terminated" in ending)


def test_sequences_are_masked_at_the_episode_end():
    buffer = add_episode(add_episode(wb.ReplayBuffer(9), [1, 2, 3], [5, 6], terminated=True), [3, 4])
    batch = buffer.read([0], length=3)[0]
    assert (batch.obs.tolist(), batch.reward.tolist()) == ([1, 2, 0], [5, 6, 0])
    assert (batch.mask.tolist(), batch.id.tolist()) == ([True, True, False], [0, 1, -1])


def test_integer_fields_are_promoted_to_float():
    buffer = add_episode(wb.ReplayBuffer(2), [0, 1, 2, 3], [0, 0, 0])
    buffer.add(3, 0.25, 0.5, 3.5, False)
    assert buffer[:].reward.tolist() == [0, 0.5]
    assert (buffer[:].action.tolist(), buffer[:].next_obs.tolist()) == ([0, 0.25], [3, 3.5])
    assert buffer.episodes().length.tolist() == [2]


def test_add_copies_its_arguments():
    buffer, array = wb.ReplayBuffer(5), np.zeros(1)
    info = {"array": array, "list": []}
    for _ in range(2):
        buffer.add({"x": array}, array, 0, {"x": array + 1}, False, info=info)
        array += 1
        info["list"].append(1)
    buffer.sample(3).obs.x[:] = 9
    steps = buffer[:]
    assert (steps.obs.x.tolist(), steps.next_obs.x.tolist()) == ([[0], [1]], [[1], [2]])
    assert (steps.info.array.tolist(), steps.info.list.tolist()) == ([[0], [1]], [[], [1]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"terminated": "str"}, "terminated"),
        ({"truncated": 0.5}, "truncated"),
        ({"obs": {"x": [300, 0]}}, r"obs\.x.*uint8"),
        ({"next_obs": {"x": [0.7, 0]}}, r"next_obs\.x.*uint8"),
        ({"obs": {"x": 1}}, r"obs\.x has shape \(\)"),
        ({"obs": {"y": [1, 2]}}, "keys"),
        ({"action": "left"}, "action"),
        ({"reward": [1, 2]}, "reward"),
        ({"reward": float("nan")}, "reward"),
        ({"reward": 1e300}, "reward"),
        ({"info": "text"}, "info"),
        ({"termnated": True}, "termnated"),
    ],
)
def test_invalid_step_raises_and_leaves_the_buffer_unchanged(overrides, message):
    obs = {"x": np.array([1, 2], np.uint8)}
    valid_step = {"obs": obs, "action": 0, "reward": 1.0, "next_obs": obs, "terminated": False}
    buffer = wb.ReplayBuffer(1)
    buffer.add(**valid_step)
    before = buffer[:]
    with pytest.raises((TypeError, ValueError), match=message):
        buffer.add(**{**valid_step, "info": {"a": 1}, **overrides})
    assert buffer[:] == before
    buffer.add(**valid_step)
    assert "a" not in buffer[0].info


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.ReplayBuffer(10, stak=4), "stak"),
        (lambda: wb.ReplayBuffer(0), "capacity"),
        (lambda: wb.ReplayBuffer(10).sample(1), "empty"),
        (lambda: add_episode(wb.ReplayBuffer(10), [0, 1]).sample(1, nstep=3), "nstep"),
        (lambda: add_episode(wb.ReplayBuffer(10), [0, 1]).sample(1, n_step=0), "n_step"),
        (lambda: add_episode(wb.ReplayBuffer(10), [0, 1]).sample(1, gamma=2), "gamma"),
        (lambda: add_episode(wb.ReplayBuffer(10), [0, 1])[1], "outside"),
        (lambda: add_episode(wb.ReplayBuffer(10, n_envs=2), [0, 1]), "shape"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()


def test_interrupt_at_any_line_leaves_the_buffer_consistent():
    def add_steps(buffer, steps):
        for step in steps:
            buffer.add(step, step, step, step + 1, step % 3 == 2, info={"step": step})
            buffer.sample(1)

    def interrupt(frame, event, argument):
        nonlocal lines_left
        lines_left -= event == "line"
        if lines_left == 0:
            raise KeyboardInterrupt
        return interrupt if "workbench" in frame.f_code.co_filename else None

    start = wb.PrioritizedReplayBuffer(4, stack=2)
    add_steps(start, range(5))
    expected = copy.deepcopy(start)
    add_steps(expected, range(5, 8))
    for line in range(1, 200):
        buffer, lines_left, tracer = copy.deepcopy(start), line, sys.gettrace()
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(interrupt)
            try:
                add_steps(buffer, range(5, 8))
            finally:
                sys.settrace(tracer)
        add_steps(buffer, range(buffer.added, 8))
        assert buffer[:] == expected[:]
        assert buffer.tree.total == 4


def test_mask_of_a_nested_info_covers_its_fields():
    buffer, zeros = wb.ReplayBuffer(6, n_envs=2), np.zeros(2)
    buffer.add(
        zeros,
        zeros,
        zeros,
        zeros,
        zeros,
        info={"episode": {"r": np.array([7, 0])}, "_episode": np.array([True, False])},
    )
    assert [buffer[0].info, buffer[1].info] == [{"episode": {"r": 7}}, {}]


def test_extend_rejects_stacked_observations():
    with pytest.raises(ValueError, match="stacks already"):
        wb.ReplayBuffer(9, stack=3).extend(add_episode(wb.ReplayBuffer(9, stack=3), range(5))[:])
