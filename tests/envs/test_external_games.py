import pickle

import numpy as np
import pytest

import workbench as wb
from tests.toys import assert_runs_equal
from workbench.envs import external_games

SMALL = {"n_envs": 4, "simulations": 4, "hidden": (8,), "batch_size": 8}


@pytest.mark.parametrize("name", ["othello", "mancala", "pig(winscore=10)", "catch"])
def test_open_spiel_game_follows_the_library(name, monkeypatch):
    pyspiel = pytest.importorskip("pyspiel")
    monkeypatch.setattr(external_games, "_CACHE_BYTES", 2e4)  # so that states are also rebuilt from their histories
    game, rng = pickle.loads(pickle.dumps(wb.OpenSpielGame(name))), np.random.default_rng(0)
    state, boards, over, sign, total = pyspiel.load_game(name).new_initial_state(), game.start()[None], [False], 1, 0
    visited = []
    while not over[0]:
        visited.append((boards[0], str(state)))
        if state.is_chance_node():
            probabilities = game.get_chance_probabilities(boards)[0]
            assert {edge: probabilities[edge] for edge in probabilities.nonzero()[0]} == dict(state.chance_outcomes())
        else:
            assert np.flatnonzero(game.legal(boards)).tolist() == state.legal_actions()
            assert boards[0, : game.feature_count - 2] == pytest.approx(state.observation_tensor())
            assert sign == 1 - 2 * state.current_player()
        edge = rng.choice(state.legal_actions())
        boards, reward, over, keeps_turn = (game.apply_chance if state.is_chance_node() else game.play)(boards, [edge])
        state.apply_action(edge)
        total, sign = total + sign * reward[0], sign if keeps_turn[0] else -sign
    assert state.is_terminal() and total == state.returns()[0]
    assert all(game.describe_board(board, 0) == text for board, text in visited)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("kuhn_poker", "imperfect information"),
        ("matrix_rps", "simultaneous"),
        ("pig(players=3)", "3 players"),
        ("otello", "no game 'otello'"),
    ],
)
def test_unsupported_open_spiel_game_is_rejected_by_name(name, message):
    pytest.importorskip("pyspiel")
    with pytest.raises(ValueError, match=message):
        wb.OpenSpielGame(name)


def test_open_spiel_run_resumes_exactly_and_renders(tmp_path):
    pytest.importorskip("pyspiel")
    game = wb.OpenSpielGame("pig(winscore=10)", max_moves=30)
    whole, first = (wb.experiment("alphazero", game, **SMALL) for _ in range(2))
    whole.train(120, progress=False), first.train(60, progress=False), first.save(tmp_path)
    resumed = wb.load(tmp_path, game)
    resumed.train(60, progress=False)
    assert_runs_equal(whole, resumed)
    episode = resumed.watch()
    assert len(set(episode.frames)) > 2 and episode.ending == "terminated"


def test_pettingzoo_tic_tac_toe_is_searched_like_the_built_in_one():
    tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe_v3")
    games, proofs = (wb.PettingZooGame(tictactoe.raw_env, max_moves=12), wb.TicTacToe()), []
    for game in games:
        boards = game.start()[None]
        for action in (4, 1, 0, 8, 3):
            boards = game.play(boards, np.array([action]))[0]
        root, step = wb.game_model(game, boards)
        proofs.append(wb.mcts(root._replace(max_return=1), step, 100, solve=True).proof[0, [2, 5, 6, 7]].tolist())
        assert game.describe_board(boards[0], 1).ravel().tolist() == [1, -1, 0, 1, 1, 0, 0, 0, -1]
    assert proofs == [[-1] * 4] * 2
    run = wb.experiment("alphazero", games[0], **SMALL)
    run.train(60, progress=False)
    assert set(run.history.episodes["return"]) <= {-1, 0, 1} and run.history.episodes["length"].between(1, 9).all()


def test_unsupported_pettingzoo_env_is_rejected_by_name():
    rps = pytest.importorskip("pettingzoo.classic.rps_v2")
    tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe_v3")

    class RandomStart(tictactoe.raw_env):
        def reset(self, seed=None, options=None):
            super().reset(seed, options)
            self.step(int(np.random.default_rng(seed).integers(9)))

    for create_env, message in [(rps.env, "simultaneous"), (rps.parallel_env, "AEC"), (RandomStart, "random events")]:
        with pytest.raises((TypeError, ValueError), match=message):
            wb.PettingZooGame(create_env)
