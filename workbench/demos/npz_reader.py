"""NumPy .npz files with one row for each step, under the usual keys."""

import math
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from gymnasium import spaces
from numpy.lib import format as npy

from workbench.core.array_files import wrap_format_errors
from workbench.core.batch import unflatten_leaves
from workbench.core.checks import validate_arguments
from workbench.core.memory import require_memory
from workbench.core.space_json import MAX_SPACE_VALUES
from workbench.core.spaces import get_image_shape
from workbench.demos.demonstrations import Demonstrations
from workbench.demos.npz_episodes import split_episodes
from workbench.demos.npz_layouts import StepTable, flatten_layout
from workbench.demos.space_inference import infer_action_box

KEYS = {
    "observations": "observations observation obs states state",
    "next_observations": "next_observations next_observation next_obs obs_next next_states next_state",
    "actions": "actions action acts act",
    "rewards": "rewards reward rews rew",
    "terminated": "terminals terminal terminations termination terminated terminateds",
    "truncated": "timeouts timeout truncations truncation truncated truncateds",
    "done": "dones done",
    "not_done": "not_dones not_done",
    "starts": "episode_starts episode_start",
    "indices": "indices",
    "masks": "action_masks action_mask",
}
_FIELDS = {key: field for field, keys in KEYS.items() for key in keys.split()}
_SCALAR_KEYS = ("pos", "full", "n_envs", "optimize_memory_usage")
"""Attributes of a Stable-Baselines3 buffer. Arrays under these keys are other data, such as positions."""
_MAX_DEPTH = 16


@validate_arguments
def read_npz(path: Path, *, normalized_actions: bool | None = None) -> Demonstrations:
    """Read rows of steps, the trajectories of `imitation`, or the arrays of a Stable-Baselines3 buffer.

    Args:
        normalized_actions: whether -1 and 1 in the actions denote the env's bounds. By default they do in a
            replay buffer of Stable-Baselines3 whose actions all lie in that range.
    """
    with path.open("rb") as file, wrap_format_errors(path, Exception), zipfile.ZipFile(file) as archive:
        return _build_demonstrations(flatten_layout(*_read_arrays(archive)), path.stem, normalized_actions)


def _read_arrays(archive: zipfile.ZipFile) -> tuple[dict[str, Any], dict[str, float], list[str]]:
    """The known fields, nested where keys look like "obs/camera"; the scalars; and the unused keys."""
    members: dict[str, dict[tuple[str, ...], zipfile.ZipInfo]] = {}
    unused, scalars = [], {}
    for member in archive.infolist():
        key = member.filename.removesuffix(".npy")
        head, *inner = re.split("[/.]", key, maxsplit=_MAX_DEPTH)
        if key.lower() in _SCALAR_KEYS and (scalar := _read_scalar(archive, member)) is not None:
            scalars[key.lower()] = scalar
        elif (field := _FIELDS.get(head.lower())) is None:
            unused.append(key)
        elif (other := members.setdefault(field, {}).setdefault(tuple(inner), member)) is not member:
            raise ValueError(f"both {other.filename} and {member.filename} would be its {field}")
    for field in ("observations", "actions"):
        if field not in members:
            raise ValueError(f"it has no {field}, under any of the keys {KEYS[field].split()}; it has {unused!s:.300}")
    size = sum(member.file_size for parts in members.values() for member in parts.values())
    require_memory(2 * size, "Loading it", "Save fewer episodes in each file.")
    fields = {
        field: unflatten_leaves([(path, _read_array(archive, member)) for path, member in parts.items()])
        for field, parts in members.items()
    }
    return fields, scalars, unused


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return shape, dtype


def _read_scalar(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> float | None:
    """Return the member's value if it is a single number, otherwise None."""
    with archive.open(member) as file:
        shape, dtype = _read_header(file)
        if dtype.kind not in "biuf" or shape not in ((), (1,)):
            return None
        return float(np.frombuffer(file.read(dtype.itemsize), dtype).item())


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        shape, dtype = _read_header(file)
        if dtype.kind not in "biuf" or not shape:
            advice = ". Save a dict as one array for each entry, under keys like obs/camera" * dtype.hasobject
            raise ValueError(f"{member.filename} is {dtype} of shape {shape}; only rows of numbers are read{advice}")
        if (
            math.prod(shape) * dtype.itemsize != member.file_size - file.tell()
            or math.prod(shape[1:]) > MAX_SPACE_VALUES
        ):
            raise ValueError(f"{member.filename} declares shape {shape}, which does not match its size or is too large")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _build_demonstrations(table: StepTable, name: str, normalized_actions: bool | None) -> Demonstrations:
    episodes = split_episodes(table)
    observations, actions, masks = episodes["observations"], table.fields["actions"], table.fields.get("masks")
    in_unit_range = isinstance(actions, np.ndarray) and actions.dtype.kind == "f" and bool((abs(actions) <= 1).all())
    if normalized_actions is None:
        normalized_actions = table.is_off_policy_buffer and in_unit_range
    elif normalized_actions and not in_unit_range:
        raise ValueError("normalized_actions=True needs floating-point actions between -1 and 1")
    action_space: spaces.Space[Any]
    if normalized_actions:
        action_space = spaces.Box(-1, 1, actions.shape[1:])
        table.notes.append(
            "Actions of -1 and 1 denote the env's bounds, as Stable-Baselines3 stores them, and are rescaled to "
            "the env's action space (normalized_actions=True)."
        )
    elif _is_one_masked_choice(actions, masks):
        action_space = spaces.Discrete(table.fields["masks"].shape[-1])
    else:
        action_space = _infer_space(actions, _infer_action_space)
    return Demonstrations(
        _infer_space(observations, _infer_observation_space),
        action_space,
        actions=actions,
        masks=masks,
        name=name,
        notes=tuple(table.notes),
        guessed_spaces=True,
        normalized_actions=normalized_actions,
        **episodes,
    )


def _is_one_masked_choice(actions: Any, masks: np.ndarray | None) -> bool:
    return masks is not None and isinstance(actions, np.ndarray) and actions.ndim == 1 and actions.dtype.kind != "f"


def _infer_space(tree: Any, infer_leaf: Any) -> Any:
    if isinstance(tree, np.ndarray):
        return infer_leaf(tree)
    return spaces.Dict([(key, _infer_space(part, infer_leaf)) for key, part in tree.items()])


def _infer_observation_space(rows: np.ndarray) -> spaces.Space[Any]:
    if rows.dtype.kind in "iu" and rows.ndim == 1 and rows.min() >= 0 and rows.max() < 100_000:
        return spaces.Discrete(int(rows.max()) + 1)
    if get_image_shape(spaces.Box(0, 1, rows.shape[1:], rows.dtype.type)) and 0 <= rows.min() <= rows.max() <= 255:
        return spaces.Box(
            0, 1 if rows.max() <= 1 else 255, rows.shape[1:], np.uint8 if rows.dtype == np.uint8 else np.float32
        )
    if rows.dtype == np.uint8:
        return spaces.Box(0, 255, rows.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, rows.shape[1:])


def _infer_action_space(rows: np.ndarray) -> spaces.Space[Any]:
    if rows.dtype.kind == "f":
        return infer_action_box(rows)
    starts = np.minimum(rows.min(0).astype(np.int64), 0)
    counts = rows.max(0).astype(np.int64) + 1 - starts
    if rows.ndim == 1:
        return spaces.Discrete(int(counts), start=int(starts))
    return spaces.MultiDiscrete(counts, start=starts)
