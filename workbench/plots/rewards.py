"""The rewards of a run's signals along one episode."""

from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.agents.dataset_buffer import create_dataset_buffer
from workbench.agents.rewards.gail import Discriminator
from workbench.core.schedules import evaluate_schedule
from workbench.imitation import record
from workbench.plots.style import COLOURS, Figure, escape_mathtext, style_axes
from workbench.training.run import Run

PROBABILITY_EDGES = np.linspace(0, 1, 21)
_MAX_STEPS = 1000


class RewardTrace(NamedTuple):
    title: str
    rewards: dict[str, np.ndarray]
    """[T] by name: the env's reward, each signal's before its strength, and the total that the agent learns from."""
    frequencies: dict[str, np.ndarray]
    """[2, bins] for each discriminator: the distribution of its probability over the expert's steps and the episode."""


def trace_rewards(run: Run, seed: int = 0, env: Any = None) -> RewardTrace:
    """Play one greedy episode of up to 1,000 steps, and score it with the run's signals as they are now."""
    learner: Any = next((stage for stage in getattr(run, "stages", ()) if getattr(stage, "reward_mixer", None)), None)
    if learner is None:
        raise ValueError(f"{run!r:.80} has no reward_signals")
    if env is None and run.source is None:
        raise ValueError(f"{run!r} has no env to play an episode in; pass env=")
    episode = record(run.source.create_spare if env is None else env, run, 1, seed, max_steps=_MAX_STEPS)  # type: ignore[union-attr]
    buffer, mixer = create_dataset_buffer(episode, run.agent), learner.reward_mixer
    steps, gamma = buffer.read(buffer.ids), evaluate_schedule(learner.gamma, run.steps)
    rewards, frequencies = {"env": steps.reward}, {}
    for term in mixer.terms:
        rewards[term.name] = term.compute_reward(steps)
        if isinstance(term.model, Discriminator):
            ids = term.model.expert_buffer.ids
            expert_steps = term.model.expert_buffer.read(ids[:: -(-len(ids) // _MAX_STEPS)])
            logits = term.compute_reward(expert_steps), rewards[term.name]
            frequencies[term.name] = np.array([_count_probabilities(values) for values in logits])
    rewards["total"] = mixer(steps, gamma, run.steps, {})
    return RewardTrace(f"{run.name}, at step {run.steps:,}", rewards, frequencies)


def _count_probabilities(logits: np.ndarray) -> np.ndarray:
    """[bins]: the relative frequencies of sigmoid(`logits`)."""
    return np.histogram(torch.from_numpy(logits).sigmoid().numpy(), PROBABILITY_EDGES)[0] / len(logits)


def reward_signals(run: Run, seed: int = 0, env: Any = None) -> Figure:
    """Plot each reward along one greedy episode, and each discriminator's view of the expert and the agent."""
    return draw_reward_trace(trace_rewards(run, seed, env))


def draw_reward_trace(trace: RewardTrace) -> Figure:
    count = len(trace.rewards) + len(trace.frequencies)
    figure = Figure(10, 2.2 * (row_count := -(-count // 4)) + 0.3)
    figure.suptitle(escape_mathtext(trace.title), fontsize=10)
    panels = (figure.add_subplot(row_count, min(count, 4), index + 1) for index in range(count))
    for (name, values), axes in zip(trace.rewards.items(), panels, strict=False):
        axes.plot(values, color=COLOURS[0], linewidth=1)
        style_axes(axes, f"{name} reward", "step")
    for (name, frequencies), axes in zip(trace.frequencies.items(), panels, strict=True):
        for frequency, label, colour in zip(frequencies, ("expert", "agent"), COLOURS, strict=False):
            axes.stairs(frequency, PROBABILITY_EDGES, fill=True, alpha=0.6, color=colour, label=label)
        axes.legend(frameon=False, fontsize=8)
        style_axes(axes, f"{name} discriminator", "probability of the expert")
    return figure
