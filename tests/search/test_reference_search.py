import numpy as np
import pytest

import workbench as wb
from tests.search.models import ChanceTables, Tables, naive_search

RULES = [wb.PUCT(), wb.PUCT(c1=0.4, c2=3), wb.Gumbel(), wb.Gumbel(considered=3, scale=0.5), wb.Gumbel(considered=1)]


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("seed", range(8))
def test_visits_values_and_policies_match_a_naive_search(rule, seed):
    rng = np.random.default_rng(seed)
    simulations, actions = int(rng.integers(1, 60)), int(rng.choice([1, 2, 5, 23]))
    model = Tables(seed, 3, actions, [0.9, -1][seed % 2], deep_masks=seed >= 2, endings=0.3 * (seed >= 4))
    result = wb.mcts(model.root, model.step, simulations, rule, seed=seed)
    for row in range(3):
        assert_matches(result, row, *naive_search(model, row, simulations, rule, result.tree.gumbel[row]))


def assert_matches(result, row, root, policy, best):
    assert result.visits[row].tolist() == root.n.tolist()
    assert result.action[row] == best
    assert result.policy[row] == pytest.approx(policy, abs=1e-5)
    assert result.value[row] == pytest.approx(np.mean(root.returns), abs=1e-5)
    assert result.q[row] == pytest.approx(np.where(root.n, root.q, np.nan), abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("rule", RULES[::2], ids=repr)
@pytest.mark.parametrize(("actions", "outcomes"), [(3, 7), (6, 2)])
def test_chance_nodes_match_a_naive_search(rule, actions, outcomes):
    model = ChanceTables(actions, 3, actions, outcomes, discount=-0.9, endings=0.1)
    result = wb.mcts(model.root, model.step, 60, rule)
    assert result.tree.chance.any()
    for row in range(3):
        assert_matches(result, row, *naive_search(model, row, 60, rule, result.tree.gumbel[row]))


@pytest.mark.parametrize("rule", RULES[::2], ids=repr)
def test_kept_subtrees_match_a_naive_search(rule):
    model, tree, roots, kept_visits = Tables(2, 4, discount=-1, deep_masks=True, endings=0.15), None, [None] * 4, 0
    for move in range(4):
        result = wb.mcts(model.root, model.step, 25, rule, seed=move, tree=tree)
        assert np.array_equal(result.tree.after(25).nodes, result.tree.nodes)
        assert result.tree.explain(0, 1)[0].candidates.visits.sum() == result.visits[0].sum() - 25
        # The last row takes its least visited action, which may be untried.
        action = np.append(result.action[:3], np.where(model.root.legal[3], result.visits[3], 99).argmin())
        for row in range(4):
            root, *others = naive_search(model, row, 25, rule, result.tree.gumbel[row], roots[row])
            assert_matches(result, row, root, *others)
            child = root.children.get(action[row])
            roots[row] = child if child and child.discount else None
        tree, model.start = result.get_subtree(action), model.next[model.start, action]
        assert tree.visits.tolist() == [len(root.returns) if root else 0 for root in roots]
        kept_visits += tree.visits.sum()
    assert kept_visits > 50


@pytest.mark.parametrize("rule", RULES[::2], ids=repr)
def test_after_and_explain_reproduce_the_search(rule):
    model = Tables(0, 2, discount=-1, deep_masks=True, endings=0.3)
    tree = wb.mcts(model.root, model.step, 40, rule).tree
    assert np.array_equal(tree.after(40).nodes, tree.nodes)
    assert tree.after(0).visits.sum() == 2
    for simulation in range(1, 41):
        path, decisions = tree.path(1, tree.leaves[1, simulation - 1]), tree.explain(1, simulation)
        assert [decision.candidates.action[decision.winner] for decision in decisions] == tree.action[
            1, path[1:]
        ].tolist()
        assert all(
            decision.candidates.score[decision.winner] == decision.candidates.score.max() for decision in decisions
        )


def test_puct_snapshot_matches_a_shorter_search():
    model = Tables(1)
    short, long = (wb.mcts(model.root, model.step, count).tree for count in (15, 40))
    assert np.array_equal(long.after(15).visits[:, :16], short.visits)
    assert np.array_equal(long.after(15).value[:, :16], short.value)
