"""The runtime's latency, throughput, memory and recovery, with real processes on loopback.

python -m benchmarks.streaming MODEL [--rows ROW...] [--short] [--burst N]

Each `measure_ROW` function in TARGETS returns its result as text, and its docstring is the row's
title. `scale` is 1, or less to shorten the run.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from functools import partial
from itertools import cycle
from pathlib import Path

import cv2
import imagezmq
import numpy as np
import zmq

import scenewise
from benchmarks import common
from tests.support.loopback import (
    STARTUP_TIMEOUT_S,
    WAIT_TIMEOUT_S,
    LoopbackHarness,
    TcpRelay,
    build_jpeg_message,
    build_raw_message,
    find_free_endpoint,
    find_free_port,
    scrape_metrics,
    wait_until,
)
from tests.support.malformed import generate_malformed_messages

PEER_SERVER = (sys.executable, "-m", "benchmarks.peer_server")
FORMATS = [
    *((640, 480, format) for format in ("rgb", "bgra", "gray", "i420", "nv12", "yuyv", "jpeg")),
    *((160, 120, format) for format in ("bgr", "jpeg")),
    *((1920, 1080, format) for format in ("bgr", "i420", "yuyv", "jpeg")),
    *((3840, 2160, format) for format in ("bgr", "i420", "jpeg")),
]
CONVERSIONS = {
    "rgb": cv2.COLOR_BGR2RGB,
    "bgra": cv2.COLOR_BGR2BGRA,
    "gray": cv2.COLOR_BGR2GRAY,
    "i420": cv2.COLOR_BGR2YUV_I420,
    "nv12": cv2.COLOR_BGR2YUV_I420,
    "yuyv": cv2.COLOR_BGR2YUV_YUY2,
}


def encode_message(bgr, format):
    """Return the frame message of a BGR image, converted to `format`."""
    if format == "bgr":
        return build_raw_message(bgr)
    if format == "jpeg":
        return build_jpeg_message(cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 75])[1])
    pixels = cv2.cvtColor(bgr, CONVERSIONS[format])
    if format == "nv12":  # interleave I420's two chroma planes
        chroma = pixels[len(bgr) :]
        chroma[:] = chroma.reshape(2, -1).T.reshape(chroma.shape)
    return build_raw_message(pixels, format=format)


def connect_client(harness, frames_endpoint, labels_endpoint):
    """Return an imageZMQ sender and a LabelReader for one server."""
    sender = harness.close_on_exit(imagezmq.ImageSender(frames_endpoint, REQ_REP=False))
    return sender, harness.connect_reader(endpoint=labels_endpoint)


def start_servers(harness, model_path):
    """Start the runtime, the peer and an echo server without a model. Return a client for each."""
    endpoints = [(harness.frames_endpoint, harness.labels_endpoint)]
    harness.start_runtime(model_path)
    for kind in ("peer", "echo"):
        endpoints.append((find_free_endpoint(), find_free_endpoint()))
        harness.start_process(*PEER_SERVER, kind, *endpoints[-1])
    return [connect_client(harness, *pair) for pair in endpoints]


def send_image(sender, pixels):
    sender.send_image("front", pixels)


def send_parts(sender, parts):
    sender.zmq_socket.send_multipart(parts, copy=False)  # imageZMQ cannot name a format


def time_round_trips(clients, send, messages, turn_count, turn_length):
    """Return each client's round trips in ms. A turn is `turn_length` frames, at up to 30 Hz."""
    times_ms = [[] for _ in clients]
    for turn in range(turn_count):
        for (sender, reader), client_times_ms in zip(clients, times_ms, strict=True):
            send_until_labelled(partial(send, sender, messages[-1]), reader)
            for tick in generate_ticks(30, turn_length / 30):
                start_s = time.perf_counter()
                send(sender, messages[(turn_length * turn + tick) % len(messages)])
                receive_label(reader)
                client_times_ms.append((time.perf_counter() - start_s) * 1000)
    return times_ms


