from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

import workbench as wb
from tests.toys import Counter, Spy, assert_runs_equal, create_small_run
from workbench.core.copying import copy_state
from workbench.envs.source import EnvSource
from workbench.training.evaluation.results import EpisodeEvaluator

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.mark.parametrize("context", ["forkserver", "spawn"])
def test_async_workers_register_the_built_in_ids(context):
    env = AsyncVectorEnv([lambda: gym.make("workbench/Catch-v0")], context=context)
    obs = env.reset(seed=3)[0][0]
    env.close()
    assert np.array_equal(obs, gym.make("workbench/Catch-v0").reset(seed=3)[0])


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_envpool_trains_evaluates_watches_and_resumes(tmp_path, is_wrapped):
    envpool = pytest.importorskip("envpool")

    def create_env():
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1)
        return gym.wrappers.vector.NormalizeReward(pool) if is_wrapped else pool

    run, other = create_small_run("dqn", create_env(), n_envs=2), create_small_run("dqn", create_env, n_envs=2, seed=1)
    run.train(100, progress=False)
    other.train(2, progress=False)
    assert run.source.name == "CartPole-v1"
    assert not np.array_equal(run.buffer[0].obs, other.buffer[0].obs)
    assert run.history.episodes["return"].tolist() == run.history.episodes["length"].tolist()
    first, second = run.evaluate(8), run.evaluate(8)
    assert first.returns.tolist() == second.returns.tolist() == first.lengths.tolist()
    episodes = [run.watch(seed=seed, max_steps=3) for seed in (0, 0, 1)]
    assert episodes[0].obs[0].tolist() == episodes[1].obs[0].tolist() != episodes[2].obs[0].tolist()
    assert len(episodes[0].frames) == 3
    run.save(tmp_path)
    loaded = wb.load(tmp_path, env=create_env)
    for each_run in (run, loaded):
        each_run.train(20, progress=False)
    assert_runs_equal(run, loaded)


def test_asynchronous_envpool_is_rejected():
    pool = pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=4, batch_size=2, num_threads=1)
    with pytest.raises(ValueError, match="expected batch_size=4"):
        create_small_run("dqn", pool, n_envs=4)


class FiringAgent(Spy):
    def explore(self, obs, mask):
        return np.ones(len(obs), np.int64)

    greedy = explore


def play_space_invaders(env):
    """Holds FIRE. Returns the history's episodes and the stored steps of one game, and an evaluation."""
    source, buffer, ctx = EnvSource(env), wb.ReplayBuffer(1000), wb.Context()
    collector = wb.Collector(source, FiringAgent(), buffer, seed=0)
    while not ctx.env_episode:
        collector(ctx)
    return ctx.history.episodes.iloc[0], buffer[:], EpisodeEvaluator(source).evaluate(FiringAgent(), 1, 0)


def test_envpool_atari_reports_unclipped_whole_games():
    options = {"episodic_life": True, "reward_clip": True, "img_height": 8, "img_width": 8, "noop_max": 1}
    pool = pytest.importorskip("envpool").make_gymnasium("SpaceInvaders-v5", num_envs=1, **options)
    episode, steps, evaluation = play_space_invaders(pool)
    assert (steps.terminated.sum(), steps.reward.max()) == (3, 1)
    assert episode["return"] == steps.info["reward"].sum() == evaluation.mean == 285


@pytest.mark.parametrize(
    ("options", "training_return"),
    [
        ({"autoreset_mode": AutoresetMode.SAME_STEP}, 285),
        ({"life_loss_info": True}, 285),
        ({"episodic_life": True}, 105),  # ALE starts a new game after the first life
    ],
)
def test_ale_reports_unclipped_whole_games(options, training_return):
    env = pytest.importorskip("ale_py").AtariVectorEnv("space_invaders", 1, img_height=8, img_width=8, **options)
    episode, steps, evaluation = play_space_invaders(env)
    assert steps.reward.max() == 1
    assert "final_obs" not in steps.info
    assert (episode["return"], evaluation.mean) == (training_return, 285)


def search_from(state, read_state):
    """What `read_state` gives for the state that the model's first call receives."""
    states, results = np.empty(1, object), []
    states[0] = state

    def step_model(copies, actions):
        results.append(read_state(copies[0]))
        return wb.Step(copies, 0.0, 0.9, np.zeros((1, 2)), np.zeros(1))

    wb.mcts(wb.Root(states, np.zeros((1, 2)), np.zeros(1)), step_model, simulations=1)
    return results[0]


@pytest.mark.parametrize(
    ("module", "env_id"),
    [("mujoco", "InvertedPendulum-v5"), ("gymnasium_robotics", "FetchPush-v4"), ("ale_py", "ALE/Pong-v5")],
)
def test_search_state_matches_its_env_on_later_steps(module, env_id):
    pytest.importorskip(module)
    env = gym.make(env_id, **{"repeat_action_probability": 0} if module == "ale_py" else {})
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(30 if module == "ale_py" else 2):
        env.step(env.action_space.sample())
    action = env.action_space.sample()
    predicted = search_from(SimpleNamespace(env=env), lambda state: state.env.step(action)[0])
    np.testing.assert_equal(predicted, env.step(action)[0])


def test_evaluation_copies_a_mujoco_instance_with_its_changes():
    pytest.importorskip("mujoco")
    env = gym.make("InvertedPendulum-v5")
    run = create_small_run("sac", env)
    env.unwrapped.init_qpos[1] = 1.0  # fallen
    assert run.evaluate(2).lengths.tolist() == [1, 1]
    assert env.unwrapped.data.time == 0


class HandleEnv(Counter, EzPickle):
    def __init__(self):
        Counter.__init__(self)
        EzPickle.__init__(self)
        self.handle = (step for step in ())


def test_copy_error_names_the_uncopyable_attribute():
    with pytest.raises(TypeError, match="HandleEnv cannot be copied: attribute 'handle'"):
        copy_state(HandleEnv())


def test_lunar_lander_runs_by_id_and_as_an_instance():
    pytest.importorskip("Box2D")
    by_id, by_instance = create_small_run("dqn", "LunarLander-v3"), create_small_run("dqn", gym.make("LunarLander-v3"))
    for run in (by_id, by_instance):
        run.train(30, progress=False)
    with pytest.raises(TypeError, match="LunarLander cannot be copied"):
        search_from(by_id.source.first, id)
    assert by_id.evaluate(2).returns.tolist() == by_instance.evaluate(2).returns.tolist()
