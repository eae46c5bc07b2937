"""The part of an agent that keeps its attributes and its config in agreement."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from workbench.agents.config import AgentConfig, BaseAgentConfig, Code, get_code_settings
from workbench.agents.torch_optimizers import (
    find_optimizers,
    link_learning_rate,
)
from workbench.core.checks import create_config, suggest_name
from workbench.core.introspection import get_module_name
from workbench.core.schedules import evaluate_schedule
from workbench.core.tunable import Tunable, get_marked_fields

_CONSTRUCTION_SETTINGS = ("optimizer", "device", "seed")
"""Only `config` has these: `agent.optimizer` and `agent.device` are the objects that they describe."""


class ConfiguredModule(nn.Module):
    """Each field of `config_class` is an attribute that holds the setting as it was given.

    `config` holds the present values, with schedules evaluated.
    """

    config_class: ClassVar[type[BaseAgentConfig]] = AgentConfig
    tunable: ClassVar[dict[str, Any]] = get_marked_fields(AgentConfig, Tunable)
    """The types of the settings that may change during a run, by name."""
    loss_names: ClassVar[tuple[str, ...]] = ()
    """The attributes that hold a loss function."""
    _setting_names: ClassVar[frozenset[str]] = frozenset(AgentConfig.model_fields)
    config: Any
    _has_torch_optimizer: bool
    env_step: int
    """Where schedules are read. The stages keep it up to date."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        fields = self.config_class.model_fields
        for name in settings.keys() - fields.keys():
            raise TypeError(f"{type(self).__name__} has no argument {name!r}.{suggest_name(name, fields)}")
        config = create_config(self.config_class, settings)
        vars(self).update(config=config, _scheduled_names=(), _has_torch_optimizer=False, _is_built=False, env_step=0)
        self.device = _resolve_device(config.device)
        code_settings = get_code_settings(self.config_class)
        for name in fields:
            is_derived = name in _CONSTRUCTION_SETTINGS or isinstance(getattr(type(self), name, None), property)
            if not is_derived and code_settings.get(name, Code.LOSS) is Code.LOSS:
                setattr(self, name, getattr(config, name))

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not (isinstance(cls.config_class, type) and issubclass(cls.config_class, BaseAgentConfig)):
            raise TypeError(
                f"{cls.__name__}.config_class is {cls.config_class!r}; expected a subclass of wb.AgentConfig"
            )
        cls.tunable = get_marked_fields(cls.config_class, Tunable)
        cls._setting_names = frozenset(cls.config_class.model_fields)
        losses = [name for name, marker in get_code_settings(cls.config_class).items() if marker is Code.LOSS]
        cls.loss_names = tuple(dict.fromkeys([*cls.loss_names, *losses]))
        cls.__signature__ = _create_signature(cls)  # type: ignore[attr-defined]

    def get_value(self, name: str) -> float:
        """The present value of a setting, which may be a schedule."""
        return evaluate_schedule(getattr(self, name), self.env_step)

    def _refresh_config(self, name: str) -> None:
        if name not in _CONSTRUCTION_SETTINGS:
            attributes = vars(self)
            attributes["_scheduled_names"] = [
                field_name for field_name in self.tunable if callable(attributes.get(field_name))
            ]
            vars(self.config)[name] = self.get_value(name) if name in self.tunable else attributes[name]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.device = fn(torch.empty(0, device=self.device)).device
        return super()._apply(fn, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = self.__dict__
        if name in ("env_step", "updates"):
            if attributes.get(name) != value:
                attributes[name] = value
                for scheduled in attributes["_scheduled_names"] if name == "env_step" else ():
                    self.config.__dict__[scheduled] = evaluate_schedule(attributes[scheduled], value)
            return
        if name in self.loss_names:
            self._set_loss(name, value)
            return
        if attributes.get("_is_built") and name in self._modules:
            raise AttributeError(
                f"The optimiser would go on training the old {name}. Pass {name}= to a new agent, or load "
                f"weights with agent.{name}.load_state_dict."
            )
        is_setting = name in self._setting_names
        if (
            name in ("gamma", "n_step", "batch_size")
            and not is_setting
            and get_module_name(type(self)).startswith("workbench.")
        ):
            raise AttributeError(f"{name} belongs to the learner, not the agent. Set it on that stage, or use run.set.")
        if isinstance(value, torch.optim.Optimizer):
            attributes["_has_torch_optimizer"] = True
            if name in attributes:  # a replacement keeps its own rate until `lr` is set
                link_learning_rate(value, False)
        super().__setattr__(name, value)
        if is_setting and name in attributes:
            self._refresh_config(name)
        for optimizer in find_optimizers(self, torch.optim.Optimizer) if name == "lr" else ():
            link_learning_rate(optimizer, True)

    def _set_loss(self, name: str, loss: Any) -> None:
        """A loss that is a module also becomes a child, so that it is moved and saved with the agent."""
        if not callable(loss):
            raise TypeError(f"{name} must be a function of (agent, batch), not {loss!r}")
        if isinstance(loss, nn.Module):
            if any(module is self for module in loss.modules()):
                raise ValueError(f"{name} must not hold the agent as a submodule: it receives it as its first argument")
            self._modules[name] = loss.to(self.device)
        else:
            self._modules.pop(name, None)
        self.__dict__[name] = loss  # which takes precedence over a default on the class


def _resolve_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={str(device)!r} cannot be used here: {error}") from None


def _create_signature(agent_class: type[ConfiguredModule]) -> inspect.Signature:
    """The constructor's, with the config's fields in place of `**settings`, for help and completion."""
    _, *parameters = inspect.signature(agent_class.__init__).parameters.values()
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        names = {parameter.name for parameter in parameters}
        parameters[-1:] = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
            for name, field in agent_class.config_class.model_fields.items()
            if name not in names
        ]
    return inspect.Signature(parameters)
