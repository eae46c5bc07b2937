import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import workbench as wb
from tests.toys import Counter, Spy, create_small_run

BOX = spaces.Box(0, 1, (2,))
VALID_STEP = {"obs": np.zeros(2, np.float32), "reward": 1.0, "terminated": False, "truncated": False, "info": {}}


class ConstantEnv(gym.Env):
    """Returns `VALID_STEP` with `changes` from each step."""

    action_space = spaces.Discrete(3)

    def __init__(self, space=BOX, **changes):
        self.observation_space, self.result = space, tuple((VALID_STEP | changes).values())

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.result


class ConvertingCounter(Counter):
    """Passes each field through `convert` on odd steps, and leaves it as it is on even ones."""

    def __init__(self, convert, length=3):
        super().__init__(length)
        self.convert = convert

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        convert = self.convert if (reward + self.length) % 2 == 0 else lambda value: value
        return convert(obs.copy()), convert(reward), convert(terminated), convert(truncated), {"x": convert(obs.copy())}


CONVERSIONS = {
    "one element": lambda value: np.reshape(value, 1).astype(np.float64),
    "list": lambda value: np.reshape(value, 1).tolist(),
    "tensor": lambda value: torch.tensor(value, dtype=torch.float32, requires_grad=True),
    "bfloat16": lambda value: torch.tensor(value, dtype=torch.bfloat16),
}


def collect_steps(env, step_count, env_count=1):
    buffer, ctx = wb.ReplayBuffer(100, n_envs=env_count), wb.Context()
    wb.Collector(env, Spy(), buffer, steps_per_collect=step_count)(ctx)
    return buffer[:], ctx.history.episodes


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_each_representation_gives_the_same_transitions(conversion, mode):
    lengths = iter([3, 4])

    def create_env():
        return ConvertingCounter(CONVERSIONS[conversion], next(lengths))

    env = create_env if mode is None else SyncVectorEnv([create_env] * 2, autoreset_mode=mode)
    steps, episodes = collect_steps(env, 4, 2)
    assert steps.next_obs[steps.env == 1, 0].tolist() == steps.reward[steps.env == 1].tolist() == [1, 2, 3, 4]
    assert np.array_equal(steps.terminated, steps.reward == steps.env + 3)
    assert np.ravel(steps.info["x"].tolist()).tolist() == steps.reward.tolist()
    assert episodes["return"].tolist() == [6, 10]


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_evaluate_watch_and_record_convert_env_outputs(conversion):
    def create_env():
        return ConvertingCounter(CONVERSIONS[conversion])

    run = create_small_run("dqn", create_env)
    assert run.evaluate(3).returns.tolist() == wb.evaluate(create_env, run, 3).returns.tolist() == [6] * 3
    assert run.watch().rewards.tolist() == wb.record(create_env, run, 1).rewards.tolist() == [1, 2, 3]


class TensorVectorEnv(VectorEnv):
    num_envs, single_observation_space, single_action_space = 2, spaces.Dict(x=BOX), spaces.Discrete(3)
    action_space = spaces.MultiDiscrete([3, 3])
    reward = torch.tensor([[1.0], [2.0]], requires_grad=True)

    def reset(self, *, seed=None, options=None):
        return {"x": torch.zeros(2, 2)}, {}

    def step(self, action):
        info = {"height": torch.tensor([5, 6]), "weights": np.ones(3)}
        return {"x": torch.ones(2, 2, requires_grad=True)}, self.reward, torch.zeros(2), torch.ones(2).bool(), info

    def action_masks(self):
        return torch.tensor([[1, 0, 1], [1, 1, 0]])


def test_vector_env_may_return_tensors():
    env = TensorVectorEnv()
    steps, episodes = collect_steps(env, 1, 2)
    assert (steps.next_obs["x"].tolist(), steps.info["height"].tolist()) == ([[1, 1]] * 2, [5, 6])
    assert steps.info["acting_mask"].tolist() == [[True, False, True], [True, True, False]]
    assert episodes["return"].tolist() == [1, 2]
    env.reward = torch.ones(3)
    with pytest.raises(ValueError, match=r"reward must have one row for each of the 2 envs, got .* \(3,\)"):
        collect_steps(env, 1, 2)


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros(3)}, r"step\(\)'s obs has shape \(3,\), but its space has \(2,\)"),
        ({"obs": None}, r"obs must be numbers of shape \(2,\), got None"),
        ({"obs": ["1", "2"]}, "obs must be numbers"),
        ({"obs": [1, [2, 3]]}, "obs must be numbers"),
        ({"obs": np.ones(2, complex)}, "obs must be numbers.*complex"),
        ({"space": spaces.Box(0, 255, (2,), np.uint8), "obs": np.array([0, 300])}, "obs holds 300.*uint8"),
        ({"space": spaces.Discrete(3), "obs": 1.5}, "obs holds 1.5"),
        ({"space": spaces.Discrete(3, start=1), "obs": 0}, r"obs is 0, which is not in Discrete\(3, start=1\)"),
        ({"space": spaces.MultiDiscrete([2, 3]), "obs": [2, 0]}, r"obs is \[2, 0\]"),
        ({"space": spaces.MultiBinary(2), "obs": [-1, 0]}, r"obs is \[-1, 0\]"),
        ({"space": spaces.Dict(a=BOX), "obs": {"a": [0, 0], "b": 1}}, r"keys \['a'\], got the keys \['a', 'b'\]"),
        ({"space": spaces.Dict(a=BOX), "obs": {"a": [0]}}, r"obs\.a has shape \(1,\)"),
        ({"space": spaces.Tuple([BOX]), "obs": ([0, 0], 1)}, "expected a tuple of length 1, got tuple of length 2"),
        ({"reward": np.ones(2)}, r"reward must be one number, got ndarray of shape \(2,\)"),
        ({"reward": None}, "reward must be one number, got None"),
        ({"reward": "1"}, "reward must be one number, got str"),
        ({"terminated": 0.5}, "terminated must be one bool, got float: 0.5"),
        ({"truncated": "False"}, "truncated must be one bool"),
        ({"info": None}, "info must be a dict, got None"),
        ({"info": {"action_mask": [1, 0]}}, "has 2 entries, but there are 3 choices"),
        ({"info": {"action_mask": np.array([0, -np.inf, 0])}}, "must hold booleans, or 0 and 1"),
    ],
)
def test_invalid_field_raises_an_error_that_names_it(changes, message, is_vector):
    env = SyncVectorEnv([lambda: ConstantEnv(**changes)]) if is_vector else ConstantEnv(**changes)
    with pytest.raises((ValueError, TypeError), match=message):
        collect_steps(env, 1)


