"""Puts an agent's networks in training or evaluation mode for one computation."""

from collections.abc import Callable
from typing import Any

from torch import nn

from workbench.agents.torch_optimizers import find_optimizers
from workbench.nets.inputs import Inputs
from workbench.nets.optimizers import Adam, Optimizer, Target, list_modules, list_parameters

_MODE_INDEPENDENT_TORCH_MODULES = {
    *(nn.ModuleList, nn.Sequential, nn.Linear, nn.Conv2d, nn.Flatten, nn.Embedding, nn.LayerNorm),
    *(nn.ReLU, nn.Tanh, nn.ELU, nn.GELU, nn.SiLU),
}


def call_in_mode(agent: Any, is_training: bool, function: Callable[[Any], Any], inputs: Any) -> Any:
    """`function(inputs)` with the agent's networks in training or evaluation mode. A frozen one always evaluates.

    The previous modes are restored: a loss may act, and a replay, which switches nothing, must leave the same state.
    """
    with agent.dispatcher.pause_capture():
        networks = _list_mode_dependent_networks(agent)
        modes = [(network, is_training and not _is_frozen(network)) for network in networks]
        previous_modes = [(module, module.training) for module in list_modules(*networks)]
    for network, mode in modes:
        network.train(mode)
    try:
        return function(inputs)
    finally:
        with agent.dispatcher.pause_capture():
            for module, mode in previous_modes:  # parents come first
                if module.training != mode:
                    module.train(mode)


def _list_mode_dependent_networks(agent: Any) -> list[nn.Module]:
    """A module that was attached after construction, such as a teacher, counts only if the agent trains it."""
    return [
        child
        for name, child in agent._modules.items()
        if not isinstance(child, Inputs | Target | None)
        and not all(map(_ignores_mode, list_modules(child)))
        and (name in agent._network_names or name in agent.loss_names or _is_optimized(agent, child))
    ]


def _ignores_mode(module: nn.Module) -> bool:
    """Switching a small network's mode costs as much as running it, so a class can declare that it need not be.

    The declaration is not inherited, since a subclass may read `training`.
    """
    return vars(type(module)).get("ignores_training_mode", False) or type(module) in _MODE_INDEPENDENT_TORCH_MODULES


def _is_frozen(network: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in network.parameters()} == {False}


def _is_optimized(agent: Any, network: nn.Module) -> bool:
    parameter_ids = set(map(id, network.parameters()))
    return any(
        id(parameter) in parameter_ids
        for optimizer in find_optimizers(agent, Optimizer)
        for parameter in (optimizer.parameters if isinstance(optimizer, Adam) else list_parameters(optimizer))
    )
