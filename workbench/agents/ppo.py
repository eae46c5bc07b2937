"""Proximal policy optimisation (Schulman et al. 2017) with generalised advantage estimation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.agents.batches import convert_actions, evaluate_rollout
from workbench.agents.config import (
    AgentConfig,
    Loss,
    LossSetting,
    Metrics,
    NetworkSetting,
    OptimizerSetting,
)
from workbench.agents.diagnostics import PolicyDiagnostic
from workbench.agents.imitation import Imitator
from workbench.agents.policy import PolicySetting
from workbench.core.batch import Batch
from workbench.core.checks import Count, Natural, NonNegative, Positive
from workbench.core.returns import advantages
from workbench.core.spaces import get_stored_mask
from workbench.core.tunable import OwnLearningRate, Tunable
from workbench.execution.dispatcher import ExecutionMode
from workbench.nets.distributions import PolicyDistribution
from workbench.nets.heads import ActorCritic, ClonedActorCritic
from workbench.nets.inputs import Centering, Normaliser, as_tensor
from workbench.nets.optimizers import AdamConfig
from workbench.nets.recurrent import RecurrentInput, Sequences, create_encoder, cut_into_sequences, unpack_sequences

_INITIAL_LOG_STD = -0.5


def ppo_loss(agent: PPO, batch: Batch) -> tuple[Tensor, Metrics]:
    """-min(ρ A, clip(ρ, 1 - ε, 1 + ε) A) + c₁ (V - R)² - c₂ H, with ρ = π(a|s) / π_old(a|s) (eqs. 7 and 9).

    `batch` has `obs`, `action`, `log_prob`, `value`, `advantage`, `returns` and, if the env gives one, `mask`.
    """
    policy, value = agent.evaluate(batch.obs, batch.get("mask"))
    advantage, clip = batch.advantage, _read_setting(agent, "clip")
    if len(advantage) > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = log_ratio.exp()
    policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()
    value_loss = ((value - batch.returns) * agent.return_stats.scale).square().mean()
    loss = policy_loss + agent.value_coef * value_loss
    with torch.set_grad_enabled(agent.entropy_coef != 0):
        entropy = policy.entropy().mean()
    if agent.entropy_coef != 0:
        loss = loss - _read_setting(agent, "entropy_coef") * entropy
    change = ratio.detach() - 1
    metrics = {"kl": change - log_ratio.detach(), "clipped": change.abs() > clip}
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **metrics}


def _read_setting(agent: PPO, name: str) -> Any:
    """A tensor for a schedule, so that one captured program serves all of its values."""
    return agent.get_scalar(name) if callable(setting := getattr(agent, name)) else setting


class PPOConfig(AgentConfig):
    network: NetworkSetting = None
    """Observations to `(outputs [B, Σ branches + C], value [B])`: each branch's logits, then the means in [-1, 1]."""
    policy: PolicySetting = None
    """A clone to start from, in place of `network`."""
    loss: LossSetting = ppo_loss
    memory_size: Natural = 0
    """Above 0, an LSTM with this many numbers of state, trained on `sequence_length` steps at a time."""
    sequence_length: Count = 32
    clip: Annotated[Positive, Tunable(0.05, 0.5)] = 0.2
    value_coef: NonNegative = 0.5
    entropy_coef: Annotated[NonNegative, Tunable(0, 0.1)] = 0.0
    optimizer: OptimizerSetting = AdamConfig(eps=1e-5)
    max_grad_norm: Positive | None = 0.5
    layer_norm: bool = False
    critic_lr: OwnLearningRate = None
    """The value head's learning rate, if it differs from `lr`. Each update then evaluates the loss twice."""
    center: bool = False
    """Whether `normalize` subtracts every running mean."""
    normalize: bool = True
    """Scale observations, and the returns that the value output predicts, by running statistics."""


