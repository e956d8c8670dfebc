"""Computes the display time of each frame of a video file from its packets, without decoding.

PTS and DTS are a packet's presentation and decoding timestamps, on the file's own clock.
"""

import math
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from statistics import median_low
from typing import NamedTuple

import av
from av.format import Flags

from scenewise.errors import BadFrame
from scenewise.media.video.container import VideoContainer
from scenewise.media.video.loss_propagation import MAX_REORDER_DEPTH

_MIN_JUMP_S = 10.0  # FFmpeg's threshold between a gap and a clock jump
_MIN_JUMP_INTERVALS = 4  # times the nearby frame intervals, so that a time-lapse has no jumps
_DEFAULT_FPS = 25.0
_BATCH_PACKETS = 64  # reading in batches is faster than alternating with the decoder
_DURATION_TOLERANCE_S = 1.0  # the permitted error of the duration in a header
_MAX_HEADER_BYTES = 1024  # more than Matroska's own headers between two packets
_DTS_ONLY_FORMATS = ("avi", "asf")
_UNKNOWN_FRAME_COUNT = 2**30  # what FFmpeg writes in an AVI header if its output cannot seek


class Keyframe(NamedTuple):
    """A packet that decoding can start from, and the values that are needed to seek to it."""

    packet_index: int
    time_s: float
    timestamp: int | None
    position: int  # in bytes
    size: int


class _Packet(NamedTuple):
    """The metadata of a video packet."""

    pts: int | None
    dts: int | None
    position: int | None
    size: int
    is_keyframe: bool
    is_discarded: bool
    is_corrupted: bool
    audio_s: float  # the duration of the audio since the previous video packet
    skipped_bytes: int  # since the previous video packet, and in no packet of any stream


