"""Scores and training times of AlphaZero and the MuZero family, timed as in `learning.py`."""

import json
import statistics
import subprocess
from functools import partial
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks.learning import Task, parse_arguments, run_tasks
from tests.boards import lost_lines, match, perfect_player

BENCHMARK_DIRECTORY = Path(__file__).parent
LIGHTZERO_SECONDS = 60


def score_against_every_line(run):
    return -lost_lines(run.agent.greedy)


def score_against_perfect_player(run):
    return -match(wb.TicTacToe(), run.agent.greedy, perfect_player(np.random.default_rng(run.steps)))[2]


def score_against_openspiel(peers, run):
    """Return the win rate of 100 simulations against 1,000 with random rollouts, over 100 games."""
    command = [peers / "sb3/bin/python", BENCHMARK_DIRECTORY / "openspiel_bot.py", "1000", str(run.settings.seed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bot:

        def get_bot_moves(boards, histories):
            print(json.dumps(histories.tolist()), file=bot.stdin, flush=True)
            return json.loads(bot.stdout.readline())

        wins, draws, losses = match(
            wb.ConnectFour(), lambda boards: run.agent.search(boards, simulations=100).action, get_bot_moves
        )
    print(f"  {wins} wins, {draws} draws, {losses} losses", flush=True)
    return wins / 100


def time_lightzero(peers, seed):
    command = [
        peers / "lightzero/bin/python",
        BENCHMARK_DIRECTORY / "lightzero_cartpole.py",
        str(seed),
        str(LIGHTZERO_SECONDS),
    ]
    last_line = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
    seconds, steps, score = map(float, last_line.split())
    print(
        f"  LightZero: {score:.3g}{'' if score >= 200 else ' NOT YET'} at {steps:,.0f} steps, {seconds:.0f} s",
        flush=True,
    )
    return seconds


def create_tasks(peers):
    create_task = partial(Task, seeds=5)
    return {
        "tic-tac-toe alphazero": create_task(
            "alphazero", "tic-tac-toe", 0, 5120, 200_000, score=score_against_every_line
        ),
        "Connect Four": Task(
            "alphazero", "connect-four", 0.75, 1_200_000, 1_200_000, score=partial(score_against_openspiel, peers)
        ),
        "CartPole-v0": create_task("muzero", "CartPole-v0", 200, 1024, 100_000),
        **{
            f"CartPole-v1 {algorithm}": create_task(algorithm, "CartPole-v1", 475, 2048, 100_000)
            for algorithm in ("muzero", "gumbel-muzero", "efficientzero")
        },
        "Pendulum": create_task("sampled-efficientzero", "Pendulum-v1", -200, 2048, 50_000),
        "tic-tac-toe muzero": create_task(
            "muzero", "tic-tac-toe", 0, 150_000, 900_000, score=score_against_perfect_player
        ),
        "Acrobot": create_task("gumbel-muzero", "Acrobot-v1", -100, 8192, 400_000),
    }


if __name__ == "__main__":
    arguments = parse_arguments(__doc__)
    medians = run_tasks(create_tasks(arguments.peers), arguments)
    if "CartPole-v0" in medians:
        lightzero_seconds = statistics.median(
            time_lightzero(arguments.peers, arguments.first_seed + seed) for seed in range(5)
        )
        ratio = lightzero_seconds / medians["CartPole-v0"]
        print(f"LightZero's median, with runs stopped after {LIGHTZERO_SECONDS} s, is at least {ratio:.1f}x ours")
