"""Offline RL, GAIL, exploration bonuses and flow cloning. Seeds from 0 were not used for tuning, which used 100 and up.

Without arguments it runs the cases that take under a minute each. The Hopper cases first record their datasets (see
hopper_data.py), and the peers' cases need the environments `d3rlpy` and `imitation`. Seconds are CPU time.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import hopper_data
import numpy as np

import workbench as wb

HOPPER, OBSTACLE = hopper_data.ENV, "workbench/Obstacle-v0"
GAIL_SETTINGS = {
    "CartPole-v1": ("ppo", 2048, 60_000, {}),
    "Pendulum-v1": ("sac", 500, 10_000, {}),
    HOPPER: ("sac", 5000, 200_000, {"n_envs": 4, "updates_per_collect": 2, "n_step": 4, "normalize": True}),
}
"""The algorithm, the steps between evaluations, the budget and the other settings."""


def format_values(values, digits=0):
    return " ".join(f"{value:.{digits}f}" for value in values)


def create_random_policy(env, seed, expert_probability=0.0):
    space, rng = gym.make(env).action_space, np.random.default_rng(seed)
    space.seed(seed)
    expert = wb.scripted_expert(env) if expert_probability else None
    return lambda obs: expert(obs) if rng.random() < expert_probability else space.sample()


def run_peer(arguments, library, demos=None, **options):
    """The result of the function `library` in from_data_peers.py."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "steps.npz")
        np.savez(path, **demos.transitions())
        script = Path(__file__).with_name("from_data_peers.py")
        command = [arguments.peers / library / "bin/python", script, library, path, json.dumps(options)]
        output = subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def compare_offline(arguments, env, dataset, algorithms, updates, **settings):
    print(f"{env}, {dataset.steps:,} steps with mean return {dataset.returns.mean():.0f}, {updates:,} updates")
    clones = (wb.clone(dataset, seed, env=env, max_updates=min(updates, 6000)) for seed in arguments.seeds)
    print(f"    clone  {format_values(wb.evaluate(env, clone).mean for clone in clones)}", flush=True)
    for algorithm in algorithms:
        returns = []
        for seed in arguments.seeds:
            run = wb.experiment(algorithm, env, dataset=dataset, seed=seed, **settings)
            run.train(updates, progress=False)
            returns.append(run.evaluate().mean)
        print(f"    {algorithm:6} {format_values(returns)}", flush=True)


def measure_offline(arguments):
    """CartPole from random episodes, and Pendulum from 25 random episodes and 5 of a noisy scripted expert."""
    env = "CartPole-v1"
    compare_offline(arguments, env, wb.record(env, create_random_policy(env, 0), 100), ["iql"], 2000)
    env = "Pendulum-v1"
    dataset = wb.record(env, create_random_policy(env, 0), 25) + wb.record(env, create_random_policy(env, 1, 0.7), 5, 1)
    compare_offline(arguments, env, dataset, ["iql", "rebrac"], 4000)


def measure_hopper(arguments):
    for name in ("medium", "medium-replay"):
        dataset, lr = hopper_data.load_dataset(name), wb.Cosine(2e-3, 0, arguments.updates)
        compare_offline(arguments, HOPPER, dataset, ["iql", "rebrac"], arguments.updates, lr=lr)
    print("Target: both beat the dataset's mean and the clone")


def measure_d3rlpy_hopper(arguments):
    for name in ("medium", "medium-replay"):
        options = {"demos": hopper_data.load_dataset(name), "env": HOPPER, "updates": arguments.updates}
        results = [run_peer(arguments, "d3rlpy", seed=seed, **options) for seed in arguments.seeds]
        print(f"d3rlpy's IQL on {name}: {format_values(result['return'] for result in results)}", flush=True)


def measure_d3rlpy_speed(arguments):
    """IQL's updates a second on one thread, with batches of 256, two critics and the same hidden layers."""
    dataset, update_count = wb.record(HOPPER, create_random_policy(HOPPER, 0), 100), 300
    for hidden in ((64, 64), (256, 256)):
        run = wb.experiment("iql", dataset=dataset, hidden=hidden, batch_size=256, threads=1)
        run.train(300, progress=False)
        start_time = time.process_time()
        run.train(update_count, progress=False)
        rate = update_count / (time.process_time() - start_time)
        peer_rate = run_peer(arguments, "d3rlpy", dataset, hidden=hidden, updates=update_count)["rate"]
        print(f"IQL {hidden}: {rate:.0f} updates/s, d3rlpy {peer_rate:.0f} ({rate / peer_rate:.1f}x; target 4x)")


