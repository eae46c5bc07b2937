import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb


@pytest.fixture
def load_arrays(tmp_path):
    def load_arrays(arrays, **options):
        np.savez(tmp_path / "steps.npz", **{key: value for key, value in arrays.items() if value is not None})
        return wb.load_demonstrations(tmp_path / "steps.npz", **options)

    return load_arrays


def create_ring(step_count, n_envs=2, capacity=8, optimize_memory_usage=False):
    """Stable-Baselines3's layout. Env e observes 100 e + t + 1; step 2 terminates and step 5 times out."""
    arrays = {name: np.zeros((capacity, n_envs), np.float32) for name in ("rewards", "dones", "timeouts")}
    arrays |= {name: np.zeros((capacity, n_envs, 1), np.float32) for name in ("observations", "next_observations")}
    arrays["actions"] = np.zeros((capacity, n_envs, 1), np.int64)
    for step in range(step_count):
        row, obs, done = step % capacity, 100 * np.arange(n_envs)[:, None] + step + 1, step in (2, 5)
        arrays["observations"][row], arrays["next_observations"][row] = obs, obs + (0.5 if done else 1)
        arrays["actions"][row], arrays["rewards"][row], arrays["dones"][row] = step % 3, step, done
        arrays["timeouts"][row] = step == 5 and not optimize_memory_usage
        if optimize_memory_usage:
            arrays["observations"][(row + 1) % capacity] = obs + 1
    if optimize_memory_usage:
        del arrays["next_observations"]
    return arrays | {"pos": step_count % capacity, "full": step_count >= capacity}


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("optimize_memory_usage", [False, True])
@pytest.mark.parametrize("step_count", [4, 7, 8, 10])
def test_stable_baselines3_buffer(load_arrays, step_count, n_envs, optimize_memory_usage):
    demos = load_arrays(create_ring(step_count, n_envs, optimize_memory_usage=optimize_memory_usage))
    steps = np.arange(max(0, step_count - 8 + optimize_memory_usage), step_count)
    obs, steps = (100 * np.arange(n_envs)[:, None] + steps + 1).ravel(), np.tile(steps, n_envs)
    batch, done = demos.transitions(), np.isin(steps, (2, 5))
    assert (batch.obs.tolist(), batch.reward.tolist()) == (obs[:, None].tolist(), steps.tolist())
    assert batch.next_obs[:, 0].tolist() == (obs + np.where(done, 0 if optimize_memory_usage else 0.5, 1)).tolist()
    assert batch.terminated.tolist() == (done if optimize_memory_usage else steps == 2).tolist()
    assert batch.truncated.tolist() == (done & ~batch.terminated).tolist()
    assert (batch.action.tolist(), demos.action_space) == ((steps % 3).tolist(), spaces.Discrete(3))
    assert len(demos) == done.sum() + n_envs
    assert demos.final_observation_missing.sum() == done.sum() * optimize_memory_usage


def test_ring_without_an_env_axis(load_arrays):
    arrays = {name: value[:, 0] if np.ndim(value) else value for name, value in create_ring(4).items()}
    demos = load_arrays(arrays)
    assert (demos.lengths.tolist(), demos.observations[:, 0].tolist()) == ([3, 1], [1, 2, 3, 3.5, 4, 5])


def test_leading_axes_are_identified_by_continuity(load_arrays):
    arrays = {name: value[:7] for name, value in create_ring(7).items() if np.ndim(value)}
    expected = load_arrays(create_ring(7)).transitions()
    assert load_arrays(arrays).transitions() == expected
    assert load_arrays({name: value.swapaxes(0, 1) for name, value in arrays.items()}).transitions() == expected
    assert load_arrays(arrays | {"next_observations": None, "n_envs": 2}).lengths.tolist() == [3, 3, 1] * 2


