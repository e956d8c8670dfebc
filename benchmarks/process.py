"""The benefit of each setting in `scenewise.common.process`: one command with and without it.

python -m benchmarks.process MODEL

Each `measure_` function takes `setup`, Python code that runs before the command.
"""

import signal
import sys
import time

import numpy as np

from benchmarks import common, streaming
from tests.support.loopback import LoopbackHarness, build_raw_message

PREAMBLE = "import sys; from scenewise import __main__; from scenewise.common import process"
START_BUSY_THREAD = (
    "import threading, time; threading.Thread(daemon=True, target=lambda: "
    "(time.sleep(3), sum(1 for _ in iter(int, 1)))).start()"
)


def build_command(setup, *arguments):
    """Return a command that runs `setup`, and then `scenewise ARGUMENTS...`."""
    return sys.executable, "-c", f"{PREAMBLE}; {setup}; sys.exit(__main__.main())", *arguments


def start_runtime(harness, model_path, setup):
    """Start `scenewise run`, and return its ChildProcess once it is ready."""
    endpoints = "--frames", harness.frames_endpoint, "--labels", harness.labels_endpoint
    command = build_command(setup, "run", model_path, *endpoints)
    return harness.start_process(*command).wait_for_stderr("Ready")


def measure_memory_mb(model_path, setup):
    """Return the runtime's resident memory after one reload of the model."""
    with LoopbackHarness() as harness:
        runtime = start_runtime(harness, model_path, setup)
        runtime.signal(signal.SIGHUP)
        return streaming.read_memory_mb(runtime.wait_for_stderr("now in use"))


def measure_exit_ms(model_path, setup):
    """Return the time from SIGTERM until the runtime has exited."""
    with LoopbackHarness() as harness:
        runtime, start_s = start_runtime(harness, model_path, setup), time.perf_counter()
        runtime.signal(signal.SIGTERM)
        runtime.popen.wait()
        return 1000 * (time.perf_counter() - start_s)


def measure_latency_ms(model_path, setup):
    """Return the median round trip while a thread runs Python, as for compilation or metrics."""
    with LoopbackHarness() as harness:
        start_runtime(harness, model_path, f"{START_BUSY_THREAD}; {setup}")
        (sender, reader), times_ms = harness.connect_peers(), []
        reader.collect_for(3)
        for frame in common.generate_frames(640, 480, 30):
            start_s = time.perf_counter()
            sender.send(build_raw_message(frame))
            streaming.receive_label(reader)
            times_ms.append(1000 * (time.perf_counter() - start_s))
        return np.median(times_ms)


def measure_evaluate_s(model_path, setup):
    """Return the duration of `scenewise evaluate` on `intel`."""
    dataset = common.get_data_path("intel")
    return common.time_command(*build_command(setup, "evaluate", model_path, dataset))


# For each setting: the code that disables it, the metric, and the function that measures that.
SETTINGS = {
    "No SciPy import": ("import scipy", "Resident MB", measure_memory_mb),
    "A short GIL interval": (
        "sys.setswitchinterval = float",
        "Latency beside a busy thread, ms",
        measure_latency_ms,
    ),
    "`os._exit`": ("process.exit_now = int", "SIGTERM to exit, ms", measure_exit_ms),
    "Less garbage collection": (
        "process.tune_for_training = int",
        "`evaluate` on `intel`, s",
        measure_evaluate_s,
    ),
}


def measure_settings(model_path, trial_count=3):
    """Yield a row for each of SETTINGS, with the medians of interleaved trials."""
    for name, (disable, metric, measure) in SETTINGS.items():
        values = [measure(model_path, setup) for setup in ("pass", disable) * trial_count]
        yield name, metric, *common.format_values(np.median([values[::2], values[1::2]], 1), ".3g")


if __name__ == "__main__":
    header = ["Setting", "Metric", "With", "Without"]
    common.print_table("Process-wide settings", header, measure_settings(sys.argv[1]))
