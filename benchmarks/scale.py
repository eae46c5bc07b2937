"""Memory, files and the inspector at full size. It needs 9 GB of memory and 1 GB of disk."""

import tempfile
import time
from contextlib import contextmanager

import numpy as np
import psutil

import workbench as wb
from workbench.widgets import BufferInspector


@contextmanager
def print_duration(label):
    start_time = time.perf_counter()
    yield
    print(f"{label}: {1000 * (time.perf_counter() - start_time):,.0f} ms", flush=True)


def fill_buffer(buffer, obs):
    """Fill `buffer` by repeating one episode of `obs`."""
    count = len(obs) - 1
    steps = {"obs": obs[:-1], "action": np.zeros(count, int), "reward": np.ones(count), "next_obs": obs[1:]}
    while buffer.added < buffer.capacity:
        buffer.extend({**steps, "terminated": np.arange(count) == count - 1})
    return buffer


def save_and_load(buffer, label):
    with tempfile.TemporaryDirectory() as directory:
        with print_duration(f"{label}, save"):
            buffer.save(f"{directory}/buffer")
        with print_duration(f"{label}, load"):
            wb.ReplayBuffer.load(f"{directory}/buffer")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    frames, vectors = rng.integers(256, size=(101, 84, 84), dtype=np.uint8), rng.random((1001, 17), np.float32)
    BufferInspector(fill_buffer(wb.PrioritizedReplayBuffer(100, stack=4), frames))  # loads the kernels

    before = psutil.Process().memory_info().rss
    buffer = fill_buffer(wb.ReplayBuffer(1_000_000, stack=4), frames)
    print(f"1M frames in episodes of 100: {(psutil.Process().memory_info().rss - before) / 1e9:.2f} GB resident")
    del buffer
    save_and_load(fill_buffer(wb.ReplayBuffer(100_000, stack=4), frames), "100,000 frames")

    for steps in (1_000_000, 10_000_000):
        buffer = fill_buffer(wb.PrioritizedReplayBuffer(steps), vectors)
        buffer.update_priorities(np.arange(steps), rng.random(steps))
        save_and_load(buffer, f"{steps:,} steps")
        with print_duration(f"{steps:,} steps, inspector refresh"):
            inspector = BufferInspector(buffer)
        with print_duration(f"{steps:,} steps, inspector click"):
            inspector.select_slot(steps // 3)
        with print_duration(f"{steps:,} steps, inspector alpha"):
            inspector.preview(alpha=0.3)
