"""Converts recorded arrays to another description of the same env."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.core.batch import dotted, nest
from workbench.core.spaces import at_path, branches_of, image_shape, leaf_spaces
from workbench.demos.fitting import choice_counts

if TYPE_CHECKING:
    from workbench.demos.demonstrations import Demonstrations

# Names that a file format makes up say nothing, so such parts are matched by their order.
_MADE_UP = re.compile(r"|[\d.]+|sensor_\d+|continuous|discrete")


def converted(demos: Demonstrations, observation_space: Any, action_space: Any) -> dict[str, Any]:
    """The fields of `demos` that change with the spaces."""
    observations = [
        (path, _observations(at_path(demos.observations, old_path), old, new, dotted(("obs", *path))))
        for (old_path, old), (path, new) in _matched(demos.observation_space, observation_space, "observations")
    ]
    parts = _matched(demos.action_space, action_space, "actions")
    actions = [
        (path, _actions(at_path(demos.actions, old_path), old, new, demos.guessed_spaces, demos.normalized_actions))
        for (old_path, old), (path, new) in parts
    ]
    masks = demos.masks
    if masks is not None and not demos.guessed_spaces:
        owners = [path for path, leaf in leaf_spaces(demos.action_space) for _ in range(sum(choice_counts(leaf)))]
        masks = masks[:, [at for (path, _), _ in parts for at, owner in enumerate(owners) if owner == path]]
    fields = {"observations": nest(observations), "actions": nest(actions), "masks": masks}
    return fields | {"guessed_spaces": False, "normalized_actions": False}


def _matched(old_space: Any, new_space: Any, kind: str) -> list[tuple[Any, Any]]:
    """Each (path, space) inside `new_space`, behind the one inside `old_space` that stands for it."""
    old, new = list(leaf_spaces(old_space)), list(leaf_spaces(new_space))
    by_name, names = {dotted(part[0]): part for part in old}, [dotted(path) for path, _ in new]
    if by_name.keys() == set(names):
        return [(by_name[name], part) for name, part in zip(names, new, strict=True)]
    if len(old) != len(new) or not any(all(map(_MADE_UP.fullmatch, side)) for side in (by_name, names)):
        raise ValueError(f"its {kind} are {old_space}, not {new_space}")
    if kind == "observations":
        return list(zip(old, new, strict=True))
    old_order, new_order = (
        np.argsort([leaf.dtype.kind == "f" for _, leaf in side], kind="stable") for side in (old, new)
    )
    return [(old[source], part) for source, part in zip(old_order[new_order.argsort()], new, strict=True)]


def _observations(array: np.ndarray, old: Any, new: Any, label: str) -> np.ndarray:
    was, wanted = image_shape(old), image_shape(new)
    if was and wanted and was[:3] == wanted[:3]:
        if was[3] != wanted[3] and array.ndim == 4:
            array = np.ascontiguousarray(np.moveaxis(array, *((3, 1) if was[3] else (1, 3))))
        if old.high.max() == 255 and new.dtype.kind == "f" and new.high.max() <= 1:
            array = array / np.float32(255)
        elif old.dtype.kind == "f" and old.high.max() <= 1 and new.dtype == np.uint8 and new.high.max() == 255:
            array = np.rint(array * 255)
    elif old.shape != new.shape and (min(len(old.shape), len(new.shape)) > 1 or _size(old) != _size(new)):
        raise ValueError(f"its {label} has shape {old.shape}, not {new.shape}")
    return array.reshape(len(array), *new.shape)


def _actions(array: np.ndarray, old: Any, new: Any, guessed: bool, normalized: bool) -> np.ndarray:
    if _size(old) != _size(new) or not (guessed or choice_counts(old) == choice_counts(new)):
        raise ValueError(f"its actions are {old}, not {new}")
    array = array.reshape(len(array), *new.shape)
    if normalized and new.dtype.kind == "f" and new.is_bounded():
        return array * (new.high / 2 - new.low / 2) + (new.high / 2 + new.low / 2)
    if guessed or new.dtype.kind == "f":
        return array
    return array + np.subtract(branches_of(new)[0], branches_of(old)[0]).reshape(new.shape)


def _size(space: Any) -> int:
    return math.prod(space.shape)
