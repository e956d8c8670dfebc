"""What evaluation does differently for whole-image labels and for grids, behind one interface."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.common.formatting import quote_names
from scenewise.decision.results import Prediction, Result
from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.inference.model import Model
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.datasets.dataset import read_dataset
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.mask_csv import read_mask_csvs, validate_masks
from scenewise_trainer.datasets.masks import MaskReader
from scenewise_trainer.evaluation import cells
from scenewise_trainer.evaluation.metrics import compute_ratio, summarize_label_predictions
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.mpi.cluster import Cluster


class ConfusionKey(NamedTuple):
    """The ground truth and the prediction of one image or cell."""

    ground_truth: str
    best: str | None  # the highest-scoring class; None for a cell outside the model's region
    label: str | None  # None if the model abstained


class Baseline(NamedTuple):
    """The older model of a comparison."""

    path: Path
    model: Model
    view: View

    def check_common_class(self, labels: Iterable[str], data_path: Path) -> None:
        """Raise ScenewiseError unless the model has one of `labels`, in any letter case."""
        classes = self.model.classes
        if set(map(str.casefold, labels)).isdisjoint(map(str.casefold, classes)):
            raise ScenewiseError(
                f"{self.path} has none of the classes in {data_path}, so there is nothing to "
                f"compare. It has {quote_names(*classes)}. Give an older model of the same task."
            )


class ErrorSeverity(NamedTuple):
    """A sort key for samples or groups: the greater is the worse."""

    wrong_label_count: int
    tie_breaker: float


class EvaluationTask(ABC):
    """Reads the ground truth for one model, and builds, counts and summarizes its predictions."""

    name: str  # the report imports the template `{name}_task.html`
    unit: str  # what the metrics count; its plural is the JSON key of that count
    still_unit: str  # the same, where a comparison distinguishes stills from video
    min_gross_error_count: int  # in units: the smallest change that a comparison may call gross

    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def read_dataset(
        self, path: Path, topic: str | None, view: View, baseline: Baseline | None
    ) -> list[DatasetEntry]:
        """Return the entries at `path`, and check that `baseline` can be compared on them."""

    def match_class_names(self, entries: Sequence[DatasetEntry]) -> Sequence[DatasetEntry]:
        """Return `entries`, with their labels spelled as the model spells its classes."""
        return entries

    def read_mask(self, entry: DatasetEntry, frame: Frame) -> NDArray | None:
        """Return the class index of each cell of `frame`, or None if the task reads no masks."""
        return None

    @abstractmethod
    def can_corrupt(self, entry: DatasetEntry, corruption_name: str) -> bool:
        """Return whether the frames of `entry` can be scored under this corruption."""

    def build_prediction(
        self, sample: SamplePrediction, prediction: Prediction, true_indices: NDArray | None
    ) -> SamplePrediction:
        """Return `sample` with what else the metrics need. `true_indices` is from `read_mask`."""
        return sample

    @abstractmethod
    def count_confusions(self, sample: SamplePrediction, result: Result) -> Counter[ConfusionKey]:
        """Count `result` against the ground truth of `sample`. It may be another model's result."""

    @abstractmethod
    def summarize(self, predictions: Sequence[SamplePrediction]) -> JsonObject:
        """Return the metrics of `predictions`, whose ground truth must be the model's classes."""

    @abstractmethod
    def measure_error(self, sample: SamplePrediction) -> ErrorSeverity | None:
        """Return the severity of the error in `sample`, or None if it has no error."""

    @abstractmethod
    def describe_error(self, sample: SamplePrediction) -> JsonObject:
        """Return the element of `mistakes` for `sample`, without its `file`."""

    def summarize_group(self, predictions: Sequence[SamplePrediction]) -> JsonObject:
        """Return a row of `groups`. Every value but `files` and `images` is counted in `unit`s.

        `accuracy` covers only the model's classes. `mix_up` is the most frequent (ground_truth,
        best) among the wrong labels, or among all errors if no label is wrong.
        """
        counts: Counter[ConfusionKey] = Counter()
        for sample in predictions:
            counts.update(self.count_confusions(sample, sample.result))
        known_count = labelled_count = 0
        errors: Counter[tuple] = Counter()
        wrong_labels: Counter[tuple] = Counter()
        for (ground_truth, best, label), count in counts.items():
            if ground_truth in self.model.classes:
                known_count += count
                if best != ground_truth:
                    errors[ground_truth, best] += count
            if label is not None:
                labelled_count += count
                if label != ground_truth:
                    wrong_labels[ground_truth, best] += count
        pair_counts = wrong_labels or errors
        return {
            "files": len({sample.file for sample in predictions}),
            "images": len(predictions),
            f"{self.unit}s": counts.total(),  # repeats `images` if that is the unit
            "accuracy": compute_ratio(known_count - errors.total(), known_count),
            "answered": compute_ratio(labelled_count, counts.total()),
            "wrong": wrong_labels.total(),
            "mix_up": max(sorted(pair_counts), key=pair_counts.__getitem__, default=None),
        }

    def measure_group_error(self, row: JsonObject) -> ErrorSeverity:
        """Return the severity of a `summarize_group` row. The count of all errors breaks ties."""
        error_rate = 0 if row["accuracy"] is None else 1 - row["accuracy"]
        return ErrorSeverity(row["wrong"], error_rate * row[f"{self.unit}s"])


