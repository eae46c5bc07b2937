"""Expands a sweep's arguments into runs. Each run's directory is named by a digest of its inputs."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator

from workbench.agents.config import Code
from workbench.algorithms.registry import get_algorithm
from workbench.algorithms.resolution import resolve
from workbench.core.checks import Natural, validate_value
from workbench.core.fingerprint import fingerprint
from workbench.core.introspection import is_installed
from workbench.core.workers.payloads import pack_object
from workbench.core.workers.snapshots import find_env_constants
from workbench.envs.self_play import resolve_game
from workbench.imitation.cloning import as_demonstrations, as_policy
from workbench.nets.seeding import seed_torch
from workbench.studies.jobs import Job
from workbench.studies.labels import create_label, deduplicate_labels, format_setting, is_code
from workbench.studies.study import COLUMNS, Study, Trial
from workbench.training.reward_mixer import read_reward_signals

MAX_RUN_COUNT = 100_000
_RESERVED_ARGUMENTS = {
    "seed": "seeds=",
    "algorithm": "a list of algorithms",
    "env": "a list of envs",
    "steps": "steps=",
}
_READERS = {
    "demos": as_demonstrations,
    "dataset": as_demonstrations,
    "policy": as_policy,
    "reward_signals": read_reward_signals,
}
Axis = list[tuple[Any, dict[str, Any]]]
"""For each choice along one axis of the grid, its label and the settings that it overrides."""


def plan_study(template: Job, grid: Mapping[str, Any], seeds: Any, output_directory: Path) -> Study:
    """`template` has the sweep's algorithms, envs and fixed settings. An unknown or bad setting raises here."""
    _reject_reserved_names(template.settings)
    fixed: dict[str, Any] = {"algorithm": template.algorithm, "threads": 1} | _load_files(template.settings)
    axes = _create_axes(template, grid)
    envs = _convert_to_list("env", template.env) if isinstance(template.env, list | tuple) else [template.env]
    if any(env is None for env in envs):
        raise ValueError("env=None: a sweep needs an env to score its runs on, also for an offline algorithm")
    seeds = _convert_to_list("seeds", range(int(seeds)) if isinstance(seeds, Integral) else seeds)
    seeds = [validate_value("seed", seed, Natural) for seed in seeds]
    if math.prod(map(len, [*axes.values(), envs, seeds])) > MAX_RUN_COUNT:
        raise ValueError(f"The sweep has over {MAX_RUN_COUNT:,} runs; reduce grid, env or seeds")

    rows: list[dict[str, Any]] = []
    trials: list[Trial] = []
    env_names: list[str] = []
    for choices in itertools.product(*axes.values()):
        settings = fixed | {name: value for _, overrides in choices for name, value in overrides.items()}
        algorithm = get_algorithm(settings.pop("algorithm"))
        for name, code_type in algorithm.code_settings.items():
            if name in settings and code_type is not Code.OTHER:
                _reject_shared_weights(name, settings[name], is_loss=code_type is Code.LOSS)
        jobs = [
            _resolve_job(dataclasses.replace(template, algorithm=algorithm, env=env, settings=settings)) for env in envs
        ]
        # The first row's names serve for all, because a game has one name in self-play and another as an env.
        env_names = env_names or deduplicate_labels([name for _, name, _ in jobs])
        for ((job, _, key), name), seed in itertools.product(zip(jobs, env_names, strict=True), seeds):
            origin = {**(job.origin or {}), "row": len(rows)}
            seeded = dataclasses.replace(job, settings=settings | {"seed": seed}, origin=origin)
            trials.append(Trial(len(rows), name, seed, seeded, output_directory / f"{key}-seed-{seed}"))
        rows.append({heading: label for heading, (label, _) in zip(axes, choices, strict=True)})
    if len({trial.directory for trial in trials}) < len(trials):
        raise ValueError("The sweep has the same run twice; a seed, an env or a value in the grid is repeated")
    return Study(rows, trials)


def _create_axes(template: Job, grid: Mapping[str, Any]) -> dict[str, Axis]:
    """The axes by their column headings."""
    axes: dict[str, Axis] = {}
    if isinstance(template.algorithm, Iterable) and not isinstance(template.algorithm, str):
        algorithms = [get_algorithm(algorithm) for algorithm in _convert_to_list("algorithm", template.algorithm)]
        names = deduplicate_labels([algorithm.name for algorithm in algorithms])
        axes["algorithm"] = [(name, {"algorithm": value}) for name, value in zip(names, algorithms, strict=True)]
    _reject_reserved_names(grid)
    for heading, choices in grid.items():
        if heading in COLUMNS:
            raise ValueError(f"A study has its own column {heading!r}; use named variants under another heading")
        if isinstance(choices, Mapping):
            axes[heading] = _parse_variants(heading, choices)
            continue
        if heading in template.settings:
            raise ValueError(f"{heading} is both in the grid and a fixed setting")
        values = _convert_to_list(f"grid[{heading!r}]", choices)
        labels = deduplicate_labels([create_label(value) for value in values])
        axes[heading] = [(label, _load_files({heading: value})) for label, value in zip(labels, values, strict=True)]
    varied = Counter(name for axis in axes.values() for name in {name for _, overrides in axis for name in overrides})
    if duplicates := [name for name, count in varied.items() if count > 1]:
        raise ValueError(f"{duplicates[0]} is set by two entries of the grid")
    return axes


