"""The base class of all agents. Built-in algorithms use nothing of it that a user's subclass cannot."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from workbench.agents.batches import add_advantages, convert_batch
from workbench.agents.computing import ComputingModule
from workbench.agents.config import Metrics
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.agents.recall import PolicyState
from workbench.agents.torch_optimizers import (
    apply_settings_around,
    control_optimizers,
    link_learning_rate,
)
from workbench.agents.training_state import copy_training_state, load_training_state
from workbench.core.batch import Batch, tree_map
from workbench.core.checks import NonFiniteError, find_non_finite_field
from workbench.core.spaces import (
    clip_members,
    create_placeholder,
    flatten_mask,
    has_observation_mask,
    split_members,
    stack_members,
)
from workbench.core.state import make_state_keys
from workbench.nets.actions import ActionLayout
from workbench.nets.inputs import Inputs
from workbench.nets.optimizers import Adam, AdamConfig, Optimizer, Target
from workbench.nets.recurrent import RecurrentEncoder, RecurrentInput
from workbench.nets.seeding import seed_torch

_OBSERVE_EVERY, _OBSERVE_RANGES_EVERY = 8, 256


class Agent(ComputingModule):
    """A policy and the way it learns. A subclass provides `build_networks`, `greedy`, `explore` and `train_step`.

    The keyword arguments are the fields of `config_class`. Each becomes an attribute that holds the setting as it
    was given, and `self.config` holds their present values, with schedules evaluated.
    """

    state_keys = make_state_keys(
        "observation_space", "action_space", "rng", "env_step", "updates", "tape", "learner_batch_size"
    )
    capturable = False
    """True in a class's own body lets its computations be replayed without `compile=True`. It is not inherited."""
    is_on_policy: ClassVar[bool | None] = None
    """If it is set, a learner of the other kind refuses the agent."""
    unsaved: tuple[str, ...] = (
        "dispatcher",
        "config",
        "_scheduled_names",
        "_has_torch_optimizer",
        "_network_names",
        "_recall",
        "_support",
        "_is_built",
    )
    """The attributes that a checkpoint leaves out."""
    memory_size, sequence_length = 0, 1
    """Of a recurrent agent, which acts on `RecurrentInput` observations."""
    stack, normalize = 1, False
    learner_batch_size = 64
    """The learner keeps it up to date."""
    _network_names: frozenset[str] = frozenset()
    """The children that were built or registered, whose training mode the agent controls."""

    def __init__(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], **settings: Any) -> None:
        for name, space in {"observation_space": observation_space, "action_space": action_space}.items():
            if not isinstance(space, spaces.Space):
                raise ValueError(f"{name}={space!r:.80}: expected a gymnasium.Space")
        super().__init__(settings)
        self.observation_space, self.action_space = observation_space, action_space
        self._recall: PolicyState | None = None
        self.actions = ActionLayout(action_space)
        self.inputs = Inputs(observation_space, self.normalize).to(self.device)
        with seed_torch(int(self.rng.integers(2**63))):
            self.build_networks()
        self.to(self.device)
        self._is_built, self._network_names = True, frozenset(self._modules)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "update" in vars(cls) and cls.train_step is Agent.train_step:
            cls.update = apply_settings_around(cls.update)  # type: ignore[method-assign]

    # What a subclass provides

    def build_networks(self) -> None:
        """Create the networks, targets and optimisers as attributes. torch's generator is seeded meanwhile."""

    def greedy(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        """The best actions [B, ...] for observations [B, ...], among those that `mask` [B, A] allows."""
        raise NotImplementedError(f"{type(self).__name__} must define greedy(obs, mask)")

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        """Like `greedy`, with the algorithm's exploration. Continuous actions are not yet clipped."""
        raise NotImplementedError(f"{type(self).__name__} must define explore(obs, mask)")

    def train_step(self, batch: Batch) -> Metrics:
        """Learn from the tensors that `prepare_batch` made, and return metrics. `td_error` [B] gives priorities."""
        raise NotImplementedError(f"{type(self).__name__} must define train_step(batch)")

    # What a subclass may override

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        """Q-values, action probabilities or the like at observations [B, ...], for the episode player."""
        return []

    def predict_value(self, obs: Any) -> np.ndarray | None:
        """[B]: the expected discounted return at observations [B, ...], or None for an agent without a critic."""
        return None

    def prepare_batch(self, batch: Mapping[str, Any]) -> Batch:
        """A sample as tensors on the agent's device, with observations and actions in the networks' terms."""
        return convert_batch(batch, self.inputs, self.actions, self.device)

    def prepare(self, rollout: Batch, successor: np.ndarray, gae_lambda: float) -> Any:
        """For an on-policy learner: a rollout [N, ...] with its `value`, `advantage` and `returns` [N].

        `successor` [N] is the row of each step's successor in its episode, or -1.
        """
        return add_advantages(rollout, successor, gae_lambda, self.predict_value)

    def select_train_step(self) -> Callable[[Batch], Metrics]:
        """The method for the next update. Choosing here, not with an `if` inside it, lets each one be compiled."""
        return self.train_step

    def update(self, batch: Any) -> Metrics:
        """Take one `train_step` on a sample of NumPy arrays, and return the metrics as numbers."""
        self.observe_batch(batch)
        return self.run_train_step(self.select_train_step(), batch)

    # Acting in the env's terms

    @property
    def acting_memory_size(self) -> int:
        """The numbers that each env carries from step to step in a `RecurrentInput`. They start an episode at 0."""
        return self.memory_size

    def act(self, obs: Any, action_mask: Any = None, *, first: bool = False) -> Any:
        """The greedy action for one observation (with `stack` > 1, a sequence of that many), in the env's terms.

        A recurrent agent remembers the observations before, so pass `first=True` when an episode begins.
        """
        if self.stack == 1:
            batch = stack_members(self.observation_space, [obs])
        elif len(obs) == self.stack:
            batch = tree_map(lambda frames: frames[None], stack_members(self.observation_space, list(obs)))
        else:
            raise ValueError(f"This agent acts on its last {self.stack} observations; run.act keeps them for you")
        if self.acting_memory_size:
            recall = self.__dict__["_recall"] = self._recall or PolicyState(1, self.acting_memory_size)
            batch = recall.push(batch, [0] if first else [])
        return self.act_on_batch(batch, action_mask)

    def act_on_batch(self, obs: Any, action_mask: Any = None) -> Any:
        """`act` for an observation that is already arrays [1, ...]."""
        frames = obs.obs if isinstance(obs, RecurrentInput) else obs
        if field := find_non_finite_field(frames, "obs"):
            raise NonFiniteError(f"{field} is not finite")
        masks = [] if action_mask is None else [action_mask]
        if has_observation_mask(self.observation_space, self.action_space):
            masks.append(tree_map(lambda leaf: leaf[0, -1] if self.stack > 1 else leaf[0], frames["action_mask"]))
        mask = (
            np.all([flatten_mask(self.action_space, field_name) for field_name in masks], axis=0)[None]
            if masks
            else None
        )
        action = self.greedy(obs, mask)
        return split_members(self.action_space, clip_members(self.action_space, action))[0]

    def random_actions(self, count: int, mask: np.ndarray | None = None) -> Any:
        return self.actions.random(count, self.rng, mask)

    # Saving

    def training_state_dict(self) -> dict[str, Any]:
        """A copy of `state_dict`, the optimisers' state, the settings, the generator and the counters."""
        return copy_training_state(self)

    def load_training_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `ValueError`, and changes nothing, if a key is missing or unexpected or a shape differs."""
        load_training_state(self, state)

    # Building

    def register_network(self, name: str, network: nn.Module, shapes: Sequence[Any], *more_inputs: Tensor) -> Any:
        """Set the attribute `name`, after checking that `network` gives one of `shapes` for 3 observations."""
        network.to(self.device).eval()
        obs = create_placeholder(self.observation_space, (3,) if self.stack == 1 else (3, self.stack))
        memories = [module.memory_size for module in network.modules() if isinstance(module, RecurrentEncoder)]
        if memories != [self.memory_size] * bool(self.memory_size):
            raise ValueError(
                f"The agent has memory_size={self.memory_size}, but the RecurrentEncoders in {name} have {memories}"
            )
        if self.memory_size:
            obs = RecurrentInput(obs, np.zeros((3, self.memory_size), np.float32))
        with torch.no_grad():
            actual = tree_map(lambda out: list(out.shape), network(self.inputs(obs, self.device), *more_inputs))
        if actual not in shapes:
            raise ValueError(f"For a batch of 3, {name} must return shape {shapes[0]}, but it returned {actual}")
        setattr(self, name, network)
        self._network_names |= {name}
        return network

    def create_target(self, network: nn.Module) -> Target:
        """A frozen copy of `network` in evaluation mode. `target.update_weights(tau)` moves it towards `network`."""
        return Target(network.to(self.device))

    def create_optimizer(self, *sources: nn.Module | nn.Parameter | Iterable[nn.Parameter]) -> Optimizer:
        """The optimiser that the setting `optimizer` describes, for these modules and parameters."""
        parameters: list[Any] = []
        for source in sources:
            if isinstance(source, nn.Module):
                source = source.to(self.device).parameters()
            parameters += [source] if isinstance(source, Tensor) else source
        if isinstance(setting := self.config.optimizer, AdamConfig):
            return Adam(parameters, setting)
        if not isinstance(optimizer := setting(parameters), torch.optim.Optimizer):
            raise TypeError(f"optimizer={setting!r} returned {optimizer!r:.80}; expected a torch.optim.Optimizer")
        link_learning_rate(optimizer, is_linked := "lr" in self.config.model_fields_set)
        if not is_linked:
            vars(self)["lr"] = vars(self.config)["lr"] = float(optimizer.param_groups[0]["lr"])
        return optimizer

    # Updating

    def observe_batch(self, batch: Mapping[str, Any]) -> None:
        """Feed the input statistics and scales from some of the sampled batches."""
        if self.normalize and self.updates % _OBSERVE_EVERY == 0:
            self.inputs.update_statistics(batch["obs"], self.device)
        if self.updates % (_OBSERVE_EVERY if self.updates < _OBSERVE_RANGES_EVERY else _OBSERVE_RANGES_EVERY) == 0:
            self.inputs.observe_ranges(batch["obs"], self)

    def run_train_step(self, step: Callable[[Batch], Metrics], batch: Any) -> Metrics:
        """Count one update, which is `step(self.prepare_batch(batch))`."""

        def train(batch: Any) -> Metrics:
            return step(self.prepare_batch(batch))

        with control_optimizers(self) if self._has_torch_optimizer else nullcontext():
            metrics = self.execute_update(train, batch, step.__name__)
        self.__dict__["updates"] += 1
        return metrics

    def invalidate_caches(self) -> None:
        """Invalidate captured programs and derived state after direct attribute writes."""
        self.dispatcher.invalidate()
        vars(self)["_recall"] = None
        for name in self.config_class.model_fields.keys() & vars(self).keys():
            self._refresh_config(name)


def make_action_space_error(
    algorithm: str, space: spaces.Space[Any], actions: ActionLayout, needs_discrete: bool = False
) -> ValueError:
    """The error for an action space that an algorithm cannot serve, naming those that can."""
    if actions.branches:
        others = "DQN or PPO" if len(actions.branches) == 1 and not actions.size else "PPO"
    else:
        others = "SAC, TD3 or PPO" if actions.bounded else "PPO, or give the space bounds"
    needs = "one discrete choice" if needs_discrete else "continuous actions with bounds"
    return ValueError(f"{algorithm} needs {needs}, but the action space is {space}. Use {others}.")
