"""Fit the causality block: its texture dictionary, then τ, then the masks that select links.

A link is the Granger causality from one texture to another along a scan of the image. τ has one
row of normalized links for each class, estimated with each training image as one trial.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from scenewise.features import causality
from scenewise.features.blocks import Causality
from scenewise.features.dictionary import TextureDictionary
from scenewise.model_format.archive import ModelFile
from scenewise_trainer.datasets.folds import get_splits_trained_on
from scenewise_trainer.datasets.samples import subsample_evenly
from scenewise_trainer.fitting.blocks import BlockTrainingData, FittedBlock, fit_block
from scenewise_trainer.fitting.genetic import build_fitness_function, evolve_mask
from scenewise_trainer.fitting.granger_statistics import compute_p_values, correct_p_values
from scenewise_trainer.fitting.textures import fit_dictionaries
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.mpi.stage_timer import time_stage

MAX_QUERY_COUNT = 256  # images of a class on which the genetic algorithm measures fitness


@dataclass(frozen=True)
class FittedCausality(FittedBlock):
    """One split's causality block. Each array has a row for each class that the split trains on."""

    parameters: TextureDictionary
    block: Causality
    moments: NDArray  # (class, scan, ...): the mean lagged moments of the class's images
    step_counts: NDArray[np.int64]  # how many scan steps those moments cover
    query_links: list[NDArray[np.float32]]  # (image, link), for some images of each class
    tau: NDArray[np.float32]  # (class, link)
    masks: NDArray[np.bool_]  # (class, link)
    fitness_curves: Sequence[NDArray] = ()  # the genetic algorithm's best, in each generation

    def adjust_features(self, weights: NDArray, is_selected: NDArray) -> None:
        """Apply `link_weight` to the links, and select those that any class's mask keeps."""
        weights[: self.block.link_count] *= self.block.link_weight
        is_selected[: self.block.link_count] = self.masks.any(axis=0)

    def save(self, file: ModelFile) -> None:
        """Add the dictionary, τ, the masks and the links' names and p-values to `file`."""
        names, lag = list(self.parameters.names), self.parameters.lag
        pairs = [f"{cause} -> {effect}" for cause in names for effect in names if cause != effect]
        columns = [f"{pair} ({scan})" for scan in self.block.scans for pair in pairs]
        file.manifest.causality = {"textures": names, "lag": lag, "columns": columns}
        file.arrays["dictionary"] = self.parameters.textures
        file.arrays |= {"tau": self.tau, "masks": self.masks}
        is_link = ~np.eye(len(names), dtype=bool)
        matrices = [
            causality.compute_granger_matrix(scan_moments, len(names), self.block.variance_floor)
            for scan_moments in np.concatenate(self.moments)
        ]
        links = np.array(matrices)[:, is_link].reshape(self.tau.shape)
        p_values = compute_p_values(links, len(names), lag, self.step_counts)
        file.arrays["p_values"] = correct_p_values(p_values).astype(np.float32)
        if np.size(self.fitness_curves):
            file.arrays["fitness"] = np.array(self.fitness_curves, np.float32)


@fit_block.register
def _fit_causality(block: Causality, data: BlockTrainingData) -> list[FittedCausality]:
    """Return each split's dictionary, τ and link masks."""
    with time_stage("Fitting the dictionary"):
        dictionaries = fit_dictionaries(block, data)
    with time_stage("Estimating τ"):
        estimators = [_TauEstimator(block, data, *split) for split in enumerate(dictionaries)]
        for sample_index, cells in data.iter_descriptors():
            label = data.dataset.samples.labels[sample_index]
            for split_index in get_splits_trained_on(data.folds.sample_folds[sample_index]):
                estimators[split_index].add_sample(sample_index, label, cells)
        splits = [estimator.estimate(data.cluster) for estimator in estimators]

    def select_mask(job: tuple[int, int]) -> tuple[NDArray, NDArray]:
        """Return the mask of one row of a split's τ, and the fitness curve if it was evolved."""
        split_index, row = job
        tau, selector = splits[split_index].tau, data.dataset.recipe.selector
        if selector.kind != "ga":
            drop_fraction = selector.drop if selector.kind == "threshold" else 0
            return select_strongest_links(tau[[row]], drop_fraction)[0], np.empty(0)
        fitness = build_fitness_function(tau, row, splits[split_index].query_links[row])
        rng = np.random.default_rng([data.seed, *job])
        return evolve_mask(fitness, tau.shape[1], selector.population, selector.generations, rng)

    with time_stage("Selecting links"):
        jobs = [(index, row) for index, split in enumerate(splits) for row in range(len(split.tau))]
        results = iter(data.cluster.map(select_mask, jobs))
    for index, split in enumerate(splits):
        masks, fitness_curves = zip(*(next(results) for _ in split.tau), strict=True)
        splits[index] = replace(split, masks=np.array(masks), fitness_curves=fitness_curves)
    return splits


