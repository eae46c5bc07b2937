"""The base widget: the kernel publishes one `state`, and the page requests actions by name."""

from __future__ import annotations

import asyncio
import math
import threading
import time
import uuid
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import anywidget
import numpy as np
import traitlets
from IPython import get_ipython
from IPython.display import display

from workbench.core.batch import format_path, iterate_leaves
from workbench.plots.style import Figure
from workbench.training.run import Run
from workbench.training.session import Session

_STATIC = files("workbench.widgets") / "static"


def bundle_scripts(*names: str) -> str:
    """Concatenate the shared scripts and those in `names` into one module, so that nothing is fetched."""
    parts = ("elements", "notebook_outputs", "chart", *names)
    return "\n".join((_STATIC / f"{part}.js").read_text("utf-8") for part in parts)


class Panel(anywidget.AnyWidget):
    _css = "\n".join(sheet.read_text("utf-8") for sheet in sorted(_STATIC.iterdir(), key=str) if ".css" in sheet.name)
    state = traitlets.Dict().tag(sync=True)
    problem = traitlets.Unicode().tag(sync=True)
    """The last action's error message: an exception in a message handler would only reach the log."""
    output_model_id = traitlets.Unicode().tag(sync=True)
    """The model that cell outputs name: this widget's, or its container's. See static/notebook_outputs.js."""
    final_output = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    """The MIME bundle that replaces the widget, once its training or sweep has ended."""
    cell_id = traitlets.Unicode(None, allow_none=True).tag(sync=True)
    """The cell to which a reloaded page adds the widget, if the notebook was not saved with its output."""
    actions: tuple[str, ...] = ()
    """The methods that the page may call."""
    _observed_run: Run | None = None

    def __init__(self, label: str, container_id: str | None = None) -> None:
        model_id = uuid.uuid4().hex
        super().__init__(model_id=model_id, output_model_id=container_id or model_id)
        self._label = label
        self._messages: deque[dict[str, Any]] = deque()
        self._is_processing = False
        self._next_refresh = 0.0
        self._output_count: int | None = None
        """The number of outputs that show it, once a page has reported it. `_view_count` is ipywidgets' own trait."""
        self._cached_snapshot: tuple[Any, dict[str, str]] = (None, {})  # with the `state` that it shows
        self._thread = threading.current_thread()
        try:
            self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None
        self.on_msg(self._receive_message)

    def figure(self) -> Figure:
        """The same view as a plain figure."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Publish a new `state`."""
        raise NotImplementedError

    def create_snapshot(self) -> dict[str, str]:
        """Return the static MIME bundle that a saved notebook keeps."""
        return {"text/plain": repr(self), "image/png": b64encode(self.figure()._repr_png_()).decode()}

    def get_widget_bundle(self) -> Any:
        return super()._repr_mimebundle_()

    def display_until_replaced(self) -> Callable[[dict[str, str]], None]:
        """Display the widget. Returns a function that replaces it with a snapshot, which outlives the kernel."""
        handle = display(self.get_widget_bundle()[0], raw=True, display_id=True)
        # Set after `display`, so that only a page that loads later adds the output itself.
        self.cell_id = get_ipython().kernel.get_parent().get("metadata", {}).get("cellId")

        def replace_output(bundle: dict[str, str]) -> None:
            handle.update(bundle, raw=True)
            if self.cell_id is None or self._output_count == 0:
                self.close()
            else:  # a reloaded page misses that update, so the widget stays open until a page has the bundle
                self.final_output = bundle
                self._release_run()

        return replace_output

    def _repr_mimebundle_(self, **options: Any) -> Any:
        if self._output_count == 0:
            self.refresh()
        data, metadata = self.get_widget_bundle()
        self._cached_snapshot = (self.state, self.create_snapshot())
        return {**data, **self._cached_snapshot[1]}, metadata

    def _get_current_snapshot(self) -> dict[str, str]:
        if self._cached_snapshot[0] is not self.state:
            self._cached_snapshot = (self.state, self.create_snapshot())
        return self._cached_snapshot[1]

    def __repr__(self) -> str:
        """Deterministic, so that nbval can compare it."""
        return f"{type(self).__name__}({self._label})"

    def close(self) -> None:
        self._release_run()
        super().close()

    def _release_run(self) -> None:
        if self._observed_run is not None:
            self._observed_run.observers.remove(self._handle_session_update)
            self._observed_run = None

    def _attach_run(self, run: Run) -> None:
        """Have `_handle_session_update` called between the run's slices of training, until the widget is closed."""
        self._observed_run = run
        run.observers.append(self._handle_session_update)

    def _handle_session_update(self, session: Session) -> None:
        raise NotImplementedError

    def _refresh_throttled(self, min_interval: float, force: bool) -> None:
        """Between training slices: process messages, and refresh at intervals that cost at most 3% of the time.

        A widget whose outputs are gone, as after running its cell again, is not refreshed.
        """
        self._process_messages()
        start_time = time.perf_counter()
        if self._output_count != 0 and (force or start_time >= self._next_refresh):
            self.refresh()
            self._next_refresh = start_time + max(min_interval, 35 * (time.perf_counter() - start_time))

    def _receive_message(self, _: Any, content: dict[str, Any], buffers: Any) -> None:
        if "views" in content or "replaced" in content:
            self._output_count = (self._output_count or 0) + content.get("views", 0)
            if self.final_output is not None and ("replaced" in content or not self._output_count):
                self.close()
            return
        if buffers:
            content = {**content, "arguments": {**content["arguments"], "data": buffers[0]}}
        self._messages.append(content)
        # JupyterLab may deliver messages on another thread, which must not read while training writes.
        if self._loop is None or threading.current_thread() is self._thread:
            self._process_messages()
        else:
            self._loop.call_soon_threadsafe(self._process_messages)

    def _process_messages(self) -> None:
        # An action can call `_refresh_throttled` through a run's observers.
        while self._messages and not self._is_processing:
            message, result, self._is_processing = self._messages.popleft(), None, True
            try:
                if "snapshot" in message:
                    result = self.final_output or self._get_current_snapshot()
                elif message["action"] in self.actions:
                    getattr(self, message["action"])(**message.get("arguments", {}))
                    self.problem = ""
                else:
                    raise ValueError(f"{type(self).__name__} has no action {message['action']!r}")
            except Exception as error:
                self.problem = format_error(error)
            finally:
                self._is_processing = False
            if "request_id" in message:
                self.send({"request_id": message["request_id"], "result": result})


def format_error(error: BaseException | None) -> str:
    return f"{type(error).__name__}: {error}"


def pack_floats(values: Any) -> bytes:
    """Encode `values` for a JavaScript Float32Array."""
    with np.errstate(over="ignore"):
        return np.asarray(values, "<f4").tobytes()


def pack_curve(name: Any, curve: tuple[Any, Any]) -> dict[str, Any]:
    return {"name": str(name), "x": pack_floats(curve[0]), "y": pack_floats(curve[1])}


def to_json_number(value: Any) -> float | None:
    """Return `value` as a float, or None if it is not finite: JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def format_value(value: Any) -> str:
    """Format `value` briefly, for a table cell."""
    if isinstance(value, Mapping | tuple):
        return ", ".join(f"{format_path(path)}: {format_value(leaf)}" for path, leaf in iterate_leaves(value))
    if isinstance(value, np.ndarray) and value.ndim:
        if value.size > 64:
            return f"{value.dtype} {list(value.shape)}"
        return np.array2string(value, max_line_width=1000, formatter={"float_kind": "{:.3g}".format})
    return f"{value:.4g}" if isinstance(value, float | np.floating) else f"{value!s:.200}"
