"""Replay operations, compared with Stable-Baselines3, cpprb and Tianshou."""

from functools import partial

import numpy as np
import race

BATCH, EPISODE, ADDS = 256, 1000, 2000
RNG = np.random.default_rng(0)
FIELDS = {
    "vector": {"obs": (17,)},
    "dict": {"position": (8,), "velocity": (9,), "touch": (4, 4)},
    "goal": {"observation": (10,), "achieved_goal": (3,), "desired_goal": (3,)},
    "image": {"obs": (84, 84)},
}


class Data:
    """`steps` steps in time order, in episodes of equal length. `obs[t + 1]` follows `obs[t]`."""

    def __init__(self, kind="vector", steps=500_000, n_envs=1):
        self.kind, self.steps, self.n_envs, self.shapes = kind, steps, n_envs, FIELDS[kind]
        self.stack, self.batch = (4, 32) if kind == "image" else (1, BATCH)
        self.dtype = np.uint8 if kind == "image" else np.float32
        sample = (
            partial(RNG.integers, 256, dtype=np.uint8) if kind == "image" else partial(RNG.random, dtype=np.float32)
        )
        self.parts = {name: sample(size=(steps + n_envs, *shape)) for name, shape in self.shapes.items()}
        self.action, self.reward = RNG.random((steps, 6), np.float32), RNG.random(steps, np.float32)
        length = 50 if kind == "goal" else EPISODE
        self.done = np.arange(steps) // n_envs % length == length - 1
        self.errors = RNG.random(self.batch, np.float32)

    def obs(self, index):
        parts = {name: part[index] for name, part in self.parts.items()}
        return parts.get("obs", parts)

    def rows(self, env_axis):
        """The arguments of the first adds: obs, action, reward, next_obs, done."""
        n = self.n_envs
        for index in range(0, ADDS * n, n):
            current, following = (
                (slice(index, index + n), slice(index + n, index + 2 * n)) if env_axis else (index, index + 1)
            )
            reward, done = (
                (self.reward[current], self.done[current])
                if env_axis
                else (self.reward.item(index), self.done.item(index))
            )
            yield self.obs(current), self.action[current], reward, self.obs(following), done


def compute_goal_reward(achieved, desired, info):
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def create_add_loop(add, rows):
    def work():
        for row in rows:
            add(*row)

    return work, len(rows)


def prepare_workbench(operation, **options):
    import workbench as wb

    data = Data(**options)
    buffer_class = wb.PrioritizedReplayBuffer if operation == "prioritised" else wb.ReplayBuffer
    buffer, n = buffer_class(data.steps, stack=data.stack, n_envs=data.n_envs, seed=0), data.n_envs
    fields = {
        "obs": data.obs(slice(-n)),
        "action": data.action,
        "reward": data.reward,
        "next_obs": data.obs(slice(n, None)),
    }
    ends = {"terminated": 0 * data.done, "truncated": data.done, "env": np.arange(data.steps) % n}
    buffer.extend(fields | ends)
    hindsight = wb.Hindsight(compute_goal_reward)
    if operation == "add":
        return create_add_loop(buffer.add, list(data.rows(n > 1)))
    return {
        "sample": lambda: buffer.sample(data.batch),
        "n-step": lambda: buffer.sample(data.batch, n_step=3),
        "prioritised": lambda: buffer.update_priorities(buffer.sample(data.batch).id, data.errors),
        "hindsight": lambda: buffer.sample(data.batch, hindsight=hindsight),
    }[operation], 1


def prepare_sb3(operation, **options):
    from gymnasium import spaces
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common import buffers

    class GoalEnv:
        def env_method(self, name, *arguments, indices):
            return [compute_goal_reward(*arguments)]

    data = Data(**options)
    if data.stack > 1:  # it stores whole stacks
        data.parts = {"obs": np.broadcast_to(data.parts["obs"][:, None], (data.steps + 1, data.stack, 84, 84))}
    boxes = {name: spaces.Box(0, 255, part.shape[1:], data.dtype) for name, part in data.parts.items()}
    constructor_arguments = (data.steps, boxes.get("obs") or spaces.Dict(boxes), spaces.Box(0, 1, (6,)))
    buffer_class = {"n-step": buffers.NStepReplayBuffer, "hindsight": partial(HerReplayBuffer, env=GoalEnv())}.get(
        operation, buffers.ReplayBuffer if "obs" in boxes else buffers.DictReplayBuffer
    )
    buffer, infos = buffer_class(*constructor_arguments, device="cpu", n_envs=data.n_envs), [{}] * data.n_envs
    if operation == "hindsight":
        for index in range(data.steps):
            current = slice(index, index + 1)
            buffer.add(
                data.obs(current),
                data.obs(slice(index + 1, index + 2)),
                data.action[current],
                data.reward[current],
                data.done[current],
                infos,
            )
    else:
        for name, part in data.parts.items():
            for stored in (buffer.observations, buffer.next_observations):
                stored = stored if name == "obs" else stored[name]
                stored[:] = part[: data.steps].reshape(stored.shape)
        for stored, values in ((buffer.actions, data.action), (buffer.rewards, data.reward), (buffer.dones, data.done)):
            stored[:] = values.reshape(stored.shape)
        buffer.timeouts[:], buffer.full = 0, True
    if operation == "add":
        return create_add_loop(
            buffer.add,
            [(obs, following, action, reward, done, infos) for obs, action, reward, following, done in data.rows(True)],
        )
    return lambda: buffer.sample(data.batch), 1


