"""The interface between the training pipeline and the kind of output that a model learns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Generic

import numpy as np
from numpy.typing import NDArray

from scenewise.model_format.manifest import GridEntry, JsonObject
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.folds import Folds
from scenewise_trainer.datasets.masks import MaskReader
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.training_view import resolve_view
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.cross_validation import HeadT
from scenewise_trainer.fitting.validation import ValidationResult
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.recipe import Recipe
from scenewise_trainer.training.options import TrainingOptions


class TrainingTask(ABC, Generic[HeadT]):
    """What a model predicts: its targets, and how its head is fitted, validated and exported.

    An instance serves one training run, which calls the methods in the order below. Every rank
    calls those up to `cross_validate`. Only the root rank calls the rest.
    """

    needs_feature_maps: ClassVar[bool] = False  # from the networks, besides their pooled features
    classes: tuple[str, ...]  # set by `read_entries`
    mask_reader: MaskReader | None = None  # set by `read_entries`, if the targets are in masks

    def __init__(self, paths: Sequence[Path], options: TrainingOptions, cluster: Cluster) -> None:
        self.data_paths, self.options, self.cluster = paths, options, cluster
        self.view = cluster.run_on_root(lambda: resolve_view(paths, options.rotate, options.region))

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with this task's defaults. Raise an error if it is unsuitable."""
        return recipe

    @abstractmethod
    def read_entries(self) -> list[DatasetEntry]:
        """Return the labelled files in `data_paths`, and set `classes`."""

    @abstractmethod
    def check_sample_counts(self, sample_labels: Sequence[str]) -> None:
        """Raise CollectiveError if samples of these classes are too few to cross-validate."""

    @abstractmethod
    def assign_folds(self, dataset: DescriptorDataset) -> tuple[SampleTable, Folds]:
        """Return the samples with their final labels and groups, and their folds."""

    @abstractmethod
    def cross_validate(self, context: FittingContext) -> ValidationResult[HeadT]:
        """Return every split, fitted and calibrated, and the held-out predictions."""

    @abstractmethod
    def export_head(self, result: ValidationResult[HeadT]) -> bytes:
        """Return the last split's calibrated head as a checked ONNX graph."""

    @abstractmethod
    def compute_metrics(self, predictions: Sequence[SamplePrediction]) -> JsonObject:
        """Return the metrics of `predictions`, keyed as in the manifest's `validation`."""

    @abstractmethod
    def find_class_samples(self, samples: SampleTable, class_index: int) -> NDArray[np.bool_]:
        """Return whether each of `samples` shows that class."""

    def build_grid_entry(self) -> GridEntry | None:
        """Return the manifest's `grid` entry, or None if the model has no grid."""
        return None
