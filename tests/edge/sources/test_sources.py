import shlex
import shutil
import signal
import socket
import sys
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from scenewise.errors import ScenewiseError
from scenewise.imaging.color_conversion import convert_to_bgr
from scenewise.sources import live
from scenewise.sources.factory import open_source
from scenewise.sources.playback import play_sources_in_background
from tests.support.bags import build_image_message, write_bag_file
from tests.support.loopback import TcpRelay, find_free_port, wait_until


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} not on PATH")


def read_frames(source, frame_count=None):
    with closing(source.read_frames("front", Event())) as frames:
        return [captured.frame for captured in islice(frames, frame_count)]


def open_python_source(code):
    """Return a `raw:` source of 2×2 grayscale frames, which the Python `code` writes."""
    return open_source(f"raw:2x2:gray:{shlex.join([sys.executable, '-S', '-c', code])}")


@pytest.fixture
def image_path(tmp_path, scene):
    cv2.imwrite(str(tmp_path / "scene.png"), scene[1])
    return tmp_path / "scene.png"


@pytest.fixture
def short_retry_interval(monkeypatch):
    monkeypatch.setattr(live, "_RETRY_INTERVAL_S", 0.01)


def test_directory_plays_in_order_and_skips_corrupted_files(tmp_path, caplog):
    for value in (3, 1, 2):
        cv2.imwrite(str(tmp_path / f"{value}.png"), np.full((8, 8, 3), value, np.uint8))
    (tmp_path / "0.jpg").write_bytes(b"corrupted")
    frames = read_frames(open_source(str(tmp_path), loop=True, rate=1000), 7)
    assert [frame.pixels[0, 0, 0] for frame in frames] == [1, 2, 3, 1, 2, 3, 1]
    assert caplog.text.count("0.jpg") == 1


def test_loop_ends_if_no_file_is_readable(tmp_path):
    (tmp_path / "0.jpg").write_bytes(b"corrupted")
    assert read_frames(open_source(str(tmp_path), loop=True)) == []


@pytest.mark.slow
def test_video_plays_no_faster_than_its_frame_rate(tmp_path, scene):
    path = str(tmp_path / "clip.mp4")
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"mp4v"), 20, scene[1].shape[1::-1])
    for _ in range(5):
        writer.write(scene[1])
    writer.release()
    start_s = time.monotonic()
    assert len(read_frames(open_source(path))) == 5
    assert time.monotonic() - start_s >= 4 / 20


@pytest.mark.parametrize(
    ("times_s", "expected_intervals_s"),
    [([0, 1, 2, 7, 3600], [1, 1, 5, 10]), ([0, 60, 120, 180, 9000], [60, 60, 60, 120])],
)
def test_long_gap_in_recording_is_shortened(tmp_path, monkeypatch, times_s, expected_intervals_s):
    image = build_image_message(np.zeros((8, 8, 3), np.uint8))
    path = write_bag_file(tmp_path / "a.db3", [(time_s, "/camera", image) for time_s in times_s])
    monkeypatch.setattr("scenewise.sources.files.time", SimpleNamespace(monotonic=lambda: 0))
    due_times_s = []
    list(open_source(str(path)).read_frames("front", SimpleNamespace(wait=due_times_s.append)))
    assert np.diff(due_times_s) == pytest.approx(expected_intervals_s)


@pytest.mark.parametrize(
    ("spec", "expected_pattern"),
    [
        ("nowhere.mp4", "nowhere.mp4 does not exist"),
        ("admin:hunter2@cam/live", "does not exist"),
        (" rtsp://cam/live?password=hunter2", "does not exist"),
        ("raw:640x480:cat", "raw:WIDTHxHEIGHT:FORMAT"),
        ("raw:640x480:yuv420:cat", "'yuv420'.*i420"),
        ("raw:640x480:bgr:640:cat", "640 bytes.*stride"),
        ("raw:641x480:nv12:cat", "nv12.*even.*641"),
        ("raw:99999x99999:bgr:cat", "99,?999.*limit"),
        ("raw:640x480:bgr:no-such-program -o -", "'no-such-program'"),
        ("raw:640x480:bgr:cat 'open", "quotes"),
    ],
)
def test_invalid_source_raises_before_reading_and_redacts_password(spec, expected_pattern):
    with pytest.raises(ScenewiseError, match=expected_pattern) as error:
        open_source(spec)
    assert "hunter2" not in str(error.value)


