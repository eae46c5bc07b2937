"""After any edit by the user, an update equals the one that eager torch and `torch.optim.Adam` make."""

import argparse
import copy
import dataclasses
import functools
import operator
import sys
from collections import ChainMap, UserDict, defaultdict
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import workbench as wb
from tests.toys import create_small_run
from workbench.agents import dqn, sac
from workbench.nets import mlp

SPACES = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)
LAYER_INDICES = (0, 2, 4)


def create_agent(**options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    agent = wb.DQN(*SPACES, network=network, lr=0.01, target_every=2, tau=0.5, seed=0, **options)
    agent.optimizer.eps = 1e-4  # or the rounding error of a gradient near 0 decides a whole step
    return agent


def draw_batch(rng):
    obs, next_obs = rng.normal(size=(2, 16, 4)).astype(np.float32)
    reward, discount = rng.random((2, 16), np.float32)
    return wb.Batch(obs=obs, action=rng.integers(2, size=16), reward=reward, next_obs=next_obs, discount=discount)


class EagerReference:
    """DQN's update in plain torch, on a copy of an agent."""

    def __init__(self, agent):
        self.agent, self.update_count = copy.deepcopy(agent), 0
        self.pairs = list(zip(self.agent.target.parameters(), self.agent.network.parameters(), strict=True))
        self.optimizer = torch.optim.Adam(self.agent.network.parameters(), foreach=False)

    def update(self, batch):
        agent = self.agent
        self.optimizer.zero_grad()
        self.optimizer.param_groups[0].update(lr=agent.lr, eps=agent.optimizer.eps)
        for parameter, state in self.optimizer.state.items():
            if state and state["exp_avg"].shape != parameter.shape:
                state.clear()
        loss = agent.loss(agent, wb.Batch(batch.to("cpu"), weight=torch.ones(16)))[0]
        loss.backward()
        nn.utils.clip_grad_norm_(agent.network.parameters(), agent.max_grad_norm)
        self.optimizer.step()
        self.update_count += 1
        if self.update_count % 2 == 0:
            for target, online in self.pairs:
                target.data.lerp_(online.data, agent.tau)
        return loss.item()


def assert_update_matches(agent, reference, rng, message=""):
    batch = draw_batch(rng)
    assert agent.update(batch)["loss"] == pytest.approx(reference.update(batch), rel=1e-3, abs=1e-6), message
    torch.testing.assert_close(agent.state_dict(), reference.agent.state_dict(), atol=2e-4, rtol=0, msg=message or None)
    expected = reference.agent.network(torch.from_numpy(batch.obs)).detach()
    np.testing.assert_allclose(agent.explain(batch.obs)[0].values, expected, atol=1e-3, err_msg=message)


def choose_weight(agent, rng):
    return list(agent.network[rng.choice(LAYER_INDICES)].parameters())[rng.integers(2)]


def store_column_major(agent, rng):
    weight = choose_weight(agent, rng)
    weight.data = weight.data.t().contiguous().t()


def store_with_gaps(agent, rng):
    weight = choose_weight(agent, rng)
    with torch.no_grad():
        weight.set_(torch.stack([weight, weight], -1)[..., 1])


def store_contiguously(agent, rng):
    for weight in agent.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)


def transpose_in_place(agent, rng):
    with torch.no_grad():
        next(item for item in agent.network[2].parameters() if item.ndim == 2).t_()


def resize_hidden_layers(agent, rng):
    width = int(rng.choice([item for item in (4, 6, 8, 12) if item != len(agent.network[0].bias)]))
    for network in (agent.network, agent.target.network):
        for index, shape in zip(LAYER_INDICES, [(width, 4), (width, width), (2, width)], strict=True):
            for weight in network[index].parameters():
                weight.data = torch.tensor(rng.normal(0, 0.3, shape[: weight.ndim]), dtype=torch.float32)


def alias_biases(agent, rng):
    agent.network[2].bias.data = agent.network[0].bias.data


