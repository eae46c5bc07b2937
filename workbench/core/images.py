"""Encodes arrays as small JPEG images."""

import io
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import Image

from workbench.core.spaces import has_channels_last

_MAX_BOUND = 1e9  # envs also encode "unbounded" as a dtype's maximum


class ImageEncoder:
    """Encodes the frames of one source on a common scale, with black and white at the bounds of its `space`.

    A missing bound is that of the frames seen so far, in a range that covers at least [0, 1], or [0, 255] for uint8.
    Integer frames that have only held 0 and 1 are masks, and are black and white whatever their space declares.
    """

    def __init__(self, space: Any = None) -> None:
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else (-np.inf, np.inf)
        self._low, self._high = (np.asarray(bound, float) for bound in bounds)
        self._observed_low, self._observed_high = 0.0, 1.0

    def update_range(self, frames: np.ndarray) -> None:
        """Extend the observed range to the finite values of `frames`, of any shape."""
        finite = np.isfinite(frames) if frames.dtype.kind == "f" else True
        low, high = float(frames.min(initial=0, where=finite)), float(frames.max(initial=0, where=finite))
        self._observed_low = min(self._observed_low, low)
        self._observed_high = max(self._observed_high, 255.0 if frames.dtype == np.uint8 and high > 1 else high)

    def encode_frame(self, frame: Any, longest_side: int = 480) -> bytes:
        """A JPEG of a frame [H, W], [H, W, C] or [C, H, W]. Small ones are enlarged without blurring."""
        pixels = self._convert_to_uint8(np.asarray(frame))
        if pixels.ndim == 3:
            if not has_channels_last(pixels.shape):
                pixels = np.moveaxis(pixels, 0, 2)
            pixels = pixels if pixels.shape[2] == 3 else pixels.max(axis=2)
        image = Image.fromarray(pixels)
        if (zoom := longest_side // max(image.size)) > 1:
            image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
        image.thumbnail((longest_side, longest_side))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=88)
        return file.getvalue()

    def _convert_to_uint8(self, frame: np.ndarray) -> np.ndarray:
        self.update_range(frame)
        low = np.where(self._low > -_MAX_BOUND, self._low, self._observed_low)
        high = np.where(self._high < _MAX_BOUND, self._high, self._observed_high)
        if frame.dtype.kind != "f" and (self._observed_low, self._observed_high) == (0, 1):
            return frame.astype(np.uint8) * 255
        if frame.dtype == np.uint8 and (low == 0).all() and (high == 255).all():
            return frame
        fraction = (frame - low) / np.where(high > low, high - low, 1)
        return np.rint(255 * np.nan_to_num(fraction).clip(0, 1)).astype(np.uint8)


def encode_image(pixels: np.ndarray, longest_side: int = 480) -> bytes:
    """A JPEG of a single image that has no space, such as a rendered frame."""
    return ImageEncoder().encode_frame(pixels, longest_side)
