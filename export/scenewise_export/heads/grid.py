"""The head of a grid model, in NumPy and as an ONNX graph.

It maps a frame's feature maps to class scores for each cell, and its features to one novelty.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto
from scipy.special import softmax

from scenewise.features.networks import UINT8_FEATURE_SCALE
from scenewise.inference.heads import GridSession
from scenewise_export.graph_builder import GraphBuilder, quantize_weights
from scenewise_export.heads.classification import (
    DAMPING_POWER,
    add_distance,
    check_parity,
    compute_nearest_mean_distances,
)

# The (row, column) offsets from a cell to itself and to its neighbors, most informative first.
NEIGHBOR_OFFSETS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 1))
_INT8_TERM_COUNT = 2
_SAMPLES_PER_CELL = 16  # along each axis, when a feature map is averaged over a cell
_COVER_SLOPE, _MAX_LOG_DAMPING = 40.0, 7.0
_UNSEEN_LOGIT = -1e20  # stands for −∞, the logit of a class that has no training samples

GridInputs = Sequence[NDArray]  # a frame's features, and then each of its descriptors, flattened


class FeatureMap(NamedTuple):
    """The location and shape of one feature map within a frame's flattened descriptors."""

    descriptor_index: int
    start: int  # the offset of its first value in that descriptor
    channel_count: int
    size: tuple[int, int]  # height and width
    neighbor_count: int  # a cell reads the map at this many NEIGHBOR_OFFSETS, counting its own
    is_uint8: bool = False  # if true, it is channels-last, in units of UINT8_FEATURE_SCALE

    def read_values(self, descriptors: Sequence[NDArray]) -> NDArray:
        """Return the map as (pixel, channel)."""
        values = descriptors[self.descriptor_index][self.start : self.end]
        if self.is_uint8:
            return values.reshape(-1, self.channel_count) * UINT8_FEATURE_SCALE
        return values.reshape(self.channel_count, -1).T

    @property
    def end(self) -> int:
        """The offset just past the map's last value."""
        return self.start + self.channel_count * prod(self.size)


@dataclass(frozen=True)
class CellFeatureLayout:
    """The layout of a cell's feature vector.

    For each map, it has the channel means in the cell and in its neighbors. The cell's row and
    column follow, one-hot encoded. Cells are indexed in row-major order.
    """

    shape: tuple[int, int]  # the grid's numbers of rows and columns
    maps: tuple[FeatureMap, ...]

    @property
    def feature_count(self) -> int:
        return sum(map_.channel_count * map_.neighbor_count for map_ in self.maps) + sum(self.shape)

    @cached_property
    def neighbor_indices(self) -> NDArray[np.int64]:
        """The cell index at each offset, as (neighbor, cell). It is clamped at the grid's edges."""
        cells = np.indices(self.shape).reshape(2, 1, -1)
        neighbors = cells + np.transpose(NEIGHBOR_OFFSETS)[:, :, None]
        return np.ravel_multi_index(tuple(neighbors), self.shape, mode="clip")

    @cached_property
    def position_features(self) -> NDArray[np.float32]:
        """Each cell's one-hot row and column, as (cell, row count + column count)."""
        rows, columns = np.indices(self.shape).reshape(2, -1)
        return np.hstack([np.eye(self.shape[0])[rows], np.eye(self.shape[1])[columns]], dtype="f4")

    def split_coefficients(self, coefficients: NDArray) -> tuple[list[NDArray], NDArray]:
        """Split (class, feature) into each map's (class, neighbor, channel), and the position's."""
        ends = np.cumsum([map_.channel_count * map_.neighbor_count for map_ in self.maps])
        *parts, position_part = np.hsplit(coefficients, ends)
        pairs = zip(parts, self.maps, strict=True)
        map_parts = [part.reshape(len(part), map_.neighbor_count, -1) for part, map_ in pairs]
        return map_parts, position_part

    def compute_cell_features(
        self, descriptors: Sequence[NDArray], cells: NDArray | slice = slice(None)
    ) -> NDArray:
        """Return the features of one frame's `cells`, as (cell, feature)."""
        parts = []
        for map_ in self.maps:
            means = _build_pooling_matrix(map_.size, self.shape).T @ map_.read_values(descriptors)
            parts += [means[index] for index in self.neighbor_indices[: map_.neighbor_count, cells]]
        return np.hstack([*parts, self.position_features[cells]])


