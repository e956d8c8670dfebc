"""Reads the first page of a TIFF, with `tifffile` for the tags and OpenCV for the codecs.

OpenCV has several silent faults. It scrambles 16-bit bands that are stored in separate planes,
rotates each tile separately, multiplies colors by alpha, and returns black for an unsupported
codec. So this module edits the tags of an in-memory copy to give OpenCV only simple layouts, and
assembles the image itself.
"""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, TiffPage

from scenewise.errors import BadFrame
from scenewise.imaging.frame import check_frame_size
from scenewise.media.images import opencv_decoder
from scenewise.media.images.opencv_decoder import build_corrupted_error, build_unsupported_error

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its warnings do not name the file

_FAX_CODECS = (2, 3, 4)  # by number, because their names differ between `tifffile` versions
_CODEC_NAMES = "NONE LZW ADOBE_DEFLATE DEFLATE PACKBITS JPEG".split()
_SUPPORTED_CODECS = (*_FAX_CODECS, *(COMPRESSION[name] for name in _CODEC_NAMES))
_GRAYSCALE_MODES = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# OpenCV converts these color modes to BGR, but only at up to 8 bits.
_CONVERTED_MODES = (PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED)
_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def read_tiff(data: bytes) -> NDArray:
    """Return upright grayscale or BGR pixels as uint8 or uint16, or raise BadFrame."""
    with _open_first_page(data) as page:
        _check_page(page, len(data))
        return apply_orientation(_decode_page(page, data), page.tags.valueof("Orientation", 1))


def read_16_bit_tiff_rgba(data: bytes) -> NDArray[np.uint16] | None:
    """Return upright (height, width, 4) RGBA, unscaled, or None for one band or up to 8 bits."""
    with _open_first_page(data) as page:
        if page.samplesperpixel == 1 or np.max(page.bitspersample) <= 8:
            return None
        _check_page(page, len(data))
        if page.bitspersample != 16:  # OpenCV would scale the values
            raise opencv_decoder.build_sample_type_error(f"{page.bitspersample}-bit")
        bands = _decode_16_bit_bands(page, data)
        rgba = np.full((*bands.shape[:2], 4), 0xFFFF, np.uint16)
        rgba[..., :3] = bands[..., : _count_color_bands(page)]
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            rgba[..., :3] ^= 0xFFFF
        # An untagged extra band is alpha too: OpenCV writes RGBA without the ExtraSamples tag.
        is_alpha = all(extra in _ALPHA_TYPES for extra in page.extrasamples[-1:])
        if page.samplesperpixel > _count_color_bands(page) and is_alpha:
            rgba[..., 3] = bands[..., -1]
        return apply_orientation(rgba, page.tags.valueof("Orientation", 1))


