"""Stochastic MuZero (Antonoglou et al. 2022): actions lead to afterstates, and learned codes to next states."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.agents.config import LossSetting, Metrics
from workbench.agents.muzero import MuZero, MuZeroConfig, compute_model_losses
from workbench.core.batch import Batch, tree_map
from workbench.core.checks import Count, NonNegative
from workbench.core.support import as_array
from workbench.nets.chance_model import ChanceModel
from workbench.search import Root, Step
from workbench.search.model import StepFunction


def stochastic_muzero_loss(agent: StochasticMuZero, batch: Batch) -> tuple[Tensor, Metrics]:
    """MuZero's loss along the encoder's codes c, plus Σₖ lᵠ(zₜ₊ₖ, Qᵏ) + lˢ(cₜ₊ₖ₊₁, σᵏ) + β ‖cₜ₊ₖ₊₁ - cᵉₜ₊ₖ₊₁‖² (eq. 5).

    `batch` is that of `muzero_loss`, with `previous_obs` and `next_obs` [B K, ...] and `ended` [B, K].
    """
    network, chance, shape = agent.network, agent.chance_model, (len(batch.weight), agent.unroll, -1)
    events = torch.cat((batch.reward, batch.ended.unsqueeze(2)), 2).flatten(0, 1)
    logits = chance.encode(batch.previous_obs, batch.next_obs, events)
    # Standardised over the batch, or else one code soon wins every step, and the model is deterministic.
    logits = logits - logits.mean(0)
    soft_codes = (logits / (logits.square().mean(0) + 1e-8).sqrt()).view(shape).softmax(2)
    codes = torch.zeros_like(soft_codes).scatter_(2, soft_codes.argmax(2, keepdim=True), 1.0)
    straight_through = codes + soft_codes - soft_codes.detach()
    latents, afterstates, rewards = [network.representation(batch.obs)], [], []
    latent = latents[0]
    for action, code in zip(batch.action.unbind(1), straight_through.unbind(1), strict=True):
        afterstates.append(network.dynamics(latent, action)[0])
        latent, features = chance.dynamics(afterstates[-1], code)
        latents.append(latent)
        rewards.append(network.reward(features.flatten(1))[0])
        latent = (latent + latent.detach()) * 0.5
    total, terms = compute_model_losses(agent, batch, torch.stack(latents, 1), torch.stack(rewards, 1))
    code_logits, q = (output.view(shape) for output in chance.prediction(torch.stack(afterstates, 1).flatten(0, 1)))
    has_target = batch.reward.sum(2)
    terms["afterstate_loss"] = -(batch.value[:, :-1] * q.log_softmax(2)).sum(2).mean(1)
    terms["chance_loss"] = -((codes * code_logits.log_softmax(2)).sum(2) * has_target).mean(1)
    terms["commitment_loss"] = ((codes - soft_codes).square().sum(2) * has_target).mean(1)
    total = total + agent.value_coef * terms["afterstate_loss"] + terms["chance_loss"]
    return (batch.weight * (total + agent.config.commitment_coef * terms["commitment_loss"])).mean(), terms


class StochasticMuZeroConfig(MuZeroConfig):
    loss: LossSetting = stochastic_muzero_loss
    codes: Count = 8
    """The number of chance outcomes that the model can tell apart after one action."""
    commitment_coef: NonNegative = 0.1
    """β, which pulls the encoder's output to its one-hot code."""


