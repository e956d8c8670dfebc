"""Builds a network block's graph: preprocessing, a truncated backbone, and average pooling."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from scenewise.backends.onnx_session import LOG_FATAL, create_cpu_session
from scenewise.errors import ScenewiseError, format_suggestion
from scenewise.features.extractor import INPUT_SIZES
from scenewise.features.networks import FeatureMapLayout
from scenewise.model_format.archive import MAX_BYTES
from scenewise_export.backbones.onnx_import import Backbone, walk_messages
from scenewise_export.graph_builder import OPSETS, GraphBuilder, make_model

OPSET_RANGE = range(7, 22)  # supported by ONNX Runtime 1.19, the oldest that a board may have
MAX_CHANNELS = 8192  # training holds several matrices with this many rows and columns
_RESIZE_OPSET = 13
_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class GraphSpec:
    """What a network block's graph takes and returns."""

    image_size: int  # of the graph's square input, in pixels: the recipe's `side`
    input_size: int  # to which the graph resizes the image for the network
    layers: Sequence[str]  # whose channel means are the features
    map_layers: Sequence[str] = ()  # whose whole feature maps follow the means, for a grid model
    is_float: bool = False  # build an int8 network with float arithmetic


class FeatureGraph(NamedTuple):
    """A serialized graph and, if it outputs feature maps, their layout."""

    graph: bytes
    maps: FeatureMapLayout | None = None

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.graph).hexdigest()


def select_layers(
    spec: GraphSpec, available: Sequence[str], format_hint: Callable[[str], str] | None = None
) -> tuple[list[str], list[str]]:
    """Validate `spec.layers` and `spec.map_layers`, and return each in the order of `available`.

    `format_hint` returns the remedy for an unknown layer name.
    """
    format_hint = format_hint or partial(_format_layer_hint, available=available)
    if not spec.layers:
        raise ScenewiseError(f"`layers` is empty. {format_hint('')}")
    for key, names in (("layers", spec.layers), ("grid_layers", spec.map_layers)):
        for name in names:
            if name not in available:
                raise ScenewiseError(f"`{key}`: the network has no {name!r}. {format_hint(name)}")
    mean_layers = [name for name in available if name in spec.layers]
    return mean_layers, [name for name in available if name in spec.map_layers]


def _format_layer_hint(name: str, available: Sequence[str]) -> str:
    is_mobilenet_layer = re.compile(r"\d\.\d").fullmatch
    if is_mobilenet_layer(name) and not is_mobilenet_layer(available[0]):
        return (
            'That is a layer of MobileNetV3. Add name = "mobilenetv3-small" or "mobilenetv3-large" '
            f"to use it. {format_suggestion('', available)}"
        )
    return format_suggestion(name, available)


def build_feature_graph(backbone: Backbone, spec: GraphSpec) -> FeatureGraph:
    """Return a graph from float RGB pixels to the layers' channel means, then any feature maps."""
    mean_tensors, map_tensors = _find_tensors(backbone, spec)
    names = list(dict.fromkeys([*mean_tensors, *map_tensors]))
    model = _extract_subgraph(backbone.model, names)
    is_channels_last = _is_channels_last(model.graph.input[0], backbone.input_size)
    opset = model.opset_import[0].version
    if backbone.input_size != spec.image_size and opset < _RESIZE_OPSET:
        raise ScenewiseError(f"`resize` needs opset {_RESIZE_OPSET}. Export it with opset 18.")
    graph = GraphBuilder([1, 3, spec.image_size, spec.image_size], OPSETS | {"": opset})
    x = _add_preprocessing(graph, backbone, spec.image_size, is_channels_last)

    samples = _validate_outputs(model, _generate_test_inputs(backbone, is_channels_last))
    means, channel_masks, map_shapes = [], [], {}
    for name, tensor, sample in zip(names, graph.embed_model(model, x), samples, strict=True):
        axis = _find_channel_axis(name, sample.shape, is_channels_last)
        if axis > 1:
            tensor = graph.add("Transpose", tensor, perm=[0, axis, *range(1, axis)])
        if name in map_tensors and sample.ndim == 4 and sample.shape[2] > 1:
            map_shapes[tensor] = sample.shape[axis], sample.shape[2]
        if name in mean_tensors:
            pooled = graph.add("GlobalAveragePool", tensor) if sample.ndim > 2 else tensor
            means.append(graph.add("Flatten", pooled))
            channel_masks.append(np.arange(sample.shape[axis]) < (mean_tensors[name] or np.inf))
    x, mean_count = _add_concatenation(graph, means, np.concatenate(channel_masks))

    if len(names) == len(mean_tensors):  # the maps have added no nodes so far
        pooled_graph = FeatureGraph(graph.serialize(x, mean_count))
    else:
        pooled_graph = build_feature_graph(backbone, replace(spec, map_layers=()))
    if not spec.map_layers:
        return pooled_graph
    x = graph.add("Concat", x, *(graph.add("Flatten", tensor) for tensor in map_shapes), axis=1)
    layout = FeatureMapLayout(mean_count, pooled_graph.sha256, tuple(map_shapes.values()))
    width = mean_count + sum(channel_count * size**2 for channel_count, size in layout.shapes)
    return FeatureGraph(graph.serialize(x, width), layout)


