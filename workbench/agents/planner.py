"""What the agents that search share: acting on a search, and keeping its result as a target."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from gymnasium import spaces

from workbench.agents.base import Agent
from workbench.agents.config import (
    BaseAgentConfig,
    Loss,
    Metrics,
)
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.core.batch import Batch, format_path, tree_map, unflatten_leaves
from workbench.core.checks import Count
from workbench.core.spaces import get_at_path, iterate_leaf_spaces
from workbench.core.state import make_state_keys
from workbench.core.support import Support, as_array
from workbench.core.tunable import Discount, Tunable, TunableFraction
from workbench.envs.games import Game, Rules
from workbench.execution.dispatcher import ExecutionMode
from workbench.nets.inputs import as_tensor
from workbench.search import PUCT, Gumbel, Root, SearchResult, Subtree, mcts
from workbench.search.model import StepFunction

RuleSetting = Literal["puct", "gumbel"] | PUCT | Gumbel
_RULES: dict[str, Any] = {"puct": PUCT(noise_fraction=0.25), "gumbel": Gumbel()}


class PlannerConfig(BaseAgentConfig):
    gamma: Discount = 0.99
    """Search and targets must agree on it, so the learner's `gamma` is this."""
    simulations: Annotated[Count, Tunable(1, 200, log=True)] = 16
    rule: RuleSetting = "puct"
    """Either "puct" with root noise, "gumbel", or a `PUCT` or `Gumbel` of your own."""
    search_temperature: TunableFraction = 1.0
    """For the actions that are collected under PUCT."""