@pytest.mark.slow
@require_programs("ffmpeg")
@pytest.mark.parametrize("padding", [0, 64])
@pytest.mark.parametrize(
    ("format", "ffmpeg_format", "bytes_per_pixel"),
    [("bgr", "bgr24", 3), ("i420", "yuv420p", 1), ("nv12", "nv12", 1), ("yuyv", "yuyv422", 2)],
)
def test_raw_frames_from_ffmpeg_arrive_intact(
    image_path, scene, format, ffmpeg_format, bytes_per_pixel, padding
):
    height, width = scene[1].shape[:2]
    command = f"ffmpeg -loop 1 -i '{image_path}' -vf pad=iw+{padding} -pix_fmt {ffmpeg_format}"
    layout = f"{width}x{height}:{format}:{(width + padding) * bytes_per_pixel}"
    frames = read_frames(open_source(f"raw:{layout}:{command} -f rawvideo -"), 3)
    assert cv2.absdiff(convert_to_bgr(frames[2]), scene[1]).mean() < 5
    assert not np.shares_memory(frames[1].pixels, frames[2].pixels)


@pytest.mark.slow
def test_command_that_exits_mid_frame_restarts_and_logs_redacted_stderr(
    caplog, short_retry_interval
):
    code = "import os; os.write(2, b'no rtsp://me:hunter2@cam/x'); os.write(1, b'abcdef')"
    frames = read_frames(open_python_source(code), 2)
    assert [frame.pixels.tobytes() for frame in frames] == [b"abcd", b"abcd"]
    assert "no rtsp://" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.slow
def test_hung_command_is_killed_and_restarted(monkeypatch, caplog, short_retry_interval):
    monkeypatch.setattr(live, "READ_TIMEOUT_S", 0.2)
    code = "import os, time; os.write(1, os.getpid().to_bytes(4, 'big')); time.sleep(100)"
    frames = read_frames(open_python_source(code), 2)
    pids = {int.from_bytes(frame.pixels.tobytes(), "big") for frame in frames}
    assert len(pids) == 2
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)
    assert f"{sys.executable} timed out" in caplog.text


def test_missing_device_is_logged_and_retried(caplog):
    with play_sources_in_background({"front": open_source("/dev/video-unplugged")}, print):
        wait_until(lambda: "/dev/video-unplugged" in caplog.text)
    assert "'front'" in caplog.text and "reopened" in caplog.text


@pytest.mark.slow
def test_stream_is_reopened_after_open_timeout(monkeypatch, short_retry_interval):
    monkeypatch.setattr(live, "OPEN_TIMEOUT_S", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        source = open_source(f"rtsp://127.0.0.1:{server.getsockname()[1]}/live")
        with (
            play_sources_in_background({"front": source}, print),
            server.accept()[0],
            server.accept()[0] as second_connection,
        ):
            assert second_connection.recv(7) == b"OPTIONS"


@require_programs("ffmpeg", "mediamtx")
def test_rtsp_camera_is_reopened_and_password_never_logged(
    rig, model_path, image_path, scene, tmp_path
):
    port = find_free_port()
    (tmp_path / "mediamtx.yml").write_text(
        f"rtspAddress: 127.0.0.1:{port}\n"
        "rtspTransports: [tcp]\n"
        "rtmp: no\nhls: no\nwebrtc: no\nsrt: no\n"
        "authInternalUsers:\n"
        "- {user: pilot, pass: hunter2, permissions: [{action: publish}, {action: read}]}\n"
        "paths: {live: {}}\n"
    )
    server = rig.start_process("mediamtx", cwd=tmp_path)
    wait_until(lambda: f":{port}" in server.stdout)

    def start_camera():
        source = ["-re", "-loop", 1, "-i", image_path]
        encoding = "-r 15 -pix_fmt yuv420p -c:v mpeg4 -q:v 2 -g 5 -f rtsp -rtsp_transport tcp"
        url = f"rtsp://pilot:hunter2@127.0.0.1:{port}/live"
        return rig.start_process("ffmpeg", *source, *encoding.split(), url)

    camera, relay = start_camera(), rig.close_on_exit(TcpRelay(f":{port}"))
    source = f"front=rtsp://pilot:hunter2@127.0.0.1:{relay.port}/live"
    flags = ["--source", source, "--labels", rig.labels_endpoint]
    runtime = rig.start_cli_with_short_timeouts("run", model_path, *flags).wait_for_stderr("Ready")
    reader = rig.connect_reader()
    reader.receive_matching(camera="front", best=scene[0])
    camera.kill()
    reader.receive_matching(reason="timeout")
    start_camera()
    reader.receive_matching(camera="front", best=scene[0])
    relay.blackhole_connections()
    reader.receive_matching(reason="timeout")
    reader.receive_matching(camera="front", best=scene[0], timeout_s=60)
    runtime.signal(signal.SIGTERM)
    assert runtime.wait() == 0
    assert "'front' is down" in runtime.stderr
    assert "hunter2" not in runtime.stderr + runtime.stdout
