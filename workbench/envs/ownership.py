"""Lets only one run at a time step an env object."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from workbench.envs.layers import list_members

_holders: WeakValueDictionary[int, Lease] = WeakValueDictionary()
"""By the env's id, which stays valid because the lease keeps the env alive."""
_serial_numbers = count()


class Lease:
    """Exclusive access to env objects. A newer lease supersedes it, so that a notebook cell can run again."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self._envs, self._serial_number = list(envs), next(_serial_numbers)
        self.is_revoked = False
        """Whether another lease acquired one of the envs, or it was reset. The holder clears it after its own reset."""

    def acquire(self) -> None:
        """Call before resetting the envs. Raises if a newer lease holds one of them."""
        if self._is_superseded():
            gc.collect()  # a run that is no longer referenced is kept alive by its cycles
        if self._is_superseded():
            raise RuntimeError(
                "A newer run has stepped this run's env instance, and two runs cannot share one. Give each run its "
                "own env, or an id or a function that makes one. To continue this run, close or delete the newer one."
            )
        for holder in self._find_other_holders():
            holder.is_revoked = True
        _holders.update(dict.fromkeys(map(id, self._envs), self))
        self.is_revoked = False

    def release(self) -> bool:
        """Returns whether the envs may be closed, because no other lease holds them."""
        for env in self._envs:
            if _holders.get(id(env)) is self:
                del _holders[id(env)]
                self.is_revoked = True
        return not self._find_other_holders()

    def _find_other_holders(self) -> list[Lease]:
        return [holder for env in self._envs if (holder := _holders.get(id(env), self)) is not self]

    def _is_superseded(self) -> bool:
        return any(holder._serial_number > self._serial_number for holder in self._find_other_holders())


class ResetWatcher:
    """Revokes the lease on `env` when that is reset, as when the user plays an episode between two calls of `train`."""

    def __init__(self, env: Any) -> None:
        self._env, self._reset = env, env.reset

    @classmethod
    def install(cls, env: Any) -> None:
        if not isinstance(env.reset, cls):
            env.reset = cls(env)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (holder := _holders.get(id(self._env))) is not None:
            holder.is_revoked = True
        return self._reset(*args, **kwargs)


def is_leased(env: Any) -> bool:
    """Whether a live run is training on `env`."""
    return any(id(member.unwrapped) in _holders for member in list_members(env))
