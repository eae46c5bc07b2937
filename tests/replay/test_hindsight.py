import numpy as np
import pytest

import workbench as wb
from tests.toys import add_episode, compute_sparse_reward, create_goal_observations, is_goal_reached


def create_hindsight(strategy="future", reward=compute_sparse_reward, terminated=None):
    return wb.Hindsight(reward, terminated, strategy, k=np.inf)


def read_relabelled(buffer, step_id, hindsight, **options):
    return buffer.read([step_id] * 200, hindsight=hindsight, seed=0, **options)


def sample_goals(buffer, step_id, strategy="future"):
    return set(read_relabelled(buffer, step_id, create_hindsight(strategy)).obs.desired_goal.ravel())


def read_with_goal(goal, *arguments, **options):
    batch = read_relabelled(*arguments, **options)
    return batch[batch.obs.desired_goal[:, 0] == goal][0]


@pytest.fixture
def goal_buffer():
    return add_episode(wb.ReplayBuffer(9, seed=0), create_goal_observations([0, 1, 2, 3]), [-1] * 3, truncated=True)


def test_goal_range_of_each_strategy(goal_buffer):
    assert (
        sample_goals(goal_buffer, 1, "final"),
        sample_goals(goal_buffer, 1),
        sample_goals(goal_buffer, 1, "episode"),
    ) == ({3}, {2, 3}, {1, 2, 3})
    step = add_episode(wb.ReplayBuffer(9), create_goal_observations([0, 1]), [-1], truncated=True).sample(
        1, hindsight=create_hindsight()
    )[0]
    assert (step.obs.desired_goal, step.next_obs.desired_goal, step.reward) == (1, 1, 0)


@pytest.mark.parametrize("k", [0, 1, 4])
def test_k_sets_the_relabelled_fraction(goal_buffer, k):
    batch = goal_buffer.sample(20_000, hindsight=wb.Hindsight(compute_sparse_reward, k=k))
    assert batch.relabelled.mean() == pytest.approx(k / (k + 1), abs=0.01)
    assert np.array_equal(batch.relabelled, batch.obs.desired_goal[:, 0] != 99)


def test_relabelling_across_the_ring_wraparound():
    buffer = add_episode(wb.ReplayBuffer(6), create_goal_observations(range(5)), truncated=True)
    add_episode(buffer, create_goal_observations(range(10, 15)), truncated=True)
    assert (sample_goals(buffer, 5), sample_goals(buffer, 2), sample_goals(buffer, 3, "episode")) == (
        {12, 13, 14},
        {3, 4},
        {3, 4},
    )


def test_termination_follows_the_new_goal():
    buffer = add_episode(wb.ReplayBuffer(9), create_goal_observations([0, 1, 2], desired=2), [0, 1], terminated=True)
    hindsight = create_hindsight("episode", is_goal_reached, is_goal_reached)
    success, unmet = (read_with_goal(1, buffer, step, hindsight, gamma=0.9) for step in (0, 1))
    assert (success.reward + success.discount * 1, success.terminated) == (1, True)
    assert (unmet.reward, unmet.discount, unmet.terminated) == (0, pytest.approx(0.9), False)
    assert not read_with_goal(1, buffer, 0, create_hindsight("episode", is_goal_reached)).terminated


def test_goal_independent_termination_is_preserved():
    buffer = add_episode(wb.ReplayBuffer(9), create_goal_observations([0, 1, 2]), terminated=True)
    assert read_with_goal(1, buffer, 1, create_hindsight("episode", terminated=is_goal_reached)).terminated


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_termination_on_success_requires_compute_terminated(key):
    buffer = add_episode(
        wb.ReplayBuffer(9), create_goal_observations([0, 1], desired=1), terminated=True, infos=[{key: True}]
    )
    with pytest.raises(ValueError, match="compute_terminated"):
        buffer.sample(1, hindsight=create_hindsight())


def test_compute_terminated_may_return_a_scalar(goal_buffer):
    unbatched = create_hindsight(
        terminated=lambda achieved, desired, info: bool(np.linalg.norm(achieved - desired) < 0.5)
    )
    batch = goal_buffer.sample(100, hindsight=unbatched)
    assert 0 < batch.terminated.sum() < 100
    assert np.array_equal(batch.terminated, batch.reward == 0)
    assert not goal_buffer.sample(100, hindsight=create_hindsight(terminated=lambda *_: False)).terminated.any()


def test_info_is_passed_to_compute_reward():
    buffer = add_episode(wb.ReplayBuffer(9), create_goal_observations([0, 1]), infos=[{"cost": 0.3}])
    hindsight = create_hindsight(
        reward=lambda achieved, desired, info: compute_sparse_reward(achieved, desired, info) - info["cost"]
    )
    assert buffer.sample(1, hindsight=hindsight).reward[0] == pytest.approx(-0.3)


def test_round_trip_with_an_open_episode(tmp_path):
    add_episode(wb.ReplayBuffer(20), create_goal_observations(range(4))).save(tmp_path / "buffer")
    buffer = add_episode(
        wb.ReplayBuffer.load(tmp_path / "buffer"), create_goal_observations(range(10, 16)), truncated=True
    )
    assert (buffer.episodes().length.tolist(), buffer.episodes().truncated.tolist()) == ([3, 5], [True, True])
    assert sample_goals(buffer, 0) == {1, 2, 3}


def test_open_episode_uses_its_stored_steps_as_goals():
    assert sample_goals(add_episode(wb.ReplayBuffer(9), create_goal_observations(range(3))), 0) == {1, 2}


@pytest.mark.parametrize(("terminated", "expected"), [(is_goal_reached, (-1, 0, 2)), (None, (-1.25, 0.125, 3))])
def test_n_step_with_hindsight(goal_buffer, terminated, expected):
    before = goal_buffer[:]
    step = read_with_goal(2, goal_buffer, 0, create_hindsight(terminated=terminated), n_step=3, gamma=0.5)
    assert (step.reward, step.discount, step.next_obs.achieved_goal) == expected
    assert goal_buffer[:] == before


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: create_hindsight(reward=lambda *_: 0.0), "must be batched"),
        (lambda: create_hindsight(reward=lambda achieved, *_: achieved[:, 0] * np.nan), "not finite"),
        (lambda: create_hindsight("futur"), "strategy"),
        (lambda: True, "relabel"),
    ],
)
def test_errors_name_the_cause(goal_buffer, create, message):
    with pytest.raises((TypeError, ValueError), match=message):
        goal_buffer.sample(5, hindsight=create())


def test_observations_without_goals_are_rejected():
    with pytest.raises(ValueError, match="achieved_goal"):
        add_episode(wb.ReplayBuffer(5), [0, 1]).sample(1, hindsight=create_hindsight())
