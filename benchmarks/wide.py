"""Training beyond small MLPs, at 1x and 10x the usual size, compared with a peer where one does the same work.

The envs take negligible time, so the timings measure the libraries.
"""

from functools import partial

import gymnasium as gym
import numpy as np
import race
from gymnasium import spaces

WARMUP = 400


class RandomObservationEnv(gym.Env):
    """Cycles through 307 random observations, in episodes of 100 steps."""

    action_space = spaces.Discrete(4)

    def __init__(self, space):
        self.observation_space, self.count = space, 0
        space.seed(0)
        self.observations = [space.sample() for _ in range(307)]

    def reset(self, *, seed=None, options=None):
        return self.observations[self.count % 307], {}

    def step(self, action):
        self.count += 1
        return self.observations[self.count % 307], float(action == self.count % 4), self.count % 100 == 0, False, {}


def create_vector_space(size):
    return spaces.Box(-1, 1, (size,))


def create_image_space(side):
    return spaces.Box(0, 255, (4, side, side), np.uint8)


def create_dict_space(count):
    return spaces.Dict({f"part{index}": create_vector_space(8) for index in range(count)})


def prepare_training(run, steps):
    run.train(WARMUP, progress=False)
    return lambda: run.train(steps, progress=False), steps


def prepare_workbench_dqn(space, hidden, batch, steps, device="cpu"):
    import workbench as wb

    options = {"double": False, "dueling": False, "epsilon": 0.05, "target_every": 25, "n_step": 1, "capacity": 2000}
    options |= {"hidden": hidden, "batch_size": batch, "steps_per_collect": 4, "warmup_steps": WARMUP}
    return prepare_training(wb.experiment("dqn", partial(RandomObservationEnv, space), device=device, **options), steps)


def prepare_peer_dqn(library, threads, space, hidden, batch, steps, device="cpu"):
    import torch

    torch.set_num_threads(threads)
    options = {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05, "target_update_interval": 100}
    options |= {"batch_size": batch, "train_freq": 4, "learning_starts": WARMUP, "buffer_size": 2000}
    policy = "MlpPolicy" if hidden else "CnnPolicy"
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else policy
    network = {"policy_kwargs": {"net_arch": list(hidden)}} if hidden else {}
    model = __import__(library).DQN(policy, RandomObservationEnv(space), seed=0, device=device, **network, **options)
    model.learn(WARMUP)
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def create_dqn_case(*work, sbx=False):
    peers = {
        f"sb3 {threads} thr.": partial(prepare_peer_dqn, "stable_baselines3", threads, *work) for threads in (1, 2)
    }
    return {"workbench": partial(prepare_workbench_dqn, *work), **peers} | (
        {"sbx": partial(prepare_peer_dqn, "sbx", 1, *work)} if sbx else {}
    )


def prepare_workbench_recurrent(units):
    import workbench as wb

    options = {"n_envs": 8, "steps_per_collect": 128, "batch_size": 256, "epochs": 4, "hidden": (64, 64)}
    return prepare_training(
        wb.experiment("ppo", partial(RandomObservationEnv, create_vector_space(8)), memory_size=2 * units, **options),
        1024,
    )


def prepare_peer_recurrent(threads, units):
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    network = {"lstm_hidden_size": units, "shared_lstm": True, "enable_critic_lstm": False, "net_arch": [64, 64]}
    env = make_vec_env(partial(RandomObservationEnv, create_vector_space(8)), 8)
    model = RecurrentPPO("MlpLstmPolicy", env, n_steps=128, batch_size=256, n_epochs=4, policy_kwargs=network)
    return lambda: model.learn(1024, reset_num_timesteps=False), 1024


def create_recurrent_case(units):
    peers = {f"sb3 {threads} thr.": partial(prepare_peer_recurrent, threads, units) for threads in (1, 2)}
    return {"workbench": partial(prepare_workbench_recurrent, units), **peers}


def prepare_workbench_evaluation(episodes):
    import workbench as wb

    run = wb.experiment("ppo", partial(RandomObservationEnv, create_vector_space(8)))
    return lambda: run.evaluate(episodes), 100 * episodes


def prepare_peer_evaluation(episodes):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    env = make_vec_env(partial(RandomObservationEnv, create_vector_space(8)), min(episodes, 32))
    model = PPO("MlpPolicy", env, device="cpu")
    return lambda: evaluate_policy(model, env, episodes), 100 * episodes


def prepare_cloning(episodes):
    import workbench as wb

    demos = wb.record(
        partial(RandomObservationEnv, create_vector_space(8)), lambda obs: int(obs[:4].argmax()), episodes
    )
    return lambda: wb.clone(demos, max_updates=500, patience=100), 500


def prepare_muzero(scale, work):
    import workbench as wb

    run = wb.experiment(
        "efficientzero",
        partial(RandomObservationEnv, create_vector_space(8)),
        batch_size=128 * scale,
        warmup_steps=3000,
    )
    run.train(3000, progress=False)
    learner = run.stages[1]

    def reanalyse(ctx):
        ids = np.arange(256 * scale)
        learner.buffer.update_info(ids, run.agent.targets(run.agent.search(learner.buffer.read(ids).obs, explore=True)))

    run.stages[:] = [learner if work == "update" else reanalyse]
    return run.iterate, learner.updates_per_collect if work == "update" else 256 * scale


def prepare_collate(library, count):
    from torch.utils.data import default_collate

    import workbench as wb

    observations = np.ones((count, 17), np.float32)
    records = [{"obs": obs, "action": 1, "reward": 0.5, "next_obs": obs, "done": False} for obs in observations]
    return partial(wb.collate if library == "workbench" else default_collate, records), count


CASES = {
    "image DQN, batch 32": create_dqn_case(create_image_space(84), (), 32, 20, sbx=True),
    "image DQN, batch 320": create_dqn_case(create_image_space(84), (), 320, 8),
    "dict DQN, 3 parts": create_dqn_case(create_dict_space(3), (64, 64), 64, 400),
    "dict DQN, 30 parts": create_dqn_case(create_dict_space(30), (64, 64), 64, 200),
    "wide DQN, 1024x1024": create_dqn_case(create_vector_space(64), (1024, 1024), 256, 20, sbx=True),
    **{f"recurrent PPO, {units} units": create_recurrent_case(units) for units in (32, 320)},
    **{
        f"evaluate {count} episodes": {
            "workbench": partial(prepare_workbench_evaluation, count),
            "sb3": partial(prepare_peer_evaluation, count),
        }
        for count in (10, 100)
    },
    **{
        f"collate {count} records": {
            library: partial(prepare_collate, library, count) for library in ("workbench", "torch")
        }
        for count in (256, 2560)
    },
    **{f"clone {100 * count:,} steps": {"workbench": partial(prepare_cloning, count)} for count in (50, 500)},
    **{
        f"MuZero update, batch {128 * scale}": {"workbench": partial(prepare_muzero, scale, "update")}
        for scale in (1, 10)
    },
    **{f"reanalyse {256 * scale} steps": {"workbench": partial(prepare_muzero, scale, "search")} for scale in (1, 10)},
}

if __name__ == "__main__":
    race.main(__file__, CASES, {}, "Microseconds an env step, a record or an update", rounds=3, seconds=0.4)