def measure_latency(harness, model_path, frames, scale):
    """Frame sent to label received, 640×480 raw at 30 a second"""
    clients = start_servers(harness, model_path)
    times_ms = time_round_trips(clients, send_image, frames, round(20 * scale**0.5), 30)
    (median, p99), (peer, peer_p99), (echo, _) = np.percentile(times_ms, [50, 99], axis=1).T
    return (
        f"median {median:.2f} ms against the peer's {peer:.2f}: {median / peer:.2f}×, or "
        f"{(median - echo) / (peer - echo):.2f}× without the transport's {echo:.2f} ms; "
        f"99th percentile {p99:.2f} ms against {peer_p99:.2f}"
    )


def measure_formats(harness, model_path, scale):
    """Yield a row of latencies for each of FORMATS. The peer converts or decodes whole frames."""
    clients = start_servers(harness, model_path)
    for width, height, format in FORMATS:
        frames = common.generate_frames(width, height, 10)
        messages = [encode_message(frame, format) for frame in frames]
        times_ms = time_round_trips(clients, send_parts, messages, round(6 * scale**0.5), 10)
        medians_ms = np.median(times_ms, axis=1)
        cells = *common.format_values(medians_ms, ".2f"), f"{medians_ms[0] / medians_ms[1]:.2f}×"
        yield f"{width}×{height} {format.upper()}", *cells


def measure_overload(harness, model_path, frames, scale):
    """A sender five times faster than the classifier (640×480 JPEG)"""
    runtime = harness.start_runtime(model_path, "--metrics", port := find_free_port())
    sender, reader = harness.connect_peers()
    jpegs, calibration_ms = [cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames], []
    for jpeg in jpegs:
        sender.send(build_jpeg_message(jpeg, "calibration"))
        calibration_ms.append(receive_label(reader)["latency_ms"])
    latencies_ms, memory_mb, rate = [], [], 5000 / np.median(calibration_ms)
    for tick in generate_ticks(rate, 60 * scale):
        sender.send(build_jpeg_message(jpegs[tick % len(jpegs)], captured_ns=time.time_ns()))
        for message in reader.collect_for(0):
            if message["camera"] == "front" and message["best"]:
                latencies_ms.append((time.time_ns() - message["captured_ns"]) / 1e6)
        if tick % 100 == 0:
            memory_mb.append(read_memory_mb(runtime))
    reader.receive_matching(camera="front", status="no_signal")
    metrics = scrape_metrics(port)
    labelled_count = int(metrics["scenewise_frames_total", "front"])
    dropped_count = int(metrics["scenewise_dropped_frames_total", "front"])
    latency = [np.median(segment) for segment in np.array_split(latencies_ms, 6)]
    memory = [np.median(segment) for segment in np.array_split(memory_mb, 6)]
    return (
        f"{rate:,.0f} a second for {60 * scale:g} s. First sixth to last: median latency "
        f"{latency[0]:.1f} to {latency[-1]:.1f} ms, memory {memory[0]:.1f} to {memory[-1]:.1f} MB. "
        f"Of {tick + 1:,} sent, {labelled_count:,} labelled, {dropped_count:,} counted as dropped"
    )


def measure_cameras(harness, model_path, frames, scale):
    """Eight 640×480 cameras at 30 a second, on one core"""
    endpoints = [harness.frames_endpoint, *(find_free_endpoint() for _ in range(7))]
    flags = [f"--frames={endpoint}" for endpoint in endpoints[1:]]
    pin_to_core = partial(os.sched_setaffinity, 0, {max(os.sched_getaffinity(0))})
    runtime = harness.start_runtime(model_path, *flags, preexec_fn=pin_to_core)
    senders = [harness.bind_publisher(e).wait_for_subscriber(STARTUP_TIMEOUT_S) for e in endpoints]
    reader, messages = harness.connect_reader(), []
    reader.receive_matching()
    before_s = read_cpu_s(runtime)
    for tick in generate_ticks(30, 15 * scale):
        for camera, sender in enumerate(senders):
            sender.send(build_raw_message(frames[(8 * tick + camera) % len(frames)], str(camera)))
        messages += reader.collect_for(0)
    load = (read_cpu_s(runtime) - before_s) / (15 * scale)
    cameras = [m["camera"] for m in messages + reader.collect_for(0.2) if m["best"]]
    lowest = min(cameras.count(str(camera)) for camera in range(8)) / (tick + 1)
    return f"the worst camera had {lowest:.1%} of its frames labelled, using {load:.0%} of the core"


