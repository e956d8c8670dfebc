"""Stalls every kind of reader at once while its queue fills, for a test and a benchmark.

Each label and frame contains its sending time, which reveals any stale output.
"""

import json
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from scenewise.transport.label_message import LabelMessage, encode_topic
from tests.support.bundles import DEPLOY_DIRECTORY, PROJECT_ROOT, compile_c_subscriber
from tests.support.loopback import (
    STARTUP_TIMEOUT_S,
    WAIT_TIMEOUT_S,
    build_raw_message,
    find_free_endpoint,
    wait_until,
)

VALID_MS = 1000
STALL_SIGNALS = {"process": signal.SIGSTOP, "thread": signal.SIGUSR1}  # by what is stalled
STALLING_READER = [sys.executable, "-m", "tests.support.stalling_reader"]
# ZeroMQ's threads block signals, so this handler runs on the reading thread.
C_STALL_HANDLER = """#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <unistd.h>
static void stall(int number) { (void)number; sleep(%d); }
__attribute__((constructor)) static void install(void) { signal(SIGUSR1, stall); }
"""


@dataclass
class StallResult:
    is_alive: bool
    stale_count: int  # labels that were output after the stall, although they expired during it
    recovery_s: float | None  # from the end of the stall to the first current label


def monotonic_ms():
    return time.monotonic_ns() // 10**6


def build_label_message(padding_bytes=0):
    """Return the parts of an `ok` message whose label is the current `monotonic_ms`."""
    message = LabelMessage(camera="front", status="ok", confidence=1, captured_ns=0)
    message.label, message.monotonic_ns = str(monotonic_ms()), time.monotonic_ns()
    message.valid_ms = VALID_MS
    return [encode_topic("front"), message.to_json(padding=" " * padding_bytes).encode()]


def start_label_readers(rig, endpoint, directory, stall_s=0):
    """Return a process for each label client, by name. Each prints the labels that it accepts."""
    python = [*STALLING_READER, stall_s]
    commands = {
        "subscribe": [*python, "subscribe", endpoint],
        "subscriber.py": [*python, DEPLOY_DIRECTORY / "examples/subscriber.py", endpoint, "front"],
        "ros2_bridge.py": [*python, "bridge", endpoint, find_free_endpoint()],
    }
    (handler_path := Path(directory) / "stall.c").write_text(C_STALL_HANDLER % stall_s)
    if program := compile_c_subscriber(Path(directory), handler_path):
        commands["subscriber.c"] = [program, endpoint, "front"]
    return {name: rig.start_process(*commands[name], cwd=PROJECT_ROOT) for name in commands}


def read_printed_timestamps(process):
    """Return the sending times, in ms, of the labels that a label reader has printed."""
    return [int(line) for line in process.stdout.split("\n")[:-1] if line.isdigit()]


def stall_all_readers(rig, model_path, pixels, directory, stall_s):
    """Return a StallResult by (reader name, key of STALL_SIGNALS). The runtime is a reader too."""
    label_sender = rig.bind_publisher(rig.labels_endpoint)
    frame_sender, frame_data = rig.bind_publisher(), build_raw_message(pixels)[1]
    processes, runtime_outputs = {}, {}
    for scope in STALL_SIGNALS:
        (subdirectory := Path(directory) / scope).mkdir()
        readers = start_label_readers(rig, rig.labels_endpoint, subdirectory, stall_s)
        processes |= {(name, scope): process for name, process in readers.items()}
        endpoint = find_free_endpoint()
        flags = ["--frames", rig.frames_endpoint, "--labels", endpoint, "--frozen-after", 0]
        command = [*STALLING_READER, stall_s, "run", model_path, *flags]
        processes["runtime", scope] = rig.start_process(*command, cwd=PROJECT_ROOT)
        runtime_outputs["runtime", scope] = rig.connect_reader(endpoint=endpoint), []

    def read_timestamps(key):
        """Return the sending times, in ms, of all that a reader has output so far."""
        if key not in runtime_outputs:
            return read_printed_timestamps(processes[key])
        reader, timestamps = runtime_outputs[key]
        timestamps += [message["frame"] for message in reader.collect_for(0) if message["best"]]
        return timestamps

    def send_batch(label_count=1, frame_count=1, padding_bytes=0):
        for _ in range(label_count):
            label_sender.send(build_label_message(padding_bytes))
        header = {"msg": "front", "dtype": "uint8", "shape": pixels.shape, "frame": monotonic_ms()}
        for _ in range(frame_count):  # with no `captured_ns`, as from imageZMQ
            frame_sender.send([json.dumps(header).encode(), frame_data], copy=False)
        time.sleep(1 / 30)

    wait_until(lambda: send_batch() or all(map(read_timestamps, processes)), STARTUP_TIMEOUT_S)
    time.sleep(0.2)  # let the readers finish printing, since they cannot retract a label
    start_ms = monotonic_ms()
    for (_, scope), process in processes.items():
        process.signal(STALL_SIGNALS[scope])
    time.sleep(0.2)
    for _ in range(10):  # more than the queues at both ends and the kernel's buffers hold
        send_batch(400, 120, padding_bytes=10_000)
    end_ms = start_ms + 1000 * stall_s
    while monotonic_ms() < end_ms:
        send_batch()
    for process in processes.values():
        process.signal(signal.SIGCONT)
    time.sleep(0.3)  # libzmq aborts only if the queue empties before a new message arrives
    recovery_s, deadline_ms = {}, end_ms + 1000 * WAIT_TIMEOUT_S
    while monotonic_ms() < deadline_ms:
        send_batch()
        for key in processes.keys() - recovery_s.keys():
            if read_timestamps(key)[-1] >= end_ms:
                recovery_s[key] = (monotonic_ms() - end_ms) / 1000
        if all(key in recovery_s or process.popen.poll() for key, process in processes.items()):
            break
    return {
        key: StallResult(
            process.popen.poll() is None,
            sum(start_ms < sent_ms < end_ms - VALID_MS for sent_ms in read_timestamps(key)),
            recovery_s.get(key),
        )
        for key, process in processes.items()
    }
