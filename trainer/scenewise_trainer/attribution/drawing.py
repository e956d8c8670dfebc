"""Draws contributions as heatmaps over an image, and renders the figure that `explain` writes."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.common.atomic_write import FileType
from scenewise.imaging.color_conversion import ROTATE_CODES, convert_to_bgr
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import crop_to_aspect
from scenewise.imaging.view import View

# BGR orange and blue, which most color-blind readers can distinguish.
POSITIVE_COLOR, NEGATIVE_COLOR = (0, 110, 255), (255, 120, 0)
_PNG_SOFTWARE = "scenewise explain"
_PANEL_SIZE = 640  # pixels on the longer side
_BLUR_SIGMA = 1.2  # in map cells; the layers' cells vary in size, and their edges are artifacts


def _is_explanation(path: Path) -> bool:
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_PNG_SOFTWARE}".encode() in file.read(256)


EXPLANATION_FILE_TYPE = FileType("an image from `scenewise explain`", _is_explanation)


def draw_heatmaps(pixels: NDArray, maps: NDArray) -> list[NDArray]:
    """Return one BGR image per map: the BGR `pixels` in grayscale, tinted by that map.

    `maps` has shape (count, rows, columns). All share one scale, set by the largest magnitude.
    """
    size = pixels.shape[1::-1]
    blurred = [cv2.GaussianBlur(values, (0, 0), _BLUR_SIGMA) for values in maps.astype(np.float32)]
    max_magnitude = np.abs(blurred).max() or 1
    background = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[..., None] * 0.8 + 25
    heatmaps = []
    for values in blurred:
        scaled = cv2.resize(values / max_magnitude, size, interpolation=cv2.INTER_LINEAR)[..., None]
        opacity = 0.8 * np.abs(scaled)
        colors = np.where(scaled > 0, POSITIVE_COLOR, NEGATIVE_COLOR)
        heatmaps.append((background * (1 - opacity) + colors * opacity).astype(np.uint8))
    return heatmaps


def render_figure(panels: Sequence[NDArray], captions: Sequence[tuple[str, str]]) -> bytes:
    """Return a PNG of the BGR `panels` side by side, each with its (title, subtitle)."""
    from matplotlib.figure import Figure

    aspects = np.clip([panel.shape[1] / panel.shape[0] for panel in panels], 0.9, 2.5)
    figure = Figure((3.6 * aspects.sum() + 0.4, 4.6), layout="constrained")
    all_axes = figure.subplots(1, len(panels), width_ratios=aspects)
    for axes, panel, (title, subtitle) in zip(all_axes, panels, captions, strict=True):
        axes.imshow(panel[..., ::-1])
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_title(title, parse_math=False)
        axes.set_xlabel(subtitle, parse_math=False)
    figure.supxlabel("Orange raises the class's score, and blue lowers it.", fontsize="medium")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the command also prints the class names
        figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": _PNG_SOFTWARE})
    return png.getvalue()


def draw_view(
    frame: Frame, view: View, max_aspect: float, long_side: int = _PANEL_SIZE
) -> tuple[NDArray, NDArray]:
    """Return the upright frame, dimmed outside the model's region of interest, and that region.

    Both are BGR, with `long_side` pixels on the longer side.
    """
    pixels = convert_to_bgr(frame)
    if view.rotate:
        pixels = cv2.rotate(pixels, ROTATE_CODES[view.rotate])
    height, width = pixels.shape[:2]
    region = crop_to_aspect(view.region, width, height, max_aspect)
    resized = _resize_long_side(pixels, long_side)
    dimmed, inside = resized // 3, _get_region_slices(resized, region)
    dimmed[inside] = resized[inside]
    return dimmed, _resize_long_side(pixels[_get_region_slices(pixels, region)], long_side)


def _get_region_slices(pixels: NDArray, region: Sequence[float]) -> tuple[slice, slice]:
    """Return the rows and columns of `region`, which is (left, top, right, bottom) in fractions."""
    (left, top), (right, bottom) = np.reshape(region, (2, 2)) * pixels.shape[1::-1]
    return slice(int(top), int(np.ceil(bottom))), slice(int(left), int(np.ceil(right)))


def _resize_long_side(pixels: NDArray, long_side: int) -> NDArray:
    scale = long_side / max(pixels.shape[:2])
    size = [max(round(length * scale), 1) for length in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
