"""Rows of numbers that grow for as long as a run trains, in bounded memory."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.core.spill_file import SpillFile

if TYPE_CHECKING:
    import pandas as pd

_ROWS_IN_MEMORY = 32_768


class _Block(NamedTuple):
    """The rows from `start` to `stop`, and where each of their columns begins in the file. None is the steps."""

    start: int
    stop: int
    offsets: dict[str | None, int]


class Table:
    """Rows of numbers, each at an env step. A column is NaN in the rows that lack it.

    Older rows move to a `SpillFile`.
    """

    def __init__(self, *columns: str) -> None:
        self._steps = array("q")
        self._columns = {name: array("d") for name in columns}
        self._blocks: list[_Block] = []
        self._file = SpillFile()
        self._spill_threshold = _ROWS_IN_MEMORY

    def append(self, step: int, row: Mapping[str, float]) -> None:
        count, columns = len(self._steps), self._columns
        for name, value in row.items():
            column = columns.get(name)
            if column is None or len(column) != count:
                column = self._align_column(name)
            column.append(value)
        self._steps.append(step)
        if count >= self._spill_threshold:
            self._spill_rows()

    def extend(self, step: int, columns: Mapping[str, np.ndarray]) -> None:
        """Append K rows at `step`, given as `columns` [K]."""
        for name, values in columns.items():
            self._align_column(name).frombytes(values.astype(np.float64).tobytes())
        self._steps += array("q", [step]) * len(next(iter(columns.values())))
        if len(self._steps) > self._spill_threshold:
            self._spill_rows()

    def __len__(self) -> int:
        return self._spilled_count + len(self._steps)

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def steps(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A copy of the env steps of the rows from `start` to `stop`."""
        return self._read(None, start, stop)

    def column(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A copy of the values in the rows from `start` to `stop`."""
        return self._read(name, start, stop)

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        columns = {"step_value" if name == "step" else name: self.column(name) for name in self._columns}
        return pd.DataFrame({"step": self.steps(), **columns}, copy=False)

    def __getstate__(self) -> dict[str, Any]:
        """All rows, for a copy, a pickle or a checkpoint."""
        columns = {name: array("d", self.column(name).tobytes()) for name in self._columns}
        return {"steps": array("q", self.steps().tobytes()), "columns": columns}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Table.__init__(self)
        self._steps, self._columns = state["steps"], state["columns"]

    @property
    def _spilled_count(self) -> int:
        return self._blocks[-1].stop if self._blocks else 0

    def _align_column(self, name: str) -> array[float]:
        """The column `name`, with one value for each row in memory."""
        column, count = self._columns.setdefault(name, array("d")), len(self._steps)
        del column[count:]  # left by an interrupted row
        column.extend([math.nan] * (count - len(column)))
        return column

    def _read(self, name: str | None, start: int, stop: int | None) -> np.ndarray:
        start, stop, _ = slice(start, stop).indices(len(self))
        recent, spilled_count = self._steps if name is None else self._columns[name], self._spilled_count
        values = np.full(max(stop - start, 0), 0 if name is None else np.nan, recent.typecode)
        for block in self._blocks if start < spilled_count else ():
            first, last = max(start, block.start), min(stop, block.stop)
            if first < last and name in block.offsets:
                offset = block.offsets[name] + (first - block.start) * values.itemsize
                values[first - start : last - start] = self._file.read_array(offset, values.dtype, (last - first,))
        if stop > spilled_count:
            first = max(start, spilled_count)
            values_in_memory = recent[first - spilled_count : stop - spilled_count]
            values[first - start :][: len(values_in_memory)] = values_in_memory
        return values

    def _spill_rows(self) -> None:
        block = _Block(self._spilled_count, len(self), {})
        for name in (None, *self._columns):
            if (offset := self._file.append(self._read(name, block.start, block.stop).tobytes())) is None:
                self._spill_threshold *= 2  # the rows stay in memory for now
                return
            block.offsets[name] = offset
        # One statement, so that an interrupt cannot leave the rows in both places or in neither.
        self._blocks, self._steps, self._columns = (
            [*self._blocks, block],
            array("q"),
            {name: array("d") for name in self._columns},
        )
