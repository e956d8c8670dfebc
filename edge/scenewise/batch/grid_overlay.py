"""Draws a grid model's cell labels, and their legend, over an image."""

import colorsys
from collections.abc import Mapping, Sequence
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.common.sanitization import escape_unprintable

Color = tuple[int, int, int]  # blue, green, red

_OPACITY = 0.45
_FIXED_COLORS = "0072b2 e69f00 009e73 cc79a7 56b4e9 d55e00 f0e442 7b3fc4 ffffff 8c564b".split()
_HUE_STEP = 0.618  # the golden ratio's fraction of the hue circle keeps all hues apart


def build_palette(classes: Sequence[str]) -> dict[str, Color]:
    """Return a distinct BGR color for each class.

    The first seven are Okabe and Ito's palette, which color-blind people can distinguish.
    """
    palette = {}
    for index, name in enumerate(classes):
        if index < len(_FIXED_COLORS):
            red, green, blue = bytes.fromhex(_FIXED_COLORS[index])
        else:
            rgb = colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 1 - index % 2 / 2, 255)
            red, green, blue = map(round, rgb)
        palette[name] = blue, green, red
    return palette


def draw_grid(
    image: NDArray[np.uint8], labels: Sequence[Sequence[str | None]], palette: Mapping[str, Color]
) -> None:
    """Tint and outline each labelled cell, in place.

    `image` is BGR with shape (height, width, 3). `labels[row][column]` covers all of it.
    """
    height, width = image.shape[:2]
    y_edges = np.linspace(0, height, len(labels) + 1).round().astype(int)
    x_edges = np.linspace(0, width, len(labels[0]) + 1).round().astype(int)
    overlay = image.copy()
    for row, (top, bottom) in zip(labels, pairwise(y_edges), strict=True):
        for label, (left, right) in zip(row, pairwise(x_edges), strict=True):
            if label is not None:
                corners = (left, top), (right - 1, bottom - 1)
                cv2.rectangle(overlay, *corners, palette[label], cv2.FILLED)
                cv2.rectangle(image, *corners, palette[label])
    image[:] = cv2.addWeighted(image, 1 - _OPACITY, overlay, _OPACITY, 0)


def draw_legend(image: NDArray[np.uint8], palette: Mapping[str, Color]) -> None:
    """Draw each class name beside its color, in place, in darkened rows from the bottom up.

    Classes that do not fit in the bottom third of `image` are omitted.
    """
    height, width = image.shape[:2]
    font, row_height = cv2.FONT_HERSHEY_SIMPLEX, max(width // 36, 12)
    scale, margin = row_height / 40, row_height // 5
    left, bottom = width, height + row_height  # so that the first entry starts a new row
    for name, color in palette.items():
        text = escape_unprintable(name)
        entry_width = 2 * row_height + cv2.getTextSize(text, font, scale, 1)[0][0]
        if left + entry_width > width:
            left, bottom = row_height // 2, bottom - row_height
            if bottom - row_height < height * 2 // 3:
                return
            image[bottom - row_height : bottom] //= 4
        top = bottom - row_height
        image[top + margin : bottom - margin, left : left + row_height - 2 * margin] = color
        origin = left + row_height, bottom - row_height // 4
        cv2.putText(image, text, origin, font, scale, (255, 255, 255), 1, cv2.LINE_AA)
        left += entry_width
