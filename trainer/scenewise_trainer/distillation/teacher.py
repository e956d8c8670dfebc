"""The teacher: the `accurate` method, fitted to the student's labelled samples and folds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.datasets.folds import SPLIT_COUNT, Folds
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.fitting.feature_loader import FeatureLoader
from scenewise_trainer.fitting.validation import LabelValidation
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.recipe import Recipe, load_recipe

TEACHER_METHOD = "accurate"


def load_teacher_recipe(student_recipe: Recipe) -> Recipe:
    """Return the teacher's recipe, with the student's view and without augmentation.

    Augmentation would cost a little accuracy, for a robustness that a teacher does not need.
    """
    overrides = {"max_aspect": student_recipe.max_aspect, "augment": {"copies": 0}}
    return load_recipe(TEACHER_METHOD, overrides)


class TeacherOutputs(NamedTuple):
    """The outputs of each of the teacher's splits for all samples of one dataset."""

    logits: list[NDArray]  # by split, as (sample, class of that split), with zero mean in each row
    is_in_distribution: NDArray[np.bool_]  # (split, sample)
    # (split, sample): the predicted class, or −1 if it is below its threshold for a new location
    confident_labels: NDArray[np.int64]


@dataclass(frozen=True)
class Teacher:
    """The fitted and calibrated splits of the teacher."""

    dataset: DescriptorDataset  # the labelled samples, with the teacher's descriptors
    validation: LabelValidation

    def predict(
        self, dataset: DescriptorDataset, cluster: Cluster, folds: Folds | None = None
    ) -> TeacherOutputs:
        """Return every split's outputs for all samples of `dataset`, on every rank.

        With `folds`, a split skips the fold that it holds out, whose outputs mean nothing.
        """
        splits, sample_count = self.validation.splits, len(dataset.samples)
        logits = [np.zeros((sample_count, len(split.classes))) for split in splits]
        distances = np.zeros((SPLIT_COUNT, sample_count))
        labels = np.zeros((SPLIT_COUNT, sample_count), np.int64)
        loader = FeatureLoader(dataset, [split.blocks for split in splits], cluster, folds)
        for batch in loader.iter_batches():
            for index in batch.split_features:
                head, rows = splits[index].head, batch.assemble_features(index)
                logits[index][batch.sample_indices] = head.compute_undamped_logits(rows)
                distances[index, batch.sample_indices] = head.compute_distances(rows)
                labels[index, batch.sample_indices] = self._predict_confident_labels(index, rows)
        cluster.allreduce_sum(distances, labels, *logits)
        limits = [[calibration.novelty_limit] for calibration in self.validation.calibrations]
        centered_logits = [values - values.mean(axis=1, keepdims=True) for values in logits]
        return TeacherOutputs(centered_logits, distances <= limits, labels)

    def compare_with(self, baseline: LabelValidation) -> JsonObject:
        """Return the start of the manifest's `teaching` entry. Call this on the root rank only."""
        return {
            "teacher_accuracy": compute_accuracy(self.validation),
            "untaught_accuracy": compute_accuracy(baseline),
            "teacher_is_better": is_teacher_better(self.validation, baseline),
            "taught": 0,
        }

    def _predict_confident_labels(self, index: int, rows: NDArray) -> NDArray[np.int64]:
        """Return each row's best class in split `index`, or −1 as in `TeacherOutputs`."""
        split, calibration = self.validation.splits[index], self.validation.calibrations[index]
        scores = softmax(split.head.compute_logits(rows) / calibration.temperature, axis=1)
        best_classes = split.classes[scores.argmax(axis=1)]
        thresholds = np.array(calibration.new_location_thresholds.fill_unsupported(np.inf))
        return np.where(scores.max(axis=1) >= thresholds[best_classes], best_classes, -1)


def is_teacher_better(teacher: LabelValidation, baseline: LabelValidation) -> bool | None:
    """Return whether the teacher's accuracy is higher by more than its standard error over groups.

    Both must have scored the same samples. Return None if there are none.
    """
    if not baseline.predictions:
        return None
    gains = _mark_correct(teacher) - _mark_correct(baseline)
    groups = [sample.group for sample in baseline.predictions]
    return bool(gains.sum() > np.linalg.norm(np.bincount(groups, gains - gains.mean())))


def compute_accuracy(validation: LabelValidation) -> float | None:
    """Return the held-out accuracy, or None if no sample could be scored."""
    return float(_mark_correct(validation).mean()) if validation.predictions else None


def _mark_correct(validation: LabelValidation) -> NDArray:
    """Return 1.0 for each prediction whose best class is the ground truth, and 0.0 for the rest."""
    samples = validation.predictions
    return np.array([sample.result.best == sample.ground_truth for sample in samples], float)