def apply_orientation(pixels: NDArray, orientation: int) -> NDArray:
    """Return `pixels` rotated and mirrored by a TIFF or EXIF `orientation`, 1 to 8."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


@contextmanager
def _open_first_page(data: bytes) -> Iterator[TiffPage]:
    """Yield the first page, and convert errors inside the `with` block to BadFrame."""
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            yield file.pages.first
    except (BadFrame, MemoryError):
        raise
    except Exception:  # corrupted tags cause exceptions of any type
        raise build_corrupted_error() from None


def _check_page(page: TiffPage, file_size: int) -> None:
    """Raise BadFrame if the tags of `page` are inconsistent, or describe an unsupported format."""
    check_frame_size(page.imagewidth, page.imagelength)
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > file_size:
        raise build_corrupted_error()
    band_count, bits, mode = page.samplesperpixel, page.bitspersample, page.photometric
    if page.imagedepth > 1:
        raise build_unsupported_error("a 3-D volume", "Save one slice of it.")
    if mode == PHOTOMETRIC.RGB and band_count < 3:
        raise build_corrupted_error()
    if band_count > 4 or (mode in _GRAYSCALE_MODES and _count_color_bands(page) not in (1, 3)):
        raise opencv_decoder.build_band_count_error(band_count)
    supported_bits = (1, 8, 10, 12, 14, 16, *([4] if mode == PHOTOMETRIC.PALETTE else []))
    if page.sampleformat != tifffile.SAMPLEFORMAT.UINT or bits not in supported_bits:
        sample_type = str(page.dtype) if bits in (8, 16, 32, 64) else f"{bits}-bit"
        raise opencv_decoder.build_sample_type_error(sample_type)
    if mode not in (*_GRAYSCALE_MODES, PHOTOMETRIC.RGB, *(_CONVERTED_MODES if bits <= 8 else ())):
        name = PHOTOMETRIC(mode).name.replace("SEPARATED", "CMYK").replace("CFA", "raw sensor")
        raise build_unsupported_error(f"{bits}-bit {name} colors", opencv_decoder.COLOR_REMEDY)
    if page.compression not in _SUPPORTED_CODECS:
        codec = f"{COMPRESSION(page.compression).name} compression"
        raise build_unsupported_error(codec, "Save it with LZW, Deflate or no compression.")
    if not all(page.databytecounts):
        raise build_unsupported_error("empty tiles or strips", "Save it as a non-sparse TIFF.")


def _count_color_bands(page: TiffPage) -> int:
    """Exclude alpha. Three bands tagged as grayscale are RGB, as GDAL writes it at 16 bits."""
    if page.photometric == PHOTOMETRIC.RGB:
        return 3
    return page.samplesperpixel - sum(extra in _ALPHA_TYPES for extra in page.extrasamples)


def _decode_page(page: TiffPage, data: bytes) -> NDArray:
    """Return grayscale or BGR pixels in the stored orientation, without alpha."""
    if page.photometric in _CONVERTED_MODES:
        return _decode_with_tags(data)
    band_count = _count_color_bands(page)
    if page.compression == COMPRESSION.NONE and page.bitspersample in (8, 16):
        pixels = _read_uncompressed_bands(page)[..., 0 if band_count == 1 else np.s_[2::-1]]
    elif page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1:
        pixels = cv2.merge([_decode_plane(page, data, i) for i in reversed(range(band_count))])
    else:
        mode = PHOTOMETRIC.RGB if band_count == 3 else PHOTOMETRIC.MINISBLACK
        pixels = _decode_with_tags(
            data,
            PhotometricInterpretation=mode,
            ExtraSamples=(EXTRASAMPLE.UNSPECIFIED,) * (page.samplesperpixel - band_count),
            # Rounded up to whole tiles: OpenCV shears a partial tile of grayscale with alpha.
            ImageWidth=page.imagewidth + -page.imagewidth % (page.tilewidth or 1),
        )[:, : page.imagewidth]
    return np.invert(pixels) if page.photometric == PHOTOMETRIC.MINISWHITE else pixels


def _decode_16_bit_bands(page: TiffPage, data: bytes) -> NDArray:
    """Return (height, width, band count) 16-bit samples, including alpha."""
    band_count = page.samplesperpixel
    if page.compression == COMPRESSION.NONE:
        return _read_uncompressed_bands(page)
    if page.planarconfig == PLANARCONFIG.SEPARATE:
        return np.dstack([_decode_plane(page, data, index) for index in range(band_count)])
    # OpenCV drops the alpha of grayscale, so the interleaved bands are decoded as one wide band.
    bands = _decode_as_grayscale(
        page,
        data,
        Predictor=PREDICTOR.NONE,
        ImageWidth=page.imagewidth * band_count,
        TileWidth=page.tilewidth * band_count,
    ).reshape(page.imagelength, page.imagewidth, band_count)
    if page.predictor == PREDICTOR.HORIZONTAL:  # stored as differences, which restart in each tile
        tile_width = page.tilewidth or page.imagewidth
        for left in range(0, page.imagewidth, tile_width):
            tile = bands[:, left : left + tile_width]
            tile[:] = tile.cumsum(axis=1, dtype=np.uint16)
    return bands


def _read_uncompressed_bands(page: TiffPage) -> NDArray:
    """Return (height, width, band count) by `tifffile`, since OpenCV fails on some tile sizes."""
    if not page.is_contiguous:
        _check_segment_sizes(page)
    return np.concatenate(page.asarray(squeeze=False)[:, 0], axis=2)


def _check_segment_sizes(page: TiffPage) -> None:
    """Reject an incomplete uncompressed tile or strip, which `tifffile` would pad with black."""
    width, height = page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip
    check_frame_size(width, height)
    plane_count = page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1
    row_bytes = width * page.samplesperpixel // plane_count * page.bitspersample // 8
    heights = np.minimum(height, np.arange(page.imagelength, 0, -height))
    expected_sizes = np.tile(heights.repeat(-(-page.imagewidth // width)), plane_count) * row_bytes
    actual_sizes = page.databytecounts[: len(expected_sizes)]
    if len(actual_sizes) < len(expected_sizes) or any(actual_sizes < expected_sizes):
        raise build_corrupted_error()


def _decode_plane(page: TiffPage, data: bytes, band_index: int) -> NDArray:
    """Return one (height, width) band of a page that stores its bands in separate planes."""
    segments_per_band = len(page.dataoffsets) // page.samplesperpixel
    segments = slice(band_index * segments_per_band, (band_index + 1) * segments_per_band)
    prefix = "Tile" if page.is_tiled else "Strip"
    tags = {
        f"{prefix}Offsets": page.dataoffsets[segments],
        f"{prefix}ByteCounts": page.databytecounts[segments],
    }
    return _decode_as_grayscale(page, data, **tags)


def _decode_as_grayscale(page: TiffPage, data: bytes, **tags: object) -> NDArray:
    """Call `_decode_with_tags` with `tags`, plus those that describe a single grayscale band."""
    return _decode_with_tags(
        data,
        SamplesPerPixel=1,
        BitsPerSample=page.bitspersample,
        SampleFormat=page.sampleformat,
        PhotometricInterpretation=PHOTOMETRIC.MINISBLACK,
        ExtraSamples=(),
        **tags,
    )


def _decode_with_tags(data: bytes, **tags: object) -> NDArray:
    """Decode with OpenCV, in the stored orientation, after overwriting any of `tags` that exist."""
    copy = io.BytesIO(data)
    with tifffile.TiffFile(copy) as file:
        for name, value in {"Orientation": 1, **tags}.items():
            if tag := file.pages.first.tags.get(name):
                tag.overwrite(value)
    if (pixels := opencv_decoder.decode_image(copy.getbuffer())) is None:
        raise build_corrupted_error()
    return pixels
