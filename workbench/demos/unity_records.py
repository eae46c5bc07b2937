"""The records of a .demo file as arrays, exactly as they are stored."""

from array import array
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from workbench.core.memory import require_memory
from workbench.demos.unity_messages import BEHAVIOUR_OFFSET, AgentInfo, Behaviour, Metadata, Record, UntypedMessage
from workbench.demos.unity_sensors import FloatSensor, PngSensor, Sensor, check_size_limits, create_sensor

_MAX_CHOICES = 100_000
_MEMORY_CHECK_INTERVAL = 1 << 27  # bytes of observations


class Records(NamedTuple):
    """R records."""

    behaviour: Any
    continuous: int
    branches: list[int]
    is_legacy: bool
    """Whether it has the layout of releases up to 0.11, where a record is an AgentInfo alone."""
    sensors: list[Sensor]
    actions: np.ndarray
    """[R, continuous + len(branches)], NaN where a record has none."""
    rewards: np.ndarray
    done: np.ndarray
    out_of_time: np.ndarray
    is_placeholder: np.ndarray
    forbidden: np.ndarray | None
    has_group_rewards: bool
    read_problem: str
    """Why the file could not be read to its end, or an empty string."""


class _EndOfData(ValueError):
    pass


def read_records(path: Path, channels_first: bool | None = None, salvage: bool = False) -> Records:
    with path.open("rb") as file:
        reader = _MessageReader(file, path.stat().st_size)
        metadata, behaviour = _read_header(reader)
        table, read_problem = _RecordTable(behaviour, channels_first), ""
        try:
            while table.count < metadata.records or not metadata.records:
                table.add_record(reader.read_message())
            # Unity ends a file with its metadata again, without a length.
            if reader.remaining_bytes and file.read(BEHAVIOUR_OFFSET) != metadata.SerializeToString():
                raise ValueError(f"{reader.remaining_bytes:,} bytes follow where it should end")
        except (ValueError, DecodeError) as error:
            if isinstance(error, _EndOfData) and not metadata.records:  # the count is filled in on closing
                return table.build_records("was not closed properly, as after a crash")
            read_problem = f"is corrupt after {table.count:,} of its {metadata.records or 'uncounted'} records: {error}"
            if not salvage:
                advice = ". With salvage=True, the records up to there are read." if table.count > 1 else ""
                raise ValueError(f"it {read_problem}{advice}") from None
        return table.build_records(read_problem)


