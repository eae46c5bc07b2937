"""The two edge selection rules. Their arithmetic is in `selection`."""

import math
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from workbench.core.checks import Count, Fraction, NonNegative, Positive
from workbench.core.jit import kernel


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class PUCT:
    """argmax_a Q̄(a) + P(a) √N / (1 + n(a)) (c1 + ln((N + c2 + 1) / c2)) (Schrittwieser et al. 2020, eq. 2).

    As in mctx, N counts the node's own first visit, and Q̄ is Q scaled to [0, 1] among the node's value and its
    visited children, with 0 for the others. The root's prior is mixed with Dirichlet(`noise_alpha`) noise over
    its legal actions, with the weight `noise_fraction`.
    """

    c1: NonNegative = 1.25
    c2: Positive = 19652
    noise_fraction: Fraction = 0.0
    noise_alpha: Annotated[float, Field(ge=1e-6, le=1e6)] = 0.3

    def compute_prior_weights(self, count: int) -> np.ndarray:
        """√N (c1 + ln((N + c2 + 1) / c2)) for N below `count`."""
        visits = np.arange(float(count))
        return np.sqrt(visits) * (self.c1 + np.log1p((visits + 1) / self.c2))

    def mix_noise(self, prior: np.ndarray, rng: np.random.Generator) -> None:
        """Add noise to the priors [B, A], in place. Illegal actions, which have prior 0, get none."""
        # Gamma(x) = Gamma(x + 1) U^(1/x), computed in log space because a small x underflows.
        gammas, uniforms = rng.standard_gamma(self.noise_alpha + 1, prior.shape), rng.random(prior.shape)
        _mix_dirichlet(prior, gammas, uniforms, float(self.noise_alpha), float(self.noise_fraction))


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Gumbel:
    """Planning with Gumbel (Danihelka et al. 2022), as in mctx.

    The root draws `considered` actions without replacement, and halves them by g + logit + σ(Q), where g is
    Gumbel noise times `scale`. Deeper nodes take argmax_a π'(a) - n(a) / (1 + Σn), with π' = softmax(logit + σ(Q))
    (eq. 14). σ(Q) = 0.1 (50 + max n) Q̄, where Q̄ is scaled to [0, 1] and unvisited actions get v_mix (eq. 33).
    """

    considered: Count = 16
    scale: Annotated[float, Field(ge=0, le=1e6)] = 1.0

    def sample_noise(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Return g [B, A]."""
        return self.scale * rng.gumbel(size=shape)


Rule = PUCT | Gumbel


@kernel
def _mix_dirichlet(prior: np.ndarray, noise: np.ndarray, uniforms: np.ndarray, alpha: float, fraction: float) -> None:
    for row in range(len(prior)):
        maximum, total = -np.inf, 0.0
        for action in range(prior.shape[1]):
            log_gamma = math.log(max(noise[row, action], 1e-300)) + math.log1p(-uniforms[row, action]) / alpha
            noise[row, action] = log_gamma if prior[row, action] > 0 else -np.inf
            maximum = max(maximum, noise[row, action])
        for action in range(prior.shape[1]):
            noise[row, action] = math.exp(noise[row, action] - maximum)
            total += noise[row, action]
        for action in range(prior.shape[1]):
            if prior[row, action] > 0:  # the prior must stay positive, since 0 marks an illegal action
                prior[row, action] = max(
                    (1 - fraction) * prior[row, action] + fraction * noise[row, action] / total, 1e-37
                )
