"""Decodes the packets of one video stream, and marks each frame that a loss has corrupted.

Corruption is detected from headers and flags, never from FFmpeg's log. That log is global to the
process and can contain a URL's password, so it stays disabled, which is PyAV's default.
"""

from collections import deque
from dataclasses import dataclass

import av
from av.codec.context import Flags
from av.format import Flags as FormatFlags
from av.video.frame import PictureType
from av.video.stream import VideoStream

from scenewise.errors import BadFrame
from scenewise.imaging.frame import MAX_PIXELS, DisplayTransform, Frame, check_frame_size
from scenewise.media.video import h264, h265
from scenewise.media.video.decoded_frame import DecodedFrame, read_display_transform
from scenewise.media.video.loss_propagation import MAX_REORDER_DEPTH, CorruptionTracker, PacketInfo

_MAX_PIXEL_ASPECT = 8
# Streaming containers do not state a pixel aspect ratio, and the codec's can change midway.
_STREAMING_FLAGS = FormatFlags.ts_discont | FormatFlags.no_timestamps | FormatFlags.no_file
_INTRA_TYPES = (PictureType.NONE, PictureType.I)
_MAX_PENDING_PACKETS = 256  # far more than threads and reordering can delay


@dataclass
class PacketRecord:
    """The state of a packet, from when it is sent to the codec until its frame is output."""

    index: int  # in decoding order, from 0
    time_s: float | None  # the presentation timestamp, on the stream's clock
    is_reference: bool = True
    refresh_start: int = -1  # see `CorruptionTracker.add_packet`
    is_discarded: bool = False  # trimmed by an edit list, and decoded only as a reference
    is_keyframe: bool = False  # according to the container
    is_corrupted: bool = False


