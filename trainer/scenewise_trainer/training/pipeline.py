"""The training pipeline, after the scenery paper's Algorithm 1. Every rank runs it.

Every random draw is keyed by the seed and the item, never by the rank, so the number of ranks does
not change the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scenewise.common.cache_directory import get_cache_directory
from scenewise.features.extractor import FeatureExtractor
from scenewise.inference.model import override_thresholds
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.datasets.featureless import check_featureless_classes
from scenewise_trainer.datasets.folds import Folds
from scenewise_trainer.datasets.samples import SampleTable
from scenewise_trainer.datasets.unlabelled import read_unlabelled_entries
from scenewise_trainer.datasets.validation import warn_about_read_errors
from scenewise_trainer.datasets.work_items import WorkItem, plan_work_items
from scenewise_trainer.distillation.pipeline import DistillationResult, distill_student
from scenewise_trainer.distillation.student import check_student_recipe
from scenewise_trainer.distillation.teacher import load_teacher_recipe
from scenewise_trainer.extraction.aspect_ratio import choose_max_aspect
from scenewise_trainer.extraction.cache import DescriptorCache
from scenewise_trainer.extraction.descriptor_dataset import ExtractionContext
from scenewise_trainer.extraction.networks import BuiltNetworks, build_networks
from scenewise_trainer.fitting.context import FittingContext
from scenewise_trainer.fitting.cross_validation import FittedSplit
from scenewise_trainer.fitting.validation import ValidationResult
from scenewise_trainer.mpi.cluster import Cluster, CollectiveError
from scenewise_trainer.mpi.stage_timer import time_stage
from scenewise_trainer.recipe import Recipe
from scenewise_trainer.training.grid_task import GridTask
from scenewise_trainer.training.label_task import LabelTask
from scenewise_trainer.training.options import TrainingOptions
from scenewise_trainer.training.task import TrainingTask


@dataclass(frozen=True)
class TrainingRun:
    """All that one run fitted and measured. Only the root rank has the held-out predictions."""

    task: TrainingTask
    recipe: Recipe  # before tuning
    samples: SampleTable
    folds: Folds
    read_errors: dict[Path, str]  # the first error in each file that could not be read in full
    networks: BuiltNetworks
    validation: ValidationResult
    distillation: DistillationResult | None

    @property
    def splits(self) -> list[FittedSplit]:
        """Every cross-validation split. The last is fitted to all the data."""
        return self.validation.splits


def run_training(
    data_paths: Sequence[Path], recipe: Recipe, options: TrainingOptions, cluster: Cluster
) -> TrainingRun:
    """Fit and cross-validate `recipe` on the datasets, and return all splits with their scores.

    `recipe` takes the place of `options.load_recipe()`. Every input error that can be found early
    is raised before any descriptor is extracted.
    """
    task_type = GridTask if options.legend else LabelTask
    task: TrainingTask = task_type(data_paths, options, cluster)
    recipe = task.adapt_recipe(recipe)
    entries = task.read_entries()
    cluster.run_on_root(lambda: _check_options(options, recipe, task.classes))
    networks = build_networks(recipe, cluster, with_maps=task.needs_feature_maps)
    for name, maps in networks.maps.items():
        recipe = recipe.replace_value(f"blocks.{name}.maps", maps)
    work_items, unlabelled, read_errors = _plan_work(task, entries)
    if unlabelled:  # built now, so that a missing network fails before extraction
        teacher_networks = build_networks(load_teacher_recipe(recipe), cluster)

    with DescriptorCache(get_cache_directory(), options.cache_gb) as cache:
        extraction = ExtractionContext(task.view, options.seed, cache, cluster, task.mask_reader)
        with time_stage("Extracting descriptors"):
            if "max_aspect" in recipe.tuned:
                max_aspect = choose_max_aspect(work_items, task.view, cache, cluster)
                recipe = replace(recipe, max_aspect=max_aspect)
            # A student's descriptors come from the CPU, since that is where its board runs it.
            provider = None if unlabelled else options.provider
            extractor = FeatureExtractor(recipe, networks.graphs, provider)
            dataset = extraction.extract_dataset(recipe, extractor, task.classes, work_items)
        cluster.run_on_root(lambda: warn_about_read_errors(dataset.read_errors))
        read_errors |= dataset.read_errors
        task.check_sample_counts([task.classes[label] for label in dataset.samples.labels])

        samples, folds = task.assign_folds(dataset)
        settings = options.seed, options.precision, options.thresholds, options.featureless
        context = FittingContext(replace(dataset, samples=samples), folds, cluster, *settings)
        validation, distilled = task.cross_validate(context), None
        if unlabelled:
            teacher_recipe = load_teacher_recipe(recipe)
            extractor = FeatureExtractor(teacher_recipe, teacher_networks.graphs, options.provider)
            distilled = distill_student(validation, extractor, unlabelled, context, extraction)
            validation = distilled.validation
            read_errors |= distilled.read_errors
    return TrainingRun(task, recipe, samples, folds, read_errors, networks, validation, distilled)


def _check_options(options: TrainingOptions, recipe: Recipe, classes: Sequence[str]) -> None:
    """Raise ScenewiseError if `options` names an unknown class, or does not suit `recipe`."""
    override_thresholds(dict.fromkeys(classes, 0), options.thresholds)
    check_featureless_classes(options.featureless, classes)
    if options.unlabelled:
        check_student_recipe(recipe)


@time_stage("Reading files")
def _plan_work(
    task: TrainingTask, entries: list[DatasetEntry]
) -> tuple[list[WorkItem], list[WorkItem], dict[Path, str]]:
    """Return the labelled work items, the unlabelled ones, and the errors of unreadable files."""
    options, cluster = task.options, task.cluster
    unlabelled = cluster.run_on_root(
        lambda: read_unlabelled_entries(options.unlabelled, options.topic)
    )
    items, labelled_errors = plan_work_items(entries, options.video_rate, cluster)
    unlabelled_items, unlabelled_errors = plan_work_items(unlabelled, options.video_rate, cluster)
    read_errors = labelled_errors | unlabelled_errors
    cluster.run_on_root(lambda: warn_about_read_errors(read_errors))
    task.check_sample_counts([item.entry.label for item in items for _ in range(item.sample_count)])
    if unlabelled and not unlabelled_items:
        raise CollectiveError("None of the --unlabelled files can be read. Replace them.")
    return items, unlabelled_items, read_errors
