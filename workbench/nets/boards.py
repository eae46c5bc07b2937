"""Features of a game's board."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from workbench.nets.mlp import MLP

_WINDOW, _FILTERS, _MAX_LEVEL_COUNT = 4, 48, 32


class BoardEncoder(nn.Module):
    """Boards [B, ...] to features [B, `size`]: for each cell and sign, whether it reaches 1, 2, ... `levels`.

    A flat board larger than 4 x 4 also goes through one 4 x 4 convolution, so that a pattern learnt at one position
    applies to all. It is written as a product, which is faster at this size. Cells beyond `shape` are ignored.
    """

    capturable = True
    ignores_training_mode = True
    windows: Tensor

    def __init__(self, shape: tuple[int, ...], levels: int = 1) -> None:
        super().__init__()
        self._cell_count = math.prod(shape)
        self.levels = min(levels, _MAX_LEVEL_COUNT)
        planes = 2 * self.levels
        self.size, self._window_size = planes * math.prod(shape), planes * _WINDOW**2
        self.filters = None
        if len(shape) == 2 and min(shape) >= _WINDOW and max(shape) > _WINDOW:
            indices = np.arange(self.size).reshape(planes, *shape)
            windows = np.lib.stride_tricks.sliding_window_view(indices, (planes, _WINDOW, _WINDOW)).flatten()
            self.register_buffer("windows", torch.from_numpy(windows), persistent=False)
            self.filters = MLP(self._window_size, (), _FILTERS)
            self.size += len(windows) // self._window_size * _FILTERS

    def forward(self, boards: Tensor) -> Tensor:
        cells = boards.reshape(len(boards), -1)[:, : self._cell_count]
        planes = torch.cat((cells, -cells), 1).relu_()
        if self.levels > 1:  # the last level takes whatever is left, so no two boards look alike
            above = [(planes - level).clamp(0, 1) for level in range(self.levels - 1)]
            planes = torch.cat([*above, (planes - (self.levels - 1)).relu_()], 1)
        if self.filters is None:
            return planes
        patterns = self.filters(planes.index_select(1, self.windows).view(-1, self._window_size)).relu_()
        return torch.cat((planes, patterns.view(len(boards), -1)), 1)
