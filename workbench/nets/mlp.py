"""A multilayer perceptron with little overhead: at these sizes, overhead is most of the time."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, layer_norm, pad

from workbench.core.state import make_state_keys

_ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_, "elu": elu}


class MLP(nn.Module):
    """[B, inputs] to [B, outputs]; with `members` = E, that many separate networks at once, giving [E, B, outputs].

    Weights are `weight0`, `bias0`, ... and are stored as [inputs, outputs], which saves a transpose. They start
    as `nn.Linear`'s do or, given an `output_gain`, orthogonal with that gain on the last layer. With `layer_norm`,
    each hidden layer is normalised before its activation, without a learned scale or shift.
    """

    state_keys = make_state_keys("activation")
    capturable = True
    ignores_training_mode = True

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        *,
        activation: Literal["relu", "tanh", "elu"] = "relu",
        members: int | None = None,
        output_gain: float | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.sizes, self.members = (inputs, *hidden, outputs), members
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, not {activation!r}")
        self.activation, self._has_layer_norm = activation, layer_norm
        self._names = [(f"weight{layer}", f"bias{layer}") for layer in range(len(hidden) + 1)]
        self._output_gain, self._has_zero_output = output_gain, False
        for name, value in self._draw_parameters():
            self.register_parameter(name, nn.Parameter(value.clone()))

    def reset_parameters(self) -> None:
        """Draw the weights anew, in place and from the distribution that they started with."""
        with torch.no_grad():
            for name, value in self._draw_parameters():
                self.get_parameter(name).copy_(value)
        if self._has_zero_output:
            self.zero_output_layer()

    def zero_output_layer(self) -> None:
        """Set the last layer to zero, now and at each `reset_parameters`."""
        self._has_zero_output = True
        for name in self._names[-1]:
            nn.init.zeros_(self.get_parameter(name))

    def _draw_parameters(self) -> Iterator[tuple[str, Tensor]]:
        members, last_layer = self.members, len(self._names) - 1
        for layer, (fan_in, fan_out) in enumerate(pairwise(self.sizes)):
            weight = torch.empty(members or 1, fan_in, fan_out).uniform_(-1, 1) / math.sqrt(fan_in)
            bias = torch.empty(members or 1, 1, fan_out).uniform_(-1, 1) / math.sqrt(fan_in)
            if self._output_gain is not None:
                for matrix in weight:
                    nn.init.orthogonal_(matrix, self._output_gain if layer == last_layer else math.sqrt(2))
                bias.zero_()
            yield from zip(self._names[layer], (weight, bias) if members else (weight[0], bias[0, 0]), strict=True)

    def forward(self, x: Tensor) -> Tensor:
        parameters: Any = self._parameters
        affine = torch.baddbmm if self.members else torch.addmm
        if self.members:
            x = x.expand(self.members, -1, -1)
        for weight, bias in self._names[:-1]:
            x = affine(parameters[bias], x, parameters[weight])
            x = _ACTIVATIONS[self.activation](layer_norm(x, x.shape[-1:]) if self._has_layer_norm else x)
        weight, bias = self._names[-1]
        if torch.is_autocast_enabled(x.device.type):  # values near 100 would be rounded to halves
            with torch.autocast(x.device.type, enabled=False):
                return affine(parameters[bias], x.float(), parameters[weight])
        return affine(parameters[bias], x, parameters[weight])

    def add_outputs(self, count: int, value: float) -> None:
        """Append outputs that start at a constant."""
        for name, start in zip(self._names[-1], (0, value), strict=True):
            self.register_parameter(name, nn.Parameter(pad(self.get_parameter(name).detach(), (0, count), value=start)))
        self.sizes = (*self.sizes[:-1], self.sizes[-1] + count)

    def extra_repr(self) -> str:
        return " -> ".join(map(str, self.sizes)) + (f", members={self.members}" if self.members else "")
