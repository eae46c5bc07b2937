"""Converts the result files of earlier releases."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.algorithms.registry import list_code_settings
from workbench.checkpoint.file import Checkpoint
from workbench.core.array_files import FileFormatError


def read_origin_from_checkpoint(directory: Path, env: str) -> dict[str, Any]:
    """Reconstruct `Job.origin` for a result of 0.2.0, which lacks it, from the checkpoint in `directory`."""
    parts, spaces = {}, ""
    with suppress(FileNotFoundError, FileFormatError):
        saved = Checkpoint(directory)
        if saved.recipe is not None:
            labels = {
                name: saved.get_member_type(name) for name in saved.recipe["needs"] if name in list_code_settings()
            }
            parts = {name: [label, ""] for name, label in labels.items() if label and not label.startswith("wb.")}
            env = saved.recipe["env"] if env == "GameEnv" and isinstance(saved.recipe["env"], str) else env
            spaces = saved.get_member_type("observation_space") + saved.get_member_type("action_space")
    return {"env": [env, spaces], "parts": parts, "row": 0}