@dataclass(frozen=True)
class FittedGridHead:
    """A linear classifier of each cell's features.

    The distance, novelty and damping are those of the whole frame, as in `FittedHead`.

    The last row of `coefficients` gives a cover score, which is high where the lens is occluded.
    Above `cover_limit`, a cell's logits are damped until its scores are nearly equal, so that the
    cell gets no label.
    """

    layout: CellFeatureLayout
    coefficients: NDArray  # (class + 1, feature)
    intercepts: NDArray  # −∞ for a class that has no training samples
    class_means: NDArray
    class_precisions: NDArray
    temperature: float = 1.0
    novelty_limit: float = 1.0
    cover_limit: float = 1.0

    def compute_distance(self, inputs: GridInputs) -> float:
        """Return the distance from the frame's features to the nearest class mean."""
        means, precisions = self.class_means, self.class_precisions
        return float(compute_nearest_mean_distances(inputs[0][None], means, precisions)[0])

    def score_cells(self, inputs: GridInputs) -> tuple[NDArray, NDArray]:
        """Return one frame's damped logits as (cell, class), and each cell's cover score."""
        raw = self.layout.compute_cell_features(inputs[1:]) @ self.coefficients.T + self.intercepts
        return raw[:, :-1] / max(self.compute_distance(inputs), 1) ** DAMPING_POWER, raw[:, -1]

    def compute_outputs(self, inputs: GridInputs) -> NDArray:
        """Return the graph's expected output: (cell, class) scores, flattened, then the novelty."""
        logits, cover_scores = self.score_cells(inputs)
        divisors = self.temperature * compute_cover_damping(cover_scores, self.cover_limit)
        scores = softmax(logits / divisors, axis=1)
        return np.append(scores, self.compute_distance(inputs) / self.novelty_limit)


def compute_cover_damping(cover_scores: NDArray, limit: float) -> NDArray:
    """Return the divisor of each cell's logits, as (cell, 1). It is 1 for scores up to `limit`."""
    return np.exp(np.clip(_COVER_SLOPE * (cover_scores - limit), 0, _MAX_LOG_DAMPING))[:, None]


def export_grid_head(head: FittedGridHead, samples: Sequence[GridInputs]) -> bytes:
    """Return `head` as a serialized ONNX graph.

    Raise ScenewiseError unless ONNX Runtime reproduces its outputs on the frames `samples`.
    """
    serialized = _build_graph(head)
    session = GridSession(serialized, block_count=1)  # the features are one array
    expected = np.array([*map(_round_coefficients(head).compute_outputs, samples)])
    check_parity(np.array([*map(session, samples)]), expected)
    return serialized


def _round_coefficients(head: FittedGridHead) -> FittedGridHead:
    """Return `head` with the coefficients of uint8 maps rounded as they are in its graph."""
    map_weights, position_weights = head.layout.split_coefficients(head.coefficients)
    rounded = []
    for map_, weights in zip(head.layout.maps, map_weights, strict=True):
        if map_.is_uint8:
            weights = np.sum([np.multiply(*term) for term in _split_into_int8(weights)], axis=0)
        rounded.append(weights.reshape(len(weights), -1))
    return replace(head, coefficients=np.hstack([*rounded, position_weights]))


def _build_graph(head: FittedGridHead) -> bytes:
    graph, class_count = GraphBuilder([1, head.class_means.shape[1]]), len(head.coefficients) - 1
    raw = _add_cell_logits(graph, head)
    logits, excess = graph.add_multi_output(2, "Split", raw, [class_count, 1], axis=1)
    log_cover = graph.add("Clip", graph.add("Mul", excess, _COVER_SLOPE), 0.0, _MAX_LOG_DAMPING)
    _, distance, damping = add_distance(graph, head.class_means, head.class_precisions)
    cover_damping = graph.add("Exp", log_cover)
    divisors = graph.add("Mul", cover_damping, graph.add("Mul", damping, head.temperature))
    scores = graph.add("Softmax", graph.add("Div", logits, divisors))
    novelty = graph.add("Div", distance, head.novelty_limit)
    outputs = graph.add("Concat", graph.add("Reshape", scores, [1, -1]), novelty, axis=1)
    return graph.serialize(outputs, prod(head.layout.shape) * class_count + 1)


