"""The optional dependencies, and the error for a missing one."""

import re
import sys
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple


class Extra(NamedTuple):
    purpose: str
    modules: tuple[str, ...]


EXTRAS = {
    "lab": Extra("Opening JupyterLab", ("jupyterlab",)),
    "box2d": Extra("This env", ("Box2D",)),
    "atari": Extra("This env", ("ale_py",)),
    "mujoco": Extra("This env", ("mujoco",)),
    "robotics": Extra("This env", ("gymnasium_robotics", "mujoco")),
    "minari": Extra("Reading a Minari dataset", ("minari", "h5py")),
    "openspiel": Extra("OpenSpielGame", ("pyspiel",)),
    "ray": Extra("backend='ray'", ("ray",)),
    "tensorboard": Extra("Exporting to TensorBoard", ("tensorboard",)),
}


def get_extra_requirements(name: str) -> list[str]:
    """Return the requirements that the installed distribution declares for the extra `name`, without markers."""
    declared = (line.partition(";") for line in metadata.requires("workbench") or ())
    return [requirement.strip() for requirement, _, marker in declared if f'extra == "{name}"' in marker]


def require_extra(name: str) -> None:
    """Raise if `name` is not installed. The command lists its packages: `workbench[name]` may be another project."""
    extra = EXTRAS[name]
    if not all(map(find_spec, extra.modules)):
        words = [sys.executable, "-m", "pip", "install", *get_extra_requirements(name)]
        # Double quotes, because every shell supports them.
        command = " ".join(word if re.fullmatch(r"[\w./:\\-]+", word) else f'"{word}"' for word in words)
        raise ModuleNotFoundError(f"{extra.purpose} needs the {name} extra. Install it with: {command}") from None
