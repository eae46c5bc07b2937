"""Replaces the rewards that a learner reads with a weighted sum of the env's and those of reward signals."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.agents.rewards import GAIL, RewardSignal
from workbench.core.batch import Batch, tree_map
from workbench.core.checks import NonFiniteError, NonNegative, validate_value
from workbench.core.schedules import evaluate_schedule
from workbench.core.state import Stateful, make_state_keys
from workbench.replay import ReplayBuffer
from workbench.training.context import Context
from workbench.training.stages.learners import get_scalar_metrics

_MAX_HORIZON = 1000
_CHUNK_SIZE = 1024


def read_reward_signals(signals: Any) -> list[Any]:
    """The setting `reward_signals`, checked, with each path of demonstrations replaced by its content."""
    if not isinstance(signals, list | tuple):
        raise TypeError(f"reward_signals={signals!r:.80}: expected a list, such as [wb.RND(strength=0.1)]")
    for signal in signals:
        has_methods = all(callable(getattr(signal, name, None)) for name in ("compute_reward", "update"))
        if isinstance(signal, type) or not (has_methods or isinstance(signal, RewardSignal)):
            raise TypeError(
                f"reward_signals holds {signal!r:.80}; expected an instance of wb.GAIL, wb.Curiosity or wb.RND, or an "
                "object with compute_reward(batch) and update(batch)"
            )
    return [
        dataclasses.replace(signal, demos=signal.load_demos()) if isinstance(signal, GAIL) else signal
        for signal in signals
    ]


class RewardTerm(Stateful):
    """One signal in one run. `model` is a user's signal itself, or the networks of a built-in one."""

    state_type = "wb.RewardTerm"
    # A checkpoint follows a bound method to its object, also if the object's class is in a user's module.
    state_keys = make_state_keys("strength", "update_every", compute_reward="_compute_reward")
    unsaved = ("model", "name")

    def __init__(self, name: str, signal: Any, agent: Any) -> None:
        self.name, self.model = name, signal
        if isinstance(signal, RewardSignal):
            self.model = signal.get_model_class()(signal, agent, int(agent.rng.spawn(1)[0].integers(2**63)))
        self.strength, self.update_every = getattr(signal, "strength", 1.0), getattr(signal, "update_every", 1)
        self._compute_reward = self.model.compute_reward

    def compute_reward(self, steps: Batch) -> np.ndarray:
        """[N], before `strength`. Chunks bound the memory for images."""
        if (count := len(steps.reward)) > _CHUNK_SIZE:
            return np.concatenate(
                [self.compute_reward(steps[start : start + _CHUNK_SIZE]) for start in range(0, count, _CHUNK_SIZE)]
            )
        reward = self._compute_reward(steps)
        reward = np.asarray(reward.numpy(force=True) if hasattr(reward, "numpy") else reward, np.float32)
        if reward.shape != (count,):
            raise ValueError(f"compute_reward of {self.name} returned shape {list(reward.shape)}; expected [{count}]")
        if not np.isfinite(reward).all():
            raise NonFiniteError(f"compute_reward of {self.name} returned a reward that is not finite")
        return reward


