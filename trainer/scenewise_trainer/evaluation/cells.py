"""Predictions and metrics of a grid model.

A cell is scored only if one ground-truth class covers more than half of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import cast

import numpy as np
from numpy.typing import NDArray

from scenewise.decision.grid import CellScores
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.metrics import compute_metrics, count_abstentions
from scenewise_trainer.evaluation.predictions import SamplePrediction


@dataclass(frozen=True, slots=True, kw_only=True)
class GridPrediction(SamplePrediction):
    """A grid model's prediction for one image. Each array has shape (rows, columns).

    `ground_truth` is the model's class that covers the most cells. `true_indices` has each cell's
    index into the model's classes, −1 if no class covers most of the cell, or −2 − i for
    `unknown_classes[i]`.
    """

    true_indices: NDArray[np.integer]
    best_indices: NDArray[np.int16]  # of the highest-scoring class
    is_ok: NDArray[np.bool_]  # whether the cell has a label
    confidences: NDArray[np.float32]  # the highest score
    true_scores: NDArray[np.float32]  # the score of the ground-truth class
    unknown_classes: tuple[str, ...] = ()  # labels of the masks that the model lacks

    def get_true_names(self) -> NDArray[np.object_]:
        """Return each cell's ground-truth class name, or None if no class covers most of it."""
        names = [*self.result.scores, *self.unknown_classes[::-1], None]
        return np.array(names, object)[self.true_indices]


def build_grid_prediction(
    sample: SamplePrediction,
    true_indices: NDArray,
    cells: CellScores,
    unknown_classes: tuple[str, ...] = (),
) -> GridPrediction:
    """Return `sample` extended with the ground truth and the scores of each cell.

    `sample.result` must come from `cells`. `true_indices` has shape (rows, columns), and indexes
    `cells.classes + unknown_classes`; −1 marks a cell that no class covers by more than half.
    """
    class_count, scores = len(cells.classes), cells.scores
    indices = np.where(true_indices < class_count, true_indices, class_count - true_indices - 2)
    dominant_index = np.bincount(indices[indices >= 0], minlength=1).argmax()
    sample_fields = {field.name: getattr(sample, field.name) for field in fields(sample)}
    sample_fields["ground_truth"] = cells.classes[dominant_index]
    assert sample.result.grid
    return GridPrediction(
        **sample_fields,
        true_indices=indices,
        best_indices=scores.argmax(axis=2).astype(np.int16),
        is_ok=np.array(sample.result.grid["label"], object).astype(bool),
        confidences=scores.max(axis=2),
        true_scores=np.take_along_axis(scores, indices.clip(0)[:, :, None], axis=2)[:, :, 0],
        unknown_classes=unknown_classes,
    )


def summarize_grid_predictions(
    predictions: Sequence[SamplePrediction], classes: Sequence[str]
) -> JsonObject:
    """Return the metrics of `GridPrediction`s, over the scored cells.

    The keys are those of `summarize_label_predictions`, plus `cells`, `mean_iou` and each class's
    `iou`. A class's `images` counts its cells.
    """

    def concatenate_scored_cells(attribute: str, dtype: type) -> NDArray:
        arrays = [
            np.broadcast_to(getattr(grid, attribute), grid.is_ok.shape)[grid.true_indices >= 0]
            for grid in cast(Sequence[GridPrediction], predictions)
        ]
        return np.concatenate([[], *arrays]).astype(dtype)

    metrics = compute_metrics(
        concatenate_scored_cells("true_indices", int),
        concatenate_scored_cells("best_indices", int),
        concatenate_scored_cells("is_ok", bool),
        concatenate_scored_cells("confidences", float),
        concatenate_scored_cells("true_scores", float),
        concatenate_scored_cells("group", int),
        classes,
    )
    class_rows = metrics["classes"].values()
    for row in class_rows:
        row["iou"] = None if row["f1"] is None else row["f1"] / (2 - row["f1"])
    ious = [row["iou"] for row in class_rows if row["images"]]
    return {
        "images": len(predictions),
        "cells": sum(row["images"] for row in class_rows),
        "recordings": 0,
        "mean_iou": float(np.mean(ious)) if ious else None,
        "declined": count_abstentions(predictions),
        **metrics,
    }