def toggle_freezing(agent, rng):
    weight = choose_weight(agent, rng)
    if weight is not agent.network[4].bias:
        weight.requires_grad_(not weight.requires_grad)


def replace_activation(agent, rng):
    agent.network[rng.choice([1, 3])] = [nn.ReLU, nn.Tanh, nn.Softplus][rng.integers(3)]()


def toggle_instance_forward(agent, rng):
    if vars(agent.network[3]).pop("forward", None) is None:
        agent.network[3].forward = torch.sigmoid


def change_settings(agent, rng):
    agent.lr, agent.max_grad_norm, agent.tau = rng.uniform(0.001, 0.02), rng.uniform(0.05, 1), rng.random()
    agent.double, agent.optimizer.eps = bool(rng.integers(2)), rng.choice([1e-3, 1e-4]).item()


def scale_weight(agent, rng):
    choose_weight(agent, rng).data.mul_(0.5)


def replace_loss(agent, rng):
    factor = rng.uniform(0.5, 2)
    agent.loss = [wb.dqn_loss, lambda agent, batch: (factor * wb.dqn_loss(agent, batch)[0], {})][rng.integers(2)]


AGENT_EDITS = [store_column_major, store_with_gaps, store_contiguously, transpose_in_place, resize_hidden_layers]
AGENT_EDITS += [alias_biases, toggle_freezing, toggle_freezing, replace_activation, toggle_instance_forward]
AGENT_EDITS += [change_settings, scale_weight, replace_loss]
PATCHES = [
    (dqn, "huber_loss", functional.mse_loss),
    (dqn, "huber_loss", functools.partial(functional.huber_loss, delta=0.1)),
    (functional.huber_loss, "__defaults__", ("mean", 0.2, None)),
    (functional, "relu", functional.leaky_relu),
    (torch, "tanh", torch.sigmoid),
    (nn.Tanh, "forward", nn.Sigmoid.forward),
    (nn.Linear, "forward", lambda self, x: 0.5 * functional.linear(x, self.weight, self.bias)),
    (torch.Tensor, "mean", torch.Tensor.sum),
]


@pytest.mark.filterwarnings("ignore:compile=True cannot")
@pytest.mark.parametrize("seed", range(6))
def test_updates_match_eager_torch_after_random_edits(seed, monkeypatch):
    rng, agent = np.random.default_rng(seed), create_agent(compile=seed % 2 == 1)
    reference, edit_names = EagerReference(agent), []
    for _ in range(14):
        for _ in range(3):
            assert_update_matches(agent, reference, rng, f"after {edit_names}")
        if rng.random() < 0.3:
            monkeypatch.undo()
            monkeypatch.setattr(*(patch := PATCHES[rng.integers(len(PATCHES))]))
            edit_names.append(patch[1])
        else:
            edit, edit_seed = rng.choice(AGENT_EDITS), rng.integers(2**32)
            for edited in (agent, reference.agent):
                edit(edited, np.random.default_rng(edit_seed))
            edit_names.append(edit.__name__)


def test_guards_hold_after_another_tool_has_disabled_its_monitoring_events():
    monitoring, rng, agent = sys.monitoring, np.random.default_rng(0), create_agent()
    agent.tape = False
    monitoring.use_tool_id(4, "other")
    monitoring.register_callback(4, monitoring.events.PY_START, lambda *_: monitoring.DISABLE)
    monitoring.set_events(4, monitoring.events.PY_START)
    agent.update(draw_batch(rng))
    monitoring.set_events(4, 0)
    monitoring.free_tool_id(4)
    agent = create_agent()
    reference = EagerReference(agent)
    for factor in (1, 3):
        agent.double = reference.agent.double = factor == 1
        agent.optimizer.eps = reference.agent.optimizer.eps = 1e-3 * factor**4
        for _ in range(2):
            assert_update_matches(agent, reference, rng)
    assert agent.dispatcher.program_count == 2


