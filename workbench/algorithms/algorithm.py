"""An algorithm: an agent class, the pipeline that trains it, and its presets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model

from workbench.agents import Agent
from workbench.agents.config import Code, get_code_settings
from workbench.agents.imitation import Imitator
from workbench.algorithms.pipelines import Pipeline, Preset
from workbench.core.checks import Count, Natural, NonNegative


class CloningSettings(BaseModel):
    """The options of the `BCModule` that `demos=` adds."""

    bc_strength: NonNegative = 1.0
    bc_steps: Natural = 0
    bc_batch_size: Count | None = None
    bc_num_epoch: Count = 3
    bc_samples_per_update: Natural = 0


@dataclass(frozen=True, repr=False)
class Algorithm:
    """What `experiment` and `sweep` take, either itself or, after `register_algorithm`, by name.

    Args:
        presets: layers of settings by key, which apply in this order: "default"; "demos"; the kinds of task
            ("discrete", "continuous", "goal", "image", "game", "puzzle"); the env's family ("atari", "minatar",
            "minigrid", "mujoco", "fetch"); its id; "clone". Without any, a subclass of a built-in agent gets that
            agent's.
    """

    name: str
    agent_class: type[Agent]
    pipeline: type[Pipeline]
    presets: Mapping[str, Preset] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"\w[\w.+-]{0,79}", self.name)):
            raise ValueError(f"name={self.name!r}: expected up to 80 letters, digits, '-', '_', '+' and '.'")
        object.__setattr__(self, "name", self.name.lower())
        for argument, base in (("agent_class", Agent), ("pipeline", Pipeline)):
            if not (isinstance(value := getattr(self, argument), type) and issubclass(value, base)):
                raise TypeError(f"{argument}={value!r:.80}: expected a subclass of wb.{base.__name__}")

    @property
    def settings_class(self) -> type[BaseModel]:
        """The model of `run.settings`: the pipeline's and the agent's settings that are data."""
        return _create_settings_class(self.agent_class.config_class, self.pipeline.config_class, self.can_imitate)

    @property
    def code_settings(self) -> dict[str, Code]:
        """The settings that only Python can give."""
        return get_code_settings(self.agent_class.config_class) | dict.fromkeys(
            ("stages", "dataset", "reward_signals"), Code.OTHER
        )

    @property
    def can_imitate(self) -> bool:
        return issubclass(self.agent_class, Imitator)

    def list_setting_names(self) -> list[str]:
        return [*self.settings_class.model_fields, *self.code_settings]

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Algorithm({self.name!r}, {self.agent_class.__name__}, {self.pipeline.__name__})"


@cache
def _create_settings_class(config_class: type[BaseModel], base: type[BaseModel], can_imitate: bool) -> type[BaseModel]:
    excluded = {*get_code_settings(config_class), "seed"}
    # Where both have a field, such as gamma, the agent's declaration holds, and both get the value.
    fields = config_class.model_fields | (CloningSettings.model_fields if can_imitate else {})
    definitions: Any = {name: (field.annotation, field) for name, field in fields.items() if name not in excluded}
    return create_model(f"{config_class.__name__.removesuffix('Config')}Settings", __base__=base, **definitions)
