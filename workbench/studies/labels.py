"""Text for the values of settings in a study's tables. It is the same in every process."""

from __future__ import annotations

import dataclasses
from collections import Counter
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from workbench.core.schedules import Interpolation
from workbench.nets.optimizers import AdamConfig


def create_label(value: Any) -> Any:
    """A number or string itself, and a short description of anything else."""
    return value if isinstance(value, str | int | float) and not isinstance(value, Enum) else _describe_value(value)


def format_setting(value: Any) -> str:
    """The text of a setting in a result file."""
    is_described = is_code(value) or isinstance(value, AdamConfig | BaseModel | Enum | Path)
    return _describe_value(value) if is_described else repr(value)


def is_code(value: Any) -> bool:
    """Whether only a digest identifies `value`, and its repr does not."""
    return (callable(value) and not isinstance(value, Interpolation)) or " at 0x" in repr(value)


def deduplicate_labels(labels: list[Any]) -> list[Any]:
    """Appends its position to each label that occurs more than once."""
    counts = Counter(labels)
    return [f"{label} #{index + 1}" if counts[label] > 1 else label for index, label in enumerate(labels)]


def _describe_value(value: Any) -> str:
    match value:
        case Enum():
            return str(value.name)
        case BaseModel():
            return _format_call(type(value).__name__, (), dict(value))
        case None | str() | int() | float() | dict():
            return repr(value)
        case list() | tuple() if is_code(value) or any(map(is_code, value)):
            return f"[{', '.join(map(_describe_value, value))}]"
        case partial():
            return _format_call(_describe_value(value.func), value.args, value.keywords)
        case AdamConfig():
            defaults = dataclasses.asdict(AdamConfig())
            changed = {name: item for name, item in dataclasses.asdict(value).items() if item != defaults[name]}
            return _format_call("AdamConfig", (), changed)
    is_record = dataclasses.is_dataclass(type(value)) and " at 0x" not in repr(value)
    if is_record or isinstance(value, list | tuple | Path):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)


def _format_call(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    texts = [*map(_describe_value, arguments), *(f"{key}={_describe_value(item)}" for key, item in keywords.items())]
    return f"{name}({', '.join(texts)})"
