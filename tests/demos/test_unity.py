import json
import tracemalloc
import warnings

import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb
from tests.demos.files import (
    REAL,
    SPACES,
    encode_camera,
    encode_demo,
    encode_field,
    encode_png,
    encode_record,
    encode_vector,
    random_demos,
    requires_recordings,
)
from workbench.core.batch import iterate_leaves
from workbench.demos.unity_records import read_records

EXPECTED = json.loads((REAL / "expected.json").read_text())["files"] if REAL.is_dir() else {}
# Each record carries the action that led to it. The second episode is truncated, and the third is cut off.
RECORDS = [
    encode_record(encode_vector([10]), action=0, forbidden=[0, 0, 0, 0, 1]),
    encode_record(encode_vector([11]), action=1, reward=0.5),
    encode_record(encode_vector([12]), action=2, reward=1.0, done=True, forbidden=[1, 1, 1, 1, 1]),
    encode_record(encode_vector([20]), action=2, reward=9.0, forbidden=[1, 1]),
    encode_record(encode_vector([21]), action=3, reward=2.0, done=True, out_of_time=True),
    encode_record(encode_vector([30]), action=0),
    encode_record(encode_vector([31]), action=4, reward=3.0),
]
IMAGE = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)


@pytest.fixture
def load(tmp_path):
    def load(data, **options):
        (tmp_path / "mine.demo").write_bytes(data)
        return wb.load_demonstrations(tmp_path / "mine.demo", **options)

    return load


def get_transition_rows(demos):
    steps = demos.transitions()
    columns = (steps.obs[:, 0], steps.action, steps.reward, steps.next_obs[:, 0], steps.terminated, steps.truncated)
    return np.column_stack(columns).tolist()


def test_each_observation_gets_the_action_of_the_next_record(load):
    demos = load(encode_demo(RECORDS))
    assert get_transition_rows(demos) == [
        [10, 1, 0.5, 11, 0, 0],
        [11, 2, 1, 12, 1, 0],
        [20, 3, 2, 21, 0, 1],
        [30, 4, 3, 31, 0, 0],
    ]
    assert demos.masks.tolist() == [[1, 1, 1, 1, 0]] + [[1] * 5] * 3
    assert demos.action_space == spaces.Discrete(5) and "action_record='next'" in demos.notes[0]
    assert load(encode_demo(RECORDS), action_record="same").actions.tolist() == [0, 1, 2, 0]


def test_last_record_without_an_action_marks_a_converted_file(load):
    assert load(encode_demo([*RECORDS[:-1], encode_record(encode_vector([31]))], trailer=False)).actions.tolist() == [
        0,
        1,
        2,
        0,
    ]


def test_in_old_files_a_done_record_starts_the_next_episode(load):
    records = [encode_record(encode_vector([obs]), action=obs % 5, done=obs % 10 == 0) for obs in (15, 16, 10, 20, 21)]
    demos = load(encode_demo(records, name=b"Old"))
    assert get_transition_rows(demos) == [
        [15, 1, 0, 16, 0, 0],
        [16, 0, 0, 16, 1, 0],
        [10, 0, 0, 10, 1, 0],
        [20, 1, 0, 21, 0, 0],
    ]
    assert load(encode_demo(records, name=b"Old"), final_observations=True).steps == 2


def test_legacy_layout_with_a_camera(load):
    behaviour = encode_field(3, [2]) + encode_field(6, 1) + encode_field(4, encode_field(1, 8) + encode_field(2, 6))
    records = [
        encode_field(1, [t + 0.5]) + encode_field(2, encode_png(IMAGE)) + encode_field(4, [t / 4, -3.0])
        for t in range(3)
    ]
    demos = load(encode_demo(records, name=b"Old", behaviour=behaviour))
    assert (demos.observations.sensor_0 == IMAGE).all()
    assert demos.observations.sensor_1.tolist() == [[0.5], [1.5], [2.5]]
    assert (demos.actions.tolist(), demos.action_space) == (
        [[0.25, -3], [0.5, -3]],
        spaces.Box(*np.float32([[-1, -3], [1, 3]])),
    )


def test_unpacked_lists_and_unknown_fields(load):
    observation = (
        encode_field(1, 2)
        + encode_field(4, encode_field(99, b"new") + encode_field(1, 1.5) + encode_field(1, 2.5))
        + encode_field(77, 1)
    )
    assert load(encode_demo([encode_record(observation, action=1)] * 2)).observations.tolist() == [[1.5, 2.5]] * 2


