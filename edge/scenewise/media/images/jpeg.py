"""Parses a JPEG's markers, to detect missing data that the decoder would conceal.

If a scan's data ends early at a marker, libjpeg fills the rest with gray and only prints a warning.
If it ends early at the end of the input, OpenCV rejects the image. So a scan is passed to the
decoder without its end marker, and a scan with missing bytes fails as a truncated file does.
"""

import re
import struct
from typing import NamedTuple

from scenewise.errors import BadFrame
from scenewise.media.images.opencv_decoder import build_corrupted_error, build_unsupported_error

JPEG_SIGNATURE = b"\xff\xd8"

# The start-of-frame (SOF) marker gives the image's size and its coding process.
_RARE_CODINGS = {
    **dict.fromkeys((0xC9, 0xCA), "arithmetic-coded JPEG"),
    **dict.fromkeys((0xC3, 0xCB), "lossless JPEG"),
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical JPEG"),
    0xF7: "JPEG-LS",
}
_SEQUENTIAL_SOF_MARKERS = (0xC0, 0xC1)  # with Huffman coding, which cameras use
_SOF_MARKERS = frozenset((*_SEQUENTIAL_SOF_MARKERS, 0xC2, *_RARE_CODINGS))
_START_OF_SCAN, _DEFINE_RESTART_INTERVAL = 0xDA, 0xDD
# Markers are searched for, because cameras put padding between segments.
_MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_RESTART_MARKER_PATTERN = re.compile(rb"\xff([\xd0-\xd7])")
_RESTART_MARKER_CYCLE = bytes(range(0xD0, 0xD8))
_READ_AHEAD_PADDING = bytes(16)  # libjpeg fetches a few bytes more than it uses
_MAX_SEGMENTS = 4096
_MAX_PIXELS_PER_BYTE = 512  # each 8×8 block takes at least one bit


class ParsedJpeg(NamedTuple):
    width: int
    height: int
    data: bytes | memoryview  # the input for the decoder
    rare_feature: str | None  # a description of a feature that the decoder may not support


def parse_jpeg(data: bytes | memoryview) -> ParsedJpeg:
    """Return a JPEG's size and the bytes to decode, or raise BadFrame if its headers are invalid.

    Nothing is decoded, and no memory is allocated for the size that the header states.
    """
    sof_marker = bit_depth = width = height = channel_count = 0
    offset, has_restarts = len(JPEG_SIGNATURE), False
    try:
        for _ in range(_MAX_SEGMENTS):
            if not (match := _MARKER_PATTERN.search(data, offset)):
                break
            marker, start = data[match.end() - 1], match.end()
            offset = start + struct.unpack_from(">H", data, start)[0]
            if marker in _SOF_MARKERS and not sof_marker:
                sof_marker, fields = marker, struct.unpack_from(">BHHB", data, start + 2)
                bit_depth, height, width, channel_count = fields
            has_restarts |= marker == _DEFINE_RESTART_INTERVAL
            if marker == _START_OF_SCAN and width and height:
                rare_feature = _describe_rare_feature(sof_marker, bit_depth, channel_count)
                if width * height > _MAX_PIXELS_PER_BYTE * (len(data) - offset):
                    if sof_marker in _RARE_CODINGS:  # these can exceed the limit and be valid
                        raise build_unsupported_error(f"{rare_feature} at very high compression")
                    raise BadFrame(
                        f"corrupted or truncated: {len(data):,} bytes cannot encode the "
                        f"{width}×{height} pixels in its header. Replace it with a valid JPEG."
                    )
                # Only if there is a single scan: with several, libjpeg needs the end marker.
                if sof_marker in _SEQUENTIAL_SOF_MARKERS and data[start + 2] == channel_count:
                    data = _strip_end_marker(data, offset, has_restarts)
                return ParsedJpeg(width, height, data, rare_feature)
    except (struct.error, IndexError):
        pass
    raise build_corrupted_error()


def _describe_rare_feature(sof_marker: int, bit_depth: int, channel_count: int) -> str | None:
    """Return the name of an uncommon JPEG feature that the header declares, or None."""
    if sof_marker in _RARE_CODINGS:
        return _RARE_CODINGS[sof_marker]
    if bit_depth == 12:
        return "12-bit JPEG"
    return None if channel_count in (1, 3, 4) else f"{channel_count} bands"


def _strip_end_marker(
    data: bytes | memoryview, scan_offset: int, has_restarts: bool
) -> bytes | memoryview:
    """Return `data` up to the end of its scan. Raise BadFrame if a restart marker is missing."""
    if not (end_marker := _MARKER_PATTERN.search(data, scan_offset)):
        return data
    end = end_marker.start()
    if has_restarts:
        markers = b"".join(_RESTART_MARKER_PATTERN.findall(data, scan_offset, end))
        if not (_RESTART_MARKER_CYCLE * (len(markers) // 8 + 1)).startswith(markers):
            raise build_corrupted_error()
    return b"".join((memoryview(data)[:end], _READ_AHEAD_PADDING))
