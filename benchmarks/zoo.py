"""The presets on the RL Zoo's budgets. A score is the mean of 100 greedy episodes of the final agent.

HalfCheetah stops after an hour if it has not reached its steps, and runs only when it is named.
"""

import statistics
import time
from typing import NamedTuple

from learning import parse_arguments

import workbench as wb

TIMEOUT_SECONDS, SEGMENT_COUNT = 3600, 50


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    zoo: float
    seeds: int


TASKS = {
    "Acrobot dqn": Task("dqn", "Acrobot-v1", 100_000, -77, 5),
    "MountainCar dqn": Task("dqn", "MountainCar-v0", 120_000, -101, 5),
    "LunarLander dqn": Task("dqn", "LunarLander-v3", 100_000, 154, 5),
    "LunarLander ppo": Task("ppo", "LunarLander-v3", 1_000_000, 242, 3),
    "HalfCheetah sac": Task("sac", "HalfCheetah-v5", 1_000_000, 9535, 1),
}


def train_and_score(task, seed, verbose):
    run, start_time = wb.experiment(task.algorithm, task.env, seed=seed), time.perf_counter()
    for _ in range(SEGMENT_COUNT):
        run.train(task.steps // SEGMENT_COUNT, progress=False)
        seconds = time.perf_counter() - start_time
        if verbose:
            print(
                f"  {run.steps:,} steps, {seconds:.0f} s: {run.history.episodes['return'].tail(10).mean():.0f}",
                flush=True,
            )
        if seconds > TIMEOUT_SECONDS:
            break
    mean = run.evaluate(100, seed=seed).mean
    run.close()
    return mean, f"{mean:.1f} at {run.steps:,} steps, {seconds:.0f} s"


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    for name, task in TASKS.items():
        if name.startswith(tuple(arguments.tasks)) if arguments.tasks else task.seeds > 1:
            seeds = range(arguments.first_seed, arguments.first_seed + (arguments.seeds or task.seeds))
            means, lines = zip(*(train_and_score(task, seed, arguments.verbose) for seed in seeds), strict=True)
            print(f"{name}, Zoo {task.zoo}, mean {statistics.mean(means):.1f}:", " | ".join(lines), flush=True)
