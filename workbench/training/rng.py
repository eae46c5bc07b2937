"""Gives each run its own copy of torch's process-wide state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from workbench.execution.cpu.threads import replay_thread_count
from workbench.nets.seeding import TORCH_STATE_LOCK

# Below this many weights a second thread costs torch more than it gains. Replays measure that for themselves.
_MIN_WEIGHTS_FOR_THREADS = 150_000


class TorchStateScope:
    """Swaps in one run's thread count and state of torch's global generators, which dropout and `torch.randn` use.

    A lock serialises runs in different threads.
    """

    def __init__(self, agent: Any, seed: int, threads: int | None) -> None:
        self._agent, self._seed, self._thread_limit = agent, seed, threads
        weights = [p.numel() for p in agent.parameters() if p.requires_grad] if isinstance(agent, nn.Module) else []
        with TORCH_STATE_LOCK:
            self.threads = threads or (1 if 0 < sum(weights) < _MIN_WEIGHTS_FOR_THREADS else torch.get_num_threads())
        self._states: dict[torch.device, torch.Tensor] = {}
        self._active_generators: list[torch.Generator] = []

    def state_dict(self) -> dict[str, Any]:
        states = self._states | {generator.device: generator.get_state() for generator in self._active_generators}
        return {
            "seed": self._seed,
            "threads": self.threads,
            "thread_limit": self._thread_limit,
            "states": {str(device): tensor for device, tensor in states.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self.threads = state["seed"], state["threads"]
        self._thread_limit = state.get("thread_limit", self.threads)
        self._states = {torch.device(device): tensor for device, tensor in state["states"].items()}

    @contextmanager
    def __call__(self, keep: bool = True) -> Iterator[None]:
        """With `keep=False`, the generator state is discarded on exit, so that evaluation does not affect training."""
        with TORCH_STATE_LOCK, self._swap_state(keep):
            yield

    @contextmanager
    def _swap_state(self, keep: bool) -> Iterator[None]:
        generators = [torch.default_generator]
        device: Any = getattr(self._agent, "device", None)
        if is_on_cuda := isinstance(device, torch.device) and device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index or 0])
        outer_states, threads = [generator.get_state() for generator in generators], torch.get_num_threads()
        outer_generators, was_deterministic = self._active_generators, torch.backends.cudnn.deterministic
        token = replay_thread_count.set(self._thread_limit or replay_thread_count.get() or threads)
        try:
            torch.set_num_threads(self.threads)
            if is_on_cuda:  # cuDNN's default gradients of a convolution differ from run to run
                torch.backends.cudnn.deterministic = True
            for generator in generators:
                state = self._states.get(generator.device)
                generator.manual_seed(self._seed) if state is None else generator.set_state(state)
            self._active_generators = generators if keep else outer_generators
            with torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            self._active_generators = outer_generators
            for generator, state in zip(generators, outer_states, strict=True):
                if keep:
                    self._states[generator.device] = generator.get_state()
                generator.set_state(state)
            torch.set_num_threads(threads)
            if is_on_cuda:
                torch.backends.cudnn.deterministic = was_deterministic
            replay_thread_count.reset(token)
