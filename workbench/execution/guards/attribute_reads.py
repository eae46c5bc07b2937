"""Exact guards for objects whose attributes change independently of each other."""

from typing import Any

from workbench.execution.executor import active_capture


class ReportsAttributeReads:
    """A mixin. Only the attributes that a capture reads are guarded, not all whose names occur in its code."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if (capture := active_capture.get()) is not None:
            capture.on_attribute_read(self, name)
        return object.__getattribute__(self, name)
