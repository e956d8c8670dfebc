"""Decodes mask files as labelling tools export them: 1-bit, grayscale, palette, RGB(A) or 16-bit.

A legend may list the same pixel value in several ways. For example, the gray pixel (7, 7, 7) is
both "7" and "#070707". These strings are the value's *keys*, in order of precedence. A transparent
pixel has no keys, except for its palette index.
"""

import re
import warnings
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from scenewise.errors import BadFrame, ScenewiseError
from scenewise.imaging.frame import MAX_PIXELS
from scenewise.media.file_discovery import format_path
from scenewise.media.images.opencv_decoder import build_corrupted_error, decode_image
from scenewise.media.images.tiff import apply_orientation, read_16_bit_tiff_rgba
from scenewise_trainer.datasets.legend import Legend

_LOSSLESS_FORMATS = ("PNG", "TIFF", "BMP", "GIF")
_TRANSPARENT = 2**24  # replaces the 0xRRGGBB color of a transparent pixel
_TIFF_BYTE_ORDERS = (b"II", b"MM")
# The signature and IHDR chunk, with 16 bits and the color type RGB, gray with alpha, or RGBA.
_MULTICHANNEL_16_BIT_PNG = re.compile(rb"\x89PNG.{8}IHDR.{8}\x10[\x02\x04\x06]", re.DOTALL)

# An array (height, width) of indices into a list, which holds the keys of each distinct value.
IndexedMask = tuple[NDArray, list[tuple[str, ...]]]


def decode_mask(path: Path, legend: Legend) -> IndexedMask:
    """Return the upright mask at `path`. `legend` disambiguates 1-bit and palette images."""
    if (rgba := _read_16_bit_rgba(path)) is not None:
        return _index_16_bit_rgba(rgba)
    with _open_image(path) as image:
        if image.mode == "1":
            white_keys = (("1",) if _is_binary_legend(legend) else ()) + _format_gray_keys(255)
            return np.asarray(image).astype(np.uint8), [("0", "#000000"), white_keys]
        if image.mode == "L" or image.mode.startswith("I"):
            levels, indices = _find_unique_values(np.asarray(image))
            return indices, [_format_gray_keys(level) for level in levels]
        if image.mode == "P":
            return np.asarray(image), _format_palette_keys(image, legend)
        colors, indices = _find_unique_values(_pack_colors(image))
        return indices, [_format_color_keys(color) for color in colors]


