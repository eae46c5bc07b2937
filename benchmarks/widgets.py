"""CPU time in the kernel for each widget and its figure, small and ten times as large, and for a long history.

Run it as `python -m benchmarks.widgets`. Most times are the minimum of two repeats, which excludes compilation.
"""

import asyncio
import tempfile
import time
from functools import cache

import gymnasium as gym
import numpy as np

import workbench as wb
from workbench import widgets
from workbench.core.memory import format_bytes
from workbench.studies import Study

ROW = {"loss": 0.1234567, "q": 12.345678, "grad_norm": 1.2345678, "epsilon": 0.05}


def time_call(work, repeats=2):
    seconds = []
    for _ in range(repeats):
        start_time = time.process_time()
        result = work()
        seconds.append(time.process_time() - start_time)
    return result, f"{1000 * min(seconds):,.1f}"


def count_bytes(state):
    if isinstance(state, dict | list):
        return sum(map(count_bytes, state.values() if isinstance(state, dict) else state))
    return len(state if isinstance(state, bytes) else str(state))


def create_run_with_updates(rows):
    run, values = wb.experiment("dqn", "CartPole-v1"), np.random.default_rng(0).random((1000, len(ROW)), np.float32)
    samples, tables = [dict(zip(ROW, row, strict=True)) for row in values.tolist()], run.history.tables
    for step in range(rows):
        tables["updates"].append(step, samples[step % 1000])
    for step in range(0, rows, 200):
        tables["episodes"].append(step, {"return": step % 7, "length": 200})
    return run


def prepare_dashboard(rows):
    run = create_run_with_updates(rows)
    return lambda: widgets.Dashboard(run), lambda widget: widget.refresh()


def prepare_player(steps):
    run = wb.experiment("sac", lambda: gym.make("Pendulum-v1", max_episode_steps=steps))
    run.watch(max_steps=1)
    episode, seconds = time_call(lambda: run.watch(max_steps=steps), repeats=1)
    print(f"| `run.watch()` | {steps:,} steps | {seconds} | | | |")
    return lambda: widgets.EpisodePlayer(episode), None


def prepare_inspector(steps):
    buffer, obs = wb.PrioritizedReplayBuffer(steps), np.arange(steps)
    buffer.extend({"obs": obs, "action": obs, "reward": obs % 3, "next_obs": obs + 1, "terminated": obs % 200 == 0})
    buffer.update_priorities(obs, np.random.default_rng(0).random(steps))
    return lambda: widgets.BufferInspector(buffer), lambda widget: widget.preview(alpha=0.5)


def prepare_hindsight(steps):
    run = wb.experiment("dqn", "workbench/BitFlip-v0", hindsight=True, capacity=steps, warmup_steps=steps)
    run.train(1000, progress=False)
    while len(run.buffer) < steps:
        run.buffer.extend(run.buffer[:1000])
    return lambda: widgets.HindsightExplorer(run), lambda widget: widget.resample_goals()


def prepare_tree(simulations):
    game = wb.ConnectFour()
    result = wb.mcts(*wb.game_model(game, game.start()[None]), simulations)
    return lambda: widgets.TreeExplorer(result), lambda widget: widget.go(simulations - 1)


def prepare_plans(steps):
    recorded = wb.experiment("sampled-efficientzero", "Pendulum-v1").plans(max_steps=steps)
    return lambda: widgets.PlanExplorer(recorded), lambda widget: widget.show_step(steps - 1)


def prepare_board(simulations):
    run = wb.experiment("alphazero", wb.TicTacToe())
    return lambda: widgets.GameBoard(run, simulations=simulations), lambda widget: widget.restart(first=False)


def prepare_recorder(episodes):
    filled_recorder = widgets.Recorder("workbench/Catch-v0")
    for _ in range(episodes):
        filled_recorder.press([])
        filled_recorder.keep()
    return lambda: widgets.Recorder("workbench/Catch-v0") and filled_recorder, lambda widget: widget.press([])


def prepare_browser(steps):
    episode = wb.record("Pendulum-v1", lambda obs: obs[:1], episodes=1)
    demos = wb.Demonstrations.join([episode] * (steps // episode.steps))
    policy = wb.Policy(demos.observation_space, demos.action_space)
    return lambda: widgets.DemonstrationBrowser(demos, policy), lambda widget: widget.next_disagreement()


@cache
def run_small_sweep():
    return wb.sweep("dqn", "CartPole-v1", {"lr": [1e-3, 1e-4]}, seeds=2, steps=10, workers=1, progress=False)


def prepare_overview(runs):
    study = Study(run_small_sweep().settings, run_small_sweep().trials * (runs // 4))
    return lambda: widgets.StudyOverview(study), lambda widget: widget.refresh()


def prepare_lab(runs):
    directory = tempfile.TemporaryDirectory()

    async def create_filled_lab():
        widget = widgets.Lab(output_directory=directory.name)
        widget.edit("capacity", "1000")
        for _ in range(runs):
            await widget.start(300)
        return widget

    widget = asyncio.run(create_filled_lab())
    return lambda: widgets.Lab(output_directory=directory.name) and widget, lambda widget: widget.refresh()


CASES = {
    "Dashboard": (prepare_dashboard, 100_000, "updates"),
    "EpisodePlayer": (prepare_player, 100, "steps"),
    "BufferInspector": (prepare_inspector, 100_000, "steps"),
    "HindsightExplorer": (prepare_hindsight, 10_000, "steps"),
    "TreeExplorer": (prepare_tree, 500, "simulations"),
    "PlanExplorer": (prepare_plans, 20, "steps"),
    "GameBoard": (prepare_board, 100, "simulations"),
    "Recorder": (prepare_recorder, 10, "episodes"),
    "DemonstrationBrowser": (prepare_browser, 10_000, "steps"),
    "StudyOverview": (prepare_overview, 4, "runs"),
    "Lab": (prepare_lab, 2, "runs"),
}


def time_widget(name, size):
    prepare, _, unit = CASES[name]
    create_widget, click = prepare(size)
    widget, open_ms = time_call(create_widget)
    click_ms = time_call(lambda: click(widget))[1] if click else ""
    figure_ms = time_call(widget.create_snapshot)[1]
    state_size = format_bytes(count_bytes(widget.state))
    print(f"| `{name}` | {size:,} {unit} | {open_ms} | {click_ms} | {figure_ms} | {state_size} |")


def time_history(rows):
    run, append_ms = time_call(lambda: create_run_with_updates(rows))
    with tempfile.TemporaryDirectory() as directory:
        csv_ms = time_call(lambda: run.history.to_csv(directory), repeats=1)[1]
    print(f"\n{rows:,} updates of {len(ROW)} values, in ms: ", end="")
    print(f"append {append_ms}, DataFrame {time_call(lambda: run.history.updates)[1]}, CSV {csv_ms}")


if __name__ == "__main__":
    print("| Widget | Size | Open, ms | Click or refresh, ms | Figure, ms | Sent |\n|---|---|---|---|---|---|")
    for name, (_, base_size, _) in CASES.items():
        time_widget(name, base_size)
        time_widget(name, 10 * base_size)
    time_history(1_000_000)