def prepare_cpprb(operation, **options):
    import cpprb

    data = Data(**options)
    if data.stack > 1:  # whole stacks: its compressed layout samples more slowly
        data.parts = {"obs": np.broadcast_to(data.parts["obs"][:, None], (data.steps + 1, data.stack, 84, 84))}
    layout = {"act": {"shape": 6}, "rew": {}, "done": {}}
    for name, part in data.parts.items():
        layout[name] = layout[f"next_{name}"] = {"shape": part.shape[1:], "dtype": data.dtype}
    buffer = (cpprb.PrioritizedReplayBuffer if operation == "prioritised" else cpprb.ReplayBuffer)(data.steps, layout)

    def to_fields(obs, action, reward, following, done):
        obs, following = ({"obs": x} if isinstance(x, np.ndarray) else x for x in (obs, following))
        return {
            **obs,
            **{f"next_{name}": part for name, part in following.items()},
            "act": action,
            "rew": reward,
            "done": done,
        }

    n = data.n_envs
    buffer.add(**to_fields(data.obs(slice(-n)), data.action, data.reward, data.obs(slice(n, None)), data.done))
    if operation == "add":
        return create_add_loop(lambda row: buffer.add(**row), [(to_fields(*row),) for row in data.rows(n > 1)])
    if operation == "prioritised":
        return lambda: buffer.update_priorities(buffer.sample(data.batch)["indexes"], data.errors), 1
    return lambda: buffer.sample(data.batch), 1


def prepare_tianshou(operation, **options):
    from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer, VectorReplayBuffer

    data = Data(**options)
    n = data.n_envs

    def batch(obs, action, reward, following, done):
        return Batch(
            obs=obs, act=action, rew=reward, obs_next=following, terminated=done & False, truncated=done, done=done
        )

    if operation == "add":
        buffer = ReplayBuffer(data.steps) if n == 1 else VectorReplayBuffer(data.steps, n)
        return create_add_loop(buffer.add, [(batch(*row),) for row in data.rows(n > 1)])
    shape = {"stack_num": data.stack, "ignore_obs_next": data.stack > 1}
    buffer = (
        PrioritizedReplayBuffer(data.steps, 0.6, 0.4)
        if operation == "prioritised"
        else ReplayBuffer(data.steps, **shape)
    )
    buffer.set_batch(batch(data.obs(slice(-n)), data.action, data.reward, data.obs(slice(n, None)), data.done))
    buffer._size = data.steps
    if operation == "prioritised":
        buffer.init_weight(np.arange(data.steps))
        return lambda: buffer.update_weight(buffer.sample(data.batch)[1], data.errors), 1
    return lambda: buffer.sample(data.batch), 1


def create_case(operation, peers=(prepare_sb3, prepare_cpprb, prepare_tianshou), **options):
    libraries = (prepare_workbench, *peers)
    return {prepare.__name__.removeprefix("prepare_"): partial(prepare, operation, **options) for prepare in libraries}


CASES = {
    "add": create_case("add"),
    "sample": create_case("sample"),
    "n-step": create_case("n-step", [prepare_sb3]),
    "prioritised": create_case("prioritised", [prepare_cpprb, prepare_tianshou]),
    "hindsight": create_case("hindsight", [prepare_sb3], kind="goal", steps=50_000),
    "dict add": create_case("add", kind="dict"),
    "dict sample": create_case("sample", kind="dict"),
    "image add": create_case("add", kind="image", steps=20_000),
    "image sample": create_case("sample", kind="image", steps=20_000),
    "16 envs add": create_case("add", n_envs=16),
    "16 envs sample": create_case("sample", n_envs=16),
    "16 envs n-step": create_case("n-step", [prepare_sb3], n_envs=16),
    "1,000 steps sample": create_case("sample", steps=1000),
    "10M steps sample": create_case("sample", steps=10_000_000),
    "10M steps prioritised": create_case("prioritised", [prepare_cpprb, prepare_tianshou], steps=10_000_000),
}
TARGETS = {"add": "1x", "sample": "3x", "n-step": "4x", "prioritised": "2.5x", "hindsight": "3x"}

if __name__ == "__main__":
    race.main(__file__, CASES, TARGETS, "Microseconds a call", rounds=9, seconds=0.1)
