"""The task of predicting a label for each cell of a grid."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from scenewise.common.formatting import format_count
from scenewise.media.file_discovery import format_path
from scenewise.model_format.manifest import GridEntry, JsonObject
from scenewise_export.heads.grid import FittedGridHead, export_grid_head
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.featureless import warn_about_image_faults
from scenewise_trainer.datasets.folds import FOLD_COUNT, Folds
from scenewise_trainer.datasets.legend import read_legend
from scenewise_trainer.datasets.mask_csv import drop_absent_classes, read_mask_csvs, validate_masks
from scenewise_trainer.datasets.masks import MaskReader
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.evaluation.cells import summarize_grid_predictions
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.validation import ValidationResult
from scenewise_trainer.grid import setup
from scenewise_trainer.grid.fitting import fit_grid_splits
from scenewise_trainer.grid.validation import validate_grid_splits
from scenewise_trainer.grouping.near_duplicates import merge_near_duplicate_groups
from scenewise_trainer.mpi.cluster import CollectiveError
from scenewise_trainer.mpi.stage_timer import time_stage
from scenewise_trainer.recipe import Recipe
from scenewise_trainer.training.task import TrainingTask

log = logging.getLogger(__name__)


class GridTask(TrainingTask[FittedGridHead]):
    """Learns from CSVs of images and masks. `TrainingTask` describes each method."""

    needs_feature_maps = True
    mask_reader: MaskReader
    cell_labels: NDArray[np.int16]  # (sample, row, column); set by `assign_folds`

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        return self.cluster.run_on_root(lambda: setup.adapt_recipe_to_grid(recipe))

    def read_entries(self) -> list[DatasetEntry]:
        """Return the images that have a labelled cell, each under the class with most cells."""
        cluster, legend_path = self.cluster, self.options.legend
        assert legend_path
        with time_stage("Listing files", serial=True):
            legend = cluster.run_on_root(lambda: read_legend(legend_path))
            entries = cluster.run_on_root(lambda: read_mask_csvs(self.data_paths))
        with time_stage("Checking masks"):
            grid_shape = self.options.grid_shape or setup.DEFAULT_GRID_SHAPE
            reader = MaskReader(legend, tuple(sorted({*legend.values()})), grid_shape, self.view)
            cell_counts = validate_masks(entries, reader, cluster)
            self.mask_reader = cluster.run_on_root(lambda: drop_absent_classes(reader, cell_counts))
        self.classes = self.mask_reader.classes
        labelled_entries, empty_paths = [], []
        for entry, counts in zip(entries, cell_counts, strict=True):
            if counts.any():
                labelled_entries.append(replace(entry, label=reader.classes[counts.argmax()]))
            else:
                empty_paths.append(entry.path)
        if empty_paths and not cluster.rank:
            count, first = format_count(len(empty_paths), "image"), format_path(empty_paths[0])
            log.warning("Leaving out %s with no labelled cell, the first being %r.", count, first)
        return labelled_entries

    def check_sample_counts(self, sample_labels: Sequence[str]) -> None:
        if len(sample_labels) < (min_count := max(FOLD_COUNT, len(self.classes))):
            raise CollectiveError(
                f"A grid of {len(self.classes)} classes needs at least {min_count} readable images "
                f"with labelled cells, but there are {len(sample_labels)}. Add more."
            )

    @time_stage("Grouping near-duplicates")
    def assign_folds(self, dataset: DescriptorDataset) -> tuple[SampleTable, Folds]:
        self.cell_labels = setup.gather_cell_labels(dataset, self.cluster)
        labels = setup.assign_frame_labels(self.cell_labels, len(self.classes))
        # A frame has no single class, so the grouping must not depend on `labels`.
        inputs = dataset.samples.build_grouping_inputs()._replace(labels=np.zeros_like(labels))
        groups = merge_near_duplicate_groups(inputs, self.cluster)
        samples = replace(dataset.samples, labels=labels, groups=groups)
        self.cluster.run_on_root(lambda: warn_about_image_faults(samples, self.options.featureless))
        return samples, setup.make_grid_folds(groups, self.options.seed)

    def cross_validate(self, context: FittingContext) -> ValidationResult[FittedGridHead]:
        splits = fit_grid_splits(context)
        return validate_grid_splits(splits, context, self.cell_labels, self.view.region)

    def export_head(self, result: ValidationResult[FittedGridHead]) -> bytes:
        head, final = result.splits[-1].head, result.calibrations[-1]
        head = replace(head, temperature=final.temperature, novelty_limit=final.novelty_limit)
        head = replace(head, cover_limit=final.cell_cover_limit)
        return export_grid_head(head, result.parity_inputs)

    def compute_metrics(self, predictions: Sequence[SamplePrediction]) -> JsonObject:
        return summarize_grid_predictions(predictions, self.classes)

    def find_class_samples(self, samples: SampleTable, class_index: int) -> NDArray[np.bool_]:
        return np.asarray((self.cell_labels == class_index).any(axis=(1, 2)))

    def build_grid_entry(self) -> GridEntry:
        row_count, column_count = self.mask_reader.grid_shape
        return {"columns": column_count, "rows": row_count, "legend": self.mask_reader.legend}