class PPO(Imitator):
    """Takes any action space: discrete branches, continuous values, or both. `PPOConfig` has its arguments."""

    capturable = True
    config_class, is_on_policy = PPOConfig, True
    network: nn.Module
    loss: Loss
    clip: Any
    entropy_coef: Any
    value_coef: float

    def build_networks(self) -> None:
        config, outputs = self.config, sum(self.actions.branches) + self.actions.size
        network, policy = config.network, config.policy
        if policy is not None:
            network = ClonedActorCritic(policy.initialize_agent(self, network), config.hidden, policy.squashed_outputs)
        elif network is None:
            encoder = create_encoder(self.observation_space, self.stack, self.memory_size, config.layer_norm)
            network = ActorCritic(encoder, config.hidden, outputs, config.layer_norm)
        self.register_network("network", network, [([3, outputs], [3]), ([3, outputs], [3, 1])])
        self.log_std = nn.Parameter(torch.full((self.actions.size,), _INITIAL_LOG_STD, device=self.device))
        # On-policy data drifts with the policy, and centring on it hides the drift from both networks.
        self.return_stats = Normaliser(
            (), min_std=1e-2, centering=Centering.ALWAYS if config.center else Centering.NEVER
        )
        for normaliser in self.inputs.normalisers if policy is None and not config.center else ():
            normaliser.get_buffer("centering").fill_(Centering.LARGE_MEANS)
        parameters = dict.fromkeys(network.parameters())
        if config.critic_lr is not None:
            if not isinstance(network, ActorCritic | ClonedActorCritic):
                raise ValueError("critic_lr needs the default network, whose value head is separate from its policy")
            self.critic_optimizer = self.create_optimizer(network.heads[1])
            self.critic_optimizer.lr = config.critic_lr  # type: ignore[union-attr]
            for parameter in network.heads[1].parameters():
                del parameters[parameter]
        self.optimizer = self.create_optimizer(parameters, self.log_std)

    def reset_parameters(self) -> None:
        """Reset `log_std`. `agent.apply` reaches the networks' layers too."""
        nn.init.constant_(self.log_std, _INITIAL_LOG_STD)

    def evaluate(self, obs: Any, mask: Tensor | None = None) -> tuple[PolicyDistribution, Tensor]:
        """The policy and the values [B] at observations that have been through `inputs`, for a loss."""
        outputs, value = self.network(obs)
        policy = PolicyDistribution(outputs, self.actions.branches, self.log_std, mask)
        return policy, value.view(-1) / self.return_stats.scale + self.return_stats.offset

    @property
    def policy_network(self) -> nn.Module:
        return self.network

    def compute_policy_outputs(self, obs: Any) -> Tensor:
        return self.network(obs)[0]

    def greedy(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        return self.decode_actions(self.run_inference(self.compute_policy_outputs, obs), mask)

    def explore(self, obs: Any, mask: np.ndarray | None = None) -> Any:
        # A replay omits the critic, whose output is unused.
        outputs, split = self.run_inference(self.compute_policy_outputs, obs), sum(self.actions.branches)
        if split:  # the largest of logits plus Gumbel noise is a draw from their softmax
            outputs[:, :split] += self.rng.gumbel(size=(len(outputs), split))
        if self.actions.size:
            outputs[:, split:] += self._get_std() * self.rng.standard_normal((len(outputs), self.actions.size))
        return self.decode_actions(outputs, mask)

    def explain(self, obs: Any, mask: np.ndarray | None = None) -> list[PolicyDiagnostic]:
        outputs, value = self.run_inference(self.network, obs)
        readings = self.explain_policy(outputs, mask, self._get_std())
        return [*readings, PolicyDiagnostic("Value", ["V"], self._denormalize_value(value)[:, None])]

    def predict_value(self, obs: Any) -> np.ndarray:
        return self._denormalize_value(self.run_inference(self.network, obs)[1])

    def prepare(self, rollout: Batch, successor: np.ndarray, gae_lambda: float) -> Batch | Sequences:
        """What `update` needs, as arrays [N, ...], for N steps in time order that the current weights collected.

        `successor` [N] is the row of each step's successor in its episode, or -1. A recurrent agent's steps come
        grouped into sequences.
        """
        batch = Batch(obs=rollout.obs, action=rollout.action)
        if "acting_mask" in (info := rollout.get("info", {})):
            batch.mask = get_stored_mask(info, "acting_mask")
        if self.memory_size:
            if "acting_memory" not in info:
                raise ValueError("A recurrent PPO needs info['acting_memory'] with each step, as a Collector stores it")
            batch.memory = info["acting_memory"]

        def evaluate_steps(steps: Batch) -> np.ndarray:
            return self.execute(self._evaluate_steps, steps, "assess", ExecutionMode.ACT)

        steps = Batch(batch, next_obs=rollout.next_obs)
        batch.log_prob, batch.value, next_value = evaluate_rollout(evaluate_steps, steps, successor)
        batch.advantage = advantages(rollout.reward, rollout.discount, batch.value, next_value, successor, gae_lambda)
        batch.returns = batch.advantage + batch.value
        # Only now, because `log_prob` has to be that of the policy which acted.
        self.inputs.update_statistics(batch.obs, self.device)
        self.inputs.observe_ranges(batch.obs, self)
        if self.normalize:
            self.return_stats.update_statistics(as_tensor(batch.returns, self.device))
        return Sequences(batch, cut_into_sequences(successor, self.sequence_length)) if self.memory_size else batch

    def prepare_batch(self, batch: Mapping[str, Any]) -> Batch:
        """`action` always has the parts `discrete` [B, K] and `continuous` [B, C]."""
        tensors = unpack_sequences(Batch(batch).to(self.device))
        action = convert_actions(tensors.action, self.actions, self.device)
        return Batch(tensors, obs=self.inputs(tensors.obs, self.device), action=action)

    def train_step(self, batch: Batch) -> Metrics:
        metrics = self.apply_gradients(self.loss(self, batch))
        if self.config.critic_lr is not None:
            critic_metrics = self.apply_gradients(self.loss(self, batch), self.critic_optimizer, "critic_loss")
            metrics["critic_grad_norm"] = critic_metrics["critic_grad_norm"]
        return metrics

    def update(self, batch: Batch | Sequences) -> Metrics:
        """One step on rows of what `prepare` returned."""
        return self.run_train_step(
            self.select_train_step(), batch.join_steps() if isinstance(batch, Sequences) else batch
        )

    def _evaluate_steps(self, steps: Batch) -> Tensor:
        """[2, N]: log π(a|s), and V(s) or, if `steps` has `next_obs`, V(s')."""
        if self.memory_size:  # evaluating s leaves in `after` the memory for s'
            after = (memory := as_tensor(steps.memory, self.device)).clone()
            next_obs = {"next_obs": RecurrentInput(steps.next_obs, after)} if "next_obs" in steps else {}
            steps = Batch(steps, obs=RecurrentInput(steps.obs, memory, after=after), **next_obs)
        with torch.no_grad():
            steps = self.prepare_batch(steps)
            policy, value = self.evaluate(steps.obs, steps.get("mask"))
            if "next_obs" in steps:
                value = self.evaluate(self.inputs(steps.next_obs, self.device))[1]
            return torch.stack((policy.log_prob(steps.action), value))

    def _denormalize_value(self, value: np.ndarray) -> np.ndarray:
        return value.reshape(-1) / self.return_stats.scale.item() + self.return_stats.offset.item()

    def _get_std(self) -> np.ndarray:
        return np.exp(self.log_std.tolist(), dtype=np.float32)  # several times faster than `numpy`
