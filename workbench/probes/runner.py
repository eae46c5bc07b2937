"""Trains an algorithm on the probes, and decides when each has passed or failed."""

import copy
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import numpy as np
import torch

from workbench.algorithms.algorithm import Algorithm
from workbench.algorithms.pipelines import OfflinePipeline, OnPolicyPipeline
from workbench.algorithms.registry import get_algorithm
from workbench.assembly import experiment
from workbench.imitation.recording import record
from workbench.nets.seeding import seed_torch
from workbench.probes.definitions import Check, ProbeTask, ValueCheck, create_tasks
from workbench.probes.env import ActionType, ProbeEnv, State
from workbench.probes.measurement import evaluate_check, has_values
from workbench.probes.report import ProbeReport, ProbeResult
from workbench.probes.settings import choose_settings
from workbench.training.run import Run

_REQUIRED_CONSECUTIVE_PASSES = 3
"""The update count doubles between evaluations. While a slow target network converges, a value without its discount
passes through the correct one, and it leaves the accepted range within 4 times the updates that it took to enter."""
_MAX_ENV_STEPS = 2_000_000
_EPISODES_PER_STATE = 100


def check_algorithm(algorithm: str | Algorithm, **settings: Any) -> ProbeReport:
    """Train a model-free algorithm on tiny envs with known values, and report which of its properties are wrong.

    An exception from the agent is a failure in the report. Invalid `settings` raise, as in `experiment`.

    Args:
        algorithm: an `Algorithm`, or the name of a registered one.
        settings: as for `experiment`, including `seed`. They take precedence over the probes' own.
    """
    algorithm = get_algorithm(algorithm)
    runners = [
        _ProbeRunner(algorithm, action_type, choose_settings(algorithm, action_type, settings))
        for action_type in get_args(ActionType)
    ]
    results: list[ProbeResult] = []
    rejections: list[ProbeResult] = []
    skipped: list[str] = []
    for runner in runners:
        with _seed_global_generators(runner.seed):
            try:
                runner.create_run([State(bias=1.0)], episode_count=1).close()
            except Exception as error:
                rejections.append(runner.describe_error("construction", error))
                skipped.append(f"Skipped {runner.action_type} actions: {rejections[-1].actual}")
                continue
            for task in create_tasks(runner.settings["gamma"]):
                try:
                    results += runner.run_task(task)
                except Exception as error:
                    probes = dict.fromkeys(check.probe for check in task.checks)
                    results += [runner.describe_error(probe, error) for probe in probes]
        skipped += runner.skipped
    if not results:
        return ProbeReport(algorithm.name, tuple(rejections), ())
    return ProbeReport(algorithm.name, tuple(results), tuple(dict.fromkeys(skipped)))


@dataclass
class _ProbeRunner:
    """Runs the probes for one action space."""

    algorithm: Algorithm
    action_type: ActionType
    settings: dict[str, Any]
    skipped: list[str] = field(default_factory=list)

    @property
    def seed(self) -> int:
        return self.settings.get("seed", 0)

    def create_run(self, states: Sequence[State], episode_count: int) -> Run:
        """`episode_count` is the size of an offline algorithm's random dataset."""
        create_env = partial(ProbeEnv, states, self.action_type)
        settings = copy.deepcopy(self.settings)  # a network that the user gave must not be trained
        if issubclass(self.algorithm.pipeline, OfflinePipeline):
            action_space = create_env().action_space
            action_space.seed(self.seed)
            settings["dataset"] = record(create_env, lambda obs: action_space.sample(), episode_count, self.seed)
        return experiment(self.algorithm, create_env, **settings)

    def run_task(self, task: ProbeTask) -> list[ProbeResult]:
        """Train until the checks have passed repeatedly, or one fails after the task's `update_budget`."""
        with ExitStack() as stack:
            runs = [
                stack.enter_context(closing(self.create_run(states, _EPISODES_PER_STATE * len(states))))
                for states in task.envs
            ]
            _train_until(runs[0], 1)
            checks = [check for check in task.checks if self._is_applicable(check, runs[0])]
            results: list[ProbeResult] = []
            update_count, pass_count = task.initial_update_count, 0
            while checks and pass_count < _REQUIRED_CONSECUTIVE_PASSES:
                for run in runs:
                    _train_until(run, update_count)
                results = [evaluate_check(check, [run.agent for run in runs], self.action_type) for check in checks]
                pass_count = pass_count + 1 if all(result.passed for result in results) else 0
                if not pass_count and update_count >= task.update_budget:
                    break
                update_count *= 2
            return results

    def describe_error(self, probe: str, error: Exception) -> ProbeResult:
        cause = re.sub(r" at 0x[0-9a-fA-F]+", "", f"{type(error).__name__}: {error}")  # addresses differ between runs
        implication = f"The agent raised {cause}"
        if probe != "construction":
            implication += f" (If it does not support {self.action_type} actions, raise in build_networks.)"
        return ProbeResult(probe, self.action_type, "exception", "none", cause, False, implication)

    def _is_applicable(self, check: Check, run: Run) -> bool:
        """If not, the reason is added to `skipped`. `run` has just taken an update."""
        if has_values(run.agent):
            return True
        if isinstance(check, ValueCheck):
            self.skipped.append("Skipped the value checks: the agent has no predict_value")
            return False
        is_on_policy = issubclass(self.algorithm.pipeline, OnPolicyPipeline)
        # A critic that only the agent's own `prepare` uses still shows in the rollout's `value`.
        if check.needs_critic and is_on_policy and not torch.as_tensor(getattr(run.ctx.train_data, "value", 0)).any():
            self.skipped.append(f"Skipped {check.probe}: an on-policy agent without a critic cannot bootstrap")
            return False
        return True


def _train_until(run: Run, update_count: int) -> None:
    if run.advance(_MAX_ENV_STEPS, lambda: run.ctx.train_iter < update_count):
        raise RuntimeError(
            f"The run stopped after {run.steps:,} env steps with {run.ctx.train_iter} of {update_count} updates"
        )


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the generators of torch, NumPy and `random`, which a user's agent may draw from, and restore them after."""
    with seed_torch(seed):
        numpy_state, python_state = np.random.get_state(), random.getstate()
        try:
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
