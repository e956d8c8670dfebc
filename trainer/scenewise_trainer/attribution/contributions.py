"""Decomposes a class's logit into the contributions of image regions.

The classifier is linear, and most features are spatial means of feature maps. So each cell of a map
has an exact contribution: the weights times the cell's difference from the training mean.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.errors import ScenewiseError
from scenewise.features.blocks import Energies
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.inference.model import Model
from scenewise_trainer.attribution.graphs import LinearHead, infer_map_size, unpool_network

MAP_SIZE = 40  # cells per side of the output map, into which all feature maps are resampled


class Contributions(NamedTuple):
    """For each class, the sum of its map plus its `non_spatial` equals its logit."""

    maps: NDArray  # (classes, MAP_SIZE, MAP_SIZE), over the region that the model sees
    non_spatial: NDArray  # (classes,)


def get_unsupported_reason(model: Model) -> str | None:
    """Return why `model` cannot be explained, as text to follow its name, or None if it can be."""
    if model.grid_shape:
        return "is a grid model, which locates each class. Draw it with `classify --annotate`."
    if (kind := model.file.manifest.recipe["classifier"]["kind"]) != "linear":
        return (
            f'has the classifier "{kind}", whose scores are not a sum over image regions. '
            "Explain a model with a linear classifier, such as `texture`, `hybrid` or `accurate`."
        )
    return None


class Explainer:
    """Computes the contributions for one model. `model_name` is used in the error message."""

    def __init__(self, model: Model, model_name: str = "The model") -> None:
        if reason := get_unsupported_reason(model):
            raise ScenewiseError(f"{model_name} {reason}")
        graphs, self._model = model.file.graphs, model
        self._head = LinearHead(graphs["classifier"])
        self._networks = {
            block.graph_name: unpool_network(graphs[block.graph_name])
            for block in model.extractor.settings.blocks.networks
        }

    def compute_contributions(
        self, frame: Frame, view: View, classes: Sequence[str]
    ) -> Contributions:
        """Return the contributions to the logits of `classes`, in that order.

        They are zero if a feature is not finite, because the model's scores are then uniform.
        """
        head, extractor, plan = self._head, self._model.extractor, self._model.plan
        image = extractor.preprocess_frame(frame, view)
        descriptors = plan.extract_descriptors(image)
        block_features = {name: plan.compute_block(name, descriptors) for name in extractor.blocks}
        class_indices = [self._model.classes.index(name) for name in classes]
        maps, non_spatial = np.zeros((len(classes), MAP_SIZE, MAP_SIZE)), head.biases[class_indices]
        spans = pairwise(np.cumsum([0, *map(len, block_features.values())]))
        for (name, features), (start, end) in zip(block_features.items(), spans, strict=True):
            weights, means = head.weights[class_indices, start:end], head.means[start:end]
            if network := self._networks.get(name):
                layers = network.compute_layers(image)
                for term in _attribute_layers(layers, network.feature_indices, weights, means):
                    maps += term.maps
                    non_spatial += term.non_spatial
                continue
            spatial_count = 0  # of the block's leading features, which have a map
            if isinstance(block := extractor.blocks[name], Energies):
                cells = descriptors[extractor.extractor_by_block[name]]
                maps += _attribute_bands(cells, block.bands, weights, means)
                spatial_count = block.bands * len(cells)
            non_spatial += weights[:, spatial_count:] @ (features - means)[spatial_count:]
        divisor = head.compute_divisor(np.concatenate([*block_features.values()]))
        if not np.isfinite(maps.sum() + non_spatial.sum() + divisor):
            return Contributions(np.zeros_like(maps), np.zeros_like(non_spatial))
        return Contributions(maps / divisor, non_spatial / divisor)


def _attribute_layers(
    layers: list[NDArray], feature_indices: NDArray | None, weights: NDArray, means: NDArray
) -> Iterator[Contributions]:
    """Yield the contributions of each network layer, which has shape (channels, positions).

    `feature_indices` selects the block's features from the channels of all layers; None is all.
    """
    offsets = np.cumsum([0, *map(len, layers)])
    padded = np.zeros((len(weights) + 1, offsets[-1]))  # by channel: the means, then the weights
    padded[:, slice(None) if feature_indices is None else feature_indices] = [means, *weights]
    for layer, (start, end) in zip(layers, pairwise(offsets), strict=True):
        position_count, size = layer.shape[1], infer_map_size(layer.shape[1])
        values = padded[1:, start:end] @ (layer - padded[0, start:end, None]) / position_count
        extra_tokens, cells = np.split(values, [position_count - size**2], axis=1)
        maps = _resample_maps(cells.reshape(len(weights), size, size))
        yield Contributions(maps, extra_tokens.sum(axis=1))


def _attribute_bands(cells: NDArray, band_count: int, weights: NDArray, means: NDArray) -> NDArray:
    """Return the maps of the leading features of `Energies`: each channel's mean in each band.

    `cells` has shape (channels, rows, columns), and a band is a range of its rows.
    """
    channel_count, row_count, _ = cells.shape
    maps = np.empty((len(weights), *cells.shape[1:]))
    for band in range(band_count):
        rows = slice(band * row_count // band_count, (band + 1) * row_count // band_count)
        features = slice(band * channel_count, (band + 1) * channel_count)
        deviations = cells[:, rows] - means[features, None, None]
        maps[:, rows] = np.tensordot(weights[:, features], deviations, 1) / deviations[0].size
    return _resample_maps(maps)


def _resample_maps(maps: NDArray) -> NDArray:
    """Return `maps`, of shape (classes, size, size), at MAP_SIZE and with the same totals."""
    edges = np.linspace(0, maps.shape[1], MAP_SIZE + 1)[:, None]
    # overlaps[i, j] is the fraction of input cell j that lies in output cell i.
    overlaps = np.diff(np.clip(edges - np.arange(maps.shape[1]), 0, 1), axis=0)
    return overlaps @ maps @ overlaps.T