def iterate_gail_tasks(arguments, envs):
    """Each env's 5 demonstrations for each seed, and the return that is 0.95 of the way from random to expert."""
    for env in envs:
        random_return = wb.evaluate(env, create_random_policy(env, 0)).mean
        for seed in arguments.seeds:
            if env == HOPPER:
                demos = hopper_data.load_dataset("expert")
                expert_return = demos.returns.mean()
            else:
                expert = wb.scripted_expert(env)
                demos, expert_return = wb.record(env, expert, 5, seed), wb.evaluate(env, expert).mean
            yield env, seed, demos, random_return + 0.95 * (expert_return - random_return)


def report_gail(label, env, seed, goal, result):
    score = f"return {result['return']:.0f} (goal {goal:.0f})"
    print(f"{label} {env} seed {seed}: {score} at step {result['steps']:,}, {result['seconds']:.1f} s", flush=True)


def measure_gail(arguments, envs=("CartPole-v1", "Pendulum-v1")):
    """Training seconds until an evaluation over 10 episodes first reaches the goal."""
    for env, seed, demos, goal in iterate_gail_tasks(arguments, envs):
        algorithm, interval, budget, settings = GAIL_SETTINGS[env]
        signals, seconds = [wb.GAIL(demos, update_every=2)], 0.0
        run = wb.experiment(algorithm, env, seed=seed, reward_signals=signals, extrinsic_strength=0, **settings)
        while (score := wb.evaluate(env, run).mean) < goal and run.steps < budget:
            start_time = time.process_time()
            run.train(interval, progress=False)
            seconds += time.process_time() - start_time
        report_gail("GAIL", env, seed, goal, {"return": score, "steps": run.steps, "seconds": seconds})


def measure_imitation(arguments):
    for env, seed, demos, goal in iterate_gail_tasks(arguments, ("CartPole-v1", "Pendulum-v1")):
        result = run_peer(arguments, "imitation", demos, env=env, seed=seed, goal=goal, timeout=arguments.timeout)
        report_gail("imitation's GAIL", env, seed, goal, result)


def measure_exploration(arguments):
    """MountainCarContinuous pays 100 at the flag and charges for force, so only a positive return reached the flag."""
    for signals in ([], [wb.RND(update_every=2)], [wb.Curiosity(update_every=2)]):
        runs = [
            wb.experiment("ppo", "MountainCarContinuous-v0", seed=seed, reward_signals=signals)
            for seed in arguments.seeds
        ]
        for run in runs:
            run.train(40_000, progress=False)
        best_returns = format_values(run.history.episodes["return"].max() for run in runs)
        greedy_returns = format_values(run.evaluate(5).mean for run in runs)
        print(f"PPO {signals}, 40,000 steps: greedy {greedy_returns}, best episode {best_returns}", flush=True)


def measure_flow(arguments):
    datasets = {seed: wb.record(OBSTACLE, wb.scripted_expert(OBSTACLE), 100, seed) for seed in arguments.seeds}
    for options in ({}, {"head": "flow"}, {"head": "flow", "action_chunk": 4}):
        clones = (wb.clone(demos, seed, **options) for seed, demos in datasets.items())
        rates = format_values((wb.evaluate(OBSTACLE, clone, 100).success_rate for clone in clones), 2)
        print(f"Obstacle {options}: success {rates}", flush=True)
    print("Target: 0.90 with a flow, where the mean fails")


CASES = {"offline": measure_offline, "gail": measure_gail, "exploration": measure_exploration, "flow": measure_flow}
LONG_CASES = {
    "hopper": measure_hopper,
    "gail-hopper": lambda arguments: measure_gail(arguments, [HOPPER]),
    "d3rlpy-speed": measure_d3rlpy_speed,
    "d3rlpy-hopper": measure_d3rlpy_hopper,
    "imitation": measure_imitation,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*CASES, *LONG_CASES])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--updates", type=int, default=50_000, help="of the offline Hopper cases")
    parser.add_argument("--timeout", type=float, default=60, help="training seconds for each run of imitation")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/workbench-peers")
    parsed = parser.parse_args()
    for case in parsed.cases or CASES:
        (CASES | LONG_CASES)[case](parsed)