def test_values_outside_the_bounds_of_a_box_are_kept():
    assert collect_steps(ConstantEnv(obs=np.array([-5.0, 1e6])), 1)[0].next_obs.tolist() == [[-5, 1e6]]


def test_evaluation_rejects_a_non_finite_reward():
    with pytest.raises(wb.NonFiniteError, match="reward"):
        create_small_run("dqn", ConstantEnv(reward=np.nan)).evaluate(1)


@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: gym.wrappers.TimeLimit(env, 5), lambda env: SyncVectorEnv([lambda: env])]
)
@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("step", lambda action: (np.zeros(2), 0.0, False, {}), "terminated, truncated, info"),
        ("reset", lambda seed=None, options=None: np.zeros(2), r"must return \(obs, info\)"),
        ("reset", lambda: np.zeros(2), r"reset\(seed=None, options=None\) must return"),
    ],
)
def test_old_gym_api_raises_a_specific_error(wrap, method, replacement, message):
    env = ConstantEnv()
    replacement.__qualname__ = method
    setattr(env, method, replacement)
    with pytest.raises(TypeError, match=message):
        collect_steps(wrap(env), 1)


class MaskEnv(gym.Env):
    """Only action `state` is legal. The mask is given by `channel`."""

    action_space = spaces.Discrete(3)

    def __init__(self, channel):
        self.key = "action_mask" if channel == "obs" else "legal"
        self.observation_space = spaces.Dict({self.key: spaces.MultiBinary(3)})
        if channel == "method":
            self.action_masks = self.get_mask

    def get_mask(self):
        return [action == self.state for action in range(3)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return {self.key: self.get_mask()}, {}

    def step(self, action):
        assert action == self.state, "an illegal action was taken"
        self.state = (self.state + 1) % 3
        return {self.key: self.get_mask()}, 1.0, False, False, {}


@pytest.mark.parametrize("channel", ["method", "obs"])
@pytest.mark.parametrize("form", ["plain", "async", *AutoresetMode])
def test_masks_apply_to_actions_and_targets(channel, form):
    def create_env():
        return gym.wrappers.TimeLimit(MaskEnv(channel), 4)

    env = create_env
    if form != "plain":
        functions = [create_env] * 2
        env = (
            AsyncVectorEnv(functions, context="fork")
            if form == "async"
            else SyncVectorEnv(functions, True, "same", form)
        )
    run = create_small_run("dqn", env, n_envs=2)
    run.train(60, progress=False)
    steps, key = run.buffer[:], MaskEnv(channel).key
    assert np.array_equal(steps.info["acting_mask"], steps.obs[key])
    assert np.array_equal(steps.info["action_mask"], steps.next_obs[key])
    assert run.evaluate(3).returns.tolist() == [4] * 3
    demos = wb.record(create_env, run, 1)
    assert np.array_equal(demos.masks, demos.observations[key][:-1])
    run.close()


@pytest.mark.parametrize("stack", [1, 2])
def test_act_reads_the_mask_in_the_newest_observation(stack):
    run = create_small_run("ppo", lambda: MaskEnv("obs"), stack=stack)
    assert [run.act({"action_mask": row}) for row in np.eye(3)] == [0, 1, 2]
    assert run.act({"action_mask": [1, 1, 0]}, [0, 1, 1]) == 1


@pytest.mark.parametrize(
    "compute_reward",
    [lambda a, b, info: 0.0 if a[0] == b[0] else -1.0, lambda a, b, info: -float((a != b).any()), lambda *_: None],
)
def test_unbatched_compute_reward_is_rejected(compute_reward):
    run = create_small_run("dqn", "workbench/BitFlip-v0", hindsight=wb.Hindsight(compute_reward))
    with pytest.raises(ValueError, match="compute_reward must be batched"):
        run.train(40, progress=False)
