"""Adapts a model that predicts value prefixes, as EfficientZero does, to one that predicts rewards."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from workbench.core.batch import map_nested
from workbench.core.checks import Count, validate_value
from workbench.core.support import Support, as_array, match_device
from workbench.search.model import Root, Step, StepFunction
from workbench.search.sampling import Sampled


class Prefixed(NamedTuple):
    inner: Any
    prefix: np.ndarray
    """[B]: the sum of the rewards since the memory was last reset."""
    depth: np.ndarray


def value_prefix(
    root: Root, step: StepFunction, horizon: int = 5, support: Support | None = None
) -> tuple[Root, StepFunction]:
    """Adapt a model whose `reward` is the sum of rewards since its memory was reset (Ye et al. 2021, section 4.2).

    Its state is a pair `(latent, memory)`, batch first, such as an LSTM's `(latent, (h, c))`. An edge's reward
    is the increment of the sum. Every `horizon` levels, the sum and the memory are reset to zero.
    """
    horizon = validate_value("horizon", horizon, Count)
    if isinstance(root.state, Sampled):
        raise ValueError("Apply value_prefix first, and sampled_actions to what it returns")
    if not isinstance(root.state, tuple | list) or len(root.state) != 2:
        raise ValueError(f"value_prefix needs root.state to be a pair (latent, memory), got {root.state!r:.60}")

    def prefixed_step(state: Prefixed, action: Any) -> Step:
        step_output = step(state.inner, action)
        prefix, depth = _decode_prefixes(step_output.reward, len(state.depth), support), state.depth + 1
        (latent, memory), keep_mask = step_output.state, depth % horizon != 0
        if not keep_mask.all():
            memory = map_nested(
                lambda leaf: leaf * match_device(leaf, keep_mask.reshape(-1, *[1] * (leaf.ndim - 1))), memory
            )
        return Step(Prefixed((latent, memory), prefix * keep_mask, depth), prefix - state.prefix, *step_output[2:])

    row_count = len(root.value)
    return root._replace(
        state=Prefixed(root.state, np.zeros(row_count, np.float32), np.zeros(row_count, int))
    ), prefixed_step


def _decode_prefixes(reward: Any, row_count: int, support: Support | None) -> np.ndarray:
    values = as_array(reward)
    if support is not None and values.shape == (row_count, support.bins):
        return support.decode(values)
    if values.shape not in ((row_count,), (row_count, 1), ()):
        raise ValueError(
            f"Step.reward has shape {list(values.shape)}, but must have [{row_count}]. "
            "Logits over bins need a support= with as many bins in value_prefix."
        )
    return np.broadcast_to(values.astype(np.float32).reshape(-1), row_count)
