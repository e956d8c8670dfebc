"""OpenCV's image decoder, and the errors for corrupted and for unsupported image files."""

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.errors import BadFrame

COLOR_REMEDY = "Save it as RGB or grayscale."
_FORMAT_REMEDY = "Convert it to baseline JPEG or to PNG."
_NATIVE_FORMAT_FLAGS = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH  # grayscale or BGR, at any depth

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # callers report each failure


def decode_image(data: bytes | memoryview, flags: int = _NATIVE_FORMAT_FLAGS) -> NDArray | None:
    """Return the result of `cv2.imdecode` with these `cv2.IMREAD_*` flags, or None on failure."""
    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        return None


def build_corrupted_error() -> BadFrame:
    """Return the error for an image whose data is invalid or incomplete."""
    return BadFrame("corrupted or truncated. Replace it with a valid JPEG or PNG.")


def build_unsupported_error(content: str, remedy: str = _FORMAT_REMEDY) -> BadFrame:
    """Return the error for a file that may be valid, but has `content` that is not supported."""
    return BadFrame(f"it contains {content}, which scenewise does not support. {remedy}")


def build_band_count_error(band_count: int) -> BadFrame:
    """Return the error for an image that is not grayscale or RGB, with or without alpha."""
    remedy = "Save one band as grayscale, or three as red, green and blue."
    return build_unsupported_error(f"{band_count} bands", remedy)


def build_sample_type_error(sample_type: str) -> BadFrame:
    """Return the error for an image with an unsupported `sample_type`, such as "float32"."""
    remedy = "Save it with 8 or 16 bits per sample, as unsigned integers."
    return build_unsupported_error(f"{sample_type} samples", remedy)
