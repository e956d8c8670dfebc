"""Network streams and commands: a delayed frame must never appear to be current."""

import json
import os
import signal
import socket
import time
from contextlib import suppress
from itertools import pairwise
from threading import Event, Thread
from typing import NamedTuple

import av
import cv2
import numpy as np
import pytest

from scenewise.imaging.frame import Frame
from scenewise.sources import live
from scenewise.sources.factory import open_source
from scenewise.sources.live import CapturedFrame, LiveSource
from scenewise.sources.playback import play_sources_in_background
from tests.support.loopback import STARTUP_TIMEOUT_S, wait_until
from tests.support.videos import FPS, decode_frame_number, run_ffmpeg, write_numbered_video

GOP_LENGTH = 5
LOW_DELAY_H264 = (
    f"-c:v libx264 -preset ultrafast -tune zerolatency -pix_fmt yuv420p -g {GOP_LENGTH}"
)


class StreamServer:
    """Sends one chunk per frame in real time, to one client at a time, from the last keyframe.

    `send_frame(client, frame_index)` replaces the sending of a chunk.
    """

    def __init__(self, chunks, send_frame=None):
        self._send_frame = send_frame or (lambda client, index: client.sendall(chunks[index]))
        self._frame_count, self._socket = len(chunks), socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self._socket.getsockname()[1]}"
        self._start_s, self.connection_count = time.monotonic(), 0
        self.unpaused = Event()
        self.unpaused.set()
        Thread(target=self._serve_clients, daemon=True).start()

    def get_age_s(self, frame_index):
        """Return the time since the simulated capture of a frame."""
        return time.monotonic() - self._start_s - frame_index / FPS

    def get_last_keyframe_index(self):
        return int(self.get_age_s(0) * FPS) // GOP_LENGTH * GOP_LENGTH

    def close(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _serve_clients(self):
        with suppress(OSError):
            while True:
                with self._socket.accept()[0] as client, suppress(OSError):
                    self.connection_count += 1
                    for frame_index in range(self.get_last_keyframe_index(), self._frame_count):
                        time.sleep(max(0, -self.get_age_s(frame_index)))
                        self.unpaused.wait()
                        self._send_frame(client, frame_index)


def split_into_frames(path):
    """Return the bytes of a stream, as one chunk per frame."""
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux(video=0) if packet.size]
    data, offsets = path.read_bytes(), [0, *starts[1:], None]
    if path.suffix == ".ts":  # a keyframe's chunk starts with the program tables before it
        offsets[GOP_LENGTH:-1:GOP_LENGTH] = [
            data.rindex(b"\x47\x40\x00", 0, start) for start in starts[GOP_LENGTH::GOP_LENGTH]
        ]
    return [data[start:end] for start, end in pairwise(offsets)]


@pytest.fixture(scope="module")
def numbered_streams(build_shared):
    """The chunks, by format, of a video in which each frame shows its index."""

    def write_streams(directory):
        for name in ("numbered.ts", "numbered.h264"):
            write_numbered_video(directory / name, *LOW_DELAY_H264.split())
        write_numbered_video(directory / "numbered.mjpeg", "-pix_fmt", "yuvj420p")

    paths = build_shared("numbered-streams", write_streams).glob("numbered.*")
    return {path.suffix[1:]: split_into_frames(path) for path in paths}


class FrameAge(NamedTuple):
    true_s: float
    reported_s: float  # according to `captured_ns`


def get_reported_age_s(message):
    return (time.time_ns() - message.captured_ns) / 1e9


def record_ages(server, ages):
    """Return a context manager that plays the stream and appends each FrameAge to `ages`."""

    def append_age(message):
        true_s = server.get_age_s(decode_frame_number(message.payload))
        ages.append(FrameAge(true_s, get_reported_age_s(message)))

    return play_sources_in_background({"front": open_source(server.url)}, append_age)


def test_paused_stream_reports_true_frame_ages(rig, numbered_streams):
    server = rig.close_on_exit(StreamServer(numbered_streams["ts"]))
    with record_ages(server, ages := []):
        wait_until(lambda: len(ages) > 10)
        server.unpaused.clear()
        time.sleep(1.5)
        server.unpaused.set()
        wait_until(lambda: max(ages).true_s > 1.4 and ages[-1].true_s < 0.3)
    assert max(abs(age.true_s - age.reported_s) for age in ages) < 0.5
    assert server.connection_count == 1  # the reader caught up, so it did not reconnect


