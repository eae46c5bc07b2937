"""`workbench train`"""

from __future__ import annotations

import argparse
import re
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from workbench.algorithms.parsing import format_value, parse_count
from workbench.assembly import experiment
from workbench.checkpoint.file import FILE_NAME, Checkpoint, get_package_versions
from workbench.cli.errors import load_run, wrap_run_errors
from workbench.cli.options import Inputs, add_shared_arguments, collect_inputs
from workbench.cli.references import LIST_SETTINGS, import_env
from workbench.core.fingerprint import fingerprint
from workbench.studies.labels import is_code
from workbench.training.run import Run
from workbench.training.stages.checkpointer import Checkpointer

_OPTIONS = {
    "steps": "total env steps or, offline, updates, including those of the saved run",
    "folder": "where the run is saved and resumed (default: runs/ALGORITHM-ENV-SEED)",
    "checkpoint_every": "steps between saves (default: a tenth of --steps)",
}


def add_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    add_shared_arguments(parser, _OPTIONS, argv)
    parser.epilog = "The same command resumes the run, and so does: workbench train --folder F --steps N"


def run_command(arguments: argparse.Namespace, unknown_arguments: list[str]) -> int:
    inputs = collect_inputs(arguments, unknown_arguments, list(_OPTIONS))
    if "steps" not in inputs.options:
        raise ValueError("--steps is required, as in: workbench train dqn CartPole-v1 --steps 20000")
    steps = parse_count("steps", inputs.options["steps"])
    every = parse_count("checkpoint_every", inputs.options.get("checkpoint_every", max(1, steps // 10)))
    run, output_directory = _open_run(inputs)
    with closing(run):
        run.stages[:] = [stage for stage in run.stages if not isinstance(stage, Checkpointer)]
        run.stages.append(Checkpointer(output_directory, every))
        if run.steps:
            print(f"Resuming from step {run.steps:,} in {output_directory}", file=sys.stderr)
        run.save(output_directory)  # fails before training if the directory is unusable
        with wrap_run_errors():
            _train_run(run, steps, output_directory, not arguments.quiet)
            print(f"{run.name}, {run.steps:,} steps, saved in {output_directory}")
            if run.source is not None:
                print(run.evaluate())
    return 0


def _train_run(run: Run, steps: int, output_directory: Path, progress: bool) -> None:
    try:
        run.train(max(0, steps - run.counted_steps), progress=progress)
    except KeyboardInterrupt:
        run.save(output_directory)
        print(f"Stopped at step {run.steps:,} and saved. The same command resumes it.", file=sys.stderr)
        raise
    run.save(output_directory)
    run.history.to_csv(output_directory)


def _open_run(inputs: Inputs) -> tuple[Run, Path]:
    algorithm_name, env_name, directory_name = (
        None if inputs.options.get(key) is None else str(inputs.options[key]) for key in ("algorithm", "env", "folder")
    )
    algorithm = None if algorithm_name is None else inputs.find_algorithm(algorithm_name)
    settings, env = inputs.settings, import_env(env_name)
    code = {name: value for name, value in settings.items() if name in LIST_SETTINGS or is_code(value)}
    code |= {} if algorithm is None else {"algorithm": algorithm}
    if algorithm is None or (env is None and (algorithm.pipeline.needs_env or "dataset" not in settings)):
        if directory_name is None or env is not None or settings.keys() - {"device", *code}:
            raise ValueError(
                "Name an algorithm and an env (offline: a --dataset), or only the --folder of a saved run, its code "
                "and --steps"
            )
        return load_run(directory_name, **settings | code), Path(directory_name).expanduser()
    run = experiment(algorithm, env, **settings)
    task_name = env_name or Path(settings["dataset"]).stem
    default_name = re.sub(r"[^\w.-]+", "-", f"{algorithm}-{task_name}-{run.settings.seed}")
    output_directory = Path("runs", default_name) if directory_name is None else Path(directory_name).expanduser()
    if not (output_directory / FILE_NAME).exists():
        return run, output_directory
    checkpoint = Checkpoint(output_directory)
    assert run.recipe is not None
    requested = run.recipe.data(run.settings)
    has_other_presets = (
        checkpoint.recipe is not None and checkpoint.recipe["presets"] != get_package_versions()["workbench"]
    )
    differences = {
        name: (value, requested["settings"][name])
        for name, value in checkpoint.find_differing_settings(requested["settings"]).items()
        if name in settings or not has_other_presets
    }
    tunable = {name: differences.pop(name) for name in run.get_tunable_types() if name in differences}
    _reject_differences(output_directory, _find_spec_differences(checkpoint.recipe or {}, requested) | differences)
    if has_other_presets:
        run.close()
        run = load_run(output_directory, env, device=run.settings.device, **code)
    else:
        run.restore_checkpoint(checkpoint, True, "Choose another --folder.")
    # A stage may have changed a setting, and the command gives its initial value.
    initial = {change.setting: change.old for change in reversed(run.history.changed)}
    _reject_differences(output_directory, {name: (initial.get(name, old), new) for name, (old, new) in tunable.items()})
    return run, output_directory


def _find_spec_differences(saved: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """The saved and the requested value of what is not a plain setting."""
    values: dict[str, Any] = {name: (saved.get(name), requested[name]) for name in ("algorithm", "env")}
    if saved.get("env") is None and requested["env"] is None:
        values["env"] = (saved.get("env_maker", requested["env_maker"]), requested["env_maker"])
    for name in sorted(set(saved.get("needs", ())) ^ set(requested["needs"])):
        values[name] = [
            "module:name" if name in spec.get("needs", ()) else spec.get("settings", {}).get(name)
            for spec in (saved, requested)
        ]
    if fingerprint(saved.get("dataset")) != fingerprint(requested["dataset"]):
        values["dataset"] = ("another dataset", "this one")
    if fingerprint(saved.get("reward_signals")) != fingerprint(requested["reward_signals"]):
        values["reward_signals"] = ("other signals", "these")
    return values


def _reject_differences(output_directory: Path, values: dict[str, Any]) -> None:
    """Restoring would silently replace the requested values with the saved ones."""
    for name, (saved, requested) in values.items():
        if saved != requested:
            raise ValueError(
                f"{output_directory} holds a run with {name}={format_value(saved)}, not {format_value(requested)}. "
                "Choose another --folder."
            )
