"""The buffer file format, which docs/formats.md describes.

A file stores the added steps, not the ring's index. Loading rebuilds the index, so a file cannot make a kernel read out
of bounds, and the index may change between releases.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.core.array_files import ArrayFile, Arrays, FileFormatError, write_arrays
from workbench.core.plain_data import NotPlainDataError, PlainData, parse_numeric_dtype
from workbench.replay.layout import Layout
from workbench.replay.store import Store
from workbench.replay.timeline import SAVED_COLUMNS

KIND, VERSION = "replay buffer", 2
Contents = tuple[dict[str, Any], dict[str, np.ndarray]]
"""A file's header and arrays."""


class UnsavableInfoError(TypeError):
    def __init__(self, key: str, cause: Exception) -> None:
        super().__init__(
            f"info[{key!r}] holds {cause}, which cannot be saved without pickle. "
            f"Save with skip_info=[{key!r}] to omit it."
        )
        self.key = key


def write_file(path: str | os.PathLike[str], contents: Contents) -> None:
    write_arrays(path, KIND, VERSION, *contents, checksum="xxh128")


def serialize_store(store: Store, skip_info: Collection[str]) -> Contents:
    store.flush()
    slots = store.timeline.get_ordered_slots()
    # Slot order avoids rotating the ring. Large observations are contiguous, so they are not copied.
    tables = {"obs": store.obs[: len(slots)], "action": store.actions[: len(slots)]}
    packed = {
        name: np.empty((len(rows), rows.shape[1] * (not rows.flags.c_contiguous)), np.uint8)
        for name, rows in tables.items()
    }
    arrays, tail_rows = store.timeline.export_columns(slots, *zip(tables.values(), packed.values(), strict=True))
    arrays |= {name: packed[name] if packed[name].size else rows for name, rows in tables.items()}
    arrays["env"] = arrays["env"].astype(np.min_scalar_type(-len(store.timeline.lanes)))
    arrays["final_obs"] = store.tails[tail_rows]
    info = _save_info(store, store.timeline.get_ids(slots), arrays, skip_info) if store.infos.columns else []
    layouts = {"obs": _describe_layout(store.obs_layout), "action": _describe_layout(store.action_layout)}
    return {**layouts, "added": store.added, "info": info}, arrays


@contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[ArrayFile]:
    """Yield the verified file at `path`. Errors from invalid contents become a `FileFormatError`."""
    try:
        yield ArrayFile(path, KIND, VERSION)
    except FileFormatError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise FileFormatError(f"{path} is not a valid {KIND}: {error!r:.300}") from error


def load_store(file: Arrays, capacity: int, n_envs: int) -> Store | None:
    header = file.header
    if "added" not in header:
        return None
    size = min(header["added"], capacity)
    first_id = header["added"] - size
    if not 0 <= header["added"] < 2**62:
        raise ValueError(f"added={header['added']} is out of range; expected 0 to 2**62")
    obs, action = _parse_layout(header["obs"]), _parse_layout(header["action"])
    columns = {
        name: file.view(name).astype(dtype, casting="same_kind", copy=False) for name, dtype in SAVED_COLUMNS.items()
    }
    tables = [file.view(name) for name in ("obs", "action", "final_obs")]
    rows = [(size, obs.size), (size, action.size), (np.count_nonzero(columns["final"]), obs.size)]
    shapes = [array.shape for array in (*columns.values(), *tables)]
    if shapes != [(size,)] * len(columns) + rows or any(table.dtype != np.uint8 for table in tables):
        raise ValueError(f"arrays of shapes {shapes} do not fit {size:,} steps, or the tables are not uint8")
    store = Store(capacity, n_envs, obs, action, first_id)
    store.load_steps(columns, *tables)
    _load_info(store, file, first_id, size)
    return store


def _describe_layout(layout: Layout) -> list[dict[str, Any]]:
    return [{"path": leaf.path, "shape": leaf.shape, "dtype": leaf.dtype.name} for leaf in layout.leaf_specs]


def _parse_layout(description: list[dict[str, Any]]) -> Layout:
    if not description or any(size < 0 for leaf in description for size in leaf["shape"]):
        raise ValueError(f"the layout {description!r:.100} is empty or has a negative dimension")
    return Layout(
        (tuple(leaf["path"]), tuple(leaf["shape"]), parse_numeric_dtype(leaf["dtype"])) for leaf in description
    )


def _save_info(store: Store, ids: np.ndarray, arrays: dict[str, np.ndarray], skip_info: Collection[str]) -> list[Any]:
    generation, slots = np.divmod(ids, store.timeline.capacity)
    descriptions: list[dict[str, Any]] = []
    for key, column in store.infos.columns.items():
        name = ".".join(key)
        if name in skip_info or key[0] in skip_info:
            continue
        present = column.lap[slots] == generation + 1
        values, prefix = column.values[slots[present]], f"info.{len(descriptions)}"
        descriptions.append({"key": key, "objects": bool(values.dtype.hasobject)})
        if values.dtype.hasobject:
            try:
                text = json.dumps(PlainData().encode(values.tolist()))
            except NotPlainDataError as error:
                raise UnsavableInfoError(name, error) from None
            values = np.frombuffer(text.encode(), np.uint8)
        arrays |= {f"{prefix}.present": present, f"{prefix}.values": values}
    return descriptions


def _load_info(store: Store, file: Arrays, first_id: int, size: int) -> None:
    for index, field in enumerate(file.header["info"]):
        rows, values = np.flatnonzero(file.view(f"info.{index}.present")), file.view(f"info.{index}.values")
        if field["objects"]:
            values = np.fromiter(PlainData().decode(json.loads(values.tobytes())), object)
        if len(values) != len(rows) or np.any(rows >= size):
            raise ValueError(f"info {field['key']} has {len(values)} values for {len(rows)} rows of {size} steps")
        key = store.infos.ensure_column(tuple(field["key"]), values.shape[1:], values.dtype)
        store.infos.write(first_id, [(key, rows, values)])
