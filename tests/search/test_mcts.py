from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch

import workbench as wb
from tests.search.models import Tables

both_rules = pytest.mark.parametrize("rule", [wb.PUCT(noise_fraction=0.25), wb.Gumbel()], ids=["puct", "gumbel"])


def search_chain(rewards, discounts, leaf_value, simulations, rule):
    """One action at each depth."""
    stepped = []

    def step(depth, action):
        stepped.append(int(depth[0]))
        value = np.array([leaf_value if depth[0] == len(rewards) - 1 else 0.0])
        return wb.Step(depth + 1, rewards[depth[0]], discounts[depth[0]], np.zeros((1, 1)), value)

    return wb.mcts(wb.Root(np.zeros(1, int), np.zeros((1, 1)), np.zeros(1)), step, simulations, rule), stepped


@both_rules
def test_move_into_an_opponent_win_has_q_minus_one(rule):
    result, _ = search_chain([0, 1], [-1, 0], 0, 1000, rule)
    assert result.q[0, 0] == pytest.approx(-1, abs=2e-3)
    assert result.tree.q[0, 2] == 1


def test_returns_are_backed_up_from_the_leaf():
    first, second = (search_chain([1, 2], [0.5, 0.5], 4, count, wb.PUCT())[0].tree for count in (1, 2))
    assert second.q[0, 2] == 4
    assert 2 * second.q[0, 1] - first.q[0, 1] == 3  # the second simulation's return, out of the mean of both


@both_rules
@pytest.mark.parametrize("predicted", [100, np.nan])
def test_terminal_node_has_its_reward_as_q_and_is_not_expanded(rule, predicted):
    result, stepped = search_chain([1], [0], predicted, 30, rule)
    assert (result.q[0, 0], result.visits[0, 0], stepped) == (1, 30, [0])


@both_rules
def test_model_never_receives_illegal_actions_or_terminal_states(rule):
    model, calls = Tables(3, 16, deep_masks=True, endings=0.3), []
    model.logits[~model.legal] = 50
    model.discount[model.start] = 0.9

    def step(state, action):
        calls.append(len(state))
        assert model.legal[state, action].all() and model.discount[state].all()
        return model.step(state, action)

    result = wb.mcts(model.root, step, 40, rule, temperature=5)
    assert calls == [16] * result.tree.visits[:, 1:].any(0).sum()
    assert not result.policy[~model.root.legal].any() and model.root.legal[range(16), result.action].all()
    assert np.isfinite(result.value).all() and result.policy.sum(1) == pytest.approx(1, abs=1e-5)


def test_model_is_called_once_per_simulation():
    model, calls = Tables(0), []
    wb.mcts(model.root, lambda state, action: calls.append(len(action)) or model.step(state, action), 17)
    assert calls == [4] * 17


def create_bandit(logits, rows=1, legal=None):
    logits = np.tile(np.array(logits, float), (rows, 1))
    root = wb.Root(None, logits, np.zeros(rows), legal)
    return root, lambda state, action: wb.Step(None, 0.0, 0.0, logits, np.zeros(rows))


def test_policy_is_the_visit_distribution_over_legal_actions():
    result = wb.mcts(*create_bandit([9, 0, 9, 1], legal=[[0, 1, 0, 1]]), 8)
    assert result.policy.tolist() == [[0, 0.25, 0, 0.75]]
    assert wb.mcts(*create_bandit([-np.inf, 0, -np.inf, 1]), 8).visits.tolist() == [[0, 2, 0, 6]]


@pytest.mark.parametrize(("temperature", "expected_fraction"), [(0, 1), (1e-9, 1), (0.5, 0.9), (1, 0.75), (1e9, 0.5)])
def test_temperature_scales_the_policy(temperature, expected_fraction):
    result = wb.mcts(*create_bandit([0, 1, -np.inf], 4000), 8, temperature=temperature)
    assert result.action.mean() == pytest.approx(expected_fraction, abs=0.025)


@pytest.mark.parametrize("alpha", [1e-4, 0.3, 5])
def test_root_noise_is_dirichlet_over_the_legal_actions(alpha):
    rule = wb.PUCT(noise_fraction=0.25, noise_alpha=alpha)
    prior = wb.mcts(*create_bandit([0, 0, 0, -np.inf], 8000), 1, rule).tree.prior[:, 0]
    noise = (prior[:, :3] - 0.25) / 0.25
    assert not prior[:, 3].any() and noise.sum(1) == pytest.approx(1, abs=1e-5)
    assert noise.var() == pytest.approx((1 / 3) * (2 / 3) / (3 * alpha + 1), rel=0.05)


