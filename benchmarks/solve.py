"""Seconds to solve a task, compared with Stable-Baselines3 and SBX, each run in a new process.

workbench uses its presets, and the peers the RL Zoo's settings (PPO without its decay). Times include creating and
training the agent, and exclude imports and evaluations: 20 greedy episodes, the same for all libraries.
"""

import argparse
import math
import statistics
import subprocess
import time

import gymnasium as gym
import numpy as np
import race

ZOO_DQN = {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
ZOO_DQN |= {"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
ZOO_DQN |= {"exploration_fraction": 0.08, "exploration_final_eps": 0.04, "policy_kwargs": {"net_arch": [256, 256]}}
ZOO_PPO = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20, "learning_rate": 1e-3}
MAX_STEPS = 100_000  # twice the Zoo's budget for DQN, so its exploration_fraction is halved
TASKS = {
    "dqn": ("CartPole-v1", 475, 1024, ZOO_DQN, "2x"),
    "ppo": ("CartPole-v1", 475, 1024, ZOO_PPO, "2x"),
    "sac": ("Pendulum-v1", -200, 500, {"learning_rate": 1e-3}, "3x"),
}


class SolveTimer:
    def __init__(self, env, goal, every):
        self.envs, self.goal, self.every = gym.make_vec(env, 20, "sync"), goal, every
        self.checks, self.steps, self.seconds, self.start_time = 0, 0, math.inf, time.perf_counter()

    def is_solved(self, steps, policy):
        if steps // self.every > self.checks:
            stop_time, self.checks, self.steps = time.perf_counter(), steps // self.every, steps
            if self.evaluate_policy(policy) >= self.goal:
                self.seconds = stop_time - self.start_time
            self.start_time += time.perf_counter() - stop_time
        return self.seconds < math.inf

    def evaluate_policy(self, policy):
        obs, returns, is_active = self.envs.reset(seed=10_000 + 20 * self.checks)[0], np.zeros(20), np.ones(20, bool)
        while is_active.any():
            obs, reward, terminated, truncated, _ = self.envs.step(policy(obs))
            returns += reward * is_active
            is_active &= ~(terminated | truncated)
        return returns.mean()


def train_workbench(algorithm, seed):
    from workbench import experiment

    timer = SolveTimer(*TASKS[algorithm][:3])
    run = experiment(algorithm, TASKS[algorithm][0], seed=seed)
    while not timer.is_solved(run.steps, run.agent.greedy) and run.steps < MAX_STEPS:
        run.train(timer.every, progress=False)
    return timer


def train_peer(library, algorithm, seed):
    import torch
    from stable_baselines3.common.callbacks import ConvertCallback
    from stable_baselines3.common.env_util import make_vec_env

    model_class = getattr(__import__("sbx" if library == "sbx" else "stable_baselines3"), algorithm.upper())
    env, goal, every, options, _ = TASKS[algorithm]
    torch.set_num_threads(1 if algorithm == "ppo" else 2)  # the faster, for these widths
    torch.optim.Adam([torch.zeros(1)])  # its first use imports much of torch
    timer = SolveTimer(env, goal, every)
    model = model_class(
        "MlpPolicy", make_vec_env(env, 8 if algorithm == "ppo" else 1), seed=seed, device="cpu", **options
    )

    def should_continue(*_):
        return not timer.is_solved(model.num_timesteps - 1, lambda obs: model.predict(obs, deterministic=True)[0])

    model.learn(MAX_STEPS, ConvertCallback(should_continue))
    return timer


def run_in_subprocess(peers, library, algorithm, seed):
    command = [race.get_python_path(library, peers), __file__, algorithm, "--serve", library, str(seed)]
    return tuple(map(float, subprocess.check_output(command, text=True).split()[-2:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(TASKS))
    parser.add_argument("--first-seed", type=int, default=0)
    race.add_options(parser)
    arguments = parser.parse_args()
    for algorithm in arguments.algorithms:
        if arguments.serve:
            library, seed = arguments.serve[0], int(arguments.serve[1])
            timer = train_workbench(algorithm, seed) if library == "workbench" else train_peer(library, algorithm, seed)
            print(timer.seconds, timer.steps)
            break
        medians = {}
        for library in ("workbench", "sb3", "sbx"):
            seeds = range(arguments.first_seed, arguments.first_seed + 5)
            seconds, steps = zip(
                *(run_in_subprocess(arguments.peers, library, algorithm, s) for s in seeds), strict=True
            )
            medians[library] = statistics.median(seconds)
            per_seed = ", ".join(f"{duration:.1f}" for duration in seconds)
            print(
                f"  {library:10} {medians[library]:5.2f} s at {statistics.median(steps):6,.0f} steps ({per_seed})",
                flush=True,
            )
        ratio = min(medians["sb3"], medians["sbx"]) / medians["workbench"]
        print(f"{algorithm} on {TASKS[algorithm][0]}: {ratio:.1f}x the faster peer, target {TASKS[algorithm][4]}")
