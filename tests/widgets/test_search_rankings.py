"""The search widgets name the move that was chosen, and keep the user's settings."""

import numpy as np
import pytest

import workbench as wb
from tests.search.models import Tables
from tests.widgets.test_panels import click
from workbench.widgets import GameBoard, PlanExplorer, TreeExplorer


def search_bandit(rewards, simulations, rule, logits=None, **options):
    """Each action ends the episode with its reward."""
    rewards = np.array(rewards, float)
    logits = np.zeros((1, len(rewards))) if logits is None else np.array([logits], float)

    def step(state, action):
        return wb.Step(state, rewards[action], 0.0, logits, np.zeros(1))

    return wb.mcts(wb.Root(np.zeros(1), logits, np.zeros(1)), step, simulations, rule, **options)


def record_states(widget):
    states = []
    widget.observe(lambda change: states.append(change.new), "state")
    return states


@pytest.mark.parametrize("rule", [wb.PUCT(), wb.PUCT(noise_fraction=0.5), wb.Gumbel(), wb.Gumbel(2, scale=0)])
@pytest.mark.parametrize("simulations", [1, 3, 8, 41])
def test_ranking_agrees_with_the_result(rule, simulations):
    model = Tables(3, endings=0.2)
    result = wb.mcts(model.root, model.step, simulations, rule)
    for row in range(len(result.value)):
        moves = TreeExplorer(result, row).state["ranking"]["moves"]
        actions = [int(move["name"]) for move in moves]
        assert actions[0] == result.action[row]
        assert sorted(actions) == np.flatnonzero(result.visits[row]).tolist()
        for name in ("visits", "q", "policy"):
            assert [move[name] for move in moves] == pytest.approx(getattr(result, name)[row, actions], abs=1e-6)
        keys = [(move["visits"], move["score"]) for move in moves]
        assert keys == sorted(keys, reverse=True)


def test_gumbel_scores_match_the_paper():
    result = search_bandit([0, 1, 0.5], 3, wb.Gumbel(scale=0), np.log([0.5, 0.2, 0.3]))
    moves = TreeExplorer(result).state["ranking"]["moves"]
    assert [move["name"] for move in moves] == ["1", "2", "0"]
    assert [move["exploit"] for move in moves] == pytest.approx([5.1, 2.55, 0])  # 0.1 (50 + 1) Q
    assert [move["score"] for move in moves] == pytest.approx(np.log([0.2, 0.3, 0.5]) + np.array([5.1, 2.55, 0]))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([0, 1], 5, wb.PUCT(), [0, -np.inf]), "It is the only move available."),
        (([0, 1], 1, wb.PUCT(), [1, 0]), "No other move was visited, and it has the highest prior."),
        (([0, 1], 3, wb.PUCT(), [1, 0]), "It has the most visits: 2 of 3, against 1 for move 1."),
        (
            ([0, 1], 2, wb.Gumbel(scale=0)),
            "highest g + logit + σ(Q): 4.407, against -0.6931 for move 0.",
        ),
        (([1, 1], 2, wb.Gumbel(scale=0)), "shares the highest g + logit + σ(Q) with move 1, and won the tie-break."),
    ],
)
def test_reason_names_the_deciding_criterion(arguments, expected):
    assert TreeExplorer(search_bandit(*arguments)).state["ranking"]["reason"].endswith(expected)


def test_sampled_move_ranks_first_without_the_most_visits():
    results = (search_bandit([0, 1], 30, wb.PUCT(), seed=seed, temperature=50) for seed in range(50))
    ranking = TreeExplorer(next(result for result in results if result.action[0] == 0)).state["ranking"]
    chosen, other = ranking["moves"]
    assert chosen["name"] == "0" and chosen["visits"] < other["visits"]
    assert "sampled by visit count at temperature 50" in ranking["reason"]


