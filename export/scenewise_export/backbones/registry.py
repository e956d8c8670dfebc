"""The registry of built-in networks, and the ONNX graphs for a recipe's network block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.features.blocks import Network
from scenewise.features.networks import FLOAT_SUFFIX, FeatureMapLayout, Quantization
from scenewise_export.backbones.dinov2 import build_dinov2_graph
from scenewise_export.backbones.distilled import build_distilled_graph
from scenewise_export.backbones.feature_graph import FeatureGraph, GraphSpec, build_feature_graph
from scenewise_export.backbones.mobilenet import build_mobilenet_graph
from scenewise_export.backbones.onnx_import import read_backbone
from scenewise_export.backbones.weights import BundledWeights, HubWeights, Tensors, Weights
from scenewise_export.graph_builder import link_int8_weights


@dataclass(frozen=True)
class BuiltInNetwork:
    """A pretrained network that a recipe can select with `name`."""

    weights: Weights
    build_graph: Callable[[Tensors, GraphSpec], FeatureGraph]
    default_layers: tuple[str, ...]
    # A model with an int8 network also gets a float graph, for execution providers.
    quantization: Quantization = None


_MOBILENET_LAYERS = ("1.1", "2.0", "2.2", "3.1", "4.0", "4.1")
NETWORKS = {
    "scenewise-small": BuiltInNetwork(
        BundledWeights(
            Path(__file__).with_name("scenewise-small.safetensors"),
            sha256="f53933d3b086b7538dad8efbe67f8cb49466cd9b03b253e04fea94683661603c",
            licence="Apache-2.0; some training images are for non-commercial use only",
        ),
        build_distilled_graph,
        (
            "stage1.3.depthwise",
            "stage1.4.expand",
            "stage1.4.depthwise",
            "stage2.0.expand",
            "stage2.0.depthwise",
            "stage2.3",
        ),
        quantization="static",
    ),
    "mobilenetv3-small": BuiltInNetwork(
        HubWeights(
            "timm/mobilenetv3_small_100.lamb_in1k",
            "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
            sha256="46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697",
        ),
        partial(build_mobilenet_graph, strides=(2, 2, 2, 1, 2), relu_stage_count=2),
        _MOBILENET_LAYERS,
    ),
    "mobilenetv3-large": BuiltInNetwork(
        HubWeights(
            "timm/mobilenetv3_large_100.ra_in1k",
            "96f46a1c52932f27492dff66c72378eb99b443a7",
            sha256="f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
        ),
        partial(build_mobilenet_graph, strides=(1, 2, 2, 2, 1, 2), relu_stage_count=3),
        _MOBILENET_LAYERS,
    ),
    "dinov2-small": BuiltInNetwork(
        HubWeights(
            "facebook/dinov2-small",
            "ed25f3a31f01632728cabb09d1542f84ab7b0056",
            sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        ),
        build_dinov2_graph,
        ("11.class", "11.patches"),
        quantization="dynamic",
    ),
}


class NetworkParts(NamedTuple):
    """What one network block adds to a model file."""

    graphs: dict[str, bytes]  # by graph name
    origin: dict[str, Any]  # the manifest entry that records the source of the weights
    maps: FeatureMapLayout | None


def get_network(name: str) -> BuiltInNetwork:
    """Return the built-in network `name`, or raise ScenewiseError."""
    if name not in NETWORKS:
        raise ScenewiseError(f"`name` cannot be {name!r}. {format_suggestion(name, NETWORKS)}")
    return NETWORKS[name]


def build_network(block: Network, image_size: int, with_maps: bool = False) -> NetworkParts:
    """Return the graphs that map a square image to the channel means of the block's layers.

    `with_maps` appends the whole feature maps that a grid model reads.
    """
    map_layers = (block.grid_layers or block.layers) if with_maps else ()
    spec = GraphSpec(image_size, block.resize or image_size, block.layers, map_layers)
    try:
        return _build_from_file(block, spec) if block.file else _build_by_name(block, spec)
    except onnx.checker.ValidationError as error:
        raise ScenewiseError(f"{block.file} is not valid ONNX: {error} Export it again.") from None
    except ScenewiseError as error:
        prefix = f"{block.file}: " if block.file else ""
        raise ScenewiseError(f"{prefix}in [blocks.{block.graph_name}], {error}") from None


def _build_from_file(block: Network, spec: GraphSpec) -> NetworkParts:
    backbone, origin = read_backbone(block, spec.input_size)
    graph, maps = build_feature_graph(backbone, spec)
    return NetworkParts({block.graph_name: graph}, origin, maps)


def _build_by_name(block: Network, spec: GraphSpec) -> NetworkParts:
    network = get_network(block.name)
    tensors = network.weights.load_tensors()
    graph, maps = network.build_graph(tensors, spec)
    graphs = {block.graph_name: graph}
    if network.quantization:
        float_graph, _ = network.build_graph(tensors, replace(spec, is_float=True))
        linked_graph = link_int8_weights(float_graph, graph, f"{block.graph_name}.onnx")
        graphs[block.graph_name + FLOAT_SUFFIX] = linked_graph
    return NetworkParts(graphs, network.weights.origin, maps)
