"""Lowering rules for layer, batch and group normalisation, which differ in the axes of their statistics."""

from collections.abc import Sequence
from typing import Any

from workbench.execution.cpu.instructions import Op
from workbench.execution.cpu.symbolic import NotLowerableError, SymbolicTensor

Results = tuple[SymbolicTensor | None, ...]


def _compute_moments(a: SymbolicTensor, dims: Sequence[int]) -> tuple[SymbolicTensor, ...]:
    """The deviations from the mean, the mean and the biased variance."""
    deviation = a - (mean := a.mean(dims))
    return deviation, mean, (deviation * deviation).mean(dims)


def _compute_scale(variance: SymbolicTensor, epsilon: float) -> SymbolicTensor:
    return 1 / (variance + epsilon).apply(Op.SQRT)


def _normalize(a: SymbolicTensor, dims: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Results:
    deviation, mean, variance = _compute_moments(a, dims)
    scale = _compute_scale(variance, epsilon)
    return (deviation * scale).multiply_add(weight, bias), mean, scale


def _backpropagate(
    out: Any,
    gradient: SymbolicTensor,
    normalized: SymbolicTensor,
    scale: SymbolicTensor,
    weight: Any,
    dims: Sequence[int],
    weight_dims: Sequence[int],
) -> Results:
    """The gradients that `out` has. The statistics are over `dims`, and `weight` is broadcast over `weight_dims`."""
    inner = gradient.multiply_add(weight, None)
    return (
        out[0] and (inner - normalized.multiply_add((inner * normalized).mean(dims), inner.mean(dims))) * scale,
        out[1] and (gradient * normalized).sum(weight_dims),
        out[2] and gradient.sum(weight_dims),
    )


def lower_layer_norm(a: SymbolicTensor, shape: Any, weight: Any, bias: Any, epsilon: float) -> Results:
    return _normalize(a, range(-len(shape), 0), weight, bias, epsilon)


def lower_layer_norm_backward(
    out: Any,
    gradient: SymbolicTensor,
    a: SymbolicTensor,
    shape: Any,
    mean: SymbolicTensor,
    scale: SymbolicTensor,
    weight: Any,
    *unused: Any,
) -> Results:
    if a.ndim == len(shape):
        raise NotLowerableError
    dims, weight_dims = range(-len(shape), 0), range(a.ndim - len(shape))
    return _backpropagate(out, gradient.as_dense(), (a - mean) * scale, scale, weight, dims, weight_dims)


def lower_group_norm(a: SymbolicTensor, weight: Any, bias: Any, *options: Any) -> Results:
    batch_size, _, pixel_count, group_count, epsilon = options
    weight, bias = (vector and vector.reshape(group_count, -1, 1) for vector in (weight, bias))
    return _normalize(a.reshape(batch_size, group_count, -1, pixel_count), (2, 3), weight, bias, epsilon)


def lower_group_norm_backward(
    out: Any,
    gradient: SymbolicTensor,
    a: SymbolicTensor,
    mean: SymbolicTensor,
    scale: SymbolicTensor,
    weight: Any,
    *options: Any,
) -> Results:
    batch_size, _, pixel_count, group_count, _ = options
    gradient, a = (tensor.reshape(batch_size, group_count, -1, pixel_count) for tensor in (gradient, a))
    mean, scale, weight = mean[:, :, None, None], scale[:, :, None, None], weight and weight.reshape(group_count, -1, 1)
    return _backpropagate(out, gradient, (a - mean) * scale, scale, weight, (2, 3), (0, 3))


def _arrange_channels(a: SymbolicTensor, *vectors: Any) -> tuple[Any, ...]:
    """The channels' axis in the memory order of `a`, the other axes, and `vectors` [C] shaped for broadcasting."""
    axis = a.channel_axis
    shaped_vectors = [vector and vector[(slice(None), *[None] * (a.ndim - 1 - axis))] for vector in vectors]
    return axis, [dim for dim in range(a.ndim) if dim != axis], *shaped_vectors


def lower_batch_norm(
    a: SymbolicTensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> Results:
    axis, dims, weight, bias, running_mean, running_variance = _arrange_channels(
        a, weight, bias, running_mean, running_variance
    )
    a = a.move_axes(1, axis)
    deviation, mean, variance = _compute_moments(a, dims) if is_training else (a - running_mean, None, running_variance)
    scale = _compute_scale(variance, epsilon)
    result = deviation.multiply_add(scale.multiply_add(weight, None), bias).move_axes(axis, 1)
    if mean is None:
        return (result,)
    count = a.array.size // mean.array.size
    for running, value, factor in (running_mean, mean, 1), (running_variance, variance, count / max(count - 1, 1)):
        if running is not None:
            running.assign(value.reshape(*running.shape).multiply_add(factor * momentum, running * (1 - momentum)))
    return result, mean, scale


def lower_batch_norm_backward(
    out: Any,
    gradient: SymbolicTensor,
    a: SymbolicTensor,
    weight: Any,
    running_mean: Any,
    running_variance: Any,
    mean: Any,
    scale: Any,
    is_training: bool,
    epsilon: float,
    output_mask: Any,
) -> Results:
    statistics = (mean, scale) if is_training else (running_mean, _compute_scale(running_variance, epsilon))
    axis, dims, weight, mean, scale = _arrange_channels(a, weight, *statistics)
    gradient, normalized = gradient.move_axes(1, axis).as_dense(), (a.move_axes(1, axis) - mean) * scale
    # The weight is constant over `dims`, so its gradient's sums serve the input's gradient too.
    weight_gradient, bias_gradient = (gradient * normalized).sum(dims), gradient.sum(dims)
    if is_training:
        count = a.array.size // mean.array.size
        gradient = gradient - normalized.multiply_add(weight_gradient / count, bias_gradient / count)
    input_gradient = (gradient * scale.multiply_add(weight, None)).move_axes(axis, 1)
    return out[0] and input_gradient, out[1] and weight_gradient, out[2] and bias_gradient
