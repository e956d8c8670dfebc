"""The data of `make demo`: synthetic landscapes by day and at dusk, their masks, and a flight."""

from itertools import product
from pathlib import Path

import cv2
from numpy.typing import NDArray

from scenewise_trainer.datasets import synthetic

WIDTH, HEIGHT, FPS = 384, 256, 25
BGR_GAIN_BY_LIGHT = {"day": (1, 1, 1), "dusk": (0.4, 0.45, 0.7)}
IMAGES_PER_SCENE_AND_LIGHT = 20
FLIGHT_SEGMENTS = [(scene, "day") for scene in synthetic.CLASSES] + [("coast", "dusk")]
FRAMES_PER_SEGMENT = 2 * FPS


def write_demo_data(directory: Path) -> None:
    """Write images and masks, the CSV files that label them, and flight.avi.

    scene.csv, light.csv and terrain.csv list the same images. The flight shows other ones.
    """
    directory.mkdir(parents=True, exist_ok=True)
    columns = {"scene": "label", "light": "label", "terrain": "mask"}
    tables = {name: [f"file,{column},group"] for name, column in columns.items()}
    samples = product(synthetic.CLASSES, BGR_GAIN_BY_LIGHT, range(IMAGES_PER_SCENE_AND_LIGHT))
    for seed, (scene, light, _) in enumerate(samples):
        pixels, mask = synthetic.draw_landscape_with_mask(scene, seed, WIDTH, HEIGHT)
        cv2.imwrite(str(directory / f"{seed}.jpg"), _apply_light(pixels, light))
        cv2.imwrite(str(directory / f"{seed}.png"), mask)
        for rows, label in zip(tables.values(), (scene, light, f"{seed}.png"), strict=True):
            rows.append(f"{seed}.jpg,{label},{seed}")  # independent images, so one group each
    legend_rows = (f"{value},{name}" for value, name in enumerate(synthetic.TERRAIN_CLASSES))
    tables["legend"] = ["value,label", *legend_rows]
    for name, rows in tables.items():
        (directory / f"{name}.csv").write_text("\n".join(rows) + "\n")
    motion_jpeg = cv2.VideoWriter.fourcc(*"MJPG")
    writer = cv2.VideoWriter(str(directory / "flight.avi"), motion_jpeg, FPS, (WIDTH, HEIGHT))
    for scene, light in FLIGHT_SEGMENTS:
        panorama = synthetic.draw_landscape(scene, 10_000, WIDTH + 2 * FRAMES_PER_SEGMENT)
        panorama = _apply_light(panorama, light)
        for left in range(0, 2 * FRAMES_PER_SEGMENT, 2):
            writer.write(panorama[:, left : left + WIDTH])
    writer.release()


def _apply_light(pixels: NDArray, light: str) -> NDArray:
    return (pixels * BGR_GAIN_BY_LIGHT[light]).astype("uint8")
