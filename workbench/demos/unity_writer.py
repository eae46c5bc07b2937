"""Writes ML-Agents .demo files."""

import io
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from workbench.core.array_files import replace_atomically
from workbench.core.batch import format_path
from workbench.core.spaces import get_at_path, get_image_shape, iterate_leaf_spaces
from workbench.demos.fields import CUT_OFF, TERMINATED, DemonstrationFields
from workbench.demos.fitting import get_branch_sizes, split_action_columns
from workbench.demos.unity_messages import BEHAVIOUR_OFFSET, CHANNELS_FIRST, Behaviour, Metadata, Record, encode_varint


def write_demo(demos: DemonstrationFields, path: str | os.PathLike[str]) -> None:
    """Write each action in the record of the observation at which it was taken, as ML-Agents' loader expects.

    The format cannot mark an episode as cut off, so all such episodes but the last become truncated.
    """
    if not len(demos):
        raise ValueError(f"There are no episodes to write to {path}")
    choices, values = split_action_columns(demos.action_space, demos.actions)
    branches, continuous = get_branch_sizes(demos.action_space), values.shape[1]
    name = re.sub("[^A-Za-z0-9 -]", "", demos.name)[:16]
    counts = {"records": demos.steps + len(demos), "episodes": len(demos), "mean_reward": demos.returns.mean()}
    metadata = Metadata(api_version=1, name=name, **counts)
    while metadata.ByteSize() >= BEHAVIOUR_OFFSET:
        metadata.name = metadata.name[:-1]
    behaviour = Behaviour(
        name=f"{name}?team=0",
        actions={"continuous": continuous, "discrete": len(branches), "branches": branches},
        old_action_sizes=[continuous] if continuous else branches,
        old_is_continuous=int(continuous > 0),
        old_stack=1,  # marks a converted file, which identifies the action timing even if the end is lost
    )
    with replace_atomically(path) as draft, draft.open("wb") as file:
        file.write(_serialize_with_length(metadata).ljust(BEHAVIOUR_OFFSET, b"\0") + _serialize_with_length(behaviour))
        file.writelines(map(_serialize_with_length, _generate_records(demos, choices, values)))


def _serialize_with_length(message: Any) -> bytes:
    data: bytes = message.SerializeToString()
    return encode_varint(len(data)) + data


def _generate_records(demos: DemonstrationFields, choices: np.ndarray, values: np.ndarray) -> Iterator[Any]:
    sensors = [
        (
            format_path(path),
            get_at_path(demos.observations, path),
            get_image_shape(leaf) if len(leaf.shape) == 3 else None,
        )
        for path, leaf in iterate_leaf_spaces(demos.observation_space)
    ]
    for episode, (start, stop) in enumerate(zip(demos.starts, demos.starts + demos.lengths, strict=True)):
        ending, is_last = demos.endings[episode], episode == len(demos) - 1
        for step in range(start, stop + 1):
            observations = [_encode_observation(name, rows[step + episode], image) for name, rows, image in sensors]
            record = Record(
                info={"observations": observations, "reward": demos.rewards[step - 1] if step > start else 0}
            )
            if step == stop and not (is_last and ending == CUT_OFF):
                record.info.done, record.info.out_of_time = True, bool(ending != TERMINATED)
            record.info.is_placeholder = bool(step == stop and demos.final_observation_missing[episode])
            if step < stop and demos.masks is not None:
                record.info.forbidden.extend((~demos.masks[step]).tolist())
            if step < stop or not is_last:  # a last record without an action identifies the action timing
                record.action.continuous.extend(values[step].tolist() if step < stop else [0] * values.shape[1])
                record.action.discrete.extend(choices[step].tolist() if step < stop else [0] * choices.shape[1])
            yield record


def _encode_observation(name: str, value: np.ndarray, image: tuple[int, int, int, bool] | None) -> dict[str, Any]:
    """Images go channels first, as releases from 1.0 need, and as PNGs if they are uint8."""
    value = np.moveaxis(value, 2, 0) if image and image[3] else np.atleast_1d(value)
    fields = {"name": name, "shape": value.shape, "axes": CHANNELS_FIRST if image else []}
    if not image or value.dtype != np.uint8:
        return fields | {"floats": {"values": value.astype(np.float32).ravel().tolist()}}
    padding, file = -len(value) % 3, io.BytesIO()
    for channels in np.pad(value, ((0, padding), (0, 0), (0, 0))).reshape(-1, 3, *value.shape[1:]):
        Image.fromarray(channels.transpose(1, 2, 0)).save(file, "PNG")
    return fields | {
        "compression": 1,
        "png": file.getvalue(),
        "channel_mapping": [*range(len(value)), *[-1] * padding],
    }
