"""Hides the zeros after an MPEG transport stream, which a recorder that preallocates files leaves.

FFmpeg would treat them as corruption, and stop before the last frame if there are many.
"""

import io
import os

TS_SYNC_OFFSETS = {188: 0, 192: 4, 204: 0}  # the offset of the sync byte, by packet size
_SYNC_BYTE = 0x47
_MAX_TRAILING_ZEROS = 3  # that a complete packet may end with by chance
_BLOCK_BYTES = 2**18


class UnpaddedFile(io.FileIO):
    """A nameless view of an open file that ends before a transport stream's zero padding.

    `header` is the start of the file. Other formats are unchanged. It leaves the descriptor open.
    """

    def __init__(self, file_descriptor: int, header: bytes) -> None:
        super().__init__(file_descriptor, closefd=False)
        self._end: int | None = None
        file_size = os.fstat(file_descriptor).st_size
        for packet_size, sync_offset in TS_SYNC_OFFSETS.items():
            if set(header[sync_offset::packet_size]) == {_SYNC_BYTE}:
                data_end = _find_trailing_zeros(file_descriptor, file_size)
                packet_end = data_end + -data_end % packet_size
                if packet_end < file_size:  # a truncated last packet must still appear truncated
                    is_complete = packet_end - data_end <= _MAX_TRAILING_ZEROS
                    self._end = packet_end if is_complete else data_end

    def read(self, size: int | None = -1, /) -> bytes:
        if self._end is not None:
            remaining = max(self._end - self.tell(), 0)
            size = remaining if size is None or size < 0 else min(size, remaining)
        return super().read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if self._end is not None and whence == os.SEEK_END:
            return super().seek(self._end + offset)
        return super().seek(offset, whence)


def _find_trailing_zeros(file_descriptor: int, end: int) -> int:
    """Return the offset after the last nonzero byte before `end`."""
    while end:
        start = max(end - _BLOCK_BYTES, 0)
        if (block := os.pread(file_descriptor, end - start, start)) != bytes(len(block)):
            return start + len(block.rstrip(b"\0"))
        end = start
    return 0
