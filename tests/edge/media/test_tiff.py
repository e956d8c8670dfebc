import contextlib
import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from scenewise.errors import BadFrame
from scenewise.media.images.reader import read_image
from scenewise_trainer.datasets.synthetic import draw_landscape

RGB = draw_landscape("field", 0, 100, 70)[..., ::-1]
GRAY, MID_GRAY = RGB[..., 1], np.full(RGB.shape[:2], 128, np.uint8)
RGBA, GRAY_ALPHA = np.dstack([RGB, MID_GRAY]), np.dstack([GRAY, MID_GRAY])
BAND_VARIANTS = {
    "rgb": (RGB, {"photometric": "rgb"}),
    "rgb marked as gray": (RGB, {"photometric": "minisblack"}),
    "alpha": (RGBA, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
    "infrared": (RGBA, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
    "gray, alpha": (GRAY_ALPHA, {"photometric": 1, "extrasamples": ["unassalpha"]}),
}
LAYOUTS = [
    {},
    {"tile": (32, 48)},
    {"tile": (32, 48), "compression": "zlib"},
    {"rowsperstrip": 16, "compression": "zlib", "predictor": True},
    {"bigtiff": True, "byteorder": ">"},
    {"bigtiff": True, "byteorder": ">", "compression": "zlib"},
]


@pytest.fixture
def round_trip(tmp_path):
    """A function that writes a TIFF, overwrites its `tags`, and returns it decoded as RGB."""

    def round_trip(pixels, tags=(), **options):
        path = tmp_path / "a.tif"
        tifffile.imwrite(path, pixels, **options)
        with tifffile.TiffFile(path, mode="r+") as file:
            for name in tags:
                file.pages.first.tags[name].overwrite(tags[name])
        return read_image(path).pixels[..., ::-1]

    return round_trip


def scale_to_bit_depth(pixels, bit_depth):
    return pixels if bit_depth == 8 else pixels.astype(np.uint16) * 257


@pytest.mark.parametrize("bit_depth", [8, 16])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("bands", BAND_VARIANTS)
def test_every_layout_gives_same_pixels(round_trip, bands, planes, bit_depth, capfd):
    pixels, options = BAND_VARIANTS[bands]
    expected = np.dstack([GRAY] * 3) if bands == "gray, alpha" else RGB
    pixels = scale_to_bit_depth(pixels, bit_depth)
    stored = np.moveaxis(pixels, 2, 0) if planes == "separate" else pixels
    for layout in LAYOUTS:
        actual = round_trip(stored, planarconfig=planes, **options, **layout)
        np.testing.assert_array_equal(actual, expected, str(layout))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("bit_depth", [8, 16])
def test_first_page_is_read_with_either_polarity(round_trip, bit_depth):
    pages = scale_to_bit_depth(np.stack([GRAY, MID_GRAY]), bit_depth)
    np.testing.assert_array_equal(round_trip(pages, photometric="minisblack")[..., 0], GRAY)
    np.testing.assert_array_equal(round_trip(~pages, photometric="miniswhite")[..., 0], GRAY)


def test_orientation_applies_to_whole_tiled_image(round_trip):
    orientation = 274, "H", 1, 6  # rotate 90° clockwise
    actual = round_trip(np.rot90(RGB), tile=(32, 32), compression="zlib", extratags=[orientation])
    np.testing.assert_array_equal(actual, RGB)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("P", "tiff_lzw"), ("1", "group4"), ("CMYK", "packbits"), ("YCbCr", "jpeg"), ("RGB", "jpeg")],
)
def test_other_color_modes_and_codecs_match_pillow(tmp_path, mode, compression):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.tif", compression=compression)
    with Image.open(tmp_path / "a.tif") as image:
        expected = np.array(image.convert("RGB"))[..., ::-1]
    assert cv2.absdiff(read_image(tmp_path / "a.tif").pixels, expected).mean() < 1


@pytest.mark.parametrize(
    ("pixels", "options", "content"),
    [
        (np.dstack([GRAY] * 5), {"photometric": 1, "planarconfig": "contig"}, "5 bands"),
        (np.stack([GRAY] * 4), {"photometric": 1, "planarconfig": "separate"}, "4 bands"),
        (GRAY.astype(np.float16), {}, "float16 samples"),
        (GRAY.astype(np.int16), {}, "int16 samples"),
        (GRAY.astype(np.uint32), {}, "uint32 samples"),
        (scale_to_bit_depth(RGBA, 16), {"photometric": "separated"}, "16-bit CMYK"),
        (GRAY, {"tags": {"PhotometricInterpretation": 32803}}, "8-bit raw sensor"),
        (GRAY, {"tags": {"Compression": 34712}}, "JPEG2000 compression"),
        (GRAY, {"compression": "lzma"}, "LZMA compression"),
        (GRAY, {"tags": {"StripByteCounts": 0}}, "empty tiles"),
    ],
)
def test_unsupported_tiff_error_names_content(round_trip, pixels, options, content):
    with pytest.raises(BadFrame, match=f" {content}.*Save"):
        round_trip(pixels, **options)


def test_excessive_size_is_rejected(round_trip):
    with pytest.raises(BadFrame, match="30000×30000"):
        round_trip(GRAY, {"ImageWidth": 30_000, "ImageLength": 30_000})


@pytest.mark.parametrize("short_index", [0, 1, -1])
@pytest.mark.parametrize(
    ("segment_type", "layout"), [("Tile", {"tile": (32, 48)}), ("Strip", {"rowsperstrip": 16})]
)
def test_incomplete_tile_or_strip_is_rejected(round_trip, segment_type, layout, short_index):
    tifffile.imwrite(buffer := io.BytesIO(), RGB, **layout)
    buffer.seek(0)
    with tifffile.TiffFile(buffer) as file:
        byte_counts = list(file.pages.first.databytecounts)
    byte_counts[short_index] = 30
    if segment_type == "Strip" and short_index == -1:
        byte_counts[0] -= 3  # otherwise the strips are contiguous, and their sizes ignored
    with pytest.raises(BadFrame, match="truncated"):
        round_trip(RGB, {f"{segment_type}ByteCounts": byte_counts}, **layout)


@pytest.mark.slow
def test_corrupted_planar_tiff_is_decoded_or_raises_bad_frame(tmp_path):
    rng, file, path = np.random.default_rng(0), io.BytesIO(), tmp_path / "a.tif"
    planes = scale_to_bit_depth(np.moveaxis(RGB, 2, 0), 16)
    tifffile.imwrite(file, planes, photometric="rgb", planarconfig="separate", tile=(32, 32))
    path.write_bytes(file.getvalue()[:-100])
    with pytest.raises(BadFrame, match="truncated"):
        read_image(path)
    for _ in range(200):
        data = np.frombuffer(file.getvalue(), np.uint8).copy()
        data[rng.integers(4, 400, 2)] = rng.integers(256, size=2)
        path.write_bytes(data)
        with contextlib.suppress(BadFrame):
            assert read_image(path).pixels.shape[2] == 3