def _add_cell_logits(graph: GraphBuilder, head: FittedGridHead) -> str:
    """Add the tensor (cell, class + 1) of undamped logits, then cover score minus `cover_limit`.

    The maps are projected to logits before they are pooled, which leaves far fewer values to pool.
    """
    layout = head.layout
    map_weights, position_weights = layout.split_coefficients(head.coefficients)
    groups: dict[tuple, list[str]] = defaultdict(list)  # maps that can be pooled together
    for map_, weights in zip(layout.maps, map_weights, strict=True):
        groups[map_.size, map_.neighbor_count] += _add_pixel_logits(graph, map_, weights)
    pooled = [
        graph.add("MatMul", _build_pooling_matrix(size, layout.shape).T, graph.add("Sum", *terms))
        for (size, _), terms in groups.items()
    ]
    # Each cell now has one row of logits for each group and neighbor offset. A cell's total is the
    # sum, over those, of the row that belongs to the neighbor at that offset.
    neighbors = np.vstack([layout.neighbor_indices[:count] for _, count in groups])
    row_indices = neighbors * len(neighbors) + np.arange(len(neighbors))[:, None]
    rows = graph.add("Reshape", graph.add("Concat", *pooled, axis=1), [-1, len(head.coefficients)])
    totals = graph.add("ReduceSum", graph.add("Gather", rows, row_indices), [0], keepdims=0)
    intercepts = np.maximum(head.intercepts, _UNSEEN_LOGIT)
    biases = layout.position_features @ position_weights.T + intercepts
    biases[:, -1] -= head.cover_limit
    return graph.add("Add", totals, biases)


def _add_pixel_logits(graph: GraphBuilder, map_: FeatureMap, weights: NDArray) -> list[str]:
    """Add the map as an input, and return the summands of its logits (pixel, neighbor × class)."""
    name, pixel_count = f"{map_.descriptor_index}:{map_.start}", prod(map_.size)
    if not map_.is_uint8:
        values = graph.add_input(name, [map_.channel_count, pixel_count])
        return [graph.add("Gemm", values, weights.T.reshape(map_.channel_count, -1), transA=1)]
    values = graph.add_input(name, [pixel_count, map_.channel_count], TensorProto.UINT8)
    terms = []
    for integers, scales in _split_into_int8(weights):
        matrix = integers.T.reshape(map_.channel_count, -1)
        factors = (
            graph.add("DequantizeLinear", values, UINT8_FEATURE_SCALE, np.uint8(0)),
            graph.add("DequantizeLinear", matrix, scales.T.ravel(), 0 * matrix[0], axis=1),
        )
        terms.append(graph.add("MatMul", *factors))  # ONNX Runtime fuses it to an integer product
    return terms


def _split_into_int8(weights: NDArray) -> Iterator[tuple[NDArray[np.int8], NDArray]]:
    """Yield two pairs of integers and scales, whose products sum to `weights` within 14 bits."""
    for _ in range(_INT8_TERM_COUNT):
        integers, scales = quantize_weights(weights, axis=-1)
        yield integers, scales
        weights = weights - integers * scales


@cache
def _build_pooling_matrix(map_size: tuple[int, int], grid_shape: tuple[int, int]) -> NDArray:
    """Return float32 weights (pixel, cell) that average a bilinearly interpolated map per cell."""
    axis_weights = []
    for length, cell_count in zip(map_size, grid_shape, strict=True):
        sample_count = _SAMPLES_PER_CELL * cell_count
        points = (np.arange(sample_count) + 0.5) / sample_count * length - 0.5
        weights = [np.interp(points, np.arange(length), impulse) for impulse in np.eye(length)]
        axis_weights.append(np.reshape(weights, (length, cell_count, -1)).mean(axis=2))
    return np.kron(*axis_weights).astype(np.float32)
