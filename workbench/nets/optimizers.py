"""Gradient steps and target networks."""

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from workbench.core.checks import NonNegative, Positive
from workbench.core.schedules import Schedule
from workbench.core.state import check_keys
from workbench.nets.layout import check_storage_size, has_repeated_elements

_MAX_GRADIENT_COUNT = 4
_Beta = Annotated[float, Field(ge=0, lt=1)]
OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True)
class AdamConfig:
    """The arguments of `torch.optim.Adam`, for the fused implementation. `weight_decay` is an L2 penalty."""

    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0


class Gradient(NamedTuple):
    """The memory that holds the latest gradient of some of the parameters."""

    flat: Tensor
    increments: Tensor
    """[P]: 1 for each parameter that has a gradient, else 0."""
    fused: tuple[list[Tensor], ...]
    """The parameters that the fused kernel can take, their parts of `flat`, their two moments and step counts."""
    unfused: list[tuple[Tensor, ...]]
    """The same five tensors for each other parameter."""


class Adam:
    """Adam (Kingma and Ba 2015), with the steps of `torch.optim.Adam`. A parameter that changes shape starts anew.

    It calls torch's fused kernel directly: on small networks `torch.optim` spends four times as long in Python.
    """

    guarded_by_identity = ("_means", "_squares", "_counts", "_step_scalars", "_gradients")

    def __init__(self, parameters: Iterable[nn.Parameter], config: AdamConfig = AdamConfig()) -> None:  # noqa: B008
        self.parameters = list(dict.fromkeys(parameters))
        self.betas, self.eps, self.weight_decay = config.betas, config.eps, config.weight_decay
        self.lr: float | Schedule | None = None
        """A rate or a schedule of its own, which an agent uses in place of its `lr`."""
        self._loss_parameters: list[nn.Parameter] = []
        # The state of `parameters`, followed by that of `_loss_parameters`.
        self._means = [_create_moment(parameter) for parameter in self.parameters]
        self._squares = [_create_moment(parameter) for parameter in self.parameters]
        self._counts, self._step_scalars = (
            torch.zeros(len(self.parameters), dtype=torch.float32),
            np.zeros(2, np.float32),
        )
        self._gradients: dict[tuple[Any, ...], Gradient] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_gradients": {}}  # pickle would part the views from their memory

    def state_dict(self) -> dict[str, Any]:
        self._match_state_to_parameters()
        means, squares = ([moment.clone() for moment in moments] for moments in (self._means, self._squares))
        settings = {"lr": self.lr, "eps": self.eps, "betas": self.betas, "weight_decay": self.weight_decay}
        return {"means": means, "squares": squares, "count": self._counts.tolist(), **settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_keys(state, ("means", "squares", "count", "lr", "eps", "betas", "weight_decay"), type(self).__name__)
        shapes, square_shapes = ([list(moment.shape) for moment in state[name]] for name in ("means", "squares"))
        expected = [list(parameter.shape) for parameter in self.parameters]
        if shapes != square_shapes or shapes[: len(expected)] != expected:
            raise ValueError(f"it is for parameters of other shapes: {shapes}, expected {expected}")
        self._counts = torch.tensor(state["count"], dtype=torch.float32).reshape(len(shapes))
        self._means, self._squares = (
            [moment.clone(memory_format=torch.contiguous_format) for moment in state[name]]
            for name in ("means", "squares")
        )
        self._gradients, self.lr, self.eps = {}, state["lr"], state["eps"]
        self.betas, self.weight_decay = state["betas"], state["weight_decay"]

    def set_loss_parameters(self, parameters: list[nn.Parameter]) -> None:
        """Also train `parameters`, in place of the previous ones. The first such list takes any loaded state."""
        if list(map(id, parameters)) == list(map(id, self._loss_parameters)):
            return
        if self._loss_parameters:
            kept_count = len(self.parameters)
            self._means, self._squares = self._means[:kept_count], self._squares[:kept_count]
            self._counts = self._counts[:kept_count].clone()
        self._loss_parameters, self._gradients = parameters, {}

    def gradient(self, loss: Tensor, setup: Callable[[], AbstractContextManager[Any]] = nullcontext) -> Gradient:
        """Differentiate `loss`, leaving `.grad` and all other parameters alone. State is allocated inside `setup()`."""
        parameters = self.parameters + self._loss_parameters
        trained = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
        parts = torch.autograd.grad(loss, [parameters[i] for i in trained], allow_unused=True) if trained else ()
        active = [index for index, part in zip(trained, parts, strict=True) if part is not None]
        if not active:
            raise ValueError("The loss does not depend on the network that it is meant to train")
        layouts = [
            (id(parameter), parameter.shape, parameter.stride(), parameter.dtype, parameter.data_ptr())
            for parameter in parameters
        ]
        key = (*layouts, *active)
        if (gradient := self._gradients.get(key)) is None:
            with setup():
                self._match_state_to_parameters()
                if len(self._gradients) >= _MAX_GRADIENT_COUNT:
                    self._gradients.clear()
                gradient = self._gradients[key] = self._create_gradient(parameters, active, loss.device)
        torch.cat([part.reshape(-1) for part in parts if part is not None], out=gradient.flat)
        return gradient

    def prepare(self, lr: float, divisor: float = 1.0) -> None:
        """Set the next step's rate and what its gradient is divided by. Call it as a host callback."""
        self._step_scalars[0], self._step_scalars[1] = lr, divisor

    def step(self, gradient: Gradient, divisor: Tensor | None = None, skip: Tensor | None = None) -> None:
        """`divisor` [] takes the place of the prepared one. Nothing changes if the float `skip` [] is 1 and not 0."""
        lr, prepared_divisor = torch.from_numpy(self._step_scalars).to(gradient.flat.device).unbind()
        divisor = prepared_divisor if divisor is None else divisor
        beta1, beta2 = self.betas
        options = {
            "beta1": beta1,
            "beta2": beta2,
            "weight_decay": self.weight_decay,
            "amsgrad": False,
            "maximize": False,
            "found_inf": skip,
        }
        with torch.no_grad():
            self._counts.add_(gradient.increments if skip is None else gradient.increments * (1 - skip))
            if gradient.fused:
                *tensors, counts = gradient.fused
                torch._fused_adam_(*tensors, [], counts, lr=lr, eps=self.eps, grad_scale=divisor, **options)  # type: ignore[call-overload]
            for parameter, part, mean, square, count in gradient.unfused:
                backups = [] if skip is None else [(x, x.clone(), skip == 1) for x in (parameter, mean, square)]
                part = (part / divisor).to(parameter.dtype)
                if self.weight_decay:
                    part = part + self.weight_decay * parameter
                mean.lerp_(part, 1 - beta1)
                square.mul_(beta2).addcmul_(part, part, value=1 - beta2)
                first_bias, second_bias = (-(count * math.log(beta or 1e-30)).expm1() for beta in self.betas)
                parameter.sub_(lr / first_bias * mean / (square.sqrt() / second_bias.sqrt() + self.eps))
                for tensor, backup, is_skipped in backups:
                    tensor.copy_(backup.where(is_skipped, tensor))

    def _match_state_to_parameters(self) -> None:
        """Give each parameter contiguous moments of its shape, dtype and device."""
        parameters, old_moments = self.parameters + self._loss_parameters, (*self._means, *self._squares)
        means, squares, reset = list(self._means), list(self._squares), []
        for index, parameter in enumerate(parameters):
            if index >= len(means) or means[index].shape != parameter.shape:
                means[index : index + 1], squares[index : index + 1] = ([_create_moment(parameter)] for _ in range(2))
                reset.append(index)
            elif (means[index].dtype, means[index].device) != (parameter.dtype, parameter.device):
                means[index], squares[index] = (moments[index].to(parameter) for moments in (means, squares))
        device = parameters[0].device if parameters else self._counts.device
        if list(map(id, (*means, *squares))) != list(map(id, old_moments)) or self._counts.device != device:
            counts = nn.functional.pad(self._counts, (0, len(means) - len(self._counts))).to(device)
            counts[reset] = 0
            self._means, self._squares, self._counts, self._gradients = means, squares, counts, {}

    def _create_gradient(self, parameters: list[nn.Parameter], active: list[int], device: torch.device) -> Gradient:
        sizes = [parameters[index].numel() for index in active]
        dtype = reduce(torch.promote_types, (parameters[index].dtype for index in active), torch.float32)
        flat = torch.empty(sum(sizes), dtype=dtype, device=device)
        fused: list[tuple[Tensor, ...]] = []
        unfused: list[tuple[Tensor, ...]] = []
        for index, part in zip(active, flat.split(sizes), strict=True):
            parameter = parameters[index]
            check_storage_size(parameter)
            if has_repeated_elements(parameter) or not parameter.is_floating_point():
                raise RuntimeError(
                    f"Adam needs real parameters whose elements do not share memory, but one has {parameter.dtype}, "
                    f"shape {list(parameter.shape)} and strides {parameter.stride()}. Clone an expanded tensor."
                )
            tensors = parameter, part.view_as(parameter), self._means[index], self._squares[index], self._counts[index]
            # The fused kernel ignores strides and assumes one dtype and device.
            is_plain = parameter.is_contiguous() and parameter.dtype is dtype is torch.float32
            is_fusable = is_plain and parameter.device == device and device.type in ("cpu", "cuda")
            (fused if is_fusable else unfused).append(tensors)
        increments = torch.from_numpy(np.bincount(active, minlength=len(self._counts)).astype(np.float32)).to(device)
        return Gradient(flat, increments, tuple(map(list, zip(*fused, strict=True))), unfused)


Optimizer = Adam | torch.optim.Optimizer


def list_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _create_moment(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter, memory_format=torch.contiguous_format)


class Target(nn.Module):
    """A frozen copy of a network that trails it, batch-norm statistics included. Always in evaluation mode."""

    capturable = True

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(online).requires_grad_(False).eval()
        self._online = (online,)  # in a tuple, so that it is not a child
        self._weights: Any = (list(self.network.parameters()), list(online.parameters()))

    def forward(self, *inputs: object) -> Tensor:
        return self._modules["network"](*inputs)  # type: ignore[misc]

    def update_weights(self, tau: float | Tensor) -> None:
        """θ' ← θ' + τ (θ - θ'). Buffers are copied."""
        (targets, online), modules = self._weights, list_modules(self)
        is_target_unchanged = get_parameter_ids(modules) == set(map(id, targets))
        if not (is_target_unchanged and get_parameter_ids(list_modules(*self._online)).issuperset(map(id, online))):
            targets, online = self._weights = self._pair_by_name("named_parameters")
        for target, source in zip(targets, online, strict=True):
            if target.shape != source.shape or target.dtype is not source.dtype:
                raise RuntimeError(
                    f"The target network has a parameter of {target.dtype} {list(target.shape)} where the online "
                    f"network has {source.dtype} {list(source.shape)}. Make the same change to both."
                )
        with torch.no_grad():
            if targets:
                torch._foreach_lerp_(targets, online, [tau] * len(online) if isinstance(tau, Tensor) else tau)
            if any(module._buffers for module in modules):
                for target, source in zip(*self._pair_by_name("named_buffers"), strict=True):
                    target.copy_(source)

    def train(self, mode: bool = True) -> "Target":
        return super().train(False)

    def _pair_by_name(self, method: str) -> tuple[list[Tensor], list[Tensor]]:
        targets = dict(getattr(self.network, method)())
        sources = dict(getattr(self._online[0], method)(remove_duplicate=False))
        if missing := targets.keys() - sources.keys():
            raise RuntimeError(f"The target network has {min(missing)}, and the online network does not")
        return list(targets.values()), [sources[name] for name in targets]


def list_modules(*roots: nn.Module) -> list[nn.Module]:
    """`roots` and their descendants, with repeats, in a fraction of the time that `Module.modules` takes."""
    modules = list(roots)
    for module in modules:
        if children := module._modules:
            modules += [child for child in children.values() if child is not None]
    return modules


def get_parameter_ids(modules: Iterable[nn.Module]) -> set[int]:
    return {id(parameter) for module in modules for parameter in module._parameters.values() if parameter is not None}
