"""Writes small test videos with ffmpeg, and reads them back.

Starting ffmpeg costs more than encoding one of these videos. So each writer has a plural form that
writes many videos in one process.
"""

import json
import re
import shutil
import subprocess
from typing import NamedTuple

import av
import numpy as np
import pytest

from scenewise.errors import BadFrame
from scenewise.media.recording import VideoReader

FPS, DURATION_S = 25, 30  # of a numbered video
H264_ARGUMENTS = ("-c:v", "libx264", "-preset", "veryfast", "-pix_fmt", "yuv420p", "-g", "50")
X264_OPTIONS = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -g 25 -sc_threshold 0"
X265_OPTIONS = "-c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=25:scenecut=0"


class Pattern(NamedTuple):
    """A video of ffmpeg's moving 160×96 test pattern."""

    options: str = X264_OPTIONS  # ffmpeg's output options, after an optional "-f lavfi -i AUDIO"
    seconds: float = 4
    rate: int | str = FPS


def run_ffmpeg(*arguments, data=None):
    """Run ffmpeg with `data` on its stdin. Skip the test if ffmpeg is not installed."""
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")
    subprocess.run(["ffmpeg", "-v", "error", "-y", *arguments], input=data, check=True, timeout=120)


def write_numbered_videos(arguments_by_name, directory):
    """Write 64×48 videos whose frames show their index in binary. See `decode_frame_number`."""
    frames = np.zeros((FPS * DURATION_S, 48, 64), np.uint8)
    bits = np.arange(len(frames))[:, None] >> np.arange(10) & 1
    frames[:, :24, :60] = 255 * bits.repeat(6, axis=1)[:, None]
    command = ["-f", "rawvideo", "-pix_fmt", "gray", "-s", "64x48", "-r", str(FPS), "-i", "-"]
    for name, arguments in arguments_by_name.items():
        command += [*(arguments or H264_ARGUMENTS), directory / name]
    run_ffmpeg(*command, data=frames.tobytes())


def write_numbered_video(path, *arguments):
    write_numbered_videos({path.name: arguments}, path.parent)
    return path


def write_test_patterns(pattern_by_name, directory):
    """Write each `Pattern` to the file of that name."""
    inputs, outputs = [], []
    for name, (options, seconds, rate) in pattern_by_name.items():
        audio, options = re.fullmatch(r" *(?:-f lavfi -i (\S+))?(.*)", options).groups()
        for source in filter(None, (f"testsrc2=s=160x96:r={rate}:d={seconds}", audio)):
            outputs += ["-map", str(inputs.count("-i"))]
            inputs += ["-f", "lavfi", "-i", source]
        outputs += [*options.split(), directory / name]
    run_ffmpeg(*inputs, *outputs)


def write_test_pattern(path, options=X264_OPTIONS, seconds=4, rate=FPS):
    write_test_patterns({path.name: Pattern(options, seconds, rate)}, path.parent)
    return path


def probe_frame_times(path):
    """Return ffprobe's time of each frame, in seconds from the file's start, or NaN if unknown."""
    entries = "frame=best_effort_timestamp_time:format=start_time"
    command = ["ffprobe", "-v", "quiet", "-select_streams", "V:0", "-show_entries", entries]
    probe = json.loads(subprocess.check_output([*command, "-of", "json", path], timeout=60))
    times_s = [float(frame.get("best_effort_timestamp_time", "nan")) for frame in probe["frames"]]
    return np.array(times_s) - float(probe["format"].get("start_time", 0))


def read_all_frames(path, threads=0):
    """Return every (time_s, frame), and the message of the final BadFrame, or "" without one."""
    frames = []
    with VideoReader(path, threads) as video:
        try:
            for timed_frame in video.read_frames():
                frames.append(timed_frame)
        except BadFrame as error:
            return frames, str(error)
    return frames, ""


def rewrite_packets(path, output_path, rewrite):
    """Copy a video. `rewrite(index, data)` returns each packet's new data, or None to drop it."""
    with av.open(str(path)) as source, av.open(str(output_path), "w") as destination:
        stream = destination.add_stream_from_template(source.streams.video[0])
        for index, old in enumerate(source.demux(video=0)):
            if old.size and (data := rewrite(index, bytes(old))):
                new = av.Packet(data)
                new.pts, new.dts, new.time_base = old.pts, old.dts, old.time_base
                new.duration, new.is_keyframe, new.stream = old.duration, old.is_keyframe, stream
                destination.mux(new)
    return output_path


def decode_frame_number(frame):
    """Return the index that a frame of a numbered video shows."""
    return int((frame.pixels[10, 3:60:6, 1] > 128) @ 2 ** np.arange(10))


def write_display_matrix(path, output_path, degrees, mirror=False):
    """Copy an MP4, with metadata that tells a player to mirror it, then rotate it clockwise."""
    cos, sin = round(np.cos(np.radians(degrees))), round(np.sin(np.radians(degrees)))
    sign = -1 if mirror else 1  # the stored (x, y) is displayed at (a x + c y, b x + d y)
    matrix = np.array([sign * cos, sign * sin, 0, -sin, cos]) << 16  # a, b, 0, c, d
    data = bytearray(path.read_bytes())
    offset = data.rindex(b"tkhd") + 44
    data[offset : offset + 20] = matrix.astype(">i4").tobytes()
    output_path.write_bytes(data)
    return output_path
