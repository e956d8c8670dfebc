"""Prepares H.265 packets, so that an error from FFmpeg's strict decoder means a corrupted frame."""

from scenewise.media.video import nal

_FIRST_NON_SLICE_TYPE, _SEI_TYPES = 32, (39, 40)  # NAL unit types
_PICTURE_HASH_SEI = b"\x84"  # the SEI message type with which the decoder verifies its output


def parse_length_bytes(extradata: bytes) -> int:
    """Return the size of a NAL unit's length prefix from MP4's `hvcC` record, or 0 for Annex B."""
    is_record = len(extradata) > 22 and not extradata.startswith((b"\0\0\1", b"\0\0\0\1"))
    return (extradata[21] & 3) + 1 if is_record else 0


def filter_packet(packet: bytes, length_bytes: int) -> tuple[bytes | None, bool]:
    """Return `packet` without SEI metadata (None if unchanged), and whether a slice has a zero run.

    Some cameras write malformed SEI units, for which the strict decoder drops a valid frame.
    Picture hashes are not removed.
    """
    units = list(nal.split_units(packet, length_bytes))
    filtered = [u for u in units if _get_type(u) not in _SEI_TYPES or u[2:3] == _PICTURE_HASH_SEI]
    has_zero_run = any(_get_type(u) < _FIRST_NON_SLICE_TYPE and nal.has_zero_run(u) for u in units)
    is_changed = 0 < len(filtered) < len(units)
    return (nal.join_units(filtered, length_bytes) if is_changed else None), has_zero_run


def _get_type(unit: bytes) -> int:
    return unit[0] >> 1 & 63
