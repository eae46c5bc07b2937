"""The `workbench` command."""

from __future__ import annotations

import argparse
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module

import gymnasium as gym

from workbench.cli.errors import RunFailed

_COMMANDS = {
    "lab": "copy the notebooks into a directory and open JupyterLab there",
    "train": "train one run, or resume it",
    "evaluate": "play greedy episodes with a saved run",
    "sweep": "train a grid of settings with several seeds, and compare them",
}
_INPUT_ERRORS = (ValueError, TypeError, OSError, ImportError, MemoryError, gym.error.Error)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a run failed, 2 for bad input, and 130 after an interrupt."""
    argument_list = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("workbench", description="A reinforcement-learning research workbench.")
    parser.epilog = "For a start: workbench train dqn CartPole-v1 --steps 20000"
    parser.add_argument("--version", action="version", version=import_module("workbench").__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {
        name: commands.add_parser(name, help=description, description=description)
        for name, description in _COMMANDS.items()
    }
    if not argument_list:
        parser.print_help(sys.stderr)
        return 2
    name = parser.parse_args(argument_list[:1]).command
    command_parser = parsers[name]
    command_parser.allow_abbrev = False
    command_parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    # A scheduler's SIGTERM gets the same orderly stop as Ctrl-C.
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        command = import_module(f"workbench.cli.{name}")  # only this one, since torch takes seconds
        with warnings.catch_warnings():
            warnings.showwarning = _create_warning_printer()
            command.add_arguments(command_parser, argument_list[1:])
            return command.run_command(*command_parser.parse_known_intermixed_args(argument_list[1:]))
    except KeyboardInterrupt:
        return 130
    except (RunFailed, *_INPUT_ERRORS) as error:
        if "--traceback" in argument_list:
            raise
        print(f"workbench {name}: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1 if isinstance(error, RunFailed | FloatingPointError) else 2
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _create_warning_printer() -> Callable[..., None]:
    """Shows each once, without its source line and Gymnasium's colours."""
    shown = set()

    def print_warning(message: object, *_: object, **__: object) -> None:
        if (text := re.sub(r"\x1b\[\d+m(WARN: )?", "", str(message))) not in shown:
            shown.add(text)
            print(f"warning: {text}", file=sys.stderr)

    return print_warning
