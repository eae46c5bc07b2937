"""A long DQN run with its dashboard open in JupyterLab, to check that speed and memory stay constant.

Run it as `python -m benchmarks.stress`. The buffer is small, so that it is full within the first line.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from playwright.sync_api import expect

from tests.widgets.lab import open_notebook

CELLS = [
    "import os\nprint('kernel', os.getpid())",
    """import workbench as wb
run = wb.experiment("dqn", "CartPole-v1", capacity=10_000)
await run.start(10**10)""",
    "print(f'{len(run.history.updates):,} rows for {run.ctx.train_iter:,} updates')",
]


class Measurement(NamedTuple):
    seconds: float
    steps: int
    kernel_seconds: float
    kernel_bytes: int
    page_seconds: float
    page_bytes: float
    page_nodes: float


def measure_usage(output, kernel, devtools):
    devtools.send("HeapProfiler.collectGarbage")
    page = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
    steps = int(output.locator(".wb-steps").get_attribute("data-steps"))
    used = sum(kernel.cpu_times()[:2]), kernel.memory_info().rss
    return Measurement(time.monotonic(), steps, *used, page["TaskDuration"], page["JSHeapUsedSize"], page["Nodes"])


def monitor_run(lab, minutes):
    kernel = psutil.Process(int(lab.run(0).get_by_text(re.compile(r"kernel \d+")).inner_text().split()[1]))
    devtools, output = lab.page.context.new_cdp_session(lab.page), lab.run(1)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    expect(output.get_by_role("img", name="loss")).to_be_visible()
    print(
        "| Minute | Steps | Steps/s | Steps/CPU s | Kernel, MB | Page CPU | JS heap, MB | Nodes |\n" + "|---" * 8 + "|"
    )
    row_count = max(round(minutes), 4)
    first = last = measure_usage(output, kernel, devtools)
    for _ in range(row_count):
        lab.page.wait_for_timeout(60_000 * minutes / row_count)
        current = measure_usage(output, kernel, devtools)
        delta = Measurement(*(after - before for after, before in zip(current, last, strict=True)))
        print(
            f"| {(current.seconds - first.seconds) / 60:.1f} | {current.steps:,} "
            f"| {delta.steps / delta.seconds:,.0f} "
            f"| {delta.steps / delta.kernel_seconds:,.0f} | {current.kernel_bytes / 1e6:.0f} "
            f"| {delta.page_seconds / delta.seconds:.1%} | {current.page_bytes / 1e6:.1f} "
            f"| {current.page_nodes:,.0f} |",
            flush=True,
        )
        last = current

    output.get_by_role("button", name="Pause").click()
    start_time = time.monotonic()
    output.locator(".wb-badge", has_text="paused").wait_for()
    print(f"Pause took {time.monotonic() - start_time:.2f} s.")
    output.get_by_role("button", name="Stop").click()
    expect(output.locator(".jp-RenderedImage img")).to_be_visible()
    print(f"The history has {lab.run(2).get_by_text(re.compile(r'rows for')).inner_text().strip()}.")
    assert lab.errors == []


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as directory, open_notebook(Path(directory), CELLS, height=1200) as lab:
        monitor_run(lab, minutes)
