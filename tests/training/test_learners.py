import gymnasium as gym
import numpy as np
import pytest

import workbench as wb
from tests.toys import Counter, Masked, Spy, add_episode, create_goal_observations, create_small_run


def test_trainer():
    ctx, trainer = wb.Context(), wb.Trainer(Spy())
    for _ in range(10):
        trainer(ctx)
    assert ctx.train_iter == 0
    ctx.train_data = "data"
    for _ in range(30):
        trainer(ctx)
    assert (ctx.train_iter, ctx.train_output["loss"]) == (30, 0.1)


def test_trainer_with_two_results_per_call():
    ctx, trainer = wb.Context(train_data="data"), wb.Trainer(Spy([{"loss": 0.1}, {"loss": 1.0}]))
    for _ in range(30):
        trainer(ctx)
    assert (ctx.train_iter, [output["loss"] for output in ctx.train_output]) == (60, [0.1, 1.0])
    assert ctx.history.updates.loss.tolist() == [0.1, 1.0] * 30


def test_off_policy_learner_over_a_deque():
    agent, buffer, ctx = Spy(), wb.DequeBuffer(10), wb.Context()
    learner = wb.OffPolicyLearner(agent, buffer, batch_size=8, updates_per_collect=4, gamma=0.5)
    for index in range(10):
        learner(ctx)
        assert len(ctx.train_output) == (4 if index >= 8 else 0)
        buffer.push({"obs": np.array([index]), "done": index % 2})
    batch = agent.batches[-1]
    assert batch.discount.tolist() == [0.5 * (1 - index % 2) for index in batch.obs[:, 0].tolist()]


def test_learner_needs_only_update_and_sample():
    class Source:
        def sample(self, n):
            return range(n)

    agent = Spy()
    wb.OffPolicyLearner(agent, Source(), 3, 2)(wb.Context())
    assert agent.batches == [range(3)] * 2


def test_dqn_learns_through_a_deque():
    agent, buffer = (
        wb.DQN(Counter.observation_space, Counter.action_space, lr=0.01, target_every=10, seed=0),
        wb.DequeBuffer(50, seed=0),
    )
    wb.Run(agent, [wb.Collector(Counter(2), agent, buffer), wb.OffPolicyLearner(agent, buffer, 16, gamma=0.5)]).train(
        200, False
    )
    assert agent.explain(np.float32([[0], [1]]))[0].values == pytest.approx(np.full((2, 2), 2), abs=0.1)


class LastGoal:
    """A user's own relabelling object."""

    def relabel(self, window):
        count = len(window) * window.width
        return wb.Relabelling(
            np.arange(len(window)), window.achieved_at(window.reach()[1]), np.full(count, 7), np.zeros(count, bool)
        )


@pytest.mark.parametrize("kind", [wb.ReplayBuffer, wb.DequeBuffer])
def test_her_learner_with_a_custom_hindsight_object(kind):
    agent, buffer, ctx = Spy(), kind(100), wb.Context()
    for episode in range(10):
        obs = create_goal_observations(range(10 * episode, 10 * episode + 3))
        if kind is wb.ReplayBuffer:
            add_episode(buffer, obs, truncated=True)
        else:
            buffer.push(
                [{"obs": obs[t], "action": 0, "reward": 0, "next_obs": obs[t + 1], "terminated": False} for t in (0, 1)]
            )
    wb.HERLearner(agent, buffer, LastGoal(), batch_size=8, updates_per_collect=4)(ctx)
    assert len(ctx.train_output) == 4
    for batch in agent.batches:
        assert batch.reward.tolist() == [7] * 8
        assert np.array_equal(batch.obs.desired_goal, batch.obs.achieved_goal // 10 * 10 + 2)


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3"])
def test_hindsight_starts_before_any_episode_has_ended(algorithm):
    def make_maze():
        return gym.make("workbench/Maze-v0", continuous=algorithm != "dqn", layout=[".#."])

    run = create_small_run(
        algorithm, make_maze, hindsight=True, prioritized=True, n_step=2, stack=2, n_envs=16, warmup_steps=100
    )
    run.train(200, progress=False)
    assert (len(run.history.episodes), run.ctx.train_iter) == (0, 3)
    assert len(set(run.buffer.priorities())) > 10


def test_prioritized_replay_requires_td_errors():
    run = create_small_run("dqn", prioritized=True, loss=lambda agent, batch: wb.dqn_loss(agent, batch)[0])
    with pytest.raises(ValueError, match="td_error"):
        run.train(40, progress=False)


def test_on_policy_learner_uses_each_step_once_per_epoch():
    run, seen = create_small_run("ppo", epochs=3, batch_size=10), []
    update = run.agent.update
    run.agent.update = lambda batch: seen.extend(map(tuple, batch.obs)) or update(batch)
    for _ in range(2):
        seen.clear()
        run.train(32, progress=False)
        assert sorted(seen) == sorted(list(map(tuple, run.buffer[:].obs)) * 3)


def test_rollout_larger_than_the_buffer_raises():
    agent, buffer = wb.PPO(Counter.observation_space, Counter.action_space), wb.ReplayBuffer(8)
    run = wb.Run(agent, [wb.Collector(Counter, agent, buffer, steps_per_collect=16), wb.OnPolicyLearner(agent, buffer)])
    with pytest.raises(ValueError, match="capacity 16"):
        run.train(16, progress=False)


def test_masks_apply_to_targets_with_a_deque():
    agent, buffer = wb.DQN(Masked.observation_space, Masked.action_space), wb.DequeBuffer(8)
    ctx = wb.Context()
    wb.Collector(Masked, agent, buffer, steps_per_collect=7)(ctx)
    buffer.push(buffer.get(0).data)  # without a mask
    wb.OffPolicyLearner(agent, buffer, 8)(ctx)
    assert sorted(ctx.train_data.info.action_mask.sum(1)) == [0, *[2] * 6, 4]
