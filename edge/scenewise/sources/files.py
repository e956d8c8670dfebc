"""Plays images, videos and directories of them in real time, as a camera would."""

import logging
import os
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from threading import Event

from scenewise.common.sanitization import redact_credentials
from scenewise.errors import ScenewiseError
from scenewise.imaging.frame import Frame
from scenewise.media.file_discovery import find_media, format_path, is_video
from scenewise.media.images.reader import read_image
from scenewise.media.recording import VideoReader, resolve_topic
from scenewise.sources.live import CapturedFrame, CapturedFrames

log = logging.getLogger(__name__)

IMAGE_RATE_HZ = 10.0
MAX_FRAME_GAP_S = 10.0  # so that a long pause in a recording does not stall playback


class FileSource:
    """Plays videos at their own frame rate and images at IMAGE_RATE_HZ, or both at `rate` (Hz)."""

    def __init__(self, path: Path, loop: bool, rate: float | None, topic: str | None) -> None:
        if not os.path.exists(path):  # noqa: PTH110 - Path raises on a long command
            # It may be a mistyped URL with a password, in which `Path` has collapsed // to /.
            redacted_path = redact_credentials(format_path(path).replace(":/", "://", 1))
            raise ScenewiseError(
                f"{redacted_path} does not exist. A source is an image, a video, a "
                "directory, a device such as /dev/video0, a URL, or raw:SIZE:FORMAT:COMMAND."
            )
        self._paths = find_media(path) if path.is_dir() else [path]
        if not self._paths:
            raise ScenewiseError(f"{format_path(path)} has no images or videos. Check the path.")
        self._topics = {file: resolve_topic(file, topic) for file in self._paths}
        self._loop = loop
        self._rate = rate
        self.unreadable_paths: set[Path] = set()

    def read_frames(self, camera: str, stop_event: Event) -> CapturedFrames:
        """Yield each frame when it is due. `camera` is the name for log messages."""
        due_s = time.monotonic()
        for loop_index in count():
            has_frames = False
            for interval_s, frame in self._read_all_files():
                now_s = time.monotonic()
                due_s = max(due_s + interval_s, now_s)  # after a stall, do not send a burst
                if stop_event.wait(due_s - now_s):
                    return
                has_frames = True
                yield CapturedFrame(frame, loop_index=loop_index)
            if not (self._loop and has_frames):
                log.info("Camera %r has played all of its frames.", camera)
                return

    def _read_all_files(self) -> Iterator[tuple[float, Frame]]:
        """Yield (seconds since the previous frame, frame). Log each unreadable file once."""
        for path in self._paths:
            try:
                for interval_s, frame in _read_file(path, self._topics[path]):
                    yield (1 / self._rate if self._rate else interval_s), frame
            except ScenewiseError as error:
                if path not in self.unreadable_paths:
                    log.warning("%s: %s", format_path(path), error)
                self.unreadable_paths.add(path)


def _read_file(path: Path, topic: str | None) -> Iterator[tuple[float, Frame]]:
    """Yield (seconds since the previous frame, frame) for one image or video."""
    if not is_video(path):
        yield 1 / IMAGE_RATE_HZ, read_image(path)
        return
    with VideoReader(path, topic=topic) as video:
        previous_s = None  # not 0: a bag's camera may start long after its other topics
        max_interval_s = max(MAX_FRAME_GAP_S, 2 / video.fps)
        for time_s, frame in video.read_frames():
            interval_s = 1 / video.fps if previous_s is None else time_s - previous_s
            yield min(interval_s, max_interval_s), frame
            previous_s = time_s