def measure_memory(harness, model_path, frames, scale, burst_length):
    """Resident memory"""
    runtime = harness.start_runtime(model_path)
    sender, reader = harness.connect_peers()

    def send_bursts(images, frame_count, burst_length):
        """Send bursts from four cameras in turn, and return how many frames were labelled."""
        images, labelled_count = cycle(images), 0
        for first_index in range(0, frame_count, burst_length):
            camera = str(first_index // burst_length % 4)
            for index in range(first_index, first_index + burst_length):
                sender.send(build_raw_message(next(images), camera, frame=index))
            while receive_label(reader)["frame"] != index:
                labelled_count += 1
            labelled_count += 1
        return labelled_count

    send_bursts(frames, 1000, 1)
    start_mb, frame_count = read_memory_mb(runtime), round(10**6 * scale**2)
    small_frames = [cv2.resize(frame, (32, 24)) for frame in frames]
    labelled_count = send_bursts(small_frames, frame_count, burst_length)
    return (
        f"{start_mb:.0f} MB at 640×480, with a peak of {read_memory_mb(runtime, 'VmHWM'):.0f}; "
        f"{read_memory_mb(runtime) - start_mb:+.1f} MB after {frame_count:,} more frames of 32×24, "
        f"of which {labelled_count:,} were labelled and the rest dropped for newer ones"
    )


def measure_idle(harness, model_path, frames, scale):
    """CPU with no frames"""
    runtime = harness.start_runtime(model_path).wait_for_stderr("Ready")
    harness.connect_reader().receive_matching()
    before_s = read_cpu_s(runtime)
    time.sleep(20 * scale)
    return f"{(read_cpu_s(runtime) - before_s) / (20 * scale):.2%} of a core"


def measure_start(harness, model_path, frames, scale):
    """Warm start to first label"""
    sender, message, times_s = harness.bind_publisher(), build_raw_message(frames[0]), []
    imports = [sys.executable, "-c", "import numpy, numba, cv2, onnxruntime, zmq"]
    harness.context.setsockopt(zmq.RECONNECT_IVL, 10)
    for _ in range(6):
        reader = harness.connect_reader()
        import_s = common.time_command(*imports, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
        start_s, runtime = time.perf_counter(), harness.start_runtime(model_path)
        sender.wait_for_subscriber(STARTUP_TIMEOUT_S).send(message)
        receive_label(reader)
        times_s.append((import_s, time.perf_counter() - start_s))
        runtime.kill()
    import_s, total_s = np.median(times_s[1:], axis=0)  # the first run warms the caches
    return f"{total_s:.2f} s, {total_s / import_s:.1f}× the {import_s:.2f} s of library imports"


def measure_bad_frames(harness, model_path, frames, scale):
    """Seeded malformed messages, each followed by a valid frame"""
    runtime = harness.start_runtime(model_path)
    sender, reader = harness.connect_peers()
    image, frame_count = cv2.resize(frames[0], (160, 120)), round(10_000 * scale)
    malformed, labelled_count = generate_malformed_messages(image), 0
    for index in range(frame_count):
        for parts in (next(malformed), build_raw_message(image, frame=index), next(malformed)):
            sender.send(parts)
        labelled_count += receive_label(reader)["frame"] == index
    state = "still running" if runtime.popen.poll() is None else "crashed"
    return f"{labelled_count:,} of {frame_count:,} valid frames labelled; {state}"


def measure_recovery(harness, model_path, frames, scale):
    """Seconds until labels resume, from a restart or from the moment a link goes silent"""
    directory = harness.enter_context(tempfile.TemporaryDirectory())
    for index, frame in enumerate(frames[:10]):
        cv2.imwrite(f"{directory}/{index}.jpg", frame)
    endpoints = source, labels = harness.frames_endpoint, harness.labels_endpoint
    frame_relay, label_relay = (harness.close_on_exit(TcpRelay(target)) for target in endpoints)
    commands = {
        "camera": ("camera", directory, "--loop", "--fps", 30, "--frames", source),
        "runtime": ("run", model_path, "--frames", frame_relay.endpoint, "--labels", labels),
        "subscriber": ("watch", labels, "--json"),
    }
    processes = {name: harness.start_cli(*command) for name, command in commands.items()}
    messages, times_s = harness.enter_context(scenewise.subscribe(label_relay.endpoint)), {}

    def wait_for_message(has_label):
        wait_until(lambda: bool(next(messages).best) == has_label, STARTUP_TIMEOUT_S)

    wait_for_message(has_label=True)
    for name, command in commands.items():
        processes[name].kill()
        if name != "subscriber":
            wait_for_message(has_label=False)
        start_s, processes[name] = time.perf_counter(), harness.start_cli(*command)
        wait_for_message(has_label=True)
        wait_until(lambda: '"best": "' in processes["subscriber"].stdout)
        times_s[name] = time.perf_counter() - start_s
    for name, relay in (("frame link", frame_relay), ("label link", label_relay)):
        start_s = time.perf_counter()
        relay.blackhole_connections()
        wait_for_message(has_label=False)
        wait_for_message(has_label=True)
        times_s[name] = time.perf_counter() - start_s
    return ", ".join(f"{name} {seconds:.1f}" for name, seconds in times_s.items())


TARGETS = {
    measure_latency: "median at most 0.7× the peer's (0.5× without the transport); p99 no worse",
    measure_overload: "latency and memory stay flat; drops are counted",
    measure_cameras: "at least 95% of each camera's frames",
    measure_memory: "at most 250 MB; under 5 MB of growth over a million frames",
    measure_idle: "under 1% of a core",
    measure_start: "at most 3× importing the five board libraries",
    measure_bad_frames: "no crash, no hang, every valid frame labelled",
    measure_recovery: "all recover without intervention",
}


def generate_ticks(rate, duration_s):
    """Yield 0, 1, 2, ... at `rate` per second of real time. A late tick is not skipped."""
    start_s = time.perf_counter()
    for tick in range(round(rate * duration_s)):
        if (wait_s := start_s + tick / rate - time.perf_counter()) > 0:
            time.sleep(wait_s)
        yield tick


def receive_label(reader):
    """Return the next message that has a top class, skipping heartbeats and errors."""
    deadline_s = time.monotonic() + WAIT_TIMEOUT_S
    while not (message := reader.receive_matching())["best"]:
        assert time.monotonic() < deadline_s, f"No frame was labelled in {WAIT_TIMEOUT_S} s"
    return message


def send_until_labelled(send, reader):
    """Call `send` until a label arrives, since a PUB socket drops messages while it connects."""
    wait_until(lambda: send() or any(m["best"] for m in reader.collect_for(0.1)), STARTUP_TIMEOUT_S)


def read_memory_mb(process, key="VmRSS"):
    """Return the field `key` of the process's /proc status, by default its resident memory."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split(f"{key}:")[1].split()[0]) * 1024 / 1e6


def read_cpu_s(process):
    """Return the user and system CPU time that the process has used."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main():
    functions = {function.__name__.removeprefix("measure_"): function for function in TARGETS}
    names = [*functions, "formats"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--short", action="store_true", help="run each row for seconds only")
    parser.add_argument(
        "--burst", type=int, default=40, help="frames per burst in `memory`; 1 labels every frame"
    )
    arguments = parser.parse_args()
    if not os.environ.get("SCENEWISE_PEER") and {"latency", "formats"} & {*arguments.rows}:
        parser.error("`latency` and `formats` need SCENEWISE_PEER; see docs/performance.md.")
    frames, scale = common.generate_frames(640, 480, 120), 0.1 if arguments.short else 1
    logging.disable()  # links are broken on purpose
    print("| What | Target | Measured | Seconds |\n|---|---|---|---|")
    for measure in (functions[name] for name in arguments.rows if name in functions):
        options = {"burst_length": arguments.burst} if measure is measure_memory else {}
        start_s = time.monotonic()
        with LoopbackHarness() as harness:
            result = measure(harness, arguments.model, frames, scale, **options)
        elapsed_s = time.monotonic() - start_s
        print(
            f"| {measure.__doc__} | {TARGETS[measure]} | {result} | {elapsed_s:.0f} |", flush=True
        )
    if "formats" in arguments.rows:
        with LoopbackHarness() as harness:
            header = ["Frames", "scenewise", "Peer", "Transport alone", "Of the peer's time"]
            rows = measure_formats(harness, arguments.model, scale)
            common.print_table("Frame sent to label received, median ms", header, rows)


if __name__ == "__main__":
    main()
