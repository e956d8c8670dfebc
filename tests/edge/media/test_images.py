import contextlib
import io
import os
import struct

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from scenewise.errors import BadFrame
from scenewise.media.file_discovery import IMAGE_SUFFIXES, find_media, format_path
from scenewise.media.images import reader
from scenewise.media.images.reader import decode_jpeg, read_image
from scenewise_trainer.datasets.synthetic import draw_landscape

SCENE = draw_landscape("field", 0, 96, 64)
WRITABLE_SUFFIXES = ".avif .bmp .jp2 .jpg .pgm .png .ppm .tif .webp".split()


def encode_with_pillow(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encode_image(suffix, pixels=SCENE):
    if suffix == ".avif":
        return encode_with_pillow(Image.fromarray(pixels[..., ::-1]), "avif", speed=10)
    return cv2.imencode(suffix, pixels[..., 1] if suffix == ".pgm" else pixels)[1].tobytes()


def read_pixels(tmp_path, data):
    """Write `data` to a file without a suffix, and return the pixels from `read_image`."""
    (tmp_path / "image").write_bytes(data)
    return read_image(tmp_path / "image").pixels


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_every_listed_format_is_decoded(tmp_path, suffix):
    assert suffix in IMAGE_SUFFIXES
    pixels = read_pixels(tmp_path, encode_image(suffix))
    assert cv2.absdiff(pixels[..., 1], SCENE[..., 1]).mean() < 5


def test_real_formats_match_pillow(real_data_directory):
    paths = sorted((real_data_directory / "formats").iterdir())
    assert len(paths) > 20
    for path in paths:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):
            upright = Image.fromarray((np.array(upright) >> 8).astype(np.uint8))
        expected = np.array(upright.convert("RGB"))[..., ::-1]
        assert cv2.absdiff(read_image(path).pixels, expected).mean() < 2, path.name


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_high_bit_depth_is_scaled_to_full_range(tmp_path, bits):
    samples = SCENE.astype(np.uint16) << (bits - 8)
    np.testing.assert_array_equal(read_pixels(tmp_path, encode_image(".png", samples)), SCENE)


def test_hot_pixel_does_not_change_other_pixels(tmp_path):
    samples = SCENE.astype(np.uint16) << 4
    samples[0, 0] = 4200
    actual = read_pixels(tmp_path, encode_image(".png", samples))
    np.testing.assert_array_equal(actual[1:], SCENE[1:])


def test_thermal_image_is_stretched_to_full_range(tmp_path):
    gray = cv2.equalizeHist(SCENE[..., 1].copy())
    pixels = read_pixels(tmp_path, encode_image(".tif", 28_800 + 4 * gray.astype(np.uint16)))
    assert cv2.absdiff(pixels, np.dstack([gray] * 3)).mean() < 4


@pytest.mark.parametrize("format", ["avif", "jpeg", "png", "tiff", "webp"])
def test_every_orientation_is_read_upright(tmp_path, format):
    names = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_90 TRANSVERSE ROTATE_270"
    scene, exif = SCENE.copy(), Image.Exif()
    scene[:32, :48] = 255
    for orientation, name in enumerate(names.split(), 2):
        stored = Image.fromarray(scene[..., ::-1]).transpose(Image.Transpose[name])
        exif[ExifTags.Base.Orientation] = orientation
        data = encode_with_pillow(stored, format, exif=exif.tobytes(), speed=10)
        assert cv2.absdiff(read_pixels(tmp_path, data), scene).mean() < 8, orientation


@pytest.mark.parametrize("format", ["avif", "png", "tiff", "webp"])
def test_alpha_and_later_frames_are_dropped(tmp_path, format):
    image = Image.fromarray(SCENE[..., ::-1])
    options = {"save_all": True, "append_images": [image.rotate(180)]}
    animated = encode_with_pillow(image, format, speed=10, **options)
    image.putalpha(128)
    for data in (animated, encode_with_pillow(image, format, speed=10)):
        assert cv2.absdiff(read_pixels(tmp_path, data), SCENE).mean() < 8


def replace_jpeg_header(header):
    return encode_image(".jpg").replace(b"\xff\xc0\x00\x11\x08", header, 1)


UNSUPPORTED_FILES = {
    "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99),
    "JPEG XL": b"\xff\x0a" + bytes(99),
    "floating-point": encode_image(".hdr", SCENE.astype(np.float32)),
    "CMYK": encode_with_pillow(Image.new("CMYK", (64, 64)), "jpeg2000"),
    "signed 8-bit": encode_with_pillow(Image.new("L", (64, 64)), "jpeg2000", signed=True),
    "12-bit JPEG": replace_jpeg_header(b"\xff\xc1\x00\x11\x0c"),
    "lossless JPEG": replace_jpeg_header(b"\xff\xc3\x00\x11\x10"),
    "hierarchical JPEG": replace_jpeg_header(b"\xff\xc5\x00\x11\x08"),
    "JPEG-LS": replace_jpeg_header(b"\xff\xf7\x00\x11\x08"),
}


