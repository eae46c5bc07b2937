"""The runs whose checkpoints are in `version-1/` (from release 0.3.0) and `version-2/`. Those must never change.

`python -m tests.released.scenarios DIRECTORY [NAME ...]` writes such a set with the installed release.
"""

import json
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb

SAVED_STEPS, RESUMED_STEPS = 70, 32


class CodesEnv(gym.Env):
    """Observes the codes 0 to 10 in spaces that are declared from 0 to 255, as MiniGrid does."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (5, 5, 2), np.uint8),
        vector=spaces.Box(0, 255, (3,), np.uint8),
        position=spaces.Box(0, 255, (2,), np.float32),
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        return self.sample_observation(), float(action == 1), bool(self.np_random.random() < 0.2), False, {}

    def sample_observation(self):
        return {
            key: self.np_random.integers(11, size=space.shape).astype(space.dtype)
            for key, space in self.observation_space.items()
        }


class CountingStage:
    def __init__(self):
        self.call_count, self.rng, self.samples = 0, np.random.default_rng(5), []

    def __call__(self, ctx):
        self.call_count += 1
        self.samples = [*self.samples[-2:], float(self.rng.random())]
        ctx.log(call_count=self.call_count, sample_sum=sum(self.samples))


class CustomNetwork(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.1), nn.ReLU(), nn.Linear(6, 2))


def compute_scaled_loss(agent, batch, coef):
    loss, metrics = wb.dqn_loss(agent, batch)
    return coef * loss, metrics


def create_normalized_env():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))


def create_vector_env():
    return gym.make_vec("CartPole-v1", 2, "sync")


def record_random_episodes(env):
    space = (gym.make(env) if isinstance(env, str) else env()).action_space
    space.seed(0)
    return wb.record(env, lambda obs: space.sample(), episodes=2, seed=0)


def clone_random_policy(env, **options):
    return wb.clone(record_random_episodes(env), hidden=(4,), max_updates=5, seed=0, **options)


def create_run(algorithm, env, **settings):
    defaults = {"hidden": (4,), "batch_size": 8, "n_envs": 2, "eval_every": None}
    if algorithm == "ppo":
        defaults |= {"steps_per_collect": 8, "epochs": 2}
    else:
        defaults |= {"steps_per_collect": 2, "updates_per_collect": 1, "capacity": 128, "warmup_steps": 20}
    if "zero" in algorithm:
        defaults |= {"simulations": 4} | ({} if algorithm == "alphazero" else {"latent_size": 4, "bins": 11})
    return wb.experiment(algorithm, env, **defaults | settings)


def create_run_with_stage():
    run = create_run("dqn", "CartPole-v1")
    run.stages.append(CountingStage())
    return run


def create_assembled_run():
    env = gym.make("CartPole-v1")
    agent = wb.DQN(env.observation_space, env.action_space, hidden=(4,), seed=0)
    buffer = wb.DequeBuffer(64, seed=0)
    collector = wb.Collector(env, agent, buffer, steps_per_collect=4, seed=0)
    return wb.Run(agent, [collector, wb.OffPolicyLearner(agent, buffer, batch_size=8, updates_per_collect=1)])


def create_cloning_run(algorithm, env):
    settings = {"demos": record_random_episodes(env), "policy": clone_random_policy(env), "bc_steps": 200}
    settings |= {"bc_samples_per_update": 8} | ({} if algorithm == "ppo" else {"critic_head_start": 5})
    return create_run(algorithm, env, **settings)


CUSTOM_PARTS = {"network": CustomNetwork, "loss": partial(compute_scaled_loss, coef=0.5)}
RUN_FACTORIES = {
    "dqn": partial(create_run, "dqn", "CartPole-v1", prioritized=True, stack=2, persistence=3, eval_every=40),
    "sac": partial(create_run, "sac", "Pendulum-v1", normalize=True, lr=wb.Linear(1e-2, 1e-4, 300)),
    "td3": partial(create_run, "td3", "Pendulum-v1"),
    "ppo": partial(create_run, "ppo", "CartPole-v1"),
    "ppo-continuous": partial(create_run, "ppo", "Pendulum-v1"),
    "alphazero": partial(create_run, "alphazero", "tic-tac-toe"),
    "muzero": partial(create_run, "muzero", "CartPole-v1"),
    "muzero-game": partial(create_run, "muzero", "tic-tac-toe"),
    "efficientzero": partial(create_run, "efficientzero", "CartPole-v1"),
    "sampled-efficientzero": partial(create_run, "sampled-efficientzero", "Pendulum-v1"),
    "gumbel-muzero": partial(create_run, "gumbel-muzero", "CartPole-v1"),
    "hindsight": partial(create_run, "sac", "workbench/Maze-v0", hindsight=True),
    "recurrent": partial(create_run, "ppo", "workbench/TMaze-v0", memory_size=4, sequence_length=4),
    "cloning-ppo": partial(create_cloning_run, "ppo", "CartPole-v1"),
    "cloning-sac": partial(create_cloning_run, "sac", "Pendulum-v1"),
    "codes": partial(create_run, "ppo", CodesEnv),
    "custom-parts": partial(create_run, "dqn", "CartPole-v1", **CUSTOM_PARTS),
    "normalized-env": partial(create_run, "dqn", create_normalized_env),
    "vector-env": partial(create_run, "dqn", create_vector_env),
    "custom-stage": create_run_with_stage,
    "assembled": create_assembled_run,
}
LOAD_ARGUMENTS = {
    "codes": {"env": CodesEnv},
    "custom-parts": CUSTOM_PARTS,
    "normalized-env": {"env": create_normalized_env},
    "vector-env": {"env": create_vector_env},
}
RESTORE_ONLY = ("custom-stage", "assembled")
POLICY_FACTORIES = {
    "codes": partial(clone_random_policy, CodesEnv),
    "recurrent": partial(clone_random_policy, "workbench/TMaze-v0", memory_size=4, sequence_length=4),
}
POLICY_ENVS = {"codes": CodesEnv, "recurrent": "workbench/TMaze-v0"}


def get_outputs(run, env=None):
    """The Q-values, probabilities and values along the first steps of one greedy episode."""
    readings = run.watch(env=env, max_steps=3).readings
    return np.nan_to_num(np.concatenate([reading.values.ravel() for reading in readings])).tolist()


def resume_training(run):
    """Train for `RESUMED_STEPS`, and return the values that depend on every part of the saved state."""
    run.train(RESUMED_STEPS, progress=False)
    with torch.no_grad():
        norms = [float(parameter.norm()) for parameter in run.agent.parameters()]
    return {
        "steps": run.steps,
        "losses": run.history.updates["loss"].tolist(),
        "returns": run.history.episodes["return"].tolist() if len(run.history.episodes) else [],
        "logs": run.history.logs.to_numpy(float).ravel().tolist(),
        "parameter_norms": norms,
    }


def write_fixtures(output_directory, names):
    expected = {}
    for name in (name for name in RUN_FACTORIES if not names or name in names):
        run = RUN_FACTORIES[name]()
        run.train(SAVED_STEPS, progress=False)
        run.save(output_directory / name)
        expected[name] = {"outputs": get_outputs(run), "resumed": resume_training(run)}
    for name in (name for name in POLICY_FACTORIES if not names or f"{name}.policy" in names):
        policy = POLICY_FACTORIES[name]()
        policy.save(output_directory / f"{name}.policy")
        expected[f"{name}.policy"] = {"outputs": get_outputs(wb.Run(policy, []), POLICY_ENVS[name])}
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items()]
    (output_directory / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]), sys.argv[2:])
