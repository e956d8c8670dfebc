"""Weighted sums of features by class, which determine a linear classifier.

Sums add across batches, folds and MPI ranks, so no rank needs to hold all the training rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import get_blas_funcs
from scipy.sparse import csc_array

from scenewise_trainer.mpi.cluster import Cluster


class ClassMoments(NamedTuple):
    """Weighted moments of the features. A class with no rows has zero weight, mean and variance."""

    weights: NDArray  # (class,)
    means: NDArray  # (class, feature)
    variances: NDArray  # (class, feature), or empty if the squares were not summed
    # About the class means, pooled over the classes. Only the lower triangle is valid.
    covariance: NDArray  # (feature, feature), or empty if the products were not summed


class SufficientStatistics(NamedTuple):
    """Accumulates weighted sums, separately for each part of the rows, such as each fold."""

    weights: NDArray  # (part, class)
    totals: NDArray  # (part, class, feature)
    squares: NDArray  # (part, class, feature)
    products: NDArray  # (part, feature, feature): lower triangles of the sums of x xᵀ

    @classmethod
    def create(
        cls, shape: tuple[int, ...], variances: bool, covariance: bool = True, dtype: type = float
    ) -> "SufficientStatistics":
        """Return statistics of no rows. `shape` has the numbers of parts, classes and features.

        `variances` and `covariance` say which second moments are needed. The sums for the others
        stay empty, and take no time or memory.
        """
        part_count, class_count, feature_count = shape
        square_shape = part_count, class_count, feature_count * variances
        product_shape = part_count, feature_count * covariance, feature_count * covariance
        shapes = shape[:2], shape, square_shape, product_shape
        return cls(*(np.zeros(array_shape, dtype) for array_shape in shapes))

    def add(self, part: int, rows: NDArray, labels: NDArray, row_weights: NDArray) -> None:
        """Add `rows`, with shape (row, feature), to one part. `labels` are class indices."""
        if not len(rows):
            return
        rows, class_count = rows.astype(self.totals.dtype, copy=False), self.weights.shape[1]
        column_starts = np.arange(len(rows) + 1)
        membership = csc_array((row_weights, labels, column_starts), (class_count, len(rows)))
        self.weights[part] += np.bincount(labels, row_weights, class_count)
        self.totals[part] += membership @ rows
        if self.squares.size:
            self.squares[part] += membership @ rows**2
        if self.products.size:
            # BLAS updates the triangle in place. A temporary matrix would double the time.
            syrk = get_blas_funcs("syrk", dtype=self.products.dtype)
            weighted_rows = rows * np.sqrt(row_weights)[:, None]
            syrk(1, weighted_rows.T, 1, self.products[part].T, overwrite_c=True)

    def allreduce(self, cluster: Cluster) -> None:
        """Sum the statistics over the ranks, in place. Every rank must call this."""
        cluster.allreduce_sum(self.weights, self.totals, self.squares, *self.products)

    def compute_moments(self, is_part_used: ArrayLike = (True,)) -> ClassMoments:
        """Return the moments of the rows in the parts that `is_part_used` marks."""
        factors = np.asarray(is_part_used, self.totals.dtype)
        weights, totals, squares, covariance = (np.tensordot(factors, sums, 1) for sums in self)
        divisors = np.where(weights > 0, weights, 1)[:, None]
        means = totals / divisors
        if covariance.size:
            covariance -= totals.T @ means
            covariance /= weights.sum()
        variances = np.maximum(squares / divisors - means**2, 0) if squares.size else squares
        return ClassMoments(weights, means, variances, covariance)