def encode_still_stream(image, path):
    """Return the chunks of 30 s of `image`. Only 0.4 s is encoded, and then repeated."""
    cv2.imwrite(str(image_path := path.with_suffix(".png")), cv2.resize(image, (640, 480)))
    clip_path = path.with_suffix(".mp4")
    run_ffmpeg(
        "-loop", "1", "-i", image_path, "-frames:v", "10", *LOW_DELAY_H264.split(), clip_path
    )
    run_ffmpeg("-stream_loop", "74", "-i", clip_path, "-c", "copy", path)
    return split_into_frames(path)


@pytest.mark.parametrize("format", ["ts", "h264"])
def test_suspended_runtime_labels_no_stale_frame(rig, model_path, scenes, tmp_path, format):
    """The scene changes while the runtime is suspended."""
    (old_label, old_image), (new_label, new_image), *_ = scenes.items()
    chunks = encode_still_stream(old_image, tmp_path / f"old.{format}")
    new_chunks = encode_still_stream(new_image, tmp_path / f"new.{format}")
    server = rig.close_on_exit(StreamServer(chunks))
    # The images are stretched, which lowers their confidence.
    flags = [f"--threshold={label}=0.55" for label in (old_label, new_label)]
    runtime = rig.start_runtime(model_path, "--source", server.url, "--frozen-after", 0, *flags)
    runtime.wait_for_stderr("Ready")
    reader = rig.connect_reader()
    reader.receive_matching(label=old_label)
    runtime.signal(signal.SIGSTOP)
    os.waitpid(runtime.pid, os.WUNTRACED)
    time.sleep(1.3)
    change_index = server.get_last_keyframe_index() + GOP_LENGTH
    chunks[change_index:] = new_chunks[change_index:]
    time.sleep(1.5)
    resumed_ns = time.monotonic_ns()
    runtime.signal(signal.SIGCONT)
    while (message := reader.receive_matching())["label"] != new_label:
        assert message["best"] != old_label or message["monotonic_ns"] < resumed_ns


def test_delay_before_first_keyframe_is_detected(rig, numbered_streams):
    """From frame 35 on the stream is 1.5 s late, and its first complete keyframe is frame 40."""
    chunks = list(numbered_streams["ts"])
    chunks[0] = chunks[0].replace(b"\0\0\1\x65", b"\0\0\1\x0c")  # keeps only the headers
    for keyframe_index in range(GOP_LENGTH, 40, GOP_LENGTH):
        chunks[keyframe_index] = b""

    def send_frame(client, frame_index):
        delay_s = 1.5 if frame_index >= 35 else 0
        time.sleep(max(0, delay_s - server.get_age_s(frame_index)))
        client.sendall(chunks[frame_index])

    server = rig.close_on_exit(StreamServer(chunks, send_frame))
    with record_ages(server, ages := []):
        wait_until(lambda: len(ages) > 5)
    assert min(age.reported_s for age in ages) > 1


TIMESTAMP_HEADERS = {
    "absent": lambda frame_index: "",
    "real": lambda frame_index: f"X-Timestamp: {frame_index / FPS:.6f}\r\n",
    "constant": lambda frame_index: "X-Timestamp: 0.000000\r\n",
}


def start_mjpeg_server(rig, jpegs, timestamps, bandwidth_ratio):
    """Return an HTTP camera whose link carries `bandwidth_ratio` times its bit rate."""
    clients, queue = set(), bytearray()

    def send_frame(client, frame_index):
        if client not in clients:
            clients.add(client)
            queue.clear()
            client.recv(4096)
            client.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace\r\n\r\n")
        timestamp = TIMESTAMP_HEADERS[timestamps](frame_index)
        header = f"--b\r\nContent-Type: image/jpeg\r\nContent-Length: 4000\r\n{timestamp}\r\n"
        queue.extend(header.encode() + jpegs[frame_index].ljust(4000, b"\0") + b"\r\n")
        while queue and (bandwidth_ratio > 1 or len(queue) >= 1000):
            client.sendall(queue[:1000])
            del queue[:1000]
            time.sleep(1 / (4 * FPS * bandwidth_ratio))

    server = rig.close_on_exit(StreamServer(jpegs, send_frame))
    server.url = server.url.replace("tcp", "http")
    return server


@pytest.mark.parametrize("timestamps", TIMESTAMP_HEADERS)
def test_mjpeg_over_slow_link_reports_growing_age(rig, numbered_streams, timestamps):
    server = start_mjpeg_server(rig, numbered_streams["mjpeg"], timestamps, bandwidth_ratio=0.3)
    with record_ages(server, ages := []):
        wait_until(lambda: ages and ages[-1].true_s > ages[0].true_s + 0.8)
    assert ages[-1].reported_s > ages[-1].true_s - ages[0].true_s - 0.2
    assert timestamps != "real" or ages[-1].reported_s < ages[-1].true_s


