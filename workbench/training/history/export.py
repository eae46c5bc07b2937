"""Histories for other programs: CSV and TensorBoard."""

from __future__ import annotations

import csv
import io
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from workbench.core.array_files import replace_atomically
from workbench.core.extras import require_extra
from workbench.training.history.table import Table

if TYPE_CHECKING:
    import pandas as pd


class TableSource(Protocol):
    """What an export needs of a `History`."""

    tables: dict[str, Table]


def sanitize_name(text: str, max_bytes: int) -> str:
    """A part of a file name, of at most `max_bytes` bytes in UTF-8."""
    return re.sub(r"[^\w=.-]+", "_", text).encode()[:max_bytes].decode(errors="ignore")


def write_csv_files(
    frames: Mapping[str, pd.DataFrame],
    output_directory: str | os.PathLike[str],
    overwrite: bool,
    summaries: Collection[str] = (),
) -> None:
    """Write `NAME.csv` for each frame. Text that a spreadsheet would run as a formula gets an apostrophe in front.

    Without `overwrite`, nothing is written if a file has a row that its replacement lacks. The rows of `summaries`
    are computed from the other files, so they may change once one of those is known to be an earlier export.
    """
    paths = {name: Path(output_directory, f"{name}.csv").expanduser() for name in frames}
    texts = {name: _format_csv(frame) for name, frame in frames.items()}
    existing = [] if overwrite else [name for name, path in paths.items() if path.is_file()]
    conflicts = [name for name in existing if not _contains_rows(texts[name], paths[name])]
    if set(existing) - set(conflicts) - set(summaries):
        conflicts = [name for name in conflicts if name not in summaries]
    if conflicts:
        raise _create_conflict_error(paths[conflicts[0]])
    for name, text in texts.items():
        with replace_atomically(paths[name]) as draft:
            draft.write_text(text, "utf-8", newline="")


def write_tensorboard(histories: Mapping[Path, TableSource], overwrite: bool) -> None:
    """Write each history into its directory. Without `overwrite`, nothing is written if one holds other events."""
    require_extra("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    for directory, history in histories.items():
        if not overwrite and not _contains_events(history, directory.expanduser()):
            raise _create_conflict_error(directory)
    for directory, history in histories.items():
        # TensorBoard reads files in the order of their names, which within one second is not the order of writing.
        earlier_files = list(directory.expanduser().glob("*tfevents*"))
        # With purge_step, a running TensorBoard shows this export in place of the earlier one.
        with SummaryWriter(directory.expanduser(), purge_step=0, max_queue=10_000) as writer:
            for tag, points in _collect_scalars(history).items():
                for step, value in points:
                    writer.add_scalar(tag, value, step)
        for path in earlier_files:
            path.unlink()


def _create_conflict_error(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} holds other data. Export to another directory, or pass overwrite=True.")


def _format_csv(frame: pd.DataFrame) -> str:
    frame = frame.rename(columns=_escape_formula)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].astype(object).map(_escape_formula)
    return frame.to_csv(index=False)


def _contains_rows(text: str, path: Path) -> bool:
    """Whether the CSV `text` has every column and row of the file at `path`."""
    existing_text = path.read_text("utf-8", errors="replace")
    if text.startswith(existing_text):
        return True
    existing, new = csv.DictReader(io.StringIO(existing_text)), csv.DictReader(io.StringIO(text))

    def select_columns(rows: Iterable[dict[str, str]]) -> set[tuple[str, ...]]:
        # pandas writes 1 as 1.0 once its column has a float.
        return {tuple((row[name] or "").removesuffix(".0") for name in existing.fieldnames or ()) for row in rows}

    try:
        has_columns = set(existing.fieldnames or ()) <= set(new.fieldnames or ())
        return has_columns and select_columns(existing) <= select_columns(new)
    except csv.Error:
        return False


def _collect_scalars(history: TableSource) -> dict[str, list[tuple[int, float]]]:
    """The step and the value of each point, by tag."""
    return {
        f"{table_name}/{name}": [
            (step, value)
            for step, value in zip(table.steps().tolist(), table.column(name).tolist(), strict=True)
            if not math.isnan(value)
        ]
        for table_name, table in history.tables.items()
        for name in table.names
    }


def _contains_events(history: TableSource, directory: Path) -> bool:
    """Whether `history` has everything that TensorBoard shows for `directory`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not any(directory.glob("*tfevents*")):
        return True
    events, scalars = EventAccumulator(str(directory), {"scalars": 0}).Reload(), _collect_scalars(history)
    if any(tags for table_name, tags in events.Tags().items() if table_name != "scalars"):
        return False
    for tag in events.Tags()["scalars"]:
        with np.errstate(over="ignore"):
            points = {(step, float(np.float32(value))) for step, value in scalars.get(tag, ())}
        if not points.issuperset((event.step, event.value) for event in events.Scalars(tag)):
            return False
    return True


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
