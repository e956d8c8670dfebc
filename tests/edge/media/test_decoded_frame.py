"""The colors, pixel aspect and orientation of video frames, at full size and after resizing."""

import cv2
import numpy as np
import pytest

from scenewise.imaging.bit_depth import convert_to_8_bits
from scenewise.imaging.color_conversion import convert_to_bgr
from scenewise.imaging.despeckle import despeckle_frame
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from tests.support.videos import read_all_frames, run_ffmpeg, write_display_matrix

VIEWS = [View(), View(90, (0.1, 0.25, 0.73, 1))]
SCENE = cv2.resize(np.random.default_rng(0).integers(20, 236, (5, 7, 3), np.uint8), (210, 150))
SPECKLED = np.where(np.random.default_rng(0).random((150, 210, 1)) < 0.05, np.uint8(0), SCENE)
THERMAL = 29_000 + 4 * SCENE[:, :, 0].astype(np.uint16)
COLOR_SPACES = [
    ("yuv420p", "bt470bg", "tv"),
    ("yuv420p", "bt709", "tv"),
    ("yuv422p", "bt709", "pc"),
    ("yuv444p", "bt470bg", "pc"),
    ("yuv420p10le", "bt2020nc", "tv"),
]
ODD_SIZED = dict.fromkeys(("yuv420p", "yuv411p", "bgr0"), SCENE[:149, :207])
ODD_SIZED["gray"] = SCENE[:149, :207, [1, 1, 1]]


def write_videos(directory):
    """Encode every single-frame video of this module, in one ffmpeg process."""
    videos = {
        "thermal.mkv": (THERMAL, "-c:v ffv1 -pix_fmt gray16le"),
        "anamorphic.mp4": (SCENE, "-vf scale=iw/2:ih,setsar=2 -pix_fmt yuv444p -c:v libx264 -qp 0"),
        "clean.mkv": (SCENE, "-c:v ffv1 -pix_fmt yuv420p"),
        "speckled.mkv": (SPECKLED, "-c:v ffv1 -pix_fmt yuv420p"),
    }
    for format, pixels in ODD_SIZED.items():
        videos[f"{format}.mkv"] = pixels, f"-c:v ffv1 -pix_fmt {format}"
    for format, matrix, color_range in COLOR_SPACES:
        scale = f"scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={color_range}"
        tags = f"-colorspace {matrix} -color_range {color_range}"
        options = f"-vf {scale} -pix_fmt {format} {tags} -c:v libx264 -qp 0"
        videos[f"{format}-{matrix}-{color_range}.mkv"] = SCENE, options
    inputs, outputs = [], []
    for index, (name, (pixels, options)) in enumerate(videos.items()):
        cv2.imwrite(str(directory / f"{index}.png"), pixels)
        inputs += ["-i", directory / f"{index}.png"]
        outputs += ["-map", str(index), *options.split(), directory / name]
    run_ffmpeg(*inputs, *outputs)


@pytest.fixture(scope="module")
def videos(build_shared):
    return build_shared("single-frame-videos", write_videos)


def read_only_frame(path):
    ((_, frame),), _ = read_all_frames(path)
    return frame


def assert_frame_matches(frame, expected, tolerance=2.5):
    assert (frame.height, frame.width) == expected.shape[:2]
    assert cv2.absdiff(convert_to_bgr(frame), expected).mean() < tolerance
    for view in VIEWS:
        actual, reference = (resize_frame(f, view, 32, 1.2) for f in (frame, Frame(expected)))
        assert abs(actual - reference).mean() < tolerance


@pytest.mark.parametrize("name", ["-".join(color_space) for color_space in COLOR_SPACES])
def test_color_space_metadata_is_applied(videos, name):
    frame = read_only_frame(videos / f"{name}.mkv")
    assert_frame_matches(frame, SCENE)
    assert frame.planes


@pytest.mark.parametrize("format", ODD_SIZED)
def test_odd_size_is_decoded_in_every_pixel_format(videos, format):
    assert_frame_matches(read_only_frame(videos / f"{format}.mkv"), ODD_SIZED[format], 3.5)


def test_thermal_video_is_converted_like_16_bit_images(videos):
    expected = cv2.merge([convert_to_8_bits(THERMAL)] * 3)
    assert_frame_matches(read_only_frame(videos / "thermal.mkv"), expected, 0.01)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirror", [False, True])
def test_pixel_aspect_is_applied_in_every_orientation(videos, tmp_path, degrees, mirror):
    path = write_display_matrix(videos / "anamorphic.mp4", tmp_path / "a.mp4", degrees, mirror)
    expected = np.rot90(SCENE[:, ::-1] if mirror else SCENE, -degrees // 90).copy()
    assert_frame_matches(read_only_frame(path), expected)


def test_speckles_are_detected_in_luma_plane(videos):
    clean = read_only_frame(videos / "clean.mkv")
    assert despeckle_frame(clean) is clean
    filtered = despeckle_frame(read_only_frame(videos / "speckled.mkv"))
    actual, expected = (resize_frame(frame, View(), 128) for frame in (filtered, clean))
    assert abs(actual - expected).mean() < 4