def _parse_variants(heading: str, variants: Mapping[Any, Any]) -> Axis:
    if not variants or not all(isinstance(settings, Mapping) for settings in variants.values()):
        raise TypeError(f"grid[{heading!r}] must be a list of values, or a dict from names to dicts of settings")
    _reject_reserved_names(name for settings in variants.values() for name in settings if name != "algorithm")
    return [(str(name), _load_files(settings)) for name, settings in variants.items()]


def _resolve_job(job: Job) -> tuple[Job, str, str]:
    """The job with its env's spec; the env's name; and a digest of all but the seed, presets and code included."""
    settings = dict(job.settings)
    demos = settings.pop("demos", None)
    algorithm, source, resolved, parts = resolve(job.algorithm, job.env, demos is not None, settings)
    job = dataclasses.replace(
        job,
        spec=_get_env_spec(source.name),
        resolved_settings={name: format_setting(value) for name, value in resolved},
        patches=(*job.patches, *find_env_constants(source.first)),
    )
    if source.first is not job.env:
        source.first.close()
    defaults = {name: field.default for name, field in algorithm.agent_class.config_class.model_fields.items()}
    parts = {name: part for name, part in parts.items() if part is not defaults.get(name)}
    version, classes = import_module("workbench").__version__, [algorithm.agent_class, algorithm.pipeline]
    digest_inputs = [version, algorithm.name, job.env, job.spec, job.evaluation_steps, job.episodes, demos]
    digest_inputs += [classes, job.patches, sys.version_info[:2]]
    try:
        pack_object(job)
        code = parts | {"demos": demos} | {name: value for name, value in resolved if is_code(value)}
        identities = {name: [create_label(part), fingerprint(part)] for name, part in code.items() if part is not None}
        identities["algorithm"] = [algorithm.name, fingerprint([classes, algorithm.presets])]
        env = [repr(game) if (game := resolve_game(job.env)) else source.name, fingerprint([game or job.env, job.spec])]
        job = dataclasses.replace(job, origin={"env": env, "parts": identities})
        return job, source.name, fingerprint([*digest_inputs, sorted((dict(resolved) | parts).items())])[:16]
    except Exception as error:
        raise ValueError(
            f"The algorithm, env or a setting holds something that cannot be sent to a worker: {error}"
        ) from error


def _get_env_spec(name: str) -> EnvSpec | None:
    spec = gym.registry.get(name)
    if spec is not None and isinstance(spec.entry_point, str) and not is_installed(spec.entry_point.split(":")[0]):
        return dataclasses.replace(spec, entry_point=load_env_creator(spec.entry_point))  # type: ignore[arg-type]
    return spec


def _reject_reserved_names(names: Iterable[str]) -> None:
    for name in names:
        if name in _RESERVED_ARGUMENTS:
            raise ValueError(f"{name} is not a setting of a sweep; use {_RESERVED_ARGUMENTS[name]}")


def _reject_shared_weights(name: str, part: Any, *, is_loss: bool) -> None:
    """Seeds that start from the same weights are not independent samples. A `policy` is a deliberate start."""
    if isinstance(part, torch.nn.Module):
        if not is_loss or _get_trainable_parameters(part):
            class_name = type(part).__name__
            factory = f"functools.partial({class_name}, ...)" if is_loss else f"lambda: {class_name}(...)"
            raise TypeError(
                f"{name} is an instance of {class_name}, so all seeds would share its initial weights. Pass the class "
                f"({name}={class_name}) or a function without arguments that creates one ({name}={factory})."
            )
    elif callable(part) and not is_loss and not isinstance(part, type):
        with seed_torch(0):  # leaves the global generator unchanged
            first, second = part(), part()
        if (parameters := _get_trainable_parameters(first)) and parameters == _get_trainable_parameters(second):
            raise TypeError(
                f"The function given as {name} returns an existing instance, so all seeds would share its initial "
                "weights. Pass the class, or a function that creates a new network on each call."
            )


def _get_trainable_parameters(module: Any) -> set[int]:
    parameters = module.parameters() if isinstance(module, torch.nn.Module) else ()
    return {id(parameter) for parameter in parameters if parameter.requires_grad}


def _load_files(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Files are read here, since workers may not see them, and since their content is what counts."""
    files = {name: read(settings[name]) for name, read in _READERS.items() if settings.get(name) is not None}
    return {**settings, **files}


def _convert_to_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of values, not {values!r:.60}")
    items = [
        value.item() if isinstance(value, np.generic) else value
        for value in itertools.islice(values, MAX_RUN_COUNT + 1)
    ]
    if not items:
        raise ValueError(f"{name} is empty")
    return items
