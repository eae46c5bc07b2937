import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import workbench as wb
from tests.boards import Nim, lost_lines, move_values


def has_line(is_own_piece, length):
    rows, columns = is_own_piece.shape
    return any(
        all(
            0 <= y + k * dy < rows and 0 <= x + k * dx < columns and is_own_piece[y + k * dy, x + k * dx]
            for k in range(length)
        )
        for y, x in np.ndindex(rows, columns)
        for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1))
    )


@pytest.mark.parametrize("game", [wb.TicTacToe(), wb.ConnectFour(), wb.InARow(2, 5, 3)], ids=repr)
def test_rules_match_a_reference_implementation(game):
    rng = np.random.default_rng(0)
    for _ in range(30):
        board, over = game.start(), False
        while not over:
            action = rng.choice(np.flatnonzero(game.legal(board[None])))
            expected = board.copy()
            cell = (
                (np.flatnonzero(board[:, action] == 0)[-1], action) if game.gravity else divmod(action, game.shape[1])
            )
            assert expected[cell] == 0 and game.cell(board, action) == np.ravel_multi_index(cell, game.shape)
            expected[cell] = 1
            (board,), (reward,), (over,) = game.play(board[None], np.array([action]))
            assert np.array_equal(board, -expected)
            assert reward == has_line(expected > 0, game.line) and over == (reward or expected.all())


def test_tic_tac_toe_has_5478_positions_and_minimax_value_zero():
    game, boards, count = wb.TicTacToe(), wb.TicTacToe().start()[None], 1
    while len(boards):
        rows, moves = np.nonzero(game.legal(boards))
        next_boards, _, over = game.play(boards[rows], moves)
        boards, count = np.unique(next_boards[~over], axis=0), count + len(np.unique(next_boards, axis=0))
    assert count == 5478 and set(move_values((0,) * 9).values()) == {0}


def test_search_without_a_network_never_loses():
    game = wb.TicTacToe()
    assert lost_lines(lambda boards: wb.mcts(*wb.game_model(game, boards), 4000, wb.PUCT(c1=3)).action) == 0
    assert lost_lines(lambda boards: game.legal(boards).argmax(1)) > 50


@pytest.mark.parametrize(
    ("boards", "actions"), [((1, 6, 7), [7]), ((1, 6, 7), [-1]), ((1, 3, 3), [0]), ((2, 6, 7), [0])]
)
def test_out_of_range_move_or_wrong_shape_is_rejected(boards, actions):
    with pytest.raises(ValueError, match=r"not legal in row 0|play takes"):
        wb.ConnectFour().play(np.zeros(boards, np.int8), actions)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"symmetries": lambda self: [([0], [2, 1, 0])]}, "Symmetry 0 of Broken changes the rules"),
        ({"symmetries": lambda self: [([0], [0, 0, 1])]}, "each action, once"),
        ({"legal": lambda self, boards: boards > 0}, r"Broken.legal must return shape \[8, 3\]"),
        ({"legal": lambda self, boards: np.zeros((len(boards), 3))}, "no legal move"),
        ({"play": lambda self, boards, actions: boards}, "must return .boards, rewards, over"),
        ({"play": lambda self, boards, actions: (boards / 3, actions, actions)}, "cannot hold"),
        ({"start": lambda self: np.zeros(1, bool)}, "signed integers"),
        ({"start": lambda self: np.random.randint(1, 99, 1)}, "same board each time"),
        ({"actions": None}, "number of moves"),
    ],
)
def test_invalid_rules_are_rejected_before_training(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.experiment("alphazero", type("Broken", (Nim,), change)())


def test_game_with_an_opponent_is_a_single_agent_env():
    env = wb.GameEnv(wb.TicTacToe, opponent=lambda board: int(np.flatnonzero(board == 0)[0]), side=1)
    assert env.reset()[1]["action_mask"].tolist() == [0] + [1] * 8
    with pytest.raises(ValueError, match="Move 0 is not legal"):
        env.step(0)
    assert [env.step(move)[1:3] for move in (8, 7)] == [(0, False), (-1, True)]
    run = wb.experiment("dqn", "tic-tac-toe", hidden=(64,), n_step=1, lr=3e-3, epsilon=0.3)
    run.train(6000, progress=False)
    assert run.evaluate(100).mean > 0.6


def test_game_env_passes_gymnasiums_checks():
    check_env(wb.GameEnv(Nim(40)), skip_render_check=True)
