"""The settings with which an algorithm learns the probes in a few hundred updates."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

from workbench.algorithms.algorithm import Algorithm
from workbench.algorithms.pipelines import OnPolicyPipeline, SearchPipeline
from workbench.algorithms.resolution import resolve
from workbench.nets.optimizers import AdamConfig
from workbench.probes.env import ActionType, ProbeEnv, State

_GAMMA, _MIN_GAMMA, _MAX_GAMMA = 0.5, 0.4, 0.6
_MIN_TAU, _MAX_EPOCHS = 0.1, 4
_COMMON: dict[str, Any] = {"hidden": (64, 64), "batch_size": 128, "stack": 1, "target_every": 10, "capacity": 20_000}
_ON_POLICY = {"n_envs": 16, "steps_per_collect": 8, "batch_size": 64}
# With n_step > 1 the buffer would discount the delayed reward, and hide an agent that does not.
_REPLAY = {"n_envs": 8, "steps_per_collect": 1, "updates_per_collect": 8, "warmup_steps": 1000, "n_step": 1}


def choose_settings(algorithm: Algorithm, action_type: ActionType, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    """`user_settings`, and those of the probes' own that `algorithm` accepts. Raises if `user_settings` are invalid."""
    if issubclass(algorithm.pipeline, SearchPipeline):
        raise ValueError(f"check_algorithm is for model-free algorithms, but {algorithm} has a SearchPipeline")
    for name in user_settings.keys() & {"dataset", "demos", "env"}:
        raise ValueError(f"check_algorithm takes no {name}=, because the probes provide their own envs and data")

    def resolve_settings(settings: Mapping[str, Any]) -> Any:
        return resolve(algorithm, partial(ProbeEnv, [State()], action_type), False, settings).settings

    defaults = resolve_settings(user_settings)
    settings = {"gamma": _GAMMA, **user_settings}
    gamma = settings["gamma"]
    if not (isinstance(gamma, Real) and _MIN_GAMMA <= float(gamma) <= _MAX_GAMMA):
        raise ValueError(
            f"gamma={gamma!r:.80}: the probes need a number from {_MIN_GAMMA} to {_MAX_GAMMA} to tell a discounted "
            f"reward from an undiscounted one. Omit gamma to use {_GAMMA}."
        )
    candidates = _COMMON | (_ON_POLICY if issubclass(algorithm.pipeline, OnPolicyPipeline) else _REPLAY)
    if isinstance(defaults.optimizer, AdamConfig):  # any other optimiser has its own rate
        candidates["lr"] = 3e-3
    if isinstance(tau := getattr(defaults, "tau", None), float) and 0 < tau < _MIN_TAU:
        candidates["tau"] = _MIN_TAU
    if getattr(defaults, "epochs", 0) > _MAX_EPOCHS:  # never more than its own: it may have no importance ratio
        candidates["epochs"] = _MAX_EPOCHS
    for name, value in candidates.items():
        with suppress(ValueError):  # the algorithm lacks the setting, or gives it another type or range
            resolve_settings({name: value} | settings)
            settings.setdefault(name, value)
    return settings
