from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb
from tests.demos.files import encode_demo, encode_record, encode_vector
from workbench.imitation.dataset import CloningDataset

OBSERVATIONS = np.float32([0, 1, 2, 10, 11, 20, 30, 31, 32])[:, None]
TIMEOUTS, TERMINALS = np.isin(np.arange(9), (2, 5)), np.arange(9) == 4


def load_arrays(directory, **arrays):
    defaults = {"actions": np.arange(9) % 2, "rewards": np.ones(9), "timeouts": TIMEOUTS, "terminals": TERMINALS}
    np.savez(directory / "steps.npz", **(defaults | arrays))
    return wb.load_demonstrations(directory / "steps.npz")


@pytest.mark.parametrize("file_name", [None, "saved.demos", "saved.demo"])
@pytest.mark.parametrize("buffer_class", [wb.ReplayBuffer, wb.PrioritizedReplayBuffer])
def test_samples_never_bootstrap_from_a_missing_observation(tmp_path, file_name, buffer_class):
    demos = load_arrays(tmp_path, observations=OBSERVATIONS)
    if file_name:
        demos.save(tmp_path / file_name)
        demos = wb.load_demonstrations(tmp_path / file_name)
    (demos[:1] + demos[1:]).add_to(buffer_class(16, seed=0)).save(tmp_path / "saved.buffer")
    buffer = wb.ReplayBuffer.load(tmp_path / "saved.buffer")
    assert buffer[:].truncated.tolist() == [False, True, False, False, False, True]
    batch = buffer.sample(200, n_step=3, gamma=0.5)
    actual = set(zip(batch.obs[:, 0], batch.reward, batch.discount, batch.next_obs[:, 0], strict=True))
    expected = {(0, 1.5, 0.25, 2), (1, 1, 0.5, 2), (30, 1.5, 0.25, 32), (31, 1, 0.5, 32)}
    assert actual == expected | {(10, 1.5, 0, 11), (11, 1, 0, 11)}
    sequences = buffer.sample_sequences(200, 4)
    assert set(sequences.obs[sequences.mask][:, 0]) == {0, 1, 10, 11, 30, 31}


def test_cloning_uses_every_step(tmp_path):
    demos = load_arrays(tmp_path, observations=OBSERVATIONS)
    examples = CloningDataset(wb.Policy(demos.observation_space, demos.action_space), demos)
    assert examples.batch(np.arange(examples.units))[1].obs.tolist() == OBSERVATIONS.tolist()


def test_extend_skips_marked_steps_of_each_env(tmp_path):
    demos, buffer = load_arrays(tmp_path, observations=OBSERVATIONS), wb.ReplayBuffer(32, n_envs=2)
    steps = wb.Batch.stack([demos.episodes[0], demos.episodes[3]])
    buffer.extend({name: values.swapaxes(0, 1) for name, values in steps.items()})
    assert (buffer[:].obs[:, 0].tolist(), buffer[:].truncated.tolist()) == ([0, 30, 1, 31], [0, 0, 1, 1])


def test_reset_observations_are_not_final_observations(tmp_path):
    demos = load_arrays(tmp_path, observations=OBSERVATIONS, next_observations=np.vstack([OBSERVATIONS[1:], [33]]))
    assert demos.final_observation_missing.tolist() == [True, True, True, False]
    assert demos.add_to(wb.ReplayBuffer(16))[:].next_obs[:, 0].tolist() == [1, 2, 11, 11, 31, 32, 33]
    complete = load_arrays(tmp_path, observations=OBSERVATIONS, next_observations=OBSERVATIONS + 1)
    assert len(complete.add_to(wb.ReplayBuffer(16))) == 9


@pytest.mark.parametrize("n_step", [1, 2])
def test_hindsight_does_not_relabel_a_missing_achieved_goal(tmp_path, n_step):
    demos = load_arrays(tmp_path, **{"obs/achieved_goal": OBSERVATIONS, "obs/desired_goal": np.full((9, 1), 12.0)})
    demos.add_to(wb.ReplayBuffer(16, seed=0)).save(tmp_path / "saved.buffer")
    hindsight = wb.Hindsight(lambda achieved, desired, info: -abs(achieved - desired)[:, 0], k=float("inf"))
    batch = wb.ReplayBuffer.load(tmp_path / "saved.buffer").sample(300, n_step, hindsight=hindsight)
    assert set(batch.obs.achieved_goal[~batch.relabelled, 0]) == ({11} if n_step == 1 else {10, 11})
    assert set(batch.obs.achieved_goal[:, 0]) == {0, 1, 10, 11, 30, 31}
    assert (batch.obs.desired_goal[~batch.relabelled] == 12).all()
    assert (batch.reward[batch.relabelled] <= 0).all()


@pytest.mark.parametrize(
    ("name", "final_value", "expected"),
    [(b"New?team=0", 3, [(1, 2), (2, 3)]), (b"New?team=0", 2, [(1, 2)]), (b"Old", 7, [(1, 2)])],
)
def test_unity_time_limit_without_a_final_observation(tmp_path, name, final_value, expected):
    records = [encode_record(encode_vector([value]), action=0) for value in (1, 2)]
    records.append(encode_record(encode_vector([final_value]), action=0, done=True, out_of_time=True))
    (tmp_path / "a.demo").write_bytes(encode_demo(records, name=name))
    demos = wb.load_demonstrations(tmp_path / "a.demo")
    stored = demos.add_to(wb.ReplayBuffer(8))[:]
    assert (demos.steps, list(zip(stored.obs[:, 0], stored.next_obs[:, 0], strict=True))) == (2, expected)


def test_version_2_file_loads():
    demos = wb.load_demonstrations(Path(__file__).with_name("version-2.demos"))
    assert (demos.observations.ravel().tolist(), demos.final_observation_missing.tolist()) == ([0, 1, 1, 5, 6], [1, 0])
    actions = demos.in_spaces(demos.observation_space, spaces.Box(0, 4, (1,))).actions
    assert actions.ravel().tolist() == [0, 2, 4]
