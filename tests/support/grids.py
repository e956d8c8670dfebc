"""Synthetic images with masks: sky over ground, and a lake at a random position."""

import cv2
import numpy as np

LEGEND = "value,label\n0,sky\n1,ground\n2,water\n"
CLASS_COLORS = np.array([(230, 190, 150), (60, 150, 90), (140, 60, 20)])  # BGR
CLASS_NOISE_STD = np.array([2, 25, 8])


def generate_scene(seed, width=192, height=128):
    """Return a (height, width, 3) BGR image, and its (height, width) mask of LEGEND values."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((height, width)) / [[[height]], [[width]]]
    mask = (rows > rng.uniform(0.2, 0.45) + rng.uniform(-0.1, 0.1) * columns).astype(np.uint8)
    center, radius = rng.uniform((0.65, 0.15), (0.85, 0.85)), rng.uniform(0.18, 0.28)
    mask[np.hypot(rows - center[0], columns - center[1]) < radius] = 2
    noise = CLASS_NOISE_STD[mask, None] * rng.standard_normal((height, width, 1))
    return np.clip(CLASS_COLORS[mask] * rng.uniform(0.85, 1.1) + noise, 0, 255).astype(
        np.uint8
    ), mask


def write_mask_dataset(directory, seeds=range(20)):
    """Write an image and a mask for each seed, with legend.csv. Return the path of pairs.csv.

    Every two consecutive seeds form a group.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        for name, pixels in zip(("picture", "mask"), generate_scene(seed), strict=True):
            cv2.imwrite(str(directory / f"{name}{seed}.png"), pixels)
    rows = (f"picture{seed}.png,mask{seed}.png,drive{seed // 2}\n" for seed in seeds)
    (directory / "pairs.csv").write_text("file,mask,group\n" + "".join(rows))
    (directory / "legend.csv").write_text(LEGEND)
    return directory / "pairs.csv"


def compute_cell_labels(mask, shape=(8, 12)):
    """Return the majority label of each cell of a grid with `shape` rows and columns.

    A cell in which no class covers more than half of the pixels is None.
    """
    labels = np.full(shape, None, object)
    for row, band in enumerate(np.array_split(mask, shape[0])):
        for column, cell in enumerate(np.array_split(band, shape[1], axis=1)):
            counts = np.bincount(cell.ravel())
            if 2 * counts.max() > cell.size:
                labels[row, column] = ("sky", "ground", "water")[counts.argmax()]
    return labels
