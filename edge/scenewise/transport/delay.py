"""Estimates the transit delay of messages when the sender's clock is not synchronized with ours."""

from math import inf

CLOCK_DRIFT = 5e-4  # seconds per second: NTP's fastest slew, and far more than a crystal's error


class DelayEstimator:
    """Estimates the clock offset as the minimum of `arrived_ns - sent_ns` over all messages.

    The offset may grow at the rate CLOCK_DRIFT, except while the delay is `backlog_ns` or more.
    A persistent backlog is therefore never mistaken for drift.
    """

    def __init__(self, backlog_ns: float = inf) -> None:
        self._backlog_ns = backlog_ns
        self._offset_ns = inf
        self._arrived_ns = self._delay_ns = 0  # of the previous message

    def estimate_delay_ns(self, sent_ns: int, arrived_ns: int) -> int:
        """Update the offset, and return how much longer this message took than the fastest one."""
        if self._delay_ns < self._backlog_ns:
            self._offset_ns += round((arrived_ns - self._arrived_ns) * CLOCK_DRIFT)
        self._offset_ns = min(self._offset_ns, arrived_ns - sent_ns)
        self._arrived_ns, self._delay_ns = arrived_ns, int(arrived_ns - sent_ns - self._offset_ns)
        return self._delay_ns

    def rewind_sender_clock(self, step_ns: int) -> None:
        """Compensate for a backward step of `step_ns` in the sender's clock."""
        self._offset_ns += step_ns
