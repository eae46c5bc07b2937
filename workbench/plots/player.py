"""Sampled frames and rewards of an episode."""

import io

import numpy as np
from PIL import Image

from workbench.plots.style import COLOURS, Figure, escape_mathtext, style_axes
from workbench.training.evaluation.episodes import Episode

_FRAME_COUNT = 6


def episode(played: Episode) -> Figure:
    """Plot evenly spaced frames above the reward and the agent's first diagnostic at each step."""
    figure = Figure(10, 3.8 if played.frames else 2.2)
    grid = figure.add_gridspec(2 if played.frames else 1, _FRAME_COUNT)
    steps = np.linspace(0, len(played.frames) - 1, min(_FRAME_COUNT, len(played.frames))).round().astype(int)
    for column, step in enumerate(steps):
        axes = figure.add_subplot(grid[0, column])
        axes.imshow(Image.open(io.BytesIO(played.frames[step])).convert("RGB"))
        axes.set_title(f"step {step}", fontsize=8)
        axes.set_axis_off()
    rewards = figure.add_subplot(grid[-1, : _FRAME_COUNT // 2])
    rewards.plot(played.rewards, color=COLOURS[0], drawstyle="steps-mid")
    style_axes(rewards, f"reward (return {played.rewards.sum():.4g})", "step")
    for diagnostic in played.readings[:1]:
        axes = figure.add_subplot(grid[-1, _FRAME_COUNT // 2 :])
        axes.set_prop_cycle(color=COLOURS)
        for label, values in zip(diagnostic.labels, diagnostic.values.T, strict=True):
            axes.plot(values, label=escape_mathtext(label), linewidth=1)
        if len(diagnostic.labels) <= 8:
            axes.legend(frameon=False, fontsize=7, ncols=4)
        style_axes(axes, diagnostic.title, "step")
    return figure
