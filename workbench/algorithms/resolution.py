"""Checks the arguments of `experiment` and fills in the presets, without building an agent."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from workbench.agents import Policy
from workbench.algorithms.algorithm import Algorithm, CloningSettings
from workbench.algorithms.pipelines import Preset
from workbench.algorithms.registry import BUILT_IN, check_setting_names, get_algorithm
from workbench.core.checks import create_config
from workbench.core.spaces import get_image_shape, is_goal_space, iterate_leaf_spaces
from workbench.envs.families import find_family, get_default_stack
from workbench.envs.self_play import SelfPlay, resolve_game
from workbench.envs.source import EnvSource
from workbench.imitation.cloning import as_demonstrations, as_policy
from workbench.training.reward_mixer import read_reward_signals


class ResolvedExperiment(NamedTuple):
    algorithm: Algorithm
    source: Any
    """An `EnvSource`, or None for an offline algorithm without an env."""
    settings: Any
    parts: dict[str, Any]
    """The code settings that were given."""


def resolve(algorithm: Any, env: Any, with_demos: bool, given: Mapping[str, Any]) -> ResolvedExperiment:
    algorithm = get_algorithm(algorithm)
    check_setting_names(algorithm, given)
    if not with_demos and (unused := given.keys() & CloningSettings.model_fields.keys()):
        raise ValueError(f"{min(unused)} has no effect without demos=")
    parts = {name: given[name] for name in algorithm.code_settings if name in given}
    settings = {name: value for name, value in given.items() if name not in parts}
    source = _create_source(algorithm, env)
    if settings.get("opening_moves") and not isinstance(source, SelfPlay):
        raise ValueError("opening_moves is for the self-play of a wb.Game, not for an env")
    if "policy" in parts:
        parts["policy"] = as_policy(parts["policy"])
    if parts.get("dataset") is not None:
        parts["dataset"] = as_demonstrations(parts["dataset"])
    if parts.get("reward_signals") is not None:
        parts["reward_signals"] = read_reward_signals(parts["reward_signals"])
    keys = ["default", *["demos"] * with_demos, *_list_task_keys(source, parts.get("dataset"))]
    defaults = _merge_presets(algorithm, keys, parts.get("policy"))
    if source is not None and "atari" in keys and "stack" in algorithm.settings_class.model_fields:
        defaults.setdefault("stack", get_default_stack(source.spaces[0]))
    chosen: Any = create_config(algorithm.settings_class, defaults | settings)
    if hasattr(chosen, "n_envs"):
        env_count = chosen.n_envs if "n_envs" in settings or source is None else source.fixed_count or chosen.n_envs
        defaults = algorithm.pipeline.adapt_to_env_count(defaults, env_count)
    return ResolvedExperiment(algorithm, source, create_config(algorithm.settings_class, defaults | settings), parts)


def _create_source(algorithm: Algorithm, env: Any) -> EnvSource | None:
    if env is None:
        if algorithm.pipeline.needs_env:
            raise TypeError(f"{algorithm} needs an env: a Gymnasium id, an env, or a function that makes one")
        return None
    return EnvSource(env) if (game := resolve_game(env)) is None else algorithm.pipeline.create_game_source(game)


def _list_task_keys(source: EnvSource | None, dataset: Any) -> list[str]:
    """The kinds of the task, and then its family and its name."""
    if isinstance(source, SelfPlay):
        return ["game", *["puzzle"] * (source.rules.game.players == 1), source.name]
    if source is None and dataset is None:
        return []
    observation_space, action_space = source.spaces if source else (dataset.observation_space, dataset.action_space)
    leaves = [leaf for _, leaf in iterate_leaf_spaces(observation_space)]
    kinds = {
        "discrete": all(isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) for leaf in leaves),
        "continuous": all(leaf.dtype.kind == "f" for _, leaf in iterate_leaf_spaces(action_space)),
        "goal": is_goal_space(observation_space),
        "image": any(map(get_image_shape, leaves)),
    }
    names = [find_family(source.first, source.name, observation_space), source.name] if source else []
    return [kind for kind, applies in kinds.items() if applies] + [name for name in names if name]


def _merge_presets(algorithm: Algorithm, keys: list[str], policy: Any) -> Preset:
    presets, fields = _get_presets(algorithm), algorithm.settings_class.model_fields
    layers = [presets.get(key, {}) for key in keys]
    if isinstance(policy, Policy):
        shape: Preset = {
            name: getattr(policy, name) for name in ("stack", "memory_size", "sequence_length") if name in fields
        }
        layers += [presets.get("clone", {}), shape]
    return {name: value for layer in layers for name, value in layer.items()}


def _get_presets(algorithm: Algorithm) -> Mapping[str, Preset]:
    """Inherited presets leave out the settings that the algorithm lacks, or that its own config declares anew."""
    if algorithm.presets is not None:
        return algorithm.presets
    config_class = algorithm.agent_class.config_class
    ancestors = algorithm.agent_class.__mro__
    parent = next((built_in for base in ancestors for built_in in BUILT_IN if built_in.agent_class is base), None)
    presets = algorithm.pipeline.presets if parent is None else parent.presets or {}
    names = algorithm.settings_class.model_fields.keys()
    if parent is None:
        names_kept = names - config_class.model_fields.keys()
    else:
        own_classes = [base for base in config_class.__mro__ if base not in parent.agent_class.config_class.__mro__]
        names_kept = names - {name for base in own_classes for name in inspect.get_annotations(base)}
    return {key: {name: layer[name] for name in layer if name in names_kept} for key, layer in presets.items()}
