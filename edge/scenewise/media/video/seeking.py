"""Decodes a video file from any time, with the same frames as when it is read from the start."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path

import av

from scenewise.imaging.frame import Frame
from scenewise.media.video.container import VideoContainer
from scenewise.media.video.decoder import VideoDecoder
from scenewise.media.video.loss_propagation import MAX_REORDER_DEPTH
from scenewise.media.video.timeline import Keyframe, Timeline

_Packets = Iterator[av.Packet]
_TimedFrame = tuple[float, Frame]

_MIN_INTERVAL_S = 1e-5  # separates two frames with the same timestamp
_SEEK_BACKOFFS = (0, 1, 3, 15)  # successive seek attempts start this many keyframes early
_INTRA_REFRESH_BACKOFF = 3  # keyframes; for streams in which they only start an intra refresh


class FrameCursor(ExitStack):
    """A position in a video file. `current` is (time_s, frame) there, or None at the end."""

    def __init__(self, path: Path, threads: int) -> None:
        super().__init__()
        self._path, self._threads = path, threads
        self.failed_times_s: set[float] = set()  # of packets that could not be decoded
        self.current: _TimedFrame | None = None
        self._can_seek = True
        with ExitStack() as stack:
            self.timeline = Timeline(stack.enter_context(VideoContainer(path)))
            self._container = VideoContainer(path)
            stack.callback(lambda: self._container.close())  # `_reopen` replaces the container
            self._start_decoding(self._read_video_packets(), 0)
            self.push(stack.pop_all())

    def advance(self) -> None:
        """Move to the next frame."""
        if self.current:
            self._previous_s = self.current[0]
        self.current = next(self._frames, None)
        if self._threads != 1 and self._has_decoding_error():
            # Threads report errors late and can lose frames, so decode again with one thread.
            self._threads, previous_s = 1, self._previous_s
            self._reopen()
            self.seek(previous_s + _MIN_INTERVAL_S / 2)

    def seek(self, time_s: float) -> None:
        """Move to the first frame at or after `time_s`."""
        index = self._find_keyframe(time_s)
        if self._previous_s < time_s and (
            index < 0 or self.timeline.keyframes[index].packet_index <= self._next_index
        ):  # no keyframe lies between the current position and `time_s`
            self._advance_to(time_s)
            return
        for start_index in (index, index - _INTRA_REFRESH_BACKOFF):
            self._move_to_keyframe(start_index)
            self._advance_to(time_s)
            if start_index <= 0 or self._has_recovered_from_seek():
                return

    def _has_recovered_from_seek(self) -> bool:
        """Return whether `current` is intact, and the decoder dropped no frame just before it."""
        if not self.current or self.current[1].is_corrupted:
            return False
        return self._previous_s > -math.inf or self.current[0] <= self._start_s + _MIN_INTERVAL_S

    def _has_decoding_error(self) -> bool:
        if self.current is None:
            return self._lacks_final_frames or bool(self._decoder.failed_indices)
        return self.current[1].is_corrupted or bool(self._decoder.failed_indices)

    def _advance_to(self, time_s: float) -> None:
        if self.current is None:
            self.advance()
        while self.current and self.current[0] < time_s:
            self.advance()

    def _find_keyframe(self, time_s: float) -> int:
        """Return the index in `timeline.keyframes` from which to decode `time_s`, or -1."""
        timeline = self.timeline
        if timeline.uses_display_order and self._container.stream.codec_context.has_b_frames:
            # After a seek, `_decode_packets` needs some frames until its display indices are right.
            time_s -= 3 * MAX_REORDER_DEPTH / timeline.fps
        return timeline.find_keyframe(time_s)

    def _move_to_keyframe(self, index: int) -> None:
        """Restart decoding at `timeline.keyframes[index]`, or at the file's start if `index` <= 0.

        Some containers seek inexactly, so earlier targets are tried too. If seeking does not work,
        packets are skipped instead.
        """
        keyframes = self.timeline.keyframes
        packet_index = keyframes[index].packet_index if index > 0 else 0
        if packet_index and self._can_seek:
            for target in dict.fromkeys(keyframes[max(index - n, 0)] for n in _SEEK_BACKOFFS):
                if packets := self._try_seek(keyframes[index], target):
                    return self._start_decoding(packets, packet_index)
            self._can_seek = index <= _SEEK_BACKOFFS[-1]  # near the start, some were not tried
        elif packet_index > self._next_index:
            self._container.stream.codec_context.flush_buffers()
            packets = _skip_packets(self._packets, packet_index - self._next_index)
            return self._start_decoding(packets, packet_index)
        return self._reopen(packet_index)

    def _try_seek(self, keyframe: Keyframe, target: Keyframe) -> _Packets | None:
        """Seek to `target`, and return the packets from `keyframe` on, or None if it is missed."""
        container, stream = self._container.input, self._container.stream
        with suppress(av.FFmpegError, OSError):
            if self.timeline.seeks_by_byte or target.timestamp is None:
                container.seek(target.position, unsupported_byte_offset=True)
            else:
                container.seek(target.timestamp, stream=stream)
            packets = self._read_video_packets()
            for packet in packets:
                if (packet.pos, packet.size) == (keyframe.position, keyframe.size):
                    return chain([packet], packets)
                if (packet.pos or 0) > keyframe.position:
                    break
        return None

    def _reopen(self, packet_index: int = 0) -> None:
        """Open the file again, and restart decoding at `packet_index` without seeking."""
        self._container.close()
        self._container = VideoContainer(self._path)
        self._start_decoding(_skip_packets(self._read_video_packets(), packet_index), packet_index)

    def _read_video_packets(self) -> _Packets:
        return filter(self._container.is_video_packet, self._container.read_packets())

    def _start_decoding(self, packets: _Packets, first_index: int) -> None:
        """Reset the cursor to decode `packets`, whose first has `first_index` in the timeline."""
        self._decoder = VideoDecoder(self._container.stream, threads=self._threads)
        self._packets, self._next_index, self._lacks_final_frames = packets, first_index, False
        self._start_s = self.timeline.get_time_s(first_index) if first_index else -math.inf
        self.current, self._previous_s = None, -math.inf
        self._frames = self._decode_packets(packets, first_index)

    def _decode_packets(self, packets: _Packets, first_index: int) -> Iterator[_TimedFrame]:
        """Yield each frame of `packets` with its time from the timeline, strictly increasing."""
        timeline, decoder = self.timeline, self._decoder
        pending: deque[int] = deque()  # the indices of packets whose frames are not yet output
        last_s = -math.inf
        for packet in chain(packets, [None]):
            if packet is not None:
                self._register_packet(packet, pending)
            decoded = decoder.decode(packet)
            while self._threads == 1 and decoder.failed_indices:
                failed_index = first_index + decoder.failed_indices.pop()
                self.failed_times_s.add(timeline.get_time_s(failed_index))
            for record, frame in decoded:
                index = first_index + record.index
                # A packet that is too old to produce a frame still uses up a display index.
                has_b_frames = self._container.stream.codec_context.has_b_frames
                while pending and pending[0] < index - MAX_REORDER_DEPTH * has_b_frames:
                    pending.popleft()
                display_index = self._next_index - len(pending)
                with suppress(ValueError):
                    pending.remove(index)
                time_index = display_index if timeline.uses_display_order else index
                last_s = max(timeline.get_time_s(time_index), last_s + _MIN_INTERVAL_S)
                yield last_s, frame
        self._lacks_final_frames = any(i >= self._next_index - MAX_REORDER_DEPTH for i in pending)

    def _register_packet(self, packet: av.Packet, pending: deque[int]) -> None:
        """Add the next packet index to `pending`, and clear a false `packet.is_corrupt` flag."""
        index, self._next_index = self._next_index, self._next_index + 1
        if not packet.is_discard:
            pending.append(index)
        if packet.is_corrupt:  # also set where concatenated recordings' continuity counters differ
            self.timeline.get_time_s(index + 2)  # scans far enough to update `jump_indices`
            packet.is_corrupt = not self.timeline.jump_indices & {index + 1, index + 2}


def _skip_packets(packets: _Packets, count: int) -> _Packets:
    """Consume `count` of `packets` immediately, and return the same iterator."""
    deque(islice(packets, count), maxlen=0)
    return packets
