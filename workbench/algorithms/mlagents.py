"""Reads an ML-Agents trainer configuration into the settings of `experiment`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from workbench.agents.rewards import GAIL, RND, Curiosity, RewardSignal
from workbench.algorithms.parsing import require_unambiguous
from workbench.algorithms.registry import get_algorithm
from workbench.core.array_files import wrap_format_errors
from workbench.core.checks import Count, Natural, NonNegative, Positive, validate_value
from workbench.core.schedules import Linear
from workbench.core.tunable import get_field_type

_GROUPS = ("hyperparameters.", "network_settings.")
"""Sections whose keys older releases had at the top."""
_SYNONYMS = {
    "trainer": "trainer_type",
    "memory.memory_size": "memory_size",
    "memory.sequence_length": "sequence_length",
}
# Each key of ML-Agents 1.1.0 with our setting and ML-Agents' default, which is what a file means by omitting the key.
_SHARED_KEY_MAPPINGS: dict[str, tuple[str, Any]] = {
    "learning_rate": ("lr", 3e-4),
    "normalize": ("normalize", False),
    "env_settings.num_envs": ("n_envs", 1),
}
_KEY_MAPPINGS: dict[str, dict[str, tuple[str, Any]]] = {
    "ppo": {
        **_SHARED_KEY_MAPPINGS,
        "batch_size": ("batch_size", 1024),
        "beta": ("entropy_coef", 5e-3),
        "epsilon": ("clip", 0.2),
        "lambd": ("gae_lambda", 0.95),
        "num_epoch": ("epochs", 3),
        "time_horizon": ("time_horizon", 64),
    },
    "sac": {
        **_SHARED_KEY_MAPPINGS,
        "batch_size": ("batch_size", 128),
        "buffer_size": ("capacity", 50_000),
        "buffer_init_steps": ("warmup_steps", 0),
        "tau": ("tau", 0.005),
        "init_entcoef": ("temperature", 1.0),
    },
}
_MAX_DENOMINATOR = 8
"""Of the ratio of steps to updates, so that collecting and updating still alternate often."""
_LayerCount = Annotated[Natural, Field(le=100)]
_Schedule = Literal["linear", "constant"]
_CLONING_KEYS = ("strength", "steps", "batch_size", "num_epoch", "samples_per_update")


@dataclass(frozen=True)
class TrainerConfig:
    """For `wb.experiment(config.algorithm, env, **config.settings).train(config.max_steps)`."""

    algorithm: str
    settings: dict[str, Any]
    max_steps: int
    ignored: dict[str, Any]
    """The keys that have no effect here, with their values."""


def load_trainer_config(
    path: str | os.PathLike[str], behavior: str | None = None, n_envs: int | None = None
) -> TrainerConfig:
    """Read a YAML file: flat, under `behaviors:`, or with a section for each brain. Warns of keys it does not act on.

    `behavior` is needed only if the file has several; one that it does not list takes its `default_settings`. An
    omitted key has ML-Agents' default. `n_envs` overrides `num_envs`, as that flag of mlagents-learn does.
    """
    from workbench.core.yaml_files import read_yaml  # every run imports this file, and few need a YAML parser

    document = read_yaml(path)
    with wrap_format_errors(path, RecursionError, TypeError):
        override = {} if n_envs is None else {"env_settings": {"num_envs": n_envs}}
        config = _translate_config(_ConfigReader([*_select_sections(document, behavior), override]))
    if config.ignored:
        warnings.warn(f"These keys of {Path(path).name} have no effect here: {', '.join(config.ignored)}", stacklevel=2)
    return config


def _select_sections(document: Mapping[Any, Any], behavior: str | None) -> list[Mapping[Any, Any]]:
    """The sections that apply to the behaviour. Later ones override earlier ones."""
    keys_by_lowercase = {str(key).lower(): key for key in document}
    top_level = dict(document)
    if "behaviors" in keys_by_lowercase or "default_settings" in keys_by_lowercase:
        defaults, sections = (
            top_level.pop(keys_by_lowercase.get(key), None) or {} for key in ("default_settings", "behaviors")
        )
    elif "default" in keys_by_lowercase or all(
        isinstance(part, Mapping) and _has_trainer(part) for part in top_level.values()
    ):
        defaults, sections, top_level = top_level.pop(keys_by_lowercase.get("default"), None) or {}, top_level, {}
    else:
        defaults, sections = {}, {}
    if not all(isinstance(part, Mapping) for part in (defaults, sections)):
        raise ValueError("its behaviors and defaults must be mappings; check the indentation")
    sections = {str(name): section or {} for name, section in sections.items()}
    if behavior is None and len(sections) <= 1:
        behavior = next(iter(sections), None)
    elif behavior not in sections:
        has_defaults = any(
            document.get(keys_by_lowercase.get(key)) is not None for key in ("default_settings", "default")
        )
        differs_in_case = str(behavior).lower() in map(str.lower, sections)
        if behavior is None or differs_in_case or not has_defaults:
            raise ValueError(f"it has the behaviors {list(sections)}; choose one with behavior=")
    section = {} if behavior is None else sections.get(behavior, {})
    if not isinstance(section, Mapping):
        raise ValueError(f"{behavior} must be a mapping of settings; check the indentation")
    return [top_level, defaults, section]


def _has_trainer(section: Mapping[Any, Any]) -> bool:
    return any(str(key).lower() in ("trainer", "trainer_type") for key in section)


def _flatten_section(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from (
            _flatten_section(value, f"{prefix}{key}.")
            if value and isinstance(value, Mapping)
            else [(f"{prefix}{key}", value)]
        )


class _ConfigReader:
    """The values by their shortest names. A value that is not popped stays in `unused`, under its name in the file."""

    def __init__(self, sections: list[Mapping[Any, Any]]) -> None:
        self.unused: dict[str, tuple[str, Any]] = {}
        for section in sections:
            seen: dict[str, str] = {}
            for source_key, value in _flatten_section(section):
                name = source_key.lower().replace("-", "_").removeprefix(_GROUPS[0]).removeprefix(_GROUPS[1])
                name = _SYNONYMS.get(name, name)
                if seen.setdefault(name, source_key) != source_key:
                    raise ValueError(f"{seen[name]} and {source_key} set the same thing")
                if value is None:  # null turns a whole section of the defaults off
                    self.unused = {
                        key: entry
                        for key, entry in self.unused.items()
                        if not entry[0].lower().startswith(f"{source_key.lower()}.")
                    }
                self.unused[name] = (source_key, value)

    def has_value(self, name: str) -> bool:
        return name in self.unused and self.unused[name][1] is not None

    def has_section(self, name: str) -> bool:
        return any(self.has_value(key) for key in self.unused if f"{key}.".startswith(f"{name}."))

    def peek_value(self, name: str, value_type: Any) -> Any:
        source_key, value = self.unused.get(name, (name, None))
        if isinstance(value, bool) and value_type is not bool:
            raise ValueError(f"{source_key} cannot be {value}")
        if value is None or value_type is str:
            return value and str(value)
        normalized = value.lower() if isinstance(value, str) else value
        with suppress(ValueError, TypeError, OverflowError):
            normalized = (
                normalized if isinstance(normalized, int) else float(normalized)
            )  # pydantic takes no '5e5' for a count
        if type(validated := validate_value(source_key, normalized, value_type)) is int:
            require_unambiguous(source_key, value, [validated])
        return validated

    def pop_value(self, name: str, value_type: Any, default: Any = None) -> Any:
        value = self.peek_value(name, value_type)
        self.unused.pop(name, None)
        return default if value is None else value


def _translate_config(keys: _ConfigReader) -> TrainerConfig:
    if not keys.unused.keys() & {
        "trainer_type",
        *_KEY_MAPPINGS["ppo"],
        *_KEY_MAPPINGS["sac"],
        "max_steps",
        "hidden_units",
        "reward_signals.extrinsic.gamma",
    }:
        key_list = ", ".join(source_key for source_key, _ in keys.unused.values())
        raise ValueError(f"it has none of the keys of an ML-Agents trainer, only these: {key_list:.200}")
    algorithm = keys.pop_value("trainer_type", Literal["ppo", "sac"], "ppo")
    max_steps = keys.pop_value("max_steps", Count, 500_000)
    settings: dict[str, Any] = {}
    reward_settings = _translate_reward_signals(keys, algorithm)
    for key, (setting, default) in _KEY_MAPPINGS[algorithm].items():
        settings[setting] = keys.pop_value(key, _get_setting_type(algorithm, setting), default)
    if keys.has_value("behavioral_cloning.demo_path"):
        settings["demos"] = keys.pop_value("behavioral_cloning.demo_path", str)
        for name in _CLONING_KEYS:
            if keys.has_value(key := f"behavioral_cloning.{name}"):
                settings[f"bc_{name}"] = keys.pop_value(key, _get_setting_type(algorithm, f"bc_{name}"))
    layers = keys.pop_value("num_layers", _LayerCount, 2)
    settings["hidden"] = (keys.pop_value("hidden_units", Count, 128),) * layers
    for setting, end in _pop_linear_schedules(keys, algorithm).items():
        settings[setting] = Linear(settings[setting], end, max_steps)
    settings |= (_translate_ppo_settings if algorithm == "ppo" else _translate_sac_settings)(keys, settings["n_envs"])
    settings |= reward_settings
    return TrainerConfig(
        algorithm, settings, max_steps, {key: value for key, value in keys.unused.values() if value is not None}
    )


def _translate_reward_signals(keys: _ConfigReader, algorithm: str) -> dict[str, Any]:
    """As in ML-Agents, a file that lists signals but no `extrinsic` one learns without the env's reward."""
    names = [name for name in ("curiosity", "rnd") if keys.has_section(f"reward_signals.{name}")]
    names += ["gail"] * keys.has_value("reward_signals.gail.demo_path")
    has_extrinsic = keys.has_section("reward_signals.extrinsic") or not names
    gamma_type = _get_setting_type(algorithm, "gamma")
    gamma = keys.pop_value(f"reward_signals.{'extrinsic' if has_extrinsic else names[0]}.gamma", gamma_type, 0.99)
    settings: dict[str, Any] = {"gamma": gamma}
    strength = keys.pop_value("reward_signals.extrinsic.strength", NonNegative, float(has_extrinsic))
    if strength != 1:
        settings["extrinsic_strength"] = strength
    for name in (*names, "extrinsic"):
        if keys.peek_value(key := f"reward_signals.{name}", Any) == {}:
            keys.pop_value(key, Any)
        if keys.peek_value(f"{key}.gamma", gamma_type) == gamma:  # all signals share one critic, and so its discount
            keys.pop_value(f"{key}.gamma", gamma_type)
    update_every = 1
    if names and algorithm == "sac":
        steps_per_update = keys.peek_value("steps_per_update", Positive) or 1
        signal_steps = keys.pop_value("reward_signal_steps_per_update", Positive, steps_per_update)
        update_every = max(1, round(signal_steps / steps_per_update))
    if names:
        settings["reward_signals"] = [_pop_reward_signal(keys, name, update_every) for name in names]
    return settings


