"""Seconds for `import workbench`, and from `import torch` to the end of a first update: medians of 7 new processes."""

import statistics
import subprocess
import sys

FIRST_UPDATE = """import workbench as wb
run = wb.experiment({}, {})
run.train(run.settings.batch_size)
assert run.agent.updates"""
CASES = {
    "import workbench": ("", "import workbench"),
    "dqn": ("import torch", FIRST_UPDATE.format('"dqn", "CartPole-v1"', "warmup_steps=0")),
    "sac": ("import torch", FIRST_UPDATE.format('"sac", "Pendulum-v1"', "warmup_steps=0")),
    "ppo": ("import torch", FIRST_UPDATE.format('"ppo", "CartPole-v1"', "steps_per_collect=32, epochs=1")),
}


def time_script(setup, statement):
    script = f"import time\n{setup}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)


if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"{name:18} {statistics.median(time_script(*case) for _ in range(7)):.2f}", flush=True)
