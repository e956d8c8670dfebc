"""The peer that scenewise is compared with: MobileNetV3-Small and logistic regression."""

import os
from pathlib import Path

import cv2
import numpy as np
from sklearn.linear_model import LogisticRegression

from scenewise.backends.onnx_session import OnnxSession

MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)[:, None, None]
SCALE = 1 / (255 * np.array([0.229, 0.224, 0.225], np.float32)[:, None, None])


class Peer:
    """Until it is fitted, it has placeholder weights for eight classes, which suit timing."""

    def __init__(self):
        if "SCENEWISE_PEER" not in os.environ:
            raise SystemExit(
                "Set SCENEWISE_PEER to an ONNX export of timm/mobilenetv3_small_100.lamb_in1k "
                "without its last layer; see docs/performance.md."
            )
        self.network = OnnxSession(Path(os.environ["SCENEWISE_PEER"]).read_bytes())
        self._input = np.empty((1, 3, 224, 224), np.float32)
        self.classes, self.weights, self.bias = range(8), np.ones((8, 1024), np.float32), 0

    def extract_features(self, bgr):
        """Return the 1,024 pooled features of an image, normalized to unit length."""
        resized = cv2.resize(bgr, (224, 224), interpolation=cv2.INTER_LINEAR)
        planes = self._input[0]
        planes[2], planes[1], planes[0] = cv2.split(resized)
        planes -= MEAN
        planes *= SCALE
        features = self.network(self._input)[0]
        return features / np.linalg.norm(features)

    def fit(self, features, labels):
        """Fit the logistic regression to (sample, feature) rows, and return self."""
        regression = LogisticRegression(alpha=1 / 30, max_iter=1000).fit(features, labels)
        self.classes, self.bias = regression.classes_.tolist(), regression.intercept_
        self.weights = regression.coef_.astype(np.float32)
        if len(self.classes) == 2:  # scikit-learn then has one row of weights
            self.weights, self.bias = self.weights * [[-0.5], [0.5]], self.bias * [-0.5, 0.5]
        return self

    def compute_logits(self, features):
        """Return a logit per class, for one feature vector or for each row of them."""
        return features @ self.weights.T + self.bias

    def classify(self, bgr):
        """Return the top class of an image."""
        return self.classes[self.compute_logits(self.extract_features(bgr)).argmax()]
