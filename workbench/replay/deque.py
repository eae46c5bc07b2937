"""A buffer for records of any shape: ragged data, graphs, whole episodes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.core.checks import Count, Natural, validate_arguments
from workbench.core.state import check_keys

_UNCHANGED: Any = object()


@dataclass(frozen=True, eq=False)
class Record:
    data: Any
    id: int
    """Counts the records pushed, and is never reused."""
    meta: dict[str, Any] = field(default_factory=dict)


class DequeBuffer:
    """The latest `capacity` records, each with metadata. Data is stored by reference."""

    @validate_arguments
    def __init__(self, capacity: Count, seed: Natural | None = None) -> None:
        self.capacity = capacity
        self.rng = np.random.default_rng(seed)
        self._pushed = 0
        # A dense list with swap-removal makes sampling and deletion O(1).
        self._records: list[Record] = []
        self._places: OrderedDict[int, int] = OrderedDict()

    def push(self, data: Any, meta: Mapping[str, Any] | None = None) -> Record:
        """Append a record, dropping the oldest if the buffer is full."""
        record = Record(data, self._pushed, dict(meta or {}))
        if len(self) == self.capacity:
            self.delete(next(iter(self._places)))
        self._places[record.id] = len(self._records)
        self._records.append(record)
        self._pushed += 1
        return record

    def sample(self, count: int, *, replace: bool = False) -> list[Record]:
        """Return `count` random records, distinct unless `replace`."""
        return [self._records[index] for index in self._sample_indices(len(self), count, replace, "records")]

    def group(self, key: str) -> dict[Any, list[Record]]:
        """Group the records that have the metadata `key` by its value, each group oldest first."""
        groups: dict[Any, list[Record]] = {}
        for record in self:
            if key in record.meta:
                groups.setdefault(record.meta[key], []).append(record)
        return groups

    def sample_groups(
        self, count: int, key: str, *, length: int | None = None, replace: bool = False
    ) -> list[list[Record]]:
        """Return `count` random groups or, with a `length`, a random slice of each. Shorter groups are skipped."""
        if length is not None and length < 1:
            raise ValueError(f"length must be at least 1, not {length}")
        groups = [group for group in self.group(key).values() if len(group) >= (length or 1)]
        sampled = [
            groups[index] for index in self._sample_indices(len(groups), count, replace, f"eligible groups by {key!r}")
        ]
        if length is None:
            return sampled
        starts = [self.rng.integers(len(group) - length + 1) for group in sampled]
        return [group[start : start + length] for group, start in zip(sampled, starts, strict=True)]

    def get(self, record_id: int) -> Record:
        if record_id not in self._places:
            raise KeyError(f"No stored record has the id {record_id}")
        return self._records[self._places[record_id]]

    def update(self, record_id: int, data: Any = _UNCHANGED, meta: Mapping[str, Any] | None = None) -> bool:
        """Replace `data` and `meta` where given. Return False if `record_id` is not stored."""
        if record_id not in self._places:
            return False
        old = self.get(record_id)
        new = Record(old.data if data is _UNCHANGED else data, old.id, old.meta if meta is None else dict(meta))
        self._records[self._places[record_id]] = new
        return True

    def delete(self, ids: int | Iterable[int]) -> None:
        """Remove the records `ids`. Ids that are not stored are ignored."""
        for record_id in list(ids) if isinstance(ids, Iterable) else [ids]:
            if record_id in self._places:
                index, moved = self._places.pop(record_id), self._records.pop()
                if moved.id != record_id:
                    self._records[index], self._places[moved.id] = moved, index

    def state_dict(self) -> dict[str, Any]:
        state = {"capacity": self.capacity, "pushed": self._pushed, "rng": self.rng.bit_generator.state}
        return state | {"records": list(self._records)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_keys(state, ("capacity", "pushed", "rng", "records"), type(self).__name__)
        self.capacity, self._pushed, self.rng.bit_generator.state = state["capacity"], state["pushed"], state["rng"]
        self._records = list(state["records"])
        self._places = OrderedDict(sorted((record.id, index) for index, record in enumerate(self._records)))

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Record]:
        """Oldest first."""
        return iter([self._records[index] for index in self._places.values()])

    def __repr__(self) -> str:
        return f"DequeBuffer({len(self):,} of {self.capacity:,} records)"

    def _sample_indices(self, population_size: int, count: int, replace: bool, description: str) -> np.ndarray:
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        if population_size < (1 if replace else count):
            raise ValueError(f"Cannot draw {count} from {population_size} {description}")
        return self.rng.choice(population_size, count, replace=replace)
