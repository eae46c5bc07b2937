"""The pages of an action log, which are kept in a `SpillFile`."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.core.batch import iterate_leaves, unflatten_leaves
from workbench.core.spill_file import SpillFile

MAX_ACTION_BYTES = 1 << 28
"""Of actions, in a checkpoint. Above it, the pages from before the open episodes are dropped."""
_MEMORY_BYTES = 1 << 18

Page = dict[str, Any] | None
"""`actions`, a list of segments [T, n, ...], and `obs`, a digest of the last observations. None once it is dropped."""


class Pages:
    def __init__(self, pages: Iterable[Page] = ()) -> None:
        self._file, self._offsets, self._first_index = SpillFile(_MEMORY_BYTES), array("q"), 0
        self._layouts: list[Any] = []
        """The digest's length and each leaf's path, dtype and shape. Consecutive equal layouts are one object."""
        for page in pages:
            self.append(page)

    def append(self, page: Page) -> None:
        """A page that cannot be written counts as dropped."""
        layout, offset = None, self._file.size
        if page is not None:
            segments = [
                [(path, np.asarray(leaf)) for path, leaf in iterate_leaves(segment)] for segment in page["actions"]
            ]
            data = b"".join([page["obs"].encode(), *(leaf.tobytes() for segment in segments for _, leaf in segment)])
            if self._file.append(data) is not None:
                layout = (
                    len(page["obs"]),
                    [[(path, leaf.dtype, leaf.shape) for path, leaf in part] for part in segments],
                )
        self._offsets.append(offset)
        self._layouts.append(self._layouts[-1] if self._layouts[-1:] == [layout] else layout)

    def drop_if_too_large(self, before: int) -> None:
        if self._file.size - self._offsets[self._first_index] > MAX_ACTION_BYTES:
            self._first_index = min(before, len(self._offsets) - 1)

    def read(self, first: int = 0) -> list[Page]:
        return [self._read_page(index) for index in range(first, len(self._layouts))]

    def __reduce__(self) -> tuple[Any, ...]:
        return Pages, (self.read(),)

    def _read_page(self, index: int) -> Page:
        if index < self._first_index or self._layouts[index] is None:
            return None
        offset, (digest_length, segments) = self._offsets[index], self._layouts[index]

        def read_next(dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
            nonlocal offset
            values = self._file.read_array(offset, dtype, shape)
            offset += values.nbytes
            return values

        digest = read_next(np.uint8, (digest_length,)).tobytes().decode()
        actions = [
            unflatten_leaves([(path, read_next(dtype, shape)) for path, dtype, shape in segment])
            for segment in segments
        ]
        return {"actions": actions, "obs": digest}
