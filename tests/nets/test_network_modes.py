"""Training mode inside an update and evaluation mode for acting, whichever executor runs them."""

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.nets.test_user_edits import SPACES, draw_batch
from workbench.nets.encoders import Encoder
from workbench.nets.heads import MLPNetwork


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compile", [False, True])
def test_torch_layers_inside_a_builtin_network_follow_the_mode(compile):
    network, norm = MLPNetwork(Encoder(SPACES[0]), (8,), 2), nn.BatchNorm1d(4)
    network.encoder = nn.Sequential(network.encoder, norm, nn.Dropout(0.5))
    agent, batch = wb.DQN(*SPACES, network=network, double=False, compile=compile), draw_batch(np.random.default_rng(0))
    for update_count in range(1, 6):
        agent.update(batch)
        np.testing.assert_allclose(*(agent.predict_value(batch.obs) for _ in range(2)), rtol=1e-6)
        assert norm.num_batches_tracked == update_count
        assert not any(module.training for module in (*network.modules(), *agent.target.network.modules()))


def test_acting_inside_a_loss_restores_training_mode():
    modes, batch = [], draw_batch(np.random.default_rng(0))

    def compute_loss(agent, tensors):
        agent.greedy(batch.obs)
        return wb.dqn_loss(agent, tensors)

    network = nn.Sequential(nn.Dropout(), nn.Linear(4, 2))
    agent = wb.DQN(*SPACES, network=network, loss=compute_loss, double=False)
    network[0].register_forward_hook(lambda module, *_: modes.append(module.training))
    agent.update(batch)
    assert modes == [False, True]


def test_only_the_networks_that_the_agent_trains_enter_training_mode():
    class Student(wb.Agent):
        def build_networks(self):
            self.dropout, self.frozen = nn.Dropout().eval(), nn.BatchNorm1d(4).requires_grad_(False)

        def train_step(self, batch):
            return {name: float(getattr(self, name).training) for name in ("dropout", "frozen", "teacher", "late")}

    agent = Student(*SPACES)
    agent.teacher, agent.late = nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4).eval()
    agent.optimizer = torch.optim.SGD(agent.late.parameters())
    assert agent.update(draw_batch(np.random.default_rng(0))) == {"dropout": 1, "frozen": 0, "teacher": 0, "late": 1}
