"""The frame message, in imageZMQ's format: a JSON header, then raw pixels or a JPEG."""

import json
import reprlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import cv2
import numpy as np

from scenewise.errors import BadFrame
from scenewise.imaging.color_conversion import convert_to_bgr
from scenewise.imaging.frame import CHANNEL_COUNTS, MAX_PIXELS, Frame
from scenewise.media.images.jpeg import JPEG_SIGNATURE
from scenewise.media.images.reader import decode_jpeg
from scenewise.transport import MAX_CAMERAS

MAX_FRAME_BYTES = 4 * MAX_PIXELS  # 256 MiB, the largest BGRA frame
MAX_HEADER_BYTES = 2**16
MAX_NAME_BYTES = 256

_FORMAT_NAMES = ", ".join(CHANNEL_COUNTS)
_DTYPES: dict[str, np.dtype] = {"uint8": np.dtype("u1"), "uint16": np.dtype("<u2")}


@dataclass(slots=True, eq=False)
class FrameMessage:
    """One frame of one camera, with its timestamps and origin."""

    camera: str
    payload: Frame | memoryview  # raw pixels, or a JPEG that is decoded only on demand
    frame: int | None = None  # the sender's frame counter
    captured_ns: int | None = None  # on the sender's wall clock
    arrived_ns: int = field(default_factory=time.monotonic_ns)
    arrived_wall_ns: int = field(default_factory=time.time_ns)
    sender: object = None  # equal for frames that came from the same socket
    connection_id: int = 0  # changes when that socket reconnects
    is_corrupted: bool = False  # as `Frame.is_corrupted`
    loop_index: int = 0  # how many times the sender has restarted its file

    def decode_frame(self) -> Frame:
        """Return the payload as a Frame. Raises BadFrame if it is an invalid JPEG."""
        frame = self.payload if isinstance(self.payload, Frame) else decode_jpeg(self.payload)
        frame.is_corrupted |= self.is_corrupted
        return frame

    @classmethod
    def unpack(
        cls, parts: Sequence[memoryview], sender: object = None, connection_id: int = 0
    ) -> "FrameMessage":
        """Return the message in a ZeroMQ multipart message, without copying or decoding pixels.

        Raises BadFrame if the header is invalid or does not match the payload.
        """
        arrival_times_ns = time.monotonic_ns(), time.time_ns()
        if len(parts) != 2:
            raise BadFrame(f"The message has {len(parts)} part(s). Send a JSON header and pixels.")
        header = _parse_header(bytes(parts[0][: MAX_HEADER_BYTES + 1]))
        try:
            payload = _parse_payload(header, parts[1])
        except BadFrame as error:
            raise BadFrame(f"Camera {header.camera!r}: {error}") from None
        camera, frame, captured_ns, is_corrupted, loop_index, *_ = header
        metadata = frame, captured_ns, *arrival_times_ns, sender, connection_id
        return cls(camera, payload, *metadata, is_corrupted, loop_index)

    def pack(self, jpeg_quality: int | None = None) -> list[bytes | memoryview | np.ndarray]:
        """Return the header and the payload to send. `jpeg_quality` compresses raw pixels."""
        header = {"msg": self.camera, "frame": self.frame, "captured_ns": self.captured_ns}
        optional = {"damaged": self.is_corrupted, "scenewise_loop": self.loop_index}
        header |= {key: value for key, value in optional.items() if value}
        if jpeg_quality or not isinstance(self.payload, Frame):
            return [json.dumps(header).encode(), self.to_jpeg(jpeg_quality or 0)]
        pixels = np.ascontiguousarray(self.payload.pixels)
        shape = pixels.shape[:2] if pixels.shape[2] == 1 else pixels.shape
        layout = {"dtype": "uint8", "shape": shape, "format": self.payload.format}
        return [json.dumps(header | layout).encode(), pixels]

    def to_jpeg(self, quality: int) -> memoryview:
        """Return the payload as a JPEG. A payload that is already a JPEG is not re-encoded."""
        if not isinstance(self.payload, Frame):
            return self.payload
        options = [cv2.IMWRITE_JPEG_QUALITY, quality]
        succeeded, encoded = cv2.imencode(".jpg", convert_to_bgr(self.payload), options)
        if not succeeded:
            raise BadFrame("The frame is too wide or tall for a JPEG. Use a lower resolution.")
        return encoded.data