class _MessageReader:
    """Reads length-prefixed messages."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.read, self.remaining_bytes = file.read, size

    def read_message(self) -> bytes:
        length = 0
        for shift in (0, 7, 14, 21, 28):
            if not (byte := self.read(1)):
                raise _EndOfData("the file ends")
            self.remaining_bytes -= 1
            length |= (byte[0] & 127) << shift
            if byte[0] < 128:
                break
        else:
            raise ValueError("a length prefix is longer than 5 bytes")
        if length > self.remaining_bytes:
            raise _EndOfData(f"a length of {length:,} bytes reaches past the end of the file")
        self.remaining_bytes -= length
        return self.read(length)


def _read_header(reader: _MessageReader) -> tuple[Any, Any]:
    head = reader.read(BEHAVIOUR_OFFSET)
    reader.remaining_bytes -= len(head)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is only a Git LFS pointer. `git lfs pull` fetches the file.")
    if head.startswith(bytes([BEHAVIOUR_OFFSET, 8, 1])):
        raise ValueError("the recorder overran its header, as it does with a long name and very many episodes")
    try:
        if not reader.remaining_bytes or not 0 < head[0] < BEHAVIOUR_OFFSET:
            raise DecodeError("no metadata")
        metadata, behaviour = Metadata.FromString(head[1 : 1 + head[0]]), Behaviour.FromString(reader.read_message())
    except (DecodeError, ValueError):
        raise ValueError("it does not begin as an ML-Agents demonstration does") from None
    if metadata.api_version not in (0, 1) or metadata.records < 0:
        raise ValueError(f"it declares version {metadata.api_version} (expected 0 or 1) and {metadata.records} records")
    return metadata, behaviour


def _get_action_sizes(behaviour: Any) -> tuple[int, list[int]]:
    spec, old = behaviour.actions, list(behaviour.old_action_sizes)
    if spec.continuous or spec.discrete:
        continuous, branches, is_consistent = spec.continuous, list(spec.branches), spec.discrete == len(spec.branches)
    elif behaviour.old_is_continuous:
        continuous, branches, is_consistent = sum(old), [], len(old) == 1
    else:
        continuous, branches, is_consistent = 0, old, True
    if (
        not is_consistent
        or continuous < 0
        or min(branches, default=1) < 1
        or not 0 < continuous + sum(branches) <= _MAX_CHOICES
    ):
        raise ValueError(f"it declares {continuous} continuous actions and the branches {branches!s:.60}")
    return continuous, branches


class _RecordTable:
    """Columns that grow by one record at a time. Only the first `count` rows are complete."""

    def __init__(self, behaviour: Any, channels_first: bool | None) -> None:
        self.count = 0
        self._behaviour, self._channels_first = behaviour, channels_first
        self._continuous, self._branches = _get_action_sizes(behaviour)
        self._action_size, self._choices = self._continuous + len(self._branches), sum(self._branches)
        self._is_legacy = self._has_group_rewards = False
        self._sensors: list[Sensor] = []
        self._legacy_sensors: list[Any] = []
        self._actions, self._rewards = array("f"), array("f")
        self._has_action, self._done, self._out_of_time = bytearray(), bytearray(), bytearray()
        self._is_placeholder = bytearray()
        self._masked, self._forbidden = array("q"), bytearray()
        self._next_check = 0

    def add_record(self, message: bytes) -> None:
        if self.count == self._next_check:
            self._check_memory(message)
        if self._is_legacy:
            info = AgentInfo.FromString(message)
            self._add_legacy_observations(info)
            action = info.old_action
        else:
            record = Record.FromString(message)
            info, action = record.info, self._get_action(record.action)
        observations = info.observations
        if len(observations) != len(self._sensors) or not message:
            raise ValueError(f"a record has {len(observations)} sensors in {len(message):,} bytes")
        for sensor, observation in zip(self._sensors, observations, strict=True):
            sensor.add_observation(observation)
        if len(action) not in (0, self._action_size):
            raise ValueError(f"an action has {len(action):,} values, not {self._action_size}")
        self._actions.extend(action)
        self._has_action.append(len(action) > 0)
        self._rewards.append(info.reward)
        self._done.append(info.done)
        self._out_of_time.append(info.out_of_time)
        self._is_placeholder.append(info.is_placeholder)
        if self._choices and len(forbidden := info.forbidden) == self._choices:
            self._masked.append(self.count)
            self._forbidden.extend(forbidden)
        if info.group_reward:
            self._has_group_rewards = True
        self.count += 1

    def build_records(self, read_problem: str) -> Records:
        count, forbidden = self.count, None
        require_memory(count * (4 * self._action_size + self._choices), "Loading it", "")
        actions = np.full((count, self._action_size), np.nan, np.float32)
        actions[np.frombuffer(self._has_action, bool)] = np.reshape(self._actions, (-1, self._action_size))
        if self._masked:
            forbidden = np.zeros((count, self._choices), bool)
            forbidden[np.asarray(self._masked)] = np.frombuffer(self._forbidden, bool).reshape(-1, self._choices)
        return Records(
            self._behaviour,
            self._continuous,
            self._branches,
            self._is_legacy,
            self._legacy_sensors + self._sensors,
            actions,
            np.asarray(self._rewards),
            np.frombuffer(self._done, bool),
            np.frombuffer(self._out_of_time, bool),
            np.frombuffer(self._is_placeholder, bool),
            forbidden,
            self._has_group_rewards,
            read_problem,
        )

    def _check_memory(self, message: bytes) -> None:
        """Check memory while reading, because PNGs can expand a thousandfold."""
        if self.count == 0:
            self._create_sensors(message)
        row_bytes = 1 + sum(
            sensor.size * np.dtype(sensor.dtype).itemsize for sensor in self._legacy_sensors + self._sensors
        )
        self._next_check += max(1, _MEMORY_CHECK_INTERVAL // row_bytes)
        require_memory(self._next_check * row_bytes, "Reading more records", "Record shorter files, or smaller images.")

    def _create_sensors(self, message: bytes) -> None:
        self._is_legacy = any(field.field_number > 2 for field in UnknownFieldSet(UntypedMessage.FromString(message)))
        info = AgentInfo.FromString(message) if self._is_legacy else Record.FromString(message).info
        cameras = self._behaviour.old_cameras if self._is_legacy else []
        shapes = [[camera.height, camera.width, 1 if camera.grey else 3] for camera in cameras]
        check_size_limits(shapes + [observation.shape for observation in info.observations])
        self._sensors = [create_sensor(observation, self._channels_first) for observation in info.observations]
        if self._is_legacy:
            self._legacy_sensors = [PngSensor("", shape, [], channels_first=False) for shape in shapes]
            self._legacy_sensors.append(FloatSensor("", [len(info.old_vector)]))

    def _add_legacy_observations(self, info: Any) -> None:
        *cameras, vector = self._legacy_sensors
        if len(info.old_images) != len(cameras):
            raise ValueError(f"a record has {len(info.old_images)} images for {len(cameras)} cameras")
        for camera, image in zip(cameras, info.old_images, strict=True):
            camera.add_png(image)
        vector.add_values(info.old_vector)

    def _get_action(self, action: Any) -> Any:
        continuous, discrete = action.continuous, action.discrete
        if not (continuous or discrete):
            return action.old_action
        if len(continuous) != self._continuous:
            raise ValueError(f"an action has {len(continuous):,} continuous values, not {self._continuous}")
        return [*continuous, *discrete]
