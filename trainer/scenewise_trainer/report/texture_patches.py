"""Finds the image patches with the highest and the lowest response to each texture of a model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.inference.model import Model
from scenewise_trainer.datasets.pixels import resize_to_square_bgr
from scenewise_trainer.datasets.sample_loader import map_sample_frames
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.report.galleries import encode_data_url

GRID_SIZE, PATCH_SIZE = 8, 40  # an image is cut into GRID_SIZE² patches of PATCH_SIZE² pixels
PATCHES_PER_STRIP = 6
_MAX_STILL_COUNT, _MAX_FRAME_COUNT = 160, 24  # searched for patches; a video frame costs a seek


class TextureExamples(NamedTuple):
    """Strips of patches as data URLs. A strip is None if the data has no such patch."""

    name: str
    highest: str | None
    lowest: str | None
    hsi_ranges: list[float] | None  # bounds of hue, saturation and intensity; None if learned


def find_texture_examples(
    predictions: Sequence[SamplePrediction], model: Model, view: View
) -> list[TextureExamples]:
    """Return the examples of each texture of the causality block, with at most one per image."""
    extractor = model.extractor
    if not (block := extractor.settings.blocks.causality):
        return []
    dictionary, max_aspect = model.fitted_parameters["causality"], extractor.settings.max_aspect

    def measure_patches(_: int, frame: Frame) -> tuple[NDArray, list[NDArray]]:
        """Return the frame's patches, and for each texture its mean response in each patch."""
        cells = extractor.extractor_by_block["causality"](extractor.preprocess_frame(frame, view))
        maps = block.compute_series(cells, dictionary.textures).reshape(-1, *cells.shape[1:])
        pixels = resize_to_square_bgr(frame, view, GRID_SIZE * PATCH_SIZE, max_aspect)
        return _split_patches(pixels), list(map(_average_by_patch, maps))

    samples = _sample_randomly(predictions)
    measurements = map_sample_frames(samples, measure_patches)
    files = [samples[index].file for index in measurements]
    patches = [image_patches for image_patches, _ in measurements.values()]
    # An HSI range is met or not, so a patch is an example only if more than half of it agrees.
    midpoint, min_response = (0.0, -np.inf) if block.is_learned else (0.5, 0.0)
    examples = []
    for index, name in enumerate(dictionary.names):
        means = np.array([texture_means[index] for _, texture_means in measurements.values()])
        responses = means.reshape(-1, GRID_SIZE**2) - midpoint
        highest = _draw_strip(patches, files, responses, min_response)
        lowest = _draw_strip(patches, files, -responses, min_response)
        hsi_ranges = None if block.is_learned else dictionary.textures[index].tolist()
        examples.append(TextureExamples(name, highest, lowest, hsi_ranges))
    return examples


def _sample_randomly(predictions: Sequence[SamplePrediction]) -> list[SamplePrediction]:
    """Return a subset of the samples without an image fault, shuffled so ties favor no class."""
    usable = [sample for sample in predictions if sample.result.status != "blind"]
    shuffled = [usable[index] for index in np.random.default_rng(0).permutation(len(usable))]
    stills = [sample for sample in shuffled if sample.seconds is None]
    frames = [sample for sample in shuffled if sample.seconds is not None]
    return stills[:_MAX_STILL_COUNT] + frames[:_MAX_FRAME_COUNT]


def select_strongest(responses: NDArray, files: Sequence[Path], min_response: float) -> list[int]:
    """Return the indices of at most PATCHES_PER_STRIP highest `responses` above `min_response`.

    Each file's highest precedes any file's second highest, because a video's frames look alike.
    """
    rank_counters: dict[Path, Iterator[int]] = defaultdict(count)
    order = np.argsort(-responses, kind="stable").tolist()
    indices = [index for index in order if responses[index] > min_response]
    return sorted(indices, key=lambda index: next(rank_counters[files[index]]))[:PATCHES_PER_STRIP]


def _draw_strip(
    patches: list[NDArray], files: list[Path], responses: NDArray, min_response: float
) -> str | None:
    """Return a data URL of the strongest patch of each of the strongest images, or None.

    `responses` has shape (images, patches).
    """
    if not (indices := select_strongest(responses.max(axis=1), files, min_response)):
        return None
    separator = np.full((PATCH_SIZE, 1, 3), 190, np.uint8)  # gray, so that a white patch is visible
    strongest_patches = [patches[index][responses[index].argmax()] for index in indices]
    parts = [part for patch in strongest_patches for part in (separator, patch)]
    return encode_data_url(np.hstack(parts[1:]), ".png")  # JPEG would blur the fine texture


def _average_by_patch(response_map: NDArray) -> NDArray:
    """Return the mean response in each of the GRID_SIZE² patches, flattened."""
    return cv2.resize(response_map, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA).ravel()


def _split_patches(pixels: NDArray) -> NDArray:
    """Return the patches in row-major order, with shape (GRID_SIZE², PATCH_SIZE, PATCH_SIZE, 3)."""
    grid = pixels.reshape(GRID_SIZE, PATCH_SIZE, GRID_SIZE, PATCH_SIZE, 3)
    return grid.swapaxes(1, 2).reshape(-1, PATCH_SIZE, PATCH_SIZE, 3)