@pytest.mark.parametrize(
    ("observation", "expected"),
    [
        (encode_camera([6, 8, 3], IMAGE), IMAGE),
        (encode_camera([3, 6, 8], IMAGE), IMAGE.transpose(2, 0, 1)),
        (encode_camera([6, 8, 1], IMAGE), IMAGE.mean(2, keepdims=True) / 255),
        (encode_camera([6, 8, 4], IMAGE, ~IMAGE), np.dstack([IMAGE, ~IMAGE[..., 0]])),
        (
            encode_camera([2, 6, 8], IMAGE, ~IMAGE, more=encode_field(5, [1, 1, 1, 0, -1, -1])),
            np.array([~IMAGE[..., 0], IMAGE.mean(2)]) / 255,
        ),
        (encode_camera([3, 3, 3], IMAGE[:3, :3], more=encode_field(6, [1, 2, 2])), IMAGE[:3, :3].transpose(2, 0, 1)),
        (encode_camera([3, 3, 3], IMAGE[:3, :3]), IMAGE[:3, :3]),
    ],
    ids=range(7),
)
def test_image_observations_are_decoded(load, observation, expected):
    np.testing.assert_allclose(
        load(encode_demo([encode_record(observation, action=0)] * 2)).observations[0], expected, 1e-6
    )


@pytest.mark.parametrize("space_pair", SPACES)
def test_demo_format_round_trip(tmp_path, space_pair):
    demos = random_demos(*space_pair, choices=3 if space_pair is SPACES[1] else 0)
    demos.name = "A name/that is far too long for the header"
    demos.save(tmp_path / "a.DEMO")
    assert wb.load_demonstrations(tmp_path / "a.DEMO").in_spaces(*space_pair).transitions() == demos.transitions()


