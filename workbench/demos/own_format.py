"""The native file format for demonstrations: arrays and JSON."""

import os
from collections.abc import Callable
from typing import Any

from workbench.core.array_files import ArrayFile, wrap_format_errors, write_arrays
from workbench.core.batch import iterate_leaves, unflatten_leaves
from workbench.core.space_json import space_from_json, space_to_json
from workbench.core.spaces import iterate_leaf_spaces
from workbench.demos.fields import DemonstrationFields

_KIND, _VERSION = "set of demonstrations", 2
_NESTED_FIELDS = {"observations": "observation_space", "actions": "action_space"}
_ARRAY_FIELDS = ("rewards", "lengths", "endings")


def write_native(demos: DemonstrationFields, path: str | os.PathLike[str]) -> None:
    header: dict[str, Any] = {space: space_to_json(getattr(demos, space)) for space in _NESTED_FIELDS.values()}
    header |= {"name": demos.name, "notes": demos.notes, "guessed_spaces": demos.guessed_spaces}
    header |= {"masked": demos.masks is not None, "normalized_actions": demos.normalized_actions}
    names = (*_ARRAY_FIELDS, "final_observation_missing", "masks")
    arrays = {name: array for name in names if (array := getattr(demos, name)) is not None}
    for field in _NESTED_FIELDS:
        arrays |= {f"{field}.{index}": leaf for index, (_, leaf) in enumerate(iterate_leaves(getattr(demos, field)))}
    write_arrays(path, _KIND, _VERSION, header, arrays)


def read_native[T](path: str | os.PathLike[str], construct: Callable[..., T]) -> T:
    file = ArrayFile(path, _KIND, _VERSION)
    with wrap_format_errors(path, Exception):
        header = file.header
        fields: dict[str, Any] = {name: file.read(name) for name in _ARRAY_FIELDS}
        if file.version >= 2:
            fields["final_observation_missing"] = file.read("final_observation_missing")
            fields["normalized_actions"] = bool(header["normalized_actions"])
        for field, name in _NESTED_FIELDS.items():
            space = fields[name] = space_from_json(header[name])
            leaves = enumerate(iterate_leaf_spaces(space))
            fields[field] = unflatten_leaves([(key, file.read(f"{field}.{index}")) for index, (key, _) in leaves])
        return construct(
            **fields,
            masks=file.read("masks") if header["masked"] else None,
            name=str(header["name"]),
            notes=tuple(map(str, header["notes"])),
            guessed_spaces=bool(header["guessed_spaces"]),
        )
