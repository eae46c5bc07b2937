"""MuZero (Schrittwieser et al. 2020), which searches in a learned model, with the parts of its successors:

EfficientZero's consistency loss and value prefix (Ye et al. 2021), sampled actions (Hubert et al. 2021) and
planning with Gumbel (Danihelka et al. 2022). K is the number of unrolled steps.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.agents.compiled_step import DeviceState
from workbench.agents.config import (
    AgentConfig,
    LossSetting,
    Metrics,
    NetworkSetting,
)
from workbench.agents.planner import Planner, PlannerConfig
from workbench.core.batch import Batch, iterate_leaves, tree_map
from workbench.core.checks import Count, NonNegative, Positive, Widths
from workbench.core.schedules import Linear
from workbench.core.spaces import create_placeholder
from workbench.core.support import Support, as_array
from workbench.core.tunable import LearningRate, TunableFraction
from workbench.nets.inputs import as_tensor
from workbench.nets.world_model import WorldModel
from workbench.search import Gaussian, Root, Step, sampled_actions, value_prefix
from workbench.search.model import StepFunction

_CONTINUOUS_SAMPLES = 16
_NEARLY_ONE = 1 - 1e-6


def muzero_loss(agent: MuZero, batch: Batch) -> tuple[Tensor, Metrics]:
    """Σₖ lᵖ(πₜ₊ₖ, pᵏ) + lᵛ(zₜ₊ₖ, vᵏ) + lʳ(uₜ₊ₖ, rᵏ) (eq. 1), all cross-entropies, with 1 / K on the unrolled steps.

    `batch` is what `MuZero.create_training_batch` makes, as tensors. Its targets are zero where there is none.
    """
    total, terms = compute_model_losses(agent, batch, *agent.network.unroll(batch.obs, batch.action))
    return (batch.weight * total).mean(), terms


def compute_model_losses(agent: MuZero, batch: Batch, latents: Tensor, reward: Tensor) -> tuple[Tensor, Metrics]:
    """The weighted sum [B] and the terms of the loss, for `latents` [B, K + 1, ...] and `reward` [B, K, bins]."""
    network, rows = agent.network, len(batch.weight)
    policy, value = (out.view(rows, agent.unroll + 1, -1) for out in network.prediction(latents.flatten(0, 1)))
    if "samples" in batch:
        log_policy = compute_gaussian_log_density(*network.get_gaussian(policy), batch.samples)
    else:
        log_policy = policy.log_softmax(2)
    terms = {
        "policy_loss": -((batch.policy * log_policy).sum(2) * batch.step_weight).sum(1),
        "value_loss": -((batch.value * value.log_softmax(2)).sum(2) * batch.step_weight).sum(1),
        "reward_loss": -(batch.reward * reward.log_softmax(2)).sum(2).mean(1),
    }
    total = terms["policy_loss"] + agent.value_coef * terms["value_loss"] + terms["reward_loss"]
    if agent.consistency_coef:
        terms["consistency_loss"] = (compute_consistency_loss(agent, latents[:, 1:], batch.next_obs) * batch.mask).mean(
            1
        )
        total = total + agent.consistency_coef * terms["consistency_loss"]
    return total, terms


def compute_consistency_loss(agent: MuZero, imagined: Tensor, next_obs: Any) -> Tensor:
    """1 - cos(P₂(P₁(ŝ)), sg(P₁(h(o)))) [B, K] (Ye et al. 2021, eq. 2), for latents [B, K, ...] and B K observations."""
    network = agent.network
    with torch.no_grad():
        target = network.projector(network.representation(next_obs).flatten(1))
    prediction = network.predictor(network.projector(imagined.reshape(len(target), -1)))
    cosine = (prediction * target).sum(1) / (prediction.square().sum(1) * target.square().sum(1) + 1e-12).sqrt()
    return (1 - cosine).view(len(imagined), -1)


def compute_gaussian_log_density(mean: Tensor, std: Tensor, samples: Tensor) -> Tensor:
    """[B, T, S] of samples [B, T, S, D] before their tanh, without the terms that no weight affects."""
    z = (samples - mean.unsqueeze(2)) / std.unsqueeze(2)
    return -0.5 * z.square().sum(3) - std.log().sum(2, keepdim=True)


class MuZeroConfig(PlannerConfig, AgentConfig):
    representation: NetworkSetting = None
    """Observations to latents [B, ...]."""
    dynamics: NetworkSetting = None
    """Latents and actions (one-hot, or in [-1, 1]) to next latents and features [B, F] for the reward."""
    prediction: NetworkSetting = None
    """Latents to policy outputs ([B, A], or [B, 2 D] for a Gaussian) and value logits [B, `bins`]."""
    loss: LossSetting = muzero_loss
    hidden: Widths = (64,)
    latent_size: Count = 32
    convolutional: bool | None = None
    """Whether the default latent is a small image. By default it is so if the observation is one."""
    lr: LearningRate = 3e-3
    epsilon: TunableFraction = Linear(0.5, 0.05, 5000)  # type: ignore[assignment]
    """The probability of a random action while collecting: the model knows only the actions that it has seen."""
    unroll: Count = 5
    """K, which is also the value prefix's horizon."""
    bins: Count = 31
    """Of the support. Its range doubles whenever a target would fall outside it."""
    value_coef: NonNegative = 1.0
    consistency_coef: NonNegative = 0.0
    value_prefix: bool = False
    """Predict the sum of rewards with an LSTM, in place of each reward."""
    samples: Count | None = None
    """Search over this many actions drawn from the policy. Continuous actions default to 16."""
    max_grad_norm: Positive | None = 5.0


