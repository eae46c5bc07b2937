"""A policy without a critic: what `clone` makes, and what PPO, SAC and TD3 can start from."""

from __future__ import annotations

import copy
import math
import os
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field
from torch import Tensor, nn

from workbench.agents.base import Agent
from workbench.agents.config import (
    AgentConfig,
    Code,
    Device,
)
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.agents.flow import FlowNetwork, flow_matching_loss
from workbench.agents.imitation import Imitator, squash_values
from workbench.core.array_files import ArrayFile, wrap_format_errors, write_arrays
from workbench.core.batch import iterate_leaves, tree_map
from workbench.core.checks import Count, Natural, Widths
from workbench.core.schedules import evaluate_schedule
from workbench.core.space_json import space_from_json, space_to_json
from workbench.core.spaces import get_branches, iterate_leaf_spaces
from workbench.core.state import make_state_keys
from workbench.core.tunable import LearningRate
from workbench.nets.heads import MLPNetwork, leaky_tanh, squash_outputs
from workbench.nets.recurrent import RecurrentInput, create_encoder
from workbench.nets.scaling import find_scalers

if TYPE_CHECKING:
    import pandas as pd

_KIND, _VERSION = "policy", 2
_SAVED_OPTIONS = (
    "hidden",
    "squash",
    "memory_size",
    "sequence_length",
    "stack",
    "max_grad_norm",
    "head",
    "action_chunk",
    "flow_steps",
)
_EXPLAINED_SAMPLE_COUNT = 64


class PolicyConfig(AgentConfig):
    hidden: Widths = (128, 128)
    squash: bool | None = None
    """Pass continuous values through a tanh, as SAC does. By default, if they have bounds."""
    memory_size: Natural = 0
    """Above 0, an LSTM with this many numbers of state, trained on `sequence_length` steps at a time."""
    sequence_length: Count = 32
    head: Literal["mean", "flow"] = "mean"
    """A flow samples continuous actions from the demonstrated distribution, in `flow_steps` Euler steps."""
    flow_steps: Annotated[int, Field(ge=1, le=1000)] = 10
    action_chunk: Annotated[int, Field(ge=1, le=1000)] = 1
    """The consecutive actions that it predicts at once, and then takes without reading the observations."""
    lr: LearningRate = 3e-3
    normalize: bool = True


