"""The memory that a Minari dataset needs once it is decoded, from the headers of its files."""

import math
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from workbench.core.spaces import count_choices, iterate_leaf_spaces


def estimate_peak_bytes(storage: Any, episode_indices: Sequence[int]) -> int:
    """The decoded episodes exist twice while they are joined. Other columns exist for one episode at a time.

    File sizes are no guide: frames are JPEG, Parquet is compressed, and HDF5 may declare data that it lacks.
    """
    leaves = [
        leaf for space in (storage.observation_space, storage.action_space) for _, leaf in iterate_leaf_spaces(space)
    ]
    row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
    row_bytes += 4 + count_choices(storage.action_space)  # the reward and the action mask
    measure = _measure_hdf5_episodes if storage.FORMAT == "hdf5" else _measure_arrow_episodes
    sizes = list(measure(storage, episode_indices))
    decoded_bytes = row_bytes * sum(row_count for row_count, _ in sizes)
    return decoded_bytes + max([decoded_bytes, *(column_bytes for _, column_bytes in sizes)])


def _measure_hdf5_episodes(storage: Any, episode_indices: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield each episode's number of observations and the declared bytes of all its columns."""
    h5py = import_module("h5py")

    def list_datasets(node: Any) -> list[Any]:
        return (
            [node] if isinstance(node, h5py.Dataset) else [d for child in node.values() for d in list_datasets(child)]
        )

    with h5py.File(storage.data_path / "main_data.hdf5", "r") as file:
        for index in episode_indices:
            episode = file[f"episode_{index}"]
            row_count = max(len(dataset) for dataset in list_datasets(episode["observations"]))
            yield row_count, sum(dataset.nbytes for dataset in list_datasets(episode))


def _measure_arrow_episodes(storage: Any, episode_indices: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The same for Arrow and Parquet, which have a directory for each episode."""
    datasets = import_module("pyarrow.dataset")
    for index in episode_indices:
        directory = storage.data_path / str(index)
        episode = datasets.dataset(directory, format=storage.FORMAT, ignore_prefixes=["_", ".", "metadata.json"])
        row_count = episode.count_rows()
        yield row_count, row_count * sum(map(_get_value_bytes, episode.schema.types))


def _get_value_bytes(arrow_type: Any) -> int:
    """Return the size of one value of an Arrow type, counting 8 bytes for one of variable length."""
    if arrow_type.num_fields:
        fields = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
        return getattr(arrow_type, "list_size", 1) * sum(map(_get_value_bytes, fields))
    is_primitive = import_module("pyarrow.types").is_primitive(arrow_type) and arrow_type != "null"
    return math.ceil(arrow_type.bit_width / 8) if is_primitive else 8
