"""The source of a user's algorithms, for tests that run it as a notebook cell or import it as a module."""

import gymnasium as gym

import workbench as wb

ALGORITHM_SOURCE = """
from typing import Annotated, Literal

import torch
from pydantic import Field

import workbench as wb

OFFSET = 0.0

class MyConfig(wb.AgentConfig):
    scale: Annotated[float, wb.Tunable(0.1, 10)] = 1.0
    activation: Literal["ReLU", "Tanh"] = Field("ReLU", description="of 100% of the layers")
    note: str = "First try"
    milestones: tuple[int, ...] = ()
    centered: bool = False

class MyQ(wb.Agent):
    config_class = MyConfig

    def build_networks(self):
        encoder, width = wb.Encoder(self.observation_space, self.stack), self.config.hidden[0]
        layers = [torch.nn.Linear(encoder.size, width), getattr(torch.nn, self.config.activation)()]
        self.q = torch.nn.Sequential(encoder, *layers, torch.nn.Linear(width, 2))
        self.q_optimizer = self.create_optimizer(self.q)

    def greedy(self, obs, mask=None):
        return self.actions.decode_scores(self.run_inference(self.q, obs), mask)

    def explore(self, obs, mask=None):
        return self.random_actions(len(obs), mask)

    def train_step(self, batch):
        error = self.q(batch.obs).gather(1, batch.action[:, None])[:, 0] - self.get_scalar("scale") * batch.reward
        error = error + OFFSET
        return self.apply_gradients(error.square().mean(), self.q_optimizer)

algorithm = wb.register_algorithm(wb.Algorithm("my-q", MyQ, wb.OffPolicyPipeline))
"""
OFFLINE_SOURCE = 'wb.register_algorithm(wb.Algorithm("offline-q", MyQ, wb.OfflinePipeline))\n'


def run_cell(source):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace


def save_dataset(path, seed=0):
    wb.record(gym.make("CartPole-v1"), lambda obs: int(obs[2] > 0), episodes=2, seed=seed).save(path)
