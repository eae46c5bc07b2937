"""What converters and writers need of `Demonstrations`, whose methods call them."""

from typing import Any, Protocol

CUT_OFF, TERMINATED, TRUNCATED = range(3)


class DemonstrationFields(Protocol):
    """Read access to the attributes of `Demonstrations`."""

    def __getattribute__(self, name: str) -> Any: ...

    def __len__(self) -> int: ...
