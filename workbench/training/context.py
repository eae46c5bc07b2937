"""What stages share, and the base class of stages that the run can pause."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from workbench.core.evaluation import Evaluation
from workbench.core.state import Transient
from workbench.training.history.history import History


class RunHandle(Protocol):
    """The `Run`, as its stages see it."""

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None: ...

    def check_directory(self, directory: Path, overwrite: bool) -> None: ...


@dataclass(slots=True)
class Context(Transient):
    """Passed to each stage in turn, once per iteration. The counters persist; the data starts as None."""

    env_step: int = 0
    env_episode: int = 0
    train_iter: int = 0
    """Gradient steps so far."""
    iteration: int = 0
    train_data: Any = None
    """What a `Trainer` trains on. After a learner, its last batch."""
    train_output: Any = None
    """What `agent.update` returned. After a learner, a list with an entry for each update."""
    evaluation: Evaluation | None = None
    history: History = field(default_factory=History)
    stop_requested: bool = False
    run: RunHandle | None = field(default=None, repr=False, compare=False)

    def log(self, **values: float) -> None:
        """Record numbers of your own. They appear on the dashboard and in `history.logs`."""
        self.history.tables["logs"].append(self.env_step, {name: float(value) for name, value in values.items()})

    def stop(self) -> None:
        """End the current `train` call after this iteration."""
        self.stop_requested = True

    def next_iteration(self) -> None:
        self.iteration += 1
        self.train_data = self.train_output = self.evaluation = None


class Stage(ABC):
    """Any callable that takes the Context is a stage. Subclass this for one that takes long."""

    tunable: ClassVar[dict[str, Any]] = {}
    """The attributes that `run.set` may change, each with its type: `Annotated[float, Tunable(low, high)]`."""

    @property
    def can_save_while_paused(self) -> bool:
        """Whether its state records the progress of `work`. If not, saving first runs `work` to its end."""
        return False

    @abstractmethod
    def work(self, ctx: Context) -> Iterator[bool]:
        """Do one iteration's work, yielding wherever the run may pause: True if an env step comes next."""

    def on_restore(self, ctx: Context, replay: bool) -> None:  # noqa: B027
        """Called once a checkpoint is restored. Any stage may define it. With `replay=False`, step no env."""

    def close(self) -> None:  # noqa: B027
        """Called by `run.close`. Any stage may define it."""

    def __call__(self, ctx: Context) -> None:
        for _ in self.work(ctx):
            pass
