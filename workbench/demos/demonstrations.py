"""A dataset of expert episodes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from workbench.core.batch import Batch, tree_map
from workbench.core.checks import Fraction, Natural, validate_value
from workbench.core.display import Viewable
from workbench.core.read_only import ReadOnlyList, make_read_only
from workbench.core.spaces import count_choices
from workbench.demos.conversion import convert_to_spaces
from workbench.demos.fields import CUT_OFF as CUT_OFF
from workbench.demos.fields import TERMINATED as TERMINATED
from workbench.demos.fields import TRUNCATED as TRUNCATED
from workbench.demos.fitting import validate_members
from workbench.demos.space_inference import merge_spaces

ENDINGS = ("cut off", "terminated", "truncated")


def encode_endings(terminated: Any, truncated: Any) -> np.ndarray:
    return np.where(terminated, TERMINATED, np.where(truncated, TRUNCATED, CUT_OFF))


@dataclass(repr=False, eq=False)
class Demonstrations(Viewable):
    """E concatenated episodes with N steps in total. `len`, indexing and iteration are by episode."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    observations: Any
    """[N + E, ...]: each episode's observations, its final one included."""
    actions: Any
    """[N, ...], in the env's action space."""
    rewards: np.ndarray
    """[N]"""
    lengths: np.ndarray
    """[E]"""
    endings: np.ndarray
    """[E]: 0 where the recording stopped mid-episode, 1 for terminated and 2 for truncated."""
    masks: np.ndarray | None = None
    """[N, Σ branches]: the choices that were legal."""
    name: str = "demonstrations"
    notes: tuple[str, ...] = ()
    """The reader's assumptions and omissions."""
    guessed_spaces: bool = False
    """Whether the spaces were inferred from the data, so that the env's may be larger."""
    final_observation_missing: Any = None
    """[E]: True where the file lacks the final observation, so that its row repeats the previous one."""
    normalized_actions: bool = False
    """Whether -1 and 1 in the actions denote the bounds of the env's `Box`, to which `in_spaces` rescales them."""

    def __post_init__(self) -> None:
        lengths, endings = np.asarray(self.lengths), np.asarray(self.endings)
        if lengths.ndim != 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 1)):
            raise ValueError(f"lengths must be a list of positive integers, got {self.lengths!r:.60}")
        if endings.shape != lengths.shape or not np.isin(endings, range(len(ENDINGS))).all():
            raise ValueError(
                f"endings must hold 0, 1 or 2 for each of {len(lengths)} episodes, got {self.endings!r:.60}"
            )
        self.lengths, self.endings = lengths.astype(np.int64), endings.astype(np.int8)
        self.steps = steps = sum(lengths.tolist())
        self.rewards = validate_members(_REWARD_SPACE, self.rewards, steps, "rewards")
        self.actions = validate_members(self.action_space, self.actions, steps, "actions", check_integer_bounds=True)
        self.observations = validate_members(
            self.observation_space, self.observations, steps + len(self), "observations"
        )
        if self.masks is not None:
            self.masks, shape = np.asarray(self.masks, bool), (steps, count_choices(self.action_space))
            if self.masks.shape != shape:
                raise ValueError(f"masks has shape {self.masks.shape}, but {shape} is needed")
        missing = self.final_observation_missing
        self.final_observation_missing = np.zeros(len(self), bool) if missing is None else np.asarray(missing, bool)
        if self.final_observation_missing.shape != lengths.shape:
            raise ValueError(f"final_observation_missing has shape {np.shape(missing)}, expected {lengths.shape}")
        self.starts = self.lengths.cumsum() - self.lengths
        """[E]: the first step of each episode."""

    @staticmethod
    def join(parts: Sequence[Demonstrations]) -> Demonstrations:
        """Concatenate `parts`, in the first spaces that were not inferred, or else in spaces that contain all."""
        if len(parts) == 1:
            return parts[0]
        reference = next((part for part in parts if not part.guessed_spaces), None)
        normalized_actions = reference is None and any(part.normalized_actions for part in parts)
        if normalized_actions and not all(part.normalized_actions for part in parts):
            raise ValueError("Only some parts have normalized_actions. Convert them with in_spaces before joining.")
        joint_spaces = [
            getattr(reference, name)
            if reference is not None
            else reduce(merge_spaces, (getattr(part, name) for part in parts))
            for name in ("observation_space", "action_space")
        ]
        parts = [part.in_spaces(*joint_spaces) for part in parts]
        first = parts[0]
        fields = {
            name: tree_map(lambda *arrays: np.concatenate(arrays), *(getattr(part, name) for part in parts))
            for name in ("observations", "actions", "rewards", "lengths", "endings", "final_observation_missing")
        }
        if any(part.masks is not None for part in parts):
            choice_count = count_choices(first.action_space)
            fields["masks"] = np.concatenate(
                [np.ones((part.steps, choice_count), bool) if part.masks is None else part.masks for part in parts]
            )
        return replace(
            first,
            **fields,
            guessed_spaces=reference is None,
            normalized_actions=normalized_actions,
            notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        )

    @property
    def returns(self) -> np.ndarray:
        """[E], read-only."""
        return make_read_only(np.add.reduceat(self.rewards, self.starts, dtype=np.float64))

    @property
    def episode_of_step(self) -> np.ndarray:
        """[N]"""
        return np.arange(len(self)).repeat(self.lengths)

    @property
    def observation_rows(self) -> np.ndarray:
        """[N]: the row of `observations` at which each action was taken."""
        return np.arange(self.steps) + self.episode_of_step

    @property
    def episodes(self) -> list[Batch]:
        """Each episode's `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`, as read-only [T, ...]."""
        if "_episodes" not in vars(self):
            self._episodes = ReadOnlyList(map(make_read_only, self._generate_episodes()))
        return self._episodes

    def transitions(self, gamma: float = 0.99) -> Batch:
        """A copy of all steps [N, ...], with the fields of a replay sample.

        An episode that was cut off ends with neither flag. Masks are in `info`, as a collector stores them:
        `acting_mask` at `obs` and `action_mask` at `next_obs`. If a final observation is missing, the field
        `next_obs_missing` marks the steps whose `next_obs` is a placeholder.
        """
        steps, rows = tree_map(np.copy, self._get_step_fields()), self.observation_rows
        discount = np.float32(validate_value("gamma", gamma, Fraction)) * ~steps.terminated
        obs, next_obs = take_rows(self.observations, rows), take_rows(self.observations, rows + 1)
        return Batch(steps, obs=obs, next_obs=next_obs, discount=discount, id=np.arange(self.steps))

    def filter(self, keep: Callable[[Batch], Any]) -> Demonstrations:
        """The episodes for which `keep(episode)` is true."""
        return self[np.array([bool(keep(episode)) for episode in self.episodes], bool)]

    def split(self, share: float = 0.2, seed: int = 0) -> tuple[Demonstrations, Demonstrations]:
        """Two parts, with a random `share` of the episodes in the second. For 0 < share < 1 neither is empty."""
        count = round(validate_value("share", share, Fraction) * len(self))
        if 0 < share < 1:
            if len(self) < 2:
                raise ValueError(f"A split needs two episodes or more, and {self.name} has {len(self)}")
            count = min(max(count, 1), len(self) - 1)
        in_second_part = np.random.default_rng(validate_value("seed", seed, Natural)).permutation(len(self)) < count
        return self[~in_second_part], self[in_second_part]

    def add_to(self, buffer: Any) -> Any:
        """Copy the steps into a `ReplayBuffer`, and return it. Episodes that were cut off count as truncated.

        A step that would bootstrap from a missing final observation is skipped.
        """
        steps = (self.in_spaces(*buffer.spaces) if buffer.spaces else self).transitions()
        steps.truncated[self.starts + self.lengths - 1] = self.endings != TERMINATED
        del steps["id"]
        buffer.extend(steps)
        return buffer

    def in_spaces(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> Demonstrations:
        """Return the episodes converted to the given spaces, or raise a ValueError that names the mismatch."""
        if observation_space is self.observation_space and action_space is self.action_space:
            return self
        try:
            fields = convert_to_spaces(self, observation_space, action_space)
            return replace(self, observation_space=observation_space, action_space=action_space, **fields)
        except ValueError as error:
            raise ValueError(f"{self.name} does not fit: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the native format or, if `path` ends in .demo, the ML-Agents format."""
        from workbench.demos.own_format import write_native
        from workbench.demos.unity_writer import write_demo

        suffix = Path(path).suffix.lower()
        if suffix == ".npz":
            raise ValueError(f"{path}: .npz files are only read. Choose another name, such as one ending in .demos")
        (write_demo if suffix == ".demo" else write_native)(self, path)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.episodes)

    def __getitem__(self, index: Any) -> Demonstrations:
        """Select episodes by position, slice, list of positions or boolean mask."""
        selected = np.atleast_1d(np.arange(len(self))[index])
        lengths, starts = self.lengths[selected], self.starts[selected]
        steps = concatenate_ranges(starts, lengths)
        return replace(
            self,
            observations=take_rows(self.observations, concatenate_ranges(starts + selected, lengths + 1)),
            actions=take_rows(self.actions, steps),
            rewards=self.rewards[steps],
            lengths=lengths,
            endings=self.endings[selected],
            final_observation_missing=self.final_observation_missing[selected],
            masks=None if self.masks is None else self.masks[steps],
        )

    def __add__(self, other: Demonstrations) -> Demonstrations:
        return Demonstrations.join([self, other]) if isinstance(other, Demonstrations) else NotImplemented

    def __repr__(self) -> str:
        mean = f", mean return {self.returns.mean():.4g}" if len(self) else ""
        return f"Demonstrations({self.name}, {len(self):,} episode{'s' * (len(self) != 1)}, {self.steps:,} steps{mean})"

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop("_episodes", None)  # the cache is stale once a field is replaced
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_episodes"}

    def _generate_episodes(self) -> Iterator[Batch]:
        steps = self._get_step_fields()
        for index, (start, stop) in enumerate(zip(self.starts, self.starts + self.lengths, strict=True)):
            obs, next_obs = (
                take_rows(self.observations, slice(start + shift, stop + shift)) for shift in (index, index + 1)
            )
            yield Batch(steps[start:stop], obs=obs, next_obs=next_obs)

    def _get_step_fields(self) -> Batch:
        last, ending = self.starts + self.lengths - 1, np.zeros(self.steps, np.int8)
        ending[last] = self.endings
        steps = Batch(
            action=self.actions, reward=self.rewards, terminated=ending == TERMINATED, truncated=ending == TRUNCATED
        )
        if self.final_observation_missing.any():
            steps.next_obs_missing = np.zeros(self.steps, bool)
            steps.next_obs_missing[last] = self.final_observation_missing
        if self.masks is not None:
            next_masks = np.roll(self.masks, -1, 0)
            next_masks[last] = True
            steps.info = Batch(acting_mask=self.masks, action_mask=next_masks)
        return steps


_REWARD_SPACE = spaces.Box(-np.inf, np.inf, ())


def take_rows(tree: Any, rows: Any) -> Any:
    return tree_map(lambda leaf: leaf[rows], tree)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + length)` for each pair of `starts` and `lengths`."""
    return np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
