import numpy as np

import workbench as wb


class RotatingGame(wb.Game):
    """The players face opposite directions, and fill a row of five cells."""

    actions = 5

    def start(self):
        return np.zeros(5, np.int8)

    def legal(self, boards):
        return boards == 0

    def play(self, boards, actions):
        boards[np.arange(len(boards)), actions] = 1
        return -boards[:, ::-1], np.zeros(len(boards)), boards.all(1)

    def from_first_side(self, board):
        return -board[::-1]

    def move_name(self, board, action):
        return "abcde"[action]


def test_second_player_move_is_placed_on_the_clicked_cell():
    board = wb.widgets.GameBoard(wb.AlphaZero(RotatingGame(), seed=0), first=False)
    moves = board.state["moves"]
    assert [(move["cell"], move["name"]) for move in moves] == [(4 - m["action"], "abcde"[m["action"]]) for m in moves]
    board.play(moves[0]["action"])
    assert board.board[moves[0]["cell"]] == -1 and board.board[board.state["last"]] == 1
