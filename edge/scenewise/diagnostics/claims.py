"""States, as text, how reliable a model's `ok` labels are, from the evidence in its manifest."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from scenewise.common.formatting import format_count, format_percent, quote_names
from scenewise.model_format.manifest import JsonObject, Manifest

if TYPE_CHECKING:
    from scenewise.inference.model import Model

_LOW_COVERAGE = 0.5  # fraction of the held-out samples
_LISTED_CLASS_COUNT = 3  # in the advice on what to record
_CLASS_ADVICE = "Check those labels, and record them at more places."


def format_claim(manifest: Manifest) -> str:
    """Return a paragraph that says where the model gives `ok` labels, and on what evidence."""
    if manifest.evidence is None:
        return (
            "An earlier release trained this model. It may be confidently wrong at a new place, or "
            "behind a partly covered lens. Retrain it."
        )
    validation = manifest.validation
    sentences = [_format_precision_claim(validation)]
    if manifest.grid:
        if names := [name for name, threshold in manifest.thresholds.items() if threshold >= 1]:
            sentences.append(f"No cell gets the label {quote_names(*names)}. {_CLASS_ADVICE}")
    elif validation["precision"]["reached"] and (names := _list_ungeneralized_classes(manifest)):
        sentences.append(
            f"It answers {quote_names(*names)} only near its training images. {_CLASS_ADVICE}"
        )
    if not _has_fault_detectors(manifest):
        sentences.append(
            "It cannot detect a partly covered or sideways camera. For that, train with --copies."
        )
    return " ".join(sentences)


def list_validation_warnings(manifest: Manifest) -> Iterator[str]:
    """Yield warnings about unscored classes, a missed target precision and low coverage."""
    validation = manifest.validation
    if unscored := validation["unscored"]:
        consequence = ", so their cells count as errors" if validation.get("cells") else ""
        yield (
            f"Not scored: {quote_names(*unscored)}{consequence}. Images of one recording or place "
            "cannot validate each other. Add a second recording of each. If they are already "
            "independent, declare that with `group` in a CSV."
        )
    is_scored = validation["images"] and "precision" in validation
    if not (is_scored and (advice := _format_worst_confusion(validation["confusion"]))):
        return
    target = f"{100 * validation['precision']['wanted']:g}%"
    coverage = format_percent(validation["answered"])
    if _has_missed_precision(validation):
        yield (
            f"Do not count on `ok` being right {target} of the time: in cross-validation it was "
            f"{format_percent(validation['answered_accuracy'])}, at {coverage} coverage. {advice}"
        )
    elif validation["answered"] < _LOW_COVERAGE:
        yield (
            f"To keep `ok` right {target} of the time, the model's coverage is only {coverage} of "
            f"held-out {'cells' if 'cells' in validation else 'images'}. {advice}"
        )


def format_claim_with_warnings(manifest: Manifest) -> str:
    """Return `format_claim` and `list_validation_warnings` as one paragraph."""
    return " ".join([format_claim(manifest), *list_validation_warnings(manifest)])


def list_limitations(models: "Mapping[str, Model]") -> Iterator[str]:
    """Yield the claim and warnings of each model that has a limitation in deployment.

    The limitations are: no evidence, a class that does not generalize to new places, no image
    fault detectors, and a missed target precision.
    """
    for name, model in models.items():
        manifest = model.file.manifest
        if (
            manifest.evidence is None
            or _list_ungeneralized_classes(manifest)
            or not _has_fault_detectors(manifest)
            or _has_missed_precision(manifest.validation)
        ):
            yield f"Model {name or model.id}: {format_claim_with_warnings(manifest)}"


def _format_precision_claim(validation: JsonObject) -> str:
    """Return whether the held-out groups support the target precision at a new place."""
    precision, group_counts = validation["precision"], validation["class_groups"]
    target = f"{100 * precision['wanted']:g}%"
    if precision["reached"]:
        return (
            f"At a new place, `ok` should be right {target} of the time. From the predictions in "
            f"{format_count(precision['groups'], 'held-out group')}, the estimated lower bound is "
            f"{format_percent(precision['lower_bound'])}."
        )
    rarest_classes = sorted(group_counts, key=group_counts.get)[:_LISTED_CLASS_COUNT]
    return (
        "The model answers only near its training images: its held-out groups do not show that "
        f"`ok` would be right {target} of the time at a new place. Record more separate places, "
        f"starting with {quote_names(*rarest_classes)}, or lower --precision."
    )


def _list_ungeneralized_classes(manifest: Manifest) -> list[str]:
    """Return the classes that are `ok` only near their training images."""
    assert manifest.evidence is not None
    pairs = zip(manifest.classes, manifest.evidence["generalizes"], strict=True)
    return [name for name, generalizes in pairs if not generalizes]


def _has_fault_detectors(manifest: Manifest) -> bool:
    """Return whether training used augmentation, without which it fits no image fault detector."""
    return bool(manifest.kinds_tried)


def _has_missed_precision(validation: JsonObject) -> bool:
    """Return whether the precision of `ok` labels is clearly below the target.

    That is so if its whole confidence interval is below the target, or if the error rate is more
    than twice the allowed one.
    """
    if (measured := validation.get("answered_accuracy")) is None:
        return False
    target = validation["precision"]["wanted"]
    _, upper_bound = validation["answered_accuracy_interval"]
    return upper_bound < target or 1 - measured > 2 * (1 - target)


def _format_worst_confusion(confusion: Mapping[str, Mapping[str, int]]) -> str:
    """Return advice on the highest error rate in `confusion[actual][predicted]`, or "" if none."""
    error_rates = {
        (actual, predicted): count / sum(row.values())
        for actual, row in confusion.items()
        for predicted, count in row.items()
        if predicted != actual
    }
    if not error_rates:
        return ""
    actual, predicted = map(quote_names, max(error_rates, key=error_rates.__getitem__))
    return (
        f"The model most often misclassifies {actual} as {predicted}: check their labels, and "
        "record both at more places."
    )
