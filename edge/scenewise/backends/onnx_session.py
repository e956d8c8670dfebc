"""Runs an ONNX graph with ONNX Runtime."""

from typing import NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

LOG_ERROR, LOG_FATAL = 3, 4  # ONNX Runtime's log severity levels


class TensorSpec(NamedTuple):
    """The shape and element type of a graph's input. A dynamic dimension is not an int."""

    shape: list
    dtype: type


def get_dtype(onnx_type: str) -> type:
    """Return the NumPy type for an ONNX tensor type. Our graphs take only float32 and uint8."""
    return {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}[onnx_type]


def create_session_options(log_level: int = LOG_ERROR) -> onnxruntime.SessionOptions:
    """Return options for a single-threaded session."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more threads would busy-wait between frames
    options.log_severity_level = log_level
    return options


def create_cpu_session(graph: bytes, log_level: int = LOG_ERROR) -> onnxruntime.InferenceSession:
    """Return a single-threaded CPU session for `graph`, a serialized ONNX model."""
    options = create_session_options(log_level)
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class OnnxSession:
    """Runs a graph that has one output, on the calling thread.

    `source` is an existing session, or a serialized ONNX model to run on the CPU.
    """

    def __init__(self, source: bytes | onnxruntime.InferenceSession) -> None:
        self._session = create_cpu_session(source) if isinstance(source, bytes) else source
        self.inputs = {
            node.name: TensorSpec(node.shape, get_dtype(node.type))
            for node in self._session.get_inputs()
        }
        self._input_name = next(iter(self.inputs))
        self._output_names = [self._session.get_outputs()[0].name]
        # Bypass the session's Python wrapper, whose redundant checks cost microseconds per frame.
        self._run = getattr(self._session, "_sess", self._session).run

    def __call__(self, batch: NDArray) -> NDArray:
        """Return the output of a graph that has one input."""
        return self._run(self._output_names, {self._input_name: batch}, None)[0]

    def run(self, inputs: dict[str, NDArray]) -> NDArray:
        """Return the output for `inputs`, which are keyed by name."""
        return self._run(self._output_names, inputs, None)[0]
