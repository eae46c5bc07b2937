"""`workbench lab`"""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path

from workbench.core.array_files import replace_atomically
from workbench.core.extras import require_extra

_PACKAGE = Path(__file__).parents[1]
_VALUE_FLAGS = ("port", "ip", "browser")
"""JupyterLab's usual flags. Unless they are known here, the 8890 of `--port 8890` is parsed as the directory."""


def add_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument(
        "directory", nargs="?", type=Path, default=Path("workbench-notebooks"), help="default: %(default)s"
    )
    parser.add_argument("--copy-only", action="store_true", help="do not open JupyterLab")
    for name in _VALUE_FLAGS:
        parser.add_argument(f"--{name}", help="for JupyterLab")
    parser.epilog = "Other flags, written as --name or --name=value, go to JupyterLab."


def run_command(arguments: argparse.Namespace, unknown_arguments: list[str]) -> int:
    unknown_arguments = [
        f"--{name}={value}" for name in _VALUE_FLAGS if (value := getattr(arguments, name))
    ] + unknown_arguments
    if arguments.copy_only and unknown_arguments:
        raise ValueError(f"{unknown_arguments[0]} is for JupyterLab, which --copy-only does not open")
    if not arguments.copy_only:
        require_extra("lab")
    directory = arguments.directory.expanduser().resolve()
    # A wheel has them inside the package, and a clone has them beside it.
    notebooks = sorted(_PACKAGE.glob("notebooks/*.ipynb")) or sorted(_PACKAGE.parent.glob("notebooks/*.ipynb"))
    if not notebooks:
        raise FileNotFoundError(f"The notebooks are missing from {_PACKAGE}; install the package again")
    new_notebooks = [notebook for notebook in notebooks if not os.path.lexists(directory / notebook.name)]
    for notebook in new_notebooks:
        with replace_atomically(directory / notebook.name) as temporary_path:
            shutil.copyfile(notebook, temporary_path)
    kept_count = len(notebooks) - len(new_notebooks)
    print(f"Copied {len(new_notebooks)} notebooks to {directory}, and left {kept_count} as they were.", flush=True)
    if arguments.copy_only:
        return 0
    from jupyterlab.labapp import LabApp

    location_flags = [f"--ServerApp.root_dir={directory}", f"--LabApp.default_url=/lab/tree/{notebooks[0].name}"]
    LabApp.launch_instance([*location_flags, *unknown_arguments])
    return 0
