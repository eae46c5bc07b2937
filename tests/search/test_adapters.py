import numpy as np
import pytest
import torch

import workbench as wb
from tests.search.models import Tables


@pytest.mark.parametrize("rule", [wb.PUCT(1, 1, noise_fraction=0.2, noise_alpha=0.3), wb.Gumbel()], ids=repr)
@pytest.mark.parametrize("discount", [0.9, -0.9])
def test_sampled_efficientzero(discount, rule):
    support, bins, prior = wb.Support(300), torch.zeros(5, 601), wb.Gaussian(*torch.full((2, 5, 2), 0.1))
    state = torch.zeros(5, 12, 3, 3), (torch.zeros(5, 16), torch.zeros(5, 16))

    def step(state, action):
        assert action.shape == (5, 2) and action.dtype == torch.float32
        return wb.Step(state, bins, discount, prior, bins)

    model = wb.sampled_actions(*wb.value_prefix(wb.Root(state, prior, bins), step, 5, support), samples=6)
    result = wb.mcts(*model, 100, rule, support)
    assert result.visits.shape == (5, 6) and result.visits.sum(1).tolist() == [100] * 5
    assert result.sampled_actions.shape == (5, 6, 2) and abs(result.sampled_actions).max() <= 1
    assert len(np.unique(result.sampled_actions)) == 60 and result.value == pytest.approx(0, abs=1e-4)
    assert np.array_equal(result.action, result.sampled_actions[range(5), result.choice])
    assert result.tree.state(0, 7)[0].shape == (12, 3, 3)


@pytest.mark.parametrize("horizon", [1, 2, 3])
@pytest.mark.parametrize("discount", [0.9, -1])
def test_value_prefix_search_matches_reward_search(horizon, discount):
    model, memory_depths = Tables(0, actions=2, discount=discount), set()

    def step(state, action):
        position, (total, count) = state
        step_output = model.step(position, action)
        memory_depths.update(count.tolist())
        return step_output._replace(
            state=(step_output.state, (total + step_output.reward, count + 1)), reward=total + step_output.reward
        )

    root = model.root._replace(state=(model.start, (np.zeros(4), np.zeros(4, int))))
    result, expected = wb.mcts(*wb.value_prefix(root, step, horizon), 60), wb.mcts(model.root, model.step, 60)
    assert np.array_equal(result.tree.visits, expected.tree.visits)
    assert result.tree.reward == pytest.approx(expected.tree.reward, abs=1e-5)
    assert memory_depths == set(range(horizon))


def test_continuous_samples_follow_the_gaussian_and_have_a_uniform_prior():
    prior = wb.Gaussian(np.tile([0.5, -1], (400, 1)), np.tile([0.3, 0.1], (400, 1)))

    def step(state, action):
        return wb.Step(None, -abs(action[:, 0] - 0.6), 0.01, prior, np.zeros(400))

    model = wb.sampled_actions(wb.Root(None, prior, np.zeros(400)), step, 25)
    result = wb.mcts(*model, 50, wb.Gumbel(25, scale=0))
    draws = np.arctanh(result.sampled_actions).reshape(-1, 2)
    assert draws.mean(0) == pytest.approx([0.5, -1], abs=0.01) and draws.std(0) == pytest.approx([0.3, 0.1], rel=0.03)
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.03 and result.tree.prior[:, 0] == pytest.approx(1 / 25)
    assert abs(result.action[:, 0] - 0.6).mean() < 0.03
    node_actions = [result.tree.sampled_actions(0, node) for node in (0, 1, 2)]
    assert len(np.unique(node_actions)) == 150
    assert np.array_equal(result.again().tree.sampled_actions(0, 2), node_actions[2])


def test_sampled_discrete_prior_is_its_sample_frequency():
    logits, legal = np.log(np.tile([0.6, 0.3, 5, 0.1], (500, 1))), np.tile([1, 1, 0, 1], (500, 1))

    def step(state, action):
        assert 2 not in action
        return wb.Step(None, 1.0 * (action == 1), 0.0, logits, np.zeros(500), legal)

    result = wb.mcts(*wb.sampled_actions(wb.Root(None, logits, np.zeros(500), legal), step, 8), 30, wb.Gumbel(scale=0))
    for drawn, prior in zip(result.sampled_actions, result.tree.prior[:, 0], strict=True):
        actions, first, counts = np.unique(drawn, return_index=True, return_counts=True)
        assert prior[first] == pytest.approx(counts / 8, abs=1e-6) and np.count_nonzero(prior) == len(actions)
    assert np.bincount(result.sampled_actions.flat) / 4000 == pytest.approx([0.6, 0.3, 0, 0.1], abs=0.02)
    assert (result.action == 1)[(result.sampled_actions == 1).any(1)].mean() > 0.95


@pytest.mark.parametrize(
    ("prior", "legal", "message"),
    [
        (wb.Gaussian(np.array([[0], [np.nan]]), np.ones((2, 1))), None, "row 1 of the Root"),
        (wb.Gaussian(np.zeros((2, 1)), np.array([[1], [-1]])), None, "row 1 .* negative"),
        (wb.Gaussian(np.zeros((2, 3)), np.ones((2, 1))), None, "one shape"),
        (np.array([[0, 0], [0, np.nan]]), None, "row 1 .* NaN"),
        (np.zeros((2, 2)), [[1, 1], [0, 0]], "row 1 .* no legal action"),
        (np.zeros((1, 2)), None, r"shape \[1, 2\]"),
    ],
)
def test_invalid_prior_raises(prior, legal, message):
    with pytest.raises(ValueError, match=message):
        wb.mcts(*wb.sampled_actions(wb.Root(None, prior, np.zeros(2), legal), None))


def test_missing_or_misordered_adapters_raise():
    root = wb.Root((np.zeros(1), np.zeros(1)), wb.Gaussian(np.zeros((1, 1)), np.ones((1, 1))), np.zeros(1))
    with pytest.raises(TypeError, match="sampled_actions"):
        wb.mcts(root, None)
    with pytest.raises(ValueError, match="value_prefix first"):
        wb.value_prefix(*wb.sampled_actions(root, None))
    with pytest.raises(ValueError, match="pair"):
        wb.value_prefix(root._replace(state=np.zeros(2)), None)
