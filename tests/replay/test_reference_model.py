"""Compares every combination of priorities, n-step, stacks, sequences and hindsight with a list-based model."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import workbench as wb

GAMMA, ORIGINAL_GOAL = 0.5, -1


@dataclass
class Step:
    id: int
    env: int
    episode: list
    obs: int
    next_obs: int
    reward: float
    terminated: bool
    truncated: bool
    cost: int | None
    priority: float


def make_observation(values):
    """Each state has a unique value, so a wrong frame or goal is always detected."""
    values = np.array(values)[..., None]
    return {"observation": values, "achieved_goal": 10 * values, "desired_goal": 0 * values + ORIGINAL_GOAL}


def is_goal_reached(achieved, desired, info):
    return (achieved == desired)[:, 0]


def compute_reward(achieved, desired, info):
    return 8.0 * is_goal_reached(achieved, desired, info) - info.get("cost", 0)


class ReplayMachine(RuleBasedStateMachine):
    @initialize(
        n_envs=st.integers(1, 3), extra_capacity=st.integers(0, 9), stack=st.integers(1, 4), prioritized=st.booleans()
    )
    def create_buffer(self, n_envs, extra_capacity, stack, prioritized):
        buffer_class = wb.PrioritizedReplayBuffer if prioritized else wb.ReplayBuffer
        self.buffer = buffer_class(n_envs + extra_capacity, stack=stack, n_envs=n_envs, seed=0)
        self.prioritized, self.max_priority = prioritized, 1.0
        self.steps, self.episodes, self.states = [], [[] for _ in range(n_envs)], itertools.count(1)

    # The reference model

    def get_stored_steps(self):
        return self.steps[-self.buffer.capacity :]

    def is_stored(self, step):
        return step.id >= len(self.steps) - self.buffer.capacity

    def append_step(self, env, ending):
        if ending == "jump" or (
            self.episodes[env] and (self.episodes[env][-1].terminated or self.episodes[env][-1].truncated)
        ):
            self.episodes[env] = []
        episode, number = self.episodes[env], len(self.steps)
        obs = episode[-1].next_obs if episode else next(self.states)
        flags, cost = (ending == "terminated", ending == "truncated"), number if number % 3 else None
        step = Step(number, env, episode, obs, next(self.states), float(number % 7), *flags, cost, self.max_priority)
        episode.append(step)
        self.steps.append(step)
        return step

    def get_stack_steps(self, step):
        index = [other.id for other in step.episode].index(step.id)
        return [step.episode[max(index - back, 0)] for back in reversed(range(self.buffer.stack))]

    def get_frames(self, step):
        oldest_stored = next(other for other in step.episode if self.is_stored(other))
        return [(other if self.is_stored(other) else oldest_stored).obs for other in self.get_stack_steps(step)]

    def get_sampleable_steps(self, full):
        return [
            step
            for step in self.get_stored_steps()
            if all(map(self.is_stored, self.get_stack_steps(step)))
            and (not full or len(set(self.get_frames(step))) == self.buffer.stack)
        ]

    def iterate_future(self, step, goal, ends_on_success):
        """(step, reward, terminated) from `step` to the end of the episode as it is under `goal`."""
        for later in (other for other in step.episode if other.id >= step.id):
            success = 10 * later.next_obs == goal
            step_reward = later.reward if goal == ORIGINAL_GOAL else 8.0 * success - (later.cost or 0)
            yield later, step_reward, later.terminated or (success and ends_on_success)
            if success and ends_on_success:
                return

    def assert_transition(self, row, window, goal):
        (first, _, _), (last, _, terminated) = window[0], window[-1]
        assert (row.id, row.action) == (first.id, -first.id)
        assert row.reward == sum(GAMMA**index * step_reward for index, (_, step_reward, _) in enumerate(window))
        assert row.discount == (0 if terminated else GAMMA ** len(window))
        assert (row.terminated, row.truncated) == (terminated, last.truncated)
        assert row.obs.observation.ravel().tolist() == self.get_frames(first)
        assert row.next_obs.observation.ravel().tolist() == [*self.get_frames(last)[1:], last.next_obs]
        assert set(row.obs.desired_goal.ravel()) == set(row.next_obs.desired_goal.ravel()) == {goal}
        info = row.get("info", {})
        assert (info["cost"] if info.get("_cost") else None) == last.cost

    # The rules

    ENDINGS = st.sampled_from([None] * 6 + ["terminated", "truncated", "jump"])

    @staticmethod
    def build_fields(steps):
        columns = {
            name: np.array([getattr(step, name) for step in steps])
            for name in ("reward", "terminated", "truncated", "env")
        }
        infos = [{} if step.cost is None else {"cost": step.cost} for step in steps]
        obs, next_obs = (
            make_observation([step.obs for step in steps]),
            make_observation([step.next_obs for step in steps]),
        )
        return {
            "obs": obs,
            "next_obs": next_obs,
            "action": np.array([-step.id for step in steps]),
            "info": infos,
            **columns,
        }

    @rule(rounds=st.lists(st.dictionaries(st.integers(0, 2), ENDINGS, min_size=1), min_size=1, max_size=6))
    def add(self, rounds):
        n_envs = self.buffer.n_envs
        for endings in rounds:
            by_env = {env % n_envs: ending for env, ending in sorted(endings.items())}
            fields = self.build_fields([self.append_step(env, ending) for env, ending in sorted(by_env.items())])
            if len(by_env) == n_envs:
                del fields["env"]
            self.buffer.add(**(wb.Batch(fields)[0] if n_envs == 1 else fields))

    @rule(plan=st.lists(st.tuples(st.integers(0, 2), ENDINGS), min_size=1, max_size=20))
    def extend(self, plan):
        self.buffer.extend(
            self.build_fields([self.append_step(env % self.buffer.n_envs, ending) for env, ending in plan])
        )

    @rule()
    def end_episodes(self):
        self.buffer.end_episodes()
        for episode in self.episodes:
            if episode and not episode[-1].terminated:
                episode[-1].truncated = True

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as directory:
            self.buffer.save(Path(directory, "buffer"))
            self.buffer = wb.ReplayBuffer.load(Path(directory, "buffer"))
        # A file omits episodes whose steps have all been overwritten.
        self.episodes = [episode if episode and self.is_stored(episode[-1]) else [] for episode in self.episodes]

    @precondition(lambda self: self.prioritized and self.steps)
    @rule(updates=st.lists(st.tuples(st.integers(0, 15), st.floats(-100, 100)), min_size=1, max_size=5))
    def update_priorities(self, updates):
        steps = [self.steps[-1 - age % len(self.steps)] for age, _ in updates]
        self.buffer.update_priorities([step.id for step in steps], [error for _, error in updates])
        for step, (_, error) in zip(steps, updates, strict=True):
            if self.is_stored(step):
                step.priority = abs(error) + self.buffer.epsilon
                self.max_priority = max(self.max_priority, step.priority)

    @precondition(lambda self: self.steps)
    @rule(
        strategy=st.sampled_from(["future", "final", "episode"]),
        ends_on_success=st.booleans(),
        full=st.booleans(),
        n=st.integers(2, 4),
    )
    def sample(self, strategy, ends_on_success, full, n):
        allowed = {step.id: step for step in self.get_sampleable_steps(full)}
        if not allowed:
            with pytest.raises(ValueError, match="No stored step"):
                self.buffer.sample(1, full_stacks_only=full)
            return
        relabeller = wb.Hindsight(compute_reward, is_goal_reached if ends_on_success else None, strategy, k=2)
        for n_step, length, hindsight in itertools.product((1, n), (None, 3), (None, relabeller)):
            options = {"n_step": n_step, "gamma": GAMMA, "hindsight": hindsight, "full_stacks_only": full}
            batch = (
                self.buffer.sample(4, **options)
                if length is None
                else self.buffer.sample_sequences(4, length, **options)
            )
            first_steps = [allowed[first] for first in batch.id.reshape(4, -1)[:, 0]]
            if self.prioritized:
                weights = np.array([step.priority**0.6 for step in first_steps]) ** -0.4
                assert batch.weight == pytest.approx(weights / weights.max(), rel=1e-5)
                del batch["weight"]
            for index, step in enumerate(first_steps):
                goal = batch.obs.desired_goal[index].flat[0]
                if hindsight is not None and batch.relabelled[index].any():
                    stored = [other for other in step.episode if self.is_stored(other)]
                    sources = {
                        "episode": stored,
                        "final": stored[-1:],
                        "future": [o for o in stored if o.id >= step.id],
                    }
                    assert goal in [10 * other.next_obs for other in sources[strategy]]
                else:
                    assert goal == ORIGINAL_GOAL
                future = list(self.iterate_future(step, goal, ends_on_success))
                if length is None:
                    self.assert_transition(batch[index], future[:n_step], goal)
                    continue
                assert batch.mask[index].tolist() == [time < len(future) for time in range(length)]
                for time in range(length):
                    if time < len(future):
                        self.assert_transition(batch[index, time], future[time : time + n_step], goal)
                    else:
                        assert (
                            batch.id[index, time],
                            batch.reward[index, time],
                            batch.obs.observation[index, time].any(),
                        ) == (
                            -1,
                            0,
                            False,
                        )

    @invariant()
    def contents_match_model(self):
        assert len(self.buffer) == len(self.get_stored_steps())
        if not self.steps:
            return
        steps = self.buffer.read(self.buffer.ids, gamma=GAMMA)
        for index, step in enumerate(self.get_stored_steps()):
            self.assert_transition(steps[index], [(step, step.reward, step.terminated)], ORIGINAL_GOAL)
        assert steps.env.tolist() == [step.env for step in self.get_stored_steps()]
        allowed = [step.id for step in self.get_sampleable_steps(full=False)]
        mass = np.array(
            [(step.id in allowed) * (step.priority**0.6 if self.prioritized else 1) for step in self.get_stored_steps()]
        )
        assert self.buffer.probabilities() == pytest.approx(mass / (mass.sum() or 1))
        assert self.buffer.can_sample() == bool(allowed)
        if self.prioritized:
            assert self.buffer.tree.total == pytest.approx(sum(step.priority**0.6 for step in self.get_stored_steps()))


TestReplay = ReplayMachine.TestCase
TestReplay.settings = settings(
    max_examples=120, stateful_step_count=20, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
