"""The classification head, from features to scores and novelty, in NumPy and as an ONNX graph."""

from copy import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.base import BaseEstimator
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from scenewise.backends.onnx_session import OnnxSession
from scenewise.errors import ScenewiseError
from scenewise_export.graph_builder import GraphBuilder
from scenewise_export.heads.logits import add_logits, compute_logits

PARITY_TOLERANCE = 1e-3
DAMPING_POWER = 3


@dataclass(frozen=True)
class FittedHead:
    """Feature selection, standardization, a classifier and its calibration.

    A sample's distance is that to the nearest class mean, over all features, in units of that
    class's standard deviations. Its novelty is that distance divided by `novelty_limit`.

    Logits grow with the distance, although the classifier is less reliable there. So beyond a
    distance of 1, they are divided by distance ** DAMPING_POWER.

    In every method, `features` has shape (sample, feature).
    """

    columns: NDArray[np.int64]  # the indices of the selected features
    offset: NDArray
    scale: NDArray
    estimator: BaseEstimator
    class_means: NDArray  # a distilled model also has the class means of its unlabelled data
    class_precisions: NDArray  # each inverse variance, times the feature's weight in the distance
    temperature: float = 1.0
    novelty_limit: float = 1.0  # the distance beyond which a frame is out of distribution

    def compute_logits(self, features: NDArray) -> NDArray:
        """Return the damped logits as (sample, class), before the temperature is applied."""
        damping = np.maximum(self.compute_distances(features), 1) ** DAMPING_POWER
        return self.compute_undamped_logits(features) / damping[:, None]

    def compute_undamped_logits(self, features: NDArray) -> NDArray:
        """Return the estimator's own logits, as (sample, class)."""
        return compute_logits(self.estimator, self.transform_features(features))

    def transform_features(self, features: NDArray) -> NDArray:
        """Return the estimator's input: the selected columns, standardized."""
        return (features[:, self.columns] - self.offset) * self.scale

    def compute_distances(self, features: NDArray) -> NDArray:
        """Return each sample's distance to the nearest class mean."""
        return compute_nearest_mean_distances(features, self.class_means, self.class_precisions)

    def compute_outputs(self, features: NDArray) -> NDArray:
        """Return the graph's expected output, (sample, class + 1): the scores, then the novelty."""
        scores = softmax(self.compute_logits(features) / self.temperature, axis=1)
        return np.column_stack([scores, self.compute_distances(features) / self.novelty_limit])


def compute_nearest_mean_distances(
    features: NDArray, means: NDArray, precisions: NDArray
) -> NDArray:
    """Return each row's smallest diagonal Mahalanobis distance to a row of `means`.

    `features` has shape (sample, feature). `means` and `precisions` have shape (class, feature).
    """
    pairs = zip(means, precisions, strict=True)
    return np.sqrt(np.min([(features - mean) ** 2 @ weights for mean, weights in pairs], axis=0))


def export_head(head: FittedHead, samples: NDArray[np.float32]) -> bytes:
    """Return `head` as a serialized ONNX graph.

    Raise ScenewiseError unless ONNX Runtime reproduces its outputs on `samples` (sample, feature).
    """
    expected = head.compute_outputs(samples)
    serialized = _build_graph(head, expected.shape[1])
    check_parity(OnnxSession(serialized)(samples), expected)
    return serialized


def check_parity(actual: NDArray, expected: NDArray) -> None:
    """Raise ScenewiseError if an error exceeds PARITY_TOLERANCE, which is relative above 1."""
    error = np.abs(actual - expected) / np.maximum(expected, 1)
    if not np.all(error <= PARITY_TOLERANCE):
        raise ScenewiseError(
            f"ONNX Runtime and scikit-learn disagree on this model, by up to {error.max():.3g}, so "
            "it was not written. Try another classifier, or other versions of those libraries."
        )


def _build_graph(head: FittedHead, output_count: int) -> bytes:
    graph = GraphBuilder([None, head.class_means.shape[1]])
    centered, distance, damping = add_distance(graph, head.class_means, head.class_precisions)
    if isinstance(head.estimator, LinearDiscriminantAnalysis):
        logits = add_logits(_fold_transform_into_estimator(head), graph, centered)
    else:
        selected = graph.add("Gather", graph.input, head.columns, axis=1)
        standardized = graph.add("Mul", graph.add("Sub", selected, head.offset), head.scale)
        logits = add_logits(head.estimator, graph, standardized)
    tempered = graph.add("Div", logits, graph.add("Mul", damping, head.temperature))
    scores, novelty = graph.add("Softmax", tempered), graph.add("Div", distance, head.novelty_limit)
    return graph.serialize(graph.add("Concat", scores, novelty, axis=1), output_count)


def add_distance(graph: GraphBuilder, means: NDArray, precisions: NDArray) -> tuple[str, str, str]:
    """Add the nodes that apply `compute_nearest_mean_distances` to the graph's input.

    Return the names of three tensors: the input minus the mean of `means`, the distance, and the
    divisor that damps the logits.
    """
    # The squares are expanded into two matrix products. Centering limits cancellation in float32.
    center = means.mean(axis=0)
    means = means - center
    x = graph.add("Sub", graph.input, center)
    affine = graph.add("Gemm", x, -2 * (precisions * means).T, (precisions * means**2).sum(axis=1))
    squares = graph.add("Relu", graph.add("Gemm", graph.add("Mul", x, x), precisions.T, affine))
    distance = graph.add("Sqrt", graph.add("ReduceMin", squares, axes=[1]))
    damping = graph.add("Pow", graph.add("Max", distance, 1.0), float(DAMPING_POWER))
    return x, distance, damping


def _fold_transform_into_estimator(head: FittedHead) -> LinearDiscriminantAnalysis:
    """Return an equivalent linear classifier of all features, centered as in `add_distance`."""
    folded, center = copy(head.estimator), head.class_means.mean(axis=0)
    weights = folded.coef_ * head.scale
    folded.intercept_ = folded.intercept_ + weights @ (center[head.columns] - head.offset)
    folded.coef_, folded.n_features_in_ = np.zeros((len(weights), len(center))), len(center)
    folded.coef_[:, head.columns] = weights
    return folded
