"""The model interface. B is the batch size and A the number of actions; fields are tensors or arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple


class Root(NamedTuple):
    """The B positions to search from."""

    state: Any
    """A tensor or an array [B, ...], or dicts, lists and tuples of them."""
    prior_logits: Any
    """[B, A]. An action with a logit of -inf is illegal."""
    value: Any
    """[B], for the player to move; or logits [B, bins], given a support."""
    legal: Any = None
    """[B, A], true for legal actions. By default all are legal."""
    game: Any = None
    """The `Game` whose boards the states are, if any, for the tree explorer to draw."""
    outcome_count: int = 0
    """C, for a model with chance nodes. A `Step`'s `prior_logits` and `legal` then have max(A, C) columns."""
    max_return: float = math.inf
    """A bound on the absolute sum of the remaining rewards. With `solve=True`, reaching it is a win."""


class Step(NamedTuple):
    """The result of one action in each of B states."""

    state: Any
    reward: Any
    """[B] or [B, bins] or one number, for the player who moved."""
    discount: Any
    """[B] or a scalar: negative where the player changes, and 0 at a terminal state."""
    prior_logits: Any
    value: Any
    legal: Any = None
    chance: Any = None
    """[B], true where `state` is a chance node. Its `prior_logits` are the log-probabilities of its outcomes, and
    `step` gets an outcome as the action."""


StepFunction = Callable[[Any, Any], Step]
"""`(state, action) -> Step`. The actions [B] are a tensor, on the state's device, if the state holds one."""


class StaticStep(ABC):
    """A step function that takes its actions and CPU states as NumPy arrays, and may overwrite its outputs in place."""

    @abstractmethod
    def begin_search(self) -> StepFunction:
        """Return the function for one search. Once that returns a `Step` object a second time, it always does."""

    @abstractmethod
    def __call__(self, state: Any, action: Any) -> Step:
        """One call, as an adapter makes it."""
