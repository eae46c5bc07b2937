"""The default settings on the standard benchmarks, beside published scores.

A score is the mean of the final agent's greedy episodes, or their success rate. Name a row by a prefix, as in
`published.py "pqn Breakout"` or `published.py td7`. All rows together take about eight hours on two cores.
"""

import statistics
import time
from typing import NamedTuple

from learning import create_parser

import workbench as wb

SEGMENT_COUNT = 50


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    target: float
    seeds: int = 1
    minutes: float | None = None
    """The wall-clock budget, which is reported but not enforced."""
    episodes: int = 20
    settings: dict = {}


PQN_TARGETS = {"Asterix": 42, "Breakout": 30, "Freeway": 57, "Seaquest": 40, "SpaceInvaders": 130}
TASKS = {
    **{
        f"pqn {game}": Task("pqn", f"MinAtar/{game}-v1", 10_000_000, target, seeds=2, minutes=10, episodes=100)
        for game, target in PQN_TARGETS.items()
    },
    **{
        f"rainbow {game}": Task("rainbow", f"MinAtar/{game}-v1", 2_000_000, target, episodes=100)
        for game, target in {"Asterix": 17, "Breakout": 10}.items()
    },
    **{
        f"td7 {name}": Task("td7", f"{name}-v5", 300_000, target, minutes=30)
        for name, target in {"HalfCheetah": 11_300, "Hopper": 2800, "Walker2d": 4500}.items()
    },
    **{
        f"ppo {name}": Task("ppo", f"{name}-v5", 1_000_000, target, seeds=3, minutes=3)
        for name, target in {"HalfCheetah": 1450, "Hopper": 2400, "Walker2d": 2300}.items()
    },
    "Pong": Task("rainbow", "ALE/Pong-v5", 600_000, 18, minutes=60),
    "DoorKey": Task("ppo", "MiniGrid-DoorKey-8x8-v0", 2_000_000, 0.9, seeds=3, minutes=5, episodes=100),
    "FetchPickAndPlace": Task(
        "td7", "FetchPickAndPlace-v4", 400_000, 0.9, minutes=45, episodes=100, settings={"hindsight": True}
    ),
}


def train_and_score(task, seed, arguments):
    """Return the score, and a summary line."""
    run = wb.experiment(task.algorithm, task.env, seed=seed, device=arguments.device, **task.settings)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    for _ in range(SEGMENT_COUNT):
        run.train(round(arguments.fraction * task.steps / SEGMENT_COUNT), progress=False)
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        if arguments.verbose:
            recent_return = run.history.episodes["return"].tail(task.episodes).mean()
            print(f"  {run.steps:,} steps, {seconds:.0f} s: training return {recent_return:.4g}", flush=True)
    result = run.evaluate(task.episodes, seed=seed)
    run.close()
    score = result.mean if result.success_rate is None else result.success_rate
    return score, f"{score:.5g} at {run.steps:,} steps, {seconds:.0f} s ({cpu_seconds:.0f} CPU s)"


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--fraction", type=float, default=1.0, help="of each task's steps, for a shorter run")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if not (names := [name for name in TASKS if name.startswith(tuple(arguments.tasks) or "")]):
        parser.error(f"no task matches {arguments.tasks}; expected a prefix of one of {list(TASKS)}")
    for name in names:
        task = TASKS[name]
        seeds = range(arguments.first_seed, arguments.first_seed + (arguments.seeds or task.seeds))
        scores, lines = zip(*(train_and_score(task, seed, arguments) for seed in seeds), strict=True)
        budget = f"{task.steps:,} steps" + (f" and {task.minutes} min" if task.minutes else "")
        summary = f"{name}, target {task.target} in {budget}, mean {statistics.mean(scores):.5g}:"
        print(summary, " | ".join(lines), flush=True)


if __name__ == "__main__":
    main()
