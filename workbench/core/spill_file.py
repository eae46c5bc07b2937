"""Append-only storage for data that grows during a run, so that the run's memory does not."""

import math
import tempfile
import threading
import weakref
from typing import IO, Any

import numpy as np


class SpillFile:
    """Keeps the first `memory_bytes` in memory, and the rest in an unnamed temporary file. Threads may share it."""

    def __init__(self, memory_bytes: int = 0) -> None:
        self.size, self._memory_bytes = 0, memory_bytes
        self._head, self._lock = bytearray(), threading.Lock()
        self._file: IO[bytes] | None = None

    def append(self, data: bytes) -> int | None:
        """Returns the offset of `data`, or None if it cannot be written: a full disk must not stop training."""
        with self._lock:
            offset = self.size
            if offset + len(data) <= self._memory_bytes:
                self._head += data
            elif not self._write_file(data):
                return None
            self.size += len(data)
            return offset

    def read_array(self, offset: int, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        """A copy of an array that lies within the data of one `append`."""
        length = np.dtype(dtype).itemsize * math.prod(shape)
        with self._lock:
            if offset < len(self._head) or self._file is None:
                data = self._head[offset : offset + length]
            else:
                self._file.seek(offset - len(self._head))
                data = bytearray(self._file.read(length))
        return np.frombuffer(data, dtype).reshape(shape)

    def _write_file(self, data: bytes) -> bool:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.seek(self.size - len(self._head))
            return self._file.write(data) == len(data)
        except OSError:
            return False
