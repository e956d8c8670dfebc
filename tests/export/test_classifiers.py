"""The logits of the papers' classifiers, in scikit-learn and in ONNX."""

import numpy as np
import pytest
from scipy.special import softmax

from scenewise.backends.onnx_session import OnnxSession
from scenewise_export.graph_builder import GraphBuilder
from scenewise_export.heads.estimators import NearestTauClassifier
from scenewise_export.heads.logits import add_logits, compute_logits
from scenewise_trainer.fitting.estimators import fit_estimator
from scenewise_trainer.recipe import ClassifierSettings

SETTINGS = {
    "nearest-neighbour": ClassifierSettings("nearest-neighbour"),
    "svm": ClassifierSettings("svm"),
    "cubic svm": ClassifierSettings("svm", degree=3),
    "mlp": ClassifierSettings("mlp", epochs=60),
    "elm": ClassifierSettings("elm", hidden=20),
}


def generate_blobs(class_count, seed):
    """Return features (sample, 6) in Gaussian clusters of unequal size, and their labels."""
    labels = np.repeat(np.arange(class_count), 30 + 5 * np.arange(class_count))
    return 3 * np.eye(6)[labels] + np.random.default_rng(seed).normal(size=(len(labels), 6)), labels


def compute_onnx_scores(estimator, features, class_count):
    graph = GraphBuilder([None, features.shape[1]])
    scores = graph.add("Softmax", add_logits(estimator, graph, graph.input), axis=1)
    return OnnxSession(graph.serialize(scores, class_count))(features.astype(np.float32))


@pytest.mark.parametrize("class_count", [2, 3, 5])
@pytest.mark.parametrize("name", SETTINGS)
def test_classifier_learns_and_matches_its_graph(name, class_count):
    estimator = fit_estimator(SETTINGS[name], *generate_blobs(class_count, 0), seed=2**40)
    features, labels = generate_blobs(class_count, 1)
    logits = compute_logits(estimator, features)
    assert np.mean(logits.argmax(axis=1) == labels) > 0.8
    actual = compute_onnx_scores(estimator, features, class_count)
    assert actual == pytest.approx(softmax(logits, 1), abs=1e-4)
    if hasattr(estimator, "predict"):
        # An SVM's votes and margins must agree only where one class wins all its pairs.
        comparable = logits.max(axis=1) > 0 if "svm" in name else slice(None)
        assert (logits.argmax(axis=1) == estimator.predict(features))[comparable].all()


@pytest.mark.parametrize("name", ["svm", "elm"])
def test_minority_class_is_predicted_despite_imbalance(name):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [1000, 40])
    training_noise, test_noise = rng.normal(size=(2, len(labels), 2))
    estimator = fit_estimator(SETTINGS[name], training_noise + labels[:, None], labels, seed=0)
    assert np.mean(compute_logits(estimator, test_noise + 1).argmax(axis=1)) > 0.55


def test_default_mlp_has_leaf_paper_size_and_exports_its_probabilities():
    features, labels = generate_blobs(2, 0)
    mlp = fit_estimator(ClassifierSettings("mlp"), features, labels, seed=0)
    assert mlp.coefs_[0].shape == (6, 2 * 6 + 1)
    expected = mlp.predict_proba(features)
    assert compute_onnx_scores(mlp, features, 2) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("class_count", [2, 4])
def test_nearest_tau_sums_distances_over_all_masks(class_count):
    rng = np.random.default_rng(0)
    tau, queries = rng.random((class_count, 12)), rng.random((9, 12))
    estimator = NearestTauClassifier(tau, masks := rng.random((class_count, 12)) < 0.5)
    expected = -sum(((queries[:, None] - tau)[..., mask] ** 2).mean(axis=2) for mask in masks)
    assert compute_logits(estimator, queries) == pytest.approx(expected)
    actual = compute_onnx_scores(estimator, queries, class_count)
    assert actual == pytest.approx(softmax(expected, 1), 1e-4)
