"""`workbench sweep`"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.algorithms.parsing import get_setting_type, parse_grid_values, parse_setting, split_values
from workbench.cli.options import (
    Inputs,
    add_shared_arguments,
    collect_inputs,
    list_setting_names,
    normalize_key,
    normalize_keys,
    parse_file_setting,
    reject_code_in_file,
    split_names,
)
from workbench.cli.references import import_env, parse_flag
from workbench.core.checks import Count, validate_value
from workbench.studies import sweep

_EXPORT_NAMES = (
    "study.png",
    *(f"{name}.csv" for name in ("table", "runs", "scores", "episodes", "updates", "evaluations", "logs", "changes")),
)
_OPTIONS = {
    "steps": "env steps or, offline, updates of each run",
    "seeds": "how many (default: 5), or a list such as 3,4,5",
    "folder": "where the runs, the CSV files and the figure go (default: runs/sweep)",
    "workers": "default: one for each core",
    "backend": "local or ray",
    "evaluations": "how often each run is scored (default: 10)",
    "episodes": "in each evaluation (default: 10)",
    "score": "what is compared: return (the default) or success",
    "checkpoint_seconds": "between saves of a run (default: 60)",
    "keep_runs": "false deletes each run's checkpoint when it is done",
}


def add_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--grid", action="append", metavar="NAME=A,B", help="a setting's values; may be repeated")
    add_shared_arguments(parser, _OPTIONS, argv)
    parser.epilog = (
        "Several algorithms or envs go between commas, and several widths in brackets: --grid 'hidden=[64],[64,64]'. "
        "The same command resumes the sweep."
    )


def run_command(arguments: argparse.Namespace, unknown_arguments: list[str]) -> int:
    inputs = collect_inputs(arguments, unknown_arguments, [*_OPTIONS, "grid"])
    options, settings = dict(inputs.options), inputs.settings
    if missing := [name for name in ("algorithm", "env", "steps") if options.get(name) is None]:
        raise ValueError(f"A sweep needs {' and '.join(missing)}, as in: workbench sweep dqn CartPole-v1 --steps 10000")
    for name, value in settings.items():
        if isinstance(value, tuple) and not get_setting_type(name, inputs.algorithms).types & {tuple, list, Any}:
            raise ValueError(f"{name} has several values, so it belongs in the grid, as in --grid lr=3e-4,1e-3")
    setting_names = list_setting_names(inputs.algorithms)
    file_grid = normalize_keys(options.pop("grid", None) or {}, "grid", setting_names)
    flag_grid = _parse_grid_flags(arguments.grid or [], inputs)
    grid = {name: flag_grid.get(name) or _parse_file_axis(name, raw, inputs) for name, raw in file_grid.items()}
    grid |= flag_grid
    algorithms = [inputs.find_algorithm(name) for name in split_names(options.pop("algorithm"))]
    envs = [import_env(name) for name in split_names(options.pop("env"))]
    algorithm, env = (values[0] if len(values) == 1 else values for values in (algorithms, envs))
    output_directory = Path(str(options.pop("folder", None) or "runs/sweep")).expanduser()
    keep_runs = validate_value("keep_runs", options.pop("keep_runs", True), bool)
    options = {name: parse_setting(name, value) for name, value in options.items()}
    if not isinstance(seeds := options.get("seeds", 5), tuple):
        options["seeds"] = validate_value("seeds", seeds, Count)
    _require_no_other_exports(output_directory)
    study = sweep(
        algorithm,
        env,
        grid,
        folder=output_directory,
        keep_runs=keep_runs,
        progress=not arguments.quiet,
        **options,
        **settings,
    )
    study.to_csv(output_directory, overwrite=True)
    study.plot().savefig(output_directory / "study.png")
    print(study.table().to_string(index=False, float_format="{:.4g}".format, na_rep="-"))
    print(f"The runs, the CSV files and study.png are in {output_directory}", file=sys.stderr)
    for trial in study.failures:
        print(f"{study.labels[trial.setting]}, {trial.env}, seed {trial.seed} failed:\n{trial.error}", file=sys.stderr)
    return int(bool(study.failures))


def _require_no_other_exports(output_directory: Path) -> None:
    """An earlier sweep's exports may be replaced, because its runs stay in `output_directory`."""
    table_path = output_directory / "table.csv"
    has_study_table = table_path.is_file() and b"runs,failed,iqm" in table_path.read_bytes()
    if has_study_table and any(output_directory.glob("*-seed-*")):
        return
    for name in _EXPORT_NAMES:
        if (output_directory / name).exists():
            raise FileExistsError(f"The sweep would replace {output_directory / name}. Choose another --folder.")


def _parse_file_axis(heading: str, raw: Any, inputs: Inputs) -> list[Any] | dict[str, dict[str, Any]]:
    """A setting's values, or named variants. A mapping of numbers is one schedule."""
    setting_names = list_setting_names(inputs.algorithms)
    if not isinstance(raw, Mapping) or heading in setting_names:
        for item in raw if isinstance(raw, list) else split_values(str(raw)):
            reject_code_in_file(heading, item, inputs.algorithms)
        return parse_grid_values(heading, raw, inputs.algorithms)
    variants = {}
    for name, section in raw.items():
        values = normalize_keys({} if section is None else section, f"The variant {name} of {heading}", setting_names)
        variants[str(name)] = {key: _parse_variant_value(key, value, inputs) for key, value in values.items()}
    return variants


def _parse_variant_value(name: str, raw: Any, inputs: Inputs) -> Any:
    if name != "algorithm":
        return parse_file_setting(name, raw, inputs.algorithms)
    reject_code_in_file(name, raw, inputs.algorithms)
    return inputs.find_algorithm(str(raw))


def _parse_grid_flags(flags: list[str], inputs: Inputs) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for flag in flags:
        name, equals, text = flag.partition("=")
        if not equals:
            raise ValueError(f"--grid takes a name and its values, as in lr=3e-4,1e-3, not {flag!r}")
        if (key := normalize_key(name, list_setting_names(inputs.algorithms))) in grid:
            raise ValueError(f"--grid has {name} twice; put all its values in one, with commas between them")
        grid[key] = [parse_flag(key, item, inputs.algorithms) for item in split_values(text)]
    return grid
