"""Splits and joins the NAL (network abstraction layer) units of an H.264 or H.265 packet.

In MP4, each unit is prefixed by its length, a number of `length_bytes` bytes. `length_bytes=0`
means Annex B format, in which each unit is prefixed by a start code.
"""

from collections.abc import Iterable, Iterator

_START_CODE = b"\0\0\1"


def split_units(packet: bytes, length_bytes: int) -> Iterator[bytes]:
    """Yield each non-empty unit of `packet`, without its prefix."""
    if not length_bytes:
        yield from filter(None, packet.split(_START_CODE)[1:])
        return
    offset = 0
    while length := int.from_bytes(packet[offset : offset + length_bytes], "big"):
        offset += length_bytes
        if unit := packet[offset : offset + length]:
            yield unit
        offset += length


def join_units(units: Iterable[bytes], length_bytes: int) -> bytes:
    """Return a packet of `units`. This is the inverse of `split_units`."""
    if not length_bytes:
        return b"".join(_START_CODE + unit for unit in units)
    return b"".join(len(unit).to_bytes(length_bytes, "big") + unit for unit in units)


def has_zero_run(unit: bytes) -> bool:
    """Return whether part of `unit` was overwritten with zeros, which a decoder may not detect.

    An encoder never writes more than two consecutive zero bytes inside a unit.
    """
    return bytes(8) in unit.rstrip(b"\0")
