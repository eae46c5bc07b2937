"""Each operation that is lowered, against torch itself."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.nets.test_executors import bind_executor
from workbench.execution.cpu import gemm
from workbench.execution.cpu.replay import CpuReplayExecutor


@pytest.fixture(autouse=True)
def _disable_matrix_hardware(monkeypatch):
    monkeypatch.setattr(gemm, "HAS_MATRIX_HARDWARE", False)


def assert_replay_matches(function, draw_inputs, is_native=True, **tolerance):
    """Records on one draw of the inputs, and checks that and two more against plain torch."""

    def call_on_arrays(arrays):
        return function(*map(torch.from_numpy, arrays))

    run = bind_executor(executor := CpuReplayExecutor(), call_on_arrays)
    for _ in range(3):
        arrays = draw_inputs()
        actual = run(arrays)
        expected = call_on_arrays(tuple(array.copy() for array in arrays))
        for tensor, reference in zip(actual, expected, strict=True):
            torch.testing.assert_close(torch.from_numpy(tensor), reference.detach(), equal_nan=True, **tolerance)
    if is_native:
        assert executor.fallback_operators == []


def with_gradients(function):
    def differentiate(*inputs):
        leaves = [tensor.requires_grad_() for tensor in inputs]
        result = function(*leaves)
        if not result.requires_grad:
            return (result,)
        gradients = torch.autograd.grad(result, leaves, result.detach() + 1, allow_unused=True)
        return result, *(gradient for gradient in gradients if gradient is not None)

    return differentiate


OPERATIONS = {
    "arithmetic": lambda a, b: (a + b) * (1 - a) / (b.abs() + 2) - torch.add(a, b, alpha=3) + 1 / (a.square() + 1),
    "broadcasts": lambda a, b: a[:, :1] * b[0] - b[..., :1, None].transpose(1, 2) + a.mean(),
    "in place": lambda a, b: (a * 1).add_(b).mul_(2).clamp_(-1, 1).transpose(0, 2).sub_(1),
    "transcendentals": lambda a, b: (
        a.exp() + (b.abs() + 1).log() + a.tanh() + b.sigmoid() + (a * a + 1).sqrt() + a.abs().log1p()
    ),
    "softplus": lambda a, b: F.softplus(a * 15) + F.softplus(b, beta=2),
    "relu": lambda a, b: a.relu() + (a * b).relu_(),
    "extremes": lambda a, b: torch.minimum(a, b) + torch.maximum(a, -b) + a.clamp(min=0.1) + b.clamp(max=0.2),
    "comparisons": lambda a, b: torch.where((a > b) & ~(a <= 0) | (b >= 1), a, b).masked_fill(a < -1, 3) * (a != b),
    "sums": lambda a, b: a.sum(0) + b.mean((0, 2))[:, None] + a.sum(-1, keepdim=True).mean(0) + b.sum(1)[0],
    "variance": lambda a, b: (a.std() + b.var(1).sum() + a.std(2, correction=0)).detach(),
    "minimum and maximum": lambda a, b: a.amin(0) + b.amax((0, 1)) + a.detach().max(0).values,
    "indices": lambda a, b: torch.stack((a.argmax(1), b.max(1).indices, (a > 0).sum(1))),
    "softmax": lambda a, b: a.softmax(1) + b.log_softmax(2) + a.log_softmax(0),
    "layer norm": lambda a, b: F.layer_norm(a, a.shape[-1:], b[0, 0], b[1, 0]) + F.layer_norm(b, b.shape[1:]),
    "losses": lambda a, b: F.huber_loss(a, b.detach(), reduction="none", delta=0.5) + F.mse_loss(a, b.detach()),
    "reduced losses": lambda a, b: F.huber_loss(a, b.detach()) + F.mse_loss(a, b.detach(), reduction="sum"),
    "joins": lambda a, b: torch.cat((a, b[:, 1:], a[:, ::2]), 1).sum(1) + torch.stack((a, b), -1)[:, 0, :, 1],
    "gather": lambda a, b: a.gather(1, b.argmax(1, keepdim=True).expand(-1, 2, -1)),
    "products": lambda a, b: a @ b.transpose(1, 2) + a[0] @ b[1].t() + a.flatten().dot(b.flatten()),
    "activations": lambda a, b: F.silu(a * 3) + F.gelu(b * 3) + F.gelu(a, approximate="tanh") + F.mish(b * 9),
    "piecewise activations": lambda a, b: F.elu(a, 0.5) + F.selu(b) + F.elu_(a * b) + F.leaky_relu(a) + F.relu6(b * 5),
    "rounding": lambda a, b: a.floor() + (3 * b).ceil() + (2 * a).round() * b + (5 * b).long().float(),
    "powers": lambda a, b: a**3 + (b.abs() + 1).rsqrt() + (a.abs() + 1) ** -2 + (b.abs() + 1).detach() ** 0.5,
    "mixtures": lambda a, b: torch.lerp(a, b, 0.7) + torch.addcdiv(a, b, a.abs() + 1, value=2) + a.clamp_max(0.3),
    "logic": lambda a, b: a * torch.logical_or(a > 1, b.relu()) + b * a.log().isnan(),
    "extremes along an axis": lambda a, b: (
        a.max(1).values + b.min(1)[0] + a.argmin(1) + b.detach().min() + a.detach().max()
    ),
    "norms": lambda a, b: F.normalize(a, dim=1) + b / b.abs().mean(-1, keepdim=True) + a.norm(1, 2, True),
    "group norm": lambda a, b: F.group_norm(a, a.shape[1], b[0, :, 0], b[1, :, 0]) + F.group_norm(b, 1),
    "cross-entropy": lambda a, b: (
        F.binary_cross_entropy_with_logits(a * 9, b.sigmoid(), reduction="none")
        + F.binary_cross_entropy_with_logits(
            b, a.detach().sigmoid(), a.detach().abs(), pos_weight=b.detach()[0, 0].abs()
        )
        + F.logsigmoid(a * 20)
        + F.smooth_l1_loss(a, b.detach(), beta=0.5)
    ),
    "scatter": lambda a, b: a.scatter(1, b.argmax(1, keepdim=True), 2.0).scatter_add(2, a.argmax(2, True), b[..., :1]),
    "index_select": lambda a, b: (
        a.index_select(1, b.argmax(1)[0]).sum(1) + b.index_add(0, a.argmax(0)[0, :2], a[:2])[:, 0]
    ),
    "index": lambda a, b: (
        a[torch.arange(len(a)), b[..., 0].argmax(1) + -2]
        + b[:, a.argmax(1)].sum((1, 2))
        + a[b[:, :, 0].argmax(0)].sum(0)[:2].sum()
    ),
    "embedding": lambda a, b: F.embedding(a.argmax(1), b[0], padding_idx=1),
    "fills": lambda a, b: (
        a + torch.full_like(a, 2) + torch.ones(a.shape[-1]) + a.new_zeros(1) + torch.tensor(1.0).add_(1)
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_and_its_gradient_match_torch(name):
    rng = np.random.default_rng(0)
    for shape in [(2, 3, 5), (3, 17, 33)]:
        assert_replay_matches(
            with_gradients(OPERATIONS[name]),
            lambda shape=shape: tuple(rng.standard_normal((2, *shape), np.float32)),
            rtol=1e-3,
            atol=1e-4 * np.prod(shape) ** 0.5,
        )


def test_transcendentals_are_accurate_over_the_whole_range_and_propagate_nans():
    sizes = np.concatenate([np.geomspace(1e-20, 80, 500), [0, 100, 1e30, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    functions = (torch.exp, torch.tanh, torch.sigmoid, F.softplus, torch.relu, torch.abs, lambda x: x.clamp(-1, 1))
    functions += (torch.log, torch.log1p, F.elu, torch.floor, torch.round, lambda x: (x * 1e-22).log())
    assert_replay_matches(
        lambda x: tuple(f(x) for f in (*functions, torch.amax, torch.argmax)), lambda: (x,), rtol=2e-6, atol=1e-37
    )


def test_saturating_functions_stay_within_their_limits():
    sizes = np.concatenate([np.linspace(3, 12, 100_000), [1e6]]).astype(np.float32)
    run = bind_executor(CpuReplayExecutor(), lambda x: (torch.from_numpy(x).tanh(), F.gelu(-torch.from_numpy(x))))
    tanh, gelu = run(sizes)
    assert tanh.max() == tanh[-1] == 1 and gelu.max() == gelu[-1] == 0


@pytest.mark.parametrize("seed", range(30))
def test_elementwise_operators_match_torch_on_any_view(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 7, 8, 9, 16, 17, 40], 3)
    orders = [rng.permutation(3).tolist() for _ in range(3)]
    indices = [tuple(rng.choice([slice(size), slice(1, None, 2), slice(1)]) for size in shape) for _ in range(2)]

    def compute(*inputs):
        a, b, target = (x.permute(*np.argsort(order).tolist()) for x, order in zip(inputs, orders, strict=True))
        a, b, target = a[indices[0]], b[indices[1]], target.clone()
        target[tuple(map(slice, shape))].mul_(a).add_(b).tanh_()
        return target, torch.where(a > b, a, b.exp()), a.contiguous(), (a * b).sum((0, 2))

    def draw_inputs():
        return tuple(rng.standard_normal(2 * shape[order], np.float32) for order in orders)

    assert_replay_matches(compute, draw_inputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [512, 1024, 2051, 20_000])
def test_sums_over_long_batches_match_torch(rows):
    rng = np.random.default_rng(0)

    def compute(x, weight, bias):
        return torch.addmm(bias, x, weight).relu() + x.flatten().dot(x.flatten().sign()).sign()

    shapes = (rows, 5), (5, 16), (16,)
    assert_replay_matches(
        with_gradients(compute),
        lambda: tuple(rng.integers(-1, 2, shape).astype(np.float32) for shape in shapes),
        rtol=0,
        atol=0,
    )


POOLS = {
    "max": lambda x: F.max_pool2d(x.relu(), 2),
    "overlapping max": lambda x: F.max_pool2d(x, (3, 2), (2, 1), (1, 0)),
    "average": lambda x: F.avg_pool2d(x, 2),
    "overlapping average": lambda x: F.avg_pool2d(x, (3, 2), 1, 1),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 3)) + F.adaptive_avg_pool2d(x, 1),
    "1-D": lambda x: F.max_pool1d(x[:, :, 0], 2) + F.avg_pool1d(x[:, :, 1], 2),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", POOLS)
def test_pooling_matches_torch(name, layout):
    rng = np.random.default_rng(0)
    for channels in (1, 3, 16):
        assert_replay_matches(
            with_gradients(lambda x: POOLS[name](x.contiguous(memory_format=layout))),
            lambda channels=channels: (rng.standard_normal((2, channels, 9, 18), np.float32),),
            rtol=1e-4,
            atol=1e-5,
        )


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "channel_axis"), [((9, 5), 1), ((4, 3, 7), 1), ((4, 9, 3, 5), 1), ((4, 3, 5, 9), 3)])
def test_batch_norm_and_its_running_statistics_match_torch(shape, channel_axis, dtype, is_training):
    rng = np.random.default_rng(0)

    def normalize(x, weight, bias, mean, variance):
        mean, variance = mean.clone(), variance.abs()
        layer = with_gradients(
            lambda x, *affine: F.batch_norm(
                x.movedim(channel_axis, 1), mean, variance, *affine, training=is_training, momentum=0.3
            ).tanh()
        )
        return *layer(x, weight, bias), *layer(x), mean, variance

    def draw_inputs():
        return 3 + rng.standard_normal(shape, dtype), *rng.standard_normal((4, shape[channel_axis]), dtype)

    assert_replay_matches(normalize, draw_inputs, dtype is np.float32, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("unit_count", [5, 16, 200])
def test_lstm_matches_torch(unit_count):
    torch.manual_seed(0)
    lstm, rng = torch.nn.LSTM(3, unit_count), np.random.default_rng(0)

    def differentiate(x, hidden, cell):
        outputs, (_, last_cell) = lstm(x, (hidden, cell))
        return outputs, last_cell, *torch.autograd.grad(outputs.square().sum(), list(lstm.parameters()))

    shapes = (4, 2, 3), (1, 2, unit_count), (1, 2, unit_count)
    assert_replay_matches(
        differentiate,
        lambda: tuple(rng.standard_normal(shape, np.float32) for shape in shapes),
        is_native=unit_count < 100,
        rtol=1e-4,
        atol=1e-5,
    )


def test_integers_stay_exact_and_other_dtypes_fall_back_to_torch():
    def function(big, doubles):
        return (
            big == 2**40 + 1,
            big + 1,
            big + big,
            big + (big > 0),
            big.float(),
            doubles * 3,
            doubles.float(),
            (doubles * 9).float().long(),
            ~big,
        )

    assert_replay_matches(
        function, lambda: (2**40 + np.arange(3), np.array([1 / 3, 1e-300, -0.7])), is_native=False, rtol=0, atol=0
    )


def test_out_of_range_index_raises():
    def gather_index(index):
        return torch.ones(1, 2).gather(1, torch.from_numpy(index))

    run = bind_executor(CpuReplayExecutor(), gather_index)
    assert run(np.array([[1]])) == 1
    for invalid_index in (2, -1):
        with pytest.raises(IndexError, match="out of range"):
            run(np.array([[invalid_index]]))


@pytest.mark.parametrize("seed", range(40))
def test_layers_of_any_size_match_torch(seed):
    rng = np.random.default_rng(seed)
    members, rows = rng.integers(1, 4), rng.choice([1, 5, 8, 17, 64, 128, 300])
    sizes = rng.choice([1, 3, 4, 5, 16, 31, 64, 128, 320], 3)

    def network(x, *parameters):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            x = torch.baddbmm(bias, x, weight.transpose(1, 2) if seed % 2 else weight).relu_()
        return x

    def draw_inputs():  # small whole numbers, so that no sum is rounded and no ReLU tips the other way
        shapes = [(rows, sizes[0])]
        for pair in pairwise(sizes):
            shapes += [pair[::-1] if seed % 2 else pair, (1, pair[1])]
        return tuple(rng.integers(-1, 2, (members, *shape)).astype(np.float32) for shape in shapes)

    assert_replay_matches(with_gradients(network), draw_inputs, rtol=1e-6, atol=0)


@pytest.mark.parametrize("seed", range(20))
def test_convolutions_match_torch(seed):
    rng = np.random.default_rng(seed)
    count, channels, filters = rng.choice([1, 3, 20]), rng.choice([1, 3, 16]), rng.choice([2, 16, 64])
    kernel, stride, padding, sides = (
        tuple(rng.integers(*span, 2).tolist()) for span in [(1, 5), (1, 4), (0, 3), (5, 20)]
    )
    layout = torch.channels_last if seed % 2 else torch.contiguous_format

    def layer(x, weight, bias):
        return F.conv2d(x.contiguous(memory_format=layout), weight, bias if seed % 3 else None, stride, padding).relu_()

    shapes = (count, channels, *sides), (filters, channels, *kernel), (filters,)
    assert_replay_matches(
        with_gradients(layer),
        lambda: tuple(rng.integers(-1, 2, shape).astype(np.float32) for shape in shapes),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(
    ("convolve", "axes", "options"),
    [
        (F.conv1d, 1, {}),
        (F.conv3d, 3, {"padding": 1}),
        (F.conv2d, 2, {"padding": "valid"}),
        (F.conv2d, 2, {"padding": "same"}),
        (F.conv2d, 2, {"dilation": 2}),
        (F.conv_transpose2d, 2, {}),
    ],
)
def test_unsupported_convolutions_fall_back_to_torch(convolve, axes, options):
    rng = np.random.default_rng(0)

    def draw_inputs():
        return tuple(rng.standard_normal((2, 2, *[side] * axes), np.float32) for side in (6, 3))

    assert_replay_matches(
        with_gradients(lambda x, weight: convolve(x, weight, **options)), draw_inputs, False, rtol=1e-4, atol=1e-3
    )


def test_zero_skipping_is_bitwise_exact():
    x, weight = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    x = np.maximum(x, 0)

    def multiply_last_rows(first_rows):  # the first rows decide whether zeros are skipped
        arrays = (np.concatenate([first_rows, x]), weight)
        return bind_executor(CpuReplayExecutor(), lambda pair: torch.mm(*map(torch.from_numpy, pair)))(arrays)[16:]

    assert np.array_equal(multiply_last_rows(np.zeros_like(x[:16])), multiply_last_rows(np.ones_like(x[:16])))
