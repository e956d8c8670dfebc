"""`Frame`, a validated pixel buffer, and the pixel formats and color spaces that it supports."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.errors import BadFrame, format_suggestion
from scenewise.imaging.bit_depth import convert_to_8_bits

MAX_PIXELS = 2**26  # 67 million: twice 8K video
# The length of the buffer's last axis, by pixel format. A "_full" suffix means full-range YUV.
_YUV_CHANNELS = {"i420": 1, "nv12": 1, "yuyv": 2, "i420_full": 1, "nv12_full": 1, "yuyv_full": 2}
CHANNEL_COUNTS = {"bgr": 3, "rgb": 3, "bgra": 4, "gray": 1} | _YUV_CHANNELS
PLANAR_FORMATS = frozenset({"i420", "nv12", "i420_full", "nv12_full"})  # chroma rows follow luma's
_FORMAT_BY_CHANNEL_COUNT = {1: "gray", 3: "bgr", 4: "bgra"}


class ColorSpace(NamedTuple):
    """A YUV color space: its range, and the weights of red and blue in luma (default BT.601)."""

    is_full_range: bool
    red_weight: float = 0.299
    blue_weight: float = 0.114

    @property
    def luma_range(self) -> tuple[int, int]:
        """The luma values of black and white."""
        return (0, 255) if self.is_full_range else (16, 235)


YUV_COLOR_SPACES = {format: ColorSpace(format.endswith("_full")) for format in _YUV_CHANNELS}


class DisplayTransform(NamedTuple):
    """Maps a video's stored pixels to the displayed image. The steps apply in field order."""

    pixel_aspect: float = 1.0  # scales the width
    mirror: bool = False  # flips left and right
    rotate: int = 0  # clockwise, in degrees


class Planes(NamedTuple):
    """A video decoder's 8-bit Y, U and V planes, or its single grayscale plane."""

    arrays: tuple[NDArray[np.uint8], ...]  # each (height, stride)
    widths: tuple[int, ...]  # without the padding at the end of each row
    color_space: ColorSpace | None  # None for grayscale
    display_transform: DisplayTransform


class Frame:
    """A uint8 pixel buffer and its pixel format. The constructor raises BadFrame if they conflict.

    `pixels` has OpenCV's shape for the format: (3h/2, w) for I420, and (h, w, 2) for YUYV. Without
    `format`, the shape implies grayscale, BGR or BGRA. Any strides are accepted. Nothing is copied,
    except that 16-bit grayscale is converted to 8 bits. The `pixels` attribute always has 3 axes.

    `is_corrupted` marks a frame that was decoded after packet loss. Parts of it may show an earlier
    scene.
    """

    __slots__ = ("format", "height", "is_corrupted", "pixels", "width")

    def __init__(
        self, pixels: NDArray, format: str | None = None, *, is_corrupted: bool = False
    ) -> None:
        if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8:
            pixels = _convert_16_bit_grayscale(pixels, format)
        shape = pixels.shape
        if len(shape) not in (2, 3) or not pixels.size:
            raise BadFrame(f"The frame has shape {shape}. Pass height × width × channels.")
        self.pixels = pixels if len(shape) == 3 else pixels[:, :, None]
        row_count, self.width, channel_count = self.pixels.shape
        if format is None:
            format = _FORMAT_BY_CHANNEL_COUNT.get(channel_count, "bgr")
        if format not in CHANNEL_COUNTS:
            suggestion = format_suggestion(format, CHANNEL_COUNTS)
            raise BadFrame(f"Unknown pixel format {format!r}. {suggestion}")
        if channel_count != CHANNEL_COUNTS[format]:
            raise BadFrame(
                f"The frame has shape {shape}, but {format} has {CHANNEL_COUNTS[format]} "
                "channel(s) on the last axis. Correct the shape or the format."
            )
        is_planar = format in PLANAR_FORMATS
        if (is_planar and row_count % 3) or (format in YUV_COLOR_SPACES and self.width % 2):
            raise BadFrame(
                f"The shape {shape} is invalid for {format}. Use an even width and height, with "
                "shape [3h/2, w] for i420 and nv12."
            )
        self.format, self.is_corrupted = format, is_corrupted
        self.height = row_count * 2 // 3 if is_planar else row_count
        check_frame_size(self.width, self.height)

    @property
    def planes(self) -> Planes | None:
        """The planes of a frame from a video decoder, which are faster to read than `pixels`."""
        return None


def _convert_16_bit_grayscale(pixels: object, format: str | None) -> NDArray[np.uint8]:
    """Return a uint16 grayscale array as uint8. Raise BadFrame for any other input."""
    if isinstance(pixels, np.ndarray) and pixels.dtype.newbyteorder("=") == np.uint16:
        has_one_channel = pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,))
        if has_one_channel and format in (None, "gray") and pixels.size:
            check_frame_size(pixels.shape[1], pixels.shape[0])
            return convert_to_8_bits(pixels.astype(np.uint16, copy=False))
    actual_type = getattr(pixels, "dtype", type(pixels).__name__)
    raise BadFrame(
        f"The frame is {actual_type}. Pass a uint8 array, 0 to 255, as OpenCV returns. "
        "Only a grayscale frame, height × width, may be uint16."
    )


def check_frame_size(width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    """Raise BadFrame if a frame of `width` × `height` has more than `max_pixels`."""
    if width * height > max_pixels:
        raise BadFrame(
            f"{width}×{height} is over the limit of {max_pixels:,} pixels. Use a lower resolution."
        )
