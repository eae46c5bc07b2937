"""An inspector for replay buffers."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.batch import Batch, Path, format_path, iterate_leaves, tree_map
from workbench.core.checks import Count, Fraction, NonNegative, validate_value
from workbench.core.images import ImageEncoder
from workbench.core.memory import format_bytes
from workbench.core.schedules import evaluate_schedule
from workbench.core.spaces import iterate_leaf_spaces
from workbench.plots.ring import compute_sampling_profile, draw_ring, summarize_buffer
from workbench.plots.style import Figure
from workbench.replay import PrioritizedReplayBuffer, ReplayBuffer
from workbench.training.run import Run
from workbench.training.session import Session
from workbench.training.stages.off_policy import OffPolicyLearner
from workbench.training.stages.on_policy import OnPolicyLearner
from workbench.widgets.panel import Panel, bundle_scripts, format_value, pack_floats, to_json_number

_NEIGHBOURS = 20
_IMAGE_RANGE_SAMPLES = 32
_OPTION_TYPES = {"n_step": Count, "gamma": Fraction, "alpha": NonNegative, "beta": Fraction}


class BufferInspector(Panel):
    """Shows the ring, one step in detail, and the effect of α and β. Given a run, it updates during training.

    Its sliders show the live values until they are moved. They only preview: they change neither the buffer nor what
    is sampled next.
    """

    _esm = bundle_scripts("inspector")
    actions = ("select", "select_slot", "move_selection", "preview", "reset_preview", "refresh")

    def __init__(self, subject: ReplayBuffer | Run) -> None:
        buffer = subject.buffer if isinstance(subject, Run) else subject
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"BufferInspector needs a ReplayBuffer or a run that has one, not {buffer!r}")
        super().__init__(f"{type(buffer).__name__} of {buffer.capacity:,}")
        self.buffer = buffer
        self.selected: int | None = None
        """The id of the step shown; None for the newest."""
        self._previewed: dict[str, float] = {}
        self._encoders: dict[Path, ImageEncoder] = {}
        self._run_progress: Any = None
        if isinstance(subject, Run):
            self._attach_run(subject)
        self.refresh()

    @property
    def options(self) -> dict[str, float]:
        """`n_step`, `gamma` and, with priorities, `alpha` and `beta`: the live values, unless previewed."""
        return self._get_live_options() | self._previewed

    def select(self, step_id: int | None) -> None:
        """Show a step, or the stored one nearest to it."""
        ids = self.buffer.ids
        self.selected = None if step_id is None or not ids else min(max(int(step_id), ids[0]), ids[-1])
        self._publish_state()

    def select_slot(self, slot: int) -> None:
        self.select(self.buffer.id_in_slot(slot))

    def move_selection(self, offset: int) -> None:
        """Show the step `offset` ids after the one shown."""
        if self.state["step"] is not None:
            self.select(self.state["step"]["id"] + offset)

    def preview(self, **options: float) -> None:
        """Preview other values of `n_step`, `gamma`, `alpha` or `beta`."""
        if unknown := options.keys() - self.options.keys():
            raise ValueError(f"This inspector can preview {list(self.options)}, not {sorted(unknown)}")
        self._previewed |= {name: validate_value(name, value, _OPTION_TYPES[name]) for name, value in options.items()}
        self._publish_state()

    def reset_preview(self) -> None:
        """Return all options to the live values."""
        self._previewed = {}
        self._publish_state()

    def figure(self) -> Figure:
        self._publish_state()
        return draw_ring(self.buffer, self._summary)

    def refresh(self) -> None:
        self._update_summary()
        self._publish_state()

    def _handle_session_update(self, session: Session) -> None:
        progress = (self.buffer.added, session.run.ctx.train_iter, self.options, session.state)
        if progress != self._run_progress or session.over:
            self._run_progress = progress
            self._refresh_throttled(0.5, force=session.state != "running")

    def _get_live_options(self) -> dict[str, float]:
        options = {"n_step": 3, "gamma": 0.99}
        stages, step = ((), 0) if self._observed_run is None else (self._observed_run.stages, self._observed_run.steps)
        for stage in stages:
            if isinstance(stage, OffPolicyLearner | OnPolicyLearner) and stage.buffer is self.buffer:
                options = {
                    "n_step": stage.n_step if isinstance(stage, OffPolicyLearner) else 1,
                    "gamma": evaluate_schedule(stage.gamma, step),
                }
        if isinstance(self.buffer, PrioritizedReplayBuffer):
            options |= {"alpha": self.buffer.alpha, "beta": self.buffer.current_beta}
        return options

    def _update_summary(self) -> None:
        self._summary = summarize_buffer(self.buffer)
        self._profile_options: tuple[Any, Any] | None = None
        if self._encoders:
            self._update_image_ranges()

    def _update_profile(self) -> None:
        priorities, options = self._summary.priorities, self.options
        if self._profile_options == (exponents := (options.get("alpha"), options.get("beta"))):
            return
        self._profile_options, self._profile = exponents, None
        if priorities is not None and len(priorities):
            mass = priorities ** options["alpha"]
            self._total_mass, self._sampleable_count = mass.sum(), len(mass)
            self._profile = {
                name: pack_floats(values) for name, values in compute_sampling_profile(mass, options["beta"]).items()
            }

    def _publish_state(self) -> None:
        if self._summary.is_stale(self.buffer):  # or a new priority would be divided by an old total
            self._update_summary()
        self._update_profile()
        buffer, summary = self.buffer, self._summary
        if self.selected is not None and self.selected not in buffer.ids:
            self.selected = None
        self.state = {
            "title": type(buffer).__name__,
            "size": min(summary.added, buffer.capacity),
            "capacity": buffer.capacity,
            "players": buffer.players,
            "added": summary.added,
            "memory": format_bytes(buffer.nbytes),
            "following": self._observed_run is not None,
            "edges": summary.edges.tolist(),
            "means": {name: pack_floats(values) for name, values in summary.means.items()},
            "ends": pack_floats(summary.ends),
            "options": self.options,
            "previewed": list(self._previewed),
            "profile": self._profile,
            "step": self._describe_step(buffer.ids[-1] if self.selected is None else self.selected)
            if len(buffer)
            else None,
        }

    def _describe_step(self, step_id: int) -> dict[str, Any]:
        buffer, n_step = self.buffer, int(self.options["n_step"])
        step = buffer[step_id - buffer.ids.start]
        target = buffer.read([step_id], n_step, self.options["gamma"], players=buffer.players)[0]
        span = max(_NEIGHBOURS, n_step)
        neighbour_ids = buffer.neighbours(step_id, np.arange(-span, span + 1))
        nearby = buffer.outline(neighbour_ids[neighbour_ids >= 0])
        selected_row = int(np.searchsorted(nearby.id, step_id))
        sampleable = bool(buffer.sampleable([step_id])[0])
        shown = Batch(
            {name: value for name, value in step.items() if name not in ("obs", "next_obs", "id", "discount")}
        )
        fields = [[format_path(path), format_value(leaf)] for path, leaf in iterate_leaves(shown)]
        last_id = int(nearby.id[selected_row : selected_row + n_step][-1])
        if isinstance(buffer, PrioritizedReplayBuffer):
            priority = buffer.priorities([step_id])[0]
            fields.append(["priority", format_value(priority)])
            fields.append(["probability", format_value(self._compute_probability(priority) if sampleable else 0.0)])
        return {
            "id": step_id,
            "slot": step_id % buffer.capacity,
            "sampleable": sampleable,
            "fields": fields,
            "stacks": [row for name in ("obs", "next_obs") for row in self._describe_frames(name, target[name])],
            "last_id": last_id,
            "nearby": [
                {
                    "id": int(nearby.id[row]),
                    "reward": to_json_number(nearby.reward[row]),
                    "ended": bool(nearby.ended[row]),
                    "window": 0 <= row - selected_row < n_step,
                    "stack": 0 <= selected_row - row < buffer.stack,
                }
                for row in range(len(nearby))
            ],
            "target": {"reward": to_json_number(target.reward), "discount": to_json_number(target.discount)},
        }

    def _compute_probability(self, priority: float) -> float:
        """Return a sampleable step's probability. If all priorities are 0, the buffer samples uniformly."""
        return priority ** self.options["alpha"] / self._total_mass if self._total_mass else 1 / self._sampleable_count

    def _encode_frame(self, path: Path, frame: np.ndarray) -> bytes:
        if path not in self._encoders:
            spaces = dict(iterate_leaf_spaces(self.buffer.spaces[0])) if self.buffer.spaces else {}
            self._encoders[path] = ImageEncoder(spaces.get(path))
            self._update_image_ranges()
        return self._encoders[path].encode_frame(frame, 96)

    def _update_image_ranges(self) -> None:
        """Estimate pixel ranges from evenly spaced steps, for images whose space is unknown or unbounded."""
        ids = self.buffer.ids
        steps = self.buffer.read(ids[:: len(ids) // _IMAGE_RANGE_SAMPLES + 1])
        for path, frames in (*iterate_leaves(steps.obs), *iterate_leaves(steps.next_obs)) if ids else ():
            if path in self._encoders:
                self._encoders[path].update_range(frames)

    def _describe_frames(self, name: str, obs: Any) -> list[dict[str, Any]]:
        """Return a row for each leaf of `obs`, with an image or text for each stacked frame."""
        stacked = obs if self.buffer.stack > 1 else tree_map(lambda leaf: np.asarray(leaf)[None], obs)
        return [
            {
                "name": format_path((name, *path)),
                "frames": [
                    self._encode_frame(path, frame) if _is_image(frame) else format_value(frame) for frame in frames
                ],
            }
            for path, frames in iterate_leaves(stacked)
        ]


def _is_image(frame: np.ndarray) -> bool:
    return frame.ndim in (2, 3) and sorted(frame.shape)[-2] >= 5
