import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.boards import Nim, Pig, solve_game


def play_perfect_nim(board):
    return max(board[0] % 4, 1) - 1


def test_two_player_rating_has_the_closed_form():
    games = pd.DataFrame(
        {"first": ["a", "b"] * 50, "second": ["b", "a"] * 50, "score": [1, 0] * 35 + [0.5] * 10 + [0, 1] * 10}
    )
    tournament = wb.Tournament(["b", "a"], games)
    elo, margin = 400 * np.log10(75.5 / 25.5), 1.96 * 400 / np.log(10) * np.sqrt(1 / 75.5 + 1 / 25.5)
    table = tournament.table(anchor="b")
    assert table.index.tolist() == ["a", "b"] and table.loc["b"].tolist() == [0, 0, 0, 20, 10, 70]
    assert table.loc["a"].tolist() == pytest.approx([elo, elo - margin, elo + margin, 70, 10, 20], abs=0.51)
    assert tournament.get_scores().loc["a", "b"] == 0.75


def test_intervals_cover_the_true_ratings():
    rng, names, ratings, is_covered = (
        np.random.default_rng(0),
        np.array(["a", "b", "c"]),
        np.array([200, -50, -150]),
        [],
    )
    first, second = np.tile([[0, 0, 1, 1, 2, 2], [1, 2, 0, 2, 0, 1]], 20)
    for _ in range(100):
        scores = rng.random(len(first)) < 1 / (1 + 10 ** ((ratings[second] - ratings[first]) / 400))
        games = pd.DataFrame({"first": names[first], "second": names[second], "score": scores * 1.0})
        table = wb.Tournament(names.tolist(), games).table(confidence=0.9).loc[names]
        is_covered += list((table["low"] <= ratings) & (ratings <= table["high"]))
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.05)


def test_each_opening_is_played_from_both_sides():
    tournament = wb.run_tournament(Nim(21), {"a": play_perfect_nim, "b": play_perfect_nim}, 40)
    scores = tournament.games["score"].to_numpy().reshape(2, 20)
    assert scores[0].tolist() == scores[1].tolist() and set(scores[0]) == {0, 1}
    assert tournament.games["first"].tolist() == ["a"] * 20 + ["b"] * 20
    assert tournament.table()["elo"].tolist() == [0, 0]


def test_scores_with_chance_and_extra_turns_match_the_games_value():
    boards, q = solve_game(Pig())
    moves = dict(zip(map(bytes, boards), np.nanargmax(q, 1), strict=True))
    players = dict.fromkeys("ab", lambda board: moves[bytes(board)])
    games = wb.run_tournament(Pig, players, 4000, opening_moves=0).games
    assert 2 * games["score"].mean() - 1 == pytest.approx(q[0, 0], abs=0.04)


def test_runs_checkpoints_and_functions_play_without_changing_a_run(tmp_path):
    run = wb.experiment("alphazero", "tic-tac-toe", hidden=(8,), simulations=60)
    run.save(tmp_path)
    rng_state, dqn = run.agent.rng.bit_generator.state, wb.experiment("dqn", "tic-tac-toe", hidden=(8,))
    players = {"run": run, "<b>saved": tmp_path, "dqn": dqn.agent, "random": "random"}
    tournament = wb.run_tournament("tic-tac-toe", players, 16, opening_moves=2)
    assert set(tournament.table().index[:2]) == {"run", "<b>saved"}
    assert tournament.get_scores().loc["run", "<b>saved"] == 0.5
    assert "<b>" not in tournament._repr_html_() and run.agent.rng.bit_generator.state == rng_state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"game": "2048"}, "two players"),
        ({"games": 3}, "even"),
        ({"players": {"a": "random"}}, "at least 2"),
        ({"players": {"a": "random", "b": 3}}, "Player 'b' must be"),
        ({"players": {"a": "random", "b": lambda board: 7}}, "Player 'b' made an illegal move"),
        ({"players": {"a": "random", "b": lambda board: None}}, "Player 'b' must return one integer"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.run_tournament(**{"game": Nim(30), "players": dict.fromkeys("ab", "random")} | options)
