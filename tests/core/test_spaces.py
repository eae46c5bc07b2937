import numpy as np
import pytest
from gymnasium import spaces

from workbench.core.spaces import flatten_mask, get_image_shape

TWO, THREE = spaces.Discrete(2), spaces.Discrete(3)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Dict({"move": THREE, "attack": TWO}), {"move": np.int8([1, 0, 0]), "attack": None}),
        (spaces.Tuple((TWO, spaces.Box(0, 1), THREE)), (None, None, [1, 0, 0])),
        (spaces.Tuple((TWO, THREE)), [1, 1, 1, 0, 0]),
        (spaces.MultiDiscrete([2, 3]), (np.ones(2), np.int8([1, 0, 0]))),
    ],
)
def test_masks_follow_the_order_of_the_space(space, mask):
    assert flatten_mask(space, mask).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((17, 9, 9), (17, 9, 9, False)),
        ((9, 9, 17), (17, 9, 9, True)),
        ((3, 60, 80), (3, 60, 80, False)),
        ((2, 3), None),
    ],
)
def test_channel_axis_detection(shape, expected):
    assert get_image_shape(spaces.Box(0, 1, shape)) == expected
