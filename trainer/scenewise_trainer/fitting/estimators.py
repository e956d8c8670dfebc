"""Fit the classifiers that need every training row, and not only sufficient statistics."""

import warnings

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from scenewise_export.heads.estimators import ExtremeLearningMachine, NearestNeighborClassifier
from scenewise_trainer.recipe import ClassifierSettings

DEFAULT_ELM_NEURONS = 60


def fit_estimator(
    settings: ClassifierSettings, rows: NDArray, labels: NDArray, seed: int
) -> BaseEstimator:
    """Return the classifier that `settings` describes, fitted to `rows` (row, feature)."""
    if settings.kind == "nearest-neighbour":
        return NearestNeighborClassifier().fit(rows, labels)
    if settings.kind == "elm":
        neuron_count = settings.hidden or DEFAULT_ELM_NEURONS
        return ExtremeLearningMachine(neuron_count, seed).fit(rows, labels)
    if settings.kind == "svm":
        return SVC(
            C=settings.cost,
            kernel="poly",
            degree=settings.degree,
            gamma=1 / rows.shape[1],
            coef0=1,
            class_weight="balanced",
            decision_function_shape="ovo",
        ).fit(rows, labels)
    network = MLPClassifier(
        [settings.hidden or 2 * rows.shape[1] + 1],
        activation="tanh",
        solver="sgd",
        alpha=0,
        learning_rate_init=settings.learning_rate,
        momentum=settings.momentum,
        nesterovs_momentum=False,
        max_iter=settings.epochs,
        random_state=np.random.RandomState(np.random.MT19937(seed)),  # accepts seeds over 2³²
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # stopping at `epochs` is expected
        return network.fit(rows.astype(np.float32), labels)
