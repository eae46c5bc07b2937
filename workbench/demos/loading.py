"""Selects the reader for a path."""

import os
import re
from pathlib import Path
from typing import Any

from workbench.core.array_files import FileFormatError
from workbench.demos.demonstrations import Demonstrations
from workbench.demos.minari_reader import find_minari, find_minari_directory, read_minari, read_minari_dataset
from workbench.demos.npz_reader import read_npz
from workbench.demos.own_format import read_native

_MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")
_UNSUPPORTED_FORMATS = dict.fromkeys((".pkl", ".pickle", ".pt"), "A pickle is never loaded, because it can run code")
_UNSUPPORTED_FORMATS |= dict.fromkeys((".h5", ".hdf5"), "HDF5 is read only as part of a Minari dataset directory")


def load_demonstrations(path: Any, **options: Any) -> Demonstrations:
    """Read .demo files, a Minari dataset, an .npz file or the native format. No code is run.

    Args:
        path: a file or directory, the id of a local Minari dataset, or a `MinariDataset`.
        options: those of `read_demos` for .demo files, and of `read_npz` for .npz files.
    """
    if not isinstance(path, str | os.PathLike):
        if not hasattr(path, "iterate_episodes"):
            raise TypeError(f"Expected a path or a Minari dataset, but got {type(path).__name__}")
        return read_minari_dataset(path, **options)
    source = Path(path).expanduser()
    if not source.exists() and _MINARI_ID.fullmatch(str(path)):
        source = find_minari(str(path))
    if not source.exists():
        raise FileNotFoundError(f"There is no file or directory at {path}")
    directory = find_minari_directory(source)
    if directory is None and (source.is_dir() or _is_demo(source)):
        from workbench.demos.unity_reader import read_demos  # every run imports this file, and few need protobuf

        return read_demos(_list_demo_files(source), source.resolve().stem, **options)
    suffix = source.suffix.lower()
    if directory is None and suffix == ".npz":
        return read_npz(source, **options)
    if options:
        raise TypeError(f"Only .demo and .npz files take options ({', '.join(options)}), and {path} is not one")
    if directory is not None:
        return read_minari(directory)
    try:
        return read_native(source, Demonstrations)
    except FileFormatError as error:
        if suffix not in _UNSUPPORTED_FORMATS:
            raise
        raise FileFormatError(f"{error}. {_UNSUPPORTED_FORMATS[suffix]}; save its arrays with numpy.savez.") from None


def _is_demo(path: Path) -> bool:
    return path.suffix.lower() == ".demo" and path.is_file()


def _list_demo_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    # macOS leaves a "._name.demo" beside each file on some disks.
    files = sorted(path for path in source.iterdir() if _is_demo(path) and not path.name.startswith("."))
    if not files:
        raise FileFormatError(f"{source} holds neither .demo files nor a Minari dataset")
    return files
