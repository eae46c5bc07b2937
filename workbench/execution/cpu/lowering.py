"""torch's operations in terms of the interpreter's instructions.

Only speed depends on this table: a replay sends to torch any operation that is missing from it or is refused.
A rule takes the output and then the operation's arguments, with symbolic tensors. It returns the result, unless it
has written to the output.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.execution.cpu import gemm, indexing, normalization, pooling
from workbench.execution.cpu.convolution import lower_convolution, lower_convolution_backward
from workbench.execution.cpu.formulas import MIN_LOG_PROBABILITY
from workbench.execution.cpu.instructions import Cast, Op
from workbench.execution.cpu.symbolic import IRBuilder, NotLowerableError, SymbolicTensor
from workbench.nets.layout import check_storage_size

Rule = Callable[..., Any]

# In multiplications. Beyond it torch's BLAS makes better use of many cores.
_MAX_MATMUL_SIZE, _MAX_MATMUL_SIZE_WITH_MATRIX_HARDWARE = 2**30, 2**18
_RULES_WITH_EMPTY_TENSORS = ("empty", "native_batch_norm", "native_batch_norm_backward")  # which get them as None
_GELU_LINEAR = 2 * (2 / np.pi) ** 0.5
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_TYPES = (torch.float32, torch.bool, torch.int64, torch.float64, torch.uint8, torch.int8)


def has_rule(op: Any) -> bool:
    return _get_rule_name(op) in _RULES


def lower_operator(builder: IRBuilder, op: Any, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Add the instructions that write `op(*args, **kwargs)` into the memory of `result`."""
    name, dtypes, order = _get_rule_name(op), set(), None
    if torch.Tag.pointwise in op.tags and isinstance(result, torch.Tensor) and not result.is_contiguous():
        order = sorted(range(result.ndim), key=result.stride, reverse=True)  # memory order

    def as_symbolic(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [as_symbolic(part) for part in value]
        if not isinstance(value, torch.Tensor):
            return value
        if not value.numel() and name in _RULES_WITH_EMPTY_TENSORS:
            return None
        if not (value.is_cpu and value.dtype in _TYPES and value.numel()):
            raise NotLowerableError
        dtypes.add(value.dtype)
        check_storage_size(value)
        array = np.from_dlpack(value.detach())  # Tensor.numpy would make a weight's storage fixed in size for good
        return SymbolicTensor(
            builder, array if order is None else array[(None,) * (len(order) - array.ndim)].transpose(order)
        )

    out, operands = as_symbolic(result), as_symbolic(args)
    options = {key: as_symbolic(value) for key, value in kwargs.items() if key != "out"}
    if isinstance(out, SymbolicTensor) and out.type_code == "?" and dtypes & {torch.int64, torch.float64}:
        raise NotLowerableError  # comparing them as float32 would not be exact
    try:
        lowered = _RULES[name](out, *operands, **options)
    except (TypeError, ValueError, IndexError):  # another form of the operation, with other arguments
        raise NotLowerableError from None
    for target, value in zip(out, lowered, strict=False) if isinstance(lowered, tuple) else [(out, lowered)]:
        if value is not None and value is not target:
            is_broadcastable = (
                not isinstance(value, SymbolicTensor)
                or value.shape == target.shape
                or value.array.size < target.array.size
            )
            store = SymbolicTensor.assign if isinstance(lowered, tuple) else builder.store_result
            store(target, value if is_broadcastable else value.reshape(*target.shape))


def _get_rule_name(op: Any) -> str:
    return op.overloadpacket.__name__.removesuffix("_") if op.namespace == "aten" else ""


def _create_rule(function: Callable[..., Any]) -> Rule:
    return lambda out, *args, **options: function(*args, **options)


def _create_elementwise_rule(op: Op) -> Rule:
    return lambda out, *inputs: out.builder.emit_elementwise(op, *inputs)


def _scale_by(operand: Any, factor: Any) -> Any:
    return operand if factor == 1 else operand * factor


def _lower_matmul(
    out: SymbolicTensor, a: SymbolicTensor, b: SymbolicTensor, start: SymbolicTensor | None = None
) -> SymbolicTensor:
    max_size = _MAX_MATMUL_SIZE_WITH_MATRIX_HARDWARE if gemm.HAS_MATRIX_HARDWARE else _MAX_MATMUL_SIZE
    if a.shape[-2] * a.shape[-1] * b.shape[-1] > max_size:
        raise NotLowerableError
    return a.matmul(b, start)


def _lower_sum(
    out: SymbolicTensor, a: SymbolicTensor, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> SymbolicTensor:
    total = a.sum(dims)
    if a.type_code == "?" and out.type_code == "l" and a.array.size < 2**24:
        return out.assign(total.reshape(*out.shape), Cast.TO_INTEGER)
    return total


def _lower_argmax(
    out: SymbolicTensor, a: SymbolicTensor, dim: int | None = None, keepdim: bool = False
) -> SymbolicTensor:
    if a.type_code != "f":
        raise NotLowerableError
    return out.assign(a.reduce(Op.ARGMAX, dim).reshape(*out.shape), Cast.TO_INTEGER)


def _lower_max(out: Any, a: SymbolicTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return a.reduce(Op.MAX) if dim is None else (a.reduce(Op.MAX, dim), _lower_argmax(out[1], a, dim))


def _lower_min(out: Any, a: SymbolicTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if a.type_code != "f":
        raise NotLowerableError
    result = _lower_max(out, -a, dim)
    return -result if dim is None else (-result[0], result[1])


def _lower_argmin(out: SymbolicTensor, a: SymbolicTensor, *options: Any) -> SymbolicTensor:
    return _lower_argmax(out, -a if a.type_code == "f" else a, *options)


def _lower_norm(a: SymbolicTensor, order: float = 2, dims: Any = None, keepdim: bool = False) -> SymbolicTensor:
    if order not in (1, 2):
        raise NotLowerableError
    return abs(a).sum(dims) if order == 1 else (a * a).sum(dims).apply(Op.SQRT)


def _lower_to_copy(out: SymbolicTensor, a: Any, **options: Any) -> Any:
    if out.type_code == "l" and isinstance(a, SymbolicTensor) and a.type_code in "f?":
        return out.assign(a if a.type_code == "f" else a.as_dense(), Cast.TO_INTEGER)
    return a


def _lower_add(out: SymbolicTensor, a: Any, b: Any, alpha: float = 1) -> SymbolicTensor:
    is_integer = [x.type_code == "l" if isinstance(x, SymbolicTensor) else type(x) is int for x in (out, a, b)]
    if all(is_integer) and alpha == 1:
        return out.assign(a).assign(b, Cast.ADD_INTEGER)
    return out.builder.emit_elementwise(Op.ADD, a, _scale_by(b, alpha))


def _lower_variance(
    out: SymbolicTensor, a: SymbolicTensor, dims: Any = None, *, correction: Any = None, keepdim: bool = False
) -> SymbolicTensor:
    deviation = a - a.mean(dims)
    return (deviation * deviation).sum(dims) / max(
        a.array.size // out.array.size - (1 if correction is None else correction), 0
    )


def _lower_leaky_relu_backward(
    gradient: SymbolicTensor, a: SymbolicTensor, slope: float, is_result: bool
) -> SymbolicTensor:
    return (a > 0).apply(Op.WHERE, gradient, gradient * slope)


def _lower_elu(a: SymbolicTensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> SymbolicTensor:
    if input_scale != 1:
        raise NotLowerableError
    return _scale_by(a.apply(Op.ELU, alpha), scale)


def _lower_elu_backward(
    gradient: SymbolicTensor, alpha: float, scale: float, input_scale: float, is_result: bool, a: SymbolicTensor
) -> SymbolicTensor:
    if input_scale != 1:
        raise NotLowerableError
    if is_result:
        return gradient * (a <= 0).apply(Op.WHERE, a + alpha * scale, scale)
    return _scale_by(gradient.apply(Op.ELU_BACKWARD, a, alpha), scale)


def _compute_gelu_gate(a: SymbolicTensor) -> SymbolicTensor:
    """(1 + tanh u) / 2, which is σ(2u), for the tanh approximation's u."""
    return (a * (a * a).multiply_add(_GELU_CUBIC, _GELU_LINEAR)).apply(Op.SIGMOID)


def _lower_gelu(a: SymbolicTensor, approximate: str = "none") -> SymbolicTensor:
    return a.apply(Op.GELU) if approximate == "none" else a * _compute_gelu_gate(a)


def _lower_gelu_backward(gradient: SymbolicTensor, a: SymbolicTensor, approximate: str = "none") -> SymbolicTensor:
    if approximate == "none":
        return gradient.apply(Op.GELU_BACKWARD, a)
    gate, slope = _compute_gelu_gate(a), (a * a).multiply_add(3 * _GELU_CUBIC, _GELU_LINEAR)
    return gradient * slope.apply(Op.SIGMOID_BACKWARD, gate).multiply_add(a, gate)


def _lower_mish_backward(gradient: SymbolicTensor, a: SymbolicTensor) -> SymbolicTensor:
    gate = _lower_softplus(a).apply(Op.TANH)
    return gradient * a.apply(Op.SIGMOID).apply(Op.TANH_BACKWARD, gate).multiply_add(a, gate)


def _lower_clamp(a: SymbolicTensor, low: Any = None, high: Any = None) -> SymbolicTensor:
    a = a if low is None else a.maximum(low)
    return a if high is None else a.minimum(high)


def _lower_power(a: Any, exponent: Any) -> SymbolicTensor:
    if not isinstance(a, SymbolicTensor) or isinstance(exponent, SymbolicTensor) or abs(exponent) not in (0.5, 1, 2, 3):
        raise NotLowerableError
    if exponent < 0:
        return 1 / _lower_power(a, -exponent)
    return a.apply(Op.SQRT) if exponent == 0.5 else a if exponent == 1 else a * _lower_power(a, exponent - 1)


def _lower_log_sigmoid(a: SymbolicTensor) -> SymbolicTensor:
    return a.minimum(0) - (-abs(a)).exp().apply(Op.LOG1P)


def _lower_softplus(a: SymbolicTensor, beta: float = 1, threshold: float = 20) -> SymbolicTensor:
    scaled = _scale_by(a, beta)
    return (scaled > threshold).apply(Op.WHERE, a, scaled.exp().apply(Op.LOG1P) / beta)


def _lower_log_softmax(a: SymbolicTensor, dim: int, half_to_float: bool) -> SymbolicTensor:
    shifted = a - a.reduce(Op.MAX, dim)
    return shifted - shifted.exp(MIN_LOG_PROBABILITY).sum(dim).apply(Op.LOG)


def _lower_softmax(a: SymbolicTensor, dim: int, half_to_float: bool) -> SymbolicTensor:
    weights = (a - a.reduce(Op.MAX, dim)).exp()
    return weights / weights.sum(dim)


def _lower_binary_cross_entropy(
    logits: SymbolicTensor, target: SymbolicTensor, weight: Any = None, positive_weight: Any = None, reduction: int = 1
) -> SymbolicTensor:
    factor = None if positive_weight is None else (positive_weight - 1).multiply_add(target, 1)
    losses = (1 - target) * logits - _lower_log_sigmoid(logits).multiply_add(factor, None)
    return _reduce_losses(losses.multiply_add(weight, None), reduction)


def _lower_smooth_l1(lower_huber: Rule, *args: Any) -> SymbolicTensor:
    """The loss and its gradient are Huber's divided by β, the last of `args`."""
    if not (beta := args[-1]):
        raise NotLowerableError
    return _scale_by(lower_huber(*args), 1 / beta)


def _lower_huber_backward(
    gradient: SymbolicTensor, a: SymbolicTensor, target: SymbolicTensor, reduction: int, delta: float
) -> SymbolicTensor:
    return _backpropagate_reduction(gradient, _lower_clamp(a - target, -delta, delta), reduction)


def _lower_huber(a: SymbolicTensor, target: SymbolicTensor, reduction: int = 1, delta: float = 1.0) -> SymbolicTensor:
    size = abs(a - target)
    inner = size.minimum(delta)
    return _reduce_losses(inner * (size - 0.5 * inner), reduction)


def _lower_squared_error(a: SymbolicTensor, target: SymbolicTensor, reduction: int = 1) -> SymbolicTensor:
    return _reduce_losses(_lower_power(a - target, 2), reduction)


def _reduce_losses(losses: SymbolicTensor, reduction: int) -> SymbolicTensor:
    """torch numbers none, mean and sum as 0, 1 and 2."""
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _backpropagate_reduction(gradient: SymbolicTensor, slope: SymbolicTensor, reduction: int) -> SymbolicTensor:
    return _scale_by(gradient, 1 / slope.array.size if reduction == 1 else 1) * slope


def _lower_cat(out: SymbolicTensor, parts: Sequence[SymbolicTensor], dim: int = 0) -> None:
    transposed, offset = out.move_axes(dim, 0), 0
    for part in parts:
        transposed[(slice(offset, offset + part.shape[dim]),)].assign(part.move_axes(dim, 0))
        offset += part.shape[dim]


def _lower_stack(out: SymbolicTensor, parts: Sequence[SymbolicTensor], dim: int = 0) -> None:
    for index, part in enumerate(parts):
        out.move_axes(dim, 0)[(index,)].assign(part)


def _assign_into_zeros(out: SymbolicTensor, values: SymbolicTensor, dim: int, index: int | slice) -> None:
    out.assign(0)[(slice(None),) * (dim % out.ndim) + (index,)].assign(values)


def _lower_adam(
    out: Any, *lists: list[SymbolicTensor], lr: Any, beta1: float, beta2: float, eps: float, **options: Any
) -> None:
    """As `nets.optimizers.Adam` calls it."""
    (*tensors, _, counts), divisor = lists, options.pop("grad_scale", 1)
    weight_decay = options.pop("weight_decay", 0)
    if out is not None or any(options.values()):
        raise NotLowerableError
    if not all(
        operand.is_dense and operand.shape == operands[0].shape
        for operands in zip(*tensors, strict=True)
        for operand in operands
    ):
        raise NotLowerableError
    builder = counts[0].builder
    hyperparameters = builder.allocate([6])
    for index, value in enumerate((lr, divisor, counts[0], 1 - beta1, 1 - beta2, eps)):
        hyperparameters[(index,)].assign(value)
    for count, *operands in zip(counts, *tensors, strict=True):
        hyperparameters[(2,)].assign(count)
        if weight_decay:  # the instruction divides the gradient, but must not divide this term
            operands[1].assign(operands[1] + operands[0] * (divisor * weight_decay))
        builder.emit(Op.ADAM, [*operands, hyperparameters], [operands[0].array.size], 4 * operands[0].array.size)


def _lower_foreach_lerp(
    out: Any, targets: list[SymbolicTensor], ends: list[SymbolicTensor], weights: list[Any]
) -> None:
    if out is not None or not all(isinstance(weight, SymbolicTensor) and not weight.ndim for weight in weights):
        raise NotLowerableError
    for target, end, weight in zip(targets, ends, weights, strict=True):
        if end.shape != target.shape or not end.type_code == target.type_code == "f":
            raise NotLowerableError
        target.builder.emit_elementwise(Op.LERP, target, end, weight, out=target)


def _lower_range(out: SymbolicTensor, *bounds: Any, **options: Any) -> SymbolicTensor:
    """torch has just computed `out`, which is a constant unless a bound is a tensor."""
    if any(isinstance(bound, SymbolicTensor) for bound in bounds):
        raise NotLowerableError
    return out.builder.get_constant(out.array, out.array.dtype)


def _create_fill_rule(value: float) -> Rule:
    return lambda out, *args, **options: value


_RULES: dict[str, Rule] = {
    # Matrix products
    **dict.fromkeys(("mm", "bmm"), _lower_matmul),
    **dict.fromkeys(("addmm", "baddbmm"), lambda out, start, a, b: _lower_matmul(out, a, b, start)),
    "convolution": lower_convolution,
    "convolution_backward": lower_convolution_backward,
    "dot": _create_rule(lambda a, b: a.reshape(1, -1).matmul_in_parts(b.reshape(-1, 1))),
    # Creation and copying
    **dict.fromkeys(("zeros", "new_zeros", "zeros_like", "zero"), _create_fill_rule(0)),
    **dict.fromkeys(("ones", "new_ones", "ones_like"), _create_fill_rule(1)),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "new_empty_strided"), lambda out, *args, **options: None),
    **dict.fromkeys(("clone", "scalar_tensor"), lambda out, a, **options: a),
    **dict.fromkeys(("arange", "linspace"), _lower_range),
    "_to_copy": _lower_to_copy,
    **dict.fromkeys(("full", "full_like", "fill"), lambda out, like, value, **options: value),
    "copy": lambda out, target, source, non_blocking=False: source,
    "cat": _lower_cat,
    "stack": _lower_stack,
    "select_backward": lambda out, gradient, sizes, dim, index: _assign_into_zeros(out, gradient, dim, index),
    "slice_backward": lambda out, gradient, sizes, dim, *ends: _assign_into_zeros(out, gradient, dim, slice(*ends)),
    # Indexing
    "gather": _create_rule(indexing.lower_gather),
    "scatter": _create_rule(partial(indexing.lower_scatter, Op.SCATTER)),
    "scatter_add": _create_rule(partial(indexing.lower_scatter, Op.SCATTER_ADD)),
    "index_select": _create_rule(indexing.lower_index_select),
    "index_add": _create_rule(indexing.lower_index_add),
    "index": _create_rule(indexing.lower_index),
    "index_put": _create_rule(indexing.lower_index_put),
    "embedding": _create_rule(lambda weight, index, *options: indexing.lower_index_select(weight, 0, index)),
    "embedding_dense_backward": indexing.lower_embedding_backward,
    # Arithmetic
    "add": _lower_add,
    "sub": lambda out, a, b, alpha=1: out.builder.emit_elementwise(Op.SUBTRACT, a, _scale_by(b, alpha)),
    "rsub": _create_rule(lambda a, b, alpha=1: b - _scale_by(a, alpha)),
    "addcmul": _create_rule(lambda a, b, c, value=1: a + _scale_by(b * c, value)),
    "addcdiv": _create_rule(lambda a, b, c, value=1: a + _scale_by(b / c, value)),
    "rsqrt": _create_rule(lambda a: _lower_power(a, -0.5)),
    "ceil": _create_rule(lambda a: -(-a).apply(Op.FLOOR)),
    "clamp_max": _create_elementwise_rule(Op.MINIMUM),
    "reciprocal": _create_rule(lambda a: 1 / a),
    "neg": _create_rule(operator.neg),
    **dict.fromkeys(("sgn", "sign"), _create_rule(lambda a: (a > 0) - (a < 0))),
    "exp": _create_rule(SymbolicTensor.exp),
    "pow": _create_rule(_lower_power),
    **dict.fromkeys(("clamp", "clamp_min"), _create_rule(_lower_clamp)),
    **{
        name: _create_elementwise_rule(Op[name.upper()])
        for name in ("abs", "floor", "round", "log", "log1p", "sqrt", "minimum", "maximum", "where", "lerp")
    },
    "mul": _create_elementwise_rule(Op.MULTIPLY),
    "div": _create_elementwise_rule(Op.DIVIDE),
    "masked_fill": _create_rule(lambda a, mask, value: mask.apply(Op.WHERE, value, a)),
    # Comparisons and logic
    **{name: _create_rule(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "eq": _create_elementwise_rule(Op.EQUAL),
    "ne": _create_rule(lambda a, b: 1 - a.equals(b)),
    **dict.fromkeys(("logical_not", "bitwise_not"), _create_rule(lambda a: a.equals(0))),
    **dict.fromkeys(
        ("logical_and", "bitwise_and"), _create_rule(lambda a, b: a.apply(Op.WHERE, b, 0).equals(0).equals(0))
    ),
    "isnan": _create_rule(lambda a: 1 - a.equals(a)),
    "logical_or": _create_rule(lambda a, b: a.apply(Op.WHERE, 1, b).equals(0).equals(0)),
    "bitwise_or": _create_elementwise_rule(Op.MAXIMUM),
    # Reductions
    "sum": _lower_sum,
    "mean": _create_rule(lambda a, dims=None, keepdim=False, dtype=None: a.mean(dims)),
    "amax": _create_rule(lambda a, dims=None, keepdim=False: a.reduce(Op.MAX, dims)),
    "amin": _create_rule(lambda a, dims=None, keepdim=False: -(-a).reduce(Op.MAX, dims)),
    "argmax": _lower_argmax,
    "argmin": _lower_argmin,
    "max": _lower_max,
    "min": _lower_min,
    "linalg_vector_norm": _create_rule(_lower_norm),
    "var": _lower_variance,
    "std": lambda *args, **options: _lower_variance(*args, **options).apply(Op.SQRT),
    # Layers and losses, each with its backward pass
    **{name: _create_elementwise_rule(Op[name.upper()]) for name in ("relu", "tanh", "sigmoid", "silu")},
    **{
        name: _create_elementwise_rule(Op[name.upper()])
        for name in ("tanh_backward", "sigmoid_backward", "silu_backward")
    },
    "threshold_backward": _create_rule(
        lambda gradient, y, threshold: gradient.apply(Op.RELU_BACKWARD, y - threshold if threshold else y)
    ),
    "leaky_relu": _create_rule(lambda a, slope=0.01: (a > 0).apply(Op.WHERE, a, a * slope)),
    "leaky_relu_backward": _create_rule(_lower_leaky_relu_backward),
    "hardtanh": _create_rule(lambda a, low=-1, high=1: _lower_clamp(a, low, high)),
    "hardtanh_backward": _create_rule(
        lambda gradient, a, low, high: (a <= low).maximum(a >= high).apply(Op.WHERE, 0, gradient)
    ),
    "elu": _create_rule(_lower_elu),
    "elu_backward": _create_rule(_lower_elu_backward),
    "gelu": _create_rule(_lower_gelu),
    "gelu_backward": _create_rule(_lower_gelu_backward),
    "mish": _create_rule(lambda a: a * _lower_softplus(a).apply(Op.TANH)),
    "mish_backward": _create_rule(_lower_mish_backward),
    # The second result is a buffer that torch's own backward kernel reads.
    "log_sigmoid_forward": _create_rule(lambda a: (_lower_log_sigmoid(a), (-abs(a)).exp())),
    "log_sigmoid_backward": _create_rule(lambda gradient, a, buffer: gradient * (-a).apply(Op.SIGMOID)),
    "softplus": _create_rule(_lower_softplus),
    "softplus_backward": _create_rule(
        lambda gradient, a, beta, threshold: gradient * (a * beta > threshold).maximum((a * beta).apply(Op.SIGMOID))
    ),
    "_softmax": _create_rule(_lower_softmax),
    "_softmax_backward_data": _create_rule(lambda gradient, y, dim, dtype: y * (gradient - (gradient * y).sum(dim))),
    "_log_softmax": _create_rule(_lower_log_softmax),
    "_log_softmax_backward_data": _create_rule(
        lambda gradient, y, dim, dtype: gradient - y.exp(MIN_LOG_PROBABILITY) * gradient.sum(dim)
    ),
    "native_layer_norm": _create_rule(normalization.lower_layer_norm),
    "native_layer_norm_backward": normalization.lower_layer_norm_backward,
    "native_batch_norm": _create_rule(normalization.lower_batch_norm),
    "native_batch_norm_backward": normalization.lower_batch_norm_backward,
    "native_group_norm": _create_rule(normalization.lower_group_norm),
    "native_group_norm_backward": normalization.lower_group_norm_backward,
    "max_pool2d_with_indices": pooling.lower_max_pool,
    "max_pool2d_with_indices_backward": _create_rule(pooling.lower_max_pool_backward),
    "avg_pool2d": pooling.lower_average_pool,
    "avg_pool2d_backward": _create_rule(pooling.lower_average_pool_backward),
    "_adaptive_avg_pool2d": lambda out, x, size: pooling.lower_average_pool(
        out, x, pooling.get_adaptive_kernel(x, out)
    ),
    "_adaptive_avg_pool2d_backward": _create_rule(
        lambda gradient, x: pooling.lower_average_pool_backward(gradient, x, pooling.get_adaptive_kernel(x, gradient))
    ),
    "binary_cross_entropy_with_logits": _create_rule(_lower_binary_cross_entropy),
    "huber_loss": _create_rule(_lower_huber),
    "huber_loss_backward": _create_rule(_lower_huber_backward),
    "smooth_l1_loss": _create_rule(
        lambda a, target, reduction=1, beta=1.0: _lower_smooth_l1(_lower_huber, a, target, reduction, beta)
    ),
    "smooth_l1_loss_backward": _create_rule(partial(_lower_smooth_l1, _lower_huber_backward)),
    "mse_loss": _create_rule(_lower_squared_error),
    "mse_loss_backward": _create_rule(
        lambda gradient, a, target, reduction: _backpropagate_reduction(gradient, 2 * (a - target), reduction)
    ),
    # Optimiser steps
    "_fused_adam": _lower_adam,
    "_foreach_lerp": _lower_foreach_lerp,
}
