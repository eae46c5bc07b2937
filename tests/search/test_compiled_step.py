import numpy as np
import pytest
import torch

import workbench as wb
from tests.simulated_cuda import NEEDS_CUDA, simulate_graphs
from tests.toys import create_small_run
from workbench.agents.compiled_step import DeviceState

DEVICES = ["simulated cuda", pytest.param("cuda", marks=NEEDS_CUDA)]


def select_device(name, monkeypatch):
    if name == "simulated cuda":
        simulate_graphs(monkeypatch)
        monkeypatch.setattr(DeviceState, "is_needed", staticmethod(lambda device: True))
    return "cuda" if name == "cuda" else "cpu"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.embedding = torch.nn.Linear(8, 8 + 3 + 2), torch.nn.Parameter(torch.randn(3, 13))
        self.discount = 0.9

    def create_root(self, row_count):
        latent = torch.randn(row_count, 8, generator=torch.Generator().manual_seed(row_count)).to(self.embedding.device)
        return wb.Root({"latent": latent, "past": [latent * 0, None]}, np.eye(row_count, 3), np.zeros(row_count))

    def forward(self, state, action):
        hidden = self.layer(state["latent"] + state["past"][0]) + self.embedding.index_select(0, action)
        latent, logits, value, reward = hidden.split([8, 3, 1, 1], 1)
        return wb.Step({"past": [state["latent"], None], "latent": latent.tanh()}, reward, self.discount, logits, value)


def assert_searches_equal(actual, expected):
    assert np.array_equal(actual.visits, expected.visits)
    assert actual.value == pytest.approx(expected.value, abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_compiled_step_equals_eager_and_follows_changes(device, monkeypatch):
    device = select_device(device, monkeypatch)
    model = Model().to(device)
    step = wb.compile_step(model)
    for row_count, discount in [(4, 0.9), (4, 0.9), (7, 0.9), (4, 0.9), (4, -0.5)]:
        root, model.discount = model.create_root(row_count), discount
        model.layer.weight.detach().mul_(1.2)
        actual, expected = (wb.mcts(root, function, 20, wb.Gumbel()) for function in (step, model))
        assert_searches_equal(actual, expected)
        latents = [torch.as_tensor(result.tree.state(1, 20)["latent"]) for result in (actual, expected)]
        assert latents[0].device.type == device and torch.allclose(*latents, atol=1e-4)
    assert {choice.reason for choice in step._dispatcher.choices.values()} == {""}


def test_compiled_step_works_with_adapters_masks_and_integer_roots():
    def step(position, action):
        position = position + action - 0.5
        return wb.Step(
            position, -position.abs(), 0.9, torch.zeros(2, 2), position * 0, torch.stack([position > -1] * 2, 1) | True
        )

    root, compiled = wb.Root(torch.tensor([2, -3]), np.eye(2), np.zeros(2)), wb.compile_step(step)
    for _ in range(3):
        assert_searches_equal(wb.mcts(root, compiled, 12), wb.mcts(root, step, 12))
    assert_searches_equal(*(wb.mcts(*wb.sampled_actions(root, function, 2), 12) for function in (compiled, step)))


def test_step_that_branches_on_a_tensor_runs_eagerly():
    def step(position, action):
        reward = action * 1.0 if position.sum() > 3 else action * -1.0
        return wb.Step(position + action, reward, 0.9, torch.zeros(2, 2), torch.zeros(2))

    root = wb.Root(torch.ones(2), np.eye(2), np.zeros(2))
    with pytest.warns(UserWarning, match="runs in plain torch"):
        assert_searches_equal(wb.mcts(root, wb.compile_step(step), 20), wb.mcts(root, step, 20))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("muzero", "CartPole-v1"), ("sampled-efficientzero", "Pendulum-v1"), ("stochastic-muzero", "CartPole-v1")],
)
def test_muzero_keeps_its_latents_on_the_device(algorithm, env, device, monkeypatch):
    reference = create_small_run(algorithm, env).agent
    for parameter in reference.parameters():
        parameter.detach().normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    obs = np.random.default_rng(0).normal(size=(6, *reference.observation_space.shape)).astype(np.float32)
    expected = {count: reference.search(obs[:count]) for count in (3, 6)}
    device = select_device(device, monkeypatch)
    agent = create_small_run(algorithm, env, device=device).agent
    agent.load_state_dict(reference.state_dict())
    for count in (3, 6, 3):
        actual = agent.search(obs[:count])
        assert_searches_equal(actual, expected[count])
        latent = actual.tree.state(0, 5)[0]
        assert isinstance(latent, torch.Tensor) and latent.device.type == device
    assert agent.dispatcher.choices["_infer_in_place"].executor.name == "cuda_graph"
