import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import workbench as wb
from tests.toys import Copying, Counter, assert_runs_equal, create_small_run


class ShapingWrapper(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, 10 * reward, terminated, truncated, {}


class ScalingVectorWrapper(VectorWrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        reward *= 10
        return obs, reward, *rest


class FrameSkipWrapper(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class EpisodicLifeWrapper(gym.Wrapper):
    """Ends a training episode after every second step, and resets the env only when its game is over."""

    is_game_over = True

    def reset(self, **arguments):
        return self.env.reset(**arguments) if self.is_game_over else (self.env.count, {})

    def step(self, action):
        obs, reward, self.is_game_over, _, info = self.env.step(action)
        return obs, np.sign(reward), self.is_game_over or reward % 2 == 0, False, info


class EarlyEndWrapper(gym.Wrapper):
    def step(self, action):
        obs, reward, _, _, info = self.env.step(action)
        return obs, -reward, reward == 4, False, info


def create_counter():
    return Counter(4)


def create_vector_env(create_member=create_counter, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([create_member] * 2, autoreset_mode=mode)


# Each has a return of 1 + 2 + 3 + 4.
PLAIN_ENVS = {
    "NormalizeReward": lambda: wrappers.NormalizeReward(Counter(4)),
    "ClipReward": lambda: wrappers.ClipReward(Counter(4), 0, 1),
    "around statistics": lambda: wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Copying(Counter(4))), 0, 1),
    "inside statistics": lambda: wrappers.RecordEpisodeStatistics(wrappers.ClipReward(Copying(Counter(4)), 0, 1)),
    "custom": lambda: ShapingWrapper(Counter(4)),
    "time limit": lambda: wrappers.TimeLimit(ShapingWrapper(Counter(9)), 4),
    "frame skip": lambda: FrameSkipWrapper(Counter(4)),
    "episodic life": lambda: EpisodicLifeWrapper(Counter(4)),
    "early end": lambda: EarlyEndWrapper(Counter(9)),
}
VECTOR_ENVS = {
    "NormalizeReward": lambda: wrappers.vector.NormalizeReward(create_vector_env()),
    "inside statistics": lambda: wrappers.vector.RecordEpisodeStatistics(
        wrappers.vector.ClipReward(create_vector_env(), 0, 1)
    ),
    "both levels": lambda: ScalingVectorWrapper(create_vector_env(PLAIN_ENVS["episodic life"])),
    "info list": lambda: wrappers.vector.DictInfoToList(
        create_vector_env(PLAIN_ENVS["custom"], AutoresetMode.SAME_STEP)
    ),
    "async": lambda: AsyncVectorEnv([PLAIN_ENVS["episodic life"]] * 2, context="fork"),
}


def train_run(env, **settings):
    run = create_small_run("dqn", env, warmup_steps=1000, **settings)
    run.train(30, progress=False)
    return run


def assert_task_returns(run, expected=10):
    assert set(run.history.episodes["return"]) == {expected}
    assert run.evaluate(3).returns.tolist() == run.evaluate(3).returns.tolist() == [expected] * 3
    assert run.watch().rewards.sum() == expected
    assert not any("task" in key for key in run.buffer[:].get("info", ()))
    run.close()


@pytest.mark.parametrize("name", PLAIN_ENVS)
@pytest.mark.parametrize("is_instance", [False, True])
def test_single_envs_report_the_task_return(name, is_instance):
    env = PLAIN_ENVS[name]() if is_instance else PLAIN_ENVS[name]
    run = train_run(env)
    assert wb.evaluate(env, run, 2).returns.tolist() == wb.record(env, run, 2).returns.tolist() == [10, 10]
    assert_task_returns(run)


@pytest.mark.parametrize("name", ["custom", "episodic life", "early end"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_wrapped_members_report_the_tasks_return(name, mode):
    assert_task_returns(train_run(create_vector_env(PLAIN_ENVS[name], mode), n_envs=2))


@pytest.mark.parametrize("name", VECTOR_ENVS)
def test_vector_envs_report_the_tasks_return(name):
    assert_task_returns(train_run(VECTOR_ENVS[name], n_envs=2))


def test_training_keeps_the_wrappers_rewards_and_episodes():
    run = train_run(PLAIN_ENVS["episodic life"])
    assert (run.buffer[:4].reward.tolist(), run.buffer[:4].terminated.tolist()) == ([1] * 4, [False, True] * 2)
    assert set(run.history.episodes["length"]) == {4}
    assert run.watch().training_rewards.tolist() == [1] * 4


def test_statistics_around_a_custom_wrapper_make_it_part_of_the_task():
    assert_task_returns(train_run(lambda: wrappers.RecordEpisodeStatistics(ShapingWrapper(Counter(4)))), 100)


@pytest.mark.parametrize("wrap", [lambda env: env, ShapingWrapper])
def test_env_may_report_its_own_return(wrap):
    def report_return(env):
        env.info["episode"] = {"r": 77.0}

    assert_task_returns(train_run(lambda: wrap(Counter(4, hook=report_return))), 77)


def test_wrapper_that_scalarizes_rewards_defines_the_task():
    def create_env():
        return wrappers.TransformReward(Counter(4, hook=lambda env: setattr(env, "reward", np.ones(2))), np.sum)

    assert_task_returns(train_run(create_env), 8)


@pytest.mark.parametrize("create_env", [PLAIN_ENVS["NormalizeReward"], VECTOR_ENVS["both levels"]])
def test_open_episodes_return_survives_a_checkpoint(tmp_path, create_env):
    run = train_run(create_env, n_envs=2)
    run.save(tmp_path)
    loaded = wb.load(tmp_path, env=create_env)
    for each_run in (run, loaded):
        each_run.train(20, progress=False)
    assert_runs_equal(run, loaded)
    assert set(loaded.history.episodes["return"]) == {10}


def test_evaluation_env_from_a_function_gets_the_trained_statistics():
    def create_env():
        return wrappers.NormalizeObservation(Counter(5))

    run, observations = train_run(create_env), []
    run.agent.greedy = lambda obs, mask: observations.append(obs.item()) or np.zeros(1, int)
    run.evaluate(1, env=create_env)
    statistics = run.source.first.obs_rms
    assert observations == pytest.approx((np.arange(5) - statistics.mean) / np.sqrt(statistics.var), abs=1e-4)


def choose_first_cell(board):
    return int(np.flatnonzero(board == 0)[0])


class GameLog(gym.Wrapper):
    def __init__(self, env, games):
        super().__init__(env)
        self.games = games

    def reset(self, **arguments):
        self.boards = []
        return self.env.reset(**arguments)

    def step(self, action):
        result = self.env.step(action)
        self.boards.append(result[0].tobytes())
        if result[2]:
            self.games.append(tuple(self.boards))
        return result


@pytest.mark.parametrize(
    ("options", "minimum", "maximum"), [({}, 30, 40), ({"side": 1}, 30, 40), ({"opening_moves": 0}, 2, 2)]
)
def test_deterministic_players_get_varied_reproducible_openings(options, minimum, maximum):
    games = []

    def create_env():
        return GameLog(wb.GameEnv(wb.TicTacToe, choose_first_cell, **options), games)

    for _ in range(2):
        wb.evaluate(create_env, choose_first_cell, 40)
    assert minimum <= len(set(games)) <= maximum
    assert games[:40] == games[40:]
    games.clear()
    create_small_run("dqn", "tic-tac-toe").evaluate(40, env=create_env)
    assert len(set(games)) >= minimum
