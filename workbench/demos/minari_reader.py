"""Reads Minari datasets."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.array_files import wrap_format_errors
from workbench.core.extras import require_extra
from workbench.core.memory import require_memory
from workbench.core.spaces import count_choices
from workbench.demos.demonstrations import Demonstrations, encode_endings
from workbench.demos.minari_sizes import estimate_peak_bytes


def find_minari_directory(path: Path) -> Path | None:
    """Return the directory with the metadata, if `path` is a dataset or its data directory."""
    candidates = (directory for directory in (path / "data", path) if (directory / "metadata.json").is_file())
    return next((directory for directory in candidates if not any(directory.glob("*.demo"))), None)


def find_minari(dataset_id: str) -> Path:
    path: Path = _import_minari("storage.datasets_root_dir").get_dataset_path(dataset_id)
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file at {dataset_id}, and no Minari dataset at {path}. `minari download` fetches one."
        )
    return path


def read_minari(directory: Path) -> Demonstrations:
    storage_class = _import_minari("dataset.minari_storage").MinariStorage
    with wrap_format_errors(directory, Exception):
        metadata = storage_class.read_raw_metadata(directory)
        # Minari would infer missing spaces by creating the env, which runs code that the dataset names.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise ValueError(
                "it does not store its spaces, and finding them would run its code. If you trust it, pass "
                "minari.load_dataset(...) in place of the path."
            )
        storage = storage_class.read(directory)
        return _read_episodes(
            storage, range(storage.total_episodes), str(metadata.get("dataset_id", directory.parent.name))
        )


def read_minari_dataset(dataset: Any) -> Demonstrations:
    with wrap_format_errors(dataset.id):
        return _read_episodes(dataset.storage, dataset.episode_indices, dataset.id)


def _read_episodes(storage: Any, episode_indices: Sequence[int], name: str) -> Demonstrations:
    advice = "Load some of its episodes with Minari, and pass that dataset."
    require_memory(estimate_peak_bytes(storage, episode_indices), "Loading it", advice)
    spaces, parts = (storage.observation_space, storage.action_space), []
    for episode in storage.get_episodes(episode_indices):
        steps = len(episode["rewards"])
        masks = (episode["infos"] or {}).get("action_mask")
        has_valid_masks = isinstance(masks, np.ndarray) and masks.shape == (steps + 1, count_choices(spaces[1]))
        if steps:
            arrays = episode["observations"], episode["actions"], episode["rewards"]
            ending = encode_endings(episode["terminations"][-1:], episode["truncations"][-1:])
            notes = () if has_valid_masks or masks is None else ("The action masks have the wrong shape; omitted.",)
            legal = np.asarray(masks)[:-1] if has_valid_masks else None
            parts.append(Demonstrations(*spaces, *arrays, np.array([steps]), ending, legal, name, notes))
    if not parts:
        raise ValueError("it has no steps")
    return Demonstrations.join(parts)


def _import_minari(module: str) -> Any:
    require_extra("minari")
    return import_module(f"minari.{module}")
