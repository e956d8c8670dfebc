"""Rank features by their information gain about the class, as the butterfly paper does in Weka."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy


def select_best_features(features: NDArray, labels: NDArray, count: int) -> NDArray[np.int64]:
    """Return the sorted indices of the `count` columns of `features` with the highest gain."""
    gains = np.array([compute_information_gain(column, labels) for column in features.T])
    return np.sort(np.argsort(-gains.round(9), kind="stable")[:count])


def compute_information_gain(values: NDArray, labels: NDArray) -> float:
    """Return H(class) − H(class | interval) in bits, with Fayyad and Irani's discretization.

    An interval of `values` is cut where that gains most, as long as the gain exceeds the
    description length of the cut.
    """
    order = np.argsort(values, kind="stable")
    run_ends = np.append(np.flatnonzero(np.diff(values[order])), len(values) - 1)
    # An interval is stored as its cumulative class counts, up to each of its distinct values.
    intervals = [np.cumsum(labels[order, None] == np.unique(labels), axis=0)[run_ends]]
    total_gain = 0.0
    while intervals:
        counts = intervals.pop()
        if len(counts) < 2:
            continue
        total, below = counts[-1], counts[:-1]
        gains = _count_bits(total) - _count_bits(below) - _count_bits(total - below)
        cut = int(gains.round(9).argmax())
        if gains[cut] > _compute_cut_cost(total, below[cut]):
            total_gain += gains[cut]
            intervals += [counts[: cut + 1], counts[cut + 1 :] - below[cut]]
    return total_gain / len(values)


def _count_bits(class_counts: NDArray) -> NDArray:
    """Return the entropy in bits of the counts along the last axis, times their sum."""
    total = class_counts.sum(axis=-1)
    return (xlogy(total, total) - xlogy(class_counts, class_counts).sum(axis=-1)) / np.log(2)


def _compute_cut_cost(total_counts: NDArray, below_counts: NDArray) -> float:
    """Return the description length in bits of a cut, from class counts in all and below it."""
    parts = np.array([total_counts, below_counts, total_counts - below_counts])
    class_counts = np.count_nonzero(parts, axis=1)
    total_bits, below_bits, above_bits = class_counts * _count_bits(parts) / parts.sum(axis=1)
    k = class_counts[0]
    partition_bits = k * np.log2(3) + np.log2(1 - 2 * 3.0**-k)  # log₂(3ᵏ − 2), without overflow
    return np.log2(total_counts.sum() - 1) + partition_bits - total_bits + below_bits + above_bits
