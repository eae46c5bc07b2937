"""Accumulates the observations of one ML-Agents sensor."""

import io
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from workbench.core.space_json import MAX_SPACE_VALUES
from workbench.demos.unity_messages import CHANNELS_FIRST, CHANNELS_LAST, encode_varint

_PNG_HEADER = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_MAX_SENSORS = 1000


class Sensor:
    """Memory use grows with the records' actual data, never with their declared shapes."""

    dtype: Any = np.float32
    bounds: tuple[float, float] = (-np.inf, np.inf)

    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self.name, self.shape, self.size = name, list(shape), math.prod(shape)
        self._data = bytearray()

    @property
    def space(self) -> spaces.Box:
        return spaces.Box(*self.bounds, tuple(self.shape), self.dtype)

    def add_observation(self, observation: Any) -> None:
        raise NotImplementedError

    def get_rows(self, count: int) -> np.ndarray:
        """[count, *shape]"""
        return np.frombuffer(self._data, self.dtype, count * self.size).reshape(count, *self.shape)

    def _make_mismatch_error(self, actual: str) -> ValueError:
        return ValueError(f"a sensor of shape {self.shape} has {actual}")


class FloatSensor(Sensor):
    def __init__(self, name: str, shape: Sequence[int]) -> None:
        super().__init__(name, shape)
        start = 1 + len(encode_varint(4 * self.size))
        self._payload = slice(start, start + 4 * self.size)

    def add_observation(self, observation: Any) -> None:
        floats = observation.floats
        if len(floats.values) != self.size or observation.shape != self.shape:
            raise self._make_mismatch_error(f"{len(floats.values):,} values of shape {observation.shape!s:.60}")
        # Serialised, the list is a tag, a length and the raw floats, so no Python float is created.
        self._data += floats.SerializeToString()[self._payload]

    def add_values(self, values: Sequence[float]) -> None:
        if len(values) != self.size:
            raise self._make_mismatch_error(f"{len(values):,} values")
        self._data += struct.pack(f"{self.size}f", *values)


class PngSensor(Sensor):
    """Gives uint8 pixels or, where channels are averaged to grey, float32 from 0 to 1."""

    def __init__(self, name: str, shape: Sequence[int], mapping: Sequence[int], channels_first: bool) -> None:
        super().__init__(name, shape)
        if len(shape) != 3 or not self.size:
            raise self._make_mismatch_error("a PNG")
        self._channels_first = channels_first
        channels, height, width = shape if channels_first else (shape[2], *shape[:2])
        if channels > 1024 or len(mapping) > 3 * channels + 2:
            raise self._make_mismatch_error("too many channels")
        self._image_size, self._mapping_length = (width, height), len(mapping)
        targets = np.array(mapping or ([0, 0, 0] if channels == 1 else range(channels)))
        if set(targets.tolist()) - {-1} != set(range(channels)):
            raise self._make_mismatch_error(f"the channel mapping {targets.tolist()!s:.60}")
        self._sources = [np.flatnonzero(targets == channel) for channel in range(channels)]
        self._image_count = -(-len(targets) // 3)
        self._is_averaged = any(len(sources) > 1 for sources in self._sources)
        self.dtype, self.bounds = (np.float32, (0, 1)) if self._is_averaged else (np.uint8, (0, 255))

    def add_observation(self, observation: Any) -> None:
        if observation.shape != self.shape:
            raise self._make_mismatch_error(f"an image of shape {observation.shape!s:.60}")
        self.add_png(observation.png)

    def add_png(self, data: bytes) -> None:
        images = list(_split_pngs(data))
        if len(images) < self._image_count or (self._mapping_length and self._mapping_length != 3 * len(images)):
            raise self._make_mismatch_error(f"{len(images)} PNGs, and {self._mapping_length} mapped channels")
        decoded = np.concatenate([self._decode_png(image) for image in images[: self._image_count]])
        if self._is_averaged:
            pixels = np.array([decoded[sources].mean(0) / 255 for sources in self._sources], np.float32)
        else:
            pixels = decoded[np.concatenate(self._sources)]
        self._data += (pixels if self._channels_first else pixels.transpose(1, 2, 0)).tobytes()

    def _decode_png(self, image: bytes) -> np.ndarray:
        """[3, H, W]"""
        if _get_png_size(image) != self._image_size:
            raise self._make_mismatch_error("a PNG that is {} wide and {} high".format(*_get_png_size(image)))
        try:
            return np.asarray(Image.open(io.BytesIO(image), formats=["PNG"]).convert("RGB")).transpose(2, 0, 1)
        except (OSError, SyntaxError) as error:
            raise ValueError(f"a PNG is corrupt ({error})") from None


def check_size_limits(shapes: Sequence[Sequence[int]]) -> None:
    """Reject declared `shapes` that exceed the limits, before any allocation."""
    is_valid = all(1 <= len(shape) <= 8 and 0 <= min(shape) <= max(shape) <= MAX_SPACE_VALUES for shape in shapes)
    if not is_valid or len(shapes) > _MAX_SENSORS or sum(map(math.prod, shapes)) > MAX_SPACE_VALUES:
        raise ValueError(
            f"its sensors declare the shapes {shapes!s:.100}; a step may have up to {MAX_SPACE_VALUES:,} values"
        )


def create_sensor(observation: Any, channels_first: bool | None) -> Sensor:
    """The sensor that the first record's observation describes."""
    shape, axes = list(observation.shape), list(observation.axes)
    if not observation.png:
        return FloatSensor(observation.name, shape)
    if channels_first is None:  # releases differ, and the file has no version for this
        width, height = _get_png_size(next(_split_pngs(observation.png)))
        channels_first = axes == CHANNELS_FIRST or (axes != CHANNELS_LAST and shape[:2] != [height, width])
    return PngSensor(observation.name, shape, list(observation.channel_mapping), channels_first)


def _get_png_size(image: bytes) -> tuple[int, ...]:
    return struct.unpack_from(">II", image, len(_PNG_HEADER))


def _split_pngs(data: bytes) -> Iterator[bytes]:
    """Yield the concatenated PNGs in `data`, delimited by parsing their chunks."""
    start = 0
    while start < len(data):
        if not data.startswith(_PNG_HEADER, start):
            raise ValueError("an image is not a PNG")
        offset, chunk_type = start + 8, b""
        while chunk_type != b"IEND":
            end = offset + 8 + int.from_bytes(data[offset : offset + 4])
            if zlib.crc32(data[offset + 4 : end]).to_bytes(4) != data[end : end + 4]:
                raise ValueError("a PNG is corrupt: a checksum does not match")
            offset, chunk_type = end + 4, data[offset + 4 : offset + 8]
        yield data[start:offset]
        start = offset