def _add_preprocessing(
    graph: GraphBuilder, backbone: Backbone, image_size: int, is_channels_last: bool
) -> str:
    """Add the nodes that convert the graph's RGB input to the backbone's input."""
    x = graph.add("Gather", graph.input, [2, 1, 0], axis=1) if backbone.is_bgr else graph.input
    x = graph.add("Sub", x, backbone.mean[:, None, None])
    if any(backbone.std != 1):
        x = graph.add("Div", x, backbone.std[:, None, None])
    if (size := backbone.input_size) != image_size:
        x = graph.add("Resize", x, "", "", [1, 3, size, size], mode="linear")
    return graph.add("Transpose", x, perm=[0, 2, 3, 1]) if is_channels_last else x


def _add_concatenation(graph: GraphBuilder, means: list[str], mask: NDArray) -> tuple[str, int]:
    """Concatenate `means` and keep the channels in `mask`. Return the tensor and its width."""
    x, indices = graph.add("Concat", *means, axis=1), np.flatnonzero(mask)
    if len(indices) > MAX_CHANNELS:
        raise ScenewiseError(
            f"the layers have {len(indices):,} channels, and the limit is {MAX_CHANNELS:,}. "
            "Name fewer or narrower layers."
        )
    if not mask.all():
        x = graph.add("GatherElements", x, [indices], axis=1)  # `Gather` is slower
    return x, len(indices)


def _find_tensors(backbone: Backbone, spec: GraphSpec) -> tuple[dict[str, int | None], list[str]]:
    """Return the tensors to pool, and the tensors to output whole.

    Each tensor to pool is mapped to its channel count without padding, or to None if it has none.
    """
    if layers := backbone.layers:
        mean_layers, map_layers = select_layers(spec, list(layers))
        return dict(layers[name] for name in mean_layers), [layers[name][0] for name in map_layers]
    tensors = [name for node in backbone.model.graph.node for name in node.output if name]
    outputs = [output.name for output in backbone.model.graph.output]
    format_hint = partial(_format_tensor_hint, tensors=tensors, outputs=outputs)
    mean_layers, map_layers = select_layers(spec, tensors, format_hint)
    return dict.fromkeys(mean_layers), map_layers


def _format_tensor_hint(name: str, tensors: list[str], outputs: list[str]) -> str:
    """Return the remedy for a `name` that is not among the `tensors` of a user's network."""
    if matches := get_close_matches(name, tensors, 1, 0.8):
        return format_suggestion(name, matches)
    # PyTorch names a tensor after its module: "layer2" gives "/layer2/.../Relu_output_0".
    if module_tensors := [tensor for tensor in tensors if f"/{name}/" in tensor]:
        return f"The last tensor of that module is {module_tensors[-1]!r}."
    return f"{format_suggestion(name, outputs)} A viewer such as Netron shows inner tensors' names."


def _extract_subgraph(model: onnx.ModelProto, outputs: list[str]) -> onnx.ModelProto:
    """Return the part of `model` that `outputs` depend on. Raise if a board might not run it."""
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(name for inner in _list_nodes(node) for name in inner.input if name)
    weights = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in needed}
    inputs = [value for value in model.graph.input if value.name in needed - weights.keys()]
    if len(inputs) != 1:
        raise ScenewiseError(
            f"the layers depend on the inputs {[value.name for value in inputs]}. "
            "Export a network whose only input is the image."
        )
    opsets = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if (opset := max(opsets, default=0)) not in OPSET_RANGE:
        raise ScenewiseError(
            f"the network has opset {opset}, but boards may run only {OPSET_RANGE[0]} to "
            f"{OPSET_RANGE[-1]}. Export it again with opset 18."
        )
    for node in (inner for outer in nodes for inner in _list_nodes(outer)):
        if node.domain not in _STANDARD_DOMAINS:
            raise ScenewiseError(
                f"{node.domain}.{node.op_type} is not a standard ONNX operator, so a board may "
                "lack it. Export the network without runtime-specific optimisations."
            )
    output_infos = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes[::-1], "cut", inputs, output_infos, list(weights.values()))
    if graph.ByteSize() > 0.9 * MAX_BYTES:
        raise ScenewiseError("the weights do not fit a model file of 1 GiB. Name earlier layers.")
    for message in walk_messages(graph):
        for field in ("doc_string", "metadata_props"):  # exporters record local paths in these
            if hasattr(message, field):
                message.ClearField(field)
    return make_model(graph, {"": opset})


