"""Scores and training times of the presets. Seeds from 0 were not used for tuning, which used 100 and up.

Times include creating and training the run, and exclude evaluation. A task is solved at the first evaluation
whose greedy episodes, newly seeded each time, reach the goal.
"""

import argparse
import math
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

import workbench as wb


class Task(NamedTuple):
    algorithm: str
    env: Any
    goal: float
    """A mean return or, for an env that reports success, a success rate."""
    check_every: int
    max_steps: int
    seeds: int = 3
    episodes: int = 20
    settings: dict = {}
    score: Any = None
    """A function of the run, in place of evaluation."""


def create_bit_flip_factory(count):
    return partial(gym.make, "workbench/BitFlip-v0", bits=count)


TAXI = gym.spec(max(name for name in gym.registry if name.startswith("Taxi-"))).id
HER = {"hindsight": True}
TASKS = {
    "CartPole dqn": Task("dqn", "CartPole-v1", 475, 1000, 100_000, seeds=5),
    "CartPole ppo": Task("ppo", "CartPole-v1", 475, 1024, 100_000, seeds=5),
    "Pendulum sac": Task("sac", "Pendulum-v1", -200, 500, 20_000, seeds=5),
    "Pendulum td3": Task("td3", "Pendulum-v1", -200, 500, 20_000, seeds=5),
    **{
        f"bf16 {algorithm}": Task(algorithm, env, goal, interval, 100_000, seeds=5, settings={"bf16": True})
        for algorithm, env, goal, interval in [
            ("dqn", "CartPole-v1", 475, 1000),
            ("ppo", "CartPole-v1", 475, 1024),
            ("sac", "Pendulum-v1", -200, 500),
        ]
    },
    **{
        f"{name} {algorithm}": Task(algorithm, env, goal, interval, 50 * interval, episodes=episodes)
        for name, env, goal, interval, episodes in [
            ("Acrobot", "Acrobot-v1", -100, 4096, 20),
            ("FrozenLake", "FrozenLake-v1", 0.7, 4096, 200),
            ("Taxi", TAXI, 7, 10_240, 100),
            ("Catch", "workbench/Catch-v0", 0.95, 2048, 100),
        ]
        for algorithm in ("dqn", "ppo")
    },
    "30 bits": Task("dqn", create_bit_flip_factory(30), 0.95, 10_000, 400_000, episodes=200, settings=HER),
    "30 bits without hindsight": Task("dqn", create_bit_flip_factory(30), 0.95, 200_000, 200_000, episodes=200),
    "50 bits": Task("dqn", create_bit_flip_factory(50), 0.95, 50_000, 5_000_000, episodes=200, settings=HER),
    "Maze sac": Task("sac", "workbench/Maze-v0", 0.95, 2000, 100_000, episodes=100, settings=HER),
    "FetchReach": Task("td3", "FetchReach-v4", 0.95, 1000, 10_000, episodes=100, settings=HER),
    "FetchPush": Task("td3", "FetchPush-v4", 0.9, 20_000, 1_000_000, seeds=1, episodes=100, settings=HER),
}


def evaluate_run(task, run):
    if task.score is not None:
        return task.score(run)
    result = run.evaluate(task.episodes, seed=run.steps)
    return result.mean if result.success_rate is None else result.success_rate


def time_to_solve(task, seed, verbose):
    """Return the seconds to solve `task`, or infinity, and a summary line."""
    start_time = time.perf_counter()
    run = wb.experiment(task.algorithm, task.env, seed=seed, **task.settings)
    seconds, score = time.perf_counter() - start_time, -math.inf
    while score < task.goal and run.steps < task.max_steps:
        run.train(task.check_every, progress=False)
        seconds, score = seconds + run.session.seconds, evaluate_run(task, run)
        if verbose:
            print(f"  {run.steps:,} steps, {seconds:.0f} s: {score:.3g}", flush=True)
    run.close()
    solved = score >= task.goal
    return (
        seconds if solved else math.inf,
        f"{score:.3g}{'' if solved else ' MISSED'} at {run.steps:,} steps, {seconds:.1f} s",
    )


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tasks", nargs="*", help="task name prefixes; all by default")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, help="the number of seeds, overriding each task's default")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/workbench-peers", help="from `make peers`")
    parser.add_argument("--verbose", action="store_true", help="print every check")
    return parser


def parse_arguments(description):
    return create_parser(description).parse_args()


def run_tasks(tasks, arguments):
    """Run the selected tasks, and return the median seconds of each."""
    medians = {}
    for name, task in tasks.items():
        if not arguments.tasks or name.startswith(tuple(arguments.tasks)):
            seeds = range(arguments.first_seed, arguments.first_seed + (arguments.seeds or task.seeds))
            seconds, lines = zip(*(time_to_solve(task, seed, arguments.verbose) for seed in seeds), strict=True)
            medians[name] = statistics.median(seconds)
            print(f"{name}, goal {task.goal}, median {medians[name]:.1f} s:", " | ".join(lines), flush=True)
    return medians


if __name__ == "__main__":
    run_tasks(TASKS, parse_arguments(__doc__))
