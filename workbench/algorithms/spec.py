"""How `experiment` was called, so that a checkpoint can be built again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from workbench.agents import Policy
from workbench.algorithms.algorithm import Algorithm, CloningSettings
from workbench.checkpoint.codec import CheckpointCodec
from workbench.checkpoint.settings import dump_settings
from workbench.core.plain_data import NotPlainDataError
from workbench.demos import Demonstrations
from workbench.envs.game_2048 import Game2048
from workbench.envs.in_a_row import ConnectFour, InARow, TicTacToe


@dataclass(frozen=True)
class ExperimentSpec:
    algorithm: Algorithm
    env: Any
    """As it was given, or the `Game` that it stood for."""
    parts: dict[str, Any]
    """The code settings that were given."""
    demos: Demonstrations | None
    presets: str
    """The release whose presets filled in the settings."""

    def data(self, settings: Any) -> dict[str, Any]:
        """All of the call that is data. `needs` names the arguments that are code."""
        values = {name: value for name, value in settings if self.demos or name not in CloningSettings.model_fields}
        values["device"] = str(values["device"])
        values |= (dumped := dump_settings(type(settings), values))
        parts = {name: part for name, part in self.parts.items() if part is not None}
        policy = parts.pop("policy").outline() if type(parts.get("policy")) is Policy else None
        dataset = parts.pop("dataset", None)
        is_in_buffer = self.algorithm.pipeline.needs_env and not values.get("dataset_fraction")
        signals = (
            parts.pop("reward_signals") if "reward_signals" in parts and _is_data(parts["reward_signals"]) else None
        )
        parts = {name: part for name, part in parts.items() if name != "stages" or part}
        needs = [*parts, *(name for name, value in values.items() if not _is_data(value))]
        return {
            "algorithm": self.algorithm.name,
            "has_env": self.env is not None,
            "env": _encode_env(self.env),
            "env_maker": getattr(self.env if callable(self.env) else type(self.env), "__name__", None),
            "settings": {name: value for name, value in values.items() if name not in needs},
            "dumped": list(dumped),
            "needs": needs,
            "policy": policy,
            "demos": self.demos,
            "dataset": None if is_in_buffer else dataset,
            "reward_signals": signals,
            "presets": self.presets,
        }


def decode_env(data: Any) -> Any:
    """None if it needs the user's code. Gymnasium would import the module of an id like `module:Name`."""
    if isinstance(data, dict):
        return InARow(**data)
    return data if isinstance(data, str) and ":" not in data else None


def _encode_env(env: Any) -> Any:
    if type(env) is InARow:
        return {"rows": env.shape[0], "columns": env.shape[1], "line": env.line, "gravity": env.gravity}
    if type(env) in (TicTacToe, ConnectFour, Game2048):
        return repr(env)
    return env if isinstance(env, str) else None


def _is_data(value: Any) -> bool:
    try:
        CheckpointCodec().encode(value)
    except NotPlainDataError:
        return False
    return True
