"""`workbench evaluate`"""

from __future__ import annotations

import argparse
import json
from contextlib import closing
from typing import Any

from workbench.algorithms.parsing import PATH_SETTINGS, parse_count, parse_setting
from workbench.algorithms.registry import ALGORITHMS
from workbench.cli.errors import load_run, wrap_run_errors
from workbench.cli.options import add_flag, get_flags, import_user_algorithms, reject_unknown_arguments
from workbench.cli.references import import_algorithm, import_env, parse_flag
from workbench.core.checks import Natural, validate_value


def add_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("folder", help="of a saved run")
    parser.add_argument("--episodes", default="20", metavar="X", help="default: 20")
    parser.add_argument("--seed", default="0", metavar="X", help="of the episodes (default: 0)")
    parser.add_argument("--env", help="another env's id, or the run's own if that was like module:Name")
    parser.add_argument("--device", default="cpu", help="default: cpu")
    parser.add_argument("--json", action="store_true", help="print the statistics and each episode's return as JSON")
    group = parser.add_argument_group("code", "The run's custom code, as module:name. A checkpoint has no code.")
    group.add_argument("--algorithm", metavar="X")
    has_algorithm = any(word.partition("=")[0] == "--algorithm" for word in argv)  # the positional is a directory
    algorithms = [*ALGORITHMS.values(), *(import_user_algorithms(argv) if has_algorithm else ())]
    parser.set_defaults(algorithms=algorithms)
    names = {name for algorithm in algorithms for name in algorithm.code_settings} - set(PATH_SETTINGS)
    for name in sorted(names | {"optimizer"}):
        add_flag(group, name, "")


def run_command(arguments: argparse.Namespace, unknown_arguments: list[str]) -> int:
    reject_unknown_arguments(unknown_arguments, [name.removeprefix("flag:") for name in vars(arguments)])
    env = import_env(arguments.env)
    episodes = parse_count("episodes", arguments.episodes)
    seed = validate_value("seed", parse_setting("seed", arguments.seed), Natural)
    code = {name: parse_flag(name, text, arguments.algorithms) for name, text in get_flags(arguments).items()}
    code |= {} if arguments.algorithm is None else {"algorithm": import_algorithm(arguments.algorithm)}
    with closing(load_run(arguments.folder, env, replay=False, device=arguments.device, **code)) as run:
        if run.source is None:
            raise ValueError(f"The run in {arguments.folder} was trained without an env. Name one with --env.")
        with wrap_run_errors():
            result = run.evaluate(episodes, seed=seed)
    report: dict[str, Any] = {"steps": run.steps, "mean": result.mean, "std": result.std}
    report |= {"success_rate": result.success_rate, "returns": result.returns.tolist()}
    report |= {"lengths": result.lengths.tolist()}
    print(json.dumps(report) if arguments.json else f"{run.name}, {run.steps:,} steps\n{result}")
    return 0
