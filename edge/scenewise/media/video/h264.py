"""Parses enough of H.264's headers to detect a missing frame, which FFmpeg conceals.

A frame's `frame_num` is one more than that of the previous reference frame, so a larger step means
a loss. Section numbers refer to ITU-T H.264.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from scenewise.media.video import nal
from scenewise.media.video.loss_propagation import PacketInfo

_SLICE, _PARTITION_A, _IDR, _SEI, _SPS, _PPS = 1, 2, 5, 6, 7, 8  # NAL unit types
_TYPE_MASK, _REFERENCE_MASK = 0x1F, 0x60  # of a NAL unit's first byte
_RECOVERY_POINT_SEI = 6
_HIGH_PROFILES = frozenset({44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244})
_MAX_SLICE_HEADER_BYTES, _MAX_HEADER_BYTES = 24, 4096  # the rest of a unit is never parsed
# A stream without its upper temporal layers skips `frame_num` values more often than this.
_MAX_LAYER_PERIOD_FRAMES = 16


class _SequenceParameters(NamedTuple):
    """The fields of a sequence parameter set (SPS) that are needed to interpret `frame_num`."""

    frame_num_bits: int
    has_separate_planes: bool
    allows_gaps: bool  # in `frame_num`, as when temporal layers are dropped
    has_fields: bool


class HeaderParser:
    """Parses the packets of one stream, which must be passed in decoding order."""

    def __init__(self, extradata: bytes) -> None:
        self._sps_by_id: dict[int, _SequenceParameters] = {}
        self._sps_id_by_pps_id: dict[int, int] = {}  # PPS: picture parameter set
        self._length_bytes = 0  # see `nal`
        self._reference_frame_num: int | None = None  # of the previous reference frame
        self._frames_since_gap = 0
        self.parse_extradata(extradata)

    def parse_extradata(self, extradata: bytes) -> None:
        """Store the parameter sets in `extradata`, which is an `avcC` record or Annex B units."""
        units = nal.split_units(extradata, 0)
        if len(extradata) > 6 and extradata[0] == 1:
            self._length_bytes, units = (extradata[4] & 3) + 1, _split_avcc_record(extradata)
        with suppress(ValueError, IndexError):
            for unit in units:
                self._store_parameter_set(unit)

    def parse_packet(self, packet: bytes, is_keyframe: bool) -> PacketInfo:
        """Return what the headers of `packet` reveal. `is_keyframe` is the container's flag."""
        units, recovery_count = list(nal.split_units(packet, self._length_bytes)), None
        is_corrupted = any(u[0] & _TYPE_MASK <= _IDR and nal.has_zero_run(u) for u in units)
        for unit in units:
            with suppress(ValueError, IndexError, KeyError):  # the decoder reports invalid units
                unit_type = unit[0] & _TYPE_MASK
                if unit_type in (_SLICE, _PARTITION_A, _IDR):
                    info = self._parse_slice_header(unit, recovery_count, is_keyframe)
                    return info._replace(is_corrupted=is_corrupted)
                if unit_type == _SEI and recovery_count is None:
                    recovery_count = _parse_recovery_count(unit)
                self._store_parameter_set(unit)
        return PacketInfo(is_reference=False)

    def _store_parameter_set(self, unit: bytes) -> None:
        """Store `unit` if it is an SPS or a PPS."""
        if unit[0] & _TYPE_MASK == _SPS:
            sps_id, sps = _parse_sps(_BitReader(_extract_payload(unit)))
            self._sps_by_id[sps_id % 32] = sps
        elif unit[0] & _TYPE_MASK == _PPS:
            bits = _BitReader(_extract_payload(unit))
            pps_id = bits.read_golomb()
            self._sps_id_by_pps_id[pps_id % 256] = bits.read_golomb()

    def _parse_slice_header(
        self, unit: bytes, recovery_count: int | None, is_keyframe: bool
    ) -> PacketInfo:
        """Parse the first slice of a frame (7.3.3), and check its `frame_num` for a gap."""
        bits = _BitReader(_extract_payload(unit[:_MAX_SLICE_HEADER_BYTES]))
        is_idr, is_reference = unit[0] & _TYPE_MASK == _IDR, bool(unit[0] & _REFERENCE_MASK)
        first_macroblock, is_intra = bits.read_golomb(), bits.read_golomb() % 5 == 2
        sps = self._sps_by_id[self._sps_id_by_pps_id[bits.read_golomb()]]
        bits.read(2 * sps.has_separate_planes)  # colour_plane_id
        frame_num, modulus = bits.read(sps.frame_num_bits), 1 << sps.frame_num_bits
        has_gap = False
        if self._reference_frame_num is not None and not is_idr:
            step = (frame_num - self._reference_frame_num) % modulus
            may_repeat = sps.has_fields or first_macroblock or not is_reference
            has_gap = step > 1 or (step == 0 and not may_repeat)
        is_gap_expected = sps.allows_gaps and self._frames_since_gap < _MAX_LAYER_PERIOD_FRAMES
        self._frames_since_gap = 0 if has_gap else self._frames_since_gap + 1
        if is_reference or has_gap:
            self._reference_frame_num = frame_num if is_reference else (frame_num - 1) % modulus
        if is_idr or (recovery_count is None and is_keyframe and is_intra):
            recovery_count = 0
        return PacketInfo(recovery_count, is_reference, has_gap and not is_gap_expected)


