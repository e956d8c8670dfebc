"""Fit each split's cell classifier: LDA from statistics by fold, followed by matrix scaling."""

from collections import ChainMap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.inference.evidence import FAULTS
from scenewise_export.heads.grid import FittedGridHead
from scenewise_trainer.datasets.folds import FOLD_COUNT, SPLIT_COUNT
from scenewise_trainer.datasets.samples import subsample_evenly
from scenewise_trainer.fitting.blocks import fit_blocks
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.cross_validation import FittedSplit, find_used_variants
from scenewise_trainer.fitting.evidence import GRID_RADIUS, fit_detector, fit_evidence
from scenewise_trainer.fitting.feature_loader import FeatureLoader
from scenewise_trainer.fitting.heads import compute_novelty_precisions
from scenewise_trainer.fitting.lda import LinearClassifier, fit_lda
from scenewise_trainer.fitting.sufficient_statistics import SufficientStatistics
from scenewise_trainer.fitting.training_sets import TrainingSetBuilder
from scenewise_trainer.grid.cell_features import CellSampler
from scenewise_trainer.grid.matrix_scaling import apply_matrix_scaling
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.mpi.stage_timer import time_stage

# Neighboring cells are highly correlated, so only some of each image's cells are used.
CELLS_PER_IMAGE, CELLS_PER_AUGMENTED_IMAGE = 128, 12
SCALING_LOGIT_COUNT = 350_000  # cells × classes, on which matrix scaling is fitted
DETECTOR_CELL_COUNT = 2000  # from each of the original, the augmented and the covered images
_BATCH_CELL_COUNT = 1024

GridSplit = FittedSplit[FittedGridHead]


class _ScoredCells(NamedTuple):
    """Labelled cells, with the logits that each split's discriminant gives them."""

    sample_indices: NDArray[np.int64]
    labels: NDArray[np.int64]
    logits: NDArray[np.float32]  # (cell, split, class)


def fit_grid_splits(context: FittingContext) -> list[GridSplit]:
    """Return every split of a grid model. Its novelty and evidence are those of the whole frame."""
    dataset, folds, cluster = context.dataset, context.folds, context.cluster
    recipe, recipes = dataset.recipe, [dataset.recipe] * SPLIT_COUNT
    blocks = fit_blocks(context)
    loader = FeatureLoader(dataset, blocks, cluster, folds)
    sampler = CellSampler(dataset, context.seed)
    builder = TrainingSetBuilder(loader, find_used_variants(recipe, recipes), with_covariance=False)
    discriminants = _fit_discriminants(sampler, context)
    cells = _score_cells(sampler, discriminants, cluster)
    cover_detectors = _fit_cover_detectors(sampler, context)
    exemplar_labels = np.zeros_like(dataset.samples.labels)  # a frame has no single class
    evidence = fit_evidence(loader, recipes, exemplar_labels, GRID_RADIUS)

    def fit_split(index: int) -> GridSplit:
        is_training = folds.get_training_mask(index)[cells.sample_indices]
        logits, labels = cells.logits[is_training, index], cells.labels[is_training]
        coefficients, intercepts = apply_matrix_scaling(discriminants[index], logits, labels)
        coefficients = np.vstack([coefficients, cover_detectors[index][:-1]])
        intercepts = np.append(intercepts, cover_detectors[index][-1])
        frames = builder.build(index)
        weights, _ = loader.compute_weights(recipe, index)
        precisions = compute_novelty_precisions(frames, weights)
        head = FittedGridHead(sampler.layout, coefficients, intercepts, frames.means, precisions)
        return FittedSplit(recipe, blocks[index], frames.classes, head, evidence[index])

    with time_stage("Fitting classifiers"):
        return cluster.map(fit_split, range(SPLIT_COUNT))


