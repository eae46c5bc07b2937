"""The result of `check_algorithm`."""

from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import pandas as pd


class ProbeResult(NamedTuple):
    probe: str
    action_space: str
    quantity: str
    expected: str
    actual: str
    passed: bool
    implication: str
    """Empty if it passed."""


@dataclass(frozen=True, repr=False)
class ProbeReport:
    """`results` has the checks that were made, and `skipped` the reason for each that does not apply."""

    algorithm: str
    results: tuple[ProbeResult, ...]
    skipped: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)

    @property
    def failed_probes(self) -> list[str]:
        """Their names, in order of dependence: the first is the most likely cause of the others."""
        return list(dict.fromkeys(result.probe for result in self.results if not result.passed))

    def table(self) -> pd.DataFrame:
        """One row for each check, with the fields of `ProbeResult` as columns."""
        return pd.DataFrame(self.results)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """Without the measured numbers, which differ between machines."""
        failures = [
            f"FAILED {result.probe} ({result.action_space}, {result.quantity}): {result.implication}"
            for result in self.results
            if not result.passed
        ]
        return "\n  ".join([self._format_summary(), *failures, *self.skipped])

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            table = self.table().to_html(index=False)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.skipped)
        return f"<p><b>{escape(self._format_summary())}</b></p>{table}{notes}"

    def _format_summary(self) -> str:
        if self.passed:
            action_types = " and ".join(dict.fromkeys(result.action_space for result in self.results))
            return f"{self.algorithm} passed all {len(self.results)} checks, with {action_types} actions"
        failure_count = sum(not result.passed for result in self.results)
        return f"{self.algorithm} failed {failure_count} of {len(self.results)} checks"
