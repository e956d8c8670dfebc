"""Fit the student's linear layer to the teacher's logits, by ridge regression from statistics.

An augmented sample's target is the teacher's output for the original image.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.errors import ScenewiseError
from scenewise_export.heads.classification import FittedHead
from scenewise_trainer.datasets.folds import SPLIT_COUNT
from scenewise_trainer.datasets.samples import subsample_evenly
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.fitting.cross_validation import LabelSplit, find_used_variants
from scenewise_trainer.fitting.evidence import MAX_CANDIDATES, add_exemplars
from scenewise_trainer.fitting.feature_loader import FeatureLoader
from scenewise_trainer.fitting.heads import shrink_class_variances
from scenewise_trainer.fitting.lda import LinearClassifier, solve_shrunk_covariance
from scenewise_trainer.fitting.sufficient_statistics import ClassMoments, SufficientStatistics
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.recipe import Recipe

SHRINKAGE = 0.25  # more suits new locations, and less suits those in the unlabelled data
MAX_UNLABELLED_WEIGHT = 5  # of all unlabelled frames together, relative to the labelled samples


class DistillationExamples(NamedTuple):
    """The labelled or the unlabelled samples that the student learns from."""

    dataset: DescriptorDataset  # with the student's descriptors
    targets: list[NDArray]  # the teacher's logits by split, as (sample, class)
    is_used: NDArray[np.bool_]  # (split, sample)


def check_student_recipe(recipe: Recipe) -> None:
    """Raise ScenewiseError unless a model of `recipe` can be a student."""
    if recipe.blocks.large_network:
        raise ScenewiseError(
            "--unlabelled distills `accurate` into a smaller model, but this method has a "
            "`large_network` like the teacher's. Leave out --unlabelled, or use --method hybrid."
        )
    if recipe.classifier.kind != "linear":
        raise ScenewiseError(
            f"--unlabelled needs the linear classifier, but `classifier.kind` is "
            f"{recipe.classifier.kind!r}. Leave out --unlabelled, or use --method hybrid."
        )


def fit_student_splits(
    baseline_splits: list[LabelSplit],
    labelled: DistillationExamples,
    unlabelled: DistillationExamples,
    exemplar_labels: NDArray,
    cluster: Cluster,
) -> list[LabelSplit]:
    """Return `baseline_splits` with heads that are fitted to the targets of both sets of examples.

    Each split keeps its fitted blocks, its feature selection and its augmentation kinds. Its
    exemplars gain unlabelled frames under their `exemplar_labels`, which has shape (split, frame),
    with −1 for a frame that must not become an exemplar.
    """
    fitters = [_StudentHeadFitter(split.head, len(split.classes)) for split in baseline_splits]
    sample_weights = [
        compute_sample_weights(labelled, unlabelled, index, split.classes)
        for index, split in enumerate(baseline_splits)
    ]
    recipes = [split.recipe for split in baseline_splits]
    is_variant_used = find_used_variants(labelled.dataset.recipe, recipes)
    blocks = [split.blocks for split in baseline_splits]
    for source, examples in enumerate((labelled, unlabelled)):
        loader = FeatureLoader(examples.dataset, blocks, cluster)
        selection = examples.is_used.any(axis=0)
        for batch in loader.iter_batches(include_augmented=True, selection=selection):
            is_used = examples.is_used[:, batch.sample_indices]
            is_used &= is_variant_used[:, batch.variant_indices]
            for index, (fitter, mask) in enumerate(zip(fitters, is_used, strict=True)):
                samples, rows = batch.sample_indices[mask], batch.assemble_features(index)[mask]
                targets = examples.targets[index][samples]
                fitter.add_examples(rows, targets, sample_weights[index][source][samples])
                if examples is unlabelled:
                    fitter.unlabelled.add(0, rows, targets.argmax(axis=1), np.ones(len(rows)))
    for fitter in fitters:
        fitter.allreduce(cluster)

    def fit_split(index: int) -> LabelSplit:
        recipe, key = recipes[index], "classifier.shrinkage"
        if key in recipe.tuned:
            tuned_keys = tuple(other_key for other_key in recipe.tuned if other_key != key)
            recipe = replace(recipe.replace_value(key, SHRINKAGE), tuned=tuned_keys)
        weights, _ = loader.compute_weights(recipe, index)
        head = fitters[index].fit_head(recipe.classifier.shrinkage)
        moments = fitters[index].unlabelled.compute_moments()
        head = _add_novelty_centers(head, moments, weights, is_variant_used[index].sum())
        return replace(baseline_splits[index], recipe=recipe, head=head)

    loader = FeatureLoader(unlabelled.dataset, blocks, cluster)
    return _extend_exemplars(cluster.map(fit_split, range(SPLIT_COUNT)), loader, exemplar_labels)


def _extend_exemplars(
    splits: list[LabelSplit], loader: FeatureLoader, labels: NDArray
) -> list[LabelSplit]:
    """Return `splits` with more exemplars: the frames of `loader` whose `labels` are not −1."""
    selection = np.zeros(labels.shape[1], bool)
    selection[subsample_evenly(np.flatnonzero((labels >= 0).any(axis=0)), MAX_CANDIDATES)] = True
    if not selection.any():
        return splits
    tables = loader.gather_training_rows(selection, stride=splits[0].evidence.exemplars.stride)

    def extend_split(index: int) -> LabelSplit:
        (frames, rows), evidence = tables.pop(index), splits[index].evidence
        row_labels = labels[index, frames]
        has_label = row_labels >= 0
        exemplars = add_exemplars(evidence.exemplars, rows[has_label], row_labels[has_label])
        return replace(splits[index], evidence=replace(evidence, exemplars=exemplars))

    return loader.cluster.map(extend_split, range(SPLIT_COUNT))


def compute_sample_weights(
    labelled: DistillationExamples, unlabelled: DistillationExamples, split: int, classes: NDArray
) -> tuple[NDArray, NDArray]:
    """Return the weight of each labelled sample, and of each unlabelled frame, in one split.

    `split` is its index, and `classes` are those that it trains on. The weights balance them. An
    unlabelled frame counts under the teacher's best class.
    """
    labels = labelled.dataset.samples.labels
    label_counts = np.bincount(labels[labelled.is_used[split]], minlength=labels.max() + 1)
    frame_classes = unlabelled.targets[split].argmax(axis=1)
    used_frame_classes = frame_classes[unlabelled.is_used[split]]
    frame_counts = np.bincount(used_frame_classes, minlength=len(classes))
    total_counts = label_counts[classes] + frame_counts
    unlabelled_weight = min(total_counts.sum() / label_counts.sum(), MAX_UNLABELLED_WEIGHT)
    return 1 / np.maximum(label_counts, 1)[labels], unlabelled_weight / total_counts[frame_classes]


class _StudentHeadFitter:
    """Accumulates one split's examples. `baseline_head` selects and standardizes the features."""

    def __init__(self, baseline_head: FittedHead, class_count: int) -> None:
        self._head, input_count = baseline_head, len(baseline_head.columns)
        self._inputs = SufficientStatistics.create((1, 1, input_count), variances=False)
        # The weighted sums of each target times each input, and in the last column of each target.
        self._target_sums = np.zeros((class_count, input_count + 1))
        # Of all features of the unlabelled frames, by the teacher's best class.
        shape = 1, class_count, baseline_head.class_means.shape[1]
        self.unlabelled = SufficientStatistics.create(shape, variances=True, covariance=False)

    def add_examples(self, rows: NDArray, targets: NDArray, weights: NDArray) -> None:
        """Add features `rows` and their `targets` to the regression's statistics."""
        inputs = self._head.transform_features(rows)
        self._inputs.add(0, inputs, np.zeros(len(rows), int), weights)
        self._target_sums += targets.T * weights @ np.column_stack([inputs, np.ones(len(rows))])

    def allreduce(self, cluster: Cluster) -> None:
        """Sum all statistics over the ranks, in place. Every rank must call this."""
        cluster.allreduce_sum(*self._inputs, *self.unlabelled, self._target_sums)

    def fit_head(self, shrinkage: float) -> FittedHead:
        """Return the baseline head with the ridge regression as its estimator."""
        moments = self._inputs.compute_moments()
        target_moments = self._target_sums / moments.weights[0]
        input_mean, target_mean = moments.means[0], target_moments[:, -1]
        cross_covariance = target_moments[:, :-1] - np.outer(target_mean, input_mean)
        cross_covariance *= 1 - shrinkage
        coefficients = solve_shrunk_covariance(moments.covariance, cross_covariance, shrinkage)
        classifier = LinearClassifier(coefficients, target_mean - coefficients @ input_mean)
        return replace(self._head, estimator=classifier.to_estimator())


def _add_novelty_centers(
    head: FittedHead, moments: ClassMoments, feature_weights: NDArray, variant_count: int
) -> FittedHead:
    """Return `head` with each class mean in `moments` as one more center to measure novelty from.

    `moments` are of the unlabelled data, in which each frame gave `variant_count` rows.
    """
    is_present = moments.weights > 0
    feature_shares = feature_weights**2 / (feature_weights**2).sum()
    pooled_variances = (feature_shares / head.class_precisions).mean(axis=0)
    frame_counts = moments.weights / variant_count
    variances = shrink_class_variances(moments.variances, frame_counts, pooled_variances)
    return replace(
        head,
        class_means=np.vstack([head.class_means, moments.means[is_present]]),
        class_precisions=np.vstack([head.class_precisions, feature_shares / variances[is_present]]),
    )
