"""Styling shared by all figures."""

import io
from typing import Any

from matplotlib import figure
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#0891b2", "#db2777")
MUTED = "#64748b"


class Figure(figure.Figure):
    """Displays in a notebook without pyplot, which keeps open figures in global state."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), dpi=90, layout="constrained", facecolor="white")

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        FigureCanvasAgg(self).print_png(file)  # savefig would draw everything twice
        return file.getvalue()


def create_message_figure(message: str) -> Figure:
    empty = Figure(6, 0.6)
    empty.text(0.5, 0.5, message, ha="center", va="center", color=MUTED)
    return empty


def escape_mathtext(text: str) -> str:
    """Escape `text` so that matplotlib does not parse it as mathtext."""
    return text.replace("$", r"\$")


def add_colour_bar(axes: Any, colours: ScalarMappable, label: str) -> None:
    bar = axes.figure.colorbar(colours, ax=axes, pad=0.02, shrink=0.8)
    bar.set_label(label, fontsize=8, color=MUTED)
    bar.ax.tick_params(labelsize=8, colors=MUTED, length=2)
    bar.outline.set_visible(False)


def style_axes(axes: Axes, title: str, x_label: str = "") -> None:
    axes.set_title(escape_mathtext(title), loc="left", fontsize=10)
    axes.set_xlabel(x_label, fontsize=8, color=MUTED)
    axes.tick_params(labelsize=8, colors=MUTED, length=2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED)
    axes.grid(alpha=0.2)