def validate_camera_name(name: object) -> str:
    """Return `name` as a string. Raises BadFrame unless it is an integer or short UTF-8 text."""
    if type(name) is int:  # imageZMQ senders often number their cameras
        name = str(name)
    try:
        if isinstance(name, str) and len(name.encode()) <= MAX_NAME_BYTES:
            return name
    except UnicodeEncodeError:
        pass
    raise BadFrame(
        f"{reprlib.repr(name)} cannot name a camera. Use at most {MAX_NAME_BYTES} bytes of UTF-8."
    )


class _Header(NamedTuple):
    camera: str
    frame: int | None
    captured_ns: int | None
    is_corrupted: bool
    loop_index: int
    shape: tuple[int, ...] | None = None  # None for a JPEG
    dtype: np.dtype = _DTYPES["uint8"]
    format: str | None = None


@lru_cache(MAX_CAMERAS)  # an imageZMQ sender's header is the same for every frame
def _parse_header(data: bytes) -> _Header:
    try:
        fields = json.loads(data.decode()) if len(data) <= MAX_HEADER_BYTES else None
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or "msg" not in fields:
        raise BadFrame(
            f"The header is not a JSON object of at most {MAX_HEADER_BYTES:,} bytes with the "
            'camera\'s name under "msg". See docs/protocol.md.'
        )
    camera = validate_camera_name(fields["msg"])

    def get_field(key: str, is_valid: Callable[[object], bool], expected: str) -> Any:
        if not is_valid(value := fields.get(key)):
            raise BadFrame(f'Camera {camera!r}: "{key}" is {reprlib.repr(value)}. Send {expected}.')
        return value

    frame = get_field("frame", _is_optional_uint64, "a non-negative integer")
    captured_ns = get_field("captured_ns", _is_optional_uint64, "a non-negative integer")
    # A third-party sender may use "damaged" for another purpose, so other values are ignored.
    is_corrupted, loop_index = fields.get("damaged") is True, fields.get("scenewise_loop")
    common = camera, frame, captured_ns, is_corrupted, loop_index if type(loop_index) is int else 0
    if fields.get("shape") is None:
        return _Header(*common)
    # Membership is tested in tuples, because a JSON value may be unhashable.
    dtype = get_field("dtype", lambda name: name in (*_DTYPES,), "uint8, or uint16 for grayscale")
    shape = get_field("shape", _is_shape, "[height, width, channels]")
    formats = (None, *CHANNEL_COUNTS)
    pixel_format = get_field("format", lambda name: name in formats, f"one of {_FORMAT_NAMES}")
    return _Header(*common, tuple(shape), _DTYPES[dtype], pixel_format)


def _is_optional_uint64(value: object) -> bool:
    return value is None or (type(value) is int and 0 <= value < 2**64)


def _is_shape(value: object) -> bool:
    return (
        isinstance(value, list)
        and len(value) in (2, 3)
        and all(type(length) is int and 0 < length <= MAX_PIXELS for length in value)
    )


def _parse_payload(header: _Header, data: memoryview) -> Frame | memoryview:
    """Return a Frame that shares memory with `data`, or `data` itself if it is a JPEG."""
    if len(data) > MAX_FRAME_BYTES:
        raise BadFrame(f"The frame is over the limit of {MAX_FRAME_BYTES:,} bytes. Reduce it.")
    if header.shape is None:
        if data[:2] != JPEG_SIGNATURE:
            raise BadFrame('The frame is not a JPEG. Raw pixels need "dtype" and "shape".')
        return data
    if (expected_bytes := prod(header.shape) * header.dtype.itemsize) != len(data):
        raise BadFrame(
            f"The shape {header.shape} needs {expected_bytes:,} bytes, but {len(data):,} were "
            "received. Send whole frames, with no padding."
        )
    return Frame(np.ndarray(header.shape, header.dtype, data), header.format)