def test_ties_are_broken_uniformly():
    assert np.bincount(wb.mcts(*create_bandit([0] * 4, 4000), 1).action) / 4000 == pytest.approx(0.25, abs=0.03)


@both_rules
def test_seed_determines_the_search_without_using_global_generators(rule):
    model, before = Tables(0, 32), (torch.get_rng_state(), np.random.get_state()[1].copy())
    first, same, other = (wb.mcts(model.root, model.step, 20, rule, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first.visits, same.visits) and not np.array_equal(first.visits, other.visits)
    assert np.array_equal(first.again().visits, first.visits) and first.again(simulations=5).visits.sum() == 5 * 32
    assert torch.equal(before[0], torch.get_rng_state()) and np.array_equal(before[1], np.random.get_state()[1])


FORMS = {
    "plain": torch.tensor,
    "float64": lambda x: torch.tensor(x).double(),
    "with gradient": lambda x: torch.tensor(x).requires_grad_(),
    "slice": lambda x: torch.tensor(np.repeat(x, 3, 0))[1::3],
    "column-major": lambda x: torch.tensor(np.asfortranarray(x)),
    "list": np.ndarray.tolist,
}
Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("form", [*FORMS, "a new one each call"])
@pytest.mark.parametrize("width", [3, 5000])
def test_outputs_and_states_may_have_any_layout(form, width):
    model, rng, received = Tables(0, deep_masks=True), np.random.default_rng(0), []
    images = torch.randn(997, 2, width, generator=torch.Generator().manual_seed(0))

    def pack_state(number):
        return {
            "index": torch.tensor(number),
            "more": [Pair(images[number][:, 1], number * 0.5), None, number.astype(object)],
        }

    def step(state, action):
        assert not torch.is_grad_enabled() and isinstance(action, torch.Tensor)
        received.append((state, action, state["index"].tolist(), action.tolist()))
        step_output = model.step(state["index"].numpy(), action.numpy())
        fields = [(FORMS.get(form) or rng.choice(list(FORMS.values())))(field) for field in step_output[1:5]]
        return wb.Step(pack_state(step_output.state), *fields, torch.tensor(step_output.legal))

    result = wb.mcts(model.root._replace(state=pack_state(model.start)), step, 30)
    expected = wb.mcts(model.root, model.step, 30)
    assert np.array_equal(result.tree.nodes, expected.tree.nodes)
    assert result.tree.state(2, 30)["index"] == expected.tree.state(2, 30)
    for state, action, numbers, actions in received:  # the model may retain its inputs
        pair, none_value, objects = state["more"]
        assert (state["index"].tolist(), action.tolist(), none_value, objects.tolist()) == (
            numbers,
            actions,
            None,
            numbers,
        )
        assert torch.equal(pair.left, images[numbers, 1]) and (2 * pair.right).tolist() == numbers


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_integer_root_state_does_not_round_later_states(zeros):
    def step(state, action):
        return wb.Step(state + 0.5, 0.0, 1.0, zeros((1, 1)), zeros(1))

    tree = wb.mcts(wb.Root(zeros(1, dtype=int), zeros((1, 1)), zeros(1)), step, 5).tree
    assert [float(tree.state(0, node)) for node in range(6)] == [0, 0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_keeps_its_device_and_dtype(device, dtype):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    start = torch.zeros(2, 3, dtype=dtype, device=device)

    def step(state, action):
        assert (state.dtype, state.device, action.device) == (dtype, start.device, start.device)
        return wb.Step(state + 1, (action == 2).to(dtype), 0.5, state * 0, state[:, 0] * 0)

    assert wb.mcts(wb.Root(start, start, start[:, 0]), step, 30).action.tolist() == [2, 2]


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_support_decodes_outputs_with_a_bin_axis(convert):
    model, support = Tables(0), wb.Support(300)

    def encode_logits(values):
        return convert(np.log(support.encode(values) + 1e-30))

    def step(state, action):
        step_output = model.step(state, action)
        return step_output._replace(
            value=encode_logits(step_output.value),
            reward=encode_logits(step_output.reward) if state[0] % 2 else step_output.reward,
        )

    result = wb.mcts(model.root._replace(value=encode_logits(model.root.value)), step, 20, support=support)
    expected = wb.mcts(model.root, model.step, 20)
    assert np.array_equal(result.visits, expected.visits) and result.value == pytest.approx(expected.value, abs=1e-4)


def make_corrupter(value, index=2):
    def corrupt(field):
        field = np.array(field)
        field[index] = value
        return field

    return corrupt


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("prior_logits", make_corrupter(np.nan, (2, 1)), "row 2 .* prior_logits holds NaN"),
        ("prior_logits", make_corrupter(np.inf), "row 2 .* prior_logits holds NaN or .inf"),
        ("prior_logits", make_corrupter(-np.inf), "row 2 .* no legal action"),
        ("legal", make_corrupter(False), "row 2 .* no legal action"),
        ("value", make_corrupter(np.nan), "row 2 .* value is not finite"),
        ("reward", make_corrupter(np.inf), "row 2 of the Step of simulation 3, reward is not finite"),
        ("discount", make_corrupter(np.nan), "row 2 .* discount"),
        ("discount", make_corrupter(1.5), "row 2 .* discount"),
        ("value", lambda field: field[:1], r"value has shape \[1\], but must have \[4\]"),
        ("value", lambda field: np.zeros((4, 601)), "need a support"),
        ("legal", lambda field: field[:, :3], r"legal has shape \[4, 3\], but must have \[4, 5\]"),
        ("prior_logits", lambda field: field[0], r"prior_logits .*\[5\]"),
        ("state", lambda field: field[:3], r"state has shape \[3\]"),
    ],
)
def test_invalid_output_error_names_field_and_row(field, change, message, convert):
    model, calls = Tables(0, deep_masks=True), []

    def step(state, action):
        calls.append(state)
        step_output = model.step(state, action)
        step_output = (
            step_output._replace(**{field: change(getattr(step_output, field))}) if len(calls) == 3 else step_output
        )
        return wb.Step(*map(convert, step_output[:6]))

    with pytest.raises(ValueError, match=message):
        wb.mcts(model.root, step, 10)
    if field in wb.Root._fields:
        with pytest.raises(ValueError, match=message):
            wb.mcts(model.root._replace(**{field: convert(change(getattr(model.root, field)))}), model.step, 10)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_non_finite_bin_raises(invalid_value):
    logits = make_corrupter(invalid_value, (1, 3))(np.zeros((2, 21)))
    with pytest.raises(wb.NonFiniteError, match="row 1 of the Root, value"):
        wb.mcts(wb.Root(None, np.zeros((2, 2)), logits), None, support=wb.Support(10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulations": 0}, "simulations"),
        ({"simulations": 2.5}, "simulations"),
        ({"simulations": 10**12}, "simulations"),
        ({"rule": wb.PUCT}, "rule must be"),
        ({"support": 300}, "support must be"),
        ({"temperature": -1}, "temperature"),
        ({"step": lambda state, action: (state, 0)}, "must return a wb.Step"),
        ({"root": wb.Root("board", np.zeros((1, 2)), [0])}, "Root.state must be"),
    ],
)
def test_invalid_argument_raises(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.mcts(**{"root": Tables(0).root, "step": Tables(0).step} | options)


def test_oversized_trees_raise_before_allocation():
    with pytest.raises(MemoryError, match="simulations"):
        wb.mcts(*create_bandit([0] * 1000, 1000), 10**6)


def test_state_with_temporary_tensors_is_stored_correctly():
    class CloningDict(UserDict):
        def __getitem__(self, key):
            return self.data[key].clone()

    def step(state, action):
        return wb.Step(CloningDict(a=state["a"] + 1), 0.0, 1.0, np.zeros((1, 1)), np.zeros(1))

    tree = wb.mcts(wb.Root(CloningDict(a=torch.zeros(1, 4)), np.zeros((1, 1)), np.zeros(1)), step, 5).tree
    assert [tree.state(0, node)["a"].tolist() for node in range(6)] == [[node] * 4 for node in range(6)]


def test_model_may_mutate_object_states():
    def step(state, action):
        state[0].append(int(action[0]))
        return wb.Step(state, 0.0, 1.0, np.zeros((1, 2)), np.zeros(1))

    start = np.empty(1, object)
    start[0] = []
    tree = wb.mcts(wb.Root(start, np.zeros((1, 2)), np.zeros(1)), step, 9).tree
    assert all(tree.state(0, node) == tree.action[0, tree.path(0, node)[1:]].tolist() for node in range(10))


def test_network_may_run_under_autocast():
    def step(state, action):
        return wb.Step(state @ torch.ones(2, 2), 0.0, 1.0, torch.zeros(1, 1), torch.zeros(1))

    with torch.autocast("cpu"):
        tree = wb.mcts(wb.Root(torch.ones(1, 2), torch.zeros(1, 1), torch.zeros(1)), step, 3).tree
    assert tree.state(0, 3).tolist() == [8, 8]
