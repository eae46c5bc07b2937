"""Sweeps over settings and seeds, and the statistics to compare them."""

from workbench.studies.saved import load_study
from workbench.studies.statistics import Estimate, interquartile_mean, probability_of_improvement
from workbench.studies.study import Study
from workbench.studies.sweeping import sweep
from workbench.studies.tournament import Tournament, run_tournament

__all__ = [
    "Estimate",
    "Study",
    "Tournament",
    "interquartile_mean",
    "load_study",
    "probability_of_improvement",
    "run_tournament",
    "sweep",
]
