"""The stage that saves the run periodically."""

from pathlib import Path

from workbench.core.checks import Count, validate_arguments
from workbench.training.context import Context


class Checkpointer:
    """Saves the run into `folder` every `every` env steps, each time replacing the previous checkpoint.

    Unless `overwrite` is set, it refuses a directory that holds anything but an earlier state of this run.
    """

    @validate_arguments
    def __init__(self, folder: Path, every: Count = 10_000, *, overwrite: bool = False) -> None:
        self.folder, self.every, self.overwrite = folder.expanduser().resolve(), every, overwrite
        self.last_step: int | None = None

    def __call__(self, ctx: Context) -> None:
        if ctx.run is None:
            raise ValueError("ctx.run is None: a Checkpointer works only as a stage of a wb.Run")
        is_due = ctx.env_step // self.every > (self.last_step or 0) // self.every
        if self.last_step is None:  # fail in the first iteration, not at the first save
            ctx.run.check_directory(self.folder, self.overwrite)
            self.last_step = 0
        if is_due:
            ctx.run.save(self.folder, overwrite=self.overwrite)
            self.last_step = ctx.env_step

    def on_restore(self, ctx: Context, replay: bool) -> None:
        self.last_step = ctx.env_step
