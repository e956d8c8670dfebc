"""Builds datasets that expose leakage or wrong augmentation in a trainer, from any images."""

import cv2
import numpy as np

from scenewise_trainer.augmentation.corruptions import add_gaussian_noise, apply_gain, warp_affine


def write_class_directories(directory, labelled_images):
    """Write (label, pixels) pairs under shuffled file names, and return `directory`.

    A label may include a subdirectory, as in "coast/monday".
    """
    labelled_images = list(labelled_images)
    file_numbers = np.random.default_rng(0).permutation(len(labelled_images))
    for file_number, (label, pixels) in zip(file_numbers, labelled_images, strict=True):
        (directory / label).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(directory / label / f"{file_number}.jpg"), pixels)
    return directory


def simulate_burst(pixels, count, rng):
    """Yield `count` shots of `pixels` with the jitter and noise of a hand-held camera."""
    for _ in range(count):
        shot = warp_affine(pixels, rng.uniform(-4, 4), (1.25, 1.25), rng.uniform(-0.08, 0.08, 2))
        yield add_gaussian_noise(apply_gain(shot, rng.uniform(0.85, 1.15)), 3, rng)


def crop_survey_line(pixels, count=4, overlap=0.7):
    """Return `count` square crops along the width, which overlap by the fraction `overlap`."""
    size = int(min(pixels.shape[0], pixels.shape[1] / (1 + (count - 1) * (1 - overlap))))
    offsets = (int(index * (1 - overlap) * size) for index in range(count))
    return [cv2.resize(pixels[:size, x : x + size], (256, 256)) for x in offsets]


def assign_arbitrary_labels(image_groups, class_count=3):
    """Yield (label, pixels), cycling through the classes from one group of images to the next."""
    for index, images in enumerate(image_groups):
        yield from ((f"class{index % class_count}", pixels) for pixels in images)


def label_by_mirroring(images):
    """Yield (label, pixels). Every second image is mirrored, and its label says so."""
    for index, pixels in enumerate(images):
        yield ("mirrored", pixels[:, ::-1]) if index % 2 else ("plain", pixels)


def add_side_panels(center_image, side_image):
    """Return `side_image` resized to 16:9, with `center_image` as its central square."""
    wide_image = cv2.resize(side_image, (456, 256))
    wide_image[:, 100:356] = cv2.resize(center_image, (256, 256))
    return wide_image
