import io
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb
from tests.demos.files import SPACES, random_demos
from tests.toys import Counter, Masked

SCALAR_SPACE, DISCRETE_SPACE = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(3)


@pytest.mark.parametrize("seed", range(10))
def test_indexing_and_joining_match_a_list_of_episodes(seed):
    rng = np.random.default_rng(seed)
    space_pair, choices = SPACES[seed % 5], 3 * (seed % 5 == 1)
    first, second = (
        random_demos(*space_pair, seed + seed_offset, rng.integers(1, 5, 6).tolist(), rng.integers(3, size=6), choices)
        for seed_offset in (0, 9)
    )
    episodes, indices = first.episodes + second.episodes, rng.integers(-12, 12, 7)
    selected = (first + second)[indices]
    assert selected.episodes == [episodes[index] for index in indices]
    assert selected.returns == pytest.approx([episodes[index].reward.sum() for index in indices], abs=1e-5)
    steps = selected.transitions(gamma=0.5)
    assert steps.discount.tolist() == [0 if end else 0.5 for end in steps.terminated]
    del steps["discount"], steps["id"]
    assert steps == wb.Batch.cat(selected.episodes)
    assert first.filter(lambda episode: len(episode) > 2).episodes == [e for e in first.episodes if len(e) > 2]


def test_split_is_by_episode_and_seeded():
    demos = random_demos(*SPACES[0], lengths=range(1, 11), endings=[1] * 10)
    training, validation = demos.split(0.3, seed=1)
    assert (len(validation), sorted([*training.lengths, *validation.lengths])) == (3, list(range(1, 11)))
    assert demos.split(0.3, seed=1)[1].episodes == validation.episodes != demos.split(0.3, seed=2)[1].episodes
    assert len(demos.split(0.01)[1]) == 1
    assert repr(demos.filter(lambda episode: False)) == "Demonstrations(demonstrations, 0 episodes, 0 steps)"


def test_buffer_gets_the_same_episodes_and_masks():
    demos = random_demos(*SPACES[1], choices=3)
    buffer, steps = demos.add_to(wb.ReplayBuffer(100)), demos.transitions()
    stored = buffer[:]
    assert all(np.array_equal(stored[key], steps[key]) for key in ("obs", "action", "reward", "next_obs", "terminated"))
    assert np.flatnonzero(stored.truncated).tolist() == [3, 10]
    assert np.array_equal(stored.info.acting_mask, demos.masks)
    assert np.array_equal(stored.info.action_mask[:2], demos.masks[1:3])


def test_record_copies_reused_arrays_and_stores_masks():
    demos = wb.record(lambda: Counter(3, truncates=True), lambda obs: int(obs[0]) % 2, episodes=2)
    steps = demos.transitions()
    assert (steps.obs.ravel().tolist(), steps.next_obs.ravel().tolist()) == ([0, 1, 2] * 2, [1, 2, 3] * 2)
    assert (steps.action.tolist(), steps.truncated.tolist()) == ([0, 1, 0] * 2, [0, 0, 1] * 2)
    assert wb.record(Counter(9), lambda obs: 0, 1, max_steps=4).endings.tolist() == [0]
    masked = wb.record(Masked, wb.experiment("dqn", Masked), episodes=5).transitions()
    assert (masked.info.acting_mask.argmin(1) == masked.obs).all()
    with pytest.raises(ValueError, match=r"action has shape \(2,\)"):
        wb.record(Counter, lambda obs: [0, 1])


@pytest.mark.parametrize("space_pair", SPACES)
def test_native_format_round_trip(tmp_path, space_pair):
    demos = random_demos(*space_pair, choices=3 if space_pair is SPACES[1] else 0)
    demos.save(tmp_path / "saved")
    loaded = wb.load_demonstrations(tmp_path / "saved")
    assert (loaded.observation_space, loaded.action_space) == space_pair
    assert loaded.transitions() == demos.transitions()
    (tmp_path / "saved").write_bytes((tmp_path / "saved").read_bytes()[:-1] + b"\x07")
    with pytest.raises(wb.FileFormatError, match="saved is corrupt"):
        wb.load_demonstrations(tmp_path / "saved")


def test_version_1_file_loads():
    demos = wb.load_demonstrations(Path(__file__).with_name("version-1.demos"))
    assert (demos.observations.ravel().tolist(), demos.actions.tolist()) == ([0, 1, 2, 5, 6], [2, 0, 1])
    assert (demos.returns.tolist(), demos.endings.tolist(), demos.masks.sum()) == ([1.5, -1], [1, 0], 8)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (spaces.Box(0, 1, (2,)), DISCRETE_SPACE, r"obs has shape \(1,\), not \(2,\)"),
        (SCALAR_SPACE, spaces.Discrete(4), r"actions are Discrete\(3\), not Discrete\(4\)"),
        (SCALAR_SPACE, spaces.Box(-1, 1, (1,)), "actions are"),
        (spaces.Dict(a=SCALAR_SPACE, b=SCALAR_SPACE), DISCRETE_SPACE, "observations are"),
    ],
)
def test_incompatible_spaces_are_rejected(observation_space, action_space, message):
    with pytest.raises(ValueError, match=f"demonstrations does not fit.*{message}"):
        random_demos(SCALAR_SPACE, DISCRETE_SPACE).in_spaces(observation_space, action_space)


def test_images_are_rescaled_and_transposed_for_a_float_space():
    demos = random_demos(*SPACES[2])
    converted = demos.in_spaces(spaces.Box(0, 1, (1, 6, 8)), demos.action_space)
    np.testing.assert_allclose(converted.observations[:, 0], demos.observations[..., 0] / 255, 1e-6)


