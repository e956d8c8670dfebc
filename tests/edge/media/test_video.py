"""`VideoReader` on video files: intervals, sampling, metadata and invalid files."""

import errno
import os
import shutil
import subprocess
import sys

import cv2
import pytest

from scenewise.errors import BadFrame
from scenewise.media.recording import VideoReader
from scenewise.media.video import container
from tests.support.videos import (
    DURATION_S,
    FPS,
    H264_ARGUMENTS,
    decode_frame_number,
    read_all_frames,
    run_ffmpeg,
    write_display_matrix,
    write_numbered_videos,
)

ALL_NUMBERS = range(FPS * DURATION_S)
SLOWING_NUMBERS = [n for n in ALL_NUMBERS if n < 250 or n % 10 == 0]
VARIABLE_RATE_NUMBERS = {
    "slowing.mp4": SLOWING_NUMBERS,
    "slowing.mkv": SLOWING_NUMBERS,
    "accelerating.mp4": [n for n in ALL_NUMBERS if n >= 500 or n % 10 == 0],
}
CONSTANT_RATE_NAMES = ["plain.mp4", "plain.mkv", "plain.ts", "mjpeg.avi", "raw.h264"]


def build_select_arguments(condition):
    """Return ffmpeg arguments that keep every tenth frame, and those that meet `condition`."""
    return ("-vf", f"select='{condition}+not(mod(n,10))'", "-fps_mode", "vfr", *H264_ARGUMENTS)


@pytest.fixture(scope="module")
def videos(build_shared):
    arguments_by_name = dict.fromkeys(CONSTANT_RATE_NAMES, ()) | {
        "mjpeg.avi": ("-c:v", "mjpeg"),
        "slowing.mp4": build_select_arguments("lt(n,250)"),
        "slowing.mkv": build_select_arguments("lt(n,250)"),
        "accelerating.mp4": build_select_arguments("gte(n,500)"),
        "faststart.mp4": (*H264_ARGUMENTS, "-movflags", "faststart"),
        "latin-1.mkv": (*H264_ARGUMENTS, "-frames:v", "100", "-metadata", b"title=caf\xe9"),
    }
    return build_shared("numbered-videos", lambda d: write_numbered_videos(arguments_by_name, d))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CONSTANT_RATE_NAMES, *VARIABLE_RATE_NUMBERS])
def test_any_interval_yields_exactly_its_frames(videos, name):
    numbers = VARIABLE_RATE_NUMBERS.get(name, ALL_NUMBERS)
    intervals_s = [(0, 99), (17, 18), (18, 19.5), (0.5, 1), (11.3, 12), (28, 99), (0, 1)]
    with VideoReader(videos / name, threads=1) as video:
        for start_s, end_s in intervals_s:
            frames = video.read_frames(start_s, end_s)
            actual = [(round(time_s * FPS), decode_frame_number(frame)) for time_s, frame in frames]
            assert actual == [(n, n) for n in numbers if start_s <= n / FPS < end_s]


@pytest.mark.parametrize(
    ("rate", "expected"), [(2, [250, 263, 275, 288]), (0.1, [250]), (1000, list(range(250, 300)))]
)
def test_rate_selects_first_frame_of_each_period(videos, rate, expected):
    with VideoReader(videos / "plain.mp4") as video:
        assert (video.fps, video.duration_s) == (FPS, DURATION_S)
        frames = video.read_frames(10, 12, rate)
        assert [decode_frame_number(frame) for _, frame in frames] == expected


@pytest.mark.parametrize("name", ["plain.mkv", "faststart.mp4"])
def test_truncated_video_yields_its_frames_then_raises(videos, tmp_path, name):
    path, numbers = shutil.copy(videos / name, tmp_path), []
    os.truncate(path, (videos / name).stat().st_size * 7 // 10)
    with VideoReader(path) as video:
        with pytest.raises(BadFrame, match=r"truncated.*30\.0 s"):
            for _, frame in video.read_frames():
                numbers.append(decode_frame_number(frame))
        with pytest.raises(BadFrame, match=r"truncated.*30\.0 s"):
            next(video.read_frames(28, 29))
        assert video.is_truncated
    assert numbers[:300] == list(range(300))


@pytest.mark.parametrize("content", [b"", b"plain text " * 100], ids=["empty", "text"])
def test_non_video_is_rejected_without_native_output(tmp_path, content, capfd):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(BadFrame, match="not a video"):
        VideoReader(tmp_path / "a.mp4")
    with pytest.raises(BadFrame, match=os.strerror(errno.ENOENT)):
        VideoReader(tmp_path / "missing.mp4")
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", [b"caf\xe9.mp4", b"%03d.mp4", b"concat:a.mp4"])
def test_file_name_is_not_interpreted_by_ffmpeg(videos, tmp_path, name):
    with VideoReader(shutil.copy(videos / "plain.mp4", tmp_path / os.fsdecode(name))) as video:
        assert decode_frame_number(next(video.read_frames(2))[1]) == 2 * FPS


@pytest.mark.slow
def test_rotation_metadata_is_applied_as_in_ffmpeg(videos, tmp_path):
    angles, inputs, outputs = (90, 180, 270), [], []
    for index, degrees in enumerate(angles):
        path = write_display_matrix(videos / "plain.mp4", tmp_path / f"{degrees}.mp4", degrees)
        inputs += ["-ss", "3", "-i", path]
        outputs += ["-map", str(index), "-frames:v", "1", path.with_suffix(".png")]
    run_ffmpeg(*inputs, *outputs)
    for degrees in angles:
        with VideoReader(tmp_path / f"{degrees}.mp4") as video:
            pixels = next(video.read_frames(3))[1].pixels
        assert pixels.shape == ((48, 64, 3) if degrees == 180 else (64, 48, 3))
        assert cv2.absdiff(pixels, cv2.imread(str(tmp_path / f"{degrees}.png"))).mean() < 2


@pytest.mark.parametrize("is_detected", [True, False])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile plain.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:30\n#EXTINF:30,\n{}\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_cannot_open_other_files(videos, tmp_path, monkeypatch, playlist, is_detected):
    monkeypatch.chdir(tmp_path)
    if not is_detected:  # FFmpeg itself must be unable to follow the reference
        monkeypatch.setattr(container, "_PLAYLIST_SIGNATURES", ())
    (tmp_path / "list.mp4").write_text(playlist.format(shutil.copy(videos / "plain.ts", tmp_path)))
    with pytest.raises(BadFrame, match="not a video"):
        VideoReader(tmp_path / "list.mp4")


def test_metadata_need_not_be_utf_8(videos):
    frames, error = read_all_frames(videos / "latin-1.mkv")
    assert (len(frames), error) == (100, "")


@pytest.mark.slow
def test_ffmpeg_is_not_imported_until_video_is_opened():
    modules = "scenewise.inference.model, scenewise.commands.classify, scenewise.commands.run"
    code = f"import sys, {modules}; sys.exit('av' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=100).returncode == 0
