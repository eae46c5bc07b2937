"""A replay buffer as a ring."""

from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.cm import ScalarMappable

from workbench.plots.style import COLOURS, Figure, add_colour_bar, style_axes
from workbench.replay import PrioritizedReplayBuffer, ReplayBuffer
from workbench.replay.prioritized import compute_importance_weights

_SEGMENTS, _MIN_SLOTS_SHOWN = 360, 1000
_RANKS = 200


@dataclass(frozen=True)
class BufferSummary:
    """Statistics of the ring buffer in S ≤ 360 segments of slots."""

    added: int
    edges: np.ndarray
    """[S + 1]: the first slot of each segment, followed by the end of the displayed range."""
    means: dict[str, np.ndarray]
    """[S] for reward, age and, if there is one, priority. NaN where a segment is empty."""
    ends: np.ndarray
    """[S]: the number of episodes that end in each segment."""
    priorities: np.ndarray | None
    """Of the sampleable steps, in ascending order."""
    priorities_by_age: np.ndarray | None
    """Of all steps, oldest first."""

    def is_stale(self, buffer: ReplayBuffer) -> bool:
        """Whether steps were added or priorities updated since."""
        if buffer.added != self.added:
            return True
        return isinstance(buffer, PrioritizedReplayBuffer) and bool(
            (buffer.priorities() != self.priorities_by_age).any()
        )


def _count_displayed_slots(buffer: ReplayBuffer) -> int:
    """Return the capacity, or a round number above the size while a large buffer is mostly empty."""
    if buffer.capacity <= _MIN_SLOTS_SHOWN or 4 * len(buffer) > buffer.capacity:
        return buffer.capacity
    round_numbers = (factor * 10**power for power in range(3, 10) for factor in (1, 2, 5))
    return next(slots for slots in round_numbers if slots > len(buffer))


def summarize_buffer(buffer: ReplayBuffer) -> BufferSummary:
    slots = _count_displayed_slots(buffer)
    edges = np.linspace(0, slots, min(_SEGMENTS, slots) + 1).astype(np.int64)
    filled = np.diff(np.minimum(edges, len(buffer)))
    steps = buffer.outline()

    def sum_segments(oldest_first: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(filled))
        if len(buffer):
            by_slot = np.roll(oldest_first, buffer.ids.start % buffer.capacity)
            sums[filled > 0] = np.add.reduceat(by_slot, edges[:-1][filled > 0], dtype=np.float64)
        return sums

    columns, ranked = {"reward": steps.reward, "age": buffer.added - 1 - steps.id}, None
    if isinstance(buffer, PrioritizedReplayBuffer):
        columns["priority"] = buffer.priorities()
        ranked = np.sort(columns["priority"][buffer.sampleable()])
    means = {name: sum_segments(values) / np.where(filled, filled, np.nan) for name, values in columns.items()}
    return BufferSummary(buffer.added, edges, means, sum_segments(steps.ended), ranked, columns.get("priority"))


def compute_sampling_profile(mass: np.ndarray, beta: float) -> dict[str, np.ndarray]:
    """Describe up to 200 steps, evenly spaced over the sorted p^α `mass` [N].

    Returns their `rank` in percent, probability relative to uniform (`chance`), and importance `weight` as one batch.
    """
    indices = np.unique(np.linspace(0, len(mass) - 1, _RANKS).astype(int))
    chance = mass[indices] / mass.mean() if mass.any() else np.ones(len(indices))
    is_sampleable = chance > 0
    rank = 100 * indices / max(len(mass) - 1, 1)
    return {
        "rank": rank[is_sampleable],
        "chance": chance[is_sampleable],
        "weight": compute_importance_weights(chance[is_sampleable], beta),
    }


def replay(buffer: ReplayBuffer, colour: str = "reward") -> Figure:
    """The ring, coloured by "reward", "age" or "priority", with its write position and episode ends."""
    return draw_ring(buffer, summarize_buffer(buffer), colour)


def draw_ring(buffer: ReplayBuffer, summary: BufferSummary, colour: str = "reward") -> Figure:
    if colour not in summary.means:
        raise ValueError(f"colour must be one of {list(summary.means)}, not {colour!r}")
    ranked = summary.priorities if summary.priorities is not None and len(summary.priorities) else None
    figure = Figure(5 if ranked is None else 10, 3.8)
    grid = figure.add_gridspec(2, 1 if ranked is None else 2)
    ring = figure.add_subplot(grid[:, 0], projection="polar", theta_offset=np.pi / 2, theta_direction=-1)
    slots = int(summary.edges[-1])
    angles, values = 2 * np.pi * summary.edges / slots, summary.means[colour]
    scale = colors.Normalize(*((np.nanmin(values), np.nanmax(values)) if len(buffer) else (0, 1)))
    palette = colormaps["viridis"].with_extremes(bad="#e2e8f0")
    # Short arcs, because a mesh draws straight edges.
    arc_edges = np.linspace(0, 2 * np.pi, 1441)
    shown = values[np.searchsorted(angles, (arc_edges[1:] + arc_edges[:-1]) / 2) - 1]
    ring.grid(False)
    ring.pcolormesh(arc_edges, [0.62, 0.92], shown[None], cmap=palette, norm=scale)
    ring.vlines(angles[1:][summary.ends > 0], 0.94, 1.0, color="black", linewidth=0.7)
    ring.vlines(2 * np.pi * (buffer.added % buffer.capacity) / slots, 0.52, 1.04, color=COLOURS[1], linewidth=2)
    part = f"\nshown: the first\n{slots:,} slots" * (slots < buffer.capacity)
    ring.text(0, 0, f"{len(buffer):,} of\n{buffer.capacity:,} steps{part}", ha="center", va="center", fontsize=9)
    ring.set(ylim=(0, 1.04))
    ring.set_axis_off()
    ring.set_title("ticks: episode ends; orange: write position", fontsize=8)
    add_colour_bar(ring, ScalarMappable(scale, palette), colour)
    if ranked is not None and isinstance(buffer, PrioritizedReplayBuffer):
        profile = compute_sampling_profile(ranked**buffer.alpha, buffer.current_beta)
        titles = {
            "chance": f"chance, × uniform (α = {buffer.alpha:g})",
            "weight": f"weight (β = {buffer.current_beta:.3g})",
        }
        for row, (name, title) in enumerate(titles.items()):
            axes = figure.add_subplot(grid[row, 1])
            axes.semilogy(profile["rank"], profile[name], color=COLOURS[row])
            axes.yaxis.set_major_formatter("{x:g}")  # the default goes through the slow maths parser
            style_axes(axes, title, "steps by priority, %" if row else "")
    return figure
