"""Rewards for transitions that a network cannot predict yet."""

from __future__ import annotations

import numpy as np
import torch
from pydantic.dataclasses import dataclass
from torch import Tensor

from workbench.agents.action_features import encode_action, split_action
from workbench.agents.config import Metrics
from workbench.agents.rewards.base import RECORD_CONFIG, RewardModel, RewardSignal
from workbench.core.batch import Batch
from workbench.nets.distributions import compute_branch_log_probs, gather_log_probs
from workbench.nets.encoders import Encoder
from workbench.nets.heads import MLPNetwork
from workbench.nets.mlp import MLP

_FEATURE_SIZE = 32
_STATISTICS_RATE = 0.01
_MAX_REWARD = 5.0
_FORWARD_WEIGHT = 0.2


@dataclass(frozen=True, repr=False, config=RECORD_CONFIG)
class RND(RewardSignal):
    """Random network distillation (Burda et al. 2019): rewards observations that were rarely seen."""

    def get_model_class(self) -> type[RewardModel]:
        return DistillationModel


@dataclass(frozen=True, repr=False, config=RECORD_CONFIG)
class Curiosity(RewardSignal):
    """The intrinsic curiosity module (Pathak et al. 2017): rewards actions whose effect was mispredicted."""

    def get_model_class(self) -> type[RewardModel]:
        return CuriosityModel


class NoveltyModel(RewardModel):
    """The reward is the prediction error, standardised by its moving mean and deviation and clipped to ±5.

    Its mean is therefore about 0, and it pays the agent neither to end an episode nor to prolong one.
    """

    error_mean = error_square_mean = 0.0

    def create_feature_network(self) -> MLPNetwork:
        return MLPNetwork(Encoder(self.observation_space, self.stack), self.config.hidden, _FEATURE_SIZE)

    def compute_reward(self, batch: Batch) -> np.ndarray:
        error, variance = self.predict_score(batch), self.error_square_mean - self.error_mean**2
        if variance <= 0:  # as before the first update
            return np.zeros_like(error)
        return ((error - self.error_mean) / variance**0.5).clip(-_MAX_REWARD, _MAX_REWARD)

    def update(self, batch: Batch) -> Metrics:
        metrics = super().update(batch)
        rate, attributes = max(_STATISTICS_RATE, 1 / self.updates), vars(self)
        attributes["error_mean"] = self.error_mean + rate * (metrics["error"] - self.error_mean)
        attributes["error_square_mean"] = self.error_square_mean + rate * (
            metrics.pop("error_square") - self.error_square_mean
        )
        return metrics


def _describe_error(error: Tensor) -> Metrics:
    return {"error": error, "error_square": error.detach().square()}


class DistillationModel(NoveltyModel):
    capturable = True

    def build_networks(self) -> None:
        self.predictor, self.target = self.create_feature_network(), self.create_feature_network().requires_grad_(False)
        self.optimizer = self.create_optimizer(self.predictor)

    def compute_score(self, batch: Batch) -> Tensor:
        """|f̂(s') - f(s')|², per feature, where f is random and fixed (section 2.2)."""
        return (self.predictor(batch.next_obs) - self.target(batch.next_obs)).square().mean(1)

    def compute_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        error = self.compute_score(batch)
        return error.mean(), _describe_error(error)


class CuriosityModel(NoveltyModel):
    capturable = True

    def build_networks(self) -> None:
        action_size, hidden = sum(self.actions.branches) + self.actions.size, self.config.hidden[-1:]
        self.encoder = self.create_feature_network()
        self.forward_model = MLP(_FEATURE_SIZE + action_size, hidden, _FEATURE_SIZE)
        self.inverse_model = MLP(2 * _FEATURE_SIZE, hidden, action_size)
        self.optimizer = self.create_optimizer(self.encoder, self.forward_model, self.inverse_model)

    def compute_score(self, batch: Batch) -> Tensor:
        return self._compute_error(
            self.encoder(batch.obs), encode_action(batch.action, self.actions), self.encoder(batch.next_obs)
        )

    def compute_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """0.8 L_I + 0.2 L_F (eq. 7). Only L_I, the loss of predicting a from φ(s) and φ(s'), trains φ."""
        features, next_features = self.encoder(batch.obs), self.encoder(batch.next_obs)
        action, split = encode_action(batch.action, self.actions), sum(self.actions.branches)
        error = self._compute_error(features.detach(), action, next_features.detach())
        outputs, terms = self.inverse_model(torch.cat((features, next_features), 1)), []
        if split:
            log_probs = compute_branch_log_probs(outputs[:, :split], self.actions.branches, None)
            terms += [
                -chosen.mean()
                for chosen in gather_log_probs(log_probs, split_action(batch.action, self.actions).discrete)
            ]
        if self.actions.size:
            terms.append((outputs[:, split:] - action[:, split:]).square().mean())
        inverse_loss = sum(terms[1:], terms[0])
        return (1 - _FORWARD_WEIGHT) * inverse_loss + _FORWARD_WEIGHT * error.mean(), _describe_error(error)

    def _compute_error(self, features: Tensor, action: Tensor, next_features: Tensor) -> Tensor:
        """L_F [B] = |φ̂(s') - φ(s')|², per feature (eq. 5)."""
        return (self.forward_model(torch.cat((features, action), 1)) - next_features).square().mean(1)
