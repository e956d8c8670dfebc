"""Detects frames of one sender that were delayed in transit, from their capture timestamps."""

from copy import copy
from enum import Enum, auto
from typing import NamedTuple

from scenewise.transport.delay import DelayEstimator
from scenewise.transport.frame_message import FrameMessage

_SECOND_NS = 10**9
_MAX_LIVE_OFFSET_NS = 60 * _SECOND_NS  # timestamps further from our wall clock may be a recording's
# Timestamps run in real time if the delay is still this small after this long.
_MAX_REAL_TIME_DELAY_NS, _REAL_TIME_WINDOW_NS = _SECOND_NS // 100, 2 * _SECOND_NS
_CLOCK_AGREEMENT_WINDOW_NS = 5 * _SECOND_NS


class FrameValidity(Enum):
    USABLE = auto()
    UNDETERMINED = auto()  # skipped, until later frames show whether the sender's clock was reset
    LATE = auto()
    CONFLICT = auto()  # another sender uses the same camera name


class _FrameTiming(NamedTuple):
    captured_ns: int  # on the sender's clock
    arrived_ns: int  # on our monotonic clock
    frame_index: int
    connection: object

    @property
    def offset_ns(self) -> int:
        return self.arrived_ns - self.captured_ns


class BacklogDetector:
    """A frame is late if it took `max_delay_ns` longer than its sender's fastest. 0 disables this.

    The clocks need not be synchronized. But the sender's clock may be stepped or slewed, or may
    not run in real time, and the private methods distinguish those cases from a backlog.
    """

    def __init__(self, max_delay_ns: int) -> None:
        self._max_delay_ns, self._tolerance_ns = max_delay_ns, max_delay_ns // 4
        self._previous: _FrameTiming | None = None  # the last frame that was not UNDETERMINED
        self._is_late = False  # whether that frame was late
        self._is_real_time = False  # whether the timestamps are known to advance in real time
        self._reset(0)

    def clone(self) -> "BacklogDetector":
        """Return an independent copy for a new sender, which may be this one on a new socket."""
        clone = copy(self)
        clone._estimator = copy(self._estimator)
        return clone

    def check_frame(self, frame: FrameMessage) -> FrameValidity:
        """Return USABLE, UNDETERMINED or LATE. Call with each of the sender's frames in order."""
        if not self._max_delay_ns:
            return FrameValidity.USABLE
        connection = frame.sender, frame.connection_id
        if frame.captured_ns is not None:
            timing = _FrameTiming(frame.captured_ns, frame.arrived_ns, frame.frame or 0, connection)
            return self._check_timing(timing, frame.arrived_wall_ns - frame.captured_ns)
        # A frame with no timestamp waited in the same queue as the previous one on its connection.
        is_late = self._previous and self._previous.connection == connection and self._is_late
        return FrameValidity.LATE if is_late else FrameValidity.USABLE

    def _check_timing(self, current: _FrameTiming, age_ns: int) -> FrameValidity:
        """Classify a timestamped frame. `age_ns` is its age on arrival by our wall clock."""
        now_ns = current.arrived_ns
        previous = self._previous or current
        if previous is current or self._has_new_clock(previous, current):
            self._reset(now_ns)
        elif self._track_rewind(previous, current):
            return FrameValidity.UNDETERMINED
        self._previous, self._is_late = current, False
        delay_ns = self._estimator.estimate_delay_ns(current.captured_ns, now_ns)
        if not self._is_real_time and current.captured_ns > previous.captured_ns:
            self._is_real_time = self._indicates_real_time(age_ns, delay_ns, now_ns)
        if delay_ns < self._max_delay_ns or not self._is_real_time:
            self._agreement_start_ns = now_ns
        elif self._track_clock_agreement(age_ns, now_ns):
            self._reset(now_ns)
        else:
            self._is_late = True
        return FrameValidity.LATE if self._is_late else FrameValidity.USABLE

    def _reset(self, now_ns: int) -> None:
        """Discard all that is known about the sender's clock."""
        self._estimator = DelayEstimator(self._tolerance_ns)
        self._is_real_time = False
        self._rewind_start: _FrameTiming | None = None  # the first frame of an unconfirmed rewind
        self._reset_ns = self._agreement_start_ns = now_ns

    def _has_new_clock(self, previous: _FrameTiming, current: _FrameTiming) -> bool:
        """Return whether the sender has rebooted, or a recording or simulation has restarted.

        A lower frame index or a new connection counts only if the timestamps jump too. Otherwise
        a counter has wrapped around, or a socket was recreated.
        """
        step_ns = current.captured_ns - previous.captured_ns
        has_restarted = (
            current.frame_index < previous.frame_index or current.connection != previous.connection
        )
        has_rewound = step_ns < -self._tolerance_ns and not self._is_real_time
        return (has_restarted and abs(step_ns) >= self._max_delay_ns) or has_rewound

    def _track_rewind(self, previous: _FrameTiming, current: _FrameTiming) -> bool:
        """Return whether the timestamps have gone backwards for a reason that is still unknown.

        Such frames may be old. If their offset then stays constant for half of `max_delay_ns`, the
        sender's clock was stepped back. The estimator is shifted, so a backlog remains detected.
        """
        start = self._rewind_start
        if start is None or abs(current.offset_ns - start.offset_ns) > self._tolerance_ns:
            has_rewound = current.captured_ns < previous.captured_ns - self._tolerance_ns
            self._rewind_start = current if has_rewound else None
        elif current.arrived_ns - start.arrived_ns >= self._max_delay_ns // 2:
            self._estimator.rewind_sender_clock(start.offset_ns - previous.offset_ns)
            self._rewind_start = None
        return self._rewind_start is not None

    def _indicates_real_time(self, age_ns: int, delay_ns: int, now_ns: int) -> bool:
        """Return whether the timestamps advance at our clock's rate, or are near our wall clock.

        Others may come from a slow recording or simulator, which looks just like a growing queue.
        """
        if now_ns - self._reset_ns >= _REAL_TIME_WINDOW_NS and delay_ns < _MAX_REAL_TIME_DELAY_NS:
            return True
        return abs(age_ns - delay_ns) < _MAX_LIVE_OFFSET_NS

    def _track_clock_agreement(self, age_ns: int, now_ns: int) -> bool:
        """Return whether apparently late frames have matched our wall clock for long enough.

        That happens when the sender's clock was ahead, and has been slewed to the correct time.
        """
        if abs(age_ns) > self._tolerance_ns:
            self._agreement_start_ns = now_ns
        return now_ns - self._agreement_start_ns >= _CLOCK_AGREEMENT_WINDOW_NS
