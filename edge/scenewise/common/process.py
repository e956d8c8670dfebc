"""Process-wide settings. Only commands apply them; library code never changes its host process.

docs/performance.md gives the measured benefit of each.
"""

import atexit
import faulthandler
import gc
import logging
import os
import subprocess
import sys
from typing import NoReturn

# libjpeg and libpng write these directly to stderr, on every frame of many USB cameras.
_DECODER_WARNING_PATTERN = (
    "^(Corrupt JPEG data|Premature end of JPEG|Invalid SOS parameters|Warning: unknown JFIF"
    "|Unknown Adobe color|Inconsistent progression|libpng warning)"
)


def filter_native_stderr() -> None:
    """Remove the image decoders' warnings from stderr, and pass all other output through.

    The filter is a separate process, so the final message still appears if this process aborts.
    """
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    logging.basicConfig(format="%(message)s", force=True)
    script = 'trap "" HUP INT TERM; exec grep --text --line-buffered -Ev "$0"'
    command = ["/bin/sh", "-c", script, _DECODER_WARNING_PATTERN]
    grep = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.stderr)
    assert grep.stdin
    with grep.stdin:
        os.dup2(grep.stdin.fileno(), 2)
    faulthandler.enable(2)


def tune_for_labelling() -> None:
    """Reduce the runtime's latency and start-up time. Call it before Numba is imported."""
    sys.setswitchinterval(0.0005)  # limits how long a label waits for another thread's GIL
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]  # Numba would load it, unused


def tune_for_training() -> None:
    """Reduce garbage collection. Call it before the training libraries are imported.

    Those libraries create many long-lived objects, which the collector would scan repeatedly.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # skips one more scan at exit


def exit_now() -> NoReturn:
    """Exit with status 0, without Python's shutdown sequence.

    That sequence is slow, and can crash if a thread is blocked in a driver.
    """
    os._exit(0)