def _pop_reward_signal(keys: _ConfigReader, name: str, update_every: int) -> RewardSignal:
    def pop_option(key: str, value_type: Any, default: Any = None) -> Any:
        return keys.pop_value(f"reward_signals.{name}.{key}", value_type, default)

    width = pop_option("network_settings.hidden_units", Count) or pop_option("encoding_size", Count, 128)
    options = {
        "strength": pop_option("strength", NonNegative, 1.0),
        "lr": pop_option("learning_rate", Positive, 1e-4 if name == "rnd" else 3e-4),
        "hidden": (width,) * pop_option("network_settings.num_layers", _LayerCount, 2),
        "normalize": pop_option("network_settings.normalize", bool, False),
        "update_every": update_every,
    }
    if name != "gail":
        return (RND if name == "rnd" else Curiosity)(**options)
    if keys.peek_value("reward_signals.gail.use_vail", bool) is False:
        pop_option("use_vail", bool)
    return GAIL(pop_option("demo_path", str), pop_option("use_actions", bool, False), **options)


def _pop_linear_schedules(keys: _ConfigReader, algorithm: str) -> dict[str, float]:
    """Return the final value of each setting that changes linearly until `max_steps`."""
    schedule = keys.pop_value("learning_rate_schedule", _Schedule, "linear" if algorithm == "ppo" else "constant")
    schedules = [("lr", 0.0, schedule)]
    if algorithm == "ppo":
        schedules.append(("entropy_coef", 1e-5, keys.pop_value("beta_schedule", _Schedule, schedule)))
        schedules.append(("clip", 0.1, keys.pop_value("epsilon_schedule", _Schedule, schedule)))
    return {setting: end for setting, end, value_type in schedules if value_type == "linear"}


