"""Logs the duration of each training stage."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def time_stage(name: str, serial: bool = False) -> Iterator[None]:
    """Log the duration of the block. `serial` marks a stage that more ranks cannot speed up."""
    start_s = time.perf_counter()
    yield
    log.info("%-28s %7.2f s%s", name, time.perf_counter() - start_s, "  (serial)" if serial else "")
