"""Converts settings to and from the text of a form, a flag or a YAML file. No text is ever executed."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from workbench.algorithms.algorithm import Algorithm
from workbench.algorithms.registry import BUILT_IN
from workbench.core.checks import Count, format_validation_error, validate_value
from workbench.core.schedules import Cosine, Interpolation, Linear
from workbench.nets.optimizers import AdamConfig
from workbench.search import PUCT, Gumbel

PATH_SETTINGS = ("demos", "policy", "dataset")
_MAX_TEXT_LENGTH = 2000
_CONSTRUCTORS: dict[str, Any] = {cls.__name__.lower(): cls for cls in (Linear, Cosine, AdamConfig, PUCT, Gumbel)}
_KEYWORDS = {"none": None, "null": None} | dict.fromkeys(("true", "yes", "on"), True)
_KEYWORDS |= dict.fromkeys(("false", "no", "off"), False)
_QUOTED = "'[^']*'|\"[^\"]*\""
_LOWERCASE_SETTINGS = ("device", "hindsight", "score", "backend")


@dataclass(frozen=True)
class SettingType:
    """What a setting accepts."""

    types: frozenset[Any]
    """The members of its union, without type arguments."""
    item_types: frozenset[Any]
    """The same, and also those inside containers."""
    choices: tuple[str, ...]
    """The strings of its `Literal`s and `Enum`s."""

    @classmethod
    def from_annotations(cls, annotations: Iterable[Any]) -> SettingType:
        types, item_types, choices = set(), set(), []
        pending = [(annotation, True) for annotation in annotations]
        while pending:
            annotation, is_outermost = pending.pop()
            origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
            if origin in (Annotated, Union, UnionType):
                pending += [(member, is_outermost) for member in (arguments[:1] if origin is Annotated else arguments)]
                continue
            if origin is Literal or (isinstance(origin, type) and issubclass(origin, Enum)):
                values = arguments or [member.value for member in origin.__members__.values()]  # type: ignore[union-attr]
                choices += [value for value in values if isinstance(value, str)]
                members = {Literal if isinstance(value, str) else type(value) for value in values}
            else:
                pending += [(argument, False) for argument in arguments if not isinstance(argument, list)]
                members = {origin}
            item_types |= members
            types |= members if is_outermost else set()
        return cls(frozenset(types), frozenset(item_types), tuple(dict.fromkeys(choices)))

    @property
    def is_text(self) -> bool:
        return bool(types := self.types - {NoneType}) and types <= {str, Literal, Path}

    @property
    def is_sequence(self) -> bool:
        return bool(types := self.types - {NoneType}) and types <= {tuple, list}

    def accepts(self, item_type: Any) -> bool:
        return not self.item_types.isdisjoint((item_type, Any))


def get_setting_type(name: str, algorithms: Iterable[Algorithm] = BUILT_IN) -> SettingType:
    fields = (algorithm.settings_class.model_fields.get(name) for algorithm in algorithms)
    return SettingType.from_annotations(field.annotation for field in fields if field is not None)


def parse_setting(name: str, raw: Any, algorithms: Collection[Algorithm] = BUILT_IN) -> Any:
    """The value of `raw`, which is text or YAML data, for a setting of `algorithms`. `experiment` checks its range."""
    if name in PATH_SETTINGS:
        return None if raw is None else str(raw)
    if any(name in algorithm.code_settings for algorithm in algorithms):
        raise ValueError(f"{name}={raw!r:.80}: {name} is code. Give it from Python, or as a flag with module:name.")
    return parse_value(name, raw, get_setting_type(name, algorithms))


def parse_value(name: str, raw: Any, setting_type: SettingType) -> Any:
    if setting_type.is_text:
        return _restore_case(name, _parse_text(raw, setting_type), setting_type)
    value = _restore_case(name, _parse_data(name, raw, setting_type), setting_type)
    if setting_type.is_sequence and not isinstance(value, tuple) and value is not None:
        value = (value,)
    items = value if setting_type.is_sequence and value else [value]
    if any(isinstance(item, bool) for item in items) and not setting_type.accepts(bool):
        raise ValueError(f"{name} cannot be {raw!r}")
    return value


def parse_count(name: str, raw: Any) -> int:
    return validate_value(name, parse_setting(name, raw), Count)


def parse_grid_values(name: str, raw: Any, algorithms: Collection[Algorithm] = BUILT_IN) -> list[Any]:
    """`parse_setting` for a list of values, or for text with commas between them."""
    setting_type = get_setting_type(name, algorithms)
    if isinstance(raw, str):
        raw = split_values(raw)
    if not isinstance(raw, list | tuple):
        raw = [raw]
    elif name not in PATH_SETTINGS and not setting_type.is_text:
        raw = _rejoin_items(raw)
    return [parse_setting(name, item, algorithms) for item in raw]


def split_values(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes. Text that is one list in brackets gives its items."""
    items = _split_outermost(text)
    is_list = len(items) == 1 and items[0][0] + items[0][-1] in ("[]", "()") and not text.rstrip().endswith(",")
    return _split_outermost(items[0][1:-1]) if is_list else items


def require_unambiguous(name: str, raw: Any, counts: Collection[Any]) -> None:
    """Refuse "20.000" in `raw` if it became one of `counts`, since the point may be a thousands separator."""
    for match in re.finditer(r"(?<![\w.])([1-9]\d{0,2})\.000\b", str(raw)):
        if int(match[1]) in counts:
            raise ValueError(f"{name}={match[0]} is ambiguous; write {match[1]} or {match[1]}000")


