"""Says which executor ran each computation, and why."""

from collections.abc import Hashable, Mapping

from torch import nn

from workbench.execution.dispatcher import Choice


def describe_choices(choices: Mapping[Hashable, Choice], owner: nn.Module) -> list[dict[str, str]]:
    """A row for each computation. One whose key is the id of a module of `owner` takes that module's name."""
    names: dict[Hashable, str] = {id(module): name for name, module in owner.named_modules()}
    return [
        {
            "computation": mode.value,
            "function": key if isinstance(key, str) else names.get(key) or getattr(key, "__name__", type(key).__name__),
            "executor": executor.name,
            "reason": reason,
            "fallback_operators": ", ".join(executor.fallback_operators),
        }
        for key, (mode, executor, reason) in list(choices.items())
    ]
