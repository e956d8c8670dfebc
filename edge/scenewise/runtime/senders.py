"""Tracks the senders that use one camera name, to detect conflicts and late frames."""

from dataclasses import dataclass

from scenewise.runtime.backlog_detector import BacklogDetector, FrameValidity
from scenewise.transport import MAX_CAMERAS
from scenewise.transport.frame_message import FrameMessage


@dataclass(slots=True)
class _Sender:
    detector: BacklogDetector  # one for each sender, because each has its own clock
    last_frame_ns: int


class SenderTracker:
    """A new sender may replace another, but two that alternate within `timeout_ns` conflict."""

    def __init__(self, timeout_ns: int, max_delay_ns: int) -> None:
        self._timeout_ns, self._max_delay_ns = timeout_ns, max_delay_ns
        self._senders: dict[object, _Sender] = {}  # least recently active first
        self._conflict_end_ns = 0

    def check_frame(self, frame: FrameMessage) -> FrameValidity:
        """Return whether `frame` is usable. Call with every frame in order, even dropped ones."""
        now_ns, latest = frame.arrived_ns, next(reversed(self._senders.values()), None)
        sender = self._senders.pop(frame.sender, None)
        if sender is None:
            detector = latest.detector.clone() if latest else BacklogDetector(self._max_delay_ns)
            sender = _Sender(detector, now_ns)
        elif sender is not latest and now_ns - sender.last_frame_ns < self._timeout_ns:
            self._conflict_end_ns = now_ns + self._timeout_ns
        self._senders[frame.sender], sender.last_frame_ns = sender, now_ns
        if len(self._senders) > MAX_CAMERAS:
            del self._senders[next(iter(self._senders))]
        validity = sender.detector.check_frame(frame)
        return FrameValidity.CONFLICT if now_ns < self._conflict_end_ns else validity
