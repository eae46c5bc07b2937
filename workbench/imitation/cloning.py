"""From demonstrations to a policy in one call."""

from __future__ import annotations

import math
import os
import warnings
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from workbench.agents import Policy
from workbench.core.checks import Count, Natural, validate_value
from workbench.core.progress import create_progress_bar
from workbench.core.spaces import get_image_shape, iterate_leaf_spaces
from workbench.demos import Demonstrations, load_demonstrations
from workbench.envs.source import EnvSource
from workbench.imitation.bc_module import BCModule
from workbench.imitation.dataset import CloningDataset, require_examples
from workbench.imitation.recording import record
from workbench.training.rng import TorchStateScope

_VECTOR_DEFAULTS = {"batch_size": 256, "updates_between_checks": 100}
_IMAGE_DEFAULTS = {"batch_size": 64, "updates_between_checks": 25, "lr": 1e-3, "hidden": (128,)}
_PROGRESS_AFTER_SECONDS = 20


def as_demonstrations(demos: Any) -> Demonstrations:
    return demos if isinstance(demos, Demonstrations) else load_demonstrations(demos)


def as_policy(policy: Any) -> Any:
    return Policy.load(policy) if isinstance(policy, str | os.PathLike) else policy


def clone(
    demos: Any,
    seed: int = 0,
    *,
    env: Any = None,
    validation: float = 0.1,
    patience: int = 6,
    max_updates: int | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
    **options: Any,
) -> Policy:
    """Train a `Policy` until its loss on held-out episodes stops falling, and return it at its best.

    A flow's loss is too noisy for that, so it trains for `max_updates` while its learning rate falls to 0.

    Args:
        demos: `Demonstrations`, or a path to load them from.
        env: gives the policy this env's spaces in place of those of the demonstrations.
        validation: the fraction of episodes held out. With none, the training loss decides.
        patience: checks without progress before it stops. Every second one halves the learning rate.
        max_updates: by default 6,000, or 30 passes over the data if that is more.
        options: those of `Policy`, such as `hidden`, `lr`, `head`, `action_chunk`, `memory_size` and `stack`.
    """
    demos = require_examples(as_demonstrations(demos))
    validation = validate_value("validation", validation, Annotated[float, Field(ge=0, lt=1)])
    patience, seed = validate_value("patience", patience, Count), validate_value("seed", seed, Natural)
    if env is not None:
        demos = demos.in_spaces(*_get_spaces(env))
    if validation and len(demos) == 1:
        warnings.warn(f"{demos.name} is one episode, so none is held out and the clone may overfit", stacklevel=2)
    training, held_out = demos.split(validation, seed) if validation and len(demos) > 1 else (demos, None)
    has_images = any(get_image_shape(leaf) for _, leaf in iterate_leaf_spaces(demos.observation_space))
    defaults: Any = dict(_IMAGE_DEFAULTS if has_images else _VECTOR_DEFAULTS)
    default_batch_size, check_interval = defaults.pop("batch_size"), defaults.pop("updates_between_checks")
    policy = Policy(demos.observation_space, demos.action_space, **(defaults | options), seed=seed)
    module = BCModule(policy, training, batch_size=default_batch_size if batch_size is None else batch_size)
    batch_count = _count_batches(module)
    limit = max(6000, 30 * batch_count) if max_updates is None else validate_value("max_updates", max_updates, Count)
    # Much data is checked more rarely, so that checking stays a small part of the work.
    check_interval = max(check_interval, round(2 * validation * batch_count))
    with TorchStateScope(policy, seed, validate_value("threads", threads, Count | None))():
        _fit_policy(
            module, None if held_out is None else CloningDataset(policy, held_out), patience, check_interval, limit
        )
    policy.demos = demos
    return policy


def _count_batches(module: BCModule) -> int:
    return max(1, round(module.demos.steps / module.batch_size))


def _plan_update(module: BCModule, gradient_steps: int) -> None:
    """Limit the next update to `gradient_steps` gradient steps."""
    module.num_epoch = max(1, gradient_steps // _count_batches(module))
    module.samples_per_update = gradient_steps * module.batch_size


def _fit_policy(
    module: BCModule, held_out: CloningDataset | None, patience: int, check_interval: int, limit: int
) -> None:
    policy, best_loss, best_weights = module.policy, math.inf, None
    threshold, stall_count = math.inf, 0
    with create_progress_bar(total=limit, desc="Cloning", delay=_PROGRESS_AFTER_SECONDS, leave=False) as bar:
        while stall_count < patience and module.gradient_steps < limit and module.current_lr:
            _plan_update(module, min(check_interval, limit - module.gradient_steps))
            training = module.update()["bc_loss"]
            loss = training if held_out is None else held_out.loss()
            policy.losses.append([module.gradient_steps, training, math.nan if held_out is None else loss])
            bar.update(min(module.gradient_steps, limit) - bar.n)
            if policy.head == "flow":
                module.strength = 1 - module.gradient_steps / limit
                continue
            if loss < best_loss:
                best_loss, best_weights = loss, {name: tensor.clone() for name, tensor in policy.state_dict().items()}
            # The second term ends the endless small gains on data that can be fitted exactly.
            if loss < threshold:
                threshold, stall_count = 0.99 * loss - 1e-3 * policy.losses[0][1], 0
            else:
                stall_count += 1
                module.strength /= 1 if stall_count % 2 else 2
    if best_weights is not None:
        policy.load_state_dict(best_weights)


def _get_spaces(env: Any) -> tuple[Any, Any]:
    source = EnvSource(env)
    spaces = source.spaces
    if source.first is not env:
        source.first.close()
    return spaces


def dagger(
    env: Any, expert: Any, rounds: int = 4, episodes: int = 5, seed: int = 0, *, demos: Any = None, **options: Any
) -> Policy:
    """DAgger (Ross et al. 2011): run the clone, have the expert label its states, and clone all data so far.

    It starts from `demos`, or from `episodes` that the expert plays. Each of the `rounds` adds as many more, and
    the result has them all as `policy.demos`. `options` are those of `clone`.
    """
    options.setdefault("validation", 0)  # a held-out episode may be the only one that corrects a mistake
    policy = clone(record(env, expert, episodes, seed) if demos is None else demos, seed, env=env, **options)
    for round_seed in np.random.SeedSequence(seed).generate_state(validate_value("rounds", rounds, Natural)).tolist():
        policy = clone(policy.demos + record(env, expert, episodes, round_seed, driver=policy), seed, **options)
    return policy
