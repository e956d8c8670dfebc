"""Runs feature blocks: image → descriptors → features, for the trainer and the board alike.

Each step stores its output in a dict of tensors, under a key made of everything that determines
that output. Models that run on the same dict therefore compute each shared step once.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from sys import intern
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scenewise.features.blocks import Block, DescriptorExtractor
from scenewise.features.extractor import Descriptors, FeatureExtractor
from scenewise.features.networks import NetworkExtractor
from scenewise.imaging.resize import ResizedImage

IMAGE_KEY = "image"
Tensors = dict[str, NDArray]


class Step(NamedTuple):
    output_key: str
    input_key: str  # an earlier step's `output_key`, or IMAGE_KEY
    function: Callable[[NDArray], NDArray]
    stage: str  # the name that the profiler reports


def _run_steps(steps: Iterable[Step], tensors: Tensors) -> None:
    """Add each step's output to `tensors`, unless it is there already."""
    for output_key, input_key, function, _ in steps:
        if output_key not in tensors:
            tensors[output_key] = function(tensors[input_key])


class FeaturePlan:
    """The steps that compute each block's features with one set of fitted parameters.

    `fitted_parameters` is keyed by block name. `model_id` keeps the outputs of fitted blocks
    apart from those of other models. Keyframe inference runs `fast_steps` on every frame, and
    `network_steps` only on keyframes.
    """

    def __init__(
        self, extractor: FeatureExtractor, fitted_parameters: Mapping[str, Any], model_id: str = ""
    ) -> None:
        self._extractor = extractor
        self._block_steps: dict[str, Step] = {}
        self.fast_steps: list[Step] = []
        self.network_steps: list[Step] = []
        self.descriptor_keys: list[str] = []  # in the order of `extractor.descriptor_extractors`
        self.feature_keys: dict[str, str] = {}  # by block name
        # Two models have the same key for a block if they share the work on its descriptor.
        self.descriptor_key_by_block: dict[str, str] = {}
        self.fast_blocks: list[tuple[Block, str]] = []  # each with its feature key
        for descriptor_extractor in extractor.descriptor_extractors:
            self._add_descriptor_step(descriptor_extractor)
        for name in extractor.blocks:
            self._add_block_step(name, fitted_parameters.get(name), model_id)

    def run(self, tensors: Tensors) -> None:
        """Add every descriptor and every block's features to `tensors`, which has the image."""
        _run_steps(self.fast_steps + self.network_steps, tensors)

    def run_fast_steps(self, tensors: Tensors) -> None:
        """Add the outputs of `fast_steps` to `tensors`."""
        _run_steps(self.fast_steps, tensors)

    def run_networks(self, tensors: Tensors) -> Tensors:
        """Add the outputs of `network_steps` to `tensors`, and return those outputs."""
        _run_steps(self.network_steps, tensors)
        return {step.output_key: tensors[step.output_key] for step in self.network_steps}

    def extract_descriptors(self, image: ResizedImage) -> Descriptors:
        """Return the descriptors of `image`. They depend on nothing fitted."""
        return {extract: extract(image) for extract in self._extractor.descriptor_extractors}

    def compute_block(self, name: str, descriptors: Descriptors) -> NDArray[np.float32]:
        """Return the 1-D features of the block `name`, from one image's descriptors."""
        descriptor = descriptors[self._extractor.extractor_by_block[name]]
        return self._block_steps[name].function(descriptor)

    def compute_features(self, descriptors: Descriptors) -> NDArray[np.float32]:
        """Return the features of all blocks as one vector, from one image's descriptors."""
        return np.concatenate([self.compute_block(name, descriptors) for name in self._block_steps])

    def _add_descriptor_step(self, extractor: DescriptorExtractor) -> None:
        by_block = self._extractor.extractor_by_block
        stage = "describe: " + ", ".join(name for name in by_block if by_block[name] is extractor)
        steps = self.network_steps if isinstance(extractor, NetworkExtractor) else self.fast_steps
        steps.append(Step(key := _build_key(extractor), IMAGE_KEY, extractor, stage))
        self.descriptor_keys.append(key)

    def _add_block_step(self, name: str, parameters: Any, model_id: str) -> None:
        block, extractor = self._extractor.blocks[name], self._extractor.extractor_by_block[name]
        descriptor_key = _build_key(extractor)
        if isinstance(extractor, NetworkExtractor):
            # These features equal the whole descriptor of the same network in a model without a
            # grid. They take that descriptor's key, so that a grid's forward pass serves both.
            sha256 = extractor.maps.pooled_sha256 if extractor.maps else extractor.sha256
            steps, key = self.network_steps, _build_key(replace(extractor, sha256=sha256))
            self.descriptor_key_by_block[name] = key
        else:
            owner = "" if parameters is None else model_id
            steps, key = self.fast_steps, _build_key((replace(block, weight=1), extractor, owner))
            self.descriptor_key_by_block[name] = descriptor_key
            self.fast_blocks.append((block, key))

        def compute_features(descriptor: NDArray) -> NDArray:
            return block.compute_features(descriptor, parameters)

        self.feature_keys[name] = key
        self._block_steps[name] = Step(key, descriptor_key, compute_features, f"features: {name}")
        steps.append(self._block_steps[name])


def _build_key(settings: object) -> str:
    """Return the tensor key for `settings`. It is interned, so lookups compare by identity."""
    return intern(repr(settings))
