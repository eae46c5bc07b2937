"""Finds the episodes, and their final observations, in the rows of an .npz file."""

import re
from typing import Any

import numpy as np

from workbench.core.batch import iterate_leaves, tree_map
from workbench.demos.demonstrations import encode_endings, take_rows
from workbench.demos.npz_layouts import StepTable, compare_rows, count_rows

_FLAG_FIELDS = {"terminated", "truncated", "done", "not_done", "starts"}
_BOUNDARY_KEY = re.compile(
    r"done|termin|trunc|timeout|is_(first|last)|(^ep|episode|traj).*(id|ind|end|len|start)", re.I
)


def split_episodes(table: StepTable) -> dict[str, Any]:
    """Return the arguments of `Demonstrations` that describe E episodes, and append to `table.notes`."""
    fields, step_count = table.fields, count_rows(table.fields["actions"])
    obs, next_obs = fields["observations"], fields.get("next_observations")
    if "rewards" not in fields:
        table.notes.append("It has no rewards, so they are 0.")
    terminated, truncated = _get_end_flags(fields, step_count)
    flagged = terminated | truncated | np.append(_get_flags(fields, "starts", step_count)[1:], False)
    is_last = flagged.copy()
    is_last[-1] = True
    if table.boundaries is not None:
        is_last[table.boundaries] = True
    missing = np.full(step_count, next_obs is None and count_rows(obs) == step_count)
    if next_obs is not None:
        continues = _find_continuations(obs, next_obs, step_count)
        if table.next_obs_overwritten or _stores_reset_observations(obs, next_obs, continues, flagged, table):
            missing = flagged
        is_last[:-1] |= ~continues
    elif not fields.keys() & _FLAG_FIELDS and table.boundaries is None:
        _reject_unknown_boundaries(table.unused_keys)
        table.notes.append("Nothing marks where episodes end, so it is read as one.")
    last = np.flatnonzero(is_last)
    if count_rows(obs) == step_count:
        obs = tree_map(
            lambda rows, next_rows: _insert_final_rows(rows, next_rows, last, missing[last]),
            obs,
            obs if next_obs is None else next_obs,
        )
    elif count_rows(obs) != step_count + len(last):
        raise ValueError(
            f"it has {count_rows(obs):,} observations for {step_count:,} actions in {len(last):,} episodes"
        )
    if missing.any():
        table.notes.append("It lacks final observations, so a replay buffer skips each step that would need one.")
    return {
        "observations": obs,
        "rewards": _get_column(fields, "rewards", step_count),
        "lengths": np.diff(last, prepend=-1),
        "endings": encode_endings(terminated, truncated)[last],
        "final_observation_missing": missing[last],
    }


def _get_end_flags(fields: dict[str, Any], step_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return terminated [N] and truncated [N]. `done` stands for either."""
    done, truncated = (_get_flags(fields, name, step_count) for name in ("done", "truncated"))
    if "not_done" in fields:
        done |= ~_get_flags(fields, "not_done", step_count)
    terminated = _get_flags(fields, "terminated", step_count) if "terminated" in fields else done & ~truncated
    return terminated, truncated | done


def _get_column(fields: dict[str, Any], name: str, step_count: int) -> np.ndarray:
    values = fields.get(name, np.zeros(step_count, np.float32))
    if not isinstance(values, np.ndarray) or values.shape not in ((step_count,), (step_count, 1)):
        actual = f"shape {values.shape}" if isinstance(values, np.ndarray) else "nested keys"
        raise ValueError(f"its {name} must be one number for each of the {step_count:,} actions, but has {actual}")
    return values.reshape(step_count)


def _get_flags(fields: dict[str, Any], name: str, step_count: int) -> np.ndarray:
    values = _get_column(fields, name, step_count)
    if not np.isin(values, (0, 1)).all():
        raise ValueError(f"its {name} flags must be 0 or 1")
    return values.astype(bool)


def _find_continuations(obs: Any, next_obs: Any, step_count: int) -> np.ndarray:
    """[N - 1]: where a step's next observation is the observation of the next row."""
    shapes, next_shapes = ({path: leaf.shape for path, leaf in iterate_leaves(tree)} for tree in (obs, next_obs))
    if shapes != next_shapes or any(shape[0] != step_count for shape in shapes.values()):
        actual = f"observations {list(shapes.values())} and next ones {list(next_shapes.values())}"
        raise ValueError(f"for {step_count:,} actions it has {actual}")
    return compare_rows(take_rows(obs, slice(1, None)), take_rows(next_obs, slice(-1)))


def _stores_reset_observations(
    obs: Any, next_obs: Any, continues: np.ndarray, flagged: np.ndarray, table: StepTable
) -> bool:
    """Whether each episode's last `next_obs` is the next episode's first observation, as autoreset returns it."""
    rows = np.setdiff1d(np.flatnonzero(flagged[:-1]), [] if table.boundaries is None else table.boundaries)
    return bool(continues[rows].all()) and not compare_rows(take_rows(obs, rows), take_rows(next_obs, rows)).all()


def _insert_final_rows(obs: np.ndarray, next_obs: np.ndarray, last: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """[N + E, ...], with the observation of an episode's last step as the placeholder for a missing final one."""
    final_rows = next_obs[last]
    final_rows[missing] = obs[last[missing]]
    return np.insert(obs, last + 1, final_rows, axis=0)


def _reject_unknown_boundaries(unused_keys: list[str]) -> None:
    if keys := [key for key in unused_keys if _BOUNDARY_KEY.search(key[:100])]:
        raise ValueError(
            f"its keys {keys!s:.200} may mark episodes, but their layout is unknown. Add terminals and timeouts, "
            "with one flag for each step, or remove these keys if it is one episode"
        )
