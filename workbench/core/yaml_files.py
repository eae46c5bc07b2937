"""Reads a small YAML file of settings as plain data."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.parser import ParserError
from ruamel.yaml.reader import Reader, ReaderError
from ruamel.yaml.scanner import ScannerError

from workbench.core.array_files import wrap_format_errors

_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH = 200_000, 20_000, 16
_UNICODE_SPACES = re.compile("[\xa0\u2000-\u200a\u202f\u3000]")
"""Common in text copied from a web page. YAML does not treat them as whitespace."""


def read_yaml(path: str | os.PathLike[str]) -> Mapping[Any, Any]:
    """Parse the mapping in `path`. The `str` of a number is its source text, and dates remain strings."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    with wrap_format_errors(path, YAMLError, RecursionError, TypeError):
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES:,} bytes, the limit for a settings file")
        document = _parse_yaml(_decode_text(data))
        if not isinstance(document, Mapping):
            raise ValueError("it is empty" if document is None else "it is not a mapping, with lines like `key: value`")
    return document


def _decode_text(data: bytes) -> str:
    try:
        return _UNICODE_SPACES.sub(" ", Reader(data).prefix(len(data)).rstrip("\0"))
    except ReaderError as error:
        raise ValueError(f"it is not UTF-8 text (at position {error.position}); save it as UTF-8") from None


def _parse_yaml(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        _check_size_limits(text)
        return yaml.load(text)
    except MarkedYAMLError as error:
        # The scanner notices a missing colon or quote only lines later.
        line = ((isinstance(error, ScannerError) and error.context_mark) or error.problem_mark).line
        line_text = "".join(text.splitlines()[line : line + 1]).strip()
        cause = f"line {line + 1} ({line_text:.60}): {error.problem.removeprefix('but '):.200}."
        if isinstance(error, ScannerError | ParserError):
            cause += " Write `key: value` with a space after the colon, and indent evenly with spaces."
        raise ValueError(cause) from None


def _check_size_limits(text: str) -> None:
    """Count values, with aliases expanded, before construction: a few lines can expand to billions."""
    count, sizes, open_collections = 0, {}, []  # type: ignore[var-annotated]
    for event in YAML(typ="safe", pure=True).parse(text):
        count += sizes.get(event.anchor, 1) if isinstance(event, AliasEvent) else 1
        if isinstance(event, CollectionStartEvent):
            open_collections.append((event.anchor, count))
            sizes[event.anchor] = _MAX_VALUES  # a recursive alias is unbounded
        elif isinstance(event, CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            sizes[anchor] = count - start_count
        if count > _MAX_VALUES or len(open_collections) > _MAX_DEPTH:
            raise ValueError(f"it has over {_MAX_VALUES:,} values or {_MAX_DEPTH} levels")


class _SourceNumber:
    """A number that retains its source text in `spelling`: 1.10 may be a directory name, and 20.000 mean 20,000."""

    spelling: str

    def __repr__(self) -> str:
        return self.spelling

    def set_spelling(self, node: Any) -> Any:
        self.spelling = node.value
        return self


class _Int(_SourceNumber, int):
    pass


class _Float(_SourceNumber, float):
    pass


class _Constructor(SafeConstructor):
    pass


for _tag, _construct in {
    "int": lambda constructor, node: _Int(constructor.construct_yaml_int(node)).set_spelling(node),
    "float": lambda constructor, node: _Float(constructor.construct_yaml_float(node)).set_spelling(node),
    "timestamp": SafeConstructor.construct_yaml_str,
}.items():
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _construct)