def test_unclosed_recording_yields_its_complete_records(load):
    for complete_count in (2, 4, 6):
        start, stop = (
            len(encode_demo(RECORDS[:count], count=0, trailer=False)) for count in (complete_count, complete_count + 1)
        )
        for cut in range(start, stop):
            with pytest.warns(UserWarning, match=f"mine.demo was not closed.*Its {complete_count} whole records"):
                demos = load(encode_demo(RECORDS, count=0)[:cut])
            assert demos.actions.tolist() == [1, 2, 3][: complete_count // 2]


def test_truncated_file_is_rejected_unless_salvaged(load, tmp_path):
    demos = random_demos(*SPACES[0])
    demos.save(tmp_path / "whole.demo")
    data = (tmp_path / "whole.demo").read_bytes()[:-5]
    with pytest.raises(wb.FileFormatError, match=r"mine\.demo.*after 14 of its 15 records.*salvage=True"):
        load(data)
    with pytest.warns(UserWarning, match="14 whole records"):
        assert np.array_equal(load(data, salvage=True).actions, demos.actions[:-1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "does not begin as"),
        (encode_png(IMAGE), "does not begin as"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"),
        (encode_demo(RECORDS, count=2**31 - 1), "after 7 of its 2147483647"),
        (encode_demo(RECORDS, count=3), "bytes follow"),
        (encode_demo(RECORDS[:1]), "no whole step"),
        (encode_demo(RECORDS, trailer=False, count=8) + b"\xff\xff\xff\xff\x07", "reaches past the end"),
        (encode_demo([*RECORDS, encode_record(encode_vector([1, 2]), action=0)]), r"shape \[1\] has 2 values"),
        (encode_demo([*RECORDS, encode_record(encode_vector([1]), encode_vector([1]), action=0)]), "2 sensors"),
        (encode_demo([*RECORDS, encode_record(encode_vector([1]), action=5)]), "outside Discrete"),
        (encode_demo([*RECORDS, encode_record(encode_vector([np.nan]), action=0)]), "not finite"),
        (encode_demo([RECORDS[0], encode_record(encode_vector([1])), RECORDS[1]]), "record 0 is missing"),
        (encode_demo([encode_record(encode_vector([1], [2**31 - 1] * 3), action=0)] * 2), "declare the shapes"),
        (encode_demo([encode_record(encode_vector([1], [-1]), action=0)] * 2), "declare the shapes"),
        (encode_demo([encode_record(*[encode_vector([1], [2**25])] * 9, action=0)] * 2), "declare the shapes"),
        (encode_demo([encode_record(encode_vector([1], [2**25]), action=0)] * 2), "has 1 values"),
        (encode_demo([encode_record(encode_camera([3, 3000, 3000], IMAGE), action=0)] * 2), "8 wide and 6 high"),
        (
            encode_demo(
                [encode_record(encode_camera([6, 8, 2], IMAGE, more=encode_field(5, [0, 2, 2])), action=0)] * 2
            ),
            "channel mapping",
        ),
        (
            encode_demo([encode_record(encode_camera([6, 8, 3], IMAGE).replace(b"IDAT", b"IDAS"), action=0)] * 2),
            "checksum",
        ),
        (encode_demo(RECORDS, behaviour=encode_field(9, encode_field(1, 2**31 - 1))), "continuous actions"),
    ],
    ids=range(20),
)
def test_invalid_files_raise_without_large_allocations(load, data, message):
    tracemalloc.start()
    try:
        with pytest.raises(wb.FileFormatError, match=rf"mine\.demo.*{message}"):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_directory_is_joined_in_name_order_and_rejects_mismatched_files(tmp_path):
    for name, bound in (("b", 3), ("a", 1)):
        random_demos(spaces.Box(0, 1, (2,)), spaces.Box(bound, bound, (1,))).save(tmp_path / f"{name}.demo")
    (tmp_path / "a.demo.meta").write_text("Unity puts these beside its assets")
    demos = wb.load_demonstrations(tmp_path)
    assert (demos.actions.ravel().tolist(), demos.action_space) == ([1] * 11 + [3] * 11, spaces.Box(-3, 3, (1,)))
    assert demos.lengths.tolist() == [3, 1, 5, 2] * 2
    (tmp_path / "c.demo").write_bytes(encode_demo(RECORDS))
    with pytest.raises(wb.FileFormatError, match=r"c\.demo has .* but a\.demo has"):
        wb.load_demonstrations(tmp_path)


def test_fuzzed_files_load_or_raise_with_their_name(load, tmp_path):
    rng, originals, outcomes = np.random.default_rng(0), [encode_demo(RECORDS), encode_demo(RECORDS, count=0)], []
    originals.append(encode_demo([encode_field(1, [0.5]) + encode_field(4, [1.0])] * 4, behaviour=encode_field(3, [2])))
    for space_pair in SPACES:
        random_demos(*space_pair, lengths=(2, 1), endings=(1, 2)).save(tmp_path / "original.demo")
        originals.append((tmp_path / "original.demo").read_bytes())
    for _ in range(3000):
        data = bytearray(originals[rng.integers(len(originals))])
        for _ in range(rng.integers(1, 4)):
            index = int(rng.integers(min(len(data), rng.choice([120, 10**6])) + 1))
            removed, added = [(1, 1), (1, 1), (0, 3), (3, 0), (4, 4), (10**6, 0)][rng.integers(6)]
            data[index : index + removed] = rng.bytes(added) if rng.random() < 0.8 else b"\xff" * added
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            try:
                steps = load(data, salvage=bool(rng.integers(2))).transitions()
            except wb.FileFormatError as error:
                assert "mine.demo" in str(error)
                outcomes.append(False)
            else:
                assert len(steps) and all(np.isfinite(leaf).all() for _, leaf in iterate_leaves(steps))
                outcomes.append(True)
    assert 0.05 < np.mean(outcomes) < 0.6


@requires_recordings
@pytest.mark.parametrize("name", EXPECTED)
def test_recordings_match_the_output_of_unitys_loaders(name):
    expected, records = EXPECTED[name], read_records(REAL / name)
    sensors = [sensor for sensor in records.sensors if sensor.size]
    descriptions = [description for description in expected["observations"] if description["shape"] != [0]]
    for sensor, description in zip(sensors, descriptions, strict=True):
        values = sensor.get_rows(expected["records"])
        values = values / 255 if values.dtype == np.uint8 else values.astype(float)
        assert (sensor.shape, values.sum()) == (description["shape"], pytest.approx(description["sum"], 1e-6))
        assert values[0].ravel() @ np.arange(1, sensor.size + 1) == pytest.approx(
            description["first_record_weighted_sum"], 1e-6
        )
    actual = {
        "records": len(records.done),
        "episodes_ended": records.done.sum(),
        "truncated": (records.done & records.out_of_time).sum(),
        "reward_sum": records.rewards.sum(dtype=float),
        "continuous_action_sum": np.nansum(records.actions[:, : records.continuous], dtype=float),
        "discrete_action_sum": np.nansum(records.actions[:, records.continuous :], dtype=float),
        "mask_true_count": 0 if records.forbidden is None else records.forbidden.sum(),
    }
    assert actual == pytest.approx({key: expected[key] for key in actual}, 1e-6)
    demos = wb.load_demonstrations(REAL / name)
    steps = demos.transitions()
    assert (steps.terminated.sum(), steps.truncated.sum()) == (expected["terminated"], expected["truncated"])
    assert demos.masks is None or demos.masks[np.arange(demos.steps), demos.actions].all()


@requires_recordings
@pytest.mark.parametrize("name", ["current/test.demo", "current/Expert3DBall.demo", "v0.9/Expert3DBall.demo"])
def test_action_correlates_with_the_next_tilt_change(name):
    steps = wb.load_demonstrations(REAL / name).transitions()
    steps = steps[~(steps.terminated | steps.truncated)]  # there the final observation is a repeat
    for axis in (0, 1):
        assert np.corrcoef(steps.action[:, axis], (steps.next_obs - steps.obs)[:, axis])[0, 1] > 0.99
