"""The `kernel` decorator's compile cache."""

import importlib
import sys

import numba
import pytest

from scenewise.backends import jit

KERNEL_SOURCE = """
from scenewise.backends.jit import INT, kernel

@kernel((INT,))
def evaluate(x):
    return 2 * x
"""
# A kernel that takes a constant, an inlined function and a lowered function from other modules.
DEPENDENT_SOURCES = {
    "kernel_module": """
import middle_module
from constant_module import OFFSET
from scenewise.backends.jit import INT, kernel

@kernel((INT,))
def evaluate(x):
    return middle_module.forward(x) + OFFSET
""",
    "constant_module": "OFFSET = 100",
    "middle_module": """
from lowered_module import get_factor
from scenewise.backends.jit import inline_kernel

@inline_kernel
def forward(x):
    return get_factor() * x + 10
""",
    "lowered_module": """
from numba.extending import lower_builtin, type_callable
from scenewise.backends.jit import INT

def get_factor(): ...

type_callable(get_factor)(lambda _: lambda: INT)
lower_builtin(get_factor)(lambda context, *_: context.get_constant(INT, 2))
""",
}


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Return a function that imports kernel_module.evaluate afresh, as a new process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kernel_module.py").write_text(KERNEL_SOURCE)

    def import_kernel():
        importlib.invalidate_caches()
        jit._hash_file.cache_clear()
        try:
            return importlib.import_module("kernel_module").evaluate
        finally:
            for name in DEPENDENT_SOURCES:
                sys.modules.pop(name, None)

    return import_kernel


def test_second_import_loads_from_cache(import_kernel):
    assert not import_kernel().stats.cache_hits
    cached_kernel = import_kernel()
    assert cached_kernel.stats.cache_hits and cached_kernel(21) == 42


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        ("constant_module", "100", "200", 212),
        ("middle_module", "+ 10", "+ 20", 122),
        ("lowered_module", "INT, 2", "INT, 3", 113),
    ],
)
def test_change_in_another_module_invalidates_cache(
    import_kernel, tmp_path, module, old, new, expected
):
    for name, source in DEPENDENT_SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    assert import_kernel()(1) == 112
    (tmp_path / f"{module}.py").write_text(DEPENDENT_SOURCES[module].replace(old, new))
    assert import_kernel()(1) == expected
    assert import_kernel().stats.cache_hits


def test_moving_a_dependency_keeps_cache(import_kernel, tmp_path, monkeypatch):
    for name, source in DEPENDENT_SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    import_kernel()
    (directory := tmp_path / "elsewhere").mkdir()
    (tmp_path / "middle_module.py").rename(directory / "middle_module.py")
    monkeypatch.syspath_prepend(directory)
    assert import_kernel().stats.cache_hits


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data))],
    ids=["empty", "truncated", "zeroed"],
)
def test_corrupted_cache_is_rebuilt(import_kernel, tmp_path, suffix, corrupt):
    import_kernel()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    rebuilt_kernel = import_kernel()
    assert not rebuilt_kernel.stats.cache_hits and rebuilt_kernel(21) == 42
    assert import_kernel().stats.cache_hits


def test_kernel_compiles_without_writable_cache_directory(import_kernel, tmp_path, monkeypatch):
    blocked_path = tmp_path / "__pycache__"
    blocked_path.touch()  # unlike permissions, a file at the directory's path also stops root
    monkeypatch.setenv("HOME", str(blocked_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked_path))
    import_kernel()
    uncached_kernel = import_kernel()
    assert not uncached_kernel.stats.cache_hits and uncached_kernel(21) == 42


def test_kernel_rejects_undeclared_types_instead_of_compiling(import_kernel):
    with pytest.raises(TypeError, match="complex128"):
        import_kernel()(1j)
