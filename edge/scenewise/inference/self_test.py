"""The self-test: checks that this machine reproduces the outputs that the trainer recorded.

A model file stores the test image as `probe`, and the expected vector as `probe_outputs`.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from scenewise.features.blocks import DescriptorExtractor
from scenewise.features.networks import NetworkExtractor

TOLERANCE = 5e-3  # for float arithmetic, where processors differ only in the order of summation
# A quantized network rounds its activations, which amplifies the smallest difference into noise.
# The trainer measures that noise for each output. This is the multiple of it that is accepted.
NOISE_TOLERANCE = 1.4
PROVIDER_NOISE_TOLERANCE = 2 * NOISE_TOLERANCE  # if a provider runs the bundled network in int8
# Relative to the norm of a network's output, on a provider that may use float16 or round otherwise.
PROVIDER_TOLERANCE, DYNAMIC_PROVIDER_TOLERANCE = 0.05, 0.2
# A fault in a late layer of the bundled network affects only its last outputs. So the outputs are
# tested in segments, each long enough for a stable mean.
MAX_SEGMENT_COUNT, MIN_SEGMENT_LENGTH = 10, 160


def find_mismatch(
    head_inputs: Sequence[NDArray],
    extractors: Sequence[DescriptorExtractor],
    run_head: Callable[[Sequence[NDArray]], NDArray],
    arrays: Mapping[str, NDArray],
) -> float | None:
    """Return the largest absolute error of the first stage that exceeds its tolerance, or None.

    `head_inputs` were computed on this machine, each from the matching item of `extractors`.
    `arrays` are those of the model file. The head is tested on the recorded inputs, so that a
    network's rounding noise cannot hide a fault in it.
    """
    recorded, ends = arrays["probe_outputs"], np.cumsum([len(values) for values in head_inputs])
    *expected_inputs, expected_outputs = np.split(recorded, ends)
    noises = np.split(arrays.get("probe_noise", np.zeros_like(recorded)), ends)
    for index, (actual, extractor) in enumerate(zip(head_inputs, extractors, strict=True)):
        network = extractor if isinstance(extractor, NetworkExtractor) else None
        expected = expected_inputs[index]
        if network and network.uses_float_graph:
            expected = np.split(arrays["probe_float_outputs"], ends)[index]
        if not _is_within_tolerance(actual, expected, noises[index], network):
            return float(np.abs(actual - expected).max())
    actual = run_head(expected_inputs)
    if not _is_within_tolerance(actual, expected_outputs, noises[-1], None):
        return float(np.abs(actual - expected_outputs).max())
    return None


def _is_within_tolerance(
    actual: NDArray, expected: NDArray, noise: NDArray, network: NetworkExtractor | None
) -> bool:
    """Compare one stage's values. `network` produced them, or is None for other stages."""
    error, allowed = np.abs(actual - expected), TOLERANCE * (1 + np.abs(expected))
    if not network or not (network.provider or network.quantization):
        return bool(np.all(error <= allowed))
    is_dynamic = network.quantization == "dynamic"
    is_bundled = network.quantization == "static" and network.has_float_graph
    if network.provider and not is_bundled:
        tolerance = DYNAMIC_PROVIDER_TOLERANCE if is_dynamic else PROVIDER_TOLERANCE
        return bool(np.linalg.norm(error) <= tolerance * np.linalg.norm(expected))
    if actual.dtype == np.uint8:  # the smallest possible error is one quantization step
        allowed = np.maximum(allowed, 0.5)
    segment_count = min(len(error) // MIN_SEGMENT_LENGTH, MAX_SEGMENT_COUNT) if is_bundled else 1
    segments = np.array_split((error / np.hypot(noise, allowed)) ** 2, max(segment_count, 1))
    tolerance = PROVIDER_NOISE_TOLERANCE if network.provider else NOISE_TOLERANCE
    return all(segment.mean() <= tolerance**2 for segment in segments)