@time_stage("Fitting discriminants")
def _fit_discriminants(sampler: CellSampler, context: FittingContext) -> list[LinearClassifier]:
    """Return each split's LDA of cells, from statistics that have one part for each fold.

    The priors are the classes' frequencies, so a rare class does not take a common one's cells.
    """
    shape = FOLD_COUNT, len(context.dataset.samples.classes), sampler.layout.feature_count
    statistics = SufficientStatistics.create(shape, variances=False)
    pending_cells: dict[int, list[tuple[NDArray, NDArray]]] = {}

    def flush_fold(fold: int) -> None:
        rows, labels = map(np.concatenate, zip(*pending_cells.pop(fold), strict=True))
        statistics.add(fold, rows, labels, np.ones(len(labels)))

    for sample, variant, descriptors in sampler.dataset.iter_rows(include_augmented=True):
        count = CELLS_PER_AUGMENTED_IMAGE if variant else CELLS_PER_IMAGE
        batch = pending_cells.setdefault(fold := int(context.folds.sample_folds[sample]), [])
        batch.append(sampler.sample_cells(descriptors, count, sample, variant))
        if sum(len(labels) for _, labels in batch) >= _BATCH_CELL_COUNT:
            flush_fold(fold)
    for fold in list(pending_cells):
        flush_fold(fold)
    statistics.allreduce(context.cluster)

    def fit_split(index: int) -> LinearClassifier:
        moments = statistics.compute_moments(np.arange(FOLD_COUNT) != index)
        priors = moments.weights / moments.weights.sum()
        return fit_lda(moments, priors, context.dataset.recipe.classifier.shrinkage)

    return context.cluster.map(fit_split, range(SPLIT_COUNT))


@time_stage("Scoring cells")
def _score_cells(
    sampler: CellSampler, discriminants: list[LinearClassifier], cluster: Cluster
) -> _ScoredCells:
    """Return every split's logits for a bounded sample of all ranks' cells."""
    coefficients, intercepts = map(np.array, zip(*discriminants, strict=True))
    weights = coefficients.reshape(-1, sampler.layout.feature_count).T
    count = -(-SCALING_LOGIT_COUNT // (intercepts.shape[1] * len(sampler.dataset.samples)))
    local_cells = {}
    for sample, _, descriptors in sampler.dataset.iter_rows():
        rows, labels = sampler.sample_cells(descriptors, count, sample)
        logits = (rows @ weights).reshape(-1, *intercepts.shape) + intercepts
        local_cells[sample] = np.full(len(labels), sample), labels, logits.astype(np.float32)
    cells = ChainMap(*cluster.allgather(local_cells))
    in_sample_order = (cells[sample] for sample in sorted(cells))
    return _ScoredCells(*map(np.concatenate, zip(*in_sample_order, strict=True)))


@time_stage("Fitting cover detectors")
def _fit_cover_detectors(sampler: CellSampler, context: FittingContext) -> list[NDArray]:
    """Return each split's detector of covered cells: its coefficients, followed by its bias."""
    sample_count, augment = len(sampler.dataset.samples), sampler.dataset.recipe.augment
    if not augment.copies:  # then there are no synthetic covers to learn from
        return [np.zeros(sampler.layout.feature_count + 1)] * SPLIT_COUNT
    sample_indices = subsample_evenly(np.arange(sample_count), DETECTOR_CELL_COUNT)
    covered_variant = 1 + augment.copies + FAULTS.index("covered")
    selection = np.zeros((sample_count, covered_variant + 1), bool)
    for variants in (0, 1 + sample_indices % augment.copies, covered_variant):
        selection[sample_indices, variants] = True
    count = DETECTOR_CELL_COUNT // len(sample_indices)
    local_rows = {
        (sample, variant): sampler.sample_cells(descriptors, count, sample, variant)[0]
        for sample, variant, descriptors in sampler.dataset.iter_rows(selection=selection)
    }
    rows_by_image = ChainMap(*context.cluster.allgather(local_rows))

    def fit_split(index: int) -> NDArray:
        clean_rows: list[NDArray] = []
        covered_rows: list[NDArray] = []
        for sample, variant in sorted(rows_by_image):  # so that the rank count does not matter
            if context.folds.sample_folds[sample] != index:
                rows = covered_rows if variant == covered_variant else clean_rows
                rows.append(rows_by_image[sample, variant])
        return fit_detector(np.vstack(clean_rows), np.vstack(covered_rows))

    return context.cluster.map(fit_split, range(SPLIT_COUNT))