def _get_setting_type(algorithm: str, setting: str) -> Any:
    return get_field_type(get_algorithm(algorithm).settings_class, setting)


def _translate_ppo_settings(keys: _ConfigReader, n_envs: int) -> dict[str, Any]:
    settings = {"steps_per_collect": max(1, keys.pop_value("buffer_size", Count, 10_240) // n_envs)}
    # Newer files turn the LSTM on by having a memory section, even an empty one.
    has_section = any(
        source_key.lower().startswith(("memory.", "network_settings.memory.")) for source_key, _ in keys.unused.values()
    )
    if keys.peek_value("memory", Any) == {}:
        has_section = True
        keys.pop_value("memory", Any)
    if keys.pop_value("use_recurrent", bool, has_section):
        settings["memory_size"] = keys.pop_value("memory_size", Annotated[Count, Field(multiple_of=2)], 128)
        settings["sequence_length"] = keys.pop_value("sequence_length", Count, 64)
    return settings


def _translate_sac_settings(keys: _ConfigReader, n_envs: int) -> dict[str, Any]:
    """`steps_per_update` counts the steps of all envs, and `steps_per_collect` those of each."""
    steps_per_update = Fraction(keys.pop_value("steps_per_update", Positive, 1)) / n_envs
    if steps_per_update >= 1:
        steps, updates = steps_per_update.limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
    else:
        updates, steps = (1 / steps_per_update).limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
    return {"steps_per_collect": steps, "updates_per_collect": updates}