def format_code(value: Any) -> str:
    """Python source for a result of `parse_setting`."""
    return f"wb.{format_value(value)}" if dataclasses.is_dataclass(value) else repr(value)


def format_value(value: Any, *, exact: bool = False) -> str:
    """The inverse of `parse_setting`. With `exact`, the text also parses without knowing the setting's type."""
    match value:
        case Interpolation():
            return f"{type(value).__name__}({value.start!r}, {value.end!r}, {value.steps!r})"
        case Enum():
            return format_value(value.value, exact=exact)
        case BaseModel():
            return repr(value.model_dump(mode="json"))
        case str() | PurePath():
            text = str(value)
            is_word = text.isidentifier() and text.lower() not in _KEYWORDS
            return repr(text) if (exact and not is_word) or not text or text != text.strip("'\" ") else text
        case tuple() | list():
            texts = [format_value(item, exact=True) for item in value]
            items = ", ".join(
                f"({text})" if isinstance(item, tuple | list) else text for item, text in zip(value, texts, strict=True)
            )
            return f"{items}," if exact and len(value) == 1 else items or "()"
    return getattr(value, "__name__", str(value))


def _split_outermost(text: str) -> list[str]:
    """The comma of 10,000 stays, so that the number is refused."""
    items, start, depth = [], 0, 0
    for match in re.finditer(rf"{_QUOTED}|[][(){{}}]|,(?!(?<=\d,)0\d)", text):
        depth += (match[0] in ("[", "(", "{")) - (match[0] in ("]", ")", "}"))
        if match[0] == "," and depth == 0:
            items.append(text[start : match.start()].strip())
            start = match.end()
    return [item for item in (*items, text[start:].strip()) if item]


def _parse_text(raw: Any, setting_type: SettingType) -> Any:
    if raw is None or isinstance(raw, list | tuple | Mapping):
        return raw  # for `experiment` to refuse
    text = str(raw).strip()
    if NoneType in setting_type.types and text not in setting_type.choices and text.lower() in ("none", "null"):
        return None
    if re.fullmatch(_QUOTED, text):
        with suppress(SyntaxError, ValueError):
            return ast.literal_eval(text)
    return text


def _restore_case(name: str, value: Any, setting_type: SettingType) -> Any:
    """A choice may be typed in any case. Other strings keep theirs."""
    if isinstance(value, tuple):
        return tuple(_restore_case(name, item, setting_type) for item in value)
    if not isinstance(value, str) or value in setting_type.choices:
        return value
    matches = [choice for choice in setting_type.choices if choice.lower() == value.lower()]
    return matches[0] if len(matches) == 1 else value.lower() if name in _LOWERCASE_SETTINGS else value


def _parse_data(name: str, raw: Any, setting_type: SettingType) -> Any:
    mapping_class = AdamConfig if name == "optimizer" else Linear if setting_type.types <= {float, Linear} else dict
    try:
        value = _convert_data(raw, mapping_class)
    except ValidationError as error:
        location = "".join(f".{part}" for part in error.errors()[0]["loc"] if isinstance(part, str))
        raise format_validation_error(name + location, raw, error) from None
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"{name}={raw!r:.80}: {error}") from None
    require_unambiguous(name, raw, _list_counts(value, is_integer=not setting_type.accepts(float)))
    return value


def _list_counts(value: Any, is_integer: bool) -> list[Any]:
    if isinstance(value, tuple):
        return [count for item in value for count in _list_counts(item, is_integer)]
    return [value.steps] if isinstance(value, Interpolation) else [value] * is_integer


def _rejoin_items(items: Collection[Any]) -> list[Any]:
    """YAML splits a list at every comma, also inside Linear(1, 0, 100) or 10,000."""
    texts = list(map(str, items))
    is_split = any(re.match(r"0\d", text) or text.count("(") != text.count(")") for text in texts)
    return list(_split_outermost(",".join(texts)) if is_split else items)


def _convert_data(raw: Any, mapping_class: Any) -> Any:
    if isinstance(raw, list | tuple):
        return tuple(_convert_data(item, mapping_class) for item in _rejoin_items(raw))
    if isinstance(raw, Mapping):
        items = {str(key): _convert_data(item, dict) for key, item in raw.items()}
        return items if mapping_class is dict else mapping_class(**{key.lower(): item for key, item in items.items()})
    if isinstance(raw, bool) or not isinstance(raw, str | int | float):
        return raw
    text = re.sub(r"[^\S ]", " ", str(raw)).strip()
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"it is longer than {_MAX_TEXT_LENGTH:,} characters")
    if re.search(r"\d,0\d", re.sub(_QUOTED, "", text)):
        raise ValueError("a comma separates values; write numbers like 10000 and 0.001")
    with suppress(SyntaxError):
        return _evaluate_node(ast.parse(text, mode="eval").body)
    return text


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.Name(word):
            return _KEYWORDS.get(word.lower(), word)
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_evaluate_node, items))
        case ast.Dict(keys, values) if all(keys):
            return {_evaluate_node(key): _evaluate_node(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("wb"), name), arguments, keywords) if (
            name.lower() in _CONSTRUCTORS
        ):
            options = {str(keyword.arg).lower(): _evaluate_node(keyword.value) for keyword in keywords}
            return _CONSTRUCTORS[name.lower()](*map(_evaluate_node, arguments), **options)
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(node)
    raise ValueError("it is not a number, a word, a list, Linear(start, end, steps), Cosine(...) or AdamConfig(...)")
