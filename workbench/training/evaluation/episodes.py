"""One greedy episode, recorded for the player."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from workbench.agents.base import PolicyDiagnostic
from workbench.core.batch import tree_map
from workbench.core.display import Viewable
from workbench.core.images import ImageEncoder, encode_image
from workbench.core.spaces import clip_members, get_image_shape, split_members
from workbench.envs.layers import list_members
from workbench.envs.native import set_render_mode
from workbench.envs.scoring import compute_remainder
from workbench.envs.source import EnvSource
from workbench.envs.stepping import EnvList, Vectorised
from workbench.training.evaluation.results import iterate_greedy_steps, step_finite

_UNSCALED_SIDES = range(480, 641)


@dataclass(frozen=True, repr=False)
class Episode(Viewable):
    """T steps. Entry t of each field belongs to the moment before step t."""

    name: str
    obs: list[Any]
    actions: list[Any]
    rewards: np.ndarray
    """[T]: the task's own, before any reward wrapper or clipping."""
    readings: list[PolicyDiagnostic]
    """The agent's Q-values or action distribution, each with `values` [T, ...]."""
    frames: list[bytes]
    """JPEG images: none if the env cannot render, and T + 1 if it can also render its last state."""
    fps: float
    ending: str
    """One of terminated, truncated and cut off."""
    training_rewards: np.ndarray | None = None
    """[T]: as the agent receives them, if that differs from `rewards`."""
    extra_turns: tuple[int, ...] = ()
    """In a game against itself, the steps after which the same player moved again."""

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Episode({self.name}, {len(self)} steps, return {self.rewards.sum():.4g}, {self.ending})"


def record_episode(agent: Any, source: EnvSource, seed: int, max_steps: int) -> Episode:
    env: Any = source.create_spare(render=True)
    # Without an automatic reset, the last state is still available for rendering.
    envs = Vectorised(env) if isinstance(env, VectorEnv) else EnvList([env], autoreset=False)
    steps, rewards, training_rewards = [], [], []
    extra_turns: tuple[int, ...] = ()
    ending, was_terminated = "cut off", False
    with use_headless_drivers(), closing(envs):
        for obs, mask, action in iterate_greedy_steps(agent, envs, seed):
            first = tree_map(lambda leaf: leaf[:1], obs), None if mask is None else mask[:1]
            step = (
                render_frame(env),
                split_members(envs.observation_space, envs.obs)[0],
                split_members(envs.action_space, clip_members(envs.action_space, action))[0],
                agent.explain(*first) if hasattr(agent, "explain") else [],
            )
            outcome = step_finite(envs, action)
            if 0 in outcome.list_envs():  # else it was only reset, as after the loss of a life
                steps.append(step)
                extra_turns += (len(steps) - 1,) * bool(outcome.info[0].get("keeps_turn"))
                rewards.append(outcome.task_reward[0])
                training_rewards.append(outcome.reward[0])
                was_terminated = outcome.terminated[0]
            ends = outcome.task_ends[outcome.task_ends["env"] == 0]
            if len(ends):
                ending = "terminated" if was_terminated else "truncated"
                rewards[-1] += compute_remainder(ends[0], rewards)
            if len(ends) or len(rewards) == max_steps:
                break
        frames, observations, actions, readings = map(list, zip(*steps, strict=True))
        final_obs = []
        if isinstance(envs, EnvList) and envs.obs is outcome.next_obs:
            frames.append(render_frame(env))
            final_obs = split_members(envs.observation_space, envs.obs)
    joined = [_concatenate_diagnostics(steps) for steps in zip(*readings, strict=True)]
    fps = env.metadata.get("render_fps") or 30
    images = [frame for frame in frames if frame] if all(frames) else []
    images = images or _encode_observations(envs.observation_space, observations + final_obs)
    received = None if training_rewards == rewards else np.array(training_rewards)
    return Episode(
        source.name, observations, actions, np.array(rewards), joined, images, fps, ending, received, extra_turns
    )


@contextmanager
def use_headless_drivers() -> Iterator[None]:
    """Select SDL's dummy drivers. Otherwise pygame writes to stderr if there is no display or sound card."""
    unset = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _concatenate_diagnostics(steps: Sequence[PolicyDiagnostic]) -> PolicyDiagnostic:
    spreads = [step.spread for step in steps if step.spread is not None]
    values = np.concatenate([step.values for step in steps])
    return steps[0]._replace(values=values, spread=np.concatenate(spreads) if spreads else None)


def _encode_observations(space: Any, observations: list[Any]) -> list[bytes]:
    """A JPEG of each observation, on one scale, or none if `space` does not hold images."""
    if not get_image_shape(space):
        return []
    encoder = ImageEncoder(space)
    for obs in observations:
        encoder.update_range(obs)
    return [encoder.encode_frame(obs) for obs in observations]


def render_frame(env: Any) -> bytes | None:
    """A JPEG of the first env's `render()`, or None if it cannot render."""
    if list_members(env)[0].render_mode != "rgb_array":
        return None
    try:
        pixels = env.render()
    except Exception as error:  # MuJoCo, for one, needs a screen or MUJOCO_GL
        warnings.warn(f"The env could not draw itself, so there are no frames: {error}", stacklevel=2)
        for member in list_members(env):
            set_render_mode(member, None)
        return None
    pixels = pixels[0] if isinstance(env, VectorEnv) else pixels
    # Shrinking a frame by a little takes longer than drawing it, so the page does that.
    side = max(np.shape(pixels))
    return encode_image(pixels, side) if side in _UNSCALED_SIDES else encode_image(pixels)
