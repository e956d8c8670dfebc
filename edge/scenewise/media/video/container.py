"""Opens and demultiplexes a video file, without opening any file or URL that it refers to."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from uuid import UUID

import av
from av.stream import Disposition

from scenewise.errors import BadFrame
from scenewise.media.video.padding import TS_SYNC_OFFSETS, UnpaddedFile

# For `av.open`. Without it, PyAV before version 19 fails on a metadata tag that is not UTF-8.
LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
# FFmpeg reads through our file object. With no protocol allowed, a playlist can open nothing.
_CONTAINER_OPTIONS = {"protocol_whitelist": "none"}
_STILL_IMAGE_FLAGS = Disposition.attached_pic | Disposition.timed_thumbnails
_PLAYLIST_SIGNATURES = (b"#EXTM3U", b"ffconcat")
_HEADER_BYTES = 4096
_ASF_FILE_PROPERTIES_ID = UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le  # has the file size
_MKV_SEGMENT_ID = bytes.fromhex("18538067")  # the root element, whose size follows the ID
_MP4_FRAGMENTS_BOX = b"mvex"
_MP4_MAX_INDEX_FRACTION = 0.05  # of the file; only a small index follows the last fragment
_MAX_CONSECUTIVE_ERRORS = 100  # then the rest of the file is abandoned


class VideoContainer(ExitStack):
    """A context manager for a video file: `input` is PyAV's container, and `stream` its video."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        with ExitStack() as stack:
            self.input, self._header = _open_input(path, stack)
            videos = [s for s in self.input.streams.video if not s.disposition & _STILL_IMAGE_FLAGS]
            if not videos:
                types = {"cover art" if s.type == "video" else s.type for s in self.input.streams}
                content = f"only {' and '.join(sorted(types))}" if types else "no streams"
                raise BadFrame(f"it contains {content}, and no video. Exclude this file.")
            self.push(stack.pop_all())
        self.stream = videos[0]
        self.ended_with_error = False

    def read_packets(self) -> Iterator[av.Packet]:
        """Yield the packets of every stream from the current position, skipping read errors."""
        error_count = 0
        while error_count < _MAX_CONSECUTIVE_ERRORS:
            try:
                for packet in self.input.demux():
                    if packet.size:
                        error_count = 0
                        yield packet
                break
            except IndexError:  # PyAV raises it after the last packet if a stream started midway
                break
            except (av.FFmpegError, OSError):
                error_count += 1
        self.ended_with_error = error_count > 0

    def is_missing_bytes(self, last_packet_end: int) -> bool:
        """Return whether the file is truncated, for the formats in which FFmpeg does not report it.

        `last_packet_end` is the byte offset after the last packet that could be read.
        """
        format_name, size = self.input.format.name, self.input.size or 0
        if format_name == "asf" and (offset := self._header.find(_ASF_FILE_PROPERTIES_ID)) >= 0:
            return size < int.from_bytes(self._header[offset + 40 : offset + 48], "little")
        if format_name.startswith("matroska"):
            return size < _parse_matroska_size(self._header)
        if "mp4" in format_name and _MP4_FRAGMENTS_BOX in self._header:
            # FFmpeg stops silently at a corrupted fragment.
            return size - last_packet_end > _HEADER_BYTES + _MP4_MAX_INDEX_FRACTION * size
        return format_name == "mpegts" and all(size % length for length in TS_SYNC_OFFSETS)

    def is_video_packet(self, packet: av.Packet) -> bool:
        return packet.stream_index == self.stream.index


def _parse_matroska_size(header: bytes) -> int:
    """Return the file size that a Matroska header states, or 0 if its writer left it unknown."""
    _, segment_id, segment = header.partition(_MKV_SEGMENT_ID)
    if not (segment_id and segment):
        return 0
    size_bytes = 9 - segment[0].bit_length()  # EBML's variable-length integer
    unknown_size = 2 ** (7 * size_bytes) - 1
    size = int.from_bytes(segment[:size_bytes], "big") & unknown_size
    return len(header) - len(segment) + size_bytes + size if 0 < size < unknown_size else 0


def _open_input(path: Path, stack: ExitStack) -> tuple["av.container.InputContainer", bytes]:
    """Return PyAV's container, which `stack` will close, and the first bytes of the file."""
    try:
        if path.exists() and not path.is_file():
            raise BadFrame("not a regular file. Save the video to one, or use a raw: source.")
        file = stack.enter_context(path.open("rb", buffering=0))
        header = file.read(_HEADER_BYTES)
        file.seek(0)
    except OSError as error:
        raise BadFrame(f"{error.strerror}. Check the path and its permissions.") from None
    if header.startswith(_PLAYLIST_SIGNATURES):
        raise BadFrame("a playlist, not a video. Name the files that it lists.")
    try:
        # FFmpeg gets no file name, so it detects the format from the content alone.
        unpadded = stack.enter_context(UnpaddedFile(file.fileno(), header))
        options = {"container_options": _CONTAINER_OPTIONS, **LENIENT_TAGS}
        container = av.open(unpadded, "r", buffer_size=2**18, **options)
    except (av.FFmpegError, OSError):
        raise BadFrame("corrupted, or not a video. Replace it, or repair it with ffmpeg.") from None
    return stack.enter_context(container), header
