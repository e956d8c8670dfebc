"""Raw frames with chosen strides, and valid images that resemble a stride mismatch."""

import cv2
import numpy as np

from scenewise.sources.command import RawFrameLayout

BYTES_PER_PIXEL = {"gray": 1, "i420": 1, "nv12": 1, "yuyv": 2, "bgr": 3, "bgra": 4}
PADDING_FILLS = ("zeros", "grey", "edge", "noise")


def encode_raw_frame(bgr, format, padding=0, fill="zeros"):
    """Return the bytes of `bgr` in `format`, with `padding` bytes of `fill` after each row."""
    height, width = bgr.shape[:2]
    if format in ("i420", "nv12"):
        yuv = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
        chroma = yuv[height:].reshape(2, height // 2, width // 2)
        planes = [(yuv[:height], padding)]
        if format == "i420":
            planes += [(plane, padding // 2) for plane in chroma]
        else:
            planes += [(chroma.transpose(1, 2, 0).reshape(-1, width), padding)]
    else:
        codes = {
            "gray": cv2.COLOR_BGR2GRAY,
            "yuyv": cv2.COLOR_BGR2YUV_YUYV,
            "bgra": cv2.COLOR_BGR2BGRA,
        }
        pixels = cv2.cvtColor(bgr, codes[format]) if format in codes else bgr
        planes = [(pixels.reshape(height, -1), padding)]
    return b"".join(_pad_rows(rows, byte_count, fill).tobytes() for rows, byte_count in planes)


def _pad_rows(rows, byte_count, fill):
    padded = np.pad(rows, ((0, 0), (0, byte_count)), "edge")
    if byte_count and fill != "edge":
        noise = np.random.default_rng(0).integers(0, 256, (len(rows), byte_count))
        padded[:, -byte_count:] = {"zeros": 0, "grey": 128, "noise": noise}[fill]
    return padded


def draw_diagonal_texture(rng, width, height):
    """Return a BGR image of slanted stripes, waves or grain. Half have an integer slope."""
    y, x = np.mgrid[:height, :width].astype(np.float32)
    slope = rng.choice([-8, -4, -2, -1, 1, 2, 3, 4, 16]) if rng.random() < 0.5 else rng.normal(0, 3)
    phase = (x + slope * y) / rng.choice([4, 8, 16, 32, rng.uniform(3, 80)])
    variant = rng.integers(4)
    if variant == 0:
        intensity = np.floor(phase * 2) % 2
    elif variant == 1:
        intensity = np.sin(2 * np.pi * phase) / 2 + 0.5
    else:
        grain = rng.random(4096)
        intensity = np.interp(phase * 4, np.arange(4096), grain, period=4096)
        if variant == 3:  # on a plain background, so that the image's edges give no evidence
            intensity *= np.hypot(x / width - 0.5, y / height - 0.5) < 0.45
    dark, light = rng.uniform(0, 100, 3), rng.uniform(140, 255, 3)
    noise = rng.standard_normal((height, width, 1), np.float32) * rng.choice([0, 2, 8])
    return (dark + intensity[..., None] * (light - dark) + noise).clip(0, 255).astype(np.uint8)


def apply_stride_like_distortion(rng, bgr):
    """Return `bgr` with a random distortion that makes adjacent rows correlate poorly."""
    height, width = bgr.shape[:2]
    variant, distorted = rng.integers(5), bgr.copy()
    if variant == 0:  # slanted
        slant = np.array([[1, rng.choice([-4, -1, 1, 2, 3.3]), 0], [0, 1, 0]])
        distorted = cv2.warpAffine(bgr, slant, (width, height), borderMode=cv2.BORDER_REFLECT)
    elif variant == 1:  # blurred by a diagonal motion
        distorted = cv2.filter2D(bgr, -1, np.eye(size := rng.integers(5, 30)) / size)
    elif variant == 2:  # interlaced, in a fast turn
        distorted[1::2] = np.roll(bgr[1::2], rng.integers(2, 30), axis=1)
    elif variant == 3:  # a stereo pair, side by side
        distorted = np.hstack([bgr[:, : width // 2], bgr[:, 6 : width // 2 + 6]])
    else:  # a Bayer mosaic
        y, x = np.mgrid[:height, :width]
        distorted = bgr[y, x, y % 2 + x % 2][..., None].repeat(3, axis=2)
    return distorted


def simulate_raw_read(
    bgr, format, padding=0, fill="zeros", *, width=None, stride=None, frame_index=0
):
    """Return (frame, declared stride) for frame `frame_index` of a camera that repeats `bgr`.

    The camera writes `padding` bytes after each row. The user declares `width` and `stride`.
    """
    width = width or bgr.shape[1]
    layout = RawFrameLayout(width, len(bgr), format, stride or width * BYTES_PER_PIXEL[format])
    buffer, stream = (
        layout.allocate_buffer(),
        np.frombuffer(encode_raw_frame(bgr, format, padding, fill), np.uint8),
    )
    buffer.reshape(-1)[:] = np.resize(np.roll(stream, -frame_index * buffer.size), buffer.size)
    return layout.to_frame(buffer), layout.stride
