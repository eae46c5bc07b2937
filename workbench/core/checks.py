"""Argument validation, and the errors shared by all packages."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import cache, wraps
from typing import Annotated, Any, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, validate_call

from workbench.core.batch import format_path, iterate_leaves

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Widths = tuple[Count, ...]
_CONFIG = ConfigDict(arbitrary_types_allowed=True)


@cache
def get_adapter(annotation: Any) -> TypeAdapter[Any]:
    """The adapter of a 1-tuple, since that of a model or dataclass itself takes no config."""
    return TypeAdapter(tuple[annotation], config=_CONFIG)


def validate_value(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` validated against `annotation`, or raise a ValueError that names the argument `name`."""
    try:
        return get_adapter(annotation).validate_python((value,))[0]
    except ValidationError as error:
        raise format_validation_error(name, value, error) from None


def create_config[Model: BaseModel](model: type[Model], values: Mapping[str, Any]) -> Model:
    """`model(**values)`, or a ValueError that names the first invalid setting."""
    try:
        return model(**values)
    except ValidationError as error:
        name = str(next(iter(error.errors()[0]["loc"]), model.__name__))
        raise format_validation_error(name, values.get(name, "..."), error) from None


def format_validation_error(name: str, value: Any, error: ValidationError) -> ValueError:
    return ValueError(f"{name}={value!r:.80}: {error.errors()[0]['msg'].removeprefix('Value error, ')}")


def validate_arguments[Function: Callable[..., Any]](function: Function) -> Function:
    """Validate the arguments of each call to `function` against their annotations."""

    @cache
    def get_validator() -> Callable[..., Any]:
        # Built on the first call, to keep imports fast. It only returns the arguments, so that a ValidationError
        # from the body of `function` is not mistaken for an invalid argument.
        return validate_call(config=_CONFIG)(wraps(function)(lambda *args, **kwargs: (args, kwargs)))

    @wraps(function)
    def call_validated(*args: Any, **kwargs: Any) -> Any:
        try:
            args, kwargs = get_validator()(*args, **kwargs)
        except ValidationError as error:
            raise _format_call_error(function, args, kwargs, error) from None
        return function(*args, **kwargs)

    return cast(Function, call_validated)


def _format_call_error(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], error: ValidationError
) -> Exception:
    signature = inspect.signature(function)
    for name in kwargs.keys() - signature.parameters.keys():
        return TypeError(f"{function.__qualname__} has no argument {name!r}.{suggest_name(name, signature.parameters)}")
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError as bind_error:
        return bind_error
    location = error.errors()[0]["loc"][0]
    name = list(arguments)[location] if isinstance(location, int) else location
    return format_validation_error(name, arguments[name], error)


class NonFiniteError(FloatingPointError, ValueError):
    """A NaN or an infinity was detected before it reached the weights."""


def find_non_finite_field(tree: Any, name: str) -> str | None:
    """The dotted name of the first floating NumPy leaf that holds a NaN or an infinity."""
    for path, leaf in iterate_leaves(tree):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            return format_path((name, *path))
    return None


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name` in `candidates`, or an empty string."""
    options = list(candidates)
    initials = "".join(word[:1] for word in name.lower().split("_"))
    nearest = [initials] if initials in options else get_close_matches(name.lower(), options, 1, 0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
