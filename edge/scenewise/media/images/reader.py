"""Decodes image files to frames. docs/images.md lists the supported and the rejected formats."""

import io
import re
import struct
from pathlib import Path

import cv2
import imagesize
import numpy as np
from numpy.typing import NDArray

from scenewise.errors import BadFrame
from scenewise.imaging.bit_depth import convert_to_8_bits
from scenewise.imaging.frame import MAX_PIXELS, Frame, check_frame_size
from scenewise.media.images import opencv_decoder
from scenewise.media.images.jpeg import JPEG_SIGNATURE, parse_jpeg
from scenewise.media.images.opencv_decoder import build_corrupted_error, build_unsupported_error

MAX_FILE_BYTES = 2**29
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_AVIF_HEADER = re.compile(rb"....ftyp(....){0,8}avi[fs]", re.DOTALL)
_JP2_HEADER = re.compile(rb"\0\0\0\x0cjP  .{0,256}?ihdr.{8}(..)(.).{0,64}?colr(.{7})", re.DOTALL)
_JP2_CMYK_COLOR_BOX = b"\1\0\0\0\0\0\x0c"
# The groups are the format's digit and the last of three numbers, which is the value of white.
_NETPBM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\r\n]*[\r\n])+(\d{1,9})){3}")
_UNSUPPORTED_FORMATS = {
    rb"....ftyp(hei|hev|m[is]f1)": "a HEIC image",
    rb"....ftypcrx|II\*\0.{4}CR|IIR[OS]|IIU\0|FUJIFILM": "a raw camera image",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL image",
    rb"\xff\x4f\xff\x51": "a raw JPEG 2000 codestream",
    rb"v/1\x01|#\?R(ADIANCE|GBE)|P[Ff]\s": "floating-point samples",
    rb"8BPS": "a Photoshop document",
    rb"%PDF": "a PDF document",
}


def read_image(path: str | Path) -> Frame:
    """Return an image file as an upright 8-bit BGR frame, or raise BadFrame."""
    path = Path(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise BadFrame("not a regular file under 512 MiB. Save a smaller copy.")
        data = path.read_bytes()  # `cv2.imread` accepts a truncated JPEG, and crashes on some names
    except OSError as error:
        raise BadFrame(f"{error.strerror}. Check the path and its permissions.") from None
    if data.startswith(JPEG_SIGNATURE):
        return decode_jpeg(data, max_pixels=4 * MAX_PIXELS)  # phones take 200 megapixels
    pixels = _decode_non_jpeg(data)
    if pixels.dtype == np.uint16:
        pixels = convert_to_8_bits(pixels)
    if pixels.ndim == 2:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
    return Frame(pixels)


def decode_jpeg(data: bytes | memoryview, max_pixels: int = MAX_PIXELS) -> Frame:
    """Return a BGR frame with exactly the pixels that `cv2.imread` returns, or raise BadFrame.

    Decoding at a lower scale would be faster, but it changes fine texture and hides speckles, and
    so changes scores. Only an image over MAX_PIXELS is decoded at 1/4 of its width and height.
    """
    width, height, data, rare_feature = parse_jpeg(data)
    check_frame_size(width, height, max_pixels)
    flags = cv2.IMREAD_COLOR if width * height <= MAX_PIXELS else cv2.IMREAD_REDUCED_COLOR_4
    if (pixels := opencv_decoder.decode_image(data, flags)) is None:
        raise build_unsupported_error(rare_feature) if rare_feature else build_corrupted_error()
    return Frame(pixels)


def _decode_non_jpeg(data: bytes) -> NDArray:
    """Return grayscale or BGR pixels, as uint8 or uint16."""
    if _AVIF_HEADER.match(data):
        return _decode_avif(data)
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            raise build_unsupported_error(description)
    if data.startswith(_TIFF_SIGNATURES):
        from scenewise.media.images.tiff import read_tiff  # `tifffile` takes 20 ms to import

        return read_tiff(data)
    if header := _JP2_HEADER.match(data):
        _check_jpeg_2000_header(*header.groups())
    width, height = imagesize.get(io.BytesIO(data))
    if width <= 0 or height <= 0:
        raise BadFrame("corrupted, or not a supported image. Replace it with a valid JPEG or PNG.")
    check_frame_size(width, height)  # before any memory is allocated for the pixels
    if (pixels := opencv_decoder.decode_image(data)) is None:
        raise build_corrupted_error()
    if header := _NETPBM_HEADER.match(data):
        is_ascii, white = header[1] in b"23", int(header[2])
        if white < 1023 and not (is_ascii and white <= 255):  # OpenCV scales only 8-bit ASCII
            return cv2.convertScaleAbs(pixels, alpha=255 / white)
    return pixels


def _check_jpeg_2000_header(band_field: bytes, depth_field: bytes, color_box: bytes) -> None:
    """Raise BadFrame if these raw header fields describe an unsupported JPEG 2000 image."""
    if color_box == _JP2_CMYK_COLOR_BOX:
        raise build_unsupported_error("CMYK colors", opencv_decoder.COLOR_REMEDY)
    if (band_count := int.from_bytes(band_field, "big")) > 4:
        raise opencv_decoder.build_band_count_error(band_count)
    is_signed, bit_depth = depth_field[0] >> 7, (depth_field[0] & 127) + 1
    if depth_field[0] != 255 and (is_signed or not 8 <= bit_depth <= 16):  # 255: varies by band
        raise opencv_decoder.build_sample_type_error(f"{'signed ' * is_signed}{bit_depth}-bit")


def _decode_avif(data: bytes) -> NDArray:
    """Return upright BGR pixels. Pillow is used because OpenCV ignores an AVIF's orientation."""
    from PIL import AvifImagePlugin, ImageOps

    try:
        with AvifImagePlugin.AvifImageFile(io.BytesIO(data)) as image:
            check_frame_size(*image.size)
            rgb = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, RuntimeError, SyntaxError, ValueError, EOFError, struct.error):
        raise build_corrupted_error() from None
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
