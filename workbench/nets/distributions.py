"""Policy distributions, written out: `torch.distributions` costs more than a small network does."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_ILLEGAL = -1e9  # finite, so that 0 * log 0 is 0


def sample_squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(μ + σ ξ) [B, C] and log π(a) [B] (Haarnoja et al. 2018, eq. 21)."""
    u = torch.addcmul(mean, log_std.exp(), noise)
    # log(1 - tanh² u) = 2 (log 2 + u - softplus 2u), which stays finite where tanh saturates.
    constant = noise.square().mul_(-0.5).sub_(_LOG_SQRT_2PI + 2 * math.log(2))
    return u.tanh(), torch.add(constant - log_std, softplus(u, beta=2, threshold=20) * 2 - u, alpha=2).sum(1)


def compute_branch_log_probs(logits: Tensor, branches: Sequence[int], mask: Tensor | None) -> list[Tensor]:
    """[B, choices] for each branch, from logits and the legal choices [B, Σ branches]."""
    logits = logits if mask is None else logits.masked_fill(~mask, _ILLEGAL)
    parts = logits.split(list(branches), 1) if len(branches) > 1 else [logits] * len(branches)
    return [part.log_softmax(1) for part in parts]


def gather_log_probs(log_probs: list[Tensor], choices: Tensor) -> list[Tensor]:
    """[B] for each branch, for choices [B, K]."""
    columns = choices.split(1, 1) if len(log_probs) > 1 else [choices]
    return [branch.gather(1, column).view(-1) for branch, column in zip(log_probs, columns, strict=True)]


class PolicyDistribution:
    """Independent categorical branches and a diagonal Gaussian, either of which may be absent.

    Args:
        outputs: [B, Σ branches + C], the logits of each branch and then the means.
        log_std: [C]
        mask: [B, Σ branches], the legal choices.
    """

    def __init__(self, outputs: Tensor, branches: Sequence[int], log_std: Tensor, mask: Tensor | None = None) -> None:
        split = sum(branches)
        self.log_std = log_std
        self.mean = None if split == outputs.shape[1] else outputs[:, split:] if split else outputs
        self.log_probs: list[Tensor] = []
        """[B, choices] for each branch."""
        if branches:
            self.log_probs = compute_branch_log_probs(
                outputs if self.mean is None else outputs[:, :split], branches, mask
            )

    def log_prob(self, action: Any) -> Tensor:
        """[B], for `action.discrete` [B, K] and `action.continuous` [B, C]."""
        terms = gather_log_probs(self.log_probs, action["discrete"]) if self.log_probs else []
        if self.mean is not None:
            z = (action["continuous"] - self.mean) * (-self.log_std).exp()
            terms.append(-0.5 * z.square().sum(1) - (self.log_std + _LOG_SQRT_2PI).sum())
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        """[B]"""
        terms = [-(branch.exp() * branch).sum(1) for branch in self.log_probs]
        if self.mean is not None:
            terms.append((self.log_std + (0.5 + _LOG_SQRT_2PI)).sum().expand(len(self.mean)))
        return sum(terms[1:], terms[0])