class VideoDecoder:
    """A decoder for one stream. After a seek, create a new one.

    With `low_delay`, each frame is output as early as the stream allows. Otherwise `threads` frames
    are decoded in parallel; 0 means one for each core. FFmpeg then reports an error several packets
    late, so corruption is located exactly only with `threads=1` or `low_delay`.
    """

    def __init__(self, stream: VideoStream, *, low_delay: bool = False, threads: int = 0) -> None:
        if (codec := stream.codec_context) is None:
            raise BadFrame("its video codec is not supported. Convert it to H.264.")
        check_frame_size(codec.width, codec.height)
        self._stream, self._codec = stream, codec
        self._extradata = codec.extradata or b""
        self._h264_parser = h264.HeaderParser(self._extradata) if codec.name == "h264" else None
        if not codec.is_open:
            self._configure_codec(low_delay, threads)
        # A B-frame is output before a frame that it references, whose errors are not yet known.
        self._waits_for_references = bool(self._h264_parser) and not low_delay
        self._is_transport_stream = stream.container.format.name == "mpegts"
        self._previous_corrupt_flag = False
        self._time_base_s = float(stream.time_base or 0)
        self._tracker = CorruptionTracker()
        self._packet_count = 0
        self._pending: dict[int, PacketRecord] = {}  # by index: packets with no frame yet
        self._output_queue: deque[tuple[PacketRecord, av.VideoFrame]] = deque()
        self._frame_size, self._transform = (0, 0), DisplayTransform()
        self.failed_indices: deque[int] = deque(maxlen=_MAX_PENDING_PACKETS)  # of the latest errors

    def decode(self, packet: av.Packet | None) -> list[tuple[PacketRecord, Frame]]:
        """Decode `packet`, and return each frame that is now ready with the record of its packet.

        None or an empty packet flushes the decoder. An invalid packet loses its frame, and raises
        nothing.
        """
        is_end = packet is None or not packet.size
        for av_frame in self._flush() if packet is None or is_end else self._send_packet(packet):
            self._enqueue_frame(av_frame)
        queue, frames = self._output_queue, []
        while queue and (is_end or not self._has_pending_reference(queue[0][0])):
            record, av_frame = queue.popleft()
            is_affected = self._tracker.add_output_frame(record.index, record.refresh_start)
            if not record.is_discarded:
                transform = self._get_display_transform(av_frame)
                frame: Frame = DecodedFrame(av_frame, transform, is_affected or record.is_corrupted)
                frames.append((record, frame))
        return frames

    def _configure_codec(self, low_delay: bool, threads: int) -> None:
        codec = self._codec
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        if self._h264_parser:  # with slice threads, the H.264 decoder does not detect corruption
            codec.thread_type, codec.thread_count = "FRAME", 1 if low_delay else threads
        else:
            codec.thread_type, codec.thread_count = "SLICE" if low_delay else "AUTO", threads
        if codec.name == "hevc":
            codec.flags |= Flags.output_corrupt  # flags the frames that lack a reference
            codec.options["err_detect"] = "crccheck+explode"  # otherwise invalid slices are ignored
        if codec.name == "libdav1d" and low_delay:
            codec.options["max_frame_delay"] = "1"

    def _send_packet(self, packet: av.Packet) -> list[av.VideoFrame]:
        """Inspect the headers of `packet`, send it to the codec, and return the codec's output."""
        if packet.has_sidedata("new_extradata"):
            self._extradata = bytes(packet.get_sidedata("new_extradata"))
            if self._h264_parser:
                self._h264_parser.parse_extradata(self._extradata)
        filtered, info = None, PacketInfo()  # except for H.264, the codec identifies keyframes
        if self._h264_parser:
            info = self._h264_parser.parse_packet(bytes(packet), packet.is_keyframe)
        elif self._codec.name == "hevc":
            length_bytes = h265.parse_length_bytes(self._extradata)
            filtered, has_zero_run = h265.filter_packet(bytes(packet), length_bytes)
            info = PacketInfo(is_corrupted=has_zero_run)
        record = self._register_packet(packet, info)
        if filtered or record.is_discarded:  # a copy has no discard flag, so its errors are seen
            packet = _copy_packet(packet, filtered or bytes(packet))
        original_pts, packet.pts = packet.pts, record.index  # the frame's `pts` will be the index
        try:
            return self._codec.decode(packet)
        except av.FFmpegError:
            self.failed_indices.append(record.index)
            self._mark_corrupted(record)
            return []
        finally:
            packet.pts = original_pts

    def _flush(self) -> list[av.VideoFrame]:
        try:
            return self._codec.decode(None)
        except av.FFmpegError:
            self.failed_indices.append(self._packet_count - 1)
            return []

    def _register_packet(self, packet: av.Packet, info: PacketInfo) -> PacketRecord:
        """Give `packet` the next index, pass `info` to the tracker, and return the new record."""
        index, self._packet_count = self._packet_count, self._packet_count + 1
        time_s = None if packet.pts is None else packet.pts * self._time_base_s
        refresh_start = self._tracker.add_packet(index, info)
        record = self._pending[index] = PacketRecord(
            index, time_s, info.is_reference, refresh_start, packet.is_discard, packet.is_keyframe
        )
        self._pending.pop(index - _MAX_PENDING_PACKETS, None)
        if info.is_corrupted:
            self._mark_corrupted(record)
        self._apply_corrupt_flag(record, packet.is_corrupt)
        return record

    def _apply_corrupt_flag(self, record: PacketRecord, is_flagged: bool) -> None:
        """Record a loss that the demultiplexer detected.

        In a transport stream, the flag is one packet early: the loss is in or just after the next.
        """
        if self._is_transport_stream:
            is_flagged, self._previous_corrupt_flag = self._previous_corrupt_flag, is_flagged
        if is_flagged and self._is_transport_stream and self._h264_parser:
            self._tracker.add_error(record.index + 0.5)  # the codec detects a loss in the packet
        elif is_flagged:
            self._mark_corrupted(record)

    def _enqueue_frame(self, av_frame: av.VideoFrame) -> None:
        """Match a frame from the codec with its packet's record, and queue both for output."""
        record = self._pending.pop(-1 if av_frame.pts is None else av_frame.pts, None)
        if record is None:  # the second frame from one packet
            record = PacketRecord(self._packet_count - 1, None)
        # Some codecs, such as CineForm, never set `key_frame`.
        is_key = av_frame.key_frame or (record.is_keyframe and av_frame.pict_type in _INTRA_TYPES)
        if is_key and not self._h264_parser:
            record.refresh_start = record.index
        if av_frame.is_corrupt:
            self._mark_corrupted(record)
        self._output_queue.append((record, av_frame))

    def _mark_corrupted(self, record: PacketRecord) -> None:
        record.is_corrupted = True
        if record.is_reference:
            self._tracker.add_error(record.index)

    def _has_pending_reference(self, record: PacketRecord) -> bool:
        """Return whether the codec has yet to output a frame that this frame may reference."""
        may_wait = self._waits_for_references and self._codec.has_b_frames
        if not may_wait or len(self._output_queue) > MAX_REORDER_DEPTH:
            return False
        return any(0 < record.index - index < MAX_REORDER_DEPTH for index in self._pending)

    def _get_display_transform(self, av_frame: av.VideoFrame) -> DisplayTransform:
        """Return the stream's transform, which is read again whenever the frame size changes."""
        if self._frame_size != (av_frame.width, av_frame.height):
            self._frame_size = (av_frame.width, av_frame.height)
            is_streaming = FormatFlags(self._stream.container.format.flags) & _STREAMING_FLAGS
            aspect = float((self._codec if is_streaming else self._stream).sample_aspect_ratio or 1)
            is_plausible = 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT
            self._transform = read_display_transform(av_frame, aspect if is_plausible else 1.0)
        return self._transform


def _copy_packet(packet: av.Packet, data: bytes) -> av.Packet:
    """Return a packet that contains `data`, with the keyframe flag and side data of `packet`."""
    copy: av.Packet = av.Packet(len(data))  # allocated by FFmpeg, with the padding that it needs
    copy.update(data)
    copy.is_keyframe = packet.is_keyframe
    for name in ("new_extradata", "palette"):
        if packet.has_sidedata(name):
            copy.set_sidedata(packet.get_sidedata(name))
    return copy