@pytest.mark.parametrize("patch", PATCHES, ids=operator.itemgetter(1))
def test_patch_invalidates_a_tape_and_its_removal_restores_one(patch, monkeypatch):
    rng, agent = np.random.default_rng(0), create_agent()
    reference = EagerReference(agent)
    for change in (lambda: None, lambda: monkeypatch.setattr(*patch), monkeypatch.undo):
        change()
        for _ in range(2):
            assert_update_matches(agent, reference, rng)
    assert agent.dispatcher.program_count == 2


def test_parametrization_takes_effect():
    rng, agent = np.random.default_rng(0), create_agent(compile=True)
    reference = EagerReference(agent)
    for step in range(8):
        for edited in (agent, reference.agent) if step == 3 else ():
            parametrize.register_parametrization(edited.network[2], "weight", nn.Tanh())
        assert_update_matches(agent, reference, rng)


def test_replaced_target_weights_follow_the_online_network():
    rng, agent = np.random.default_rng(0), create_agent()
    agent.update(draw_batch(rng))
    agent.target.load_state_dict({name: 0 * item for name, item in agent.target.state_dict().items()}, assign=True)
    agent.update(draw_batch(rng))
    torch.testing.assert_close(agent.target.network[0].weight, 0.5 * agent.network[0].weight)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("compile", [False, True])
def test_layer_of_another_dtype_falls_back_to_torch_adam(dtype, compile):
    class CastingLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(self.weight.dtype)).float()

    rng, agent = np.random.default_rng(0), wb.DQN(*SPACES, network=CastingLinear(4, 2), lr=0.1, compile=compile)
    agent.to(dtype)
    reference = EagerReference(agent)
    reference.update_count = 0.5  # the agent's target does not move in so few updates
    for batch in [draw_batch(rng) for _ in range(4)]:
        agent.update(batch), reference.update(batch)
    tolerance = 1e-5 if dtype is torch.float64 else 0.02
    torch.testing.assert_close(agent.network.weight, reference.agent.network.weight, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda agent: setattr(agent.network[2].bias, "data", torch.zeros(1).expand(8)), "share memory"),
        (lambda agent: agent.network[2].weight.data.untyped_storage().resize_(4), "storage"),
        (lambda agent: agent.network[2].double(), "dtype"),
        (lambda agent: agent.half(), "dtype"),
        (lambda agent: setattr(agent.network[2].weight, "data", agent.network[2].weight.data[:4]), "size|shape"),
        (lambda agent: setattr(agent.network[2], "bias", agent.network[0].bias), "has been replaced"),
    ],
)
def test_invalid_weights_raise_before_any_step(edit, message):
    batch, agent = draw_batch(np.random.default_rng(0)), create_agent()
    agent.update(batch)
    edit(agent)
    expected = agent.network[4].weight.clone()
    with pytest.raises(RuntimeError, match=message):
        agent.update(batch)
    assert torch.equal(agent.network[4].weight, expected)


def test_library_constants_and_methods_are_guarded(monkeypatch):
    run, options = create_small_run("sac"), SimpleNamespace(weight=1.0)
    run.train(30, progress=False)
    batch, sample = run.buffer.sample(16), wb.SAC.sample

    def sample_weighted(self, obs):
        action, log_prob = sample(self, obs)
        return action, options.weight * log_prob

    for change in (
        lambda: monkeypatch.setattr(sac, "LOG_STD_RANGE", (-3.0, -2.0)),
        lambda: monkeypatch.setitem(mlp._ACTIVATIONS, "relu", torch.sigmoid_),
        lambda: monkeypatch.setattr(wb.SAC, "temperature", property(lambda self: torch.tensor(3.0))),
        lambda: monkeypatch.setattr(wb.SAC, "sample", sample_weighted),
        lambda: setattr(options, "weight", 0.0),
    ):
        change()
        eager = copy.deepcopy(run.agent)
        eager.tape = False
        for _ in range(2):
            actual, expected = run.agent.update(batch), eager.update(batch)
            assert actual["actor_loss"] == pytest.approx(expected["actor_loss"], rel=1e-3)


@dataclasses.dataclass
class Config:
    coef: float = 1.0

    @property
    def alias(self):
        return self.coef


