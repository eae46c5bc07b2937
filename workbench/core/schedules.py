"""Values that change with the absolute step of a run: its env steps or, offline, its updates."""

import math
from collections.abc import Callable

from pydantic import FiniteFloat, PositiveInt
from pydantic.dataclasses import dataclass

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class Interpolation:
    start: FiniteFloat
    end: FiniteFloat
    steps: PositiveInt


@dataclass(frozen=True)
class Linear(Interpolation):
    """Moves from `start` to `end` over the first `steps` steps, then stays at `end`."""

    def __call__(self, step: int) -> float:
        if step >= self.steps:
            return self.end
        return self.start + (self.end - self.start) * step / self.steps


@dataclass(frozen=True)
class Cosine(Interpolation):
    """end + (start - end) (1 + cos(π step / steps)) / 2 (Loshchilov and Hutter 2017, eq. 5), then `end`."""

    def __call__(self, step: int) -> float:
        if step >= self.steps:
            return self.end
        return self.end + (self.start - self.end) * (1 + math.cos(math.pi * step / self.steps)) / 2


def evaluate_schedule(setting: float | Schedule, step: int) -> float:
    """The value of a constant or a schedule at `step`."""
    if not callable(setting):
        return setting
    if not math.isfinite(value := float(setting(step))):
        raise ValueError(f"The schedule {setting!r} returned {value} at step {step:,}; expected a finite number")
    return value
