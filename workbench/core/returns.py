"""Generalised advantage estimation."""

import numpy as np

from workbench.core.jit import kernel


@kernel
def advantages(
    reward: np.ndarray,
    discount: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    successor: np.ndarray,
    gae_lambda: float,
) -> np.ndarray:
    """A_t = δ_t + γλ A_{t+1}, with δ_t = r_t + γ V(s_{t+1}) - V(s_t) (Schulman et al. 2016, eq. 16).

    All arrays are [N], in time order. `discount` is γ, or 0 at a termination. `successor` is the row of
    the episode's next step, or -1: the recursion stops there, while δ still uses `next_value`.
    """
    result = np.empty(len(reward), np.float32)
    for row in range(len(reward) - 1, -1, -1):
        next_advantage = result[successor[row]] if row < successor[row] < len(reward) else 0.0
        result[row] = reward[row] + discount[row] * (next_value[row] + gae_lambda * next_advantage) - value[row]
    return result
