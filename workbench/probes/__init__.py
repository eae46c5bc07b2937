"""Checks an algorithm on tiny envs whose values and optimal actions are known."""

from workbench.probes.report import ProbeReport
from workbench.probes.runner import check_algorithm

__all__ = ["ProbeReport", "check_algorithm"]
