"""Reads raw frames from a command's stdout, as from `rpicam-vid`, GStreamer or ffmpeg."""

import os
import re
import selectors
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from threading import Event

import numpy as np
from numpy.typing import NDArray

from scenewise.common.sanitization import redact_credentials
from scenewise.errors import ScenewiseError
from scenewise.imaging.frame import CHANNEL_COUNTS, PLANAR_FORMATS, Frame, check_frame_size
from scenewise.sources import live

_SPEC = re.compile(r"raw:([0-9]{1,6})x([0-9]{1,6}):(\w+):(?:([0-9]{1,7}):)?(.*\S.*)", re.DOTALL)
_POLL_TIMEOUT_S = 0.1
_MAX_STDERR_BYTES = 4096


@dataclass(frozen=True)
class RawFrameLayout:
    """The memory layout of a raw frame. `width` and `height` are in pixels."""

    width: int
    height: int
    format: str
    stride: int  # bytes from one row to the next, including padding; for I420, of the luma plane

    def allocate_buffer(self) -> NDArray[np.uint8]:
        """Return an uninitialized buffer for one frame, of shape (row_count, stride)."""
        row_count = self.height * 3 // 2 if self.format in PLANAR_FORMATS else self.height
        return np.empty((row_count, self.stride), np.uint8)

    def to_frame(self, buffer: NDArray[np.uint8]) -> Frame:
        """Return the frame in a filled `buffer`, without its row padding."""
        channel_count = CHANNEL_COUNTS[self.format]
        pixels = buffer[:, : self.width * channel_count]
        if self.format.startswith("i420") and self.stride != self.width:
            # Chroma rows are half as long, and each has its own padding.
            chroma = buffer[self.height :].reshape(-1, self.stride // 2)[:, : self.width // 2]
            pixels = np.vstack([pixels[: self.height], chroma.reshape(-1, self.width)])
        return Frame(pixels.reshape(-1, self.width, channel_count), self.format)


def parse_raw_source(spec: str) -> tuple[RawFrameLayout, list[str]]:
    """Return the layout and the command's arguments in raw:WIDTHxHEIGHT:FORMAT[:STRIDE]:COMMAND."""
    if not (match := _SPEC.fullmatch(spec)):
        raise ScenewiseError(
            "Write a command source as raw:WIDTHxHEIGHT:FORMAT[:STRIDE]:COMMAND, as in "
            "'raw:640x480:i420:rpicam-vid -t 0 --codec yuv420 -o -'."
        )
    layout = _build_layout(int(match[1]), int(match[2]), match[3].lower(), int(match[4] or 0))
    try:
        return layout, shlex.split(match[5])
    except ValueError as error:
        raise ScenewiseError(f"Check the quotes in the source's command: {error}.") from None


class RawCommandDevice:
    """A `live.Device` that runs the command of a `raw:` source, without a shell."""

    def __init__(self, spec: str) -> None:
        self._layout, self._arguments = parse_raw_source(spec)
        if not shutil.which(self._arguments[0]):
            program = redact_credentials(self._arguments[0])
            raise ScenewiseError(f"Cannot find {program!r}. Install it, or give its full path.")

    def read_frames(self, stop_event: Event) -> live.CapturedFrames:
        """Start the command and yield its frames. Closing the generator kills the command."""
        pipe = subprocess.PIPE
        with subprocess.Popen(
            self._arguments, bufsize=0, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe,
            start_new_session=True,
        ) as process:  # fmt: skip
            try:
                yield from self._read_pipes(process, stop_event)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # every process of a pipeline

    def _read_pipes(self, process: subprocess.Popen, stop_event: Event) -> live.CapturedFrames:
        """Yield frames from stdout, and keep the end of stderr for error messages."""
        assert process.stdout and process.stderr
        buffer, offset, stderr = self._layout.allocate_buffer(), 0, b""
        remaining_s = live.OPEN_TIMEOUT_S
        with selectors.DefaultSelector() as selector:
            selector.register(process.stderr, selectors.EVENT_READ)
            selector.register(process.stdout, selectors.EVENT_READ)
            while not stop_event.is_set():
                start_s = time.monotonic()
                ready = [key.fileobj for key, _ in selector.select(_POLL_TIMEOUT_S)]
                # A longer wait means that this process was suspended, not that the command hung.
                remaining_s -= min(time.monotonic() - start_s, _POLL_TIMEOUT_S)
                if process.stderr in ready:
                    if not (chunk := process.stderr.read(2**16)):
                        selector.unregister(process.stderr)
                    stderr = _truncate_stderr(stderr + chunk)
                if process.stdout in ready:
                    unfilled = buffer.reshape(-1)[offset:].data
                    if not (byte_count := os.readv(process.stdout.fileno(), [unfilled])):
                        raise self._build_error("ended", stderr)
                    offset += byte_count
                if offset == buffer.size:
                    yield live.CapturedFrame(self._layout.to_frame(buffer))
                    # The previous buffer may still be in use for labelling or recording.
                    buffer, offset = self._layout.allocate_buffer(), 0
                    remaining_s = live.READ_TIMEOUT_S
                elif remaining_s < 0:
                    raise self._build_error("timed out", stderr)

    def _build_error(self, failure: str, stderr: bytes) -> ScenewiseError:
        lines = stderr.decode(errors="replace").strip().splitlines()
        detail = f" Last line of stderr: {lines[-1]}" if lines else ""
        return ScenewiseError(f"{self._arguments[0]} {failure}.{detail}")


def _truncate_stderr(stderr: bytes) -> bytes:
    """Return the last whole lines that fit. Credentials in a partial URL could not be redacted."""
    if len(stderr) <= _MAX_STDERR_BYTES:
        return stderr
    return stderr[-_MAX_STDERR_BYTES:].partition(b"\n")[2]


def _build_layout(width: int, height: int, format: str, stride: int) -> RawFrameLayout:
    """Return a validated layout. A `stride` of 0 means that rows have no padding."""
    if format not in CHANNEL_COUNTS:
        formats = ", ".join(CHANNEL_COUNTS)
        raise ScenewiseError(f"Unknown pixel format {format!r}. Use one of {formats}.")
    row_bytes = width * CHANNEL_COUNTS[format]
    stride = stride or row_bytes
    if not (width and height) or stride < row_bytes:
        raise ScenewiseError(
            f"{width}×{height} {format} does not fit rows of {stride} bytes. "
            "Give the size in pixels and the stride in bytes, padding included."
        )
    if format in PLANAR_FORMATS and (width % 2 or height % 2 or stride % 2):
        raise ScenewiseError(
            f"{format} needs an even width, height and stride, not {width}, {height} and {stride}."
        )
    check_frame_size(stride // CHANNEL_COUNTS[format], height)
    layout = RawFrameLayout(width, height, format, stride)
    layout.to_frame(layout.allocate_buffer())  # runs the remaining checks of `Frame`
    return layout
