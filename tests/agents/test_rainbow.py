import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import workbench as wb
from tests.toys import Counter, create_small_run
from workbench.nets.noisy import NoisyLinear

LINE = spaces.Box(-10, 10, (1,))
OBS = np.ones((1, 1), np.float32)


class ConstantLogits(nn.Module):
    def __init__(self, probabilities):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(probabilities).log())

    def forward(self, obs):
        return self.logits.expand(len(obs), -1, -1)


def create_agent(**settings):
    """Atoms 0, 1 and 2. The online network prefers action 1, and the target network action 0."""
    network = ConstantLogits([[0.5, 0.25, 0.25], [0.2, 0.2, 0.6]])
    agent = wb.Rainbow(LINE, spaces.Discrete(2), network=network, atoms=3, min_value=0, max_value=2, **settings)
    agent.target.network.logits.data = torch.tensor([[0.1, 0.1, 0.8], [0.5, 0.3, 0.2]]).log()
    return agent


@pytest.mark.parametrize(
    ("double", "mask", "reward", "discount", "expected"),
    [
        (True, [1, 1], 0.5, 0.5, [0.25, 0.65, 0.1]),  # action 1's atoms move to 0.5, 1 and 1.5
        (False, [1, 1], 0.5, 0.5, [0.05, 0.55, 0.4]),
        (True, [1, 0], 0.5, 0.5, [0.05, 0.55, 0.4]),
        (True, [0, 0], 1.25, 0.0, [0, 0.75, 0.25]),
        (True, [1, 1], 1.0, 1.0, [0, 0.5, 0.5]),  # 3 is clipped to 2
    ],
)
def test_loss_is_the_divergence_from_the_projected_target(double, mask, reward, discount, expected):
    transition = {"obs": OBS, "action": np.array([0]), "reward": [reward], "next_obs": OBS, "discount": [discount]}
    metrics = create_agent(double=double).update(wb.Batch(**transition, weight=[0.5], info={"action_mask": [mask]}))
    divergence = sum(p * np.log(p / q) for p, q in zip(expected, [0.5, 0.25, 0.25], strict=True) if p)
    assert metrics["td_error"].tolist() == pytest.approx([divergence], abs=1e-6)
    assert (metrics["loss"], metrics["q"]) == pytest.approx((0.5 * divergence, 0.75), abs=1e-6)


def test_explain_gives_the_return_distribution_of_the_best_legal_action():
    q, distribution = create_agent().explain(np.ones((2, 1), np.float32), np.array([[True, True], [True, False]]))
    np.testing.assert_allclose(q.values, [[0.75, 1.4], [0.75, np.nan]], rtol=1e-5)
    np.testing.assert_allclose(distribution.values, [[0.2, 0.2, 0.6], [0.5, 0.25, 0.25]], rtol=1e-5)
    assert (distribution.labels, distribution.is_histogram) == (["0", "1", "2"], True)


def test_the_player_receives_the_distribution():
    episode = create_small_run("rainbow").watch(max_steps=3)
    _, histogram = wb.widgets.EpisodePlayer(episode).state["readings"]
    assert histogram["isHistogram"]
    assert np.frombuffer(histogram["values"], np.float32).reshape(3, 51).sum(1) == pytest.approx(1)


def test_noisy_layer_equals_a_linear_layer_with_perturbed_weights():
    torch.manual_seed(0)
    layer, x, input_noise, output_noise = NoisyLinear(4, 3), torch.randn(5, 4), torch.randn(4), torch.randn(3)
    weight = layer.mean.weight + 0.25 * torch.outer(output_noise, input_noise)
    expected = x @ weight.T + layer.mean.bias + 0.25 * output_noise
    torch.testing.assert_close(layer(x, input_noise, output_noise), expected)


@pytest.mark.parametrize("distributional", [True, False])
def test_noise_is_trained_and_affects_exploration_but_not_greedy_values(distributional):
    run = create_small_run("rainbow", epsilon=0.0, distributional=distributional)
    scale = run.agent.network.layers[0].scale.weight
    initial_scale, obs = scale.clone(), np.zeros((8, 4), np.float32)
    run.train(40, progress=False)
    assert not torch.equal(scale, initial_scale)
    assert not run.agent.network.noise.any()
    assert len(np.unique(run.agent.predict_q(obs, True)[:, 0])) == 8
    assert np.ptp(run.agent.predict_q(obs)[:, 0]) < 1e-5


def test_returns_outside_the_atoms_warn():
    run = create_small_run("rainbow", Counter, min_value=-1, max_value=1, target_every=5)
    with pytest.warns(UserWarning, match="outside min_value=-1 to max_value=1"):
        run.train(40, progress=False)
    with pytest.raises(ValueError, match="must be less than max_value"):
        create_small_run("rainbow", min_value=5, max_value=5)


def test_a_subclass_inherits_rainbows_presets():
    algorithm = wb.Algorithm("my-rainbow", type("MyRainbow", (wb.Rainbow,), {}), wb.OffPolicyPipeline)
    assert wb.experiment(algorithm, "CartPole-v1").settings.prioritized
