"""The options and settings of `train` and `sweep`, from flags and a YAML file. Flags override the file."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.algorithms.algorithm import Algorithm
from workbench.algorithms.parsing import PATH_SETTINGS, format_value, get_setting_type, parse_setting
from workbench.algorithms.registry import ALGORITHMS, get_algorithm
from workbench.cli.references import import_algorithm, parse_flag, refers_to_code
from workbench.core.array_files import wrap_format_errors
from workbench.core.checks import suggest_name
from workbench.core.yaml_files import read_yaml

_SWITCHES = ("--quiet", "--traceback", "--json", "--help", "--")
_RESERVED_NAMES = ("algorithm", "env", "config", "quiet", "traceback", "help")
_KEY_HINTS = dict.fromkeys(("grid", "seeds"), " That is for `workbench sweep`.")
_KEY_HINTS |= dict.fromkeys(("behaviors", "trainer"), " ML-Agents' files are read by wb.load_trainer_config.")


@dataclass(frozen=True)
class Inputs:
    options: dict[str, Any]
    """`algorithm`, `env` and the command's own options, unparsed."""
    settings: dict[str, Any]
    algorithms: list[Algorithm]
    """Those that the command line names, or else all registered ones. Their types decide how text is parsed."""

    def find_algorithm(self, text: str) -> Algorithm:
        """A plain name also finds an unregistered algorithm that the command line names."""
        if ":" in text:
            return import_algorithm(text)
        return get_algorithm({algorithm.name: algorithm for algorithm in self.algorithms}.get(text.lower(), text))


def import_user_algorithms(argv: list[str]) -> list[Algorithm]:
    """The algorithms that `argv` names as `module:Name`. The parser needs them first, because they add flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("positionals", nargs="*")
    flags = {word.partition("=")[0] for word in argv if word.startswith("--")} | {"--algorithm"}
    for flag in flags - set(_SWITCHES):
        parser.add_argument(flag, dest="algorithm" if flag == "--algorithm" else "other", nargs="?")
    arguments, _ = parser.parse_known_intermixed_args(argv)
    text = arguments.algorithm or next((word for word in arguments.positionals[:1] if not _is_yaml_path(word)), "")
    return [import_algorithm(reference) for reference in text.split(",") if ":" in reference]


def add_shared_arguments(parser: argparse.ArgumentParser, options: Mapping[str, str], argv: list[str]) -> None:
    """`options` has the help text of the command's own flags. Each can also be a key of the file."""
    user_algorithms = import_user_algorithms(argv)
    algorithms = list((ALGORITHMS | {algorithm.name: algorithm for algorithm in user_algorithms}).values())
    parser.set_defaults(algorithms=algorithms)
    parser.usage = "%(prog)s [algorithm env | FILE.yaml] [options] [settings]"
    algorithm_help = f"one of {', '.join(ALGORITHMS)}; module:Name for your own; or a .yaml file"
    parser.add_argument("first", nargs="?", metavar="algorithm", help=algorithm_help)
    parser.add_argument(
        "second", nargs="?", metavar="env", help="a Gymnasium id, a game's name, or module:Name for your own"
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file with any of these keys")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    for name, text in {"algorithm": argparse.SUPPRESS, "env": argparse.SUPPRESS, **options}.items():
        add_flag(parser, name, text)
    group = parser.add_argument_group(
        "settings",
        "Those of wb.experiment, as in --hidden 64,64 or --lr 'Cosine(1e-3, 0, 10000)'. A function is module:name, "
        "as in --optimizer my_code:create_sgd.",
    )
    for name in list_setting_names(algorithms):
        if name not in (*_RESERVED_NAMES, *options, "grid"):
            switch = {"nargs": "?", "const": "true"} if get_setting_type(name, algorithms).accepts(bool) else {}
            add_flag(group, name, _describe_setting(name, algorithms, user_algorithms), **switch)


def add_flag(group: Any, name: str, text: str, **options: Any) -> None:
    """`get_flags` returns its value."""
    options |= {"dest": f"flag:{name}", "metavar": "X"}
    group.add_argument(f"--{name.replace('_', '-')}", help=text, **options)
    if "_" in name:
        group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)


def get_flags(arguments: argparse.Namespace) -> dict[str, str]:
    items = vars(arguments).items()
    return {key.removeprefix("flag:"): text for key, text in items if key.startswith("flag:") and text is not None}


def list_setting_names(algorithms: Iterable[Algorithm]) -> list[str]:
    return sorted({name for algorithm in algorithms for name in algorithm.list_setting_names()} | set(PATH_SETTINGS))


