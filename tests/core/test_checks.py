from pathlib import Path

import pytest
from pydantic import ValidationError

import workbench as wb
from workbench.core.checks import Count, validate_arguments


@validate_arguments
def get_arguments(count: Count, path: Path | None = None, *, sizes: tuple[Count, ...] = ()):
    return count, path, sizes


def test_checked_converts_arguments_and_keeps_defaults():
    assert get_arguments(2.0, "a", sizes=[3]) == (2, Path("a"), (3,))
    assert get_arguments(count=1) == (1, None, ())


@pytest.mark.parametrize(
    ("args", "kwargs", "error_type", "message"),
    [
        ((0,), {}, ValueError, "^count=0: Input should be greater than or equal to 1$"),
        ((1, 5), {}, ValueError, "^path=5: "),
        ((1,), {"sizes": [1, 0]}, ValueError, r"^sizes=\[1, 0\]: "),
        ((0,), {"size": 1}, TypeError, "get_arguments has no argument 'size'. Did you mean 'sizes'"),
        ((), {}, TypeError, "missing a required argument: 'count'"),
        ((1, None, ()), {}, TypeError, "too many positional arguments"),
    ],
)
def test_checked_names_the_invalid_argument(args, kwargs, error_type, message):
    with pytest.raises(error_type, match=message):
        get_arguments(*args, **kwargs)


def test_checked_propagates_validation_errors_from_the_body():
    @validate_arguments
    def create_schedule(steps: int):
        return wb.Linear(0, 1, steps)

    with pytest.raises(ValidationError, match="Linear"):
        create_schedule(0)
