"""Distinguishes a failed run from invalid input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class RunFailed(Exception):
    """The input was valid, but the env, the agent or the disk raised an error."""


@contextmanager
def wrap_run_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunFailed(f"the run failed (--traceback shows where). {type(error).__name__}: {error}") from error


def load_run(directory: str | os.PathLike[str], env: Any = None, **options: Any) -> Any:
    """`wb.load`, with the command line's remedy for missing code."""
    from workbench.assembly import load  # `workbench lab` must not wait for torch

    try:
        return load(directory, env, **options)
    except ValueError as error:
        if "register_algorithm" in str(error) or "wb.load(" in str(error):
            error.add_note("On the command line, name each piece of code with its flag, as in --algorithm module:Name.")
        raise