def test_scaled_actions_are_mapped_to_the_env_bounds(load_arrays):
    arrays = create_ring(3, 1)
    arrays["actions"] = np.float32(arrays["actions"] - 1)
    env_spaces = spaces.Box(0, 9, (1,)), spaces.Box(-2, 6, (1,))
    demos, unscaled = load_arrays(arrays), load_arrays(arrays, normalized_actions=False)
    assert (demos + demos).in_spaces(*env_spaces).actions[:, 0].tolist() == [-2, 2, 6] * 2
    assert unscaled.in_spaces(*env_spaces).actions[:, 0].tolist() == [-1, 0, 1]
    with pytest.raises(ValueError, match="normalized_actions"):
        demos + unscaled


TRAJECTORIES = {"obs": np.c_[[0.0, 1, 5, 6, 7, 8, 9]], "acts": [0, 1, 1, 0], "indices": [1, 3], "terminal": [0, 1, 0]}
ROWS = {"obs": np.c_[[1.0, 2, 3, 4]], "acts": [0, 1, 1, 0]}


@pytest.mark.parametrize(
    ("arrays", "lengths", "endings", "next_obs"),
    [
        (TRAJECTORIES, [1, 2, 1], [0, 1, 0], [1, 6, 7, 9]),
        (TRAJECTORIES | {"acts": [0] * 6, "indices": [], "terminal": [True]}, [6], [1], [1, 5, 6, 7, 8, 9]),
        (ROWS | {"terminal": [0, 1, 0, 1], "indices": range(4), "pos": np.ones((4, 3))}, [2, 2], [1, 1], [2, 2, 4, 4]),
        (ROWS | {"not_done": [1, 0, 1, 1]}, [2, 2], [1, 0], [2, 2, 4, 4]),
        (ROWS | {"terminals": [0, 1, 0, 0], "dones": [0, 1, 0, 1]}, [2, 2], [1, 2], [2, 2, 4, 4]),
    ],
)
def test_episode_boundaries(load_arrays, arrays, lengths, endings, next_obs):
    demos = load_arrays(arrays)
    assert (demos.lengths.tolist(), demos.endings.tolist()) == (lengths, endings)
    assert demos.transitions().next_obs[:, 0].tolist() == next_obs


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (create_ring(4) | {"pos": None, "full": None}, "last 4 rows are all zeros"),
        ({"obs": np.c_[[1.0, 2, 0, 0]], "acts": [1, 0, 0, 0]}, "last 2 rows are all zeros"),
        (create_ring(10) | {"pos": None}, "full but no pos"),
        (create_ring(10) | {"full": None}, "no key full"),
        (create_ring(4) | {"pos": 9}, "pos must be an integer from 0 to 8"),
        (create_ring(0), "no steps"),
        (create_ring(8) | {"pos": None, "full": None, "next_observations": None}, r"\[8, 2\] are ambiguous"),
        (create_ring(8) | {"observations": np.ones((16, 1))}, r"observations has shape \(16, 1\)"),
        (TRAJECTORIES | {"indices": [3, 1]}, "indices must be increasing"),
        (TRAJECTORIES | {"indices": None}, "terminated must be one number for each of the 4 actions"),
        (TRAJECTORIES | {"obs": np.ones((6, 1))}, "6 observations for 4 actions in 3 episodes"),
        (ROWS | {"episode_ids": [0, 0, 1, 1]}, "episode_ids.*may mark episodes"),
        (ROWS | {"obs": {"camera": np.ones(4)}}, "obs/camera"),
    ],
)
def test_ambiguous_layouts_are_rejected(load_arrays, arrays, message):
    with pytest.raises(wb.FileFormatError, match=rf"steps\.npz.*{message}"):
        load_arrays(arrays)


@pytest.mark.parametrize(("name", "message"), [("buffer.pkl", "pickle"), ("hopper.hdf5", "Minari")])
def test_unsupported_containers_name_the_cause(tmp_path, name, message):
    (tmp_path / name).write_bytes(bytes(64))
    with pytest.raises(wb.FileFormatError, match=rf"{message}.*numpy\.savez"):
        wb.load_demonstrations(tmp_path / name)
