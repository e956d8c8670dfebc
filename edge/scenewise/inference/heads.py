"""The inference side of each task: a label for the whole frame, or for each cell of a grid.

A head knows which tensors its ONNX classifier reads, and decodes its outputs into a prediction.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.onnx_session import OnnxSession
from scenewise.decision.grid import CellScores
from scenewise.decision.results import Prediction
from scenewise.features.plan import FeaturePlan, Tensors
from scenewise.inference.context import FrameContext
from scenewise.inference.evidence import MAX_NOVELTY
from scenewise.model_format.archive import ModelFile


class Head(ABC):
    """Maps a frame's tensors to class scores and the novelty."""

    grid_shape: tuple[int, int] | None = None  # (rows, columns)

    def __init__(self, file: ModelFile, plan: FeaturePlan) -> None:
        self._classes = tuple(file.manifest.classes)
        self._input_keys = list(plan.feature_keys.values())

    def select_inputs(self, tensors: Tensors) -> list[NDArray]:
        """Return the inputs of `run`, as 1-D arrays. The first are the features of each block."""
        return [tensors[key].ravel() for key in self._input_keys]

    @abstractmethod
    def run(self, inputs: Sequence[NDArray]) -> NDArray[np.float32]:
        """Return the classifier's flattened scores, followed by the novelty."""

    @abstractmethod
    def decode(self, outputs: NDArray, context: FrameContext) -> Prediction:
        """Return the prediction for the outputs of `run`.

        If any is not finite, as a user's network may cause, return `decode_without_scores`.
        """

    def decode_without_scores(self, context: FrameContext) -> Prediction:
        """Return a prediction with uniform scores that is out-of-distribution."""
        class_count = len(self._classes)
        scores = np.full(math.prod(self.grid_shape or ()) * class_count, 1 / class_count)
        return self.decode(np.append(scores, MAX_NOVELTY), context)


class LabelHead(Head):
    """Scores the whole frame."""

    def __init__(self, file: ModelFile, plan: FeaturePlan) -> None:
        super().__init__(file, plan)
        self._session = OnnxSession(file.graphs["classifier"])

    def run(self, inputs: Sequence[NDArray]) -> NDArray[np.float32]:
        return self._session(np.concatenate(inputs)[None])[0]

    def decode(self, outputs: NDArray, context: FrameContext) -> Prediction:
        values = outputs.tolist()  # for a few values, a list is faster than an array
        if not math.isfinite(sum(values)):
            return self.decode_without_scores(context)
        scores = dict(zip(self._classes, values, strict=False))
        return Prediction(scores, values[-1], context.image_fault)


class GridSession:
    """Runs a grid's classifier on the features of `block_count` blocks, then the descriptors.

    Each feature map inside a descriptor is a separate graph input, so that none is copied. Its
    name is DESCRIPTOR_INDEX:OFFSET.
    """

    def __init__(self, graph: bytes, block_count: int) -> None:
        self._session, self._block_count, self._maps = OnnxSession(graph), block_count, []
        (self._features_name, _), *map_inputs = self._session.inputs.items()
        for name, (shape, dtype) in map_inputs:
            descriptor_index, offset = map(int, name.split(":"))
            span = slice(offset, offset + shape[0] * shape[1])
            self._maps.append((name, block_count + descriptor_index, span, shape, dtype))

    def __call__(self, inputs: Sequence[NDArray]) -> NDArray[np.float32]:
        """Return each cell's scores, flattened from (row, column, class), then the novelty."""
        graph_inputs = {
            name: np.asarray(inputs[input_index][span], dtype).reshape(shape)
            for name, input_index, span, shape, dtype in self._maps
        }
        graph_inputs[self._features_name] = np.concatenate(inputs[: self._block_count])[None]
        return self._session.run(graph_inputs)[0]


class GridHead(Head):
    """Scores each cell. Its inputs are each block's features, and then each descriptor."""

    grid_shape: tuple[int, int]

    def __init__(self, file: ModelFile, plan: FeaturePlan, grid_shape: tuple[int, int]) -> None:
        super().__init__(file, plan)
        self.grid_shape = grid_shape
        self._input_keys += plan.descriptor_keys
        self._session = GridSession(file.graphs["classifier"], len(plan.feature_keys))

    def run(self, inputs: Sequence[NDArray]) -> NDArray[np.float32]:
        return self._session(inputs)

    def decode(self, outputs: NDArray, context: FrameContext) -> Prediction:
        if not math.isfinite(outputs.sum()):
            return self.decode_without_scores(context)
        scores, novelty = outputs[:-1].reshape(*self.grid_shape, -1), float(outputs[-1])
        cells = CellScores(self._classes, scores, context.view.region)
        return Prediction(cells.compute_cover(), novelty, context.image_fault, cells)


def create_head(file: ModelFile, plan: FeaturePlan) -> Head:
    """Return the head for the task that `file` was trained on."""
    if grid := file.manifest.grid:
        return GridHead(file, plan, (grid["rows"], grid["columns"]))
    return LabelHead(file, plan)