class MuZero(Planner):
    """For one discrete choice, or continuous actions with bounds. `MuZeroConfig` has its arguments.

    With `game`, for self-play, it uses the rules only to know the legal moves at the root.
    """

    capturable = True
    config_class = MuZeroConfig
    support_limit: Tensor
    bins: int
    value_coef: float
    consistency_coef: float
    value_prefix: bool

    def build_networks(self) -> None:
        config, actions, stack = self.config, self.actions, self.stack
        if len(actions.branches) + bool(actions.size) != 1 or not actions.bounded:
            raise ValueError(
                f"MuZero needs one discrete choice or bounded continuous actions, not {self.action_space}. Use PPO."
            )
        if self.rules is not None and (stack > 1 or self.normalize):
            raise ValueError("A board holds the whole position as it is, so stack and normalize do not apply")
        if self.rules is not None and self.rules.has_extra_turns:
            raise ValueError(
                f"MuZero needs alternating players, but {self.rules.game} returns keeps_turn. Use alphazero."
            )
        self.samples = config.samples or (_CONTINUOUS_SAMPLES if actions.size else None)
        self._support = Support(15.0 if self.rules is None else 1.0, self.bins)
        self.register_buffer("support_limit", torch.tensor(self._support.limit))
        self.network = WorldModel(
            self.observation_space,
            actions,
            (config.representation, config.dynamics, config.prediction),
            example=self.inputs(
                create_placeholder(self.observation_space, (3,) if stack == 1 else (3, stack)), self.device
            ),
            levels=self.rules.levels if self.rules else 0,
            stack=stack,
            convolutional=config.convolutional,
            hidden=config.hidden,
            latent_size=config.latent_size,
            bins=self.bins,
            value_prefix=self.value_prefix,
            device=self.device,
        )
        self.optimizer, self._device_state = self.create_optimizer(self.network), DeviceState()

    @property
    def support(self) -> Support:
        if self._support.limit != (limit := self.support_limit.item()):
            self.__dict__["_support"] = Support(limit, self.bins)
        return self._support

    # Search

    def model(self, obs: Any, mask: np.ndarray | None, seed: Any) -> tuple[Root, StepFunction]:
        state, policy, value = tree_map(np.ndarray.copy, self.wrap_for_search(self._infer_initial)(obs))
        discount, gaussian = self.edge_discount, bool(self.actions.size)
        state, imagine = self._prepare_inference(state)

        def step(state: Any, action: Any) -> Step:
            state, reward, policy, value = imagine((state, self.network.encode_action(as_array(action))))
            return Step(state, reward, discount, Gaussian(*policy) if gaussian else policy, value)

        model: tuple[Root, StepFunction] = Root(state, Gaussian(*policy) if gaussian else policy, value, mask), step
        if self.value_prefix:
            model = value_prefix(*model, self.unroll, self.support)
        return sampled_actions(*model, self.samples, seed) if self.samples else model

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        action = super().explore(obs, mask)
        random = self.rng.random(len(self.policy_info["search_value"])) < self.get_value("epsilon")
        if random.any():
            sampled = self.random_actions(int(random.sum()), None if mask is None else mask[random])
            tree_map(lambda leaf, new: leaf.__setitem__(random, new), action, sampled)
        return action

    def value(self, obs: Any) -> np.ndarray:
        return self.support.decode(self.wrap_for_search(self._infer_initial)(obs)[2])

    def predict_unroll(self, obs: Any, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rewards [B, T] and values [B, T + 1] that the model expects of the env's `actions` [B, T, ...]."""
        actions_taken, (state, _, value) = (
            self._convert_actions(actions),
            self.wrap_for_search(self._infer_initial)(obs),
        )
        rewards, values, previous_prefix = [], [self.support.decode(value)], 0
        imagine = self.wrap_for_search(self._infer_recurrent)
        for index in range(actions_taken.shape[1]):
            state, reward, _, value = imagine((state, self.network.encode_action(actions_taken[:, index])))
            rewards.append(self.support.decode(reward) - previous_prefix)
            values.append(self.support.decode(value))
            previous_prefix = previous_prefix + rewards[-1] if self.value_prefix else 0
        return np.stack(rewards, 1), np.stack(values, 1)

    def _infer_initial(self, obs: Any) -> Any:
        return self.network.infer_initial(self.inputs(obs, self.device))

    def _prepare_inference(self, state: Any) -> tuple[Any, Callable[[Any], Any]]:
        """Return the root `state` and `_apply_dynamics` of (state, action), with states that stay on the device."""
        if not DeviceState.is_needed(self.device):
            return state, self.wrap_for_search(self._infer_recurrent)
        infer = partial(self._device_state.run_step, self.wrap_for_search(self._infer_in_place))
        return tree_map(lambda leaf: as_tensor(leaf, self.device), state), infer

    def _infer_recurrent(self, inputs: Any) -> Any:
        return self._apply_dynamics(*tree_map(lambda leaf: as_tensor(leaf, self.device), inputs))

    def _infer_in_place(self, action: np.ndarray) -> Any:
        return self._device_state.apply_step(self._apply_dynamics, as_tensor(action, self.device))

    def _apply_dynamics(self, state: Any, action: Tensor) -> tuple[Any, ...]:
        return self.network.recurrent(state, action)

    # Learning

    def update(self, batch: Batch) -> Metrics:
        """Learn from sequences of K + 1 steps, as a `SequenceLearner` samples them."""
        self.observe_batch(Batch.wrap({"obs": tree_map(lambda leaf: leaf[:, 0], batch.obs)}))
        targets, error = self.create_training_batch(batch)
        return self.run_train_step(self.select_train_step(), targets) | error

    def create_training_batch(self, batch: Batch) -> tuple[Batch, Metrics]:
        """The inputs and targets of the loss, and the `td_error` [B] for a prioritised buffer.

        `obs` [B, ...]; `action` [B, K, A or D]; `reward` [B, K, bins], or its running sum under `value_prefix`;
        `value` [B, K + 1, bins]; `policy` [B, K + 1, A], or over the `samples` [B, K + 1, S, D] of a Gaussian;
        `next_obs` [B K, ...] and `mask` [B, K], where it is real; `step_weight` [K + 1] and `weight` [B].

        A terminated episode goes on, under random actions, with rewards and values of 0. Past a time limit, or
        past the newest step, nothing is known and there are no targets.
        """
        is_real, last = batch.mask, self.unroll
        has_target = is_real | batch.terminated.any(1, keepdims=True)
        value, error = self.compute_value_targets(batch)
        reward = batch.reward[:, :last].cumsum(1) if self.value_prefix else batch.reward[:, :last]
        while max(abs(value).max(), abs(reward).max()) > 1.01 * self.support.range[1] < 1e30:
            self.support_limit.mul_(2)
        actions_taken = self._convert_actions(batch.action)[:, :last]
        padding = self._convert_actions(
            tree_map(lambda leaf: leaf[None], self.random_actions(int((~is_real[:, :last]).sum()) + 1))
        )
        actions_taken[~is_real[:, :last]] = padding[0, 1:]
        fields = {
            "obs": tree_map(lambda leaf: leaf[:, 0], batch.obs),
            "action": self.network.encode_action(actions_taken),
            "reward": self.support.encode(reward) * has_target[:, :last, None],
            "value": self.support.encode(value) * has_target[:, :, None],
            "policy": self.get_search_policy(batch),
            "step_weight": np.array([1] + [1 / last] * last, np.float32),
            "weight": self.get_sample_weights(batch),
        }
        if self.actions.size:
            sampled = batch.get("info", {}).get(
                "search_actions", np.zeros((*fields["policy"].shape, self.actions.size))
            )
            fields["samples"] = np.arctanh(sampled.clip(-_NEARLY_ONE, _NEARLY_ONE), dtype=np.float32)
        if self.consistency_coef:
            fields["next_obs"] = tree_map(lambda leaf: leaf[:, :last].reshape(-1, *leaf.shape[2:]), batch.next_obs)
            fields["mask"] = is_real[:, :last].astype(np.float32)
        return Batch.wrap(fields), error

    def _convert_actions(self, action: Any) -> np.ndarray:
        """The env's actions [B, T, ...] as choices [B, T], or values [B, T, D] in [-1, 1]."""
        lead = next(iterate_leaves(action))[1].shape[:2]
        flat, cpu = tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), action), torch.device("cpu")
        if self.actions.size:
            return self.actions.values(flat, cpu).numpy().reshape(*lead, -1)
        return self.actions.choices(flat, cpu).numpy().reshape(lead).copy()
