"""Maps key combinations to actions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.checks import suggest_name
from workbench.core.spaces import split_members, stack_members

Keys = Mapping[str | tuple[str, ...], Any]
"""A key, or a tuple of keys held together, to an action. The empty tuple is the action when no key is held."""

_KEY_LABELS = {
    "arrowleft": "←",
    "arrowright": "→",
    "arrowup": "↑",
    "arrowdown": "↓",
    "space": "Space",
    "shift": "Shift",
}
_AXES = (("ArrowLeft", "ArrowRight"), ("ArrowDown", "ArrowUp"))


def create_default_keys(space: Any) -> Keys:
    """Arrows for two or three choices and for one or two bounded values, and digits for up to ten choices."""
    if isinstance(space, spaces.Discrete) and space.n <= 10:
        keys: Any = {2: _AXES[0], 3: ("ArrowLeft", (), "ArrowRight")}.get(int(space.n), "0123456789"[: space.n])
        return {key: int(space.start) + index for index, key in enumerate(keys)}
    if isinstance(space, spaces.Box) and space.shape in ((1,), (2,)) and space.is_bounded():
        levels = np.array([space.low, (space.low + space.high) / 2, space.high], space.dtype)
        axes = range(space.shape[0])
        return {
            tuple(_AXES[axis][indices[axis] // 2] for axis in axes if indices[axis] != 1): levels[indices, axes]
            for indices in np.ndindex(*[3] * len(axes))
        }
    raise ValueError(f"There are no default keys for {space}. Pass keys={{'a': action, ('a', 'w'): action, (): idle}}.")


class Keymap:
    def __init__(self, space: Any, keys: Keys | None) -> None:
        self.actions: dict[frozenset[str], Any] = {}
        """The action [1, ...] of each key combination."""
        for combination, action in (create_default_keys(space) if keys is None else keys).items():
            names = frozenset(map(_normalize_key, [combination] if isinstance(combination, str) else combination))
            self.actions[names] = stack_members(space, [action], f"The action for {combination!r}")
            if not space.contains(split_members(space, self.actions[names])[0]):
                raise ValueError(f"The action for {combination!r}, {action!r}, is not in {space}")
        self.keys = sorted(set().union(*self.actions))
        if not self.keys:
            raise ValueError("keys must name at least one key")

    def get_action(self, held: Sequence[str]) -> Any:
        """The action [1, ...] for the keys `held`, oldest first, or None.

        Of the combinations held, the one with the newest key takes precedence, and then the one with the next newest.
        """
        order = {key: index for index, key in enumerate(held)}
        matches = [names for names in self.actions if names <= order.keys()]
        if not matches:
            return None
        return self.actions[max(matches, key=lambda names: sorted((order[key] for key in names), reverse=True))]


def format_key_label(names: Collection[str]) -> str:
    return " + ".join(_KEY_LABELS.get(name, name) for name in sorted(names)) or "no key"


def _normalize_key(key: str) -> str:
    name = "space" if key == " " else str(key).lower()
    if len(name) != 1 and name not in _KEY_LABELS:
        raise ValueError(
            f"{key!r} is neither one character nor one of {list(_KEY_LABELS)}.{suggest_name(name, _KEY_LABELS)}"
        )
    return name
