"""Cloning scores and demonstration loading speed. Seeds from 0 were not used for tuning, which used 100 and up.

All experts are scripted. The parts that read Unity's recordings need --recordings, a directory with current/test.demo
and current/ExpertHallway.demo from the ML-Agents repository.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import race

RECORDINGS = Path(__file__).parents[2] / "shared/demos"
SEEDS = range(5)
MOUNTAIN_CAR_STEPS = 16_384


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def join_values(values, format_spec=".2f"):
    return " ".join(f"{value:{format_spec}}" for value in values)


def measure_cloning(arguments):
    """Print the normalised score (0 random, 1 expert) over 100 episodes, and the seconds that `clone` took."""
    import gymnasium as gym

    import workbench as wb

    for env, episodes, options in [
        ("CartPole-v1", 20, {}),
        ("Pendulum-v1", 20, {}),
        ("Acrobot-v1", 20, {}),
        ("workbench/Catch-v0", 100, {}),
        ("workbench/TMaze-v0", 50, {"memory_size": 32}),
        ("workbench/TMaze-v0", 50, {}),
    ]:
        expert, actions, scores, seconds = wb.scripted_expert(env), gym.make(env).action_space, [], []
        actions.seed(0)
        random_return, expert_return = (
            wb.evaluate(env, player, 100).mean for player in (lambda _, a=actions: a.sample(), expert)
        )
        for seed in SEEDS:
            policy, elapsed = time_call(wb.clone, wb.record(env, expert, episodes, seed), seed, **options)
            scores.append((wb.evaluate(env, policy, 100).mean - random_return) / (expert_return - random_return))
            seconds.append(elapsed)
        print(f"{env} {options or ''} from {episodes} episodes: random {random_return:.4g}, expert {expert_return:.4g}")
        print(f"    score {join_values(scores, '.3f')}   seconds {join_values(seconds, '.1f')}", flush=True)
    print("Targets: 0.95 in under 10 s, and about 0 for the T-maze without memory")


def measure_mountain_car(arguments):
    import workbench as wb
    from workbench.algorithms.model_free_presets import PPO

    env = "MountainCar-v0"
    print(f"{env}: 100 greedy episodes every 2,048 of {MOUNTAIN_CAR_STEPS:,} steps (target: -120 only with cloning)")
    for label in ("PPO with cloning", "PPO alone", "PPO alone, with the settings of cloning"):
        curves = []
        for seed in SEEDS:
            demos = wb.record(env, wb.scripted_expert(env), 20, seed) if "with cloning" in label else None
            settings = PPO["demos"] if "settings" in label else {}
            run = wb.experiment("ppo", env, seed=seed, demos=demos, eval_every=2048, eval_episodes=100, **settings)
            run.train(MOUNTAIN_CAR_STEPS, progress=False)
            curves.append(run.history.evaluations["return"].tolist())
        print(f"    {label}\n        each seed at the end: {join_values([curve[-1] for curve in curves], '.1f')}")
        print(f"        each seed at its best: {join_values(map(max, curves), '.1f')}")
        print(
            f"        the seeds' mean at each check: "
            f"{join_values(map(statistics.mean, zip(*curves, strict=True)), '.1f')}"
        )


def check_recordings(arguments):
    import numpy as np

    import workbench as wb

    files = sorted(arguments.recordings.rglob("*.demo"))
    print(f"{len(files)} recordings load, with {sum(wb.load_demonstrations(file).steps for file in files):,} steps")
    steps = wb.load_demonstrations(arguments.recordings / "current/test.demo").transitions()
    for label, chosen in (("all steps", steps), ("without each episode's last", steps[~steps.truncated])):
        change = chosen.next_obs - chosen.obs
        correlations = [np.corrcoef(chosen.action[:, axis], change[:, axis])[0, 1] for axis in (0, 1)]
        print(
            f"test.demo, action against the next change of tilt, {label}: "
            f"{join_values(correlations, '.4f')} (target 0.99)"
        )


def create_loader(library, file):
    if library == "mlagents":
        from mlagents.trainers.demo_loader import demo_to_buffer

        return lambda: demo_to_buffer(file, 1)
    import workbench as wb

    return lambda: wb.load_demonstrations(file).transitions()


def measure_loading_speed(arguments):
    file = str(arguments.recordings / "current/ExpertHallway.demo")
    times = race.race(__file__, file, ["workbench", "mlagents"], arguments.peers, rounds=7)
    cells = [f"{library} {1e3 * seconds:.0f} ms" for library, seconds in times.items()]
    print(
        f"ExpertHallway.demo to arrays: {', '.join(cells)} ({times['mlagents'] / times['workbench']:.1f}x, target 5x)"
    )


def measure_large_files(arguments):
    """Files of Hallway's shapes, made by repeating one episode's records."""
    import resource

    import numpy as np
    from gymnasium import spaces

    import workbench as wb
    from workbench.demos.unity_messages import BEHAVIOUR_OFFSET, Metadata, encode_varint

    sensors = spaces.Dict(rays=spaces.Box(0, 1, (105,)), speed=spaces.Box(0, 1, (3,)))
    obs = {name: np.random.default_rng(0).random((50, *part.shape)) for name, part in sensors.items()}
    episode = wb.Demonstrations(sensors, spaces.Discrete(5), obs, np.arange(49) % 5, np.ones(49), [49], [1])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "large.demo")
        episode.save(path)
        body = path.read_bytes()[BEHAVIOUR_OFFSET:]
        behaviour, records = body[: 1 + body[0]], body[1 + body[0] :]
        for size in (10**7, 10**8, 10**9):
            repeats = size // len(records)
            metadata = Metadata(api_version=1, records=50 * repeats).SerializeToString()
            with path.open("wb") as file:
                file.write((encode_varint(len(metadata)) + metadata).ljust(BEHAVIOUR_OFFSET, b"\0") + behaviour)
                file.writelines([records] * repeats)
            seconds = statistics.median(
                time_call(create_loader("workbench", path))[1] for _ in range(3 if size < 10**9 else 1)
            )
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(f"{size / 1e6:5,.0f} MB: {seconds:6.2f} s, {size / 1e6 / seconds:.0f} MB/s, peak {peak / 1e9:.2f} GB")


def main():
    parts = {
        "scale": measure_large_files,
        "recordings": check_recordings,
        "speed": measure_loading_speed,
        "clones": measure_cloning,
        "mountain": measure_mountain_car,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--recordings", type=Path, default=RECORDINGS)
    race.add_options(parser)
    arguments = parser.parse_args()
    if arguments.serve:
        return race.serve(create_loader(*reversed(arguments.serve)), 1, seconds=1)
    for name in arguments.parts or parts:
        if name in ("recordings", "speed") and not arguments.recordings.is_dir():
            print(f"{name}: skipped, because {arguments.recordings} does not exist")
        else:
            parts[name](arguments)


if __name__ == "__main__":
    main()