class LabelTask(EvaluationTask):
    """The ground truth is each entry's label, and the metrics count images."""

    name, unit, still_unit = "label", "image", "still"
    min_gross_error_count = 5

    def read_dataset(
        self, path: Path, topic: str | None, view: View, baseline: Baseline | None
    ) -> list[DatasetEntry]:
        """Return the entries of a directory of class directories, or of a label CSV."""
        entries = read_dataset(path, topic)
        if baseline:
            baseline.check_common_class([entry.label for entry in entries], path)
        return entries

    def match_class_names(self, entries: Sequence[DatasetEntry]) -> Sequence[DatasetEntry]:
        """Match the labels in any letter case. Raise ScenewiseError if none of them matches."""
        spellings = {name.casefold(): name for name in self.model.classes}
        if not any(entry.label.casefold() in spellings for entry in entries):
            label = entries[0].label
            raise ScenewiseError(
                "The model has none of the data's classes, so there is nothing to score. For "
                f"example, it lacks {label!r}. {format_suggestion(label, self.model.classes)} Use "
                "the model's class names, or run `scenewise classify` on other scenes."
            )
        labels = [spellings.get(entry.label.casefold(), entry.label) for entry in entries]
        return [replace(entry, label=label) for entry, label in zip(entries, labels, strict=True)]

    def can_corrupt(self, entry: DatasetEntry, corruption_name: str) -> bool:
        return entry.label in self.model.classes

    def count_confusions(self, sample: SamplePrediction, result: Result) -> Counter[ConfusionKey]:
        return Counter([ConfusionKey(sample.ground_truth, result.best, result.label)])

    def summarize(self, predictions: Sequence[SamplePrediction]) -> JsonObject:
        return summarize_label_predictions(predictions, self.model.classes)

    def measure_error(self, sample: SamplePrediction) -> ErrorSeverity | None:
        """Return the severity, with the score as its tie breaker, or None if there is no error.

        Abstaining on a class that the model lacks is not an error.
        """
        result, is_known_class = sample.result, sample.ground_truth in self.model.classes
        if result.best == sample.ground_truth or not (is_known_class or result.label):
            return None
        return ErrorSeverity(int(result.label is not None), result.scores[result.best])

    def describe_error(self, sample: SamplePrediction) -> JsonObject:
        result = sample.result
        return {
            "seconds": sample.seconds,
            "truth": sample.ground_truth,
            "best": result.best,
            "score": result.scores[result.best],
            "status": result.status,
        }


