"""The stateless work on one frame: predictions, and what identifies it in the training data."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.decision.results import Prediction
from scenewise.imaging.frame import Frame
from scenewise.imaging.resize import ResizedImage
from scenewise.imaging.view import View
from scenewise.media.images.reader import read_image
from scenewise_trainer.augmentation.corruptions import EVALUATION_CORRUPTIONS
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.pixels import compute_fingerprint
from scenewise_trainer.evaluation.leakage import TrainingRecord
from scenewise_trainer.evaluation.near_duplicates import Match
from scenewise_trainer.evaluation.tasks import EvaluationTask
from scenewise_trainer.grouping.covariance_descriptor import compute_signature

NO_CORRUPTION = "none"  # the name of the reference row, which has the same samples uncorrupted
# Pixels on the shorter side. Noise and blur are sized for a video camera, not for a photograph.
_MAX_CORRUPTION_SIZE = 1080


@dataclass(slots=True)
class FrameScores:
    """The predictions for one frame, and what is needed to group it and to detect leakage."""

    prediction: Prediction
    predictions_by_corruption: dict[str, Prediction]
    fingerprint: int  # computed as in training
    signature: NDArray | None = None  # of a still or a sampled frame
    match: Match | None = None  # with the training data; None if unsampled, or with an image fault
    true_indices: NDArray | None = None  # from the mask, if there is one


@dataclass(frozen=True)
class FrameScorer:
    """Scores frames in `view`, and under corruptions unless the seed is None. Thread-safe."""

    task: EvaluationTask
    view: View
    corruption_seed: int | None
    training_record: TrainingRecord

    def score_image_file(self, entry: DatasetEntry) -> FrameScores:
        """Return the scores of a still. Raise BadFrame if it or its mask cannot be read."""
        model, frame = self.task.model, read_image(entry.path)
        context = model.create_context(frame, self.view)
        scores = self.score_frame(frame, context.image, model.predict_context(context), entry)
        scores.true_indices = self.task.read_mask(entry, frame)
        if self.view != model.view:  # stills are grouped in the view in which they are scored
            scores.signature = compute_signature(frame, self.view)
        return scores

    def score_frame(
        self, frame: Frame, image: ResizedImage, prediction: Prediction, entry: DatasetEntry | None
    ) -> FrameScores:
        """Return the scores of `frame`, given its resized `image` and `prediction` in `view`.

        `entry` is None for a video frame that is not sampled. That skips the corruptions and the
        search of the training signatures.
        """
        model = self.task.model
        if self.view != model.view:  # the training record is of the model's own view
            image = model.extractor.preprocess_frame(frame, model.view)
        scores = FrameScores(prediction, {}, compute_fingerprint(image))
        if entry:
            if corrupted := self._predict_corrupted(frame, entry):
                scores.predictions_by_corruption = {NO_CORRUPTION: prediction} | corrupted
            scores.signature = compute_signature(frame, model.view)
            if not prediction.image_fault:
                scores.match = self.training_record.signatures.find_match(scores.signature, image)
        return scores

    def _predict_corrupted(self, frame: Frame, entry: DatasetEntry) -> dict[str, Prediction]:
        """Return the prediction under each corruption, by name.

        The generator is seeded by the pixels, so the draws depend on no file name or order.
        """
        names = [name for name in EVALUATION_CORRUPTIONS if self.task.can_corrupt(entry, name)]
        if self.corruption_seed is None or not names:
            return {}
        pixels = frame.pixels
        if (scale := _MAX_CORRUPTION_SIZE / min(frame.width, frame.height)) < 1:
            pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        rng = np.random.default_rng([self.corruption_seed, compute_fingerprint(pixels)])
        frames = ((name, Frame(EVALUATION_CORRUPTIONS[name](pixels, rng))) for name in names)
        return {name: self.task.model.predict(corrupted, self.view) for name, corrupted in frames}
