"""Hopper datasets from our own SAC agent, made once (a few minutes) and cached in ~/.cache/workbench-data.

"medium-replay" is its buffer when its exploring policy first reaches a return of 1,000, "medium" is 100,000 steps of
that policy, and "expert" is 5 greedy episodes of its best later evaluation.
"""

from pathlib import Path

import numpy as np

import workbench as wb

ENV = "Hopper-v5"
DIRECTORY = Path.home() / ".cache/workbench-data"
MEDIUM_RETURN, MEDIUM_STEPS, EXPERT_RETURN, MAX_STEPS, SEED = 1000, 100_000, 2200, 250_000, 100


def load_dataset(name):
    if not (path := DIRECTORY / f"hopper-{name}.demos").exists():
        record_datasets()
    return wb.load_demonstrations(path)


def convert_buffer(buffer):
    """The buffer's finished episodes as demonstrations."""
    episodes, parts = buffer.episodes(), []
    for last_id in episodes.last_id[episodes.terminated | episodes.truncated]:
        steps = buffer.read(buffer.episode(last_id))
        observations, ending = np.concatenate((steps.obs, steps.next_obs[-1:])), 1 if steps.terminated[-1] else 2
        parts.append(
            wb.Demonstrations(*buffer.spaces, observations, steps.action, steps.reward, [len(steps)], [ending])
        )
    return wb.Demonstrations.join(parts)


def record_datasets():
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    run = wb.experiment("sac", ENV, seed=SEED, n_envs=4, updates_per_collect=2, n_step=4, normalize=True)
    while len(returns := run.history.episodes["return"]) < 10 or returns.iloc[-10:].mean() < MEDIUM_RETURN:
        run.train(2000, progress=False)
    convert_buffer(run.buffer).save(DIRECTORY / "hopper-medium-replay.demos")
    run.save(DIRECTORY / "hopper-sac", overwrite=True)
    behaviour = wb.load(DIRECTORY / "hopper-sac").agent
    buffer = wb.ReplayBuffer(MEDIUM_STEPS, n_envs=4)
    wb.Run(behaviour, [wb.Collector(ENV, behaviour, buffer, seed=SEED)]).train(MEDIUM_STEPS, progress=False)
    convert_buffer(buffer).save(DIRECTORY / "hopper-medium.demos")
    best_return = 0
    while best_return < EXPERT_RETURN and run.steps < MAX_STEPS:
        run.train(10_000, progress=False)
        if run.evaluate(3).mean > best_return and (demos := wb.record(ENV, run, 5)).returns.mean() > best_return:
            best_return = demos.returns.mean()
            demos.save(DIRECTORY / "hopper-expert.demos")


if __name__ == "__main__":
    for name in ("medium-replay", "medium", "expert"):
        print(name, load_dataset(name))
