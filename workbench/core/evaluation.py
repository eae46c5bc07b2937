"""The result of evaluating a policy."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray | None
    """None if the env reports neither `is_success` nor `success`."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else float(self.successes.mean())

    def __repr__(self) -> str:
        success = "" if self.success_rate is None else f", success {self.success_rate:.0%}"
        return f"Evaluation({len(self.returns)} episodes, return {self.mean:.4g} ± {self.std:.3g}{success})"
