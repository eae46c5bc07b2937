"""The metrics that a run has recorded."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.core.schedules import Cosine, Linear
from workbench.core.state import Transient
from workbench.training.history.export import write_csv_files, write_tensorboard
from workbench.training.history.table import Table

if TYPE_CHECKING:
    import pandas as pd


class Change(NamedTuple):
    step: int
    setting: str
    old: Any
    new: Any


class History(Transient):
    """Every episode, update, evaluation and change of a run, as DataFrames with the env `step` of each."""

    def __init__(self) -> None:
        self.tables = {
            "episodes": Table("return", "length"),
            "evaluations": Table("return"),
            "updates": Table(),
            "logs": Table(),
        }
        self.changed: list[Change] = []

    @property
    def episodes(self) -> pd.DataFrame:
        """`step`, `return`, `length` and, if the env reports it, `success`."""
        return self.tables["episodes"].frame().astype({"length": int})

    @property
    def updates(self) -> pd.DataFrame:
        """`step`, and the losses and diagnostics of each gradient step."""
        return self.tables["updates"].frame()

    @property
    def evaluations(self) -> pd.DataFrame:
        """`step`, and the mean `return` and `success` that an `Evaluator` found."""
        return self.tables["evaluations"].frame()

    @property
    def logs(self) -> pd.DataFrame:
        """`step`, and what stages gave to `ctx.log`."""
        return self.tables["logs"].frame()

    @property
    def changes(self) -> pd.DataFrame:
        """`step`, `setting`, `old` and `new`."""
        import pandas as pd

        return pd.DataFrame(self.changed, columns=list(Change._fields))

    def frames(self) -> dict[str, pd.DataFrame]:
        """The DataFrames that have rows, by name."""
        frames = {name: table.frame() for name, table in self.tables.items()}
        frames |= {"episodes": self.episodes, "changes": self.changes}
        return {name: frame for name, frame in frames.items() if len(frame)}

    def to_csv(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `episodes.csv`, `updates.csv` and so on. Replacing files with other data requires `overwrite`."""
        write_csv_files(self.frames(), folder, overwrite)

    def to_tensorboard(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write each column as a scalar, such as `episodes/return`. Replacing other events requires `overwrite`."""
        write_tensorboard({Path(folder): self}, overwrite)

    def data(self) -> dict[str, Any]:
        tables = {name: table.__getstate__() for name, table in self.tables.items()}
        return {"tables": tables, "changes": [tuple(map(_describe_code, change)) for change in self.changed]}

    @staticmethod
    def from_data(data: dict[str, Any]) -> History:
        history = History()
        for name, saved in data["tables"].items():
            if not name.isidentifier():  # it becomes the name of a file
                raise ValueError(f"there is no table called {name!r:.40}")
            history.tables.setdefault(name, Table()).__setstate__(saved)
        history.changed = [Change(*change) for change in data["changes"]]
        return history

    def __repr__(self) -> str:
        counts = [f"{len(table):,} {name}" for name, table in self.tables.items() if len(table)]
        return f"History({', '.join([*counts, f'{len(self.changed)} changes'])})"


def _describe_code(value: Any) -> Any:
    """A custom schedule is code, which a file cannot hold, so its repr is stored."""
    return repr(value) if callable(value) and type(value) not in (Linear, Cosine) else value
