"""JSON encoding of Python values. Decoding builds only the types listed here, so no file can run code."""

from typing import Any

import numpy as np


class NotPlainDataError(TypeError):
    """A value cannot be serialised without pickle."""


def parse_numeric_dtype(name: str) -> np.dtype:
    if np.dtype(name).kind not in "biuf":
        raise ValueError(f"{name} is not a type of number")
    return np.dtype(name)


class PlainData:
    """Encodes types that JSON cannot represent exactly as tagged objects. Subclasses add more types."""

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {"array": value.ravel().tolist(), "dtype": value.dtype.name, "shape": value.shape}
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value) is list:
            return [self.encode(item) for item in value]
        if type(value) in (tuple, set):
            return {type(value).__name__: [self.encode(item) for item in value]}
        if type(value) is dict:
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if type(value) is bytes:
            return {"bytes": value.hex()}
        raise NotPlainDataError(f"an object of type {type(value).__name__}")

    def decode(self, value: Any) -> Any:
        match value:
            case {"array": items, "dtype": dtype, "shape": shape}:
                return np.array(items, parse_numeric_dtype(dtype)).reshape(shape)[()]
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"set": items}:
                return set(map(self.decode, items))
            case {"dict": pairs}:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case list():
                return [self.decode(item) for item in value]
            case dict():
                raise ValueError(f"unknown type tag {next(iter(value), '')!r:.40}")
        return value
