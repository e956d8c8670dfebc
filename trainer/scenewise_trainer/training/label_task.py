"""The task of predicting one label for the whole image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from scenewise.model_format.manifest import JsonObject
from scenewise_export.heads.classification import FittedHead, export_head
from scenewise_trainer.datasets import validation
from scenewise_trainer.datasets.dataset import get_class_names, read_datasets
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.folds import Folds, make_folds
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.evaluation.metrics import summarize_label_predictions
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.cross_validation import fit_splits
from scenewise_trainer.fitting.validation import LabelValidation, validate_splits
from scenewise_trainer.grouping.near_duplicates import merge_near_duplicate_groups
from scenewise_trainer.mpi.stage_timer import time_stage
from scenewise_trainer.training.task import TrainingTask


class LabelTask(TrainingTask[FittedHead]):
    """Learns from class directories or label CSVs. `TrainingTask` describes each method."""

    @time_stage("Listing files", serial=True)
    def read_entries(self) -> list[DatasetEntry]:
        paths, topic = self.data_paths, self.options.topic
        entries = self.cluster.run_on_root(lambda: read_datasets(paths, topic))
        self.classes = get_class_names(entries)
        validation.check_class_count(self.classes, " + ".join(map(str, paths)))
        return entries

    def check_sample_counts(self, sample_labels: Sequence[str]) -> None:
        validation.check_class_sizes(self.classes, Counter(sample_labels))

    def assign_folds(self, dataset: DescriptorDataset) -> tuple[SampleTable, Folds]:
        cluster, featureless = self.cluster, self.options.featureless
        with time_stage("Grouping near-duplicates"):
            groups = merge_near_duplicate_groups(dataset.samples.build_grouping_inputs(), cluster)
            samples = replace(dataset.samples, groups=groups)
        with time_stage("Assigning folds", serial=True):
            cluster.run_on_root(lambda: validation.warn_about_suspect_samples(samples, featureless))
            return samples, make_folds(samples, dataset.samples.groups, self.options.seed)

    def cross_validate(self, context: FittingContext) -> LabelValidation:
        return validate_splits(fit_splits(context), context)

    def export_head(self, result: LabelValidation) -> bytes:
        head, final = result.splits[-1].head, result.calibrations[-1]
        head = replace(head, temperature=final.temperature, novelty_limit=final.novelty_limit)
        return export_head(head, np.array(result.parity_inputs))

    def compute_metrics(self, predictions: Sequence[SamplePrediction]) -> JsonObject:
        return summarize_label_predictions(predictions, self.classes)

    def find_class_samples(self, samples: SampleTable, class_index: int) -> NDArray[np.bool_]:
        return samples.labels == class_index
