"""Saves and restores the variables of the functions among a run's parts.

They come after all other parts, so an object that the run itself holds is stored with its owner, not here.
"""

from __future__ import annotations

import hashlib
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from workbench.agents import Agent
from workbench.checkpoint.function_variables import (
    Scope,
    Variable,
    can_overwrite,
    get_variables,
    is_blank,
    is_numeric_container,
    overwrite_contents,
)
from workbench.checkpoint.object_state import MismatchError, Node, Restorer, Saver, has_own_state
from workbench.core.fingerprint import fingerprint

FunctionState = dict[str, dict[str, Node]]
"""The nodes of each function's variables, by the function's path and the variable's name."""


def save_function_state(saver: Saver) -> FunctionState:
    state = {}
    for function, path in saver.functions:  # grows as functions lead to others
        variables = get_variables(function).items()
        state[path] = {
            name: _save_variable(saver, function, name, variable, f"{path}.{name}") for name, variable in variables
        }
    return state


def _save_variable(saver: Saver, function: Any, name: str, variable: Variable, path: str) -> Node:
    value, scope, _ = variable
    if saver.has_saved(value) or isinstance(value, Agent):  # another run's agent is that run's to save
        return {}
    if isinstance(value, str) and scope is not Scope.OWNED:
        return {"digest": _hash_text(value)}
    if scope is not Scope.SHARED:
        return saver.save_member(function, name, value, path)
    if isinstance(value, FunctionType | partial | nn.Module) or has_own_state(value):
        return saver.save_object(value, path)
    return saver.save_data(value, path) if isinstance(value, int | float) or is_numeric_container(value) else {}


def plan_function_state(restorer: Restorer, state: FunctionState) -> None:
    """Add the changes that restore the variables to the plan of `restorer`. Raises for an argument that differs."""
    for path, nodes in state.items():
        if isinstance(function := restorer.objects.get(path), partial):
            names = (nodes.keys() ^ get_variables(function).keys()) - set(getattr(function, "unsaved", ()))
            if names:
                raise MismatchError(f"{path} binds the argument {min(names)} in only one of the two")
        for name, node, variable in _match_variables(restorer, path, nodes):
            _plan_variable(restorer, node, variable, f"{path}.{name}")


def find_differing_variables(restorer: Restorer, state: FunctionState) -> list[str]:
    """After `restorer.apply`: the paths of the shared variables that do not have their saved values."""
    return [
        f"{path}.{name}"
        for path, nodes in state.items()
        for name, node, (value, scope, _) in _match_variables(restorer, path, nodes)
        if scope is Scope.SHARED and "type" not in node and not _has_saved_value(restorer, node, value)
    ]


def _match_variables(restorer: Restorer, path: str, nodes: dict[str, Node]) -> list[tuple[str, Node, Variable]]:
    variables = get_variables(restorer.objects.get(path))
    return [(name, node, variables[name]) for name, node in nodes.items() if node and name in variables]


def _plan_variable(restorer: Restorer, node: Node, variable: Variable, path: str) -> None:
    value, scope, assign = variable
    if "type" in node:
        restorer.plan_object(node, value, path)
    elif not _has_saved_value(restorer, node, value):
        data = restorer.codec.decode(node.get("data"))
        if can_overwrite(value, data) and (scope is not Scope.SHARED or is_blank(value)):
            restorer.changes.append(partial(overwrite_contents, value, data))
        elif scope is Scope.OWNED and assign is not None and "data" in node:
            restorer.changes.append(partial(assign, data))
        elif scope is Scope.ARGUMENT:
            saved = repr(data) if "data" in node else "another string"
            raise MismatchError(f"the argument {path} was {saved:.80}, and here it is {value!r:.80}")


def _has_saved_value(restorer: Restorer, node: Node, value: Any) -> bool:
    if "digest" in node:
        return isinstance(value, str) and _hash_text(value) == node["digest"]
    saved = restorer.codec.decode(node["data"])
    if isinstance(saved, int | float) and isinstance(value, int | float) and saved == value:
        return True
    value = dict(value) if isinstance(value, dict) else value  # as a Counter is stored
    return isinstance(value, type(saved)) and fingerprint(value, code=False) == fingerprint(saved, code=False)


def _hash_text(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()