class _BitReader:
    """Reads bit fields, most significant bit first. Raises ValueError on invalid data."""

    def __init__(self, data: bytes) -> None:
        self._unread_bits, self._unread_count = int.from_bytes(data, "big"), 8 * len(data)

    def read(self, bit_count: int) -> int:
        if bit_count > self._unread_count:
            raise ValueError("the header is truncated")
        self._unread_count -= bit_count
        value = self._unread_bits >> self._unread_count
        self._unread_bits -= value << self._unread_count
        return value

    def read_golomb(self) -> int:
        """Read an unsigned Exp-Golomb code (9.1)."""
        zero_count = self._unread_count - self._unread_bits.bit_length()
        if zero_count > 32:
            raise ValueError("the Exp-Golomb code is too long")
        return self.read(2 * zero_count + 1) - 1


def _parse_sps(bits: _BitReader) -> tuple[int, _SequenceParameters]:
    """Return the ID and the fields of a sequence parameter set (7.3.2.1.1)."""
    profile, _, sps_id = bits.read(8), bits.read(16), bits.read_golomb()
    has_separate_planes = False
    if profile in _HIGH_PROFILES:
        is_444 = bits.read_golomb() == 3
        has_separate_planes = is_444 and bool(bits.read(1))
        bits.read_golomb(), bits.read_golomb(), bits.read(1)  # skip bit depths and lossless mode
        for index in range((12 if is_444 else 8) * bits.read(1)):
            _skip_scaling_list(bits, (16 if index < 6 else 64) * bits.read(1))
    frame_num_bits, order_count_type = bits.read_golomb() + 4, bits.read_golomb()
    if order_count_type == 0:  # skip the parameters of the picture order count
        bits.read_golomb()
    elif order_count_type == 1:
        bits.read(1), bits.read_golomb(), bits.read_golomb()
        for _ in range(bits.read_golomb()):
            bits.read_golomb()
    bits.read_golomb()  # skip the number of reference frames
    allows_gaps = bool(bits.read(1))
    bits.read_golomb(), bits.read_golomb()  # skip the width and the height
    has_fields = not bits.read(1)
    return sps_id, _SequenceParameters(frame_num_bits, has_separate_planes, allows_gaps, has_fields)


def _skip_scaling_list(bits: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = bits.read_golomb()
        scale += (code + 1) // 2 if code % 2 else -code // 2  # a signed Exp-Golomb code (9.1.1)
        if scale % 256 == 0:
            return


def _parse_recovery_count(unit: bytes) -> int | None:
    """Return the reference frame count of the intra refresh that an SEI unit starts (D.1.8)."""
    payload, offset = _extract_payload(unit), 0
    while offset + 2 < len(payload):
        message_type, offset = _read_sei_number(payload, offset)
        size, offset = _read_sei_number(payload, offset)
        if message_type == _RECOVERY_POINT_SEI:
            return _BitReader(payload[offset : offset + size]).read_golomb()
        offset += size
    return None


def _read_sei_number(data: bytes, offset: int) -> tuple[int, int]:
    """Return the sum of the bytes up to the first that is not 255, and the offset after it."""
    end = offset
    while data[end] == 255:
        end += 1
    return sum(data[offset : end + 1]), end + 1


def _extract_payload(unit: bytes) -> bytes:
    """Return the start of `unit`, without its header byte and its emulation prevention bytes."""
    return unit[1:_MAX_HEADER_BYTES].replace(b"\0\0\3", b"\0\0")


def _split_avcc_record(record: bytes) -> Iterator[bytes]:
    """Yield the SPS units, then the PPS units, of MP4's `avcC` record."""
    offset = 5
    for count_mask in (31, 255):
        unit_count, offset = record[offset] & count_mask, offset + 1
        for _ in range(unit_count):
            length = int.from_bytes(record[offset : offset + 2], "big")
            yield record[offset + 2 : offset + 2 + length]
            offset += 2 + length
