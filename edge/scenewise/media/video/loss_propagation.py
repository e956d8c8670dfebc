"""Tracks which frames a lost or corrupted packet affects, through inter-frame prediction.

Packets are indexed in decoding order, from 0. A refresh repairs the image, either at once (a
keyframe) or over several frames (an intra refresh).
"""

from collections import deque
from typing import NamedTuple

# The most packets between decoding a frame and displaying it. Encoders allow up to 16 B-frames.
MAX_REORDER_DEPTH = 18


class PacketInfo(NamedTuple):
    """What a packet's headers reveal about its frame."""

    # If the frame starts a refresh: the further reference frames until its end. 0 for a keyframe.
    recovery_count: int | None = None
    is_reference: bool = True  # later frames may be predicted from it
    follows_loss: bool = False
    is_corrupted: bool = False


class CorruptionTracker:
    """An error corrupts every frame that is decoded after it, until a later refresh is complete."""

    def __init__(self) -> None:
        # A loss between two packets has a half-integer index. All before packet 0 counts as lost.
        self._error_indices: deque[float] = deque([-0.5], maxlen=256)
        self._oldest_dependency = -1  # no frame displayed from now on depends on an earlier packet
        self._reference_count = 0
        # The refreshes in progress: the index of the first packet, and the final reference count.
        self._refreshes: deque[tuple[int, int]] = deque(maxlen=16)

    def add_packet(self, index: int, info: PacketInfo) -> int:
        """Return the first packet index of the refresh that this packet completes, or else -1."""
        if info.follows_loss:
            self.add_error(index - 0.5)
        self._reference_count += info.is_reference
        if info.recovery_count is not None:
            self._refreshes.append((index, self._reference_count + info.recovery_count))
        completed = [start for start, end in self._refreshes if end <= self._reference_count]
        while completed and self._refreshes and self._refreshes[0][0] <= completed[-1]:
            self._refreshes.popleft()
        return completed[-1] if completed else -1

    def add_error(self, index: float) -> None:
        """Record a corrupted reference frame, or at a half-integer `index`, a loss of packets."""
        self._error_indices.append(index)

    def add_output_frame(self, index: int, refresh_start: int) -> bool:
        """Return whether the frame of packet `index` is corrupted. Call it in display order.

        `refresh_start` is the result of `add_packet`. The order matters in an open GOP, where some
        frames are decoded after a keyframe but displayed before it, and depend on the last GOP.
        """
        self._oldest_dependency = max(self._oldest_dependency, refresh_start)
        while self._error_indices and self._error_indices[0] < self._oldest_dependency:
            self._error_indices.popleft()
        return any(self._oldest_dependency <= error <= index for error in self._error_indices)
