import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import workbench as wb
from tests.toys import add_episode, compute_sparse_reward
from workbench.core import array_files


def create_example_buffer():
    """The contents of each version-N.buffer. Those files never change: every later release must load them."""
    buffer = wb.PrioritizedReplayBuffer(7, alpha=0.5, beta=wb.Linear(0.4, 1, 100), stack=2, n_envs=2, seed=0)
    for step in range(6):
        values = np.array([[step], [10 + step]], np.float32)
        obs, next_obs = (
            {"achieved_goal": x, "desired_goal": 0 * x, "pair": (x.astype(np.uint8), x > 2)}
            for x in (values, values + 1)
        )
        infos = [{"text": "é\r\n", "nested": {"cost": step / 2}, "mixed": (1, [None, b"x"], {2: {3}})}, {}]
        buffer.add(
            obs, {"kind": np.array([step, 1])}, [step, 0.5], next_obs, [step == 3, False], [False, step == 4], infos
        )
    buffer.update_priorities([6, 9], [4.0, 0.25])
    return buffer


def assert_buffers_equal(actual, expected):
    assert (type(actual), actual.added, actual.beta) == (type(expected), expected.added, expected.beta)
    assert actual[:] == expected[:]
    assert np.array_equal(actual.probabilities(), expected.probabilities())
    options = {"n_step": 2, "hindsight": wb.Hindsight(compute_sparse_reward)}
    assert actual.sample_sequences(20, 3, **options) == expected.sample_sequences(20, 3, **options)


@pytest.fixture
def path(tmp_path):
    create_example_buffer().save(tmp_path / "new" / "buffer")
    return tmp_path / "new" / "buffer"


def test_loaded_buffer_matches_the_original(path):
    assert_buffers_equal(wb.ReplayBuffer.load(path), create_example_buffer())


@pytest.mark.parametrize("version", [1, 2])
def test_files_of_released_versions_load(version):
    assert_buffers_equal(
        wb.ReplayBuffer.load(Path(__file__).with_name(f"version-{version}.buffer")), create_example_buffer()
    )


def test_empty_buffer_round_trip(tmp_path):
    wb.ReplayBuffer(5, stack=2).save(tmp_path / "buffer")
    assert add_episode(wb.ReplayBuffer.load(tmp_path / "buffer"), [1, 2])[0].next_obs.tolist() == [1, 2]


def test_round_trip_of_several_chunks(tmp_path):
    buffer, frames = wb.ReplayBuffer(150), np.random.default_rng(0).integers(256, size=(41, 84, 84), dtype=np.uint8)
    for _ in range(5):
        add_episode(buffer, frames, terminated=True)
    buffer.save(tmp_path / "buffer")
    assert wb.ReplayBuffer.load(tmp_path / "buffer")[:] == buffer[:]
    assert (tmp_path / "buffer").stat().st_size < 1.05 * 150 * 84 * 84


def test_corruption_is_detected_or_has_no_effect(path):
    data, rejected_count = path.read_bytes(), 0
    for index in range(0, len(data), 7):
        path.write_bytes(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
        try:
            assert_buffers_equal(wb.ReplayBuffer.load(path), create_example_buffer())
        except wb.FileFormatError:
            rejected_count += 1
    assert rejected_count > 0.95 * len(data) / 7
    for length in (0, 5, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(wb.FileFormatError, match="truncated"):
            wb.ReplayBuffer.load(path)


def test_pickle_is_rejected_without_execution(tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "buffer").write_bytes(pickle.dumps(PicklePayload()))
    with pytest.raises(wb.FileFormatError, match="not a saved replay buffer"):
        wb.ReplayBuffer.load(tmp_path / "buffer")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("version", "changes", "message"),
    [
        (3, {}, "version 3"),
        (2, {"final": np.zeros(7, bool), "final_obs": np.zeros((0, 10), np.uint8)}, "no final"),
        (1, {"env": np.full(7, 9, np.int32)}, "no env"),
        (1, {"reward": np.zeros(3)}, "do not fit"),
    ],
)
def test_newer_or_inconsistent_file_is_rejected(path, version, changes, message):
    header = array_files.ArrayFile(path, "replay buffer", 2).header
    with safe_open(path, "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    array_files.write_arrays(path, "replay buffer", version, header, arrays | changes)
    with pytest.raises(wb.FileFormatError, match=message):
        wb.ReplayBuffer.load(path)


def test_failed_save_leaves_the_old_file(path, monkeypatch):
    def fail_with_full_disk(arrays, temporary_path, metadata):
        temporary_path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(array_files, "save_file", fail_with_full_disk)
    with pytest.raises(OSError, match="space"):
        wb.ReplayBuffer(3).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_buffers_equal(wb.ReplayBuffer.load(path), create_example_buffer())


def test_unserialisable_info_requires_skip_info(tmp_path):
    buffer = add_episode(wb.ReplayBuffer(5), [0, 1], infos=[{"env": object(), "key": 1}])
    with pytest.raises(TypeError, match=r"skip_info=\['env'\]"):
        buffer.save(tmp_path / "buffer")
    buffer.save(tmp_path / "buffer", skip_info=["env"])
    assert wb.ReplayBuffer.load(tmp_path / "buffer")[0].info == {"key": 1}
