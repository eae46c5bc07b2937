"""numba decorators for all compiled loops."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import xxhash
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

_PACKAGE = Path(__file__).parents[1]

variable: Callable[[int], int] = np.int64  # type: ignore[assignment]
"""Marks a constant argument, for which numba would otherwise specialise a `subroutine` again."""
before_compiling: ContextVar[Callable[[], None]] = ContextVar("before_compiling", default=lambda: None)
"""Called on a cache miss, so that a display can report the compilation."""


@cache
def _hash_sources(directory: Path) -> int:
    """A digest of what a kernel in `directory` may use: that directory, and the modules of `core` that use numba."""
    core = _PACKAGE / "core"
    sources = [path.read_bytes() for path in sorted(core.glob("*.py"))]
    sources = [source for source in sources if b"numba" in source or b"core.jit" in source]
    if directory != core:
        sources += [path.read_bytes() for path in sorted(directory.glob("*.py"))]
    return xxhash.xxh64_intdigest(b"".join(sources))


class _KeyedCacheFile:
    """Stores the key in each cache file. numba numbers its files and writes the index first, so after an interrupt or
    with concurrent processes, an entry can point to code for other types or from an older release.
    """

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, code: Any) -> None:
        with suppress(OSError):  # on a full disk the next process recompiles
            self._files.save(key, (key, code))

    def load(self, key: Any) -> Any:
        stored_key, code, *_ = self._files.load(key) or (None, None)
        if stored_key != key:
            before_compiling.get()()
        return code if stored_key == key else None


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _KeyedCacheFile(self._cache_file)

    def _index_key(self, sig: Any, codegen: Any) -> tuple[Any, ...]:
        """Add a source hash: numba detects only edits to a kernel's own file, and its cache survives an upgrade."""
        return (*super()._index_key(sig, codegen), _hash_sources(Path(self._py_func.__code__.co_filename).parent))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Skip numba's import of its whole compiler, which takes longer than the rest of a first update."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def _compile_cached[Function: Callable[..., Any]](function: Function, **options: bool) -> Function:
    compiled = numba.njit(error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # no cache directory is writable, so each process compiles
        compiled._cache = _Cache(function)
    return compiled


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, and cache the result on disk."""
    return _compile_cached(function)


def long_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A `kernel` that releases the GIL, which would slow down a short one."""
    return _compile_cached(function, nogil=True)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` to be inlined into kernels by numba. It may allocate."""
    return numba.njit(inline="always", error_model="numpy")(function)


def _compile_internal[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", _nrt=False, **wrappers, **options)(function)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inlined`, for a `function` that allocates nothing. LLVM inlines it, which compiles faster."""
    return _compile_internal(function, forceinline=True)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """A `helper` that is too large to inline."""
    return _compile_internal(function)


def summing_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """A `helper` that may reassociate additions, so that its sums are vectorised."""
    return _compile_internal(function, fastmath={"reassoc", "contract"})
