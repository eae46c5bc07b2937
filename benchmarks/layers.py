"""Training speed with stock torch layers, a small CNN and an LSTM, in microseconds for each env step.

The MLP cases are reported relative to the plain MLP of the same size. To compare the other cases with another
checkout, run this script again with that checkout as PYTHONPATH. The MinAtar case needs `pip install minatar`.
"""

import argparse
import importlib.util
import statistics
import time
from functools import partial

import gymnasium as gym
from torch import nn
from wide import RandomObservationEnv, create_vector_space

import workbench as wb

HIDDEN_LAYERS = {
    "plain": lambda width: [nn.ReLU()],
    "LayerNorm": lambda width: [nn.LayerNorm(width), nn.ReLU()],
    "BatchNorm": lambda width: [nn.BatchNorm1d(width), nn.ReLU()],
    "SiLU": lambda width: [nn.SiLU()],
    "GELU": lambda width: [nn.GELU()],
    "ELU": lambda width: [nn.ELU()],
    "LayerNorm, GELU": lambda width: [nn.LayerNorm(width), nn.GELU()],
    "Dropout": lambda width: [nn.ReLU(), nn.Dropout(0.1)],
}


def create_mlp(input_size, width, create_layers=HIDDEN_LAYERS["plain"]):
    first, second = create_layers(width), create_layers(width)
    return nn.Sequential(nn.Linear(input_size, width), *first, nn.Linear(width, width), *second, nn.Linear(width, 4))


def create_dqn_run(space, network, batch_size):
    settings = {"n_envs": 1, "steps_per_collect": 1, "updates_per_collect": 1, "warmup_steps": 100, "epsilon": 0.05}
    return wb.experiment(
        "dqn", partial(RandomObservationEnv, space), network=network, batch_size=batch_size, **settings
    )


def create_mlp_runs(width):
    """DQN with one update of `width` rows for each step."""
    networks = {name: create_mlp(16, width, create_layers) for name, create_layers in HIDDEN_LAYERS.items()}
    for pool in (nn.MaxPool2d(2), nn.AvgPool2d(2)):
        networks[type(pool).__name__] = nn.Sequential(
            nn.Unflatten(1, (1, 4, 4)), pool, nn.Flatten(), create_mlp(4, width)
        )
    runs = {name: create_dqn_run(create_vector_space(16), network, width) for name, network in networks.items()}
    embedding = nn.Sequential(nn.Embedding(100, 16), create_mlp(16, width))
    return runs | {"Embedding": create_dqn_run(gym.spaces.Discrete(100), embedding, width)}


def create_minatar_runs():
    if importlib.util.find_spec("minatar") is None:
        return {}
    from minatar.gym import BaseEnv

    settings = {"n_envs": 16, "steps_per_collect": 128, "batch_size": 256, "epochs": 2, "hidden": (64, 64)}
    return {game: wb.experiment("ppo", partial(BaseEnv, game), **settings) for game in ("breakout", "seaquest")}


def create_recurrent_runs():
    settings = {"n_envs": 8, "steps_per_collect": 128, "batch_size": 256, "epochs": 4, "hidden": (64, 64)}
    env = partial(RandomObservationEnv, create_vector_space(8))
    runs = {f"{units} units": wb.experiment("ppo", env, memory_size=2 * units, **settings) for units in (32, 320)}
    return runs | {"T-maze, defaults": wb.experiment("ppo", "workbench/TMaze-v0", memory_size=32)}


CASES = {
    "mlp-64": (partial(create_mlp_runs, 64), 400),
    "mlp-256": (partial(create_mlp_runs, 256), 100),
    "minatar": (create_minatar_runs, 4096),
    "recurrent": (create_recurrent_runs, 2048),
}
"""Each case's runs, and the env steps of one timing."""


def measure_step_seconds(run, step_count, clock):
    start_time = clock()
    run.train(step_count, progress=False)
    return (clock() - start_time) / step_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES), help="all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for case in arguments.cases or CASES:
        create_runs, step_count = CASES[case]
        runs = create_runs()
        for run in runs.values():
            run.train(200 + step_count, progress=False)
        rounds = [
            {name: measure_step_seconds(run, step_count, clock) for name, run in runs.items()}
            for _ in range(arguments.rounds)
        ]
        seconds = {name: statistics.median(timings[name] for timings in rounds) for name in runs}
        for name, duration in seconds.items():
            ratio = f"   {seconds['plain'] / duration:.2f}x plain" if "plain" in seconds else ""
            print(f"{case:10} {name:18} {1e6 * duration:8.1f} us {1 / duration:9,.0f} steps/s{ratio}", flush=True)


if __name__ == "__main__":
    main()
