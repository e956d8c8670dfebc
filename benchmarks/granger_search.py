"""A grid search for the scenery paper's 96% accuracy, run by `benchmarks.reproduce search`.

It tries every setting that the paper leaves open, under every rule for applying the per-class masks
to a query. For speed, it calls the pipeline's steps directly.
"""

from collections import Counter
from itertools import chain, product

import numpy as np

from benchmarks import common
from scenewise.features.blocks import Causality
from scenewise.features.causality import compute_lagged_moments, compute_tau_row
from scenewise.features.dictionary import TextureDictionary
from scenewise.features.hsi import PAPER_HSI_RANGES, HsiWindows
from scenewise.imaging.resize import resize_frame
from scenewise.imaging.view import View
from scenewise.media.images.reader import read_image
from scenewise_export.heads.estimators import NearestTauClassifier
from scenewise_trainer.datasets.folds import FOLD_COUNT, assign_folds
from scenewise_trainer.fitting.genetic import build_fitness_function, evolve_mask

NATURAL_CLASSES = ("coast", "forest", "mountain", "opencountry")
GRID_SHAPES = ((10, 9), (16, 12), (32, 16), (16, 32), (64, 32), (128, 64))
WINDOW_SIZES = (2, 4, 8)
LAGS = (1, 2, 4, 8)
SHIFTS = ((2, 5), (10, 37), (50, 11))  # the paper's M and d
HSI_RANGES = np.array(list(PAPER_HSI_RANGES.values()), np.float32)
LEAKING_RULE = "the true class's mask (leaks the label)"


def predict_by_rule(queries, ground_truth, tau, masks):
    """Return each rule's predicted class indices. Only LEAKING_RULE reads `ground_truth`."""
    squared_errors = (queries[:, None] - tau) ** 2
    # Indexed by (query, mask, row of τ).
    distances = np.einsum("qrl,ml->qmr", squared_errors, masks.astype(float)) + 1e-12
    diagonal = distances.diagonal(axis1=1, axis2=2)
    nearest_other = np.where(np.eye(len(tau), dtype=bool), np.inf, distances).min(axis=2)
    summed_scores = NearestTauClassifier(tau, masks).decision_function(queries)
    return {
        "no mask": squared_errors.sum(axis=2).argmin(axis=1),
        "union of the masks": (squared_errors @ masks.any(axis=0)).argmin(axis=1),
        "rows zeroed as in Table 5": ((queries[:, None] - tau * masks) ** 2).sum(axis=2).argmin(1),
        "each row over its own mask": (diagonal / masks.sum(axis=1)).argmin(axis=1),
        "best margin under its own mask": (diagonal / nearest_other).argmin(axis=1),
        "sum over all masks": summed_scores.argmax(axis=1),
        LEAKING_RULE: distances[np.arange(len(queries)), ground_truth].argmin(axis=1),
    }


def cross_validate(moments, queries, labels, folds):
    """Return each rule's accuracy in percent."""
    accuracies = Counter()
    for fold in range(FOLD_COUNT):
        class_members = [(folds != fold) & (labels == label) for label in np.unique(labels)]
        class_moments = [moments[members].mean(axis=0) for members in class_members]
        tau = np.array([compute_tau_row(mean, len(HSI_RANGES)) for mean in class_moments])
        masks, ground_truth = [], labels[folds == fold]
        for label, members in enumerate(class_members):
            fitness = build_fitness_function(tau, label, queries[members])
            rng = np.random.default_rng([0, fold, label])
            masks.append(evolve_mask(fitness, tau.shape[1], 21, 100, rng)[0])
        by_rule = predict_by_rule(queries[folds == fold], ground_truth, tau, np.array(masks))
        for rule, predictions in by_rule.items():
            accuracies[rule] += 100 * (predictions == ground_truth).sum() / len(labels)
    return accuracies


def search_settings():
    """Yield the description of each setting, and each rule's accuracy with it."""
    class_files = [common.find_files(f"scenes8/{name}") for name in NATURAL_CLASSES]
    labels = np.repeat(range(len(class_files)), [len(files) for files in class_files])
    images = [resize_frame(read_image(file), View(), 256) for file in chain(*class_files)]
    folds = assign_folds(labels, np.arange(len(labels)), seed=0)
    for grid, window in product(GRID_SHAPES, WINDOW_SIZES):
        descriptors = list(map(HsiWindows(*grid, window), images))
        for lag, (shifts, step) in product(LAGS, SHIFTS):
            block = Causality(
                dictionary="hsi", scans=("columns",), shifts=shifts, step=step, covariance=False
            )
            dictionary = TextureDictionary(tuple(PAPER_HSI_RANGES), HSI_RANGES, lag)
            order = block.get_scan_orders(descriptors[0])[0]
            all_series = (block.compute_series(cells, HSI_RANGES) for cells in descriptors)
            moments = [compute_lagged_moments(series[:, order], lag) for series in all_series]
            queries = [block.compute_features(cells, dictionary) for cells in descriptors]
            setting = f"grid {grid[0]}×{grid[1]}, window {window}, lag {lag}, M {shifts}, d {step}"
            yield setting, cross_validate(np.array(moments), np.array(queries), labels, folds)


def main():
    results, rows = dict(search_settings()), []
    for rule in next(iter(results.values())):
        accuracies = {setting: by_rule[rule] for setting, by_rule in results.items()}
        quantiles = np.quantile(list(accuracies.values()), [0, 0.5, 1])
        rows.append([rule, *common.format_values(quantiles), max(accuracies, key=accuracies.get)])
    header = ["Rule", "Worst", "Median", "Best", "Best setting"]
    common.print_table(f"`granger` over {len(results)} settings, cross-validation", header, rows)
