"""How the library's classes declare what a checkpoint stores of them.

A class's `state_keys` maps each key in the file to the attribute that holds its value, so the attribute can be renamed.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

SHARED_KEYS = ("agent", "buffer", "policy", "demos", "hindsight", "rules", "observation_space", "action_space")
"""They refer to constructor arguments. A checkpoint stores each of those objects once; `state_dict` omits them."""


class Transient:
    """A checkpoint skips an attribute that refers to an instance, such as a stage's reference to its context."""

    __slots__ = ()


class Stateful:
    """Derives `state_dict` and `load_state_dict` from `state_keys`."""

    state_keys: ClassVar[dict[str, str]] = {}

    def state_dict(self) -> dict[str, Any]:
        """A copy of this object's own state, without the agent or buffer that it was given."""
        return copy_state(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError`, and changes nothing, if a key is missing or unexpected."""
        update = StateUpdate()
        update.add_state(self, state, type(self).__name__)
        update.apply()


class StateUpdate:
    """Changes that are collected first, and then applied all or none."""

    def __init__(self) -> None:
        self.loads: list[tuple[Any, Any, str]] = []
        """An object, the argument of its `load_state_dict`, and its path."""
        self.changes: list[Callable[[], Any]] = []
        """These cannot fail."""

    def add_state(self, owner: Any, state: Mapping[str, Any], path: str) -> None:
        """Plan the inverse of `copy_state(owner)`."""
        attributes = _get_own_keys(owner)
        check_keys(state, attributes, path)
        for key, name in attributes.items():
            current = getattr(owner, name, None)
            if isinstance(current, np.random.Generator):
                copy.deepcopy(current).bit_generator.state = state[key]  # raises if it is malformed
                self.changes.append(partial(setattr, current.bit_generator, "state", state[key]))
            elif hasattr(current, "state_keys"):
                self.add_state(current, state[key], f"{path}.{key}")
            elif hasattr(current, "load_state_dict"):
                self.loads.append((current, copy.deepcopy(state[key]), f"{path}.{key}"))
            elif not isinstance(current, Transient):
                self.changes.append(partial(vars(owner).__setitem__, name, _copy_value(state[key])))

    def apply(self, error_type: type[Exception] = ValueError) -> None:
        # Only a `load_state_dict` can still raise, so these go first and can be rolled back.
        rollbacks: list[Callable[[], Any]] = []
        for owner, state, path in self.loads:
            rollbacks.append(partial(owner.load_state_dict, owner.state_dict()))
            try:
                owner.load_state_dict(state)
            except Exception as error:
                for rollback in rollbacks:
                    rollback()
                raise error_type(f"{path} rejected its saved state: {error}") from error
        for change in self.changes:
            change()


def make_state_keys(*names: str, **attributes_by_key: str) -> dict[str, str]:
    """`names` are keys whose attribute has the same name."""
    return {name: name for name in names} | attributes_by_key


def check_keys(
    actual: Iterable[str], expected: Collection[str], path: str, error_type: type[Exception] = ValueError
) -> None:
    missing, unexpected = sorted(set(expected) - set(actual)), sorted(set(actual) - set(expected))
    if missing or unexpected:
        raise error_type(f"the state of {path} has missing keys {missing} and unexpected keys {unexpected}")


def copy_state(owner: Any) -> dict[str, Any]:
    return {key: _copy_value(getattr(owner, name, None)) for key, name in _get_own_keys(owner).items()}


def _get_own_keys(owner: Any) -> dict[str, str]:
    return {key: name for key, name in owner.state_keys.items() if key not in SHARED_KEYS}


def _copy_value(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "state_keys"):
        return copy_state(value)
    if hasattr(value, "load_state_dict"):
        return copy.deepcopy(value.state_dict())
    if isinstance(value, Transient):
        return None
    return value if callable(value) else copy.deepcopy(value)
