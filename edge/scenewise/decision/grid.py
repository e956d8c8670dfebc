"""The output of a grid model: class scores and a label for each cell of the frame."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.jit import input_array, kernel, output_array
from scenewise.common.attribute_dict import AttributeDict
from scenewise.imaging.view import Region

NEVER_LABELLED = 1.0  # the threshold of a class whose cells get no label


class Grid(AttributeDict):
    """The `grid` of a label message, with the keys columns, rows, region, best, label and cover.

    `best` and `label` are rows of class names from the top left. `label` is None where a cell's
    score is below its threshold.
    """


@dataclass(slots=True)
class CellScores:
    """The scores of one frame's cells. They are not filtered over time, since the scene moves."""

    classes: tuple[str, ...]
    scores: NDArray[np.float32]  # (row, column, class)
    region: Region  # the part of the upright frame that the grid covers

    def compute_cover(self) -> dict[str, float]:
        """Return, for each class, the fraction of the cells in which it has the highest score."""
        best_indices = self.scores.argmax(axis=2).ravel()
        fractions = np.bincount(best_indices, minlength=len(self.classes)) / len(best_indices)
        return dict(zip(self.classes, fractions.tolist(), strict=True))

    def apply_thresholds(
        self, thresholds: Mapping[str, float], is_usable: bool
    ) -> tuple[Grid, float | None]:
        """Return the labelled grid and the frame's confidence.

        The confidence is the mean score in the labelled cells of the dominant class, which is the
        class that is best in most cells. If that class has no labelled cell, or `is_usable` is
        false, the confidence is None and no cell gets a label.
        """
        rows, columns, class_count = self.scores.shape
        limits = np.array([thresholds[name] if is_usable else np.inf for name in self.classes])
        limits[limits >= NEVER_LABELLED] = np.inf  # a float32 score can round to 1
        indices, totals = np.empty((2, rows, columns), np.int64), np.zeros((3, class_count))
        _label_cells(self.scores.astype(np.float32, "C", copy=False), limits, indices, totals)
        cell_counts, labelled_counts, score_sums = totals.tolist()
        dominant = cell_counts.index(max(cell_counts))
        confidence = None
        if labelled_counts[dominant]:
            confidence = score_sums[dominant] / labelled_counts[dominant]
        else:
            indices[1] = -1
        best, label = np.array((*self.classes, None), object)[indices].tolist()
        cover = dict(zip(self.classes, (totals[0] / (rows * columns)).tolist(), strict=True))
        grid = Grid(
            columns=columns, rows=rows, region=[*self.region], best=best, label=label, cover=cover
        )
        return grid, confidence


_OUTPUTS = output_array("int64", 3), output_array("float64", 2)


@kernel((input_array("float32", 3), input_array("float64", 1), *_OUTPUTS))
def _label_cells(scores: NDArray, thresholds: NDArray, indices: NDArray, totals: NDArray) -> None:
    """Threshold `scores` (row, column, class) into the two output arrays.

    `indices` (2, row, column) gets each cell's best class, and its label or −1. `totals`
    (3, class) accumulates the cell count, the labelled cell count, and those cells' scores.
    """
    for row in range(scores.shape[0]):
        for column in range(scores.shape[1]):
            best = 0
            for candidate in range(1, len(thresholds)):
                if scores[row, column, candidate] > scores[row, column, best]:
                    best = candidate
            is_labelled = scores[row, column, best] >= thresholds[best]
            indices[0, row, column], indices[1, row, column] = best, best if is_labelled else -1
            totals[0, best] += 1
            if is_labelled:
                totals[1, best] += 1
                totals[2, best] += scores[row, column, best]
