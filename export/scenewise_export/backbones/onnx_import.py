"""A complete network, before it is truncated and pooled, and its import from a user's ONNX file."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray

from scenewise.errors import ScenewiseError
from scenewise.features.blocks import Network
from scenewise.media.file_discovery import format_path
from scenewise.model_format.archive import MAX_BYTES


@dataclass(frozen=True)
class Backbone:
    """An ONNX model whose input is (pixel − mean) / std, for pixels from 0 to 255."""

    model: onnx.ModelProto
    input_size: int
    mean: NDArray
    std: NDArray
    # By layer name: its tensor, and its channel count without padding. If None, every tensor of the
    # graph is a layer, with all its channels.
    layers: dict[str, tuple[str, int]] | None = None
    is_bgr: bool = False


def read_backbone(block: Network, input_size: int) -> tuple[Backbone, dict[str, Any]]:
    """Return the network in `block.file`, and its `pretrained` entry for the manifest."""
    path = block.file
    assert path and block.mean and block.std
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise ScenewiseError(
            "`file` is missing or over 1 GiB. Give its path relative to the recipe's directory."
        )
    data = path.read_bytes()
    try:
        model = onnx.load_from_string(data)
        if not model.graph.node:
            raise ValueError("it has no graph")
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except Exception as error:  # protobuf and onnx raise unrelated types
        raise ScenewiseError(
            f"`file` is corrupted or is not an ONNX file ({error}). Export the network to ONNX."
        ) from None
    weight_files = _list_external_data_files(model, path.parent)
    if len(data) + sum(file.stat().st_size for file in weight_files if file.is_file()) > MAX_BYTES:
        raise ScenewiseError("`file` and its weights exceed 1 GiB. Export only its earlier layers.")
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ScenewiseError(
            f"the network's external weights cannot be read ({error}). Copy their file beside the "
            "ONNX file, under the name that it was exported with, or export to a single file."
        ) from None
    checksum = hashlib.sha256(data)
    for file in weight_files:
        checksum.update(file.read_bytes())
    origin = {
        "source": format_path(path.name),
        "licence": "licence not recorded",
        "sha256": checksum.hexdigest(),
        "input": {"mean": block.mean, "std": block.std, "bgr": block.bgr},
    }
    mean, std = 255 * np.array([block.mean, block.std])
    return Backbone(model, input_size, mean, std, is_bgr=block.bgr), origin


def _list_external_data_files(model: onnx.ModelProto, directory: Path) -> list[Path]:
    """Return the files that hold weights outside the ONNX file, as PyTorch exports by default."""
    tensors = (part for part in walk_messages(model.graph) if isinstance(part, onnx.TensorProto))
    external = (tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL)
    entries = (entry for tensor in external for entry in tensor.external_data)
    return sorted({directory / entry.value for entry in entries if entry.key == "location"})


def walk_messages(message: Any) -> Iterator[Any]:
    """Yield a protobuf message and, recursively, every message nested in it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from walk_messages(child)
