"""Decoding masks in every supported format, and reducing them to grid cells."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from scenewise.errors import ScenewiseError
from scenewise.imaging.view import View
from scenewise_trainer.augmentation.transforms import MaskedImage, generate_augmented_samples
from scenewise_trainer.datasets.masks import MaskReader, check_mask_aspect_ratio
from scenewise_trainer.recipe import AugmentationSettings
from tests.support import grids

CLASSES = ("ground", "sky", "water")
NUMBER_LEGEND = {"0": "sky", "1": "ground", "2": "water"}
COLOR_LEGEND = {"#000000": "sky", "#800000": "ground", "#00ff80": "water"}
PALETTE = np.array([(0, 0, 0), (128, 0, 0), (0, 255, 128)], np.uint8)
MASK = grids.generate_scene(3)[1]
EXPECTED_LABELS = grids.compute_cell_labels(MASK)


def make_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(palette, np.uint8).ravel().tolist())
    return image


def read_cell_labels(path, legend=NUMBER_LEGEND, view=None, grid_shape=(8, 12)):
    """Return the class name of each cell, or None where it has no class."""
    reader = MaskReader(legend, CLASSES, grid_shape, view or View())
    cells = reader.compute_cell_classes(reader.apply_view(reader.read(path).class_map))
    return np.array([*CLASSES, None])[cells]


@pytest.mark.parametrize(
    ("image", "legend"),
    [
        (Image.fromarray(MASK), NUMBER_LEGEND),
        (Image.fromarray(MASK).convert("RGB"), NUMBER_LEGEND),
        (Image.fromarray(MASK).convert("LA"), NUMBER_LEGEND),
        (Image.fromarray(MASK * 100), {"#000000": "sky", "#646464": "ground", "200": "water"}),
        (Image.fromarray(MASK * np.uint16(300)), {"0": "sky", "300": "ground", "600": "water"}),
        (make_palette_image(MASK, PALETTE), NUMBER_LEGEND),
        (make_palette_image(MASK, PALETTE), COLOR_LEGEND),
        (make_palette_image(MASK, [(0, 0, 0), (128, 128, 128), (255, 255, 255)]), NUMBER_LEGEND),
        # A PNG optimizer has reordered this palette.
        (make_palette_image(2 - MASK, [(2, 2, 2), (1, 1, 1), (0, 0, 0)]), NUMBER_LEGEND),
        (Image.fromarray(PALETTE[MASK]), COLOR_LEGEND),
        (Image.fromarray(PALETTE[MASK]).convert("RGBA"), COLOR_LEGEND),
    ],
)
def test_all_pixel_formats_give_the_same_cells(tmp_path, image, legend):
    image.save(tmp_path / "mask.png")
    assert (read_cell_labels(tmp_path / "mask.png", legend) == EXPECTED_LABELS).all()


def write_16_bit_png(path, samples, orientation):
    def pack_chunk(name, data):
        checksum = struct.pack(">I", zlib.crc32(name + data))
        return struct.pack(">I", len(data)) + name + data + checksum

    height, width, channel_count = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channel_count])
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    chunks = {b"IHDR": header, b"eXIf": exif.tobytes()[6:], b"IDAT": rows, b"IEND": b""}
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(pack_chunk, chunks, chunks.values())))


def write_16_bit_mask(path, samples, tiff_options):
    """Write a PNG if `tiff_options` is None. The samples are stored rotated, with a tag."""
    samples, channel_count = np.rot90(samples).astype(np.uint16), samples.shape[2]
    if tiff_options is None:
        return write_16_bit_png(path, samples, 6)
    is_planar = tiff_options.get("planarconfig") == "separate"
    tifffile.imwrite(
        path,
        samples.transpose(2, 0, 1) if is_planar else samples,
        photometric="rgb" if channel_count > 2 else "minisblack",
        extrasamples=["unassalpha"] * (channel_count != 3),
        extratags=[(ExifTags.Base.Orientation.value, "H", 1, 6)],
        **tiff_options,
    )


CONTAINER_OPTIONS = [
    None,  # PNG; the others are options for TIFF
    {},
    {"byteorder": ">", "compression": "zlib", "predictor": True},
    {"compression": "zlib", "predictor": True, "tile": (48, 48)},
    {"compression": "zlib", "planarconfig": "separate"},
]


@pytest.mark.parametrize("tiff_options", CONTAINER_OPTIONS, ids=str)
@pytest.mark.parametrize("channel_count", [2, 3, 4])
@pytest.mark.parametrize("numbers", [(0, 1, 2), (0, 300, 65535)])
def test_16_bit_channels_give_class_numbers(tmp_path, tiff_options, channel_count, numbers):
    samples = np.dstack([np.array(numbers)[MASK]] * channel_count)
    expected = EXPECTED_LABELS.astype(object)
    if channel_count != 3:
        samples[..., -1] = 255 * (MASK != 1)  # 255 is 0 in its high byte
        expected[expected == "ground"] = None
    write_16_bit_mask(tmp_path / "mask", samples, tiff_options)
    legend = dict(zip(map(str, numbers), NUMBER_LEGEND.values(), strict=True))
    assert (read_cell_labels(tmp_path / "mask", legend) == expected).all()


@pytest.mark.parametrize("tiff_options", CONTAINER_OPTIONS[:2], ids=str)
@pytest.mark.parametrize("scale", [1, 256, 257])
def test_8_bit_values_match_in_a_16_bit_mask(tmp_path, tiff_options, scale):
    for samples, legend in ((PALETTE[MASK], COLOR_LEGEND), (np.dstack([MASK] * 3), NUMBER_LEGEND)):
        write_16_bit_mask(tmp_path / "mask", samples.astype(int) * scale, tiff_options)
        assert (read_cell_labels(tmp_path / "mask", legend) == EXPECTED_LABELS).all()


def test_16_bit_lzw_tiff_from_opencv_keeps_its_alpha(tmp_path):
    cv2.imwrite(tmp_path / "mask.tif", np.dstack([MASK, MASK, MASK, MASK > 0]).astype(np.uint16))
    expected = np.where(EXPECTED_LABELS == "sky", None, EXPECTED_LABELS)
    assert (read_cell_labels(tmp_path / "mask.tif") == expected).all()


def test_unlisted_16_bit_number_does_not_match_by_its_high_byte(tmp_path):
    write_16_bit_mask(tmp_path / "mask", np.dstack([np.array([7, 257, 600])[MASK]] * 3), None)
    mask = MaskReader(NUMBER_LEGEND, CLASSES, (8, 12), View()).read(tmp_path / "mask")
    assert set(mask.unknown_value_counts) == {"7", "257", "600"}


@pytest.mark.parametrize("tiff_options", CONTAINER_OPTIONS, ids=str)
def test_truncated_16_bit_mask_is_rejected(tmp_path, tiff_options):
    write_16_bit_mask(path := tmp_path / "mask", np.dstack([MASK] * 3), tiff_options)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(ScenewiseError, match=r"/mask: .*PNG"):
        read_cell_labels(path)


@pytest.mark.parametrize("white_value", ["1", "255", "#ffffff"])
def test_white_in_a_1_bit_mask_matches_each_of_its_keys(tmp_path, white_value):
    Image.fromarray(MASK > 0).save(tmp_path / "mask.png")
    labels = read_cell_labels(tmp_path / "mask.png", {"0": "sky", white_value: "ground"})
    assert (labels == grids.compute_cell_labels(np.minimum(MASK, 1))).all()


@pytest.mark.parametrize(
    ("levels", "legend"),
    [
        ([255, 1, 0], NUMBER_LEGEND),
        ([2, 9, 1], NUMBER_LEGEND),
        ([255, 0], NUMBER_LEGEND),
        ([0, 255], NUMBER_LEGEND | {"255": "water"}),
        ([128], {"0": "sky", "128": "water"}),
    ],
)
def test_palette_optimized_mask_equals_its_grayscale_original(tmp_path, levels, legend):
    indices = MASK % len(levels)
    (gray_image := Image.fromarray(np.uint8(levels)[indices])).save(tmp_path / "gray.png")
    optimized_images = [make_palette_image(indices, [(level,) * 3 for level in levels])]
    if set(levels) == {0, 255}:
        optimized_images.append(gray_image.convert("1"))
    expected = read_cell_labels(tmp_path / "gray.png", legend)
    for image in optimized_images:
        image.save(tmp_path / "optimized.png")
        assert (read_cell_labels(tmp_path / "optimized.png", legend) == expected).all()


def test_gray_ramp_palette_is_read_by_index_even_if_only_dark_entries_are_used(tmp_path):
    make_palette_image(MASK, [(14 * index,) * 3 for index in range(19)]).save(tmp_path / "mask.png")
    legend = {str(number): "sky" for number in range(30)} | NUMBER_LEGEND
    del legend["28"]
    assert (read_cell_labels(tmp_path / "mask.png", legend) == EXPECTED_LABELS).all()


@pytest.mark.parametrize("image", [Image.fromarray(MASK), make_palette_image(MASK, PALETTE)])
def test_mask_is_rotated_by_its_exif_orientation(tmp_path, image):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
    image.rotate(180).save(tmp_path / "mask.png", exif=exif)
    assert (read_cell_labels(tmp_path / "mask.png") == EXPECTED_LABELS).all()


def test_transparent_and_unlisted_pixels_are_unlabelled(tmp_path):
    Image.fromarray(np.dstack([PALETTE[MASK], np.uint8(255) * (MASK > 0)])).save(tmp_path / "a.png")
    make_palette_image(MASK, PALETTE).save(tmp_path / "b.png", transparency=0)
    for path in tmp_path.iterdir():
        labels = read_cell_labels(path, {"#000000": "sky", "#800000": "ground"})
        assert set(labels.ravel()) == {"ground", None}
    # A transparent palette entry still has an index.
    assert (read_cell_labels(tmp_path / "b.png") == EXPECTED_LABELS).all()


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
def test_view_rotates_and_crops_a_mask_like_its_image(tmp_path, rotate):
    Image.fromarray(np.rot90(MASK, rotate // 90)).save(tmp_path / "mask.png")
    view = View(rotate, (0.25, 0.5, 1, 1))
    labels = read_cell_labels(tmp_path / "mask.png", view=view, grid_shape=(4, 9))
    assert (labels == EXPECTED_LABELS[4:, 3:]).all()


@pytest.mark.parametrize("any_heading", [False, True])
def test_augmentation_moves_the_mask_with_the_image(any_heading):
    mask = grids.generate_scene(1, 256, 256)[1] + 1
    original = MaskedImage(np.dstack([mask * np.uint8(80)] * 3), mask)
    settings, rng = AugmentationSettings(any_heading=any_heading), np.random.default_rng(0)
    for sample in generate_augmented_samples(original, settings, rng):
        gray = sample.pixels.mean(axis=2)
        class_levels = np.full(4, -99.0)  # far from every pixel, for a class that is absent
        for value in np.unique(sample.mask):
            class_levels[value] = np.median(gray[sample.mask == value])
        nearest_classes = np.abs(gray[..., None] - class_levels).argmin(axis=2)
        assert (nearest_classes == sample.mask).mean() > 0.85


def test_lossy_or_truncated_mask_is_rejected(tmp_path):
    Image.fromarray(MASK).save(jpeg_path := tmp_path / "mask.jpg")
    Image.fromarray(MASK).save(truncated_path := tmp_path / "mask.png")
    truncated_path.write_bytes(truncated_path.read_bytes()[:150])
    for path, cause in ((jpeg_path, "JPEG"), (truncated_path, "truncated")):
        with pytest.raises(ScenewiseError, match=f"{path.name}: .*{cause}.*PNG"):
            read_cell_labels(path)


def test_mask_may_differ_from_its_image_in_size_but_not_in_aspect_ratio(tmp_path):
    check_mask_aspect_ratio(tmp_path, np.zeros((113, 160)), 320, 227)
    with pytest.raises(ScenewiseError, match=r"320×220.*320×227.*CSV"):
        check_mask_aspect_ratio(tmp_path, np.zeros((220, 320)), 320, 227)
    with pytest.raises(ScenewiseError, match=r"227×320.*320×227.*EXIF"):
        check_mask_aspect_ratio(tmp_path, np.zeros((320, 227)), 320, 227)
