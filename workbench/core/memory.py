"""Rejects allocations that exceed the available memory, and pauses the garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


def format_bytes(byte_count: float) -> str:
    unit, scale = next(
        pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if byte_count >= pair[1] or pair[1] == 1e3
    )
    return f"{byte_count / scale:,.2f} {unit}"


def require_memory(
    byte_count: int, purpose: str, advice: str = "Lower the capacity, or store smaller observations (images as uint8)."
) -> None:
    """Raise MemoryError if `byte_count` is not available. The OS commits pages lazily, and would fail much later."""
    if byte_count > 1e7 and byte_count > (available := psutil.virtual_memory().available):
        raise MemoryError(
            f"{purpose} needs {format_bytes(byte_count)}, but only {format_bytes(available)} of memory is "
            f"available. {advice}"
        )


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
