"""Builds a recipe's pretrained networks once, and distributes them to all ranks."""

from typing import Any, NamedTuple

from scenewise.features.networks import FeatureMapLayout
from scenewise_export.backbones.registry import build_network
from scenewise_trainer.mpi.cluster import Cluster
from scenewise_trainer.mpi.stage_timer import time_stage
from scenewise_trainer.recipe import Recipe


class BuiltNetworks(NamedTuple):
    """Each dictionary is keyed by the name of a graph in the model file."""

    graphs: dict[str, bytes]  # serialized ONNX
    origins: dict[str, dict[str, Any]]  # the provenance of the weights, as JSON objects
    maps: dict[str, FeatureMapLayout | None]  # for each block's `maps` setting


def build_networks(recipe: Recipe, cluster: Cluster, with_maps: bool = False) -> BuiltNetworks:
    """Return the networks of `recipe`. `with_maps` adds the feature maps that a grid model reads.

    This is a collective operation.
    """
    networks = BuiltNetworks({}, {}, {})
    if blocks := recipe.blocks.networks:
        with time_stage("Building the network", serial=True):
            built = cluster.map(lambda block: build_network(block, recipe.side, with_maps), blocks)
        for block, parts in zip(blocks, built, strict=True):
            networks.graphs.update(parts.graphs)
            networks.origins[block.graph_name] = parts.origin
            networks.maps[block.graph_name] = parts.maps
    return networks
