"""Recording demonstrations, and cloning them."""

from workbench.imitation.bc_module import BCModule
from workbench.imitation.cloning import clone, dagger
from workbench.imitation.comparison import Comparison, compare_actions
from workbench.imitation.recording import evaluate, record

__all__ = ["BCModule", "Comparison", "clone", "compare_actions", "dagger", "evaluate", "record"]
