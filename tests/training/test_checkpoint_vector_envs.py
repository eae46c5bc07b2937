"""Several envs resume exactly, after a number of steps that does not depend on the steps trained."""

import random
from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, VectorEnv

import workbench as wb
from tests.toys import Masked
from workbench.envs.source import EnvSource
from workbench.envs.stepping import EnvList, Vectorised

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests", "ignore:.*use of fork")
SAVED_STEPS = 300


class AliasingEnv(VectorEnv):
    """Has an array view, a tensor, three other kinds of generator, and a counter that no reset clears."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    num_envs, single_observation_space, single_action_space = 3, spaces.Box(-1e9, 1e9, (1,)), spaces.Discrete(2)
    total_steps = 0

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros((3, 2))
        self.position, self.numpy_rng, self.python_rng = (
            self.state[:, :1],
            np.random.RandomState(seed),
            random.Random(seed),
        )
        self.torch_rng, self.offset = torch.Generator().manual_seed(seed), torch.zeros(3, 1)
        return self.position, {}

    def step(self, action):
        self.total_steps += 1
        self.state += self.numpy_rng.randn(3, 2) + self.python_rng.random()
        self.offset += torch.rand(3, 1, generator=self.torch_rng)
        return (
            self.position + self.offset.numpy(),
            np.full(3, self.total_steps),
            np.zeros(3, bool),
            np.zeros(3, bool),
            {},
        )


SIMULATORS = {}


class HandleEnv(AliasingEnv):
    """Keeps a part of its state outside its attributes, as a client of a simulator does."""

    def reset(self, *, seed=None, options=None):
        SIMULATORS[id(self)] = count()
        return super().reset(seed=seed)

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + next(SIMULATORS[id(self)]), *rest


def create_wrapped_env():
    env = wrappers.vector.RecordEpisodeStatistics(wrappers.vector.FlattenObservation(gym.make_vec("CartPole-v1", 3)))
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env))


def create_members(mode, vectorization="sync", env_id="CartPole-v1", **options):
    arguments = {"autoreset_mode": mode} | ({"context": "fork"} if vectorization == "async" else {})
    member_wrappers = [wrappers.RecordEpisodeStatistics, wrappers.NormalizeObservation, wrappers.NormalizeReward]
    return gym.make_vec(env_id, 3, vectorization, arguments, member_wrappers, **options)


class SeededPolicy:
    def __init__(self, space):
        self.space, self.rng = space, np.random.default_rng(0)

    def explore(self, obs, mask):
        if isinstance(self.space, spaces.Box):
            return self.rng.normal(size=(len(obs), *self.space.shape)).astype(np.float32)
        return (self.rng.random((len(obs), self.space.n)) * (1 if mask is None else mask)).argmax(1)


def create_run(create_env, env_count=3):
    env = create_env() if callable(create_env) else create_env
    policy = SeededPolicy(EnvSource.of(env).spaces[1])
    return wb.Run(policy, [wb.Collector(env, policy, wb.ReplayBuffer(60 * env_count, n_envs=env_count), seed=1)])


def assert_resumes_exactly(create_env, directory, monkeypatch, env_count=3):
    """Returns the number of steps of all envs that the restore took."""
    run, loaded, steps = create_run(create_env, env_count), create_run(create_env, env_count), []
    run.iterate(SAVED_STEPS)
    while not run.buffer[-env_count:].terminated.any() and run.ctx.iteration < SAVED_STEPS + 30:
        run.iterate()  # so that a reset is pending in next-step mode
    run.save(directory)
    with monkeypatch.context() as patch:
        for envs_class in (Vectorised, EnvList):

            def count_step(envs, action, step=envs_class.step):
                steps.extend([action] * (envs.count == env_count))
                return step(envs, action)

            patch.setattr(envs_class, "step", count_step)
        loaded.restore(directory)
    batches = []
    for resumed in (run, loaded):
        resumed.iterate(60)
        batches.append(resumed.buffer.read(resumed.buffer.ids))
        if "episode" in batches[-1].get("info", ()):
            del batches[-1].info.episode["t"]
        resumed.close()
    assert batches[0] == batches[1]
    assert run.history.episodes.equals(loaded.history.episodes)
    return len(steps)


ENVS = {
    "aliases": AliasingEnv,
    "vector wrappers": create_wrapped_env,
    "masks": lambda: gym.vector.SyncVectorEnv([Masked] * 3),
    **{mode.name: partial(create_members, mode) for mode in AutoresetMode},
    "async": partial(create_members, AutoresetMode.NEXT_STEP, "async"),
}


@pytest.mark.parametrize("name", ENVS)
def test_state_in_attributes_is_restored_after_only_the_trial_steps(name, tmp_path, monkeypatch):
    assert assert_resumes_exactly(ENVS[name], tmp_path, monkeypatch) == 224


def test_an_id_with_a_vector_entry_point_is_restored_from_its_snapshot(tmp_path, monkeypatch):
    assert assert_resumes_exactly("CartPole-v1", tmp_path, monkeypatch, 32) == 224


@pytest.mark.parametrize(("mode", "vectorization"), [("NextStep", "async"), ("SameStep", "sync")])
def test_members_with_a_physics_engine_replay_only_their_open_episodes(mode, vectorization, tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    create_env = partial(create_members, AutoresetMode(mode), vectorization, "InvertedPendulum-v5")
    assert assert_resumes_exactly(create_env, tmp_path, monkeypatch) == 0


@pytest.mark.parametrize("env_id", ["CartPole-v1", "InvertedPendulum-v5"])
def test_single_envs_with_normalizing_wrappers_do_not_replay_every_step(env_id, tmp_path, monkeypatch):
    pytest.importorskip("mujoco")

    def create_env():
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(gym.make(env_id)))

    assert assert_resumes_exactly(partial(EnvSource, create_env), tmp_path, monkeypatch) < SAVED_STEPS


def test_state_outside_the_attributes_is_detected_and_replayed(tmp_path, monkeypatch):
    assert assert_resumes_exactly(HandleEnv, tmp_path, monkeypatch) > SAVED_STEPS


def test_a_restored_run_saves_and_restores_again_with_changed_dynamics(tmp_path):
    run = create_run(ENVS["NEXT_STEP"])
    run.iterate(SAVED_STEPS)
    run.source.first.set_attr("gravity", [1.0, 2.0, 3.0])
    run.iterate(5)
    run.save(tmp_path)
    run.iterate(60)
    expected = run.buffer[:].obs
    for _ in range(2):
        run.restore(tmp_path)
        run.save(tmp_path, overwrite=True)
    run.iterate(60)
    assert np.array_equal(run.buffer[:].obs, expected)
