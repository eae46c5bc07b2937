"""Makes `lr`, `max_grad_norm` and `normalize` act on an agent that steps torch's optimisers itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from workbench.core.batch import iterate_items
from workbench.core.introspection import collect_names, get_module_name, get_wrapped_parts
from workbench.core.schedules import evaluate_schedule
from workbench.nets.optimizers import Adam, list_parameters

_INPUT_METHODS = {"inputs", "run_inference", "prepare_batch"}
_FOLLOWS_AGENT = "follows_agent_lr"
"""A key of the first parameter group, so that the optimiser's `state_dict` has it."""


def link_learning_rate(optimizer: Optimizer, is_linked: bool) -> None:
    """Whether `optimizer` takes the agent's `lr` from now on, or keeps its own rates."""
    optimizer.param_groups[0][_FOLLOWS_AGENT] = is_linked


def set_learning_rate(agent: Any, optimizer: Optimizer) -> None:
    """As for `Adam`, an attribute `lr` of the optimiser takes precedence."""
    lr = getattr(optimizer, "lr", None)
    if lr is not None or optimizer.param_groups[0].get(_FOLLOWS_AGENT, callable(agent.lr)):
        for group in optimizer.param_groups:
            group["lr"] = agent.get_value("lr") if lr is None else evaluate_schedule(lr, agent.env_step)


@contextmanager
def control_optimizers(agent: Any) -> Iterator[None]:
    """Inside, the agent's torch optimisers have its rate, and clip their gradients before each step."""

    def clip_gradients(optimizer: Optimizer, *_: Any) -> None:
        clip_grad_norm_(list_parameters(optimizer), agent.max_grad_norm)

    with ExitStack() as hooks:
        for optimizer in find_optimizers(agent, Optimizer):
            set_learning_rate(agent, optimizer)
            if agent.max_grad_norm:
                hooks.enter_context(optimizer.register_step_pre_hook(clip_gradients))
        yield


def apply_settings_around(update: Callable[..., Any]) -> Callable[..., Any]:
    """For an agent that writes its own `update` in place of a `train_step`."""

    @wraps(update)
    def update_with_settings(agent: Any, batch: Any, *args: Any, **options: Any) -> Any:
        if type(agent).update is not update_with_settings:  # called through super()
            return update(agent, batch, *args, **options)
        if agent.normalize:
            if not (isinstance(batch, Mapping) and "obs" in batch and _INPUT_METHODS & _collect_method_names(agent)):
                raise ValueError(
                    f"normalize=True has no effect on {type(agent).__name__}: it needs batches with 'obs', and methods "
                    "that pass observations through self.inputs(obs, self.device)"
                )
            agent.observe_batch(batch)
        if agent.max_grad_norm and not is_setting_applied(agent, "max_grad_norm"):
            raise ValueError(
                f"max_grad_norm={agent.max_grad_norm} has no effect on {type(agent).__name__}: it has no torch "
                "optimiser as an attribute, and none of its methods reads the setting"
            )
        with control_optimizers(agent):
            return update(agent, batch, *args, **options)

    return update_with_settings


def is_setting_applied(agent: Any, name: str) -> bool:
    """Whether the optimiser setting `name` reaches an optimiser, or is read by the agent's own methods."""
    return bool(find_optimizers(agent, Optimizer | Adam)) or name in _collect_method_names(agent)


def find_optimizers(agent: Any, optimizer_type: Any) -> list[Any]:
    return list(find_named_optimizers(agent, optimizer_type).values())


def find_named_optimizers(agent: Any, optimizer_type: Any) -> dict[str, Any]:
    """By attribute name, followed by the index or key for one inside a list, tuple or dict."""
    optimizers = {}
    for name, value in vars(agent).items():
        if isinstance(value, optimizer_type):
            optimizers[name] = value
        elif type(value) in (list, tuple, dict):
            optimizers |= {
                f"{name}.{key}": item for key, item in iterate_items(value) if isinstance(item, optimizer_type)
            }
    return optimizers


def _collect_method_names(agent: Any) -> set[str]:
    """The attribute names in the methods of the user's classes, without their constructors."""
    bases = [base for base in type(agent).__mro__ if not get_module_name(base).startswith(("workbench.", "torch."))]
    members = [member for base in bases for name, member in vars(base).items() if name != "__init__"]
    methods = [method for member in members for method in get_wrapped_parts(member) or [member]]
    codes = [inspect.unwrap(method).__code__ for method in methods if inspect.isfunction(method)]
    return {name for code in codes for name in collect_names(code)}
