"""The speed of this checkout against another, with their measurements interleaved.

python -m benchmarks.against CHECKOUT MODEL...
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import common, streaming
from tests.support.loopback import LoopbackHarness, find_free_endpoint

TURN_COUNT = 150
COMMAND_RUN_COUNT = 8  # the first only warms the caches
# It uses only the public interface, which every release has. Each input line starts a turn.
WORKER_SCRIPT = """
import sys, time, numpy, scenewise
model, frames = scenewise.load(sys.argv[1]), numpy.load(sys.argv[2])
for turn, _ in enumerate(sys.stdin):
    times_s = []
    for index in range(25 * turn, 25 * turn + 25):
        start_s = time.perf_counter()
        model.classify(frames[index % len(frames)])
        times_s.append(time.perf_counter() - start_s)
    print(numpy.median(times_s), flush=True)
"""


def build_environment(checkout):
    """Return environment variables with which Python imports scenewise from `checkout`."""
    packages = [str(Path(checkout, name).resolve()) for name in ("edge", "export", "trainer")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(packages)}


def measure_classify_ms(environments, model_path, frames):
    """Return each environment's median. It has three processes, as memory layout affects speed."""
    with tempfile.NamedTemporaryFile() as file, ExitStack() as stack:
        np.save(file, np.stack(frames))
        file.flush()
        command = [sys.executable, "-c", WORKER_SCRIPT, model_path, file.name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        workers = [subprocess.Popen(command, env=env, **pipes) for env in environments * 3]
        times_ms = []
        for worker in [*map(stack.enter_context, workers)] * TURN_COUNT:
            print(file=worker.stdin)
            times_ms.append(1000 * float(worker.stdout.readline()))
    return np.median(np.reshape(times_ms, (-1, 2)), axis=0)


def measure_latency_ms(environments, model_path, frames):
    """Return each environment's median round trip through two `scenewise run` processes."""
    with LoopbackHarness() as harness:
        clients = []
        for env in environments * 2:
            source, labels = find_free_endpoint(), find_free_endpoint()
            harness.start_cli("run", model_path, "--frames", source, "--labels", labels, env=env)
            clients.append(streaming.connect_client(harness, source, labels))
        times_ms = streaming.time_round_trips(clients, streaming.send_image, frames, 10, 30)
    return [np.median(times_ms[index] + times_ms[index + 2]) for index in range(2)]


def measure_command_s(environments, *arguments):
    """Return each environment's median duration of `scenewise ARGUMENTS...`."""
    schedule = environments * COMMAND_RUN_COUNT
    times_s = [common.time_command(*common.CLI, *arguments, env=env) for env in schedule]
    return np.median(np.reshape(times_s, (-1, 2))[1:], axis=0)


def measure_model(environments, path):
    """Yield the name of each measurement, and its value in each environment."""
    frames = common.generate_frames(640, 480, 100)
    yield "`model.classify` at 640×480, ms", measure_classify_ms(environments, path, frames)
    yield "Frame sent to label received, ms", measure_latency_ms(environments, path, frames)
    for video in common.find_files("video"):
        times_s = measure_command_s(environments, "classify", path, video)
        yield f"`classify {video.name}`, s", times_s


def main(checkout, *model_paths):
    environments = [build_environment(checkout), build_environment(".")]
    for path in model_paths:
        rows = (
            [name, f"{other:.3f}", f"{this:.3f}", f"{this / other:.2f}×"]
            for name, (other, this) in measure_model(environments, path)
        )
        common.print_table(Path(path).name, ["What", "Other", "This checkout", "Time ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
