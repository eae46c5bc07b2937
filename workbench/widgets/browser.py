"""A browser for demonstration episodes."""

from __future__ import annotations

import os
import tempfile
import warnings
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from workbench.core.batch import format_path
from workbench.core.images import ImageEncoder
from workbench.core.spaces import get_at_path, get_image_shape, iterate_leaf_spaces
from workbench.demos import Demonstrations, load_demonstrations
from workbench.demos.demonstrations import ENDINGS, take_rows
from workbench.imitation.comparison import DISAGREEMENT_THRESHOLD, Comparison, compare_actions
from workbench.plots.demos import compute_action_histograms, draw_demonstrations
from workbench.plots.style import Figure, create_message_figure
from workbench.widgets.conflicts import ConflictView
from workbench.widgets.panel import Panel, bundle_scripts, format_value, pack_floats

_MAX_SENSORS, _MAX_VALUES, _MAX_HISTOGRAMS, _MAX_POINTS = 12, 256, 24, 600
_MAX_UPLOAD_BYTES = 2_000_000_000


class DemonstrationBrowser(Panel):
    """Scrubs through frames and sensors. With a policy, it shows where that disagrees with the expert.

    `demos` is a set of demonstrations, a path, or None to open a file in the widget. What is open is `browser.demos`.
    """

    _esm = bundle_scripts("histogram", "conflicts", "browser")
    actions = ("show", "move_step", "next_disagreement", "show_map_point", "load", "upload")

    def __init__(self, demos: Demonstrations | str | os.PathLike[str] | None = None, policy: Any = None) -> None:
        demos = demos if demos is None or isinstance(demos, Demonstrations) else load_demonstrations(demos)
        comparison = None if policy is None or demos is None else compare_actions(policy, demos)
        super().__init__("no file" if demos is None else demos.name)
        self.policy = policy
        self._upload: Any = None
        self._received = self._chunk_count = 0
        self._episode: int
        self._requested_step: int
        self._set_demos(demos, comparison, [])

    def show(self, episode: int | None = None, step: int | None = None) -> None:
        """Select `episode`, `step` or both. A shorter episode shows its last step, and `step` is remembered."""
        demos = self._require_demos()
        self._episode = self._episode if episode is None else min(max(int(episode), 0), len(demos) - 1)
        self._requested_step = self._requested_step if step is None else max(int(step), 0)
        self._step = min(self._requested_step, int(demos.lengths[self._episode]))
        self.refresh()

    def move_step(self, offset: int) -> None:
        """Go `offset` steps forward or back in the episode."""
        self.show(step=self._step + offset)

    def next_disagreement(self) -> None:
        """Go to the next step where the policy disagrees, wrapping around after the last."""
        demos = self._require_demos()
        disagreements = np.flatnonzero(self.comparison.gap > DISAGREEMENT_THRESHOLD if self.comparison else [])
        if len(disagreements):
            current = demos.starts[self._episode] + min(self._step, demos.lengths[self._episode] - 1)
            self._show_step(disagreements[np.searchsorted(disagreements, current, "right") % len(disagreements)])

    def show_map_point(self, index: int) -> None:
        """Go to the step of a point in the map of disagreements between demonstrators."""
        if self._conflicts is not None:
            self._show_step(self._conflicts.neighbourhoods.reference_steps[index])

    def load(self, path: str) -> None:
        """Load the demonstrations at `path`. On failure the current ones are kept."""
        with warnings.catch_warnings(record=True) as caught:  # warnings in a message handler would be invisible
            warnings.simplefilter("always", UserWarning)
            demos, comparison, messages = load_demonstrations(path.strip().strip('"')), None, []
            try:
                comparison = None if self.policy is None else compare_actions(self.policy, demos)
            except ValueError as error:
                messages = [f"The policy is not shown. {error}"]
        self._set_demos(demos, comparison, messages + [str(warning.message) for warning in caught])

    def upload(self, name: str, offset: int, size: int, data: Any = b"") -> None:
        """Receive one chunk, as the server limits message size. The page sends the next when `pieces` changes."""
        try:
            if size > _MAX_UPLOAD_BYTES:
                raise ValueError(f"{name} is over {_MAX_UPLOAD_BYTES / 1e9:g} GB; open it by its path instead")
            if offset == 0:
                self._end_upload()
                self._upload = tempfile.TemporaryDirectory(prefix="upload-")
            if self._upload is None or offset != self._received or offset + len(data) > size:
                raise ValueError(f"The upload of {name} was disturbed: unexpected chunk at offset={offset}; try again")
            path = Path(self._upload.name, PureWindowsPath(name).name)
            with path.open("ab") as file:
                self._received += file.write(data)
            if self._received == size:
                self.load(str(path))
                self._end_upload()
        except Exception:
            self._end_upload()
            raise
        finally:
            self._chunk_count += 1
            self.refresh()

    def figure(self) -> Figure:
        return draw_demonstrations(self.demos, self.comparison) if self.demos else create_message_figure("No episodes")

    def refresh(self) -> None:
        step_state = self._describe_step(self.demos) if self.demos else {}
        self.state = {**self._overview, **step_state, "received": self._received, "pieces": self._chunk_count}

    def close(self) -> None:
        if getattr(self, "_upload", None) is not None:
            self._end_upload()
        super().close()

    def _show_step(self, step: int) -> None:
        """`step` counts over all episodes."""
        starts = self._require_demos().starts
        episode = int(np.searchsorted(starts, step, "right")) - 1
        self.show(episode, step - starts[episode])

    def _set_demos(self, demos: Demonstrations | None, comparison: Comparison | None, messages: list[str]) -> None:
        self.demos, self.comparison = demos, comparison
        self._conflicts = ConflictView(demos, self.policy, comparison) if demos and len(demos) > 1 else None
        self._episode = self._step = self._requested_step = 0
        self._overview: dict[str, Any] = {"title": "no file", "episodes": 0, "notes": [], "warnings": messages}
        if demos:
            sensors = list(iterate_leaf_spaces(demos.observation_space))
            self._sensors = [
                _Sensor(format_path(path) or "observation", space, get_at_path(demos.observations, path))
                for path, space in sensors[:_MAX_SENSORS]
            ]
            omitted = f"Only the first {_MAX_SENSORS} of {len(sensors)} sensors are shown."
            histograms = compute_action_histograms(demos, comparison, _MAX_HISTOGRAMS)
            self._overview |= {
                "title": demos.name,
                "episodes": len(demos),
                "steps": demos.steps,
                "mean": float(demos.returns.mean()),
                "notes": [*demos.notes, *[omitted] * (len(sensors) > _MAX_SENSORS)],
                "agreement": None if comparison is None else comparison.agreement,
                "histograms": [
                    {"title": title, "centres": centres.tolist(), "shares": [share.tolist() for share in shares]}
                    for title, centres, shares in histograms
                ],
            }
        self.refresh()

    def _describe_step(self, demos: Demonstrations) -> dict[str, Any]:
        episode, step, comparison = self._episode, self._step, self.comparison
        start, length = int(demos.starts[episode]), int(demos.lengths[episode])
        steps, row = slice(start, start + length), start + step
        fields = {"expert": f"– (the episode is {ENDINGS[demos.endings[episode]]})"}
        if step < length:
            fields = {"expert": format_value(take_rows(demos.actions, row))}
            fields |= {} if comparison is None else {"clone": format_value(take_rows(comparison.actions, row))}
            fields |= {} if demos.masks is None else {"legal": format_value(demos.masks[row].astype(int))}
            fields["reward"] = format_value(demos.rewards[row])
        elif demos.final_observation_missing[episode]:
            fields["observation"] = "not in the file, so the previous one is shown"
        fields["return"] = format_value(demos.rewards[steps].sum())
        return {
            "episode": episode,
            "step": step,
            "length": length,
            "facts": list(fields.items()),
            "disagrees": bool(
                comparison is not None and step < length and comparison.gap[row] > DISAGREEMENT_THRESHOLD
            ),
            "sensors": [sensor.describe_row(row + episode) for sensor in self._sensors],
            "conflicts": self._conflicts and self._conflicts.describe_step(min(row, start + length - 1)),
            "rewards": _downsample_curve(demos.rewards[steps]),
            "gaps": None if comparison is None else _downsample_curve(comparison.gap[steps]),
        }

    def _end_upload(self) -> None:
        if self._upload is not None:
            self._upload.cleanup()
        self._upload, self._received = None, 0

    def _require_demos(self) -> Demonstrations:
        if not self.demos:
            raise ValueError("Open a file first")
        return self.demos


