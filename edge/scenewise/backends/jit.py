"""The decorators for Numba kernels, and the owner of their compile cache.

A kernel declares its argument types, so it compiles once, on import, and never while frames are
being processed. Numba invalidates a cached kernel only when the kernel's own file changes. So the
name of each cache entry includes a checksum of what the kernel takes from other files.
"""

import fcntl
import logging
import pickle
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types

log = logging.getLogger(__name__)

Signature = tuple[types.Type, ...]
Decorator = Callable[[Callable[..., Any]], Any]

# These fastmath flags let sums vectorize, while NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}
_CONSTANT_TYPES = (int, float, str, tuple, np.generic, np.ndarray)

INT, FLOAT = types.int64, types.float64
# An unsigned array index. Numba tests a signed index for wraparound, which prevents vectorization.
U = np.uint64
# Decorates a function that is inlined into the kernels that call it. It needs no signature.
inline_kernel: Decorator = numba.njit(inline="always", **_OPTIONS)


def input_array(dtype: str, ndim: int) -> types.Array:
    """Return the Numba type of a C-contiguous array that may be read-only."""
    return types.Array(getattr(types, dtype), ndim, "C", readonly=True)


def output_array(dtype: str, ndim: int) -> types.Array:
    """Return the Numba type of a writable C-contiguous array."""
    return types.Array(getattr(types, dtype), ndim, "C")


def kernel(*signatures: Signature) -> Decorator:
    """Return a decorator that compiles a function for `signatures`, and for no other types.

    The machine code is cached on disk if a cache directory is writable.
    """

    def compile_kernel(function: Callable[..., Any]) -> Any:
        try:
            return _compile_with_cache(function, list(signatures))
        except (OSError, RuntimeError) as error:  # no writable directory, as on a read-only root
            log.debug("Compiling %s without a cache: %s", function.__name__, error)
            return numba.njit(list(signatures), **_OPTIONS)(function)

    return compile_kernel


def _compile_with_cache(function: Any, signatures: list[Signature]) -> Any:
    checksum = zlib.crc32(repr([_hash_file(__file__), *_hash_dependencies(function)]).encode())
    function.__qualname__ += f"_{checksum:08x}"  # Numba names the cache files after this
    compiler = numba.njit(signatures, cache=True, **_OPTIONS)
    uncompiled: Any = numba.njit(cache=True)(function)  # gives access to the same cache entry
    if uncompiled is function:  # NUMBA_DISABLE_JIT is set
        return function
    with Path(uncompiled.stats.cache_path, "kernels.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # processes that compile at once can corrupt the cache
        try:
            return compiler(function)
        except Exception:  # a cache file truncated by a power loss can raise almost anything
            uncompiled.recompile()  # with no signatures, this only empties the cache entry
            return compiler(function)


def _hash_dependencies(function: FunctionType) -> Iterator[int]:
    """Yield a checksum for each constant that `function` reads and each other file that it calls.

    Calls to jitted functions are followed recursively. Names that occur only in a nested function
    are not found.
    """
    pending = [function]
    for caller in pending:
        names, namespace = caller.__code__.co_names, caller.__globals__
        values = [namespace.get(name) for name in names]
        modules = [value for value in values if isinstance(value, ModuleType)]
        for value in values + [vars(module).get(name) for module in modules for name in names]:
            if isinstance(value, _CONSTANT_TYPES):
                yield zlib.crc32(pickle.dumps(value))  # Numba compiles globals in as constants
            elif isinstance(callee := getattr(value, "py_func", value), FunctionType):
                if callee.__code__.co_filename != function.__code__.co_filename:
                    yield _hash_file(callee.__code__.co_filename)
                if callee is not value and callee not in pending:
                    pending.append(callee)


@cache
def _hash_file(path: str) -> int:
    return zlib.crc32(Path(path).read_bytes())
