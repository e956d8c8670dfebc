"""The papers' classifiers that scikit-learn lacks, or for which it has no per-class score.

Each `decision_function` maps (sample, feature) to (sample, class). A higher score is likelier.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.class_weight import compute_sample_weight

_ELM_RIDGE = 1e-3  # with about one sample per neuron, exact weights are too large for float32


class NearestTauClassifier(ClassifierMixin, BaseEstimator):
    """Selects the class whose row of the causality matrix `tau` is nearest to a sample's links.

    `masks` marks each class's relevant links. Both arrays have shape (class, link). The distance is
    the mean squared difference under one mask, summed over the masks of all classes. Comparing each
    row only under its own mask would favor whichever mask holds the smallest links.
    """

    def __init__(self, tau: NDArray, masks: NDArray) -> None:
        self.tau, self.masks = tau, masks

    @property
    def link_weights(self) -> NDArray:
        """The weight of each link's squared difference in the distance."""
        return (self.masks / np.maximum(self.masks.sum(axis=1, keepdims=True), 1)).sum(axis=0)

    def decision_function(self, features: NDArray) -> NDArray:
        return -cdist(features, self.tau, "sqeuclidean", w=self.link_weights)


class NearestNeighborClassifier(KNeighborsClassifier):
    """Scores each class by the negated squared distance to its nearest training sample."""

    def __init__(self) -> None:
        super().__init__(n_neighbors=1)

    def fit(self, features: NDArray, labels: NDArray) -> "NearestNeighborClassifier":
        self.class_samples_ = [features[labels == label] for label in np.unique(labels)]
        return super().fit(features, labels)

    def decision_function(self, features: NDArray) -> NDArray:
        nearest = [cdist(features, rows, "sqeuclidean").min(axis=1) for rows in self.class_samples_]
        return -np.column_stack(nearest)


class ExtremeLearningMachine(ClassifierMixin, BaseEstimator):
    """A random layer of `hidden` tanh neurons, and ridge regression to one output per class."""

    def __init__(self, hidden: int, seed: int) -> None:
        self.hidden, self.seed = hidden, seed

    def fit(self, features: NDArray, labels: NDArray) -> "ExtremeLearningMachine":
        rng, feature_count = np.random.default_rng(self.seed), features.shape[1]
        # Scaled so that standardized features do not saturate the neurons.
        self.weights_ = rng.uniform(-1, 1, (feature_count, self.hidden)) / np.sqrt(feature_count)
        self.biases_ = rng.uniform(-1, 1, self.hidden)
        self.classes_ = np.unique(labels)
        targets = (labels[:, None] == self.classes_).astype(np.float64)
        self.output_layer_ = Ridge(_ELM_RIDGE, fit_intercept=False).fit(
            self._compute_activations(features), targets, compute_sample_weight("balanced", labels)
        )
        return self

    def decision_function(self, features: NDArray) -> NDArray:
        return self.output_layer_.predict(self._compute_activations(features))

    def _compute_activations(self, features: NDArray) -> NDArray:
        return np.tanh(features @ self.weights_ + self.biases_)
