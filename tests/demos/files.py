"""Encodes .demo files without the library's schema, and creates random demonstrations."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import workbench as wb
from workbench.core.spaces import stack_members

REAL = Path(__file__).parents[3] / "shared/demos"
requires_recordings = pytest.mark.skipif(not REAL.is_dir(), reason="needs Unity's recordings in ../shared/demos")


def encode_varint(number):
    number, out = number % 2**64, bytearray()
    while number > 127:
        out.append(number % 128 + 128)
        number //= 128
    return bytes(out) + bytes([number])


def prefix_length(data):
    return encode_varint(len(data)) + data


def encode_field(number, value):
    """An int, a float, bytes, or a packed list of ints or floats."""
    if isinstance(value, int):
        return encode_varint(number * 8) + encode_varint(value)
    if isinstance(value, float):
        return encode_varint(number * 8 + 5) + struct.pack("<f", value)
    if isinstance(value, list):
        value = b"".join(struct.pack("<f", item) if isinstance(item, float) else encode_varint(item) for item in value)
    return encode_varint(number * 8 + 2) + prefix_length(value)


def encode_vector(values, shape=None):
    return encode_field(1, shape or [len(values)]) + encode_field(
        4, encode_field(1, [float(value) for value in values])
    )


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def encode_camera(shape, *images, more=b""):
    return encode_field(1, shape) + encode_field(2, 1) + encode_field(3, b"".join(map(encode_png, images))) + more


def encode_record(*observations, action=None, reward=0.0, done=False, out_of_time=False, forbidden=()):
    info = (
        encode_field(7, reward)
        + encode_field(8, int(done))
        + encode_field(9, int(out_of_time))
        + encode_field(11, list(forbidden))
    )
    info += b"".join(encode_field(13, observation) for observation in observations)
    return encode_field(1, info) + (b"" if action is None else encode_field(2, encode_field(7, [action])))


def encode_demo(records, count=None, name=b"Test?team=0", behaviour=None, trailer=True):
    """Encode a file with one branch of five choices, unless `behaviour` is given."""
    count = len(records) if count is None else count
    metadata = encode_field(1, 1) + encode_field(2, b"Test") + (encode_field(3, count) if count else b"")
    behaviour = encode_field(7, name) + (behaviour or encode_field(9, encode_field(2, 1) + encode_field(3, [5])))
    body = prefix_length(behaviour) + b"".join(map(prefix_length, records))
    return prefix_length(metadata).ljust(33, b"\0") + body + (metadata if trailer else b"")


SPACES = [
    (spaces.Box(-5, 5, (3,)), spaces.Box(-2, 2, (2,))),
    (spaces.Discrete(4, start=2), spaces.Discrete(3, start=-1)),
    (spaces.Box(0, 255, (6, 8, 1), np.uint8), spaces.MultiDiscrete([3, 2])),
    (
        spaces.Dict(z=spaces.Box(0, 255, (4, 6, 6), np.uint8), a=spaces.Dict(bits=spaces.MultiBinary(3))),
        spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (1,))]),
    ),
    (
        spaces.Tuple([spaces.Box(0, 1, (6, 7, 3)), spaces.MultiDiscrete([2, 3])]),
        spaces.Dict(push=spaces.Box(-1, 1, (2,)), turn=spaces.MultiBinary(2)),
    ),
]


def random_demos(observation_space, action_space, seed=0, lengths=(3, 1, 5, 2), endings=(1, 2, 1, 0), choices=0):
    """With `choices`, there are masks of that width, which allow all but the last choice at random."""
    rng, steps = np.random.default_rng(seed), sum(lengths)

    def sample_members(space, count):
        space.seed(seed)
        return stack_members(space, [space.sample() for _ in range(count)])

    masks = np.column_stack([np.ones((steps, choices - 1)), rng.integers(2, size=steps)]) if choices else None
    arrays = (
        sample_members(observation_space, steps + len(lengths)),
        sample_members(action_space, steps),
        rng.normal(size=steps),
    )
    return wb.Demonstrations(observation_space, action_space, *arrays, lengths, endings, masks)
