"""Files that are built once, and shared by all xdist workers and by later runs of the same code."""

import fcntl
import hashlib
import shutil
import sysconfig
import time
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
SOURCE_PATTERNS = (
    "edge/**/*",
    "export/**/*",
    "trainer/**/*",
    "tests/support/*",
    "tests/conftest.py",
)
MAX_IDLE_S = 1800  # longer than any test run, which may still be using an older directory


def compute_digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def compute_source_digest():
    """Return a digest of the product, the test support code and the installed libraries."""
    paths = sorted(path for pattern in SOURCE_PATTERNS for path in PROJECT_ROOT.glob(pattern))
    files = [path for path in paths if path.is_file() and "__pycache__" not in path.parts]
    libraries = sorted(Path(sysconfig.get_path("purelib")).glob("*.dist-info"))
    return compute_digest(libraries, [hashlib.sha256(f.read_bytes()).digest() for f in files])


def prepare_shared_directory(parent):
    """Return the subdirectory of `parent` for the current source, and delete idle ones."""
    with (parent.parent / f"{parent.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (directory := parent / compute_source_digest()).mkdir(exist_ok=True)
        directory.touch()
        for sibling in parent.iterdir():
            if sibling.stat().st_mtime < time.time() - MAX_IDLE_S:
                shutil.rmtree(sibling)
    return directory


def build_once(directory, build):
    """Return `directory`, after `build(directory)` has succeeded in this or any other process."""
    with directory.with_name(f"{directory.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (marker := directory.with_name(f"{directory.name}.done")).exists():
            shutil.rmtree(directory, ignore_errors=True)  # left by a build that failed
            directory.mkdir()
            build(directory)
            marker.touch()
    return directory