def _compute_magnitudes(rows: np.ndarray) -> np.ndarray:
    """Return the maximum absolute value of each displayed component."""
    shown = rows.reshape(len(rows), rows[0].size)[:, :_MAX_VALUES]
    return np.maximum(shown.max(0).astype(float), -shown.min(0).astype(float))


class _Sensor:
    """One array of the observations [N + E, ...], shown on the same scale at every step."""

    def __init__(self, name: str, space: Any, rows: np.ndarray) -> None:
        self._title, self._rows = f"{name} {list(rows.shape[1:])}", rows
        self._encoder = ImageEncoder(space) if get_image_shape(space) else None
        if self._encoder is None:
            self._title += f", the first {_MAX_VALUES}" * (rows[0].size > _MAX_VALUES)
            self._magnitudes = pack_floats(_compute_magnitudes(rows))
        else:
            self._encoder.update_range(rows)

    def describe_row(self, row: int) -> dict[str, Any]:
        if self._encoder is not None:
            return {"title": self._title, "picture": self._encoder.encode_frame(self._rows[row], 256)}
        return {
            "title": self._title,
            "values": pack_floats(self._rows[row].ravel()[:_MAX_VALUES]),
            "reach": self._magnitudes,
        }


def _downsample_curve(values: np.ndarray) -> dict[str, Any]:
    """Downsample `values` to at most 600 points, keeping the largest magnitude of each block."""
    width = -(-len(values) // _MAX_POINTS)
    blocks = np.pad(np.abs(values), (0, -len(values) % width), constant_values=-1).reshape(-1, width)
    steps = blocks.argmax(1) + width * np.arange(len(blocks))
    return {"x": pack_floats(steps), "y": pack_floats(values[steps])}
