"""Writes a model file, after adding the library versions and the data for its self-test."""

from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray

from scenewise.backends.execution_provider import FLOAT_ON_CPU
from scenewise.common.atomic_write import write_atomic
from scenewise.features.networks import FLOAT_SUFFIX, NetworkExtractor
from scenewise.inference.model import Model
from scenewise.model_format.archive import MODEL_FILE_TYPE, ModelFile

_LIBRARIES = ("scenewise", "numpy", "numba", "scikit-learn", "skl2onnx")
# Perturbations of the pixel intensities that change how an int8 network rounds. A static network
# needs larger ones, because it first rounds its pixels, which may all be integers.
_DYNAMIC_JITTERS, _STATIC_JITTER = np.linspace(-0.02, 0.02, 16), 0.55


def write_model(file: ModelFile, path: Path) -> None:
    """Add the library versions and the self-test data to `file`, and write it atomically."""
    file.manifest.versions = {name: version(name) for name in _LIBRARIES}
    # These two are distributed under several package names, so ask the modules.
    file.manifest.versions |= {"onnxruntime": onnxruntime.__version__, "opencv": cv2.__version__}
    _record_self_test(file)
    write_atomic(path, file.to_bytes(), MODEL_FILE_TYPE)


def _record_self_test(file: ModelFile) -> None:
    """Store a test image and the model's outputs for it, for `scenewise.inference.self_test`."""
    model, image = Model(file), _generate_test_image()
    outputs = model.compute_self_test_vector(image)
    file.arrays |= {"probe": image, "probe_outputs": outputs}
    extractors = model.extractor.descriptor_extractors
    if any(isinstance(item, NetworkExtractor) and item.quantization for item in extractors):
        file.arrays["probe_noise"] = _measure_rounding_noise(model, image, outputs)
    if any(name.endswith(FLOAT_SUFFIX) for name in file.graphs):
        float_model = Model(file, FLOAT_ON_CPU)
        file.arrays["probe_float_outputs"] = float_model.compute_self_test_vector(image)


def _measure_rounding_noise(model: Model, image: NDArray, outputs: NDArray) -> NDArray:
    """Return the RMS change in each of `outputs` when the int8 networks' inputs are jittered."""
    input_size, rng = model.extractor.settings.side, np.random.default_rng(0)
    jittered = []
    for offset in _DYNAMIC_JITTERS:
        noise = rng.uniform(-_STATIC_JITTER, _STATIC_JITTER, (3, input_size, input_size))
        jittered.append(model.compute_self_test_vector(image, {"dynamic": offset, "static": noise}))
    return np.sqrt(np.mean((np.array(jittered) - outputs) ** 2, axis=0))


def _generate_test_image() -> NDArray[np.uint8]:
    """Return colored squares at three scales, (144, 192, 3), so that every filter responds."""
    rng = np.random.default_rng(0)
    layers = [
        rng.integers(0, 4, (144 // size, 192 // size, 3)).repeat(size, 0).repeat(size, 1) * gain
        for size, gain in ((24, 50), (8, 22), (2, 13))
    ]
    return np.sum(layers, axis=0).astype(np.uint8)
