import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

import workbench as wb
from workbench.nets.distributions import PolicyDistribution, sample_squashed_gaussian
from workbench.nets.inputs import Normaliser
from workbench.nets.optimizers import Adam, Target


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def test_adam_matches_torch():
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    reference_network = copy.deepcopy(network)
    adam, reference = Adam(network.parameters()), torch.optim.Adam(reference_network.parameters(), 0.01)
    for x in torch.randn(20, 8, 3):
        adam.prepare(0.01, divisor=2)
        adam.step(adam.gradient(network(x).square().mean()))
        reference.zero_grad()
        (reference_network(x).square().mean() / 2).backward()
        reference.step()
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_target_update_copies_batch_norm_statistics():
    online = nn.BatchNorm1d(1)
    target = Target(online)
    online.running_mean.fill_(5)
    online.weight.data.fill_(3)
    target.update_weights(0.5)
    assert (target.network.running_mean.item(), target.network.weight.item()) == (5, 2)
    assert not target.train().network.training


def test_ensemble_members_are_separate_networks():
    mlp, x = wb.MLP(3, (5,), 2, members=2), torch.randn(4, 3)
    for member, output in enumerate(mlp(x)):
        torch.testing.assert_close(
            output, (x @ mlp.weight0[member] + mlp.bias0[member]).relu() @ mlp.weight1[member] + mlp.bias1[member]
        )
    assert not torch.equal(*mlp(x))


def test_squashed_gaussian_matches_torch_and_is_finite_at_saturation():
    mean, log_std, noise = torch.randn(3, 50, 2, dtype=torch.float64) / 2
    action, log_prob = sample_squashed_gaussian(mean, log_std, noise)
    reference = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    torch.testing.assert_close(log_prob, reference.log_prob(action).sum(1))
    assert sample_squashed_gaussian(1000 * mean.float(), log_std.float(), noise.float())[1].isfinite().all()


def test_hybrid_policy_matches_torch():
    outputs, log_std, values = torch.randn(6, 7), torch.randn(2), torch.randn(6, 2)
    mask, choices = torch.tensor([[1, 1, 1, 0, 1]] * 6).bool(), torch.tensor([[0, 2], [1, 0]] * 3)
    policy = PolicyDistribution(outputs, [2, 3], log_std, mask)
    first, second = (
        distributions.Categorical(logits=part)
        for part in outputs[:, :5].masked_fill(~mask, -torch.inf).split([2, 3], 1)
    )
    normal = distributions.Normal(outputs[:, 5:], log_std.exp())
    expected = first.log_prob(choices[:, 0]) + second.log_prob(choices[:, 1]) + normal.log_prob(values).sum(1)
    torch.testing.assert_close(policy.log_prob({"discrete": choices, "continuous": values}), expected)
    torch.testing.assert_close(policy.entropy(), first.entropy() + second.entropy() + normal.entropy().sum(1))


def test_running_statistics_match_those_of_all_the_data():
    data, normaliser = 10 + 3 * torch.randn(100, 2), Normaliser((2,))
    for part in data.split([1, 30, 69]):
        normaliser.update_statistics(part)
    torch.testing.assert_close(normaliser(data), (data - data.mean(0)) / data.std(0, correction=0))


def test_encoder_concatenates_each_kind_of_subspace():
    space = spaces.Tuple(
        (spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2), spaces.Box(0, 9, (1,)))
    )
    obs = (torch.tensor([1]), torch.tensor([[1, 0]]), torch.tensor([[0.0, 1.0]]), torch.tensor([[7.0]]))
    assert wb.Encoder(space)(obs).tolist() == [[0, 0, 1, 0, 1, 1, 0, -1, 1, 7]]


@pytest.mark.parametrize("shape", [(84, 84), (4, 84, 84), (96, 64, 3), (7, 7, 3), (1, 15, 15)])
def test_cnn_output_depends_on_the_last_pixel(shape):
    encoder, images = wb.Encoder(spaces.Box(0, 255, shape, np.uint8), stack=2), torch.zeros(2, 2, *shape)
    images[1].view(-1)[-1] = 255
    assert any(isinstance(module, nn.Conv2d) for module in encoder.modules())
    assert not torch.equal(*encoder(images))
