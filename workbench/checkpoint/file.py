"""A whole run in one file, which docs/formats.md describes."""

from __future__ import annotations

import dataclasses
import os
import platform
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from workbench.checkpoint.codec import CheckpointCodec
from workbench.checkpoint.directory import FILE_KIND, FILE_NAME, Writer, lock_directory
from workbench.checkpoint.function_state import find_differing_variables, plan_function_state, save_function_state
from workbench.checkpoint.migrations import v1
from workbench.checkpoint.object_state import MismatchError, Node, Restorer, Saver
from workbench.checkpoint.type_names import describe_type
from workbench.core.array_files import ArrayFile, wrap_format_errors, write_arrays

_VERSION = 2
_PACKAGES = ("workbench", "torch", "numpy", "numba", "gymnasium")


def write_checkpoint(
    directory: Path,
    writer: Writer,
    overwrite: bool,
    agent: Any,
    stages: Sequence[Any],
    context: Mapping[str, Any],
    sections: Mapping[str, Any],
) -> None:
    """`sections` must be plain data. A value of `context` that is not is omitted, with a warning."""
    saver = Saver(codec := CheckpointCodec())
    tree = {
        "agent": saver.save_object(agent, "agent"),
        "stages": [saver.save_object(stage, f"stages[{index}]") for index, stage in enumerate(stages)],
        "variables": save_function_state(saver),
        "context": {name: saver.save_data(value, f"ctx.{name}").get("data") for name, value in context.items()},
        **{name: codec.encode(section) for name, section in sections.items()},
        "left_out": saver.omitted,
    }
    writer.lineage.count_save()
    header = writer._asdict() | {"lineage": writer.lineage.save_counts, "versions": get_package_versions()}
    with lock_directory(directory, writer, overwrite):
        write_arrays(directory / FILE_NAME, FILE_KIND, _VERSION, header, codec.to_arrays(tree) | saver.arrays, "xxh128")
    if saver.omitted:
        advice = "Give its owner state_dict and load_state_dict, or list the attribute in `unsaved`."
        warn_caller(f"The checkpoint omits {', '.join(saver.omitted)}. {advice}")


class Checkpoint:
    """A verified checkpoint file that has not been restored yet."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        path = Path(directory).expanduser()
        self.path = path if path.is_file() else path / FILE_NAME
        if not self.path.is_file():
            raise FileNotFoundError(f"There is no checkpoint in {directory}")
        self._file = ArrayFile(self.path, FILE_KIND, _VERSION)
        self.header, self.size = self._file.header, self.path.stat().st_size
        with self.wrap_format_errors():
            self._codec, self._tree = CheckpointCodec.from_file(self._file)
            if self._file.version == 1:
                self._tree = v1.migrate_tree(self._tree, self.header)
            self.recipe: dict[str, Any] | None = self.read_section("spec")
            """`ExperimentSpec.data`, or None for a run that was assembled manually."""
            self.every: int | None = self.read_section("save_interval")
            """The interval of the `Checkpointer` that wrote this directory, if one did."""

    @contextmanager
    def wrap_format_errors(self) -> Iterator[None]:
        """Report the errors that malformed contents cause as `FileFormatError`."""
        with wrap_format_errors(self.path, LookupError, TypeError, AttributeError, RuntimeError, OverflowError):
            yield

    def read_section(self, name: str) -> Any:
        return self._codec.decode(self._tree[name])

    def read_context(self, device: Any) -> dict[str, Any]:
        """The saved fields of the `Context`. Tensors that were on an accelerator go to `device`."""
        self._codec.device = device
        return {name: self._codec.decode(value) for name, value in self._tree["context"].items()}

    def get_member_type(self, member: str) -> str:
        """The type of the agent's network, loss or space `member`, or an empty string."""
        with self.wrap_format_errors():
            nodes = [
                self._tree["agent"].get(group, {}).get(member, {}) for group in ("state", "attributes", "settings")
            ]
            return "".join(node.get("type", "") for node in nodes)

    def find_differing_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The saved values of those of `settings` that differ."""
        saved = {} if self.recipe is None else self.recipe["settings"]
        return {
            name: saved[name]
            for name in settings
            if name in saved.keys() - {"device"} and saved[name] != settings[name]
        }

    def restore_objects(
        self,
        agent: Any,
        stages: Sequence[Any],
        optional: Collection[str] | None,
        advice: str,
        settings: Mapping[str, Any],
    ) -> tuple[list[str], list[str]]:
        """Restore all of `agent` and `stages`, or raise and change nothing. Returns the missing code and warnings.

        Args:
            optional: names of attributes that may lack their code. Unless it is None, stages may be missing too.
            advice: ends the error message.
            settings: those of the run, so that the error can list the saved ones that differ.
        """
        tree = self._tree
        self._codec.device = getattr(agent, "device", "cpu")
        try:
            with self.wrap_format_errors():
                nodes = {f"stages[{index}]": node for index, node in enumerate(tree["stages"])}
                restorer = Restorer(self._codec, self._file, {"agent": tree["agent"]} | nodes, optional or ())
                restorer.plan_object(tree["agent"], agent, "agent")
                _plan_stages(restorer, nodes, stages, allow_missing=optional is not None)
                plan_function_state(restorer, variables := tree["variables"])
            restorer.apply(MismatchError)
        except MismatchError as error:
            if differing := self.find_differing_settings(settings):
                listed = ", ".join(
                    f"{name}={'wb.' * dataclasses.is_dataclass(value)}{value!r}" for name, value in differing.items()
                )
                advice += f" Unlike this one, it has {listed}."
            raise ValueError(f"{self.path.parent} holds a different run: {error}. {advice}") from None
        messages, installed = [], get_package_versions()
        if tree["left_out"]:
            messages.append(f"The checkpoint does not hold {', '.join(tree['left_out'])}")
        if names := find_differing_variables(restorer, variables):
            messages.append(f"Resumed training may differ: {', '.join(names)} had another value when the run was saved")
        if changed := [f"{name} {old}" for name, old in self.header["versions"].items() if installed.get(name) != old]:
            messages.append(
                f"The run was saved with {', '.join(changed)}. With other versions, resumed training may differ."
            )
        return restorer.missing, messages


def get_package_versions() -> dict[str, str]:
    packages = {name: str(import_module(name).__version__) for name in _PACKAGES}
    return packages | {"python": ".".join(platform.python_version_tuple()[:2])}


def _plan_stages(restorer: Restorer, nodes: dict[str, Node], stages: Sequence[Any], allow_missing: bool) -> None:
    saved, actual = [restorer.get_type(node) for node in nodes.values()], [describe_type(stage) for stage in stages]
    if len(saved) != len(actual) and not allow_missing:
        raise MismatchError(f"its stages were {saved}, and here they are {actual}")
    unmatched = list(stages)
    for (path, node), saved_label in zip(nodes.items(), saved, strict=True):
        index = next(
            (i for i, stage in enumerate(unmatched) if not allow_missing or describe_type(stage) == saved_label), None
        )
        if index is None:
            restorer.missing.append(f"{path} ({saved_label:.80})")
        else:
            restorer.plan_object(node, unmatched.pop(index), path)
            restorer.missing += [f"the order of its stages ({', '.join(saved)})"] * bool(index and not restorer.missing)
    restorer.missing += [f"its stages ({', '.join(saved)})"] * bool(unmatched and not restorer.missing)


def warn_caller(message: str) -> None:
    """Warn at the first frame outside this package."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,))
