import numpy as np
import pytest

import workbench as wb
from tests.toys import add_episode
from workbench.replay.sum_tree import SumTree


def create_buffer(priorities, capacity=8, **options):
    buffer = wb.PrioritizedReplayBuffer(capacity, **{"alpha": 1, "epsilon": 0, "seed": 0, **options})
    add_episode(buffer, range(len(priorities) + 1)).update_priorities(range(len(priorities)), priorities)
    return buffer


@pytest.mark.parametrize(("steps", "capacity"), [(25, 15), (233_333, 200_000)])
def test_totals_and_negative_errors(steps, capacity):
    buffer, obs = wb.PrioritizedReplayBuffer(capacity, alpha=0.5, beta=0.5, seed=0), np.arange(steps)
    buffer.extend({"obs": obs, "action": obs, "reward": obs, "next_obs": obs + 1, "terminated": obs % 10 == 9})
    ids = np.unique(buffer.sample(capacity // 2).id)
    errors = -np.random.default_rng(0).random(len(ids))
    buffer.update_priorities(ids, errors)
    assert buffer.probabilities().sum() == pytest.approx(1)
    assert buffer.tree.total == pytest.approx(buffer.tree.leaves.sum(), rel=1e-12)
    assert buffer.tree.leaves[ids % capacity] == pytest.approx((-errors + buffer.epsilon) ** 0.5)


def test_sampling_is_proportional():
    counts = np.bincount(create_buffer([1, 4, 16, 0], alpha=0.5).sample(70_000).id, minlength=4)
    assert counts == pytest.approx([10_000, 20_000, 40_000, 0], rel=0.04)


@pytest.mark.parametrize("capacity", [1, 8, 9, 64, 65, 5000])
def test_tree_matches_a_running_sum(capacity):
    rng = np.random.default_rng(capacity)
    leaves, tree = rng.random(capacity) * (rng.random(capacity) < 0.5), SumTree(capacity)
    leaves[0] = 0.5
    tree.set(np.arange(capacity), leaves)
    fractions = rng.random(1000)
    assert np.array_equal(tree.find(fractions), np.searchsorted(leaves.cumsum(), fractions * leaves.sum(), "right"))
    assert tree.find(np.array([0.0, 1.0])).tolist() == [0, np.flatnonzero(leaves)[-1]]


def test_total_accumulates_no_rounding_error():
    buffer = create_buffer([1, 2, 3])
    for priority in [1e8, 1e-3] * 1000 + [2]:
        buffer.update_priorities([1], [priority])
    assert buffer.tree.total == 6
    assert buffer.tree.find(np.array([1.0])).tolist() == [2]


def test_update_of_an_overwritten_step_is_ignored():
    buffer = add_episode(create_buffer([1, 1], capacity=2), [2, 3])
    buffer.update_priorities([0, 0], [0.001, 1000])
    assert add_episode(buffer, [3, 4]).priorities().tolist() == [1, 1]


def test_new_step_gets_the_largest_priority():
    assert add_episode(create_buffer([6.25, 1], alpha=0.5), [2, 3]).tree.leaves[2] == 2.5


def test_weights_are_normalised_by_the_batch():
    buffer = create_buffer([1, 4, 16], beta=1)
    batch = next(batch for batch in iter(lambda: buffer.sample(2), None) if batch.id.tolist() == [1, 2])
    assert batch.weight.tolist() == [1, 0.25]


def test_beta_is_annealed_over_the_steps_added():
    buffer = create_buffer([1, 4], beta=wb.Linear(0, 1, 4))
    assert buffer.sample(100).weight.min() == 0.5
    assert add_episode(buffer, [2, 3, 4]).sample(100).weight.min() == 0.25


@pytest.mark.parametrize(
    ("ids", "errors", "message"),
    [
        ([0, 1], [5, np.nan], "entry 1"),
        ([0, 1], [5, np.inf], "finite"),
        ([0, 2], [5, 5], "id 2"),
        ([0, 1], [[5], [5]], "shape"),
    ],
)
def test_invalid_update_leaves_priorities_unchanged(ids, errors, message):
    buffer = create_buffer([1, 2])
    with pytest.raises((ValueError, IndexError), match=message):
        buffer.update_priorities(ids, errors)
    assert (buffer.priorities().tolist(), buffer.tree.total, buffer.max_priority) == ([1, 2], 3, 2)


@pytest.mark.parametrize(("priorities", "alpha"), [([0, 0], 1), ([0, 1000], 0)])
def test_zero_priorities_and_zero_alpha_are_uniform(priorities, alpha):
    batch = create_buffer(priorities, alpha=alpha).sample(4000)
    assert batch.id.mean() == pytest.approx(0.5, abs=0.03)
    assert (batch.weight == 1).all()


def test_last_duplicate_id_wins():
    buffer = create_buffer([1, 1])
    buffer.update_priorities([0, 0], [3, 5])
    assert (buffer.tree.leaves[0], buffer.tree.total) == (5, 6)


def test_changing_alpha_reweights_stored_steps():
    buffer = create_buffer([4, 9])
    buffer.alpha = 0.5
    assert buffer.tree.total == 5
