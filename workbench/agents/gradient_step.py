"""One optimiser step with clipping, which a non-finite loss or gradient never reaches."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.agents.torch_optimizers import set_learning_rate
from workbench.core.checks import NonFiniteError
from workbench.core.schedules import evaluate_schedule
from workbench.execution.executor import ValueCheck
from workbench.nets.optimizers import Adam, Optimizer, get_parameter_ids, list_modules, list_parameters

_DEVICES_WITHOUT_HOST_READS = ("cuda",)
"""A read would split a CUDA graph. On the CPU, one callback costs less than the operators that replace it."""


def take_gradient_step(agent: Any, loss: Tensor, objective: Tensor, optimizer: Optimizer, name: str) -> Tensor:
    """Minimise `objective`, of which `loss` is the reported part. Returns the gradient's norm before clipping."""
    with agent.dispatcher.pause_capture():
        loss_parameters = _check_parameters(agent, optimizer, name)
        if isinstance(optimizer, Adam):
            optimizer.set_loss_parameters(loss_parameters)
    if not isinstance(optimizer, Adam):
        with agent.dispatcher.pause_capture(f"steps a {type(optimizer).__name__} of torch.optim"):
            return _step_torch_optimizer(agent, loss, objective, optimizer, name)
    with torch.autocast(agent.device.type, enabled=False) if agent.bf16 else nullcontext():
        gradient = optimizer.gradient(objective, agent.dispatcher.pause_capture)
        norm = gradient.flat.dot(gradient.flat).sqrt()

    def get_lr() -> float:
        return agent.get_value("lr") if optimizer.lr is None else evaluate_schedule(optimizer.lr, agent.env_step)

    if norm.device.type in _DEVICES_WITHOUT_HOST_READS:
        agent.dispatcher.add_host_callback(ValueCheck(partial(_check_finite, name), (loss, norm)))
        agent.dispatcher.add_host_callback(lambda: optimizer.prepare(get_lr()))
        divisor = (norm / agent.max_grad_norm).clamp_(min=1) if agent.max_grad_norm else None
        optimizer.step(gradient, divisor, skip=(loss.view(()) + norm).float().mul_(0).nan_to_num_(nan=1))
    else:
        agent.dispatcher.add_host_callback(
            lambda: optimizer.prepare(get_lr(), _get_divisor(loss.item(), norm.item(), agent.max_grad_norm, name))
        )
        optimizer.step(gradient)
    return norm


def _step_torch_optimizer(agent: Any, loss: Tensor, objective: Tensor, optimizer: Any, name: str) -> Tensor:
    parameters = list_parameters(optimizer)
    optimizer.zero_grad()
    with torch.autocast(agent.device.type, enabled=False):
        objective.backward(inputs=[parameter for parameter in parameters if parameter.requires_grad])
        if not (gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]):
            raise ValueError(f"{name} does not depend on the parameters of its optimiser")
        norm = torch.nn.utils.get_total_norm(gradients)
        try:
            if (divisor := _get_divisor(loss.item(), norm.item(), agent.max_grad_norm, name)) != 1:
                torch._foreach_div_(gradients, divisor)
            set_learning_rate(agent, optimizer)
            optimizer.step()
        finally:
            optimizer.zero_grad()
    return norm


def _get_divisor(loss: float, norm: float, max_norm: float | None, name: str) -> float:
    _check_finite(name, loss, norm)
    return norm / max_norm if max_norm and norm > max_norm else 1


def _check_finite(name: str, loss: float, norm: float) -> None:
    if not math.isfinite(loss):
        raise NonFiniteError(f"{name} is {loss}")
    if not math.isfinite(norm):
        raise NonFiniteError(f"The gradient of {name} is {norm}")


def _check_parameters(agent: Any, optimizer: Optimizer, loss_name: str) -> list[Any]:
    """Raise if an optimiser holds a replaced parameter. Returns the parameters that only the loss module has."""
    if not isinstance(optimizer, Adam | torch.optim.Optimizer):
        raise TypeError(f"The optimiser of {loss_name} is {optimizer!r:.80}; expected one from create_optimizer")
    networks = [child for name, child in agent._modules.items() if child is not None and name not in agent.loss_names]
    parameter_ids = get_parameter_ids([agent, *list_modules(*networks)])
    for adam in {value for value in (optimizer, *vars(agent).values()) if type(value) is Adam}:
        if not parameter_ids.issuperset(map(id, adam.parameters)):
            raise RuntimeError(
                "An optimiser holds a parameter that is not in the agent's networks: it has been replaced, or its "
                "module is no attribute of the agent. Copy weights in with load_state_dict (without assign=True)."
            )
    loss = agent._modules.get(loss_name) if loss_name in agent.loss_names else None
    loss_parameters = (
        [] if loss is None else [parameter for parameter in loss.parameters() if id(parameter) not in parameter_ids]
    )
    if not isinstance(optimizer, Adam) and not {*map(id, loss_parameters)} <= {*map(id, list_parameters(optimizer))}:
        raise ValueError(f"{loss_name} has parameters that its {type(optimizer).__name__} lacks; use add_param_group")
    return loss_parameters
