"""Games with chance events and extra turns."""

import numpy as np
import pytest

import workbench as wb
from tests.boards import Pig, Reroll, solve_game
from tests.toys import assert_runs_equal


def slide_left(tiles):
    rows, score = [], 0
    for row in tiles:
        remaining, merged = [tile for tile in row if tile], []
        while remaining:
            tile = remaining.pop(0)
            if remaining[:1] == [tile]:
                tile += remaining.pop(0)
                score += tile
            merged.append(tile)
        rows.append(merged + [0] * (4 - len(merged)))
    return np.array(rows), score


def test_2048_matches_a_reference_implementation():
    env, rng, new_tiles = wb.GameEnv("2048"), np.random.default_rng(0), []
    for seed in range(4):
        (board, info), over = env.reset(seed=seed), False
        assert np.count_nonzero(board > 0) == 2
        while not over:
            tiles = env.game.describe_board(board, 0)
            results = [slide_left(np.rot90(tiles, action + 1)) for action in range(4)]
            moved = [np.rot90(result[0], -action - 1) for action, result in enumerate(results)]
            assert info["action_mask"].tolist() == [not np.array_equal(tiles, option) for option in moved]
            action = rng.choice(np.flatnonzero(info["action_mask"]))
            board, reward, over, _, info = env.step(action)
            difference = env.game.describe_board(board, 0) - moved[action]
            assert reward == results[action][1] and moved[action][difference != 0].tolist() == [0]
            new_tiles.append(difference.sum())
        assert board.all() and np.diff(board, axis=0).all() and np.diff(board, axis=1).all()
    assert set(new_tiles) == {2, 4} and np.mean(new_tiles) == pytest.approx(2.2, abs=0.1)


@pytest.mark.parametrize(("rule", "rolls"), [(wb.PUCT(c1=30), 3), (wb.Gumbel(), 2)], ids=["puct", "gumbel"])
def test_search_proves_the_expectimax_values_of_a_finite_game(rule, rolls):
    boards, q = solve_game(Reroll(rolls), 0.9)
    result = wb.mcts(*wb.game_model(Reroll(rolls), boards, gamma=0.9), 1000, rule, solve=True)
    assert result.action.tolist() == q.argmax(1).tolist()
    assert result.value == pytest.approx(q.max(1), abs=1e-5)


def test_search_values_converge_to_expectimax_in_a_game_with_cycles_and_extra_turns():
    boards, q = solve_game(Pig(4))
    results = [wb.mcts(*wb.game_model(Pig(4), boards), count) for count in (30, 300, 3000)]
    errors = [abs(result.value - np.nanmax(q, 1)).mean() for result in results]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.03
    assert results[2].action.tolist() == np.nanargmax(q, 1).tolist()


def test_self_play_signs_targets_and_scores_by_turn():
    run = wb.experiment("alphazero", Pig(), n_envs=4, simulations=4, hidden=(8,), n_step=3, gamma=0.9, opening_moves=0)
    run.train(400, progress=False)
    steps, batch = run.buffer[:], run.stages[1]._sample(0.9)
    assert 0.3 < steps.info.keeps_turn.mean() < 0.9
    for row, step_id in enumerate(batch.id):
        ids, reward, discount = run.buffer.neighbours(step_id, range(3)), 0, 1
        for step in map(steps.__getitem__, ids[ids >= 0].tolist()):
            reward += discount * step.reward
            discount *= 0 if step.terminated else 0.9 if step.info.keeps_turn else -0.9
        assert (batch.n_step.reward[row, 0], batch.n_step.discount[row, 0]) == pytest.approx((reward, discount))
    turn_counts = [
        (~steps.info.keeps_turn[run.buffer.episode(last)]).sum() for last in np.flatnonzero(steps.terminated)
    ]
    assert run.history.episodes["return"].tolist() == [(-1) ** count for count in turn_counts]
    plans = run.plans(seed=3)
    assert np.sign(plans.returns[0]) == (-1) ** (len(plans.episode) - len(plans.episode.extra_turns))


def test_opponent_plays_all_of_its_moves():
    boards, q = solve_game(Pig())
    moves = dict(zip(map(bytes, boards), np.nanargmax(q, 1), strict=True))
    env, returns = wb.GameEnv(Pig, lambda board: moves[bytes(board)], side=1), []
    for seed in range(300):
        board, over = env.reset(seed=seed)[0], False
        while not over:
            board, reward, over, _, _ = env.step(moves.get(bytes(board), 0))
        returns.append(reward)
    assert set(returns) == {-1, 1} and np.mean(returns) == pytest.approx(-q[0, 0], abs=0.15)


def test_alphazero_learns_the_values_of_moves_and_chance_nodes():
    game = Reroll()
    run = wb.experiment(
        "alphazero", game, gamma=1, hidden=(32,), simulations=8, opening_moves=0, lr=wb.Linear(1e-2, 1e-3, 8000)
    )
    run.train(8000, progress=False)
    boards, q = solve_game(game)
    assert run.agent.greedy(boards).tolist() == q.argmax(1).tolist()
    assert run.agent.value(np.array([[0, 1], [0, 2]], np.int8)) == pytest.approx([3.5, 4.25], abs=0.2)


@pytest.mark.parametrize(("game", "arguments"), [("2048", {}), (Pig, {"env": Pig})])
def test_run_resumes_exactly(game, arguments, tmp_path):
    whole, first = (
        wb.experiment("alphazero", game, n_envs=4, simulations=4, hidden=(8,), batch_size=8) for _ in range(2)
    )
    whole.train(120, progress=False), first.train(60, progress=False), first.save(tmp_path)
    resumed = wb.load(tmp_path, **arguments)
    resumed.train(60, progress=False)
    assert_runs_equal(whole, resumed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"get_chance_probabilities": lambda self, boards: boards[:, 3:] * np.ones(3)}, "probabilities that sum to 1"),
        ({"get_chance_probabilities": lambda self, boards: boards[:, 3]}, r"must return shape \[8, 3\]"),
        ({"get_chance_probabilities": wb.Game.get_chance_probabilities}, "needs get_chance_probabilities"),
        ({"apply_chance": lambda self, boards, outcomes: (boards, outcomes, outcomes < 0)}, "events in a row"),
    ],
)
def test_invalid_chance_rules_are_rejected(change, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        wb.experiment("alphazero", type("Broken", (Pig,), change)())


def test_unsupported_uses_are_rejected():
    with pytest.raises(ValueError, match="MuZero needs alternating players"):
        wb.experiment("muzero", Pig)
    with pytest.raises(ValueError, match="row 0 awaits a chance event"):
        wb.game_model(Reroll(), [[0, 3]])