class StochasticMuZero(MuZero):
    """For one discrete choice. `dynamics` maps to afterstates. `StochasticMuZeroConfig` has its arguments."""

    state_type = "wb.StochasticMuZero"
    capturable = True
    config_class = StochasticMuZeroConfig

    def build_networks(self) -> None:
        config = self.config
        if self.actions.size or config.samples or config.value_prefix:
            raise ValueError("stochastic-muzero takes no continuous actions, samples or value_prefix. Use muzero.")
        super().build_networks()
        self.chance_model = ChanceModel(
            self.network,
            self.observation_space,
            levels=self.rules.levels if self.rules else 0,
            stack=self.stack,
            hidden=config.hidden,
            codes=config.codes,
            bins=self.bins,
        )
        self.optimizer = self.create_optimizer(self.network, self.chance_model)

    def model(self, obs: Any, mask: np.ndarray | None, seed: Any) -> tuple[Root, StepFunction]:
        (latent, _), policy, value = tree_map(np.ndarray.copy, self.wrap_for_search(self._infer_initial)(obs))
        latent, infer = self._prepare_inference(latent)
        width, discount = max(self.network.action_size, self.config.codes), self.edge_discount

        def step(state: tuple[Any, np.ndarray], edge: Any) -> Step:
            latent, was_chance = state
            inputs = np.column_stack((as_array(edge)[:, None] == np.arange(width), was_chance)).astype(np.float32)
            latent, reward, logits, value = infer((latent, inputs))
            return Step(
                (latent, ~was_chance), reward, np.where(was_chance, discount, 1), logits, value, None, ~was_chance
            )

        return Root((latent, np.zeros(len(policy), bool)), policy, value, mask, outcome_count=self.config.codes), step

    def predict_unroll(self, obs: Any, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rewards [B, T] and values [B, T + 1] along the env's `actions` [B, T] and the likeliest codes."""
        (root, step), actions = self.model(obs, None, 0), self._convert_actions(actions)
        state, rewards, values = root.state, [], [self.support.decode(root.value)]
        for action in actions.T:
            afterstate = step(state, action)
            state, reward, _, _, value, *_ = step(
                afterstate.state, afterstate.prior_logits[:, : root.outcome_count].argmax(1)
            )
            rewards.append(self.support.decode(reward))
            values.append(self.support.decode(value))
        return np.stack(rewards, 1), np.stack(values, 1)

    def create_training_batch(self, batch: Batch) -> tuple[Batch, Metrics]:
        fields, error = super().create_training_batch(batch)
        flatten_steps = partial(tree_map, lambda leaf: leaf[:, : self.unroll].reshape(-1, *leaf.shape[2:]))
        fields.previous_obs, fields.next_obs = flatten_steps(batch.obs), flatten_steps(batch.next_obs)
        fields.ended = (batch.terminated | ~batch.mask)[:, : self.unroll].astype(np.float32)
        return fields, error

    def prepare_batch(self, batch: Any) -> Batch:
        prepared = super().prepare_batch(Batch.wrap({name: batch[name] for name in batch if name != "previous_obs"}))
        prepared.previous_obs = self.inputs(batch["previous_obs"], self.device)
        return prepared

    def _apply_dynamics(self, latent: Tensor, inputs: Tensor) -> tuple[Tensor, ...]:
        """One edge from each latent. `inputs` [B, max(A, C) + 1] is the one-hot edge, and whether it is a code.

        A batch mixes both kinds of node, so both halves of the model run on all rows.
        """
        network, chance, is_code = self.network, self.chance_model, inputs[:, -1:]
        afterstate = network.dynamics(latent, inputs[:, : network.action_size])[0]
        next_latent, features = chance.dynamics(latent, inputs[:, : self.config.codes])
        (code_logits, q), (policy, value) = chance.prediction(afterstate), network.prediction(next_latent)
        code_logits, policy = (
            torch.cat((logits, inputs[:, logits.shape[1] : -1]), 1)  # the search ignores the padding
            for logits in (code_logits, policy)
        )

        def select_rows(after_action: Tensor, after_code: Tensor) -> Tensor:
            mask = is_code.reshape(-1, *[1] * (after_code.ndim - 1))
            return after_action * (1 - mask) + after_code * mask

        reward = network.reward(features.flatten(1))[0] * is_code  # uniform logits decode to 0
        return select_rows(afterstate, next_latent), reward, select_rows(code_logits, policy), select_rows(q, value)
