"""Converts a frame to the square image that a model sees, and detects identical images."""

import zlib

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View


def resize_to_square_bgr(frame: Frame, view: View, size: int, max_aspect: float) -> NDArray:
    """Return `frame` rotated and cropped as for a model, as BGR uint8 of shape (size, size, 3)."""
    planes = resize_frame(frame, view, size, max_aspect)
    return cv2.merge([cv2.convertScaleAbs(plane) for plane in planes[::-1]])


def compute_fingerprint(pixels: NDArray) -> int:
    """Return a 63-bit checksum of `pixels`.

    CRC-32 and Adler-32 together suffice to find duplicates, and are far faster than a digest.
    """
    data = np.ascontiguousarray(pixels).data
    return zlib.crc32(data) << 31 ^ zlib.adler32(data)