class GridTask(EvaluationTask):
    """The ground truth is each entry's mask, and the metrics count cells.

    Masks are read only after `read_dataset`. The baseline of a comparison needs none, because it is
    counted against the cells of the new model.
    """

    name, unit, still_unit = "grid", "cell", "cell"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert model.grid_shape
        self._grid_shape, self.min_gross_error_count = model.grid_shape, math.prod(model.grid_shape)
        self._mask_reader: MaskReader | None = None

    def read_dataset(
        self, path: Path, topic: str | None, view: View, baseline: Baseline | None
    ) -> list[DatasetEntry]:
        """Return the entries of a mask CSV, after validating their masks.

        Masks are read with the model's legend, plus any labels that only the baseline's has.
        """
        legend = _get_legend(self.model)
        if baseline:
            baseline.check_common_class(legend.values(), path)
            if baseline.view.rotate != view.rotate:
                raise ScenewiseError(
                    f"The model rotates frames by {view.rotate}°, but {baseline.path} by "
                    f"{baseline.view.rotate}°. Give the data's rotation with --rotate."
                )
            labels = {label.casefold() for label in legend.values()}
            items = _get_legend(baseline.model).items()
            legend = {key: label for key, label in items if label.casefold() not in labels} | legend
        classes = tuple(dict.fromkeys([*self.model.classes, *legend.values()]))
        entries = read_mask_csvs([path])
        self._mask_reader = MaskReader(legend, classes, self._grid_shape, view)
        validate_masks(entries, self._mask_reader, Cluster())
        return entries

    def read_mask(self, entry: DatasetEntry, frame: Frame) -> NDArray | None:
        if not (self._mask_reader and entry.mask):
            return None
        return self._mask_reader.read_ground_truth(entry.mask, frame.width, frame.height)

    def can_corrupt(self, entry: DatasetEntry, corruption_name: str) -> bool:
        return not corruption_name.startswith("roll")  # it would misalign the image and its mask

    def build_prediction(
        self, sample: SamplePrediction, prediction: Prediction, true_indices: NDArray | None
    ) -> SamplePrediction:
        if true_indices is None:
            return sample
        assert self._mask_reader and prediction.cells
        unknown_classes = self._mask_reader.classes[len(self.model.classes) :]
        return cells.build_grid_prediction(sample, true_indices, prediction.cells, unknown_classes)

    def count_confusions(self, sample: SamplePrediction, result: Result) -> Counter[ConfusionKey]:
        """Count the scored cells of `sample`. The grid of `result` is read at their centers."""
        assert isinstance(sample, cells.GridPrediction) and sample.result.grid and result.grid
        best = _resample_grid(result.grid, "best", sample.result.grid)
        labels = _resample_grid(result.grid, "label", sample.result.grid)
        keys = map(ConfusionKey, sample.get_true_names().flat, best.flat, labels.flat)
        return Counter(key for key in keys if key.ground_truth is not None)

    def summarize(self, predictions: Sequence[SamplePrediction]) -> JsonObject:
        metrics = cells.summarize_grid_predictions(predictions, self.model.classes)
        return metrics | {"grid": self.model.file.manifest.grid}

    def measure_error(self, sample: SamplePrediction) -> ErrorSeverity | None:
        severity = self.measure_group_error(self.summarize_group([sample]))
        return severity if any(severity) else None

    def describe_error(self, sample: SamplePrediction) -> JsonObject:
        row = self.summarize_group([sample])
        return {key: row[key] for key in ("cells", "accuracy", "answered", "wrong", "mix_up")}


def _get_legend(model: Model) -> dict[str, str]:
    assert model.file.manifest.grid
    return model.file.manifest.grid["legend"]


def _resample_grid(source: JsonObject, key: str, target: JsonObject) -> NDArray[np.object_]:
    """Return `source[key]` at the center of each cell of the grid `target`.

    The result has the shape of `target`, with None at centers outside the region of `source`.
    """
    axis_indices = []
    for axis, size_key in (1, "rows"), (0, "columns"):
        start, end = target["region"][axis::2]
        source_start, source_end = source["region"][axis::2]
        centers = start + (np.arange(target[size_key]) + 0.5) / target[size_key] * (end - start)
        indices = (centers - source_start) / (source_end - source_start) * source[size_key]
        axis_indices.append(np.floor(indices).clip(-1, source[size_key]).astype(int))
    # The indices −1 and `size` both select the last row or column, which holds None.
    padded = np.full((source["rows"] + 1, source["columns"] + 1), None)
    padded[:-1, :-1] = source[key]
    return padded[np.ix_(*axis_indices)]


def create_task(model: Model) -> EvaluationTask:
    """Return the task that evaluates `model`."""
    return GridTask(model) if model.grid_shape else LabelTask(model)