@dataclasses.dataclass(slots=True)
class SlottedConfig:
    coef: float = 1.0


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Delegate:
    def __init__(self, **values):
        self.values = values

    def __getattr__(self, name):
        return self.values[name]


def read_default(coef=1.0):
    return coef


def set_attribute(holder):
    holder.coef = 5.0


def set_item(holder):
    holder["coef"] = 5.0


NAME = "".join(["co", "ef"])
SOURCES = {
    "dataclass": (Config, lambda holder: holder.coef, set_attribute),
    "slots": (SlottedConfig, lambda holder: holder.coef, set_attribute),
    "property": (Config, lambda holder: holder.alias, set_attribute),
    "namespace": (lambda: argparse.Namespace(coef=1.0), lambda holder: holder.coef, set_attribute),
    "class attribute": (
        lambda: type("A", (), {"coef": 1.0})(),
        lambda item: item.coef,
        lambda item: set_attribute(type(item)),
    ),
    "shadowed class attribute": (lambda: type("A", (), {"coef": 1.0})(), lambda holder: holder.coef, set_attribute),
    "getattr default": (SimpleNamespace, lambda holder: getattr(holder, "coef", 1.0), set_attribute),
    "__getattr__": (lambda: Delegate(coef=1.0), lambda holder: holder.coef, lambda holder: set_item(holder.values)),
    "attribute dict": (lambda: AttributeDict(coef=1.0), lambda holder: holder.coef, set_item),
    "ChainMap": (lambda: ChainMap({}, {"coef": 1.0}), lambda holder: holder["coef"], set_item),
    "UserDict": (lambda: UserDict(coef=1.0), lambda holder: holder.get("coef"), set_item),
    "defaultdict": (lambda: defaultdict(lambda: 1.0), lambda holder: holder["coef"], set_item),
    "Batch": (lambda: wb.Batch.wrap({"coef": 1.0}), lambda holder: holder.coef, set_item),
    "nested": (
        lambda: [({"coef": 1.0},)],
        lambda holder: MappingProxyType(holder[0][0])["coef"],
        lambda holder: set_item(holder[0][0]),
    ),
    "default argument": (
        lambda: type(read_default)(read_default.__code__, globals(), argdefs=(1.0,)),
        lambda function: function(),
        lambda function: setattr(function, "__defaults__", (5.0,)),
    ),
    "distribution": (
        lambda: torch.distributions.Normal(torch.ones(()), torch.ones(()), validate_args=False),
        lambda prior: prior.stddev,
        lambda prior: setattr(prior, "scale", torch.tensor(5.0)),
    ),
    "layer attribute": (
        lambda: nn.LeakyReLU(1.0),
        lambda layer: -layer(-torch.ones(())),
        lambda layer: setattr(layer, "negative_slope", 5.0),
    ),
    "computed getattr": (Config, lambda holder: getattr(holder, NAME), set_attribute),
    "eager attrgetter": (Config, lambda holder: operator.attrgetter(NAME)(holder), set_attribute),
    "eager __dict__": (Config, lambda holder: holder.__dict__[NAME], set_attribute),
    "eager vars": (Config, lambda holder: vars(holder)[NAME], set_attribute),
}


@pytest.mark.parametrize("source", SOURCES)
def test_compiled_loss_reads_the_current_value(source, recwarn):
    create_holder, read_value, change_value = SOURCES[source]
    holder, batch = create_holder(), draw_batch(np.random.default_rng(0))

    def compute_loss(agent, batch):
        return agent.network(batch.obs).sum(), {"coef": torch.ones(()) * read_value(holder)}

    agent = create_agent(loss=compute_loss, compile=True)
    assert [agent.update(batch)["coef"] for _ in range(3)] == [1, 1, 1]
    change_value(holder)
    assert [agent.update(batch)["coef"] for _ in range(3)] == [5, 5, 5]
    is_eager = source.startswith("eager")
    assert (agent.dispatcher.program_count, bool(recwarn.list)) == (0 if is_eager else 1, is_eager), recwarn.list[
        0
    ].message
