"""Marks the settings that may change during a run."""

import sys
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, Field
from pydantic_core import core_schema

from workbench.core.checks import Count, Fraction
from workbench.core.schedules import Cosine, Interpolation, Linear, evaluate_schedule


@dataclass(frozen=True)
class Tunable:
    """In `Annotated[float, Tunable(low, high)]`: `run.set` can change the setting, and it gets a slider.

    A float also accepts a schedule. `low` and `high` are only the slider's range; `pydantic.Field` sets limits.
    """

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError(f"Tunable needs low < high, and low > 0 with log=True; got {self.low} and {self.high}")

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        schema = handler(source)
        return schema if source is int else core_schema.no_info_wrap_validator_function(_validate_schedule, schema)


def _validate_schedule(value: Any, validate: Any) -> Any:
    if not callable(value):
        return validate(value)
    for sample in (value.start, value.end) if isinstance(value, Interpolation) else (evaluate_schedule(value, 0),):
        validate(sample or sys.float_info.min)  # a positive setting may be annealed to 0
    return value


def _check_fraction(value: float | Linear) -> float | Linear:
    if isinstance(value, Linear) and not (0 <= value.start <= 1 and 0 <= value.end <= 1):
        raise ValueError("must lie between 0 and 1")
    return value


def get_field_type(model: type[BaseModel], name: str) -> Any:
    """The annotation of a field, with its constraints and markers."""
    field = model.model_fields[name]
    return Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation


def find_marker[Marker](field_type: Any, marker_class: type[Marker]) -> Marker | None:
    return next((item for item in get_args(field_type)[1:] if isinstance(item, marker_class)), None)


def get_marked_fields(model: type[BaseModel], marker_class: type) -> dict[str, Any]:
    """The types of the fields of `model` that are annotated with a `marker_class`, by name."""
    field_types = {name: get_field_type(model, name) for name in model.model_fields}
    return {name: field_type for name, field_type in field_types.items() if find_marker(field_type, marker_class)}


LearningRate = Annotated[float, Field(ge=0, le=10), Tunable(1e-5, 1e-1, log=True)]
OwnLearningRate = Annotated[float, Field(ge=0, le=10)] | Linear | Cosine | None
"""One optimiser's rate, which its state stores and which therefore cannot be code. None stands for `lr`."""
Discount = Annotated[Fraction, Tunable(0.8, 1)]
TunableFraction = Annotated[Fraction, Tunable(0, 1)]
BatchSize = Annotated[Count, Tunable(8, 1024, log=True)]
LinearFraction = Annotated[Fraction | Linear, AfterValidator(_check_fraction)]
"""For a setting that a buffer's file stores, which therefore cannot be code."""
