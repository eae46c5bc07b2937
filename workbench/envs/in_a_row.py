"""Tic-tac-toe, Connect Four and their relatives."""

from __future__ import annotations

import numpy as np

from workbench.core.checks import Count, validate_arguments
from workbench.core.jit import kernel
from workbench.envs.games import Game


class InARow(Game):
    """The first player with `line` pieces in a line gets reward 1. A board is [rows, columns] of 1, -1 and 0.

    Lines are horizontal, vertical or diagonal. An action is a row-major cell index or, with `gravity`, a column index.
    """

    max_return = 1

    @validate_arguments
    def __init__(self, rows: Count, columns: Count, line: Count, gravity: bool = False) -> None:
        self.shape, self.line, self.gravity = (rows, columns), line, gravity
        self.actions = columns if gravity else rows * columns

    def start(self) -> np.ndarray:
        return np.zeros(self.shape, np.int8)

    def legal(self, boards: np.ndarray) -> np.ndarray:
        return (boards[:, 0] if self.gravity else boards.reshape(len(boards), -1)) == 0

    def play(self, boards: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        next_boards, actions = np.negative(np.asarray(boards, np.int8), order="C"), np.array(actions, np.int64)
        if next_boards.shape[1:] != self.shape or actions.shape != next_boards.shape[:1]:
            raise ValueError(
                f"play takes boards [B, {self.shape[0]}, {self.shape[1]}] and actions [B], "
                f"not {list(next_boards.shape)} and {list(actions.shape)}"
            )
        reward, over = np.zeros(len(next_boards), np.float32), np.zeros(len(next_boards), bool)
        if (row := _apply_moves(next_boards, actions, self.line, self.gravity, reward, over)) >= 0:
            raise ValueError(f"Move {actions[row]} is not legal in row {row}")
        return next_boards, reward, over

    def symmetries(self) -> list[tuple[np.ndarray, np.ndarray]]:
        cells = np.arange(self.shape[0] * self.shape[1]).reshape(self.shape)
        if self.gravity:
            return [(cells[:, ::-1], cells[0, ::-1])]
        flips = [cells, cells[::-1], cells[:, ::-1], cells[::-1, ::-1]]
        transposes = [flip.T for flip in flips] if self.shape[0] == self.shape[1] else []
        return [(order, order.ravel()) for order in flips[1:] + transposes]

    def cell(self, board: np.ndarray, action: int) -> int:
        return max(int((board[:, action] == 0).sum()) - 1, 0) * self.shape[1] + action if self.gravity else action


class TicTacToe(InARow):
    def __init__(self) -> None:
        super().__init__(3, 3, 3)


class ConnectFour(InARow):
    def __init__(self) -> None:
        super().__init__(6, 7, 4, gravity=True)


@kernel
def _apply_moves(
    boards: np.ndarray, actions: np.ndarray, line: int, gravity: bool, reward: np.ndarray, over: np.ndarray
) -> int:
    """Write -1 at each action's cell of the already negated `boards`. Returns the first illegal row, or -1."""
    _, rows, columns = boards.shape
    for game in range(len(boards)):
        if not 0 <= actions[game] < (columns if gravity else rows * columns):
            return game
        row, column = divmod(actions[game], columns)
        if boards[game, row, column]:
            return game
        while gravity and row + 1 < rows and not boards[game, row + 1, column]:
            row += 1
        boards[game, row, column] = -1
        for row_step, column_step in ((0, 1), (1, 0), (1, 1), (1, -1)):
            length = 1
            for direction in (-1, 1):
                y, x = row + direction * row_step, column + direction * column_step
                while 0 <= y < rows and 0 <= x < columns and boards[game, y, x] == -1:
                    length, y, x = length + 1, y + direction * row_step, x + direction * column_step
            if length >= line:
                reward[game] = 1
        is_full = True
        for y in range(1 if gravity else rows):
            for x in range(columns):
                is_full &= boards[game, y, x] != 0
        over[game] = is_full or reward[game] > 0
    return -1