@pytest.mark.parametrize("timestamps", TIMESTAMP_HEADERS)
def test_mjpeg_over_fast_link_reports_small_age(rig, numbered_streams, timestamps):
    server = start_mjpeg_server(rig, numbered_streams["mjpeg"], timestamps, bandwidth_ratio=10)
    with record_ages(server, ages := []):
        # A loaded machine can make the link look saturated for a while. If idle time were never
        # detected, the reported age would exceed a second here and keep growing.
        wait_until(lambda: len(ages) > FPS and ages[-1].reported_s < 0.5)


def test_slow_reader_of_stream_without_timestamps_reports_growing_age(rig, numbered_streams):
    server, ages_s = rig.close_on_exit(StreamServer(numbered_streams["h264"])), []

    def read_slowly(message):
        ages_s.append(get_reported_age_s(message))
        time.sleep(3 / FPS)

    with play_sources_in_background({"front": open_source(server.url)}, read_slowly):
        wait_until(lambda: max(ages_s, default=0) > 1)


@pytest.mark.parametrize("late_after", [1, 0])
def test_suspended_reader_does_not_report_command_timeout(rig, late_after):
    flags = ["--frames", rig.frames_endpoint, "--late-after", late_after]
    source = "raw:640x480:gray:sh -c 'while head -c 307200 /dev/zero; do sleep 0.05; done'"
    camera = rig.start_cli_with_short_timeouts("camera", source, *flags)
    subscriber = rig.connect_reader(endpoint=rig.frames_endpoint).socket
    assert subscriber.poll(STARTUP_TIMEOUT_S * 1000)
    camera.signal(signal.SIGSTOP)
    time.sleep(1.3)
    resumed_ns = time.time_ns()
    camera.signal(signal.SIGCONT)

    def receive_captured_ns():
        return subscriber.poll(0) and json.loads(subscriber.recv_multipart()[0])["captured_ns"]

    wait_until(lambda: receive_captured_ns() > resumed_ns)
    assert "timed out" not in camera.stderr
    assert ("stalled" in camera.stderr) == bool(late_after)


class DelayedDevice:
    """Yields one frame for each of `delays_s` when first opened, and none after that.

    Its simulated clock advances by 0.2 s per frame.
    """

    def __init__(self, delays_s):
        self._delays_s, self._now_s, self.open_count = delays_s, 0, 0

    def monotonic(self):
        return self._now_s

    def read_frames(self, stop_event):
        self.open_count += 1
        for delay_s in self._delays_s if self.open_count == 1 else ():
            self._now_s += 0.2
            yield CapturedFrame(Frame(np.zeros((2, 2), np.uint8)), int(delay_s * 1e9))
        stop_event.set()


@pytest.mark.parametrize(
    ("delays_s", "max_delay_s", "expected_open_count"),
    [([5] * 30, 1, 2), ([5] * 30, 0, 1), (range(30, 0, -1), 1, 1), ([0.5] * 30, 1, 1)],
    ids=["persistent delay", "check disabled", "shrinking delay", "small delay"],
)
def test_device_is_reopened_only_if_delay_persists(
    monkeypatch, delays_s, max_delay_s, expected_open_count
):
    device = DelayedDevice(delays_s)
    monkeypatch.setattr(live, "time", device)
    monkeypatch.setattr(live, "_RETRY_INTERVAL_S", 0)
    assert list(LiveSource(device, max_delay_s).read_frames("front", Event()))
    assert device.open_count == expected_open_count


def test_stall_drops_frames_even_if_they_report_no_delay(monkeypatch):
    monkeypatch.setattr(live.StallWatchdog, "has_stalled", lambda _: True)
    monkeypatch.setattr(live, "_RETRY_INTERVAL_S", 0)
    device = DelayedDevice([0] * 3)
    assert not list(LiveSource(device, 1).read_frames("front", Event()))
    assert device.open_count == 2


def test_frames_after_lost_keyframe_are_corrupted_until_next_keyframe(rig, numbered_streams):
    chunks = numbered_streams["ts"]
    chunks = [b"" if index % 25 == 10 else chunk for index, chunk in enumerate(chunks)]
    server, messages = rig.close_on_exit(StreamServer(chunks)), []

    def has_recovered():
        return any(message.is_corrupted for message in messages) and not messages[-1].is_corrupted

    with play_sources_in_background({"front": open_source(server.url)}, messages.append):
        wait_until(has_recovered)
    intact_frames = [message.payload for message in messages if not message.is_corrupted]
    intact_indices = {decode_frame_number(frame) % 25 for frame in intact_frames}
    assert 15 in intact_indices and not intact_indices & {10, 11, 12, 13, 14}
