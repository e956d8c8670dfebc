"""Extracts timing from Motion JPEG over HTTP: part timestamps, and idle time between images."""

import re
from collections.abc import Iterator

import av

_TIMESTAMP_HEADER = re.compile(rb"(?im)^X-Timestamp: *([0-9]{1,12}\.[0-9]+)")


class MultipartReader:
    """A file object for FFmpeg's demuxer. It retains the part headers that the demuxer discards.

    `chunks` yields the stream's bytes as they arrive, each with the seconds spent waiting for it.
    Offsets are in bytes from the start of the stream.
    """

    def __init__(self, chunks: Iterator[tuple[av.Packet, float]]) -> None:
        self._chunks = chunks
        self._buffer = bytearray()  # from the end of the previous image
        self._buffer_offset = self._read_offset = 0
        self._waits: list[tuple[int, float]] = []  # (chunk offset, seconds spent waiting for it)
        self._timestamp_s: float | None = None

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, or b"" at the end of the stream."""
        index = self._read_offset - self._buffer_offset
        if index == len(self._buffer):
            chunk, wait_s = next(self._chunks, (b"", 0))
            self._buffer += bytes(chunk)
            self._waits.append((self._read_offset, wait_s))
        data = bytes(self._buffer[index : index + size])
        self._read_offset += len(data)
        return data

    def pop_timing(self, packet: av.Packet) -> tuple[float | None, float]:
        """Return (timestamp_s, idle_s) of the image in `packet`. Call for each image in order.

        `timestamp_s` is None if it is absent or repeats the previous one. `idle_s` is how long
        the connection was idle before the image.
        """
        start = packet.pos or 0
        end = start + packet.size
        match = _TIMESTAMP_HEADER.search(self._buffer, 0, start - self._buffer_offset)
        previous_s, self._timestamp_s = self._timestamp_s, float(match[1]) if match else None
        waits = self._waits
        before_s = max((wait_s for offset, wait_s in waits if offset <= start), default=0)
        during_s = max((wait_s for offset, wait_s in waits if start < offset < end), default=0)
        del self._buffer[: end - self._buffer_offset]
        self._buffer_offset = end
        self._waits = [(offset, wait_s) for offset, wait_s in waits if offset >= end]
        # A saturated connection also causes waits, but as long during an image as before it.
        idle_s = before_s if before_s > 2 * during_s else 0
        return None if self._timestamp_s == previous_s else self._timestamp_s, idle_s
