import json

import numpy as np
import pytest
from gymnasium import spaces

import workbench as wb
from tests.demos.files import random_demos
from workbench.core.space_json import describe_space, space_from_json, space_to_json


def get_attributes(space):
    names = vars(space).keys() - {"_np_random", "spaces", "low_repr", "high_repr"}
    return repr(space), {name: repr(np.asarray(vars(space)[name])) for name in names}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(2, start=-1, dtype=np.int32),
        spaces.Tuple([spaces.Discrete(3, dtype=np.uint8)]),
        spaces.MultiDiscrete([[2, 3]], np.int8, start=[[1, 0]]),
        spaces.MultiBinary([3]),
        spaces.Box(-np.inf, np.array([1, 2]), dtype=np.int64),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(-0.1, np.inf, (), np.float16),
        spaces.Dict({"z": spaces.Discrete(2), "a": spaces.MultiBinary(2)}, sort_keys=False),
    ],
    ids=repr,
)
def test_every_attribute_is_preserved_by_serialisation(space):
    assert get_attributes(space_from_json(json.loads(json.dumps(space_to_json(space))))) == get_attributes(space)


def test_files_keep_the_dtype_of_a_discrete_space(tmp_path):
    space_pair = spaces.Discrete(4, dtype=np.uint8), spaces.Discrete(2, dtype=np.int32)
    random_demos(*space_pair).save(tmp_path / "saved.demos")
    wb.Policy(*space_pair).save(tmp_path / "saved.policy")
    demos = wb.load_demonstrations(tmp_path / "saved.demos")
    for loaded in (demos, wb.Policy.load(tmp_path / "saved.policy")):
        assert (loaded.observation_space, loaded.action_space) == space_pair
    assert demos.actions.dtype == np.int32


def test_description_matches_earlier_checkpoints():
    expected = '{"type": "Tuple", "parts": [{"type": "Discrete", "n": 2, "start": 0}]}'
    assert describe_space(spaces.Tuple([spaces.Discrete(2, dtype=np.int32)])) == expected