OBS, ACTIONS = np.float64([[0], [1], [5], [6], [9]]), np.array([2, 0, 1, 1, 0])
NEXT, FLAG = OBS + 1, np.eye(5, dtype=bool)


@pytest.mark.parametrize(
    ("arrays", "next_obs", "endings"),
    [
        ({"observations": OBS, "next_observations": NEXT, "terminals": FLAG[1], "timeouts": FLAG[3]}, NEXT, [1, 2, 0]),
        ({"obs": OBS, "next_obs": NEXT}, NEXT, [0, 0, 0]),
        ({"Obs": OBS, "dones": (FLAG[1] | FLAG[3])[:, None] * 1.0, "timeouts": FLAG[3]}, [1, 1, 6, 6, 9], [1, 2, 0]),
        ({"states": OBS, "episode_starts": FLAG[0] | FLAG[2] | FLAG[4]}, [1, 1, 6, 6, 9], [0, 0, 0]),
        ({"obs": np.c_[[0, 1, 2, 5, 6, 7, 9, 10]], "terminations": FLAG[1] | FLAG[3]}, NEXT, [1, 1, 0]),
    ],
)
def test_npz_files_with_common_keys(tmp_path, arrays, next_obs, endings):
    np.savez_compressed(tmp_path / "a.npz", **arrays, actions=ACTIONS, rewards=np.arange(5), infos=[{}] * 5)
    demos = wb.load_demonstrations(tmp_path / "a.npz")
    steps = demos.transitions()
    assert (steps.obs.tolist(), steps.next_obs.ravel().tolist()) == (OBS.tolist(), np.ravel(next_obs).tolist())
    assert (demos.returns.tolist(), demos.endings.tolist(), demos.action_space) == ([1, 5, 4], endings, DISCRETE_SPACE)
    assert "not used: infos" in demos.notes[0]
    assert demos.in_spaces(SCALAR_SPACE, spaces.Discrete(7)).actions.tolist() == ACTIONS.tolist()


def test_npz_file_may_have_several_sensors(tmp_path):
    np.savez(tmp_path / "a.npz", **{"obs/near": OBS, "obs/far": -OBS}, actions=OBS / 2)
    demos = wb.load_demonstrations(tmp_path / "a.npz")
    assert demos.transitions().obs == wb.Batch(near=OBS, far=-OBS)
    assert demos.action_space == spaces.Box(-4.5, 4.5, (1,))


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_invalid_npz_files_raise_without_unpickling(tmp_path):
    path, payload = tmp_path / "bad.npz", PicklePayload(tmp_path / "executed")

    def assert_rejected(message):
        with pytest.raises(wb.FileFormatError, match=rf"bad\.npz.*{message}"):
            wb.load_demonstrations(path)

    for arrays, message in [
        ({"obs": np.array([payload] * 5), "actions": ACTIONS}, "only rows of numbers"),
        ({"obs": OBS, "moves": ACTIONS}, "no actions.*moves"),
        ({"obs": OBS[:3], "actions": ACTIONS}, "3 observations for 5 actions"),
        ({"obs": OBS, "states": OBS, "actions": ACTIONS}, "both obs.npy and states.npy"),
        ({"obs": OBS, "actions": ACTIONS, "dones": ACTIONS}, "0 or 1"),
        ({"obs": OBS + np.inf, "actions": ACTIONS}, "not finite"),
    ]:
        np.savez(path, **arrays)
        assert_rejected(message)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 1)})
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("obs.npy", "actions.npy"):
            archive.writestr(name, header.getvalue())
    assert_rejected("declares shape")
    path.write_bytes(pickle.dumps(payload))
    assert_rejected("not a zip file")
    assert not payload.path.exists()


@pytest.mark.filterwarnings("ignore")
def test_minari_datasets_load_by_id_path_and_object_without_running_code(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("CartPole-v1", max_episode_steps=9)
    recorded, buffers = wb.record(env, lambda obs: int(obs[0] > 0), episodes=6), []
    for index, steps in enumerate(recorded):
        fields = {"observations": np.vstack([steps.obs, steps.next_obs[-1]]), "actions": steps.action, "infos": {}}
        fields |= {"rewards": steps.reward, "terminations": steps.terminated, "truncations": steps.truncated}
        buffers.append(minari.data_collector.EpisodeBuffer(id=index, **fields))
    dataset = minari.create_dataset_from_buffers("cart/scripted-v0", buffers, env)
    assert set(recorded.endings) == {1, 2}
    for source in ("cart/scripted-v0", tmp_path / "cart/scripted-v0", tmp_path / "cart/scripted-v0/data", dataset):
        demos = wb.load_demonstrations(source)
        assert (demos.transitions(), demos.observation_space) == (recorded.transitions(), recorded.observation_space)
    subset = wb.load_demonstrations(dataset.filter_episodes(lambda episode: episode.id > 3))
    assert subset.episodes == recorded[4:].episodes

    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "cart/scripted-v0/data/metadata.json"
    metadata = json.loads(file.read_text())
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | {"entry_point": "trap:Env"})
    file.write_text(json.dumps(metadata))
    assert wb.load_demonstrations("cart/scripted-v0").steps == recorded.steps
    with pytest.importorskip("h5py").File(file.with_name("main_data.hdf5"), "a") as data:
        data["episode_0"].create_dataset("infos/huge", (10**13,), "f4", chunks=True)
    with pytest.raises(wb.FileFormatError, match=r"scripted-v0.*GB"):
        wb.load_demonstrations("cart/scripted-v0")
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(wb.FileFormatError, match=r"scripted-v0.*would run its code"):
        wb.load_demonstrations("cart/scripted-v0")
    assert not (tmp_path / "executed").exists()
