"""Live and frozen videos, through real encoders, and the freeze detector's verdict on them."""

import cv2
import numpy as np

from scenewise.imaging.color_conversion import convert_to_bgr
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise.media.recording import VideoReader
from scenewise.quality.freeze_detector import FreezeDetector
from scenewise.quality.occlusion import detect_image_fault
from tests.support.videos import run_ffmpeg

FPS = 25
ONSET_S, DURATION_S = 2, 8


def read_bgr_frames(path, width=None):
    with VideoReader(path) as video:
        frames = [convert_to_bgr(frame) for _, frame in video.read_frames()]
    if width is None:
        return frames
    size = width, round(frames[0].shape[0] * width / frames[0].shape[1] / 2) * 2
    return [cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames]


def simulate_freeze(frames, loop=1, clock=False):
    """Return `frames` until ONSET_S, followed by a repeating loop of `loop` frames."""
    live_count = ONSET_S * FPS
    frozen = frames[:live_count] + [
        frames[live_count + index % loop] for index in range(DURATION_S * FPS - live_count)
    ]
    return (
        [draw_clock(frame, index / FPS) for index, frame in enumerate(frozen)] if clock else frozen
    )


def draw_clock(frame, seconds):
    height, width = frame.shape[:2]
    text, origin = f"2027-01-02 12:00:{seconds:06.3f}", (width // 5, height // 10)
    return cv2.putText(frame.copy(), text, origin, 0, height / 450, (255,) * 3, 1 + height // 300)


def encode_video(frames, path, codec, bits_per_pixel, key_interval=50, mode="veryfast"):
    """Write `frames` to `path`. `mode` is an encoder preset, or `camera` for constant bit rate."""
    height, width = frames[0].shape[:2]
    rate = round(bits_per_pixel * width * height * FPS)
    options = f"-c:v mjpeg -pix_fmt yuvj420p -b:v {rate}"
    if codec != "mjpeg":
        low_latency = f"ultrafast -tune zerolatency -maxrate {rate} -bufsize {rate}"
        options = f"-c:v lib{codec} -pix_fmt yuv420p -b:v {rate} -g {key_interval} -preset "
        options += low_latency if mode == "camera" else mode
        options += " -threads 1"  # or the result varies from run to run
        # x265 lowers the priority of its pool's threads, so they starve on a busy machine.
        options += " -x265-params log-level=none:frame-threads=1:pools=none" * (codec == "x265")
    source = f"-f rawvideo -pix_fmt bgr24 -s {width}x{height} -r {FPS} -i -"
    run_ffmpeg(*source.split(), *options.split(), path, data=np.stack(frames).tobytes())
    return path


def compute_thumbnail(frame, input_size=160):
    return detect_image_fault(resize_frame(frame, View(), input_size, 1))[1]


def read_thumbnails(path, input_size=160):
    with VideoReader(path) as video:
        return [
            (seconds, compute_thumbnail(frame, input_size))
            for seconds, frame in video.read_frames()
        ]


def detect_frozen_frames(timed_thumbnails, faulty_indices=(), **settings):
    """Return a dict from each frame's time in seconds to whether it is frozen."""
    detector, is_frozen = FreezeDetector(**settings), {}
    for index, (seconds, values) in enumerate(timed_thumbnails):
        detector.update(values, seconds, index in faulty_indices)
        is_frozen[seconds] = detector.is_frozen
    return is_frozen


def find_freeze_start(timed_thumbnails):
    """Return the time from which every frame is frozen, or infinity if the last is not."""
    frozen = detect_frozen_frames(timed_thumbnails)
    last_live_s = max(seconds for seconds in frozen if not frozen[seconds])
    return min((seconds for seconds in frozen if seconds > last_live_s), default=np.inf)
