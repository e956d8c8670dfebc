"""Decides the status and label of a single frame."""

from collections.abc import Mapping

from scenewise.decision.results import Prediction, Result


def apply_thresholds(
    prediction: Prediction, thresholds: Mapping[str, float], is_frozen: bool = False
) -> Result:
    """Return the result for one frame, without reference to earlier frames.

    `thresholds` has the minimum score of each class. `is_frozen` comes from the freeze detector.
    """
    best, scores, novelty = prediction.best, prediction.scores, prediction.novelty
    result = Result("unknown", None, None, None, best, scores, novelty)
    if prediction.image_fault or is_frozen:
        result.status, result.reason = "blind", prediction.image_fault or "frozen"
    elif prediction.is_pending:
        result.reason = "pending"
    elif not novelty <= 1:  # negated so that NaN is out-of-distribution too
        result.reason = "unfamiliar"

    if prediction.cells:
        result.grid, confidence = prediction.cells.apply_thresholds(thresholds, not result.reason)
    else:
        confidence = scores[best] if scores[best] >= thresholds[best] else None
    if result.reason:
        return result
    if confidence is None:
        result.reason = "uncertain"
    else:
        result.status, result.label, result.confidence = "ok", best, confidence
    return result
