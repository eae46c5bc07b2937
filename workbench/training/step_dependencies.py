"""Finds the parts of a run that would silently do nothing while the count of env steps stands still."""

from collections.abc import Sequence
from typing import Any

from workbench.core.schedules import Interpolation
from workbench.training.stages.checkpointer import Checkpointer
from workbench.training.stages.evaluator import Evaluator
from workbench.training.stages.off_policy import OffPolicyLearner

_UPDATE_SCHEDULES = ("lr", "clip", "entropy_coef")


def list_step_dependencies(agent: Any, stages: Sequence[Any], env_step: int) -> list[str]:
    """Each setting that waits for env steps after `env_step`, with its remedy."""
    dependencies = []
    for stage in stages:
        name = type(stage).__name__
        if isinstance(stage, Evaluator | Checkpointer):
            remedy = "run.evaluate" if isinstance(stage, Evaluator) else "run.save"
            dependencies.append(f"{name}(every={stage.every}): call {remedy} between calls of iterate")
        elif isinstance(stage, OffPolicyLearner) and env_step < stage.warmup_steps:
            dependencies.append(f"{name}(warmup_steps={stage.warmup_steps}): set warmup_steps=0")
    for name in _UPDATE_SCHEDULES:
        if isinstance(schedule := getattr(agent, name, None), Interpolation) and 0 < env_step < schedule.steps:
            dependencies.append(f"{name}={schedule}: use a constant, and change it with run.set")
    return dependencies
