"""The report's images of samples, which are read back from the data in the model's view."""

import base64
from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.batch.grid_overlay import build_palette, draw_grid
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.media.file_discovery import format_path
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.attribution.contributions import Explainer, get_unsupported_reason
from scenewise_trainer.attribution.drawing import draw_heatmaps, draw_view
from scenewise_trainer.datasets.pixels import resize_to_square_bgr
from scenewise_trainer.datasets.sample_loader import map_sample_frames
from scenewise_trainer.evaluation.cells import GridPrediction
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.results import select_top_errors
from scenewise_trainer.evaluation.tasks import EvaluationTask

TYPICAL_COUNT, WORST_COUNT = 5, 10  # images in the galleries of a grid model
_THUMBNAIL_SIZE, _OVERLAY_SIZE = 192, 300  # pixels on the longer side


def draw_label_gallery(
    task: EvaluationTask, predictions: Sequence[SamplePrediction], view: View
) -> JsonObject:
    """Return `has_heatmaps`, and `urls`: the images of each error, by its index in `mistakes`.

    Each error has a thumbnail. If the model can be explained, it also has a heatmap of the
    contributions to the predicted class minus those to the ground truth.
    """
    model, errors = task.model, select_top_errors(task, predictions)
    explainer = Explainer(model) if errors and not get_unsupported_reason(model) else None
    max_aspect = model.extractor.settings.max_aspect

    def draw_error(index: int, frame: Frame) -> list[str]:
        images = [resize_to_square_bgr(frame, view, _THUMBNAIL_SIZE, max_aspect)]
        if explainer:
            pair = errors[index].result.best, errors[index].ground_truth
            classes = [name for name in pair if name in model.classes]
            maps = explainer.compute_contributions(frame, view, classes).maps
            images += draw_heatmaps(images[0], maps[:1] - maps[1:].sum(axis=0))
        return list(map(encode_data_url, images))

    return {"urls": map_sample_frames(errors, draw_error), "has_heatmaps": bool(explainer)}


def draw_grid_gallery(
    task: EvaluationTask, predictions: Sequence[SamplePrediction], view: View
) -> JsonObject:
    """Return the color `legend`, and the `typical` and the `worst` images with their metrics.

    Each has four `urls`: the plain image, and overlays of the ground truth, the highest-scoring
    classes and the labels.
    """
    typical = _select_typical(task, predictions)
    worst = select_top_errors(task, predictions, WORST_COUNT)
    samples = cast(list[GridPrediction], typical + worst)
    unknown_classes = cast(GridPrediction, predictions[0]).unknown_classes if predictions else ()
    palette = build_palette([*task.model.classes, *unknown_classes])

    def draw_sample(index: int, frame: Frame) -> JsonObject:
        sample = samples[index]
        true_names, grid = sample.get_true_names(), sample.result.grid
        assert grid
        _, crop = draw_view(frame, view, task.model.extractor.settings.max_aspect, _OVERLAY_SIZE)
        images = [crop]
        for names in true_names, np.array(grid["best"], object), np.array(grid["label"], object):
            images.append(pixels := crop.copy())
            draw_grid(pixels, names.tolist(), palette)
            is_wrong = true_names.astype(bool) & names.astype(bool) & (true_names != names)
            _mark_cells(pixels, is_wrong)
        row = {"file": format_path(sample.file), "reason": sample.result.reason}
        return row | task.summarize_group([sample]) | {"urls": [*map(encode_data_url, images)]}

    rows = map_sample_frames(samples, draw_sample)
    return {
        "legend": {name: "#" + bytes(bgr[::-1]).hex() for name, bgr in palette.items()},
        "typical": [row for index, row in rows.items() if index < len(typical)],
        "worst": [row for index, row in rows.items() if index >= len(typical)],
    }


GALLERY_BY_TASK = {"label": draw_label_gallery, "grid": draw_grid_gallery}


def _select_typical(
    task: EvaluationTask, predictions: Sequence[SamplePrediction]
) -> list[SamplePrediction]:
    """Return samples at evenly spaced quantiles of accuracy, best first, for an unbiased view."""
    pairs = [(task.summarize_group([sample])["accuracy"], sample) for sample in predictions]
    ranked = sorted((pair for pair in pairs if pair[0] is not None), key=lambda pair: -pair[0])
    count = min(TYPICAL_COUNT, len(ranked))
    return [ranked[int((index + 0.5) * len(ranked) / count)][1] for index in range(count)]


def _mark_cells(pixels: NDArray, is_marked: NDArray) -> None:
    """Draw a cross on `pixels` in each cell of the grid `is_marked` that is true."""
    cell_size = np.divide(pixels.shape[:2], is_marked.shape)
    size = max(int(cell_size.min() / 2), 3)
    for y, x in ((np.argwhere(is_marked) + 0.5) * cell_size).astype(int).tolist():
        for gray, thickness in (255, 3), (0, 1):
            cv2.drawMarker(pixels, (x, y), (gray,) * 3, cv2.MARKER_TILTED_CROSS, size, thickness)


def encode_data_url(pixels: NDArray, suffix: str = ".jpeg") -> str:
    """Return a base64 `data:` URL of the BGR `pixels`, in the image format of `suffix`."""
    options = [cv2.IMWRITE_JPEG_QUALITY, 85] if suffix == ".jpeg" else []
    encoded = cv2.imencode(suffix, pixels, options)[1].tobytes()
    return f"data:image/{suffix[1:]};base64,{base64.b64encode(encoded).decode()}"
