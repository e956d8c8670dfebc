"""The directory for files that can be computed again, such as descriptors and TensorRT engines."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return $SCENEWISE_CACHE if it is set, or else `scenewise` in the XDG cache directory."""
    if directory := os.environ.get("SCENEWISE_CACHE"):
        return Path(directory).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scenewise"
