"""Which feature maps a grid's cells read, and the features of cells drawn from a dataset."""

import numpy as np
from numpy.typing import NDArray

from scenewise.features.extractor import Descriptors
from scenewise.features.plan import FeaturePlan
from scenewise_export.heads.grid import CellFeatureLayout, FeatureMap, GridInputs
from scenewise_trainer.datasets.masks import NO_CLASS
from scenewise_trainer.extraction.descriptor_dataset import DescriptorDataset
from scenewise_trainer.extraction.extractor import GROUND_TRUTH_KEY
from scenewise_trainer.mpi.cluster import CollectiveError

FEATURE_BUDGET = 2300  # for adding neighbors; time and memory grow with its square


class CellSampler:
    """Draws random labelled cells from the images of `dataset`, and computes their features."""

    def __init__(self, dataset: DescriptorDataset, seed: int) -> None:
        self.dataset, self.layout, self._seed = dataset, _plan_layout(dataset), seed

    def sample_cells(
        self, descriptors: Descriptors, max_count: int, *key: int
    ) -> tuple[NDArray, NDArray]:
        """Return the features and labels of at most `max_count` labelled cells of one image.

        The features are (cell, feature). The draw depends only on the seed and on `key`, which
        identifies the image.
        """
        labels = descriptors[GROUND_TRUTH_KEY].astype(int).ravel()
        cells = np.random.default_rng([self._seed, *key]).permutation(len(labels))
        cells = cells[labels[cells] != NO_CLASS][:max_count]
        flat_descriptors = _flatten_descriptors(self.dataset, descriptors)
        return self.layout.compute_cell_features(flat_descriptors, cells), labels[cells]


def build_head_inputs(
    dataset: DescriptorDataset, plan: FeaturePlan, descriptors: Descriptors
) -> GridInputs:
    """Return a grid head's inputs for one image: its features, then each flattened descriptor."""
    return [plan.compute_features(descriptors), *_flatten_descriptors(dataset, descriptors)]


def _flatten_descriptors(dataset: DescriptorDataset, descriptors: Descriptors) -> list[NDArray]:
    return [descriptors[extractor].ravel() for extractor in dataset.extractor.descriptor_extractors]


def _plan_layout(dataset: DescriptorDataset) -> CellFeatureLayout:
    """Return a layout in which each cell reads every feature map of the descriptors.

    A cell also reads its neighbors as far as FEATURE_BUDGET allows, in the narrowest maps first.
    """
    maps = []
    for index, extractor in enumerate(dataset.extractor.descriptor_extractors):
        descriptor = dataset.blank_descriptors[extractor]
        if descriptor.ndim == 3:
            maps.append(FeatureMap(index, 0, len(descriptor), descriptor.shape[1:], 1))
        elif network_maps := getattr(extractor, "maps", None):
            start, is_uint8 = network_maps.means, network_maps.is_uint8
            for channel_count, size in network_maps.shapes:
                maps.append(FeatureMap(index, start, channel_count, (size, size), 1, is_uint8))
                start = maps[-1].end
    if not maps:
        raise CollectiveError(
            "A grid needs feature maps, but all of the network's `layers` are vectors. "
            "Name earlier layers."
        )
    remaining_budget = FEATURE_BUDGET - sum(feature_map.channel_count for feature_map in maps)
    for neighbor_count in (3, 5, 9):
        for index, map_ in sorted(enumerate(maps), key=lambda pair: pair[1].channel_count):
            remaining_budget -= (neighbor_count - map_.neighbor_count) * map_.channel_count
            if remaining_budget >= 0:
                maps[index] = map_._replace(neighbor_count=neighbor_count)
    return CellFeatureLayout(dataset.blank_descriptors[GROUND_TRUTH_KEY].shape, tuple(maps))