def _open_image(path: Path, *, apply_exif_orientation: bool = True) -> Image.Image:
    """Return the loaded image. Raise if it is corrupted, lossy, too large or floating-point."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # checked below
            image = Image.open(path)
        if image.format not in _LOSSLESS_FORMATS:
            raise ValueError(f"{image.format} may change its values")
        if image.width * image.height > 4 * MAX_PIXELS or image.mode == "F":
            raise ValueError("it is too large, or has floating-point pixels")
        image.load()
        if apply_exif_orientation:
            ImageOps.exif_transpose(image, in_place=True)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise _build_error(path, error) from None
    return image


def _read_16_bit_rgba(path: Path) -> NDArray[np.uint16] | None:
    """Return a mask with several 16-bit channels as (height, width, 4), or None for other masks.

    Pillow would truncate such channels to 8 bits.
    """
    try:
        data = path.read_bytes()
        if data.startswith(_TIFF_BYTE_ORDERS):
            return read_16_bit_tiff_rgba(data)
        if not _MULTICHANNEL_16_BIT_PNG.match(data):
            return None
        with _open_image(path, apply_exif_orientation=False) as image:  # checks size and data
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if (pixels := decode_image(data, cv2.IMREAD_UNCHANGED)) is None:
            raise build_corrupted_error()
    except OSError as error:
        raise _build_error(path, error.strerror, "Check the path and its permissions.") from None
    except BadFrame as error:  # its first sentence is the cause, and the rest is a remedy
        raise _build_error(path, str(error).partition(". ")[0]) from None
    conversion = cv2.COLOR_BGR2RGBA if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
    return apply_orientation(cv2.cvtColor(pixels, conversion), orientation)


def _build_error(path: Path, cause: object, remedy: str = "Export it as a PNG.") -> ScenewiseError:
    return ScenewiseError(f"Cannot use the mask {format_path(path)}: {cause}. {remedy}")


def _index_16_bit_rgba(rgba: NDArray[np.uint16]) -> IndexedMask:
    """Index a mask whose channels hold either class numbers or 8-bit values scaled to 16 bits."""
    packed_colors, indices = _find_unique_values(np.ascontiguousarray(rgba).view(np.uint64)[..., 0])
    colors = np.array(packed_colors, np.uint64).view(np.uint16).reshape(-1, 4)
    opaque = colors[colors[:, 3] > 0, :3]
    # 8-bit values are scaled by 256 or 257. Class numbers are equal in all three channels.
    is_scaled = opaque.max(initial=0) > 255 and (
        np.ptp(opaque, axis=1).any() or not (opaque % 257).any() or not (opaque % 256).any()
    )
    keys: list[tuple[str, ...]] = []
    for *rgb, alpha in colors.tolist():
        is_gray = len(set(rgb)) == 1
        if not alpha:
            keys.append(())
        elif is_gray and (not is_scaled or rgb[0] < 256):
            keys.append(_format_gray_keys(rgb[0]))
        else:
            red, green, blue = (channel >> 8 if is_scaled else channel for channel in rgb)
            color_keys = _format_color_keys(red << 16 | green << 8 | blue)
            keys.append((str(rgb[0]), *color_keys) if is_gray else color_keys)
    return indices, keys


def _pack_colors(image: Image.Image) -> NDArray[np.int32]:
    """Return each pixel as 0xRRGGBB, or as _TRANSPARENT if its alpha is 0."""
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0)
    colors = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return np.where(alpha, colors, _TRANSPARENT)


def _find_unique_values(values: NDArray) -> tuple[list[int], NDArray]:
    """Return `np.unique(values, return_inverse=True)`, but sort only one value of each run."""
    flat = values.ravel()
    run_starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    unique_values, run_indices = np.unique(flat[run_starts], return_inverse=True)
    indices = np.repeat(run_indices.astype(np.int32), np.diff(run_starts, append=len(flat)))
    return unique_values.tolist(), indices.reshape(values.shape)


def _format_color_keys(color: int) -> tuple[str, ...]:
    """Return the legend keys of a 0xRRGGBB `color`: its hex code and, for a gray, its level.

    Some tools store class numbers in all three channels.
    """
    if color == _TRANSPARENT:
        return ()
    hex_code, blue = f"#{color:06x}", color & 255
    return (hex_code, str(blue)) if color == 0x010101 * blue else (hex_code,)


def _format_gray_keys(level: int) -> tuple[str, ...]:
    """Return the legend keys of a gray `level`: its number and, for 8 bits, its hex code."""
    return _format_color_keys(0x010101 * level)[::-1] if 0 <= level < 256 else (str(level),)


def _format_palette_keys(image: Image.Image, legend: Legend) -> list[tuple[str, ...]]:
    """Return the legend keys of each of the 256 palette indices of `image`."""
    swatch = image.resize((256, 1))  # keeps the palette and its transparency
    swatch.frombytes(bytes(range(256)))
    color_keys = [_format_color_keys(color) for color in _pack_colors(swatch)[0].tolist()]
    if _has_class_numbers_as_grays(np.reshape(image.getpalette() or [], (-1, 3)), legend):
        return [keys[::-1] for keys in color_keys]  # the gray level, then the hex code
    if any(value.startswith("#") for value in legend):
        return [(*keys[:1], str(index)) for index, keys in enumerate(color_keys)]
    return [(str(index), *keys[:1]) for index, keys in enumerate(color_keys)]


def _has_class_numbers_as_grays(palette: NDArray, legend: Legend) -> bool:
    """Return whether the legend's numbers mean gray levels of `palette`, and not indices into it.

    A PNG optimizer converts a grayscale mask to a palette in an arbitrary order. By contrast, grays
    that were chosen for display are neither all dark nor listed in the legend.
    """
    if np.ptp(palette, axis=1).any():
        return False
    if not (grays := set(palette[:, 0].tolist()) - {0, 255}):
        return not _is_binary_legend(legend)
    return max(grays) < 64 or any(str(gray) in legend for gray in grays if gray >= len(palette))


def _is_binary_legend(legend: Legend) -> bool:
    """Return whether `legend` lists no numbers other than 0 and 1.

    With other numbers, a black-and-white mask is an optimized mask of the levels 0 and 255.
    """
    return {value for value in legend if value.isdigit()} <= {"0", "1"}
