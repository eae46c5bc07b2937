"""How sweeps scale with workers, and the time to save a million-step buffer against writing its arrays."""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import workbench as wb

STEPS = 1_000_000


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def create_filled_run(prioritized):
    """A CartPole run whose buffer holds a million steps in episodes of 200, and those steps as plain arrays."""
    run, rng = wb.experiment("dqn", "CartPole-v1", prioritized=prioritized), np.random.default_rng(0)
    run.train(1000, progress=False)
    obs = rng.standard_normal((STEPS + 1, 4), np.float32)
    raw = {"obs": obs[:-1], "action": rng.integers(2, size=STEPS), "reward": rng.random(STEPS, np.float32)}
    raw |= {"terminated": np.zeros(STEPS, bool), "truncated": np.arange(STEPS) % 200 == 199}
    run.buffer.extend(raw | {"next_obs": obs[1:]})
    if prioritized:
        run.buffer.update_priorities(np.array(run.buffer.ids), rng.random(STEPS))
        raw["priority"] = run.buffer.priorities()
    return run, raw  # without next_obs, which would enlarge the raw arrays by half


def write_raw(arrays, path):
    """Write as durably as workbench does: fsync a temporary file, then rename it over `path`."""
    with open(f"{path}.draft", "wb") as file:
        for array in arrays.values():
            np.save(file, array)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.draft", path)


def read_raw(arrays, path):
    with open(path, "rb") as file:
        return {name: np.load(file) for name in arrays}


def measure_files(directory, prioritized):
    run, raw = create_filled_run(prioritized)
    methods = {
        "raw arrays": (partial(write_raw, raw), partial(read_raw, raw)),
        "buffer": (run.buffer.save, wb.ReplayBuffer.load),
        "checkpoint": (run.save, wb.load),
    }
    rounds = [
        {name: [time_call(call, directory / name) for call in pair] for name, pair in methods.items()}
        for _ in range(12)
    ]
    times = {
        name: [statistics.median(timing[name][index] for timing in rounds[1:]) for index in (0, 1)] for name in methods
    }
    megabytes = sum(array.nbytes for array in raw.values()) / 1e6
    print(f"\n{run.buffer}; {megabytes:.0f} MB of raw arrays; medians of 11, read from the page cache")
    base = times["raw arrays"]
    for name, (save, load) in times.items():
        print(
            f"{name:12} save {1e3 * save:5.0f} ms ({save / base[0]:.2f}x)   load {1e3 * load:5.0f} ms "
            f"({load / base[1]:.2f}x)   both {(save + load) / sum(base):.2f}x"
        )


def measure_workers(directory, steps):
    """The whole call is timed, with the start of its workers."""
    sweep = partial(wb.sweep, "dqn", "CartPole-v1", progress=False)
    sweep(seeds=1, steps=600, folder=directory / "warm")  # fills numba's cache on a first run
    options = {"grid": {"n_step": [1, 3]}, "seeds": 4, "steps": steps}
    serial, parallel = (time_call(sweep, **options, workers=count, folder=directory / str(count)) for count in (1, 2))
    print(
        f"\n8 DQN runs of {steps:,} steps: {serial:.1f} s with one worker, {parallel:.1f} s with two: "
        f"{serial / parallel:.2f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["files", "workers"])
    parser.add_argument("--steps", type=int, default=20_000, help="of each run in the sweep")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if "files" in arguments.parts:
            for prioritized in (False, True):
                measure_files(Path(temporary_directory), prioritized)
        if "workers" in arguments.parts:
            measure_workers(Path(temporary_directory), arguments.steps)
