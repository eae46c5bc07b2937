"""Times the same case in several libraries, interleaved, each in its own process and environment."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

ENVIRONMENTS = dict.fromkeys(("sb3", "cpprb", "sbx", "mctx"), "sb3")
ENVIRONMENTS["rejax"] = "jax"
ENVIRONMENTS |= {name: name for name in ("tianshou", "lightzero", "mlagents", "rltools")}


def main(script, cases, targets, unit, rounds, seconds):
    """`cases[name][library]()` sets up and returns `(work, count)`: one call of `work` does `count` operations."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("cases", nargs="*", help="case name prefixes; all by default")
    add_options(parser)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(*cases[arguments.serve[0]][arguments.serve[1]](), seconds)
    print(f"{platform.machine()}, {os.cpu_count()} cores. {unit}, median of {rounds} rounds.")
    for name, libraries in cases.items():
        if arguments.cases and not name.startswith(tuple(arguments.cases)):
            continue
        times = race(script, name, libraries, arguments.peers, rounds)
        workbench_seconds = times["workbench"]
        cells = [
            f"{library} {1e6 * duration:,.{1 if duration > 1e-5 else 2}f}"
            + (f" ({duration / workbench_seconds:.2f}x)" if duration != workbench_seconds else "")
            for library, duration in times.items()
        ]
        print(f"{name:28} {'   '.join(cells)}" + (f"   target {targets[name]}" if name in targets else ""), flush=True)


def add_options(parser):
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/workbench-peers", help="from `make peers`")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)


def get_python_path(library, peers):
    environment = ENVIRONMENTS.get(library.split()[0])
    return sys.executable if environment is None else peers / environment / "bin/python"


def race(script, case, libraries, peers, rounds):
    workers = {}
    try:
        for library in libraries:
            command = [get_python_path(library, peers), script, "--serve", case, library]
            workers[library] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            run_round(workers[library])  # sets up and warms up
        timings = [{library: run_round(worker) for library, worker in workers.items()} for _ in range(rounds)]
    finally:
        for worker in workers.values():
            worker.communicate()
    return {library: statistics.median(timing[library] for timing in timings) for library in workers}


def run_round(worker):
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def serve(work, count, seconds):
    work()
    for _ in sys.stdin:
        calls, start_time = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start_time) < seconds:
            work()
            calls += 1
        print(elapsed / calls / count, flush=True)