class Planner(Agent):
    """Subclasses provide `model`, `value` and `update`. They are trained by a `SequenceLearner`."""

    state_keys = Agent.state_keys | make_state_keys("rules", "policy_info")
    config_class: ClassVar[type[BaseAgentConfig]] = PlannerConfig
    is_on_policy = False
    unroll = 0
    """The steps of each training sequence that follow its first."""
    rules: Any
    gamma: Any
    simulations: int
    rule: RuleSetting
    loss: Loss

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        game: Game | Rules | None = None,
        **settings: Any,
    ) -> None:
        vars(self)["rules"] = None if game is None else Rules.of(game)  # `build_networks` needs them
        super().__init__(observation_space, action_space, **settings)
        self.policy_info: dict[str, np.ndarray] = {}
        """The targets [B, ...] from the latest `explore`, for the collector to store with the steps."""

    @classmethod
    def from_spaces(cls, *spaces: spaces.Space[Any], game: Rules | None, **settings: Any) -> Planner:
        """How a `SearchPipeline` constructs it. `game` is None for an env."""
        return cls(*spaces, game=game, **settings)

    @property
    def discount(self) -> float:
        """The present γ."""
        return self.config.gamma

    @property
    def players(self) -> int:
        return 1 if self.rules is None else self.rules.game.players

    @property
    def edge_discount(self) -> float:
        """γ, negated for two players who alternate."""
        return self.discount if self.players == 1 else -self.discount

    @property
    def can_solve(self) -> bool:
        """Whether a search without exploration backs up proofs."""
        return False

    @property
    def support(self) -> Support | None:
        return None

    def model(self, obs: Any, mask: np.ndarray | None, seed: Any) -> tuple[Root, StepFunction]:
        """What `mcts` needs to search from observations [B, ...]."""
        raise NotImplementedError

    def value(self, obs: Any) -> np.ndarray:
        """[B]: the network's estimate, without a search."""
        raise NotImplementedError

    def search(
        self,
        obs: Any,
        mask: np.ndarray | None = None,
        *,
        explore: bool = False,
        simulations: int | None = None,
        tree: Subtree | None = None,
    ) -> SearchResult:
        """Search from observations [B, ...]. Unless it is to `explore`, there is no noise and nothing is drawn.

        `tree` is a kept subtree, which needs an exact model such as AlphaZero's.
        """
        rule = _RULES[self.rule] if isinstance(self.rule, str) else self.rule
        if not explore:
            rule = dataclasses.replace(rule, **{"scale" if isinstance(rule, Gumbel) else "noise_fraction": 0})
        obs = self._copy_observations(obs)
        if mask is None and self.rules is not None:
            mask = self.rules.legal(self.rules.boards(obs))
        seed, temperature = (self.rng, self.get_value("search_temperature")) if explore else (0, 0.0)
        options = {"simulations": self.simulations if simulations is None else simulations, "rule": rule}
        options |= {"tree": tree, "solve": self.can_solve and not explore}
        return self._search(
            obs, None if mask is None else np.array(mask, bool), seed=seed, temperature=temperature, **options
        )

    def _search(self, obs: Any, mask: np.ndarray | None, *, seed: Any, **options: Any) -> SearchResult:
        with self.dispatcher.assume_unchanged():  # checking the guards costs as much as a small network
            result = mcts(*self.model(obs, mask, seed), support=self.support, seed=seed, **options)
        # From the observations, because training gives an old latent another meaning.
        result.again = partial(self._search, obs, mask, seed=seed if isinstance(seed, int) else 0, **options)
        return result

    def _copy_observations(self, obs: Any) -> Any:
        """A copy of observations [B, ...]."""
        pairs, stack = [], (self.stack,) * (self.stack > 1)
        for path, leaf in iterate_leaf_spaces(self.observation_space):
            array, shape = np.array(as_array(get_at_path(obs, path))), (*stack, *leaf.shape)
            if not array.ndim or array.shape[1:] != shape:
                name = format_path(("obs", *path))
                raise ValueError(
                    f"search takes a batch: {name} must have shape {['B', *shape]}, not {list(array.shape)}"
                )
            pairs.append((path, array))
        return unflatten_leaves(pairs)

    def targets(self, result: SearchResult) -> dict[str, np.ndarray]:
        """What is kept of a search, in the buffer's info."""
        targets = {"search_policy": result.policy, "search_value": result.value}
        if self.actions.size:
            targets["search_actions"] = result.sampled_actions  # type: ignore[assignment]
        elif result.sampled_actions is not None:
            policy = targets["search_policy"] = np.zeros((len(result.value), *self.actions.branches), np.float32)
            np.add.at(policy, (np.arange(len(policy))[:, None], result.sampled_actions), result.policy)
        return targets

    def greedy(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        return self.decode_result(self.search(obs, mask))

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        result = self.search(obs, mask, explore=True)
        self.policy_info.update(self.targets(result))
        return self.decode_result(result)

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        return self.readings(self.search(obs, mask))

    def readings(self, result: SearchResult) -> list[PolicyDiagnostic]:
        value = PolicyDiagnostic("search value", ["value"], result.value[:, None])
        if self.actions.size:
            centre, half = self.actions.centre, self.actions.half_range
            sample_range = np.quantile(result.sampled_actions, [0, 1], axis=1) * half + centre  # type: ignore[arg-type]
            chosen, limits = result.action * half + centre, (centre - half, centre + half)
            return [
                PolicyDiagnostic(
                    "action, among those drawn", self.actions.names, chosen, np.moveaxis(sample_range, 0, 2), limits
                ),
                value,
            ]
        policy = self.targets(result)["search_policy"]
        labels = [str(self.actions.starts[0] + index) for index in range(policy.shape[1])]
        return [PolicyDiagnostic("search policy", labels, policy, limits=(0, 1)), value]

    def decode_result(self, result: SearchResult) -> Any:
        return self.actions.decode_actions(
            *((None, result.action) if self.actions.size else (result.action[:, None], None))
        )

    def compute_value_targets(self, batch: Batch) -> tuple[np.ndarray, Metrics]:
        """z = Σ γⁱ rᵢ + γⁿ v(sₙ) [B, T] from `batch.n_step` and, for priorities, the first steps' `td_error` z - v."""
        n_step = batch.n_step
        values = self.value(tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), n_step.next_obs))
        targets = n_step.reward + n_step.discount * values.reshape(n_step.reward.shape)
        if "weight" not in batch:
            return targets, {}
        return targets, {"td_error": targets[:, 0] - self.value(tree_map(lambda leaf: leaf[:, 0], batch.obs))}

    def get_search_policy(self, batch: Batch) -> np.ndarray:
        """[B, T, A or S], which is zero for a step that has not been searched from."""
        if "search_policy" in batch.get("info", ()):
            return batch.info.search_policy
        return np.zeros((*batch.reward.shape, *(self.actions.branches or [1])), np.float32)

    def get_sample_weights(self, batch: Batch) -> np.ndarray:
        return batch.weight if "weight" in batch else np.ones(len(batch.reward), np.float32)

    def predict_value(self, obs: Any) -> np.ndarray:
        return self.value(obs)

    def prepare_batch(self, batch: Any) -> Batch:
        observations = {name: self.inputs(batch[name], self.device) for name in ("obs", "next_obs") if name in batch}
        others = {name: as_tensor(batch[name], self.device) for name in batch if name not in observations}
        return Batch.wrap(observations | others)

    def train_step(self, batch: Batch) -> Metrics:
        return self.apply_gradients(self.loss(self, batch))

    def wrap_for_search(self, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`method` on arrays, without gradients. Each call overwrites what the last returned."""

        def call_without_gradients(inputs: Any) -> Any:
            with torch.no_grad():
                return method(inputs)

        name = method.__name__
        return lambda inputs: self.execute(call_without_gradients, inputs, name, ExecutionMode.ACT)
