import gymnasium as gym
import numpy as np
import pytest

import workbench as wb
from tests.toys import assert_runs_equal, create_small_run
from workbench.algorithms.resolution import resolve
from workbench.checkpoint.migrations.v1 import migrate_tree
from workbench.envs.source import EnvSource

ATARI_IDS = [("ale_py", "ALE/Asterix-v5"), ("envpool", "EnvPool/Asterix-v5")]


def resolve_settings(algorithm, env):
    return resolve(algorithm, env, False, {}).settings


@pytest.mark.parametrize(("module", "env_id"), ATARI_IDS)
def test_atari_stores_single_frames_and_clips_rewards_only_for_training(module, env_id):
    pytest.importorskip(module)
    run = wb.experiment("dqn", env_id, n_envs=2, capacity=2000)
    while run.history.episodes.empty:
        run.train(200, progress=False)
    assert run.buffer.sample(2).obs.shape == (2, 4, 1, 84, 84)
    assert run.buffer.nbytes < 1.2 * 2000 * 84 * 84
    steps = run.buffer[:]
    first_end = np.flatnonzero(steps.terminated)[0]
    rewards = steps.reward[: first_end + 1][steps.env[: first_end + 1] == steps.env[first_end]]
    assert set(rewards) == {0, 1}
    assert run.history.episodes["return"][0] == 50 * rewards.sum()
    assert len(run.watch(max_steps=3).frames) == 3
    assert wb.record(env_id, lambda obs: 0, episodes=1).rewards.max() == 50


def test_an_unprocessed_id_gets_neither_preprocessing_nor_family_presets():
    pytest.importorskip("ale_py")
    resolved = resolve("ppo", "Gymnasium/ALE/Pong-v5", False, {})
    assert (resolved.source.spaces[0].shape, resolved.settings.stack, resolved.settings.clip) == ((210, 160, 3), 1, 0.2)


@pytest.mark.parametrize(
    ("saved_id", "expected"), [("ALE/Pong-v5", "Gymnasium/ALE/Pong-v5"), ("Hopper-v5", "Hopper-v5"), (None, None)]
)
def test_a_released_checkpoint_keeps_its_unprocessed_env(saved_id, expected):
    tree = dict.fromkeys(("agent", "place", "every", "context", "history", "left_out"), {})  # noqa: RUF024
    tree |= {"stages": [], "recipe": {"dict": [["env", saved_id]]}}
    assert dict(migrate_tree(tree, {"versions": {"workbench": "0.3.0"}})["spec"]["dict"])["env"] == expected


def test_an_envpool_instance_that_stacks_frames_is_not_stacked_again():
    envpool = pytest.importorskip("envpool")
    settings = resolve_settings("ppo", envpool.make_gymnasium("Pong-v5", num_envs=2))
    assert (settings.stack, settings.clip, settings.n_envs) == (1, 0.1, 2)
    with pytest.raises(ValueError, match="EnvPool has no task 'Pongg-v5'"):
        wb.experiment("ppo", "EnvPool/Pongg-v5")


@pytest.mark.parametrize(
    ("module", "env_id"),
    [
        ("minatar", "MinAtar/Seaquest-v1"),
        ("minigrid", "MiniGrid-LavaGapS5-v0"),
        ("envpool", "EnvPool/MiniGrid-LavaGapS5-v0"),
        ("ale_py", "ALE/Pong-v5"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*had not ended")
def test_a_run_on_a_family_id_resumes_and_evaluates_repeatably(module, env_id, tmp_path):
    pytest.importorskip(module)
    is_slow = module == "ale_py"
    run = create_small_run("dqn", env_id, n_envs=2, steps_per_collect=16 if is_slow else 4, batch_size=2)
    run.train(40 if is_slow else 400, progress=False)
    run.save(tmp_path)
    loaded = wb.load(tmp_path)
    for resumed in (run, loaded):
        resumed.train(40, progress=False)
    assert_runs_equal(run, loaded)
    first, second = (run.evaluate(2, max_steps=20) for _ in range(2))
    assert first.lengths.tolist() == second.lengths.tolist()


def test_a_minatar_episode_depends_only_on_its_seed():
    pytest.importorskip("minatar")
    env, trajectories = EnvSource("MinAtar/Breakout-v1").first, []
    env.unwrapped.game.sticky_action_prob = 0.9
    for _ in range(2):
        trajectories.append([env.reset(seed=3)[0], *(env.step(1)[0] for _ in range(40))])
    np.testing.assert_equal(*trajectories)


def test_mujoco_presets_apply_by_family_however_the_env_is_made():
    pytest.importorskip("mujoco")
    expected = resolve_settings("ppo", "Hopper-v5")
    assert expected == resolve_settings("ppo", lambda: gym.wrappers.ClipReward(gym.make("Walker2d-v5"), -1, 1))
    assert expected != resolve_settings("ppo", "Pendulum-v1")
