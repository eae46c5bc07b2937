"""Small agents on the public API, and bugs to plant in them or in the built-in ones."""

import numpy as np
import torch
from torch import nn

import workbench as wb
from workbench.nets.inputs import Inputs

GAMMA = 0.5


class QLearning(wb.Agent):
    """Without `predict_value`. The probes cannot change its `polyak_coefficient`."""

    polyak_coefficient = 0.1

    def build_networks(self):
        self.network = wb.MLP(self.observation_space.shape[0], self.config.hidden, self.actions.branches[0])
        self.target, self.optimizer = self.create_target(self.network), self.create_optimizer(self.network)

    def greedy(self, obs, mask=None):
        return self.run_inference(self.network, obs).argmax(1)

    def explore(self, obs, mask=None):
        return self.random_actions(len(obs))

    def train_step(self, batch):
        with torch.no_grad():
            target = batch.reward + batch.discount * self.target(batch.next_obs).amax(1)
        q = self.network(batch.obs).gather(1, batch.action[:, None])[:, 0]
        metrics = self.apply_gradients((q - target).square().mean())
        self.target.update_weights(self.polyak_coefficient)
        return metrics


class SlowQLearning(QLearning):
    polyak_coefficient = 0.005


class SoftQLearning(QLearning):
    """Its values include an entropy bonus of up to log 2 for each step."""

    def predict_value(self, obs):
        return np.logaddexp.reduce(self.run_inference(self.network, obs), 1)

    def train_step(self, batch):
        with torch.no_grad():
            next_q = self.target(batch.next_obs)
            bonus = batch.discount * (next_q.logsumexp(1) - next_q.amax(1))
        return super().train_step(wb.Batch(batch, reward=batch.reward + bonus))


class Reinforce(wb.Agent):
    def build_networks(self):
        output_size = self.actions.branches[0]
        self.network = nn.Sequential(
            nn.Linear(self.observation_space.shape[0], 32), nn.Tanh(), nn.Linear(32, output_size)
        )
        self.optimizer = self.create_optimizer(self.network)

    def greedy(self, obs, mask=None):
        return self.run_inference(self.network, obs).argmax(1)

    def explore(self, obs, mask=None):
        logits = self.run_inference(self.network, obs)
        return (logits + self.rng.gumbel(size=logits.shape)).argmax(1)

    def train_step(self, batch):
        log_prob = self.network(batch.obs).log_softmax(1).gather(1, batch.action[:, None])[:, 0]
        return self.apply_gradients(-(log_prob * batch.advantage).mean())


BUGS = {
    "reward sign": lambda batch: {"reward": -batch.reward},
    "bootstrap sign": lambda batch: {"discount": -batch.discount},
    "missing discount": lambda batch: {"discount": batch.discount / GAMMA},
    "discount applied twice": lambda batch: {"discount": batch.discount * GAMMA},
    "bootstraps past termination": lambda batch: {"discount": np.full_like(batch.discount, GAMMA)},
    "truncation as termination": lambda batch: {"discount": batch.discount * ~batch.truncated},
}
"""The fields of a NumPy batch that each bug changes."""


def create_algorithm(agent_class, bug=None, *, hide_values=False, pipeline=None):
    is_on_policy = issubclass(agent_class, wb.PPO | Reinforce)

    def apply_bug(batch):
        return wb.Batch(batch, **BUGS[bug](batch)) if bug in BUGS else batch

    class Subject(agent_class):
        def build_networks(self):
            super().build_networks()
            if bug == "ignores the observation":
                self.inputs = ZeroInputs(self.observation_space)

        def update(self, batch):
            return super().update(batch if is_on_policy else apply_bug(batch))

        def prepare(self, rollout, successor, gae_lambda):
            batch = super().prepare(apply_bug(rollout), successor, gae_lambda)
            return wb.Batch(batch, advantage=-batch.advantage) if bug == "policy gradient sign" else batch

        def predict_value(self, obs):
            return None if hide_values else super().predict_value(obs)

    return wb.Algorithm("subject", Subject, pipeline or (wb.OnPolicyPipeline if is_on_policy else wb.OffPolicyPipeline))


class ZeroInputs(Inputs):
    def forward(self, obs, device):
        return super().forward(obs, device) * 0
