"""Converts the records of ML-Agents .demo files to episodes."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from workbench.core.array_files import FileFormatError, wrap_format_errors
from workbench.core.batch import Batch, iterate_leaves
from workbench.core.checks import validate_arguments
from workbench.demos.demonstrations import Demonstrations, concatenate_ranges, encode_endings, take_rows
from workbench.demos.fitting import get_branch_sizes, split_action_columns
from workbench.demos.space_inference import infer_symmetric_box
from workbench.demos.unity_records import Records, read_records

ActionRecord = Literal["next", "same"]


@validate_arguments
def read_demos(
    paths: list[Path],
    name: str,
    *,
    action_record: ActionRecord | None = None,
    final_observations: bool | None = None,
    channels_first: bool | None = None,
    salvage: bool = False,
) -> Demonstrations:
    """Read and join files of one behaviour. Options that are None are inferred per file, and reported in `notes`.

    Args:
        action_record: which record holds the action taken at an observation: "next" for Unity's recorder, and "same"
            for converted files and those written here.
        final_observations: whether a `done` record shows the episode's last observation (from release 0.14.1),
            or the first of the next episode.
        channels_first: whether the shape of a PNG sensor begins with its channels.
        salvage: keep the records that precede the corrupt part of a file.
    """
    parts: list[Demonstrations] = []
    for path in paths:
        with wrap_format_errors(path):
            records = read_records(path, channels_first, salvage)
            parts.append(_build_episodes(records, name, action_record, final_observations))
        if records.read_problem:
            warnings.warn(
                f"{path} {records.read_problem}. Its {len(records.done):,} whole records are read.", stacklevel=4
            )
        if _describe_layout(parts[-1]) != _describe_layout(parts[0]):
            raise FileFormatError(
                f"{path} has {_describe_layout(parts[-1])}, but {paths[0].name} has {_describe_layout(parts[0])}"
            )
    if len(parts) == 1:
        return parts[0]
    demos = Demonstrations.join(parts)
    values = split_action_columns(demos.action_space, demos.actions)[1]
    return replace(demos, action_space=_build_action_space(values, get_branch_sizes(demos.action_space)))


def _describe_layout(demos: Demonstrations) -> str:
    continuous = split_action_columns(demos.action_space, take_rows(demos.actions, [0]))[1].shape[1]
    return (
        f"the observations {demos.observation_space}, {continuous} continuous actions and the branches "
        f"{get_branch_sizes(demos.action_space)}"
    )


def _build_episodes(
    records: Records, name: str, action_record: ActionRecord | None, final_observations: bool | None
) -> Demonstrations:
    done, count = records.done, len(records.done)
    if final_observations is None:
        final_observations = "?team=" in records.behaviour.name
    # The records that a step starts from. Each step ends at the record after it.
    steps = np.flatnonzero(~done[:-1]) if final_observations else np.arange(count - 1)
    if not len(steps):
        raise ValueError("it has no whole step")
    last = np.flatnonzero(np.append(done[steps[:-1] + 1], True))
    lengths, end_records = np.diff(last, prepend=-1), steps[last] + 1
    rows = concatenate_ranges(end_records - lengths, lengths + 1)
    final_rows = last + np.arange(1, len(last) + 1)
    if not final_observations:
        rows[final_rows] -= done[end_records]
    action_record = action_record or _infer_action_record(records)
    actions = records.actions[steps + (action_record == "next")]
    if (missing := np.isnan(actions).any(1)).any():
        raise ValueError(f"the action for record {steps[missing.argmax()]:,} is missing or NaN")
    values, choices = actions[:, : records.continuous], actions[:, records.continuous :]
    notes = [
        f"Each action is taken from the {action_record} record (action_record={action_record!r}).",
        "A done record is an episode's final observation (final_observations=True)."
        if final_observations
        else "A done record starts the next episode, so final observations are repeats (final_observations=False).",
        *["Group rewards are omitted."] * records.has_group_rewards,
        *[f"A file {records.read_problem}."] * bool(records.read_problem),
    ]
    observation_space, observations = _build_observations(records, rows)
    missing_final = records.is_placeholder[end_records]
    if not final_observations:
        missing_final = missing_final | done[end_records]
    elif action_record == "next" and _repeats_previous_rows(observations, final_rows[done[end_records]]):
        # Older recorders write a done record without refreshing the sensors.
        missing_final = missing_final | done[end_records]
        notes.append("Every done record repeats the previous observation, so the final observations are missing.")
    return Demonstrations(
        observation_space,
        _build_action_space(values, records.branches),
        observations,
        _build_actions(values, choices),
        records.rewards[steps + 1],
        lengths,
        encode_endings(done & ~records.out_of_time, done)[end_records],
        None if records.forbidden is None else ~records.forbidden[steps],
        name,
        tuple(notes),
        final_observation_missing=missing_final,
    )


def _repeats_previous_rows(observations: Any, rows: np.ndarray) -> bool:
    return len(rows) > 0 and all(np.array_equal(leaf[rows], leaf[rows - 1]) for _, leaf in iterate_leaves(observations))


def _infer_action_record(records: Records) -> ActionRecord:
    """A converted file has no action in its last record. If it is truncated, its legacy header identifies it."""
    if records.read_problem:
        return "same" if records.behaviour.old_stack and not records.is_legacy else "next"
    return "same" if np.isnan(records.actions[-1]).all() else "next"


def _build_observations(records: Records, rows: np.ndarray) -> tuple[spaces.Space[Any], Any]:
    """Return the space and the observations: an array for one sensor, a batch for several. Empty ones are omitted."""
    sensors, count = [sensor for sensor in records.sensors if sensor.size], len(records.done)
    if not sensors:
        return spaces.Box(-np.inf, np.inf, (0,)), np.zeros((len(rows), 0), np.float32)
    arrays = [sensor.get_rows(count)[rows] for sensor in sensors]
    if len(sensors) == 1:
        return sensors[0].space, arrays[0]
    names = [sensor.name for sensor in sensors]
    if not all(names) or len(set(names)) < len(names):
        names = [f"sensor_{index}" for index in range(len(sensors))]
    space = spaces.Dict([(name, sensor.space) for name, sensor in zip(names, sensors, strict=True)])
    return space, Batch(dict(zip(names, arrays, strict=True)))


def _build_action_space(values: np.ndarray, branches: list[int]) -> spaces.Space[Any]:
    if not branches:
        return infer_symmetric_box(values)
    discrete = spaces.Discrete(branches[0]) if len(branches) == 1 else spaces.MultiDiscrete(branches)
    return spaces.Dict(continuous=infer_symmetric_box(values), discrete=discrete) if values.shape[1] else discrete


def _build_actions(values: np.ndarray, choices: np.ndarray) -> Any:
    if not choices.shape[1]:
        return values
    discrete = choices[:, 0] if choices.shape[1] == 1 else choices
    return Batch(continuous=values, discrete=discrete) if values.shape[1] else discrete
