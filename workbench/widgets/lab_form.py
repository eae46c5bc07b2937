"""The Lab's form: an algorithm, an env, and a field for each setting of the algorithm's config model."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import gymnasium as gym

from workbench.algorithms.algorithm import Algorithm, CloningSettings
from workbench.algorithms.parsing import format_value, get_setting_type, parse_setting
from workbench.algorithms.pipelines import OfflinePipeline, OffPolicyPipeline
from workbench.algorithms.registry import ALGORITHMS, check_setting_names, get_algorithm
from workbench.algorithms.resolution import resolve
from workbench.core.checks import validate_value

_FIRST_FIELDS = ("seed", "lr", "hidden", "gamma", "batch_size")
_BUNDLED_MODULES = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
"""Those of Gymnasium's envs that need no further package."""


class SettingsForm:
    state: dict[str, Any]
    """What the front end draws."""

    def __init__(self, algorithm: str | Algorithm, env: str) -> None:
        self._edits: dict[str, str] = {}
        self.select_algorithm(algorithm, env)

    def select_algorithm(self, algorithm: str | Algorithm, env: str) -> None:
        algorithm = get_algorithm(algorithm)
        if ALGORITHMS.get(algorithm.name) != algorithm:
            raise ValueError(f"The Lab stores runs by name, so pass {algorithm!r} to wb.register_algorithm first")
        self.env, self.algorithm = validate_value("env", env, str).strip(), algorithm
        names = self._list_field_names()
        self._edits = {name: text for name, text in self._edits.items() if name in names}
        self._update_state()

    def set_text(self, name: str, text: str) -> None:
        self.synchronize_registry()
        check_setting_names(self.algorithm, [name])
        self._edits = {key: value for key, value in (self._edits | {name: str(text).strip()}).items() if value}
        self._update_state()

    def clear_edits(self) -> None:
        self._edits = {}
        self._update_state()

    def synchronize_registry(self) -> bool:
        """Update the form if an algorithm has been registered or replaced, and return whether one was."""
        if has_changed := self._registry != ALGORITHMS:
            self.select_algorithm(self.algorithm.name, self.env)
        return has_changed

    def parse_settings(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        """The values of the edited fields, or of those among `names`."""
        names = self._edits if names is None else self._edits.keys() & names
        return {name: parse_setting(name, self._edits[name], [self.algorithm]) for name in names}

    def _list_field_names(self) -> list[str]:
        """The algorithm's own settings come before those that every agent has."""
        pipeline, config_class = self.algorithm.pipeline, self.algorithm.agent_class.config_class
        fields = self.algorithm.settings_class.model_fields
        names = ["dataset"] * issubclass(pipeline, OfflinePipeline)
        inherited: Any = next(base for base in config_class.__mro__ if base.__module__.startswith("workbench."))
        own_names = [name for name in config_class.model_fields if name not in inherited.model_fields]
        names += [name for name in (*_FIRST_FIELDS, *own_names, *fields) if name in fields]
        names += ["dataset"] * issubclass(pipeline, OffPolicyPipeline)
        return [name for name in dict.fromkeys(names) if name not in CloningSettings.model_fields]

    def _update_state(self) -> None:
        required = [name for name, field in self.algorithm.settings_class.model_fields.items() if field.is_required()]
        values: dict[str, Any] = {}
        error_message = ""
        try:
            values = self._resolve_settings(self.parse_settings(required))
            values = self._resolve_settings(self.parse_settings())  # some follow from others, such as n_envs
        except Exception as error:  # an env may raise anything
            error_message = str(error)
        names = [name for name in self._list_field_names() if values or name in (*required, *self._edits)]
        self._registry = dict(ALGORITHMS)
        self.state = {"algorithms": list(ALGORITHMS), "algorithm": self.algorithm.name, "env": self.env}
        self.state |= {"envs": _list_env_ids(), "formError": error_message}
        self.state["fields"] = [self._describe_field(name, values) for name in names]

    def _describe_field(self, name: str, values: dict[str, Any]) -> dict[str, Any]:
        """`switch` is a checkbox's state, or None for a text field. While a field is invalid, `values` has no edits."""
        field, is_checked = self.algorithm.settings_class.model_fields.get(name), None
        if field is not None and field.annotation is bool:
            is_checked = values.get(name, False)
            with suppress(KeyError, ValueError):
                is_checked = bool(self.parse_settings([name])[name])
        choices = " or ".join(get_setting_type(name, [self.algorithm]).choices)
        return {
            "name": name,
            "text": self._edits.get(name, format_value(values[name]) if name in values else ""),
            "edited": name in self._edits,
            "switch": is_checked,
            "hint": "a path" if field is None else "; ".join(filter(None, (field.description, choices))),
        }

    def _resolve_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        resolved = resolve(self.algorithm, self.env or None, False, settings)
        if resolved.source is not None:
            resolved.source.first.close()
        return dict(resolved.settings)


def _list_env_ids() -> list[str]:
    """Suggestions: the envs that work as installed, and those that the user registered. Any other id can be typed."""
    entry_points = {name: str(spec.entry_point) for name, spec in gym.registry.items() if spec.version is not None}
    return sorted(
        name
        for name, entry_point in entry_points.items()
        if entry_point.startswith(_BUNDLED_MODULES) or not entry_point.startswith("gymnasium.")
        if not name.startswith("GymV")
    )
