from functools import cache

import numpy as np
import pytest

import workbench as wb
from tests.search.models import ChanceTables, Tables, softmax

both_rules = pytest.mark.parametrize("rule", [wb.PUCT(c1=3), wb.Gumbel()], ids=["puct", "gumbel"])


def create_finite_model(seed, depth, chance_rate):
    """Each step leads to the next of `depth` layers of 20 states. The only rewards are 1, 0 and -1 at the end."""
    model, rng = ChanceTables(seed, 8, 3, 2, chance_rate, size=20 * (depth + 1)), np.random.default_rng(seed)
    layer = np.arange(len(model.value)) // 20
    model.next = 20 * np.minimum(layer + 1, depth)[:, None] + model.next % 20
    model.start = np.flatnonzero(~model.chance[:20])[:8]
    model.discount = np.where((layer == depth) | (rng.random(len(layer)) < 0.2), 0, rng.choice([-1, -1, 1], len(layer)))
    model.reward, model.value = (
        rng.integers(-1, 2, model.next.shape) * (model.discount[model.next] == 0),
        model.value / 4,
    )

    @cache
    def compute_q(state):
        q, legal = np.full(3, np.nan), np.flatnonzero(model.legal[state])
        for action, next_state in zip(legal, model.next[state, legal], strict=True):
            discount = model.discount[next_state]
            q[action] = model.reward[state, action] + (discount and discount * compute_value(next_state))
        return q

    def compute_value(state):
        q, legal = compute_q(state), model.legal[state]
        return softmax(model.logits[state, legal]) @ q[legal] if model.chance[state] else np.nanmax(q)

    return model, compute_q, compute_value


@both_rules
@pytest.mark.parametrize("max_return", [1, np.inf])
@pytest.mark.parametrize(("chance_rate", "simulations"), [(0, 3), (0, 30), (0.4, 12), (0.4, 300)])
def test_proofs_equal_expectimax_and_decide_the_action(rule, max_return, chance_rate, simulations):
    model, compute_q, compute_value = create_finite_model(simulations, 5, chance_rate)
    result = wb.mcts(model.root._replace(max_return=max_return), model.step, simulations, rule, solve=True)
    tree, proof = result.tree, result.proof
    assert np.array_equal(tree.after(simulations).nodes, tree.nodes)
    assert np.isfinite(proof).any()
    assert (result.visits.sum(1) == simulations).all() and result.policy.sum(1) == pytest.approx(1, abs=1e-5)
    for row, node in np.argwhere(np.isfinite(tree.proof) & (tree.discount != 0)):
        expected = compute_value(tree.state(row, node))
        assert (tree.proof[row, node], tree.value[row, node]) == pytest.approx((expected, expected), abs=1e-6)
    for row, state in enumerate(model.start):
        q, is_proven = compute_q(state), np.isfinite(proof[row])
        assert proof[row, is_proven] == pytest.approx(q[is_proven], abs=1e-6)
        assert result.policy[row, result.action[row]] > 0
        if np.isfinite(tree.proof[row, 0]):
            assert q[result.policy[row] > 0] == pytest.approx(np.nanmax(q), abs=1e-6)
        else:
            assert not result.policy[row, proof[row] <= -max_return].any()


@both_rules
def test_untried_action_is_chosen_when_each_tried_one_loses(rule):
    root = wb.Root(None, np.array([[30.0, 0.0]]), np.zeros(1), max_return=1)

    def step(state, action):
        return wb.Step(None, np.where(action == 0, -1.0, 0.0), 0.0, np.zeros((1, 2)), np.zeros(1))

    assert wb.mcts(root, step, 1, rule).action.tolist() == [0]
    result = wb.mcts(root, step, 1, rule, solve=True, temperature=1)
    assert (result.action.tolist(), result.policy.tolist()) == ([1], [[0, 1]])
    assert result.rank_actions().action.tolist() == [1, 0]


def test_discounted_win_is_proven_and_ends_the_model_calls():
    calls = []

    def step(depth, action):  # the third action in a row with index 1 wins
        calls.append(depth)
        depth = np.where(action == 1, depth + 1, -100)
        return wb.Step(depth, 1.0 * (depth == 3), 0.5 * (depth != 3), np.zeros((1, 2)), 0.1 * (depth > 0))

    result = wb.mcts(wb.Root(np.zeros(1, int), np.zeros((1, 2)), np.zeros(1), max_return=1), step, 500, solve=True)
    assert (result.action[0], result.proof[0, 1], result.value[0]) == (1, 1, 0.25) and len(calls) < 30
    assert result.tree.action[0, result.tree.principal_variation()[1:]].tolist() == [1, 1, 1]


def test_kept_subtree_keeps_its_proofs():
    model, compute_q, _ = create_finite_model(1, 4, 0)
    model.discount[20:40] = -1
    first = wb.mcts(model.root, model.step, 3000, wb.PUCT(c1=20), solve=True)
    model.start = model.next[model.start, first.action]
    second = wb.mcts(model.root, model.step, 1, tree=first.get_subtree(first.action), solve=True)
    rows = np.flatnonzero(np.isfinite(first.proof[range(8), first.action]))
    assert len(rows) > 4
    assert second.tree.proof[rows, 0].tolist() == [np.nanmax(compute_q(state)) for state in model.start[rows]]


def test_invalid_subtree_raises():
    model = Tables(0)
    result = wb.mcts(model.root, model.step, 30)
    tree = result.get_subtree(result.action)
    with pytest.raises(ValueError, match="row 0, the root of tree has another state"):
        wb.mcts(model.root, model.step, tree=tree)
    model.start = model.next[model.start, result.action]
    for options, message in [
        ({"tree": result.tree}, "result of get_subtree"),
        ({"solve": True}, "solve=False"),
        ({"root": Tables(0, batch=2).root}, "tree has 4 rows"),
        ({"root": model.root._replace(state=None)}, "another structure"),
        ({"root": model.root._replace(legal=np.eye(4, 5))}, "an action that tree has tried is not legal"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            wb.mcts(**{"root": model.root._replace(legal=None), "step": model.step, "tree": tree} | options)
    for action in (5, -1, [0, 1], 0.5):
        with pytest.raises(ValueError, match="action must"):
            result.get_subtree(action)


def test_subtree_continues_through_a_chance_node():
    model = ChanceTables(0, 1)
    model.chance[model.next[model.start]], model.legal[model.next[model.start]] = True, [1, 0, 0, 0, 0]
    result = wb.mcts(model.root, model.step, 50)
    tree, afterstate = result.get_subtree(result.action), model.next[model.start, result.action]
    with pytest.raises(ValueError, match="is a chance node"):
        wb.mcts(model.root, model.step, tree=tree)
    assert tree.get_subtree(0).visits == tree.visits - 1
    assert tree.states.gather_states(tree.get_subtree(0).state_indices[:, 0]) == model.next[afterstate, 0]
