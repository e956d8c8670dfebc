"""The logits of each type of fitted classifier, computed with scikit-learn and as ONNX nodes.

A logit here is any score that is higher for a likelier class. Calibration converts it to a
probability. Every logit is continuous in the features, so rounding cannot make a score jump.
"""

import warnings
from copy import copy
from functools import singledispatch

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from scenewise_export.graph_builder import OPSETS, GraphBuilder
from scenewise_export.heads.estimators import (
    ExtremeLearningMachine,
    NearestNeighborClassifier,
    NearestTauClassifier,
)

with warnings.catch_warnings():  # skl2onnx imports a module that warns in scikit-learn 1.10
    warnings.filterwarnings("ignore", module="sklearn.experimental")
    from skl2onnx import to_onnx

_BINARY_FACTORS = np.array([-0.5, 0.5])  # for two classes, scikit-learn scores only the second


@singledispatch
def compute_logits(estimator: BaseEstimator, features: NDArray) -> NDArray:
    """Map `features` (sample, feature) to logits (sample, class), even for two classes."""
    scores = estimator.decision_function(features)
    return scores if scores.ndim == 2 else np.column_stack([-scores, scores])


@singledispatch
def add_logits(estimator: BaseEstimator, graph: GraphBuilder, x: str) -> str:
    """Add nodes that compute the logits of the tensor `x`, and return their output's name.

    They may differ from `compute_logits` by a constant per sample, which softmax ignores. This
    default converts a linear classifier. Each other type registers its own implementation.
    """
    sample = np.zeros((1, estimator.n_features_in_), np.float32)
    options = {"zipmap": False, "raw_scores": True}
    return graph.embed_model(to_onnx(estimator, sample, options=options, target_opset=OPSETS), x)[1]


@add_logits.register
def _add_nearest_tau_nodes(estimator: NearestTauClassifier, graph: GraphBuilder, x: str) -> str:
    # The squared distances are expanded without their term in x², which all classes share.
    weighted = estimator.tau * estimator.link_weights
    return graph.add("Gemm", x, 2 * weighted.T, -(weighted * estimator.tau).sum(axis=1))


@add_logits.register
def _add_neighbor_nodes(estimator: NearestNeighborClassifier, graph: GraphBuilder, x: str) -> str:
    class_logits = [
        graph.add("ReduceMax", graph.add("Gemm", x, 2 * rows.T, -(rows**2).sum(axis=1)), axes=[1])
        for rows in estimator.class_samples_
    ]
    return graph.add("Concat", *class_logits, axis=1)


@add_logits.register
def _add_elm_nodes(estimator: ExtremeLearningMachine, graph: GraphBuilder, x: str) -> str:
    activations = graph.add("Tanh", graph.add("Gemm", x, estimator.weights_, estimator.biases_))
    return graph.add("MatMul", activations, estimator.output_layer_.coef_.T)


@compute_logits.register
def _compute_mlp_logits(estimator: MLPClassifier, features: NDArray) -> NDArray:
    without_softmax = copy(estimator)
    without_softmax.out_activation_ = "identity"  # probabilities would round to 0 and 1
    outputs = without_softmax.predict_proba(features)
    return outputs if estimator.n_outputs_ > 1 else outputs[:, 1:] * _BINARY_FACTORS


@add_logits.register
def _add_mlp_nodes(estimator: MLPClassifier, graph: GraphBuilder, x: str) -> str:
    hidden_layer, last_layer = zip(estimator.coefs_, estimator.intercepts_, strict=True)
    outputs = graph.add("Gemm", graph.add("Tanh", graph.add("Gemm", x, *hidden_layer)), *last_layer)
    return outputs if estimator.n_outputs_ > 1 else graph.add("Mul", outputs, _BINARY_FACTORS)


def _index_class_pairs(class_count: int) -> tuple[NDArray, NDArray]:
    """Locate each class's margin against each other class among an SVC's one-vs-one margins.

    Return the margin's index, and the sign that makes it positive where the class wins. Both have
    shape (class_count, class_count − 1).
    """
    pairs = np.zeros((class_count, class_count), np.int64)
    pairs[np.triu_indices(class_count, 1)] = np.arange(class_count * (class_count - 1) // 2)
    rows, columns = np.nonzero(~np.eye(class_count, dtype=bool))
    signs = np.sign(columns - rows) * (1.0 if class_count > 2 else -1.0)  # a binary SVC negates it
    return (pairs + pairs.T)[rows, columns].reshape(class_count, -1), signs.reshape(class_count, -1)


@compute_logits.register
def _compute_svm_logits(estimator: SVC, features: NDArray) -> NDArray:
    """Return each class's smallest margin. A class that wins all its pairs has the top logit."""
    pairs, signs = _index_class_pairs(len(estimator.classes_))
    margins = estimator.decision_function(features).reshape(len(features), -1)
    return (margins[:, pairs] * signs).min(axis=2)


@add_logits.register
def _add_svm_nodes(estimator: SVC, graph: GraphBuilder, x: str) -> str:
    """Add the nodes of `_compute_svm_logits`, for an SVC with a polynomial kernel."""
    pairs, signs = _index_class_pairs(len(estimator.classes_))
    weights = np.zeros((len(estimator.support_), len(estimator.intercept_)))  # (vector, pair)
    vector_classes = np.repeat(np.arange(len(pairs)), estimator.n_support_)
    np.put_along_axis(weights, pairs[vector_classes], estimator.dual_coef_.T, axis=1)
    vectors = estimator.gamma * estimator.support_vectors_.T
    if estimator.degree == 1:  # each pair's weights sum to zero, so the kernel's constant drops out
        margins = graph.add("Gemm", x, vectors @ weights, estimator.intercept_)
    else:
        kernel = base = graph.add("Gemm", x, vectors, [float(estimator.coef0)])
        for _ in range(estimator.degree - 1):
            kernel = graph.add("Mul", kernel, base)
        margins = graph.add("Gemm", kernel, weights, estimator.intercept_)
    class_margins = graph.add("Mul", graph.add("Gather", margins, pairs, axis=1), signs)
    return graph.add("ReduceMin", class_margins, axes=[2], keepdims=0)
