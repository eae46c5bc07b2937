import gymnasium as gym
import pytest
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv

import workbench as wb
from tests.toys import Counter, create_small_run


class EzPickleCounter(Counter, EzPickle):
    """Copies through its constructor, as MuJoCo's and Box2D's envs do."""

    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)
        self.handle = (step for step in ())  # cannot be copied


@pytest.mark.parametrize("env_class", [Counter, EzPickleCounter])
def test_evaluation_copies_changes_to_an_instance(env_class):
    env = env_class()
    run = create_small_run("dqn", gym.wrappers.TimeLimit(env, 9))
    for env.length in (5, 2):
        assert run.evaluate(3).lengths.tolist() == [env.length] * 3


def test_evaluation_covers_each_member_of_a_vector_env():
    run = create_small_run("dqn", SyncVectorEnv([lambda: Counter(2), lambda: Counter(4)]), n_envs=2)
    assert sorted(run.evaluate(4).lengths) == [2, 2, 4, 4]


def test_evaluation_of_an_env_with_rendered_observations():
    def create_env():
        return gym.wrappers.AddRenderObservation(gym.make("workbench/BitFlip-v0", bits=1, render_mode="rgb_array"))

    assert create_small_run("dqn", create_env).evaluate(2).success_rate == 1


def test_watch_warns_and_continues_if_render_fails():
    class FailingRenderEnv(Counter):
        metadata = {"render_modes": ["rgb_array"]}

        def render(self):
            raise RuntimeError("no screen")

    with pytest.warns(UserWarning, match="no screen"):
        episode = create_small_run("dqn", FailingRenderEnv).watch()
    assert (episode.frames, episode.rewards.tolist()) == ([], [1, 2, 3])


def test_hindsight_rejects_a_reward_wrapper():
    env = gym.wrappers.TransformReward(gym.make("workbench/BitFlip-v0"), lambda reward: 10 * reward)
    with pytest.raises(ValueError, match="TransformReward changes the rewards"):
        wb.experiment("dqn", env, hindsight=True)


def create_normalised_env():
    return gym.wrappers.NormalizeObservation(Counter(5))


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: create_normalised_env,
        lambda: SyncVectorEnv([create_normalised_env]),
        lambda: lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([lambda: Counter(5)])),
    ],
)
def test_evaluation_normalises_observations_as_in_training(create_env):
    run, observations = create_small_run("dqn", create_env(), warmup_steps=1000), []
    run.evaluate(1)
    run.train(500, progress=False)
    greedy = run.agent.greedy
    run.agent.greedy = lambda obs, mask: observations.append(obs.item()) or greedy(obs, mask)
    run.evaluate(1)
    assert observations == pytest.approx(run.buffer[-5:].obs.ravel(), abs=0.02)
