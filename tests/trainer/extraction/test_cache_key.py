"""The cache key covers all the code that affects a descriptor, wherever its files lie."""

import ast
import shutil
from pathlib import Path

import pytest

import scenewise
import scenewise_export
import scenewise_trainer
from scenewise_trainer.extraction import cache_key

PACKAGE_DIRECTORIES = {
    package.__name__: Path(package.__file__).parent
    for package in (scenewise, scenewise_export, scenewise_trainer)
}
# Modules and packages that hashed code may import. Their own imports are not followed.
EXEMPT_MODULES = {
    "scenewise.batch": "gives only a thread count",
    "scenewise.common": "formats messages and parses settings, whose values are in the key",
    "scenewise.decision": "has the types of predictions",
    "scenewise.errors": "has only exceptions",
    "scenewise.inference.evidence": "gives only the names of the synthetic negatives",
    "scenewise.model_format": "stores fitted parameters, which descriptors do not use",
    "scenewise_export": "builds the network graphs, whose digests are in the key",
    "scenewise_trainer.mpi": "distributes work, which does not change any result",
}


def list_imported_modules(path):
    """Yield the name and the file of each project module that `path` imports, even lazily."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test cannot follow"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            if module_path := find_module_path(name) or find_module_path(name.rpartition(".")[0]):
                yield name, module_path


def find_module_path(name):
    """Return the source file of the module `name` within a project package, or None."""
    package_name, *parts = name.split(".")
    if package_name not in PACKAGE_DIRECTORIES or not parts:
        return None
    stem = PACKAGE_DIRECTORIES[package_name].joinpath(*parts)
    return next(filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py")]), None)


def is_exempt(name):
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in EXEMPT_MODULES)


def test_every_module_that_extraction_imports_is_hashed_or_exempt():
    hashed_paths = set(cache_key.list_hashed_sources())
    pending = list(Path(cache_key.__file__).parent.glob("*.py"))
    visited = set(pending)
    while pending:
        importer = pending.pop()
        assert importer in hashed_paths
        for name, path in list_imported_modules(importer):
            if path not in visited and not is_exempt(name):
                assert path in hashed_paths, f"{importer} imports {name}: hash it or exempt it"
                visited.add(path)
                pending.append(path)
    assert find_module_path("scenewise.imaging.resize") in visited


@pytest.mark.parametrize("module_name", ["cv2", "numba", "numpy", "onnxruntime", "PIL"])
def test_code_version_depends_on_library_versions(module_name, monkeypatch):
    compute_code_version = cache_key.compute_code_version.__wrapped__  # without memoization
    original_version = compute_code_version()
    monkeypatch.setattr(f"{module_name}.__version__", "0.0")
    assert compute_code_version() != original_version


def test_code_version_depends_on_contents_but_not_on_paths(tmp_path, monkeypatch):
    compute_code_version = cache_key.compute_code_version.__wrapped__  # without memoization
    original_version = compute_code_version()
    sources = enumerate(reversed(cache_key.list_hashed_sources()))
    copies = [shutil.copyfile(path, tmp_path / f"{index}.py") for index, path in sources]
    monkeypatch.setattr(cache_key, "list_hashed_sources", lambda: copies)
    assert compute_code_version() == original_version
    copies[0].write_bytes(copies[0].read_bytes() + b"\n")
    assert compute_code_version() != original_version