def collect_inputs(arguments: argparse.Namespace, unknown_arguments: list[str], options: list[str]) -> Inputs:
    option_names, setting_names = ["algorithm", "env", *options], list_setting_names(arguments.algorithms)
    reject_unknown_arguments(unknown_arguments, [*option_names, *setting_names, "config", "quiet"])
    flags, path, first = get_flags(arguments), arguments.config, arguments.first
    if path is None and _is_yaml_path(first or ""):
        path, first = first, None
    for name, word in (("algorithm", first), ("env", arguments.second)):
        if word is not None and flags.setdefault(name, word) != word:
            raise ValueError(f"{name} is given twice, as {word} and as {flags[name]}")
    file_values = _read_config_file(path, [*option_names, *setting_names], flags) if path else {}
    values = file_values | flags
    inputs = Inputs({name: values[name] for name in option_names if name in values}, {}, arguments.algorithms)
    if values.get("algorithm") is not None and "grid" not in file_values:  # a variant may name another algorithm
        inputs = Inputs(inputs.options, {}, list(map(inputs.find_algorithm, split_names(values["algorithm"]))))
    for name in (name for name in values if name not in option_names):
        # A setting that these algorithms lack is parsed too, so that `experiment` can say whose it is.
        owners = inputs.algorithms if name in list_setting_names(inputs.algorithms) else arguments.algorithms
        inputs.settings[name] = (parse_flag if name in flags else parse_file_setting)(name, values[name], owners)
    return inputs


def parse_file_setting(name: str, raw: Any, algorithms: Collection[Algorithm]) -> Any:
    reject_code_in_file(name, raw, algorithms)
    return parse_setting(name, raw, algorithms)


def reject_code_in_file(name: str, raw: Any, algorithms: Collection[Algorithm]) -> None:
    if (":" in str(raw)) if name in ("algorithm", "env") else refers_to_code(name, raw, algorithms):
        raise ValueError(f"{name}={raw!s:.80} imports code, so it has to be named on the command line")


def reject_unknown_arguments(unknown_arguments: list[str], known_names: Iterable[str]) -> None:
    for word in unknown_arguments:
        if not word.startswith("-"):
            raise ValueError(f"Unknown argument {word!r}. Each value needs its flag, and a list has commas: 64,64")
        hint = suggest_name(normalize_key(word.lstrip("-").partition("=")[0]), known_names)
        raise ValueError(f"Unknown argument {word!r}.{hint}")


def split_names(raw: Any) -> list[str]:
    return [str(name).strip() for name in (raw if isinstance(raw, list) else str(raw).split(","))]


def normalize_key(key: Any, known_names: Collection[str] = ()) -> str:
    """Lower case with underscores, unless one of `known_names` has capitals."""
    name = str(key).strip().replace("-", "_").replace(" ", "_")
    return name if name in known_names else name.lower()


def normalize_keys(section: Any, description: str, known_names: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(section, Mapping):
        raise ValueError(f"{description} must be a mapping; check the indentation")
    normalized = {normalize_key(key, known_names): value for key, value in section.items()}
    if len(normalized) < len(section):
        raise ValueError(f"{description} has a key twice, spelled in two ways")
    return normalized


def _is_yaml_path(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml"))


def _describe_setting(name: str, algorithms: list[Algorithm], user_algorithms: list[Algorithm]) -> str:
    """The help text of a flag. With `user_algorithms`, it is hidden if only other algorithms have it."""
    if name in PATH_SETTINGS:
        return "a path"
    listed = user_algorithms or algorithms
    owners = [algorithm for algorithm in listed if name in algorithm.list_setting_names()]
    if not owners:
        return argparse.SUPPRESS
    parts = [", ".join(map(str, owners)) * (len(owners) < len(listed))]
    if (field := owners[0].settings_class.model_fields.get(name)) is None:
        parts.append("module:name")
    elif user_algorithms:
        parts += [field.description or "", " or ".join(get_setting_type(name, owners).choices)]
        if field.is_required():
            parts.append("required")
        else:
            parts.append(f"without a preset: {format_value(field.get_default(call_default_factory=True))}")
    return "; ".join(filter(None, parts)).replace("%", "%%")


def _read_config_file(path: str, known_names: list[str], flags: Mapping[str, str]) -> dict[str, Any]:
    document = read_yaml(path)
    with wrap_format_errors(path):
        values = normalize_keys(document, "it", known_names)
        nested = normalize_keys(values.pop("settings", None) or {}, "settings", known_names)
        if duplicates := values.keys() & nested.keys():
            raise ValueError(f"{min(duplicates)} is given twice")
        values |= nested
        for name in {"algorithm", "env"} - flags.keys():
            reject_code_in_file(name, values.get(name), ())
        for name in values:
            if name not in known_names:
                hint = _KEY_HINTS.get(name) or suggest_name(name, known_names)
                raise ValueError(f"it has the unknown key {name!r}.{hint}")
    return values
