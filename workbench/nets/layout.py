"""Checks of a tensor's memory layout that torch's kernels leave to their caller."""

from torch import Tensor


def has_repeated_elements(tensor: Tensor) -> bool:
    """Whether several elements share one address, as after `expand`."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def check_storage_size(tensor: Tensor) -> None:
    """Raise if `tensor` extends beyond its storage, as after a failed `resize_` or a resize of the storage."""
    last_index = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    required = (tensor.storage_offset() + last_index + 1) * tensor.element_size()
    if tensor.numel() and required > (available := tensor.untyped_storage().nbytes()):
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} needs {required} bytes, but its storage has {available}"
        )
