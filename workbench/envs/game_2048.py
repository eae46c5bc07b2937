"""The sliding-tile puzzle 2048."""

from __future__ import annotations

import numpy as np

from workbench.core.jit import kernel
from workbench.envs.games import Game

_CELLS = np.arange(16).reshape(4, 4)
_LINES = np.array([_CELLS.T, _CELLS[:, ::-1], _CELLS.T[:, ::-1], _CELLS])
"""[action, line, index]: the cells of each line, from the edge that its tiles move to."""
_TILE_PROBABILITIES = np.array([0.9, 0.1])


class Game2048(Game):
    """The actions are up, right, down and left, and the reward is the game's score: the sum of the merged tiles.

    A board [4, 4] holds the tiles' exponents, negated while it awaits a new tile. Outcome 2 i + j puts a 2 (j = 0,
    with probability 0.9) or a 4 into cell i.
    """

    state_type = "wb.Game2048"
    actions, players, outcomes, max_moves, levels = 4, 1, 32, 50_000, 13

    def start(self) -> np.ndarray:
        return np.zeros((4, 4), np.int8)

    def legal(self, boards: np.ndarray) -> np.ndarray:
        return _find_legal_moves(_copy_cells(boards), _LINES)

    def play(self, boards: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        cells = _copy_cells(boards)
        reward = _slide_tiles(cells, _LINES[np.reshape(actions, len(cells))])
        return -cells.reshape(-1, 4, 4), reward, np.zeros(len(cells), bool)

    def get_chance_probabilities(self, boards: np.ndarray) -> np.ndarray:
        cells = _copy_cells(boards)
        is_free = (cells == 0) & (cells.max(1, keepdims=True) <= 0)
        shares = is_free / np.maximum(is_free.sum(1, keepdims=True), 1)
        return (shares[:, :, None] * _TILE_PROBABILITIES).reshape(-1, 32)

    def apply_chance(self, boards: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, ...]:
        cells = -_copy_cells(boards)
        is_first_tile = ~cells.any(1)
        cells[np.arange(len(cells)), outcomes // 2] = 1 + outcomes % 2
        over = ~self.legal(cells).any(1)
        cells[is_first_tile] *= -1  # a game starts with two tiles
        return cells.reshape(-1, 4, 4), np.zeros(len(cells), np.float32), over

    def symmetries(self) -> list[tuple[np.ndarray, np.ndarray]]:
        actions = np.arange(4)
        rotations = [(np.rot90(_CELLS, turns), (actions + turns) % 4) for turns in range(4)]
        return rotations[1:] + [(cells[:, ::-1], order[-actions]) for cells, order in rotations]

    def describe_board(self, board: np.ndarray, player: int) -> np.ndarray:
        return (board != 0) * 2 ** abs(board.astype(int))

    def move_name(self, board: np.ndarray, action: int) -> str:
        return ("up", "right", "down", "left")[action]


def _copy_cells(boards: np.ndarray) -> np.ndarray:
    return np.array(boards, np.int8, order="C").reshape(len(boards), 16)


@kernel
def _find_legal_moves(cells: np.ndarray, lines: np.ndarray) -> np.ndarray:
    legal = np.zeros((len(cells), 4), np.bool_)
    for row in range(len(cells)):
        for action in range(4):
            for line in range(4):
                for index in range(3):
                    target, tile = cells[row, lines[action, line, index]], cells[row, lines[action, line, index + 1]]
                    legal[row, action] |= tile != 0 and (target == 0 or target == tile)
    return legal


@kernel
def _slide_tiles(cells: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Move the tiles of `cells` [B, 16] along `lines` [B, 4, 4], in place. Return the scores [B]."""
    scores = np.zeros(len(cells), np.float32)
    for row in range(len(cells)):
        for line in range(4):
            order, count, can_merge = lines[row, line], 0, False
            for index in range(4):
                tile, cells[row, order[index]] = cells[row, order[index]], 0
                if tile and can_merge and cells[row, order[count - 1]] == tile:
                    cells[row, order[count - 1]], can_merge = tile + 1, False
                    scores[row] += 2.0 ** (tile + 1)
                elif tile:
                    cells[row, order[count]], count, can_merge = tile, count + 1, True
    return scores
