import numpy as np
import pytest

import workbench as wb
from tests.boards import Nim, Pig
from tests.search.models import Tables


def unpack_floats(data):
    return np.frombuffer(data, "<f4")


def test_explorer_replays_selects_and_reruns_the_search():
    model = Tables(0)
    result = wb.mcts(model.root, model.step, 30)
    explorer = wb.widgets.view(result)
    explorer.show_row(2)
    assert unpack_floats(explorer.state["visits"]).tolist() == result.tree.visits[2].tolist()
    assert result.tree.action[2, explorer.state["best"][1]] == result.action[2]
    explorer.select(30)
    assert explorer.state["node"]["state"] == str(result.tree.state(2, 30))
    explorer.go(7)
    state = explorer.state
    assert (unpack_floats(state["visits"])[0], state["path"][-1], state["node"]["id"]) == (8, 7, 0)
    assert [decision["candidates"][0]["name"] for decision in state["decisions"]] == [
        state["names"][node] for node in state["path"][1:]
    ]
    with pytest.raises(IndexError, match="no node 8"):
        explorer.select(8)
    explorer.search(rule="Gumbel", simulations=12)
    explorer.search(considered=2)
    assert np.array_equal(explorer.result.visits, wb.mcts(model.root, model.step, 12, wb.Gumbel(2)).visits)
    assert result.visits.sum() == 4 * 30


def test_bands_of_a_tree_nest_and_do_not_overlap():
    model = Tables(1, endings=0.2)
    tree = wb.mcts(model.root, model.step, 200).tree
    depth, top, height = wb.plots.trees.compute_layout(tree, 0)
    for node in np.flatnonzero(tree.visits[0]):
        if children := list(tree.children(0, node).values()):
            assert (depth[children] == depth[node] + 1).all()
            assert [*top[children], top[node] + height[node]] == pytest.approx([top[node], *(top + height)[children]])


def test_nodes_board_keeps_each_players_colour():
    game = wb.TicTacToe()
    explorer = wb.widgets.TreeExplorer(wb.mcts(*wb.game_model(game, game.start()[None]), 50))
    tree = explorer.result.tree
    line = tree.principal_variation()[:3]
    explorer.select(line[2])
    assert np.ravel(explorer.state["node"]["board"])[tree.action[0, line[1:]]].tolist() == [1, -1]


def test_board_plays_a_game_against_the_agent():
    board = wb.widgets.GameBoard(wb.AlphaZero(wb.TicTacToe(), rule="puct", seed=0), simulations=2000)
    board.play(1)
    assert board.board[0, 1] == 1 and board.board.flat[board.result.action[0]] == -1
    assert sum(move["visits"] for move in board.state["thought"]) == 2000
    with pytest.raises(ValueError, match="Move 1 is not legal"):
        board.play(1)
    board.undo()
    assert not board.board.any() and not board.state["can_undo"]
    board.restart(first=False)
    while board.outcome is None:
        board.play(board.state["moves"][0]["action"])
    assert board.outcome == "The agent wins" and board.state["moves"] == []


def test_game_without_cells_gets_buttons():
    board = wb.widgets.GameBoard(wb.AlphaZero(Nim(2)))
    assert board.state["moves"] == [{"action": action, "cell": None, "name": f"move {action}"} for action in (0, 1)]
    board.play(1)
    assert board.outcome == "You win"


def test_plans_compare_the_models_unroll_with_the_episode():
    run = wb.experiment("muzero", "CartPole-v1", gamma=0.5, unroll=3)
    explorer = wb.widgets.view(run.plans())
    plans, last = explorer.plans, len(explorer.plans.episode) - 1
    assert plans.episode.actions == [result.action[0] for result in plans.searches] == run.watch().actions
    explorer.show_step(last - 2)
    assert explorer.result is plans.searches[last - 2]
    steps, predicted, actual = map(unpack_floats, explorer.state["foresight"]["value"])
    assert (steps.tolist(), actual.tolist()) == ([last - 2, last - 1, last], [1.75, 1.5, 1])
    assert predicted[0] == pytest.approx(explorer.result.tree.estimate[0, 0], abs=1e-6)
    with pytest.raises(TypeError, match="DQN does not search"):
        wb.experiment("dqn", "CartPole-v1").plans()


def test_tree_shows_chance_nodes_proofs_and_each_boards_side():
    game = Pig(4)
    result = wb.mcts(*wb.game_model(game, [[2, 1, 0, 0]]), 40, solve=True)
    explorer, tree = wb.widgets.TreeExplorer(result), result.tree
    (rolled,) = tree.children(0, 0).values()
    bust, win = (tree.children(0, rolled)[outcome] for outcome in (0, 1))
    assert explorer.state["decisions"][1]["is_chance"] and explorer.state["names"][win] == "#1"
    explorer.select(win)
    assert explorer.state["node"]["board"] == [[2, 1, 2, 0]] and explorer.state["node"]["facts"]["proven return"] == 0
    explorer.select(bust)
    assert explorer.state["node"]["board"] == [[-1, -2, 0, 0]]
    assert [text.get_text() for text in explorer.figure().axes[0].get_legend().texts] == ["chance", "proven"]


def test_tree_explains_a_proof_and_continues_from_a_subtree():
    first = wb.mcts(*wb.game_model(Nim(), [[7]]), 300, wb.PUCT(c1=9), solve=True)
    result = wb.mcts(*wb.game_model(Nim(), [[6]]), 300, wb.PUCT(c1=9), tree=first.get_subtree(0), solve=True)
    explorer = wb.widgets.TreeExplorer(result)
    ranking = explorer.state["ranking"]
    assert ranking["reason"] == "It is proven to be a best move, with a return of 1."
    assert (ranking["moves"][0]["name"], ranking["moves"][0]["proof"]) == ("1", 1)
    explorer.go(0)
    assert explorer.state["node"]["facts"]["visits"] == first.visits[0, 0]


def test_game_board_lets_each_player_finish_its_turn():
    board = wb.widgets.GameBoard(wb.AlphaZero(Pig(20), seed=0), first=False, simulations=4)
    while board.outcome is None:
        assert not board.state["thinking"] and board.state["moves"]
        board.play(0)
    mine, _, points, _ = abs(board.board)
    assert mine + points >= 20
    assert (board.outcome == "You win") == (board.board.sum() < 0)
