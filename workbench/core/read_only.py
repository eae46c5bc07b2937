"""Read-only results, for copies that look like views: a write to one would otherwise be lost silently."""

from typing import Any, NoReturn

import numpy as np

from workbench.core.batch import Batch


def make_read_only(tree: Any) -> Any:
    """Return `tree` with read-only arrays and batches. Arrays share their memory with those of `tree`."""
    if isinstance(tree, np.ndarray):
        view = tree.view()
        view.flags.writeable = False
        return view
    if isinstance(tree, Batch):
        return Batch.wrap(_ReadOnlyFields({key: make_read_only(value) for key, value in tree.items()}))
    if type(tree) is tuple:
        return tuple(map(make_read_only, tree))
    return tree


def _reject_write(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "This result is read-only: a write would not change the stored steps. Use copy.deepcopy for a writable copy."
    )


class _ReadOnlyFields(dict[str, Any]):
    __setitem__ = _reject_write


class ReadOnlyList(list[Any]):
    """A list that rejects in-place changes. Its slices and copies are plain lists."""

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_write
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_write

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