def select_strongest_links(tau: NDArray, drop_fraction: float) -> NDArray[np.bool_]:
    """Return masks that drop the weakest `drop_fraction` of each row of `tau`, but keep one link.

    This is the scenery paper's manual baseline. `tau` and the result are (class, link).
    """
    ranks = np.argsort(np.argsort(tau, axis=1, kind="stable"), axis=1)
    return ranks >= min(round(drop_fraction * tau.shape[1]), tau.shape[1] - 1)


class _TauEstimator:
    """Accumulates one split's lagged moments by class, and the links of its query images.

    `split` is the split's index, and `dictionary` has its textures and lag order.
    """

    def __init__(
        self, block: Causality, data: BlockTrainingData, split: int, dictionary: TextureDictionary
    ) -> None:
        self._block, self._dictionary = block, dictionary
        self._scan_orders = block.get_scan_orders(data.blank_descriptor)
        labels, is_training = data.dataset.samples.labels, data.folds.get_training_mask(split)
        self._classes, self._image_counts = np.unique(labels[is_training], return_counts=True)
        queries = [
            subsample_evenly(np.flatnonzero(is_training & (labels == label)), MAX_QUERY_COUNT)
            for label in self._classes
        ]
        self._query_ends = np.cumsum([len(class_queries) for class_queries in queries])
        self._query_rows = {sample: row for row, sample in enumerate(np.concatenate(queries))}
        size = len(dictionary.names) * (dictionary.lag + 1)
        self._moment_sums = np.zeros((labels.max() + 1, len(self._scan_orders), size + 2, size))
        self._query_links = np.zeros((len(self._query_rows), block.link_count), np.float32)

    def add_sample(self, sample_index: int, label: int, cells: NDArray) -> None:
        """Add one training image, given its descriptor `cells`."""
        block, dictionary = self._block, self._dictionary
        series = block.compute_series(cells, dictionary.textures)
        for scan_sum, order in zip(self._moment_sums[label], self._scan_orders, strict=True):
            scan_sum += causality.compute_lagged_moments(series.take(order, axis=1), dictionary.lag)
        if (row := self._query_rows.get(sample_index)) is not None:
            self._query_links[row] = block.compute_features(cells, dictionary)[: block.link_count]

    def estimate(self, cluster: Cluster) -> FittedCausality:
        """Return the block of all ranks' samples, with masks that keep every link."""
        cluster.allreduce_sum(self._moment_sums, self._query_links)
        block, dictionary = self._block, self._dictionary
        moments = self._moment_sums[self._classes] / self._image_counts[:, None, None, None]
        scan_links = [
            causality.compute_tau_row(scan_moments, len(dictionary.names), block.variance_floor)
            for scan_moments in np.concatenate(moments)
        ]
        tau = np.reshape(scan_links, (len(moments), -1))
        step_counts = self._image_counts * (self._scan_orders.shape[1] - dictionary.lag)
        queries = np.split(self._query_links, self._query_ends[:-1])
        masks = np.ones(tau.shape, bool)
        return FittedCausality(dictionary, block, moments, step_counts, queries, tau, masks)
