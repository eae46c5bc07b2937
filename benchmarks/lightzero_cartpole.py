"""LightZero's MuZero with its own CartPole-v0 settings, in its own environment.

Arguments: a seed, and the maximum seconds to train. The last line printed is the seconds of training, the env steps
and the latest score. Timing starts after the first evaluation and excludes the others.
"""

import os
import sys
import tempfile
import time

from lzero.entry import train_muzero
from lzero.worker import MuZeroEvaluator
from zoo.classic_control.cartpole.config.cartpole_muzero_config import create_config, main_config

seed, max_seconds = int(sys.argv[1]), float(sys.argv[2])
evaluate, clock = MuZeroEvaluator.eval, {"spent": 0.0, "since": None, "result": None}


def evaluate_untimed(evaluator, save, updates, steps):
    clock["spent"] += time.perf_counter() - clock["since"] if clock["since"] else 0
    solved, metrics = evaluate(evaluator, None, updates, steps)
    returns = metrics["eval_episode_return"]
    clock["result"], clock["since"] = (clock["spent"], steps, sum(returns) / len(returns)), time.perf_counter()
    return solved or clock["spent"] >= max_seconds, metrics


if __name__ == "__main__":
    MuZeroEvaluator.eval = evaluate_untimed
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        train_muzero([main_config, create_config], seed=seed)
    print(*clock["result"])
