"""The hook through which runs, buffers and studies use their displays without importing them. `workbench` sets it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Hook:
    create_widget: Callable[[Any], Any] = lambda subject: None
    show_training: Callable[[Any], None] = lambda session: None
    show_sweep: Callable[[Any], None] = lambda study: None
    plot_study: Callable[..., Any] = lambda study, *options: None


hook = Hook()


class Viewable:
    """Shows its widget when it is the result of a notebook cell."""

    def _repr_mimebundle_(self, **options: Any) -> Any:
        widget = hook.create_widget(self)
        return None if widget is None else widget._repr_mimebundle_(**options)
