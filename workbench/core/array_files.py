"""Versioned, checksummed files of arrays and JSON, written atomically. They contain no code."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

TEMPORARY_PREFIX = ".saving-"
_CHECKSUMS: dict[str, Any] = {"sha256": hashlib.sha256, "xxh128": xxhash.xxh128}
"""SHA-256 takes longer than reading the file, so the formats that grow large use XXH128."""


class FileFormatError(ValueError):
    """The file is corrupt, of another kind, or from a newer release."""


@contextmanager
def wrap_format_errors(path: str | os.PathLike[str], *errors: type[Exception]) -> Iterator[None]:
    """Convert a ValueError, or one of `errors`, into a FileFormatError that names `path`."""
    expected: tuple[type[Exception], ...] = (ValueError, MemoryError, *errors)
    try:
        yield
    except FileFormatError:
        raise
    except expected as error:
        cause = str(error) if isinstance(error, ValueError | MemoryError) else f"{type(error).__name__}: {error}"
        raise FileFormatError(f"{path} cannot be read: {cause}") from error


def write_arrays(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    header: Any,
    arrays: Mapping[str, np.ndarray],
    checksum: Literal["sha256", "xxh128"] = "sha256",
) -> None:
    """Write one safetensors file. An existing file at `path` is replaced atomically."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"kind": kind, "version": str(version), "header": json.dumps(header)}
    metadata[checksum] = _compute_checksum(checksum, metadata["header"], arrays)
    with suppress(FileNotFoundError, FileFormatError):
        if (other_kind := _read_raw_metadata(path, kind).get("kind", kind)) != kind:
            raise FileExistsError(f"{path} is a saved {other_kind}, which saving a {kind} there would destroy")
    with replace_atomically(path) as temporary_path:
        try:
            save_file(arrays, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and is unchanged: {error}") from None


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a directory; expected a file path")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=TEMPORARY_PREFIX) as directory:
        temporary_path = Path(directory, "file")
        temporary_path.touch()
        mode = (target if target.exists() else temporary_path).stat().st_mode
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # some network file systems do not support modes
            temporary_path.chmod(mode)  # safetensors would let only the owner read
        temporary_path.replace(target)


def read_metadata(path: str | os.PathLike[str], kind: str) -> dict[str, str]:
    """Return the metadata of a file of the given `kind`, without verifying its checksum."""
    metadata = _read_raw_metadata(path, kind)
    if metadata.get("kind") != kind or not metadata.get("version", "").isdecimal():
        raise FileFormatError(f"{path} is not a saved {kind}")
    return metadata


def _read_raw_metadata(path: str | os.PathLike[str], kind: str) -> dict[str, str]:
    source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"There is no file at {path}")
    try:
        with safe_open(source, framework="numpy") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise FileFormatError(f"{path} is not a saved {kind}, or is truncated ({error})") from None


class Arrays:
    """A JSON header, and arrays by name."""

    def __init__(self, header: Any, arrays: Mapping[str, np.ndarray]) -> None:
        self.header, self._arrays, self.names = header, arrays, sorted(arrays)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._arrays[name].shape

    def read(self, name: str) -> np.ndarray:
        return self._arrays[name].copy()

    def view(self, name: str) -> np.ndarray:
        """Return a read-only view, so that no array is held in memory twice. It keeps the file open."""
        return self._arrays[name]

    def get_section(self, prefix: str, header: Any) -> Arrays:
        """Return the arrays whose names start with `prefix`, without it, under a new `header`."""
        names = [name for name in self.names if name.startswith(prefix)]
        return Arrays(header, {name.removeprefix(prefix): self._arrays[name] for name in names})


class ArrayFile(Arrays):
    """A verified file from `write_arrays`."""

    def __init__(self, path: str | os.PathLike[str], kind: str, newest_version: int) -> None:
        self.version = int(read_metadata(path, kind)["version"])
        if not 1 <= self.version <= newest_version:
            raise FileFormatError(
                f"{path} has format version {self.version}, and this release reads up to "
                f"{newest_version}. Upgrade workbench to open it."
            )
        with wrap_format_errors(path, TypeError, KeyError):
            metadata, arrays = _map_file(Path(path).expanduser())
        algorithm = "xxh128" if "xxh128" in metadata else "sha256"
        if _compute_checksum(algorithm, metadata.get("header", ""), arrays) != metadata.get(algorithm):
            raise FileFormatError(f"{path} is corrupt: its checksum does not match")
        super().__init__(json.loads(metadata["header"]), arrays)


def _map_file(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """Memory-map a safetensors file (8-byte length, JSON table, data). The library's reader copies each array."""
    raw = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int(raw[:8].view("<u8")[0])
    table = json.loads(raw[8:start].tobytes())
    metadata, arrays = table.pop("__metadata__"), {}
    for name, entry in table.items():
        dtype_name, (begin, end) = entry["dtype"], entry["data_offsets"]
        dtype = "?" if dtype_name == "BOOL" else f"<{dtype_name[0].lower()}{int(dtype_name[1:]) // 8}"
        arrays[name] = raw[start + begin : start + end].view(dtype).reshape(entry["shape"])
    return metadata, arrays


def _compute_checksum(algorithm: str, header: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = _CHECKSUMS[algorithm](header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(array.reshape(-1).view(np.uint8).data)
        digest.update(json.dumps([name, list(array.shape), array.dtype.name if array.size else ""]).encode())
    return digest.hexdigest()