class Policy(Imitator):
    """Takes any action space: discrete branches, continuous values, or both. `PolicyConfig` has its arguments."""

    state_keys = Imitator.state_keys | make_state_keys("losses")
    capturable = True
    config_class = PolicyConfig
    unsaved = (*Imitator.unsaved, "demos")
    hidden: Widths
    head: str

    def build_networks(self) -> None:
        if self.config.squash and not self.actions.bounded:
            raise ValueError(f"squash needs actions with bounds, but the action space is {self.action_space}")
        self.squash = self.actions.bounded if self.config.squash is None else self.config.squash
        self.losses: list[list[float]] = []
        """What `history` shows."""
        self.demos: Any = None
        """What it was cloned from. They are not saved with it."""
        if self.memory_size and (self.head, self.action_chunk) != ("mean", 1):
            raise ValueError(
                f"head={self.head!r} with action_chunk={self.action_chunk} takes no memory_size; use stack"
            )
        encoder = create_encoder(self.observation_space, self.stack, self.memory_size)
        size = self.action_chunk * self._output_count
        if self.head == "mean":
            self.network: Any = MLPNetwork(encoder, self.hidden, size)
        elif self.actions.branches:
            raise ValueError(
                f"head='flow' needs continuous actions, but the action space is {self.action_space}. The default head "
                "takes the most likely choice, and so does not average over choices."
            )
        else:
            self.network = FlowNetwork(encoder, self.hidden, size, self.config.flow_steps)
            self.bc_loss = flow_matching_loss

    @property
    def acting_memory_size(self) -> int:
        """With chunks, the memory holds the number of pending actions, and then the outputs for each."""
        return 1 + self.action_chunk * self._output_count if self.action_chunk > 1 else self.memory_size

    @property
    def _output_count(self) -> int:
        return sum(self.actions.branches) + self.actions.size

    @property
    def history(self) -> pd.DataFrame:
        """The mean `training` and `validation` loss after so many `updates` of `clone`."""
        import pandas as pd

        return pd.DataFrame(self.losses, columns=["updates", "training", "validation"]).astype({"updates": int})

    @property
    def policy_network(self) -> nn.Module:
        return self.network

    @property
    def squashed_outputs(self) -> int:
        return self.actions.size * self.squash

    def compute_policy_outputs(self, obs: Any) -> Tensor:
        """[B * action_chunk, Σ branches + C]"""
        return squash_outputs(self.network(obs).reshape(-1, self._output_count), self.squashed_outputs, leaky_tanh)

    def greedy(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        """A flow samples with torch's generator, which `evaluate`, `record` and a run seed."""
        if self.action_chunk > 1 and isinstance(obs, RecurrentInput):
            return self.decode_actions(self._pop_pending_outputs(obs), mask)
        return self.decode_actions(self._predict_chunks(obs)[:, 0], mask)

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        return self.greedy(obs, mask)

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        obs = obs.obs if self.action_chunk > 1 and isinstance(obs, RecurrentInput) else obs
        if self.head == "mean":
            return self.explain_policy(self._predict_chunks(obs)[:, 0], mask, 0.0)
        samples = self.sample_values(obs, _EXPLAINED_SAMPLE_COUNT)
        return self.explain_policy(samples.mean(1), mask, samples.std(1))

    def sample_values(self, obs: Any, count: int) -> np.ndarray:
        """[B, count, C] in [-1, 1]: a flow's first actions at observations [B, ...], from fixed noise."""
        repeated = tree_map(lambda leaf: leaf.repeat(count, 0), obs)
        return self._predict_chunks(repeated, torch.Generator().manual_seed(0))[:, 0].reshape(
            -1, count, self.actions.size
        )

    def initialize_agent(self, agent: Agent, network: nn.Module | None) -> Any:
        """Give a new agent this policy's input statistics, fixed from now on, and return a copy of the network.

        `network` is the agent's own setting for that network, which must be None.
        """
        if network is not None:
            raise ValueError("A policy to start from brings its own network, so do not pass network= or actor= too")
        if (self.head, self.action_chunk) != ("mean", 1):
            raise ValueError(
                f"RL cannot start from a policy with head={self.head!r} and action_chunk={self.action_chunk}"
            )
        for name in ("stack", "memory_size"):
            if (actual := getattr(self, name)) != getattr(agent, name):
                raise ValueError(
                    f"The policy has {name}={actual}, but this {type(agent).__name__} has {getattr(agent, name)}"
                )
        for name, bounds in (("observation_space", False), ("action_space", True)):
            if _describe_layout(actual := getattr(self, name), bounds) != _describe_layout(
                expected := getattr(agent, name), bounds
            ):
                raise ValueError(
                    f"The policy has the {name} {actual}, but the env has {expected}. "
                    "Clone with wb.clone(demos, env=env)."
                )
        agent.inputs.copy_statistics(self.inputs, agent.device)
        network = copy.deepcopy(self.network)
        for scaler in find_scalers(network):
            scaler.freeze()
        return network.to(agent.device)

    def outline(self) -> dict[str, Any]:
        """The constructor arguments, as JSON. Of a schedule for `lr`, the first value is kept."""
        options = {name: getattr(self, name) for name in _SAVED_OPTIONS}
        options |= {"normalize": self.normalize, "lr": evaluate_schedule(self.lr, 0)}
        return {"spaces": [space_to_json(self.observation_space), space_to_json(self.action_space)], "options": options}

    @staticmethod
    def from_description(outline: dict[str, Any], max_weight_count: int) -> Policy:
        check_network_size(outline["options"], max_weight_count)
        observation_space, action_space = map(space_from_json, outline["spaces"])
        return Policy(observation_space, action_space, **outline["options"], seed=0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file of arrays and JSON."""
        arrays = {name: tensor.numpy(force=True) for name, tensor in self.state_dict().items()}
        write_arrays(path, _KIND, _VERSION, self.outline() | {"losses": self.losses}, arrays)

    @staticmethod
    def load(path: str | os.PathLike[str], device: Device = "cpu") -> Policy:
        file = ArrayFile(path, _KIND, _VERSION)
        with wrap_format_errors(path, Exception):
            policy = Policy.from_description(file.header, sum(math.prod(file.shape(name)) for name in file.names))
            shapes = {name: tensor.shape for name, tensor in policy.state_dict().items()}
            policy.load_state_dict({name: torch.tensor(file.read(name)).view(shapes[name]) for name in file.names})
            policy.losses = file.header["losses"]
        return policy.to(device)

    def __repr__(self) -> str:
        defaults = {"memory_size": 0, "head": "mean", "action_chunk": 1}
        options = [f"{name}={getattr(self, name)!r}, " for name in defaults if getattr(self, name) != defaults[name]]
        return f"Policy(hidden={self.hidden}, {''.join(options)}actions={self.action_space})"

    def _predict_chunks(self, obs: Any, generator: torch.Generator | None = None) -> np.ndarray:
        """[B, action_chunk, Σ branches + C]"""
        shape = (-1, self.action_chunk, self._output_count)
        if self.head == "mean":
            return squash_values(self.run_inference(self.network, obs).reshape(shape), self.squashed_outputs)
        noise = torch.randn(len(next(iterate_leaves(obs))[1]), math.prod(shape[1:]), generator=generator)
        values = self.run_inference(self.network, obs, noise.numpy()).reshape(shape)
        return values.clip(-1, 1) if self.actions.bounded else values

    def _pop_pending_outputs(self, obs: RecurrentInput) -> np.ndarray:
        """[B, Σ branches + C]. An env without pending actions, as at an episode's start, first gets a new chunk."""
        counts, pending = obs.memory[:, :1], obs.memory[:, 1:]
        if not counts.all():
            pending = np.where(counts, pending, self._predict_chunks(obs.obs).reshape(pending.shape))
        if obs.after is not None:
            obs.after[...] = np.hstack(((counts - 1) % self.action_chunk, np.roll(pending, -self._output_count, 1)))
        return pending[:, : self._output_count]


PolicySetting = Annotated[Policy | None, Code.OTHER]


def check_network_size(options: dict[str, Any], max_weight_count: int) -> None:
    """Refuse the options from a file that could not hold such a network, before it is built."""
    stack = options.get("stack", 1)
    layers = sum(
        a * b
        for a, b in pairwise([stack, *options["hidden"], options.get("latent_size", options.get("action_chunk", 0))])
    )
    if layers * options.get("critics", 1) + options.get("memory_size", 0) ** 2 > 1 + max_weight_count + stack:
        raise ValueError(f"it declares a larger network than it holds: hidden={options['hidden']}")


def _describe_layout(space: spaces.Space[Any], bounds: bool) -> list[Any]:
    """All of a space that a network's weights depend on."""

    def describe_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, spaces.Box):
            return isinstance(leaf, spaces.MultiBinary), get_branches(leaf)
        return (leaf.low.tolist(), leaf.high.tolist()) if bounds else leaf.dtype == np.uint8 and leaf.high.max()

    return [(path, leaf.shape, describe_leaf(leaf)) for path, leaf in iterate_leaf_spaces(space)]
