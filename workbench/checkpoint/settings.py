"""Settings of a user's own types, such as enums, paths and nested models. A file holds them as JSON data, and the
annotation of their field converts that back, so a file never names a class.
"""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from workbench.checkpoint.codec import RECORDS
from workbench.core.batch import CONTAINER_TYPES, iterate_leaves
from workbench.core.checks import get_adapter, validate_value
from workbench.core.tunable import get_field_type

_EXACTLY_STORED_TYPES = {type(None), bool, int, float, str, *RECORDS.values()}


def dump_settings(model: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """The JSON data of those `values` that the codec cannot store exactly, and that `load_setting` reproduces."""
    dumped = {}
    for name, value in values.items():
        items = [item for path, leaf in iterate_leaves(value, (), CONTAINER_TYPES) for item in (*path, leaf)]
        if any(map(callable, items)) or _EXACTLY_STORED_TYPES.issuperset(map(type, items)):
            continue
        with suppress(ValueError, TypeError, RuntimeError):  # it holds code or arrays
            (data,) = get_adapter(get_field_type(model, name)).dump_python(
                (value,), mode="json", by_alias=True, round_trip=True, warnings="error"
            )
            if load_setting(model, name, data) == value:
                dumped[name] = data
    return dumped


def load_setting(model: type[BaseModel], name: str, data: Any) -> Any:
    return validate_value(name, data, get_field_type(model, name))
