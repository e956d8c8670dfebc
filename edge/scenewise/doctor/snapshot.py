"""`doctor --snapshot`: saves the models' input images in a PNG or JPEG file.

The file has a comment with a checksum of its other bytes, so that a later run replaces only an
unedited snapshot. A comment alone would not do, because image editors preserve comments.
"""

import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from scenewise.common.atomic_write import FileType, check_writable, write_atomic
from scenewise.errors import ScenewiseError
from scenewise.imaging.resize import ResizedImage

_SCALE_FACTOR = 4
_MAX_FILE_BYTES = 2**28


def check_snapshot_path(path: Path) -> None:
    """Raise ScenewiseError unless `save_snapshot` can write `path`. Call before opening cameras."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise ScenewiseError(f"Cannot write the snapshot {path}. Use the extension .png or .jpg.")
    check_writable(path, SNAPSHOT_FILE_TYPE)


def save_snapshot(path: Path, images: Sequence[ResizedImage]) -> None:
    """Save `images` side by side and enlarged. Each is RGB with shape (3, height, width)."""
    height = max(image.shape[1] for image in images)  # models may have different input sizes
    padded = [np.pad(image, ((0, 0), (0, height - image.shape[1]), (0, 0))) for image in images]
    rgb = np.concatenate(padded, axis=2).transpose(1, 2, 0)
    bgr = np.rint(rgb[..., ::-1]).astype(np.uint8)
    enlarged = bgr.repeat(_SCALE_FACTOR, axis=0).repeat(_SCALE_FACTOR, axis=1)
    encoded = cv2.imencode(path.suffix, enlarged)[1].tobytes()
    offset, comment = _build_checksum_comment(encoded)
    write_atomic(path, encoded[:offset] + comment + encoded[offset:], SNAPSHOT_FILE_TYPE)


def _build_checksum_comment(encoded: bytes) -> tuple[int, bytes]:
    """Return the offset after the header of a PNG or JPEG file, and the comment to insert there."""
    text = b"scenewise snapshot %08x" % zlib.crc32(encoded)
    if encoded.startswith(b"\x89PNG"):
        # A tEXt chunk, after the 33 bytes of the signature and the IHDR chunk.
        chunk = b"tEXtComment\0" + text
        return 33, struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    # A COM segment, after the 20 bytes of the SOI marker and the JFIF segment.
    return 20, b"\xff\xfe" + struct.pack(">H", len(text) + 2) + text


def _is_unedited_snapshot(path: Path) -> bool:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES)
    # The comment's offset and length depend only on the file's signature.
    start, placeholder = _build_checksum_comment(data[:4])
    end = start + len(placeholder)
    return data[start:end] == _build_checksum_comment(data[:start] + data[end:])[1]


SNAPSHOT_FILE_TYPE = FileType("a scenewise snapshot", _is_unedited_snapshot)
