"""Runs a network block's ONNX graph on an image. Models with the same graph share one session."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from scenewise.backends.execution_provider import Provider
from scenewise.backends.onnx_session import OnnxSession
from scenewise.backends.provider_session import create_session
from scenewise.backends.subprocess_session import SubprocessSession
from scenewise.features.patches import pack_patches
from scenewise.imaging.resize import ResizedImage

log = logging.getLogger(__name__)

FLOAT_SUFFIX = "_float"  # appended to a graph's name: the same network without int8 operators
UINT8_FEATURE_SCALE = np.float32(1 / 64)  # so that features are about as large as activations

SerializedGraphs = Mapping[str, bytes]  # a model's ONNX graphs, by name
Quantization = Literal["static", "dynamic"] | None  # how a graph quantizes its activations
_SESSIONS: WeakValueDictionary[tuple, OnnxSession | SubprocessSession] = WeakValueDictionary()


@dataclass(frozen=True)
class FeatureMapLayout:
    """The layout of a network's descriptor in a grid model: channel means, then whole feature maps.

    The field names are recipe keys.
    """

    means: int  # the number of channel means
    pooled_sha256: str  # of the graph that outputs only the means, as in a model without a grid
    shapes: tuple[tuple[int, int], ...]  # each square map's channel count and size
    is_uint8: bool = False  # if true, maps are channels-last; otherwise channels-first float32

    def extract_means(self, descriptor: NDArray) -> NDArray[np.float32]:
        """Return the channel means, as the graph `pooled_sha256` would output them."""
        means = descriptor[: self.means]
        return means * UINT8_FEATURE_SCALE if self.is_uint8 else means


@dataclass(frozen=True)
class NetworkExtractor:
    """The descriptor extractor of a network block. Only `sha256` and `provider` identify it."""

    sha256: str  # of the graph, so it covers the weights, the layers and the input normalization
    provider: Provider | None  # providers may differ in precision
    graph: OnnxSession | SubprocessSession = field(compare=False, repr=False)
    maps: FeatureMapLayout | None = field(compare=False, repr=False)
    takes_patches: bool = field(compare=False, repr=False)
    has_float_graph: bool = field(compare=False, repr=False)  # only built-in int8 networks do
    uses_float_graph: bool = field(compare=False, repr=False)  # instead of an int8 graph
    quantization: Quantization = field(compare=False, repr=False)  # of the graph in use

    def __call__(self, image: ResizedImage) -> NDArray:
        return self.graph(pack_patches(image) if self.takes_patches else image[None])[0]


def load_network(
    graphs: SerializedGraphs, name: str, maps: FeatureMapLayout | None, provider: Provider | None
) -> NetworkExtractor:
    """Return an extractor that runs graphs[name], or its float variant if `provider` prefers it."""
    serialized, float_name = graphs[name], name + FLOAT_SUFFIX
    quantization = _detect_quantization(serialized)
    has_float_graph = float_name in graphs
    prefers_float = bool(provider and provider.prefers_float(quantization == "static"))
    if prefers_float and quantization and not has_float_graph:
        log.warning(
            "The model has no float graph for its int8 %s, so the provider runs the int8 graph. "
            "To add one, retrain. If the network is your own, export it in float first.",
            name,
        )
    uses_float_graph = prefers_float and has_float_graph
    identity = hashlib.sha256(serialized).hexdigest(), provider
    if (session := _SESSIONS.get(key := (*identity, uses_float_graph))) is None:
        # The float graph reads its weights from the int8 graph's file.
        names = [float_name, name] if uses_float_graph else [name]
        files = {f"{graph_name}.onnx": graphs[graph_name] for graph_name in names}
        if not provider:
            session = OnnxSession(serialized)
        elif provider.in_subprocess:
            session = SubprocessSession(provider, files)
        else:
            session = OnnxSession(create_session(provider, files))
        _SESSIONS[key] = session
    takes_patches = next(iter(session.inputs.values())).dtype is np.uint8
    quantization = None if uses_float_graph else quantization
    return NetworkExtractor(
        *identity, session, maps, takes_patches, has_float_graph, uses_float_graph, quantization
    )


def _detect_quantization(serialized: bytes) -> Quantization:
    """Search the bytes for operator names, because a board has no library that parses ONNX."""
    if b"DynamicQuantizeLinear" in serialized:
        return "dynamic"
    return "static" if b"QuantizeLinear" in serialized else None
