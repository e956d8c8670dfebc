"""The inputs that fitting and validation share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scenewise_trainer.datasets.folds import Folds
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.mpi.cluster import Cluster


@dataclass(frozen=True)
class FittingContext:
    """The labelled data and the settings. Split `i` may use only `folds.get_training_mask(i)`."""

    dataset: DescriptorDataset
    folds: Folds
    cluster: Cluster
    seed: int
    target_precision: float
    threshold_overrides: Mapping[str, float]  # by class name, in place of the fitted thresholds
    featureless_classes: Sequence[str]
