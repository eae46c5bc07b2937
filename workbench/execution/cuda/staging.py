"""Moves many small tensors between the host and a device in one transfer."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 512  # that of torch's CUDA allocator, so that kernels are chosen as for separate tensors


class StagingBlock:
    """A block of pinned memory and its copy on `device`. `host` and `device` have a view for each of `examples`."""

    def __init__(self, examples: Sequence[Tensor], device: torch.device) -> None:
        layouts = [torch.empty_like(example, device="meta") for example in examples]
        *offsets, size = accumulate((-(-layout.nbytes // _ALIGNMENT) * _ALIGNMENT for layout in layouts), initial=0)
        self._host_block = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self._device_block = torch.zeros(size, dtype=torch.uint8, device=device)
        self.host, self.device = (
            [
                block[offset : offset + layout.nbytes].view(layout.dtype).as_strided(layout.shape, layout.stride())
                for offset, layout in zip(offsets, layouts, strict=True)
            ]
            for block in (self._host_block, self._device_block)
        )

    def upload(self) -> None:
        self._device_block.copy_(self._host_block, non_blocking=True)

    def download(self) -> None:
        self._host_block.copy_(self._device_block, non_blocking=True)
