"""A model's speed beside the peer without ONNX Runtime's blocked layout, and in OpenVINO.

python -m benchmarks.engines MODEL

`make bench-engines` runs it twice. The second environment has openvino for the peer, and
onnxruntime-openvino for scenewise.
"""

import json
import os
import sys
from importlib.util import find_spec
from unittest.mock import patch

import onnxruntime

import scenewise
from benchmarks import common, speed
from benchmarks.peer import Peer
from scenewise.backends.execution_provider import ProviderError

PRECISIONS = ("f32", "bf16")


class UnblockedSessionOptions(onnxruntime.SessionOptions):
    """Enables every optimization but the blocked memory layout, which most Arm builds lack."""

    def __init__(self):
        super().__init__()
        self.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED


def load_unblocked_variants(path):
    """Return `speed.load_variants(path)` without the blocked layout."""
    with patch("onnxruntime.SessionOptions", UnblockedSessionOptions):
        return speed.load_variants(path)


def load_openvino_variants(path):
    """Return the model on each provider that passes its self-test, and a peer per precision."""
    models = [scenewise.load(path)]
    for precision in PRECISIONS:
        config = json.dumps({"CPU": {"INFERENCE_PRECISION_HINT": precision}})
        provider = f"OpenVINO,device_type=CPU,load_config={config}"
        try:
            models.append(scenewise.load(path, provider=provider))
        except ProviderError as error:
            print(f"Skipping precision {precision}: {error}", file=sys.stderr)
    return models, [create_openvino_peer(precision) for precision in PRECISIONS]


def create_openvino_peer(precision):
    """Return the peer in native OpenVINO, with a fixed shape and no copies, as is usual there."""
    import openvino

    core = openvino.Core()
    network = core.read_model(os.environ["SCENEWISE_PEER"])
    network.reshape([1, 3, 224, 224])
    config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(network, "CPU", config).create_infer_request()
    peer = Peer()
    peer.network = lambda batch: request.infer(batch, share_inputs=True, share_outputs=True)[0]
    return peer


if __name__ == "__main__":
    name, load = "ONNX Runtime without the blocked layout", load_unblocked_variants
    if find_spec("openvino"):  # which comes with an older ONNX Runtime
        name, load = "The peer in OpenVINO", load_openvino_variants
    common.print_machine()
    row = [name, *speed.format_cells(speed.time_model(sys.argv[1], load))]
    common.print_table(speed.TITLE, ["Engine", *speed.HEADER], [row])
