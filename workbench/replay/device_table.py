"""A copy of a buffer's observations on a torch device, so that a sample transfers indices and not images."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from workbench.core.batch import tree_map
from workbench.replay.layout import Leaf
from workbench.replay.store import Store


class DeviceTable:
    """Each observation is uploaded once, at the first read after it was added."""

    def __init__(self, device: str | torch.device) -> None:
        self.device = torch.empty(0, device=device).device
        self._source: np.ndarray | None = None
        self._rows, self._uploaded_count = torch.empty(0), 0

    def read_obs(self, store: Store, indices: np.ndarray, leading_shape: tuple[int, ...]) -> Any:
        """`store.read_obs`, as tensors."""
        self._upload_new_rows(store)
        rows = self._rows.index_select(0, self._upload(np.maximum(indices, 0)))
        # Final and pending observations are few and are overwritten in place, so they stay on the host.
        if len(tail_rows := np.flatnonzero(indices < 0)):
            rows.index_copy_(0, self._upload(tail_rows), self._upload(store.tails[~indices[tail_rows]]))

        def unpack_leaf(leaf: Leaf) -> torch.Tensor:
            columns = rows[:, leaf.offset : leaf.offset + leaf.size].contiguous()
            return columns.view(getattr(torch, leaf.dtype.name)).view(*leading_shape, *leaf.shape)

        return tree_map(unpack_leaf, store.obs_layout.tree)

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def _upload_new_rows(self, store: Store) -> None:
        if store.obs is not self._source:  # the buffer was restored, or a dtype was promoted
            self._rows, self._source = torch.empty(0), None  # frees the old table first
            self._rows = torch.empty(store.obs.shape, dtype=torch.uint8, device=self.device)
            self._source, self._uploaded_count = store.obs, 0
        capacity, added = len(store.obs), store.added
        first_id = max(self._uploaded_count, added - capacity)
        while first_id < added:  # twice if the ring wraps
            slots = slice(first_id % capacity, min(first_id % capacity + added - first_id, capacity))
            self._rows[slots] = torch.from_numpy(store.obs[slots])
            first_id += slots.stop - slots.start
        self._uploaded_count = added
