"""The overhead of a live dashboard, in JupyterLab with Chromium on the same machine.

Run it as `python -m benchmarks.dashboard`. The final figure, drawn once, is timed separately.
"""

import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.widgets.lab import open_notebook

CELL = """
import statistics, time
import workbench as wb
from IPython.display import clear_output

async def time_session(algorithm, env, steps, progress):
    run = wb.experiment(algorithm, env)
    run.train(1500, progress=False)
    start_time, ends = time.perf_counter(), []
    session = run.start(steps, progress=progress)
    session.observers.insert(0, lambda session: session.over and ends.append(time.perf_counter()))
    await session
    clear_output()
    return ends[0] - start_time, time.perf_counter() - ends[0]

report = []
for case in [("sac", "Pendulum-v1", 3000), ("dqn", "CartPole-v1", 15_000)]:
    pairs = [[await time_session(*case, progress) for progress in (False, True)] for _ in range(7)]
    costs = sorted(shown[0] / plain[0] - 1 for plain, shown in pairs)
    figure = statistics.median(shown[1] for _, shown in pairs)
    report.append(f"{case[0]}: {costs[3]:+.1%} ({costs[0]:+.1%} to {costs[-1]:+.1%}), figure {figure:.1f} s")
print("Dashboard cost, median of 7 pairs. " + "; ".join(report))
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, open_notebook(Path(directory), [CELL], height=1800) as lab:
        output = lab.run(0)
        lab.page.wait_for_timeout(1000)
        # Polled once a second, so that waiting takes no CPU time from training.
        while not output.get_by_text("Dashboard cost").count():
            expect(output.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0, timeout=1)
            lab.page.wait_for_timeout(1000)
        print(output.inner_text())
