"""Keys of the descriptor cache. They change with the code, so stale descriptors are never used."""

import hashlib
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import scenewise

# The packages and modules that can affect a descriptor. A test checks that everything that
# extraction imports is either listed here or explicitly exempt.
_EDGE_SOURCES = ("backends", "imaging", "media", "features", "quality")
_TRAINER_SOURCES = ("grouping", "datasets", "recipe.py", "augmentation", "extraction")
# Extraction imports these anyway. Their distributions' names vary, as in onnxruntime-gpu.
_LIBRARY_MODULES = ("cv2", "numba", "numpy", "onnxruntime", "PIL")


def compute_cache_key(*parts: object) -> bytes:
    """Return a 32-byte key from the code version and the `repr` of `parts`.

    Each `repr` must be the same in every process, and include everything that affects the value.
    """
    return _hash_repr(compute_code_version(), *parts)


@cache
def compute_code_version() -> bytes:
    """Return a digest of the library versions and the sources' contents, but not of their paths."""
    sources = sorted(path.read_bytes() for path in list_hashed_sources())
    versions = [import_module(name).__version__ for name in _LIBRARY_MODULES]
    return _hash_repr(versions, version("av"), sources)  # only videos need to import PyAV


def list_hashed_sources() -> list[Path]:
    """Return the source files that the code version covers."""
    roots = [Path(scenewise.__file__).with_name(name) for name in _EDGE_SOURCES]
    roots += [Path(__file__).parent.with_name(name) for name in _TRAINER_SOURCES]
    return [path for root in roots for path in (root.rglob("*.py") if root.is_dir() else [root])]


def _hash_repr(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
