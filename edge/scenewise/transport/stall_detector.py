"""Detects when this process has been stalled, so that its queued input can be discarded."""

import time
from threading import Event, Lock, Thread

_CATCH_UP_NS = 200_000_000  # for messages that were in transit during a stall to arrive


class StallDetector:
    """Reports a stall when two consecutive polls are at least `threshold_ns` apart.

    A frame is timestamped when it is read, so frames queued during a stall would appear new.
    """

    def __init__(self, threshold_ns: int, now_ns: int) -> None:
        self._threshold_ns, self._last_poll_ns = threshold_ns, now_ns
        self._catch_up_end_ns = 0

    def record_poll(self, now_ns: int) -> bool:
        """Record a poll of the inputs, and return whether a stall preceded it."""
        has_stalled, self._last_poll_ns = now_ns - self._last_poll_ns >= self._threshold_ns, now_ns
        if has_stalled:
            self._catch_up_end_ns = now_ns + _CATCH_UP_NS
        return has_stalled

    @property
    def is_catching_up(self) -> bool:
        """Whether the last poll came so soon after a stall that its input may be stale."""
        return self._last_poll_ns < self._catch_up_end_ns


class StallWatchdog:
    """Polls a StallDetector on a background thread. A `threshold_s` of 0 disables it.

    A blocking reader needs this, because it cannot distinguish a stall from a slow sender.
    """

    def __init__(self, threshold_s: float) -> None:
        self._threshold_s = threshold_s
        self._detector = StallDetector(int(threshold_s * 1e9), time.monotonic_ns())
        self._has_stalled, self._lock, self._closed = False, Lock(), Event()
        if threshold_s:
            Thread(target=self._poll_until_closed, name="stalls", daemon=True).start()

    def has_stalled(self) -> bool:
        """Return whether the process has stalled at any time since the watchdog was created."""
        with self._lock:
            if self._threshold_s and self._detector.record_poll(time.monotonic_ns()):
                self._has_stalled = True
            return self._has_stalled

    def close(self) -> None:
        self._closed.set()

    def _poll_until_closed(self) -> None:
        while not self._closed.wait(self._threshold_s / 4):
            self.has_stalled()
