"""The export of a classification head with a linear classifier."""

import numpy as np
import onnx
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from scenewise.backends.onnx_session import OnnxSession
from scenewise.errors import ScenewiseError
from scenewise_export.heads.classification import FittedHead, export_head

COLUMNS = np.array([0, 2, 3, 5])


def transform_features(features):
    return (features[:, COLUMNS] - 5) * 2


def fit_head(class_count):
    """Return a head, and the features (sample, 6) to which it was fitted."""
    rng = np.random.default_rng(class_count)
    labels, means = np.arange(120) % class_count, rng.normal(5, 1, (class_count, 6))
    features = (means[labels] + rng.standard_normal((120, 6))).astype(np.float32)
    estimator = LinearDiscriminantAnalysis(solver="lsqr").fit(transform_features(features), labels)
    offset, scale, precisions = np.full(4, 5.0), np.full(4, 2.0), np.full((class_count, 6), 0.25)
    return FittedHead(COLUMNS, offset, scale, estimator, means, precisions), features


@pytest.mark.parametrize("class_count", [2, 3, 8])
def test_exported_head_matches_scikit_learn(class_count):
    head, features = fit_head(class_count)
    transformed = transform_features(features)
    *scores, novelty = OnnxSession(export_head(head, features))(features).T
    assert np.argmax(scores, axis=0).tolist() == head.estimator.predict(transformed).tolist()
    if class_count > 2:
        is_undamped = novelty <= 1
        expected = head.estimator.predict_proba(transformed[is_undamped])
        np.testing.assert_allclose(np.transpose(scores)[is_undamped], expected, atol=1e-4)
    distances = np.linalg.norm(features[:, None] - head.class_means, axis=2).min(axis=1)
    np.testing.assert_allclose(novelty, distances / 2, atol=1e-4)


def test_export_fails_if_graph_and_estimator_disagree():
    head, features = fit_head(3)
    decision_function = head.estimator.decision_function
    head.estimator.decision_function = lambda x: decision_function(x) + np.array([0.1, 0, 0])
    with pytest.raises(ScenewiseError, match="ONNX Runtime and scikit-learn"):
        export_head(head, features)


def test_ir_and_opset_versions_are_pinned():
    model = onnx.load_from_string(export_head(*fit_head(3)))
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    assert (model.ir_version, opsets) == (8, {"": 17, "ai.onnx.ml": 3})
