"""Access to the cross-validation splits of a training run, which the model file does not keep."""

from dataclasses import replace

from scenewise.inference.model import Model
from scenewise_trainer.datasets.folds import FOLD_COUNT
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.recipe import load_recipe
from scenewise_trainer.training.options import TrainingOptions
from scenewise_trainer.training.packaging import build_model_file
from scenewise_trainer.training.pipeline import run_training


def load_untuned_recipe(method, overrides=None):
    """Return a recipe with hyperparameter tuning off, which takes most of a small run's time."""
    return replace(load_recipe(method, overrides), tuned=())


def cross_validate(data_path, recipe, **options):
    """Train in this process, and return the TrainingRun."""
    return run_training([data_path], recipe, TrainingOptions(**options), Cluster())


def load_fold_models(run):
    """Return the model of each split that holds out a fold, as inference would load it."""
    models = []
    for fold in range(FOLD_COUNT):
        split, calibration = run.splits[fold], run.validation.calibrations[fold]
        validation = replace(run.validation, splits=[split], calibrations=[calibration])
        models.append(Model(build_model_file(replace(run, validation=validation), "fold")))
    return models
