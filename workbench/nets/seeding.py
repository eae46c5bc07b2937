"""Exclusive use of torch's process-wide generators and thread count."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

TORCH_STATE_LOCK = threading.RLock()
"""Held while they are set for one run or one network, because torch has no per-thread generator."""


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Inside, torch's CPU generator starts from `seed`. Afterwards it is as it was."""
    with TORCH_STATE_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        yield