def test_chosen_move_is_in_every_table_and_figure_of_a_wide_root():
    explorer = TreeExplorer(search_bandit(np.arange(120) == 110, 120, wb.Gumbel(120, scale=0)))
    ranking, candidates = explorer.state["ranking"], explorer.state["decisions"][0]["candidates"]
    assert (ranking["moves"][0]["name"], len(ranking["moves"]), ranking["visited_count"]) == ("110", 100, 120)
    assert candidates[0]["name"] == "119" and [
        candidate["name"] for candidate in candidates if candidate["chosen"]
    ] == ["110"]
    tree_axes, ranking_axes = explorer.figure().axes[:2]
    assert tree_axes.get_title("left").startswith("Chosen move: 110. Of the 120 moves")
    assert ranking_axes.get_yticklabels()[0].get_text() == "110  (Q 1)"


def test_each_rule_keeps_its_constants_and_each_root_the_replay_position():
    model = Tables(0)
    explorer = TreeExplorer(wb.mcts(model.root, model.step, 20, wb.Gumbel(3, scale=0)))
    click(explorer, "search", rule="PUCT", c1=4)
    click(explorer, "search", rule="Gumbel")
    assert explorer.state["constants"] == {"considered": 3, "scale": 0}
    click(explorer, "search", rule="PUCT")
    for offset in (1, -1, -1):
        click(explorer, "move_replay", offset=offset)
    click(explorer, "show_row", row=2)
    assert (explorer.state["constants"]["c1"], explorer.state["simulation"], explorer.problem) == (4, 18, "")


def test_plan_explorer_keeps_the_search_settings_across_steps():
    plans = wb.experiment("muzero", "CartPole-v1", simulations=6).plans(max_steps=4)
    explorer = PlanExplorer(plans)
    click(explorer, "search", rule="Gumbel", simulations=9, scale=0)
    click(explorer, "show_step", step=2)
    expected = plans.searches[2].again(rule=wb.Gumbel(scale=0), simulations=9)
    assert (explorer.state["rule"], explorer.state["is_recorded"]) == ("Gumbel", False)
    np.testing.assert_array_equal(explorer.result.q, expected.q)
    assert "after 9 simulations" in explorer.figure().axes[0].get_xlabel()
    click(explorer, "reset_search")
    click(explorer, "show_step", step=3)
    assert explorer.result is plans.searches[3] and explorer.state["is_recorded"]


def test_board_publishes_the_move_before_searching_and_ignores_a_stale_click():
    board = GameBoard(wb.AlphaZero(wb.ConnectFour(), seed=0), simulations=12)
    revision, states = board.state["revision"], record_states(board)
    for _ in range(2):
        click(board, "click_move", move=3, revision=revision)
    summaries = [(np.count_nonzero(state["board"]), state["thinking"], len(state["moves"])) for state in states]
    assert (summaries, board.problem) == ([(1, True, 0), (2, False, 7)], "")
    ranked_moves, result = board.state["thought"], board.result
    assert ranked_moves[0]["action"] == result.action[0]
    assert {move["action"]: move["visits"] for move in ranked_moves} == dict(enumerate(result.visits[0]))


def test_failed_move_or_search_leaves_the_board_playable(monkeypatch):
    board = GameBoard(wb.AlphaZero(wb.TicTacToe(), seed=0), simulations=4)
    board.play(4)
    before = board.state
    monkeypatch.setattr(board.agent, "search", lambda *args, **options: 1 / 0)
    for action, error in [(4, "not legal"), (before["moves"][0]["action"], "ZeroDivisionError")]:
        revision = board.state["revision"]
        click(board, "click_move", move=action, revision=revision)
        assert error in board.problem and board.state["revision"] != revision
    click(board, "restart", first=False)
    assert board.state == before | {"revision": board.state["revision"]}


def test_boards_figure_labels_sampled_edges_by_their_moves():
    board = GameBoard(wb.experiment("muzero", "tic-tac-toe", samples=4, simulations=8, seed=0), first=False)
    bars = [(bar.get_center()[0], bar.get_height()) for bar in board.figure().axes[1].patches]
    assert bars == [
        (pytest.approx(move["action"]), move["visits"]) for move in board.state["thought"] if move["visits"]
    ]
    assert bars[0][0] == pytest.approx(board.result.action[0])