class RewardMixer(Stateful):
    """As a learner's `reward_mixer`: `extrinsic_strength` r + Σ strength · signal's reward, and the signals' updates.

    The buffer keeps the env's rewards. Each signal's mean reward and metrics go into `history.logs`. With
    `normalize`, r is divided by its largest magnitude so far.
    """

    state_type = "wb.RewardMixer"
    state_keys = make_state_keys("terms", "extrinsic_strength", "batch_count", "normalize", "max_reward")

    def __init__(
        self, agent: Any, signals: Sequence[Any], extrinsic_strength: float = 1.0, normalize: bool = False
    ) -> None:
        self.normalize, self.max_reward = normalize, 0.0
        self.extrinsic_strength = validate_value("extrinsic_strength", extrinsic_strength, NonNegative)
        signals, self.terms, self.batch_count = read_reward_signals(signals), [], 0
        if not signals and not self.extrinsic_strength:
            raise ValueError("extrinsic_strength=0 without reward_signals leaves no reward to learn from")
        names = [type(signal).__name__.lower() for signal in signals]
        for index, (name, signal) in enumerate(zip(names, signals, strict=True)):
            self.terms.append(RewardTerm(f"{name}_{index}" if names.count(name) > 1 else name, signal, agent))

    def __call__(self, steps: Batch, gamma: float, env_step: int, metrics: dict[str, float]) -> np.ndarray:
        """The total reward [N] of single transitions. Each signal's mean is added to `metrics`."""
        if self.normalize:
            self.max_reward = max(self.max_reward, float(np.abs(steps.reward).max()))
        total = self.extrinsic_strength / (self.max_reward or 1) * steps.reward
        for term in self.terms:
            reward = term.compute_reward(steps)
            metrics[f"{term.name}_reward"] = float(reward.mean())
            if getattr(term.model, "repeats_after_termination", False):
                # The final transition recurs for ever, so a constant added to the reward favours no episode length.
                reward = np.where(steps.terminated, reward / max(1 - gamma, 1 / _MAX_HORIZON), reward)
            total += evaluate_schedule(term.strength, env_step) * reward
        return total

    def process_rollout(
        self, ctx: Context, steps: Batch, gamma: float, batch_size: int, epochs: int, rng: np.random.Generator
    ) -> Batch:
        """`steps` with the total reward. The signals then train on it for `epochs` passes."""
        metrics: dict[str, float] = {}
        reward, count = self(steps, gamma, ctx.env_step, metrics), len(steps.reward)
        size = min(count, batch_size)
        for _ in range(epochs if self.terms else 0):
            for rows in rng.permutation(count)[: count - count % size].reshape(-1, size):
                self._update_terms(steps[rows], metrics)
        if metrics:
            ctx.log(**metrics)
        return Batch(steps, reward=reward)

    def sample_batch(
        self, ctx: Context, buffer: ReplayBuffer, count: int, n_step: int, gamma: float, hindsight: Any, *, learn: bool
    ) -> Batch:
        """`buffer.sample` with the total reward of each step of the return. With `learn`, the signals then train."""
        metrics: dict[str, float] = {}
        if n_step == 1 or not self.terms:
            steps = buffer.sample(count, n_step, gamma, hindsight)
            batch = Batch(steps, reward=self(steps, gamma, ctx.env_step, metrics))
        else:
            windows = buffer.sample_sequences(count, n_step, 1, gamma, hindsight)
            steps = _flatten_windows(windows)
            batch = _fold_windows(windows, steps, self(steps, gamma, ctx.env_step, metrics), gamma)
            steps = steps[::n_step]
        if learn and self.terms:
            self._update_terms(steps, metrics)
            ctx.log(**metrics)
        return batch

    def _update_terms(self, steps: Batch, metrics: dict[str, float]) -> None:
        for term in self.terms:
            if self.batch_count % term.update_every == 0:
                results = get_scalar_metrics(term.model.update(steps))
                metrics |= {f"{term.name}_{name}": value for name, value in results.items() if name != "grad_norm"}
        self.batch_count += 1


def _flatten_windows(windows: Batch) -> Batch:
    """Sequences [B, T] as steps [B * T]. Padding repeats the last step, so that every observation is valid."""
    count, width = windows.mask.shape
    columns = np.minimum(np.arange(width), windows.mask.sum(1, keepdims=True) - 1).ravel()
    fields = {name: field for name, field in windows.items() if name not in ("mask", "weight")}
    return Batch.wrap(fields)[np.arange(count).repeat(width), columns]


def _fold_windows(windows: Batch, steps: Batch, rewards: np.ndarray, gamma: float) -> Batch:
    """The n-step transitions [B] of `windows` [B, T], given their flattened `steps` and `rewards` [B * T]."""
    width, mask = windows.mask.shape[1], windows.mask
    batch, powers = steps[width - 1 :: width], np.float32(gamma) ** np.arange(width, dtype=np.float32)
    for name in ("obs", "action", "id"):
        batch[name] = tree_map(lambda leaf: leaf[::width], steps[name])
    batch.reward = (rewards.reshape(mask.shape) * mask) @ powers
    batch.discount = batch.discount * powers[mask.sum(1) - 1]
    if "weight" in windows:
        batch.weight = windows.weight
    return tree_map(np.ascontiguousarray, batch)
