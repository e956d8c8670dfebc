"""Stalls the runtime, `subscribe` and each example under a full queue, and times the recovery.

python -m benchmarks.stalls MODEL [--seconds 60]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import common
from tests.support.loopback import LoopbackHarness
from tests.support.stalls import stall_all_readers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--seconds", type=int, default=60)
    arguments = parser.parse_args()
    model_path, pixels = arguments.model.resolve(), common.generate_frames(640, 480, 1)[0]
    with tempfile.TemporaryDirectory() as directory, LoopbackHarness() as harness:
        results = stall_all_readers(harness, model_path, pixels, directory, arguments.seconds)
    common.print_machine()
    header = ["Reader", "Stalled", "Still running", "Stale labels", "Seconds to a current label"]
    rows = [
        [*key, "yes" if result.is_alive else "no", result.stale_count, result.recovery_s or "never"]
        for key, result in sorted(results.items())
    ]
    common.print_table(f"After a stall of {arguments.seconds} s", header, rows)


if __name__ == "__main__":
    main()
