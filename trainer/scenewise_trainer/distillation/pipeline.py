"""Train the teacher, and distill it into the student on unlabelled data. Every rank runs this."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scenewise.features.extractor import FeatureExtractor
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.datasets.folds import FOLD_COUNT, SPLIT_COUNT
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.validation import warn_about_read_errors
from scenewise_trainer.datasets.work_items import WorkItem
from scenewise_trainer.distillation.leakage import find_leaking_frames
from scenewise_trainer.distillation.student import DistillationExamples, fit_student_splits
from scenewise_trainer.distillation.teacher import Teacher, compute_accuracy, load_teacher_recipe
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset, ExtractionContext
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.cross_validation import fit_splits
from scenewise_trainer.fitting.validation import LabelValidation, validate_splits
from scenewise_trainer.mpi.cluster import CollectiveError
from scenewise_trainer.mpi.stage_timer import time_stage

log = logging.getLogger(__name__)

_NO_CLASSES = ("",)  # the class names of unlabelled data


@dataclass(frozen=True)
class DistillationResult:
    """The outcome of distillation, whether or not the student replaced the baseline."""

    validation: LabelValidation  # the student's, or the baseline's if that is kept
    summary: JsonObject  # the manifest's `teaching` entry
    read_errors: dict[Path, str]
    unlabelled_samples: SampleTable | None = None  # all of them, if the student is kept


def distill_student(
    baseline: LabelValidation,
    teacher_extractor: FeatureExtractor,
    unlabelled_items: list[WorkItem],
    context: FittingContext,
    extraction: ExtractionContext,
) -> DistillationResult:
    """Return the student, refitted to the teacher's logits on all usable samples, and validated.

    `baseline` is the student as fitted to the labels alone. It is kept if the teacher is no better,
    if no unlabelled frame is usable, or if the distilled student is less accurate.
    """
    dataset, folds, cluster = context.dataset, context.folds, context.cluster
    teacher = _train_teacher(teacher_extractor, context, extraction)
    summary = cluster.run_on_root(lambda: teacher.compare_with(baseline))
    if summary["teacher_is_better"] is False:
        return DistillationResult(baseline, summary, {})
    teacher_frames, student_frames = _extract_unlabelled(
        teacher.dataset, dataset, unlabelled_items, extraction
    )
    frames, read_errors = student_frames.samples, student_frames.read_errors
    cluster.run_on_root(lambda: warn_about_read_errors(read_errors))
    with time_stage("Running the teacher"):
        outputs = teacher.predict(teacher_frames, cluster)
        labelled_logits = teacher.predict(teacher.dataset, cluster, folds).logits
    with time_stage("Checking for leakage"):
        is_leak = find_leaking_frames(frames, dataset.samples, folds.sample_folds, cluster)
    is_used = outputs.is_in_distribution & ~frames.has_image_fault  # (split, frame)
    is_used[:FOLD_COUNT] &= ~is_leak
    summary |= {
        "frames": len(frames),
        "blind": int(frames.has_image_fault.sum()),
        "unfamiliar": int((~outputs.is_in_distribution[-1] & ~frames.has_image_fault).sum()),
        "related": int((is_leak.any(axis=0) & is_used[-1]).sum()),
        "taught": int(is_used[-1].sum()),
    }
    if not is_used[-1].any():
        return DistillationResult(baseline, summary, read_errors)
    with time_stage("Fitting the student"):
        is_training = np.array([folds.get_training_mask(index) for index in range(SPLIT_COUNT)])
        labelled = DistillationExamples(dataset, labelled_logits, is_training)
        unlabelled = DistillationExamples(student_frames, outputs.logits, is_used)
        exemplar_labels = np.where(is_used, outputs.confident_labels, -1)
        splits = fit_student_splits(baseline.splits, labelled, unlabelled, exemplar_labels, cluster)
    validation = validate_splits(splits, context)
    accuracy = cluster.run_on_root(lambda: compute_accuracy(validation))
    summary["taught_accuracy"] = accuracy
    if accuracy is not None and accuracy < summary["untaught_accuracy"]:
        return DistillationResult(baseline, summary | {"taught": 0}, read_errors)
    return DistillationResult(validation, summary, read_errors, frames)


def _train_teacher(
    extractor: FeatureExtractor, context: FittingContext, extraction: ExtractionContext
) -> Teacher:
    """Return the teacher, fitted with its own `extractor` to the student's samples and folds."""
    log.info("Training the teacher")
    samples, items = context.dataset.samples, context.dataset.work_items
    recipe = load_teacher_recipe(context.dataset.recipe)
    with time_stage("Extracting descriptors"):
        dataset = extraction.extract_dataset(recipe, extractor, samples.classes, items)
    if len(dataset.samples) != len(samples):
        raise CollectiveError("The labelled files changed during training. Train again.")
    context = replace(context, dataset=replace(dataset, samples=samples))
    return Teacher(context.dataset, validate_splits(fit_splits(context), context))


@time_stage("Extracting unlabelled data")
def _extract_unlabelled(
    teacher: DescriptorDataset,
    student: DescriptorDataset,
    items: list[WorkItem],
    context: ExtractionContext,
) -> tuple[DescriptorDataset, DescriptorDataset]:
    """Return the same unlabelled frames with the teacher's descriptors, and with the student's.

    The teacher's pass also extracts the student's augmented samples. That caches all that a
    `hybrid` student needs, so each video is decoded only once.
    """
    recipe = replace(teacher.recipe, augment=student.recipe.augment)
    teacher_frames = context.extract_dataset(recipe, teacher.extractor, _NO_CLASSES, items)
    items = teacher_frames.work_items or items
    student_frames = context.extract_dataset(student.recipe, student.extractor, _NO_CLASSES, items)
    if not student_frames.work_items:
        path, cause = min(student_frames.read_errors.items(), default=("It", "it has no frames."))
        raise CollectiveError(f"None of the --unlabelled data can be read. {path}: {cause}")
    read_errors = teacher_frames.read_errors | student_frames.read_errors
    if len(student_frames.work_items) < len(teacher_frames.work_items):  # a user's network gave NaN
        items = student_frames.work_items
        teacher_frames = context.extract_dataset(recipe, teacher.extractor, _NO_CLASSES, items)
    return teacher_frames, replace(student_frames, read_errors=read_errors)
