"""Reopens a live camera when it fails, hangs or falls behind."""

import logging
import time
from collections.abc import Generator
from contextlib import closing
from math import inf
from threading import Event
from typing import NamedTuple, Protocol

from scenewise.common.sanitization import escape_unprintable, redact_credentials
from scenewise.errors import ScenewiseError
from scenewise.imaging.frame import Frame
from scenewise.transport.stall_detector import StallWatchdog

log = logging.getLogger(__name__)

OPEN_TIMEOUT_S = 10.0  # until the first frame
READ_TIMEOUT_S = 3.0  # between later frames; also the longest that a backlog may persist
_RETRY_INTERVAL_S = 0.5


class CapturedFrame(NamedTuple):
    frame: Frame
    delay_ns: int = 0  # estimated delay, relative to the source's fastest frame
    loop_index: int = 0  # how many times a file has been restarted


CapturedFrames = Generator[CapturedFrame, None, None]


class Device(Protocol):
    def read_frames(self, stop_event: Event) -> CapturedFrames:
        """Open the camera and yield its frames. Raise, with the cause, if it fails or hangs."""


class LiveSource:
    """Reopens `device` whenever it fails or hangs, and logs each outage once.

    It also reopens a device whose frames stay `max_delay_s` late, which is the only reliable way
    to drop a backlog. A `max_delay_s` of 0 disables that.
    """

    def __init__(self, device: Device, max_delay_s: float) -> None:
        self._device, self._max_delay_s = device, max_delay_s

    def read_frames(self, camera: str, stop_event: Event) -> CapturedFrames:
        """Yield frames until `stop_event` is set. `camera` is the name for log messages."""
        is_down = False
        while not stop_event.is_set():
            try:
                with closing(self._read_until_stale(stop_event)) as frames:
                    for captured in frames:
                        if is_down:
                            log.info("Camera %r is back.", camera)
                            is_down = False
                        yield captured
            except Exception as error:  # a driver may raise anything; reopening is the remedy
                if not is_down:
                    cause = escape_unprintable(redact_credentials(str(error)))
                    log.warning("Camera %r is down, and will be reopened. %s", camera, cause)
                    is_down = True
            stop_event.wait(_RETRY_INTERVAL_S)

    def _read_until_stale(self, stop_event: Event) -> CapturedFrames:
        """Open the device once and yield its frames. Raise after a stall or a lasting backlog."""
        backlog = _BacklogMonitor(self._max_delay_s)
        watchdog = StallWatchdog(self._max_delay_s)
        with closing(watchdog), closing(self._device.read_frames(stop_event)) as frames:
            try:
                for captured in frames:
                    if watchdog.has_stalled():
                        break
                    backlog.check_delay(captured.delay_ns / 1e9, time.monotonic())
                    yield captured
            except ScenewiseError:
                if not watchdog.has_stalled():  # otherwise the stall caused the timeout
                    raise
            if watchdog.has_stalled():
                raise ScenewiseError("This process was stalled, so its queued frames are stale.")


class _BacklogMonitor:
    """Detects a delay near or above `max_delay_s` that does not shrink within READ_TIMEOUT_S."""

    def __init__(self, max_delay_s: float) -> None:
        self._max_delay_s = max_delay_s or inf
        # When the backlog began or last shrank, and the delay then. It is inf with no backlog.
        self._start_s, self._start_delay_s = 0.0, inf

    def check_delay(self, delay_s: float, now_s: float) -> None:
        """Record a frame's delay, and raise ScenewiseError if the backlog persists."""
        if delay_s < 0.9 * self._max_delay_s:
            self._start_delay_s = inf
        elif delay_s < self._start_delay_s - self._max_delay_s / 2:
            self._start_s, self._start_delay_s = now_s, delay_s
        elif now_s - self._start_s > READ_TIMEOUT_S:
            raise ScenewiseError(
                f"Frames are up to {delay_s:.1f} s late, and the delay is not shrinking. Use a "
                "smaller stream. For a simulator that runs slowly, pass --late-after 0."
            )