@pytest.mark.parametrize("content", UNSUPPORTED_FILES)
def test_unsupported_format_is_named_and_not_reported_as_corrupted(tmp_path, content):
    with pytest.raises(BadFrame, match=f"{content}.*(Convert|Save)") as raised:
        read_pixels(tmp_path, UNSUPPORTED_FILES[content])
    assert "corrupted" not in str(raised.value)


def test_floating_point_samples_are_rejected(tmp_path):
    with pytest.raises(BadFrame, match=r"float32.*8 or 16"):
        read_pixels(tmp_path, encode_image(".tif", SCENE.astype(np.float32)))


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_truncated_image_is_rejected(tmp_path, suffix):
    intact = encode_image(suffix)
    for length in (0, 1, 2, 9, 30, len(intact) // 2):
        with pytest.raises(BadFrame, match="corrupted"):
            read_pixels(tmp_path, intact[:length])


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_corrupted_image_is_decoded_or_raises_bad_frame(tmp_path, suffix):
    rng, intact = np.random.default_rng(0), encode_image(suffix)
    for _ in range(60):
        data = np.frombuffer(intact, np.uint8).copy()
        data[rng.integers(-150, 200, 3)] = rng.integers(256, size=3)
        with contextlib.suppress(BadFrame):
            assert read_pixels(tmp_path, data.tobytes()).shape[2] == 3


def test_excessive_size_is_rejected_before_decoding(tmp_path):
    data = bytearray(encode_image(".png"))
    data[16:24] = struct.pack(">II", 30_000, 30_000)
    with pytest.raises(BadFrame, match="30000×30000"):
        read_pixels(tmp_path, data)


def test_non_regular_file_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    for name in ("pipe.jpg", "missing.jpg", "."):
        with pytest.raises(BadFrame):
            read_image(tmp_path / name)


@pytest.mark.parametrize(
    "size", [(640, 480), (1280, 720), pytest.param((4000, 3000), marks=pytest.mark.slow)]
)
def test_jpeg_from_file_and_from_memory_match_imread(tmp_path, size):
    data = encode_image(".jpg", cv2.resize(SCENE, size))
    from_file = read_pixels(tmp_path, data)
    expected = cv2.imread(str(tmp_path / "image"))
    assert np.array_equal(from_file, expected)
    assert np.array_equal(decode_jpeg(memoryview(data)).pixels, expected)


def test_jpeg_file_over_max_pixels_is_decoded_at_quarter_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_PIXELS", 96 * 64 // 4)
    assert read_pixels(tmp_path, encode_image(".jpg")).shape == (16, 24, 3)
    with pytest.raises(BadFrame, match="97×64"):
        read_pixels(tmp_path, encode_image(".jpg", cv2.resize(SCENE, (97, 64))))


def test_find_media_skips_system_files_and_symlink_cycles(tmp_path):
    expected = ["a/frame2.JPG", "a/frame10.jpeg", os.fsdecode(b"a/g\xe9.png"), "a/sub/x.MP4"]
    ignored = "a/.DS_Store a/._x.jpg a/Thumbs.db a/__MACOSX/x.jpg a/notes.txt b/y.jpg".split()
    for name in expected + ignored:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/sub/loop").symlink_to(tmp_path / "a")
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert find_media(tmp_path / "a") == [tmp_path / name for name in expected]


def test_format_path_returns_normalized_unicode():
    assert format_path("co\u0302te") == "côte"
    assert format_path(os.fsdecode(b"c\xf4te")) == r"c\xf4te"


@pytest.mark.parametrize("white", [3, 63, 255, 510])
@pytest.mark.parametrize("magic_number", [2, 3, 5, 6])
def test_netpbm_is_scaled_by_its_maximum_value(tmp_path, magic_number, white):
    values = np.repeat([0, white // 3, white], 3 if magic_number in (3, 6) else 1)
    body = values.astype(">u2" if white > 255 else "u1").tobytes()
    if magic_number < 4:
        body = b"".join(b"%d " % value for value in values)
    pixels = read_pixels(tmp_path, b"P%d\n# 7 cameras\n3 1\n%d\n" % (magic_number, white) + body)
    assert pixels[0, :, 1].tolist() == [0, 85, 255]
