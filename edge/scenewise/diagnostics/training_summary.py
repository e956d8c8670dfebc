"""Formats the training results in a model's manifest as lines of text."""

from collections.abc import Iterator

from scenewise.common.formatting import format_count, format_percent, format_scores
from scenewise.common.sanitization import escape_unprintable
from scenewise.diagnostics.claims import format_claim, list_validation_warnings
from scenewise.model_format.manifest import Manifest

# Keys of the manifest's `teaching` section that count the frames that the teacher rejected.
_REJECTION_REASONS = {"unfamiliar": "out-of-distribution", "blind": "with an image fault"}


def format_training_summary(manifest: Manifest) -> Iterator[str]:
    """Yield the precision claim and warnings, then the scores, tuning and distillation results."""
    validation = manifest.validation
    yield format_claim(manifest)
    yield from list_validation_warnings(manifest)
    yield from format_scores(validation, "Cross-validated accuracy")
    if groups := validation.get("class_groups"):  # absent from the first release's models
        counts = ", ".join(f"{escape_unprintable(name)} {count}" for name, count in groups.items())
        yield f"Groups of related images, which are never split between folds: {counts}"
        yield from format_tuning_summary(manifest)
    yield from format_distillation_summary(manifest)
    if validation["skipped"]:
        yield f"Could not use all of {validation['skipped']} file(s)"


def format_tuning_summary(manifest: Manifest) -> Iterator[str]:
    """Yield the hyperparameters that tuning chose, omitting those that the recipe fixed."""
    recipe, tuned_keys = manifest.recipe, manifest.recipe["tuned"]
    if "max_aspect" in tuned_keys:
        crop = "the central square" if recipe["max_aspect"] == 1 else "the whole frame"
        yield f"The model's input is {crop}"
    choices = []
    if "classifier.shrinkage" in tuned_keys:
        choices.append(f"shrinkage {recipe['classifier']['shrinkage']:g}")
    for name, block in recipe["blocks"].items():
        if f"blocks.{name}.weight" in tuned_keys:
            choices.append(f"{name} weight {block['weight']:g}")
    if "augment.kinds" in tuned_keys:
        kept_kinds = recipe["augment"]["kinds"]
        if dropped := [kind for kind in manifest.kinds_tried or () if kind not in kept_kinds]:
            choices.append(f"no augmentation with {', '.join(dropped)}, which did harm")
        else:
            choices.append("all augmentations kept")
    if choices:
        yield f"Tuned by inner cross-validation: {'; '.join(choices)}"


def format_distillation_summary(manifest: Manifest) -> Iterator[str]:
    """Yield whether the model was distilled and why, if training had unlabelled data."""
    if not (distillation := manifest.teaching):
        return
    teacher_accuracy = format_percent(distillation["teacher_accuracy"])
    baseline_accuracy = format_percent(distillation["untaught_accuracy"])
    used_count = distillation["taught"]
    if distillation["teacher_is_better"] is False:
        yield (
            f"Not distilled: the teacher scores {teacher_accuracy}, which is not clearly better "
            f"than this model's {baseline_accuracy}. The unlabelled data was not used. Label some "
            "of it instead; `scenewise suggest` picks the frames."
        )
        return
    if not used_count and "taught_accuracy" in distillation:
        yield (
            f"Not distilled: the model scored {format_percent(distillation['taught_accuracy'])} "
            f"with the unlabelled data and {baseline_accuracy} without it, so that was not used. "
            "Use data of the same classes, or label some of it; `scenewise suggest` picks which."
        )
        return
    rejected = [
        f"{distillation[key]:,} {reason}"
        for key, reason in _REJECTION_REASONS.items()
        if distillation[key]
    ]
    frames = format_count(distillation["frames"], "unlabelled frame")
    if not used_count:
        yield (
            f"Not distilled: the teacher could use none of the {frames} ({', '.join(rejected)}). "
            "Label some of them; `scenewise suggest` picks which."
        )
        return
    exclusions = f", excluding {' and '.join(rejected)}" if rejected else ""
    yield f"Distilled on {used_count:,} of {frames}{exclusions}"
    if distillation["teacher_is_better"] is None:
        yield "Nothing was scored, so nothing shows that the teacher is the better model"
        return
    yield (
        f"The teacher scores {teacher_accuracy}, and this model scored {baseline_accuracy} "
        "before distillation"
    )
    if distillation["related"]:
        yield (
            f"{format_count(distillation['related'], 'frame')} may show a labelled place. They "
            "trained the final model but not the split that scores that place, so the score omits "
            "their gain"
        )