def _list_nodes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return `node`, and the nodes in its branches and loop bodies."""
    return [message for message in walk_messages(node) if isinstance(message, onnx.NodeProto)]


def _is_channels_last(input: onnx.ValueInfoProto, size: int) -> bool:
    """Return whether `input` is NHWC. Raise unless it takes one float32 image of `size` pixels.

    Any dimension may be dynamic. If both layouts fit, it is taken to be NCHW.
    """
    tensor = input.type.tensor_type
    shape = [axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim]
    if tensor.elem_type != onnx.TensorProto.FLOAT:
        dtype = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        raise ScenewiseError(f"the network's input is {dtype}. Export it with a float32 input.")
    for is_channels_last, expected in ((False, [1, 3, size, size]), (True, [1, size, size, 3])):
        if len(shape) == 4 and all(n in (None, m) for n, m in zip(shape, expected, strict=True)):
            return is_channels_last
    actual = shape[2] if len(shape) == 4 and shape[0] in (1, None) else None
    is_usable = actual in INPUT_SIZES and shape[1:] in ([3, actual, actual], [actual, actual, 3])
    raise ScenewiseError(
        f"the network's input has shape {shape}, but the image is [1, 3, {size}, {size}] or "
        f"[1, {size}, {size}, 3]. Export it for that shape"
        + (f", or set `side` to {actual}." if is_usable else ".")
    )


def _generate_test_inputs(backbone: Backbone, is_channels_last: bool) -> list[NDArray]:
    """Return four preprocessed images: noise, the same noise again, black, and white."""
    size = backbone.input_size
    noise = np.random.default_rng(0).uniform(0, 255, (1, size, size, 3))
    images = np.array([noise, noise, np.zeros_like(noise), np.full_like(noise, 255)])
    inputs = (images - backbone.mean) / backbone.std
    return list((inputs if is_channels_last else np.moveaxis(inputs, 4, 2)).astype(np.float32, "C"))


def _validate_outputs(model: onnx.ModelProto, test_inputs: list[NDArray]) -> list[NDArray]:
    """Run `model` on `_generate_test_inputs`, and return its outputs for the first image.

    Raise unless every output is float32, deterministic and finite. The shapes of these outputs are
    more reliable than those that the file declares.
    """
    try:
        session = create_cpu_session(model.SerializeToString(), LOG_FATAL)  # errors are raised
        runs = [session.run(None, {model.graph.input[0].name: x}) for x in test_inputs]
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        raise ScenewiseError(
            f"ONNX Runtime cannot run it on an input of shape {list(test_inputs[0].shape)}: "
            f"{str(error).strip()} Export it again, with that input shape fixed."
        ) from None
    for output, first, repeat, black, white in zip(model.graph.output, *runs, strict=True):
        if getattr(first, "dtype", None) != np.float32:
            raise ScenewiseError(f"{output.name!r} is not float32. Name a float32 tensor.")
        if not (np.isfinite(first).all() and np.array_equal(first, repeat)):
            raise ScenewiseError(
                f"{output.name!r} is random or not finite. Export the network in evaluation mode."
            )
        if not (np.isfinite(black).all() and np.isfinite(white).all()):
            raise ScenewiseError(
                f"{output.name!r} is not finite for a black or a white image, which any camera "
                "can produce. Name an earlier tensor, or keep the network from dividing by zero."
            )
    return runs[0]


def _find_channel_axis(name: str, shape: tuple[int, ...], is_channels_last: bool) -> int:
    """Return the channel axis of the tensor `name`, given that its feature maps are square.

    If the last three dimensions are equal, the tensor is taken to have the layout of the input.
    """
    is_single_sample = shape[:1] == (1,) and all(shape)
    if is_single_sample and len(shape) in (2, 3):
        return len(shape) - 1  # a vector, or a transformer's tokens
    if is_single_sample and len(shape) == 4 and shape[2] in (shape[1], shape[3]):
        return 3 if shape[1] == shape[2] and (is_channels_last or shape[2] != shape[3]) else 1
    raise ScenewiseError(
        f"{name!r} has shape {list(shape)}. Name a tensor of square maps, of [1, tokens, channels] "
        "or of [1, channels]."
    )
