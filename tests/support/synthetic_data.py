"""Synthetic landscapes as files: a data set, and a flight video."""

import cv2

from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape


def write_dataset(directory, images_per_class=40):
    """Write `directory`/CLASS/SEED.png for each class, with seeds from 0."""
    for name in CLASSES:
        (directory / name).mkdir(parents=True, exist_ok=True)
        for seed in range(images_per_class):
            png = cv2.imencode(".png", draw_landscape(name, seed))[1]
            png.tofile(directory / name / f"{seed}.png")


def write_flight_video(path, class_names=CLASSES, scene_duration_s=2):
    """Write a 320×256, 25 fps video that pans across a landscape of each class in turn.

    None of the landscapes is in the data set of `write_dataset`.
    """
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 25, (320, 256))
    frame_count = round(25 * scene_duration_s)
    for name in class_names:
        panorama = draw_landscape(name, 10_000, 320 + 2 * frame_count)
        for left in range(0, 2 * frame_count, 2):
            writer.write(panorama[:, left : left + 320])
    writer.release()