class Timeline:
    """The frame times of a video file in seconds from 0, with clock jumps and outliers removed.

    The file is scanned only as far as each query needs, so a long file opens immediately.
    `times_s[n]` is the time of the nth video packet in the file. If the file has no usable PTS,
    `uses_display_order` is set, and `times_s[n]` is the time of the nth displayed frame instead.
    """

    def __init__(self, container: VideoContainer) -> None:
        self._container, stream, format = container, container.stream, container.input.format
        self._tick_s = float(stream.time_base or 0)  # the unit of PTS and DTS
        flags = Flags(format.flags)
        self._is_raw = bool(Flags.no_timestamps & flags) or format.name.endswith("_pipe")
        self._may_jump = bool(Flags.ts_discont & flags)
        self._resyncs_silently = format.name.startswith("matroska")
        self.seeks_by_byte = self._is_raw or self._may_jump
        self.times_s = array("d")
        self.keyframes: list[Keyframe] = []
        self.jump_indices: set[int] = set()  # the first packet after each clock jump
        self.resync_indices: list[int] = []  # the first packet after each range that FFmpeg skipped
        self._streams_end_s = 0.0  # the end of the longest stream, on the file's clock
        self._is_last_packet_corrupted, self._last_packet_end = False, 0
        self._packets = self._read_packets()
        self._lookahead = deque(islice(self._packets, 2 * MAX_REORDER_DEPTH))
        if not self._lookahead:
            raise BadFrame("it contains no frames. Copy it again, or exclude it.")
        self._history: deque[_Packet] = deque(maxlen=MAX_REORDER_DEPTH)
        self._lacks_pts = self.seeks_by_byte and any(p.pts is None for p in self._lookahead)
        self.uses_display_order = self._lacks_pts or format.name in _DTS_ONLY_FORMATS
        self.fps = self._estimate_fps()
        self.end_s, self._max_time_s = 1 / self.fps, -math.inf
        self._offset_s = -self._find_origin_s()  # from the file's clock to `times_s`

    def get_time_s(self, index: int) -> float:
        """Return `times_s[index]`, scanning as far as needed. Past the end, return the last."""
        if index >= len(self.times_s):
            while len(self.times_s) <= index + _BATCH_PACKETS and self._lookahead:
                self._scan_packet()
        return self.times_s[min(index, len(self.times_s) - 1)]

    def find_keyframe(self, time_s: float) -> int:
        """Return the index in `keyframes` of the last one at or before `time_s`, or -1."""
        while self._lookahead and self._max_time_s <= time_s:
            self._scan_packet()
        return bisect_right(self.keyframes, time_s, key=lambda keyframe: keyframe.time_s) - 1

    def scan_to_end(self) -> None:
        """Scan the rest of the file, which completes `times_s` and `end_s`."""
        while self._lookahead:
            self._scan_packet()

    def describe_truncation(self) -> str | None:
        """Return where the file is truncated, such as "at 2.0 s of 5.0 s", or None if it is not."""
        self.scan_to_end()
        declared_end_s, container = self._get_declared_end_s(), self._container
        if declared_end_s - self._streams_end_s > max(_DURATION_TOLERANCE_S, 2 / self.fps):
            return f"at {self.end_s:.1f} s of {declared_end_s + self._offset_s:.1f} s"
        has_error = self._is_last_packet_corrupted or container.ended_with_error
        if has_error or container.is_missing_bytes(self._last_packet_end):
            return f"at {self.end_s:.1f} s"
        return None

    def _read_packets(self) -> Iterator[_Packet]:
        """Yield the metadata of each video packet, and track where the streams and bytes end."""
        audio_s, skipped_bytes = 0.0, 0
        ticks_s = [float(stream.time_base or 0) for stream in self._container.input.streams]
        for packet in self._container.read_packets():
            tick_s = ticks_s[packet.stream_index]
            duration_s = (packet.duration or 0) * tick_s
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                self._streams_end_s = max(self._streams_end_s, timestamp * tick_s + duration_s)
            self._is_last_packet_corrupted = packet.is_corrupt
            if packet.pos is not None:
                skipped_bytes += max(packet.pos - self._last_packet_end, 0)
                self._last_packet_end = max(self._last_packet_end, packet.pos + packet.size)
            if self._container.is_video_packet(packet):
                flags = packet.is_keyframe, packet.is_discard, packet.is_corrupt
                pts, dts = (None, None) if self._is_raw else (packet.pts, packet.dts)
                yield _Packet(pts, dts, packet.pos, packet.size, *flags, audio_s, skipped_bytes)
                audio_s, skipped_bytes = 0.0, 0
            elif packet.stream is not None and packet.stream.type == "audio":
                audio_s += duration_s

    def _scan_packet(self) -> None:
        """Append the next packet's time, and record a keyframe, clock jump or resync at it."""
        packet, index = self._lookahead[0], len(self.times_s)
        if (timestamp_s := self._get_timestamp_s(packet)) is None or self._is_outlier(timestamp_s):
            time_s = self.times_s[-1] + 1 / self.fps if index else 0.0
        else:
            if self._history and self._is_clock_jump(packet, timestamp_s):
                self.jump_indices.add(index)
                expected_s = self._max_time_s + self._estimate_interval_s(self._history)
                self._offset_s = expected_s - timestamp_s
                self._history.clear()
            time_s = timestamp_s + self._offset_s
        self.times_s.append(time_s)
        is_resync = self._resyncs_silently and index and packet.skipped_bytes > _MAX_HEADER_BYTES
        if is_resync and time_s - self._max_time_s > 1.5 / self.fps:
            self.resync_indices.append(index)
        # A loss flagged on the previous packet may be in this one, and a seek would miss the flag.
        is_seekable = packet.is_keyframe and not (self._history and self._history[-1].is_corrupted)
        if is_seekable and packet.position is not None and time_s > self._max_time_s:
            timestamp = packet.pts if packet.dts is None else packet.dts
            self.keyframes.append(Keyframe(index, time_s, timestamp, packet.position, packet.size))
        self._max_time_s = max(self._max_time_s, time_s)
        self._history.append(self._lookahead.popleft())
        self._lookahead.extend(islice(self._packets, 1))
        if not packet.is_discarded:
            self.end_s = max(self.end_s, time_s + 1 / self.fps)

    def _get_timestamp_s(self, packet: _Packet) -> float | None:
        """Return the PTS in seconds, or the DTS if the file has no usable PTS."""
        timestamp = packet.dts if self.uses_display_order else packet.pts
        return None if timestamp is None else timestamp * self._tick_s

    def _list_timestamps_s(self, packets: Sequence[_Packet]) -> list[float]:
        """Return the distinct timestamps of `packets`, sorted."""
        return sorted({s for packet in packets if (s := self._get_timestamp_s(packet)) is not None})

    def _is_outlier(self, timestamp_s: float) -> bool:
        """Return whether the next packet's timestamp is far outside the range of its neighbors.

        Output times never decrease, so one such timestamp would otherwise delay every later frame.
        """
        margin_s = MAX_REORDER_DEPTH / self.fps
        if abs(timestamp_s + self._offset_s - self._max_time_s) <= margin_s:
            return False
        before = self._list_timestamps_s(self._history)
        after = self._list_timestamps_s(list(self._lookahead)[1:])
        if not before or len(after) < MAX_REORDER_DEPTH:  # they could all be B-frames before a gap
            return False
        return not min(before + after) - margin_s <= timestamp_s <= max(before + after) + margin_s

    def _is_clock_jump(self, packet: _Packet, timestamp_s: float) -> bool:
        """Return whether the file's clock is discontinuous just before `packet`.

        Only a streaming container's clock can jump forward. In others, that is a real gap.
        """
        previous_dts = next((p.dts for p in reversed(self._history) if p.dts is not None), None)
        if self._may_jump and packet.dts is not None and previous_dts is not None:
            step_s = (packet.dts - previous_dts) * self._tick_s
            if step_s <= _MIN_JUMP_S:
                return step_s < 0
            # If the audio continued, the gap is real. That audio may be a few packets early.
            if sum(recent.audio_s for recent in (*self._history, packet)[-4:]) > step_s / 2:
                return False
            interval_s = max(map(self._estimate_interval_s, (self._history, self._lookahead)))
            return step_s > _MIN_JUMP_INTERVALS * interval_s
        backward_step_s = self._max_time_s - (timestamp_s + self._offset_s)
        return backward_step_s > MAX_REORDER_DEPTH / self.fps and all(
            timestamp_s < previous_s for previous_s in self._list_timestamps_s(self._history)
        )

    def _estimate_interval_s(self, packets: Sequence[_Packet], default_s: float = 0) -> float:
        """Return the median frame interval of `packets`; if unknown, `default_s` or 1 / `fps`."""
        timestamps_s = self._list_timestamps_s(packets)
        intervals_s = [later - earlier for earlier, later in pairwise(timestamps_s)]
        if self._lacks_pts and len(timestamps_s) < len(packets):
            intervals_s = []
        return median_low(intervals_s) if intervals_s else default_s or 1 / self.fps

    def _estimate_fps(self) -> float:
        """Return the header's rate if the first timestamps (which are rounded) agree with it."""
        stream = self._container.stream
        if self._lacks_pts:  # the codec's headers are the only source
            return float((stream.codec_context and stream.codec_context.framerate) or _DEFAULT_FPS)
        header_fps = float(stream.guessed_rate or _DEFAULT_FPS)
        measured_fps = 1 / self._estimate_interval_s(self._lookahead, 1 / header_fps)
        return header_fps if math.isclose(header_fps, measured_fps, rel_tol=0.1) else measured_fps

    def _find_origin_s(self) -> float:
        """Return a player's time 0 on the file's clock: the start of the earliest stream."""
        first = next((p for p in self._lookahead if not p.is_discarded), self._lookahead[0])
        first_s, start_time = self._get_timestamp_s(first), self._container.input.start_time
        if first_s is None or start_time is None:
            return first_s or 0.0
        pts_s = first.pts * self._tick_s if self._may_jump and first.pts is not None else first_s
        video_delay_s = pts_s - start_time / av.time_base  # the audio may start earlier
        if video_delay_s < 1 / av.time_base or (self._may_jump and video_delay_s > _MIN_JUMP_S):
            return first_s
        return first_s - video_delay_s

    def _get_declared_end_s(self) -> float:
        """Return the header's end time on the file's clock, or 0 if FFmpeg can only estimate it."""
        container, stream = self._container.input, self._container.stream
        if self.seeks_by_byte:
            return 0.0
        if container.format.name == "avi":  # FFmpeg scales `duration` down for a truncated file
            return stream.frames * self._tick_s if stream.frames < _UNKNOWN_FRAME_COUNT else 0.0
        if "mp4" in container.format.name:
            return ((stream.start_time or 0) + (stream.duration or 0)) * self._tick_s
        return (container.duration or 0) / av.time_base
