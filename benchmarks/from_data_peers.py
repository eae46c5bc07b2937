"""The peers' side of from_data.py, which runs it in their environments. The last line of output is JSON."""

import json
import sys
import time

import gymnasium as gym
import numpy as np
import torch


def evaluate_policy(env_id, select_action):
    env, total = gym.make(env_id), 0.0
    for seed in range(10):
        obs, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(select_action(obs))
            total, is_over = total + float(reward), terminated or truncated
    return total / 10


def train_d3rlpy(steps, updates, hidden=(256, 256), env=None, seed=0):
    """IQL with d3rlpy's defaults and standardised observations, without `fit`'s logging."""
    import d3rlpy

    d3rlpy.seed(seed)
    arrays = (steps[name].astype(np.float32) for name in ("obs", "action", "reward", "terminated"))
    dataset = d3rlpy.dataset.MDPDataset(
        *arrays, timeouts=(steps["truncated"] & ~steps["terminated"]).astype(np.float32)
    )
    encoder = d3rlpy.models.VectorEncoderFactory(list(hidden))
    algorithm = d3rlpy.algos.IQLConfig(
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(steps["obs"].mean(0), steps["obs"].std(0)),
        **{f"{name}_encoder_factory": encoder for name in ("actor", "critic", "value")},
    ).create(device="cpu:0")
    algorithm.build_with_dataset(dataset)
    for count in (10, updates):  # the first pass is a warm-up
        start_time = time.process_time()
        for _ in range(count):
            algorithm.update(dataset.sample_transition_batch(256))
    rate = updates / (time.process_time() - start_time)
    return {"rate": rate, "return": env and evaluate_policy(env, lambda obs: algorithm.predict(obs[None])[0])}


def train_imitation(steps, env, seed, goal, timeout):
    """GAIL with the settings of imitation's tutorial, until the return reaches `goal` or `timeout` seconds pass."""
    from imitation.algorithms.adversarial.gail import GAIL
    from imitation.data.types import Transitions
    from imitation.rewards.reward_nets import BasicRewardNet
    from imitation.util import logger
    from imitation.util.networks import RunningNorm
    from imitation.util.util import make_vec_env
    from stable_baselines3 import PPO

    envs = make_vec_env(env, rng=np.random.default_rng(seed), n_envs=8)
    agent = PPO("MlpPolicy", envs, batch_size=64, learning_rate=4e-4, gamma=0.95, n_epochs=5, seed=seed, device="cpu")
    infos = np.array([{}] * len(steps["obs"]))
    trainer = GAIL(
        demonstrations=Transitions(steps["obs"], steps["action"], infos, steps["next_obs"], steps["terminated"]),
        demo_batch_size=min(1024, len(infos)),
        gen_replay_buffer_capacity=512,
        n_disc_updates_per_round=8,
        venv=envs,
        gen_algo=agent,
        reward_net=BasicRewardNet(envs.observation_space, envs.action_space, normalize_input_layer=RunningNorm),
        allow_variable_horizon=True,
        custom_logger=logger.configure(format_strs=[]),
    )
    seconds, score = 0.0, -np.inf
    while score < goal and seconds < timeout:
        start_time = time.process_time()
        trainer.train(trainer.gen_train_timesteps)
        seconds += time.process_time() - start_time
        score = evaluate_policy(env, lambda obs: agent.predict(obs, deterministic=True)[0])
    return {"return": score, "steps": agent.num_timesteps, "seconds": seconds}


if __name__ == "__main__":
    library, path, options = sys.argv[1:]
    torch.set_num_threads(1)
    train = {"d3rlpy": train_d3rlpy, "imitation": train_imitation}[library]
    print(json.dumps(train(dict(np.load(path)), **json.loads(options))))
