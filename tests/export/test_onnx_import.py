"""A user's ONNX file as a network block."""

import hashlib
import json
import re
import shutil
import zipfile

import cv2
import numpy as np
import onnx
import pytest

from scenewise.backends.onnx_session import OnnxSession
from scenewise.errors import ScenewiseError
from scenewise.features.blocks import Network
from scenewise_export.backbones import feature_graph, onnx_import
from scenewise_export.backbones.registry import build_network
from scenewise_trainer.datasets.synthetic import draw_landscape
from scenewise_trainer.recipe import load_recipe
from tests.support.cli import run_cli
from tests.support.networks import KERNEL, build_tiny_network

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
IMAGE = np.random.default_rng(1).uniform(0, 255, (3, 64, 64)).astype(np.float32)
RECIPE = f"""side = 64
augment.copies = 0
classifier.shrinkage = 0.1
[blocks.network]
file = "networks/custom.onnx"
layers = ["stage2", "stage3"]
mean = {list(MEAN)}
std = {list(STD)}
"""
# Arguments for `build_tiny_network`, and nodes for its `after`.
CHANNELS_LAST_INPUT = {
    "inputs": "float[n, 64, 64, 3] x",
    "before": "image = Transpose <perm = [0, 3, 1, 2]> (x)",
}
SECOND_INPUT = {"inputs": "float[1, 3, 64, 64] image, float b", "after": "c = Add(stage3, b)"}
TRANSPOSE_NODES = "transposed = Transpose <perm = [0, 2, 3, 1]> (stage2)"
TOKEN_NODES = f"""{TRANSPOSE_NODES}
    shape = Constant <value = int64[3] {{1, -1, 6}}> ()
    tokens = Reshape(transposed, shape)"""
CONTRAST_NODES = """low = ReduceMin <axes = [2, 3]> (image)
    high = ReduceMax <axes = [2, 3]> (image)
    range = Sub(high, low)
    stretched = Div(image, range)"""
BRANCH_NODES = """condition = Constant <value = bool {1}> ()
    selected = If (condition) <
        then_branch = first () => (float[1, 6, 16, 16] a) { a = Identity(stage2) },
        else_branch = second () => (float[1, 6, 16, 16] b) { b = Neg(stage2) }>"""


def compute_stage2_means(image):
    normalized = (image / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    maps = np.einsum("cyixj,ocij->oyx", normalized.reshape(3, 16, 4, 16, 4), KERNEL)
    return np.maximum(maps, 0).mean(axis=(1, 2))


def assert_outputs_stage2_means(graph, network_input=IMAGE):
    actual = OnnxSession(graph)(IMAGE[None])[0]
    np.testing.assert_allclose(actual, compute_stage2_means(network_input), 1e-4)


@pytest.fixture
def onnx_path(tmp_path):
    """The path at which RECIPE, in `tmp_path`, expects the network."""
    (tmp_path / "networks").mkdir()
    return tmp_path / "networks/custom.onnx"


@pytest.fixture
def build_graph(onnx_path):
    """A function that saves `model`, if given, and returns the feature graph for `onnx_path`."""

    def build_graph(model=None, layer="stage2", **settings):
        if model:
            onnx.save(model, onnx_path)
        block = Network(file=onnx_path, layers=(layer,), mean=MEAN, std=STD, **settings)
        return build_network(block, 64).graphs["network"]

    return build_graph


@pytest.mark.parametrize(
    ("changes", "layer"),
    [
        ({}, "stage2"),
        ({"opset": 9}, "stage2"),
        ({"opset": 21}, "stage2"),
        ({"inputs": "float[n, c, h, w] image"}, "stage2"),
        (CHANNELS_LAST_INPUT, "stage2"),
        ({"after": TRANSPOSE_NODES}, "transposed"),
        ({"after": TOKEN_NODES}, "tokens"),
        ({"after": "mean = GlobalAveragePool(stage2) vector = Flatten(mean)"}, "vector"),
        ({"after": BRANCH_NODES}, "selected"),
        (SECOND_INPUT, "stage2"),
    ],
)
def test_every_tensor_layout_gives_channel_means(build_graph, changes, layer):
    assert_outputs_stage2_means(build_graph(build_tiny_network(**changes), layer))


def test_bgr_reverses_input_channels(build_graph):
    assert_outputs_stage2_means(build_graph(build_tiny_network(), bgr=True), IMAGE[::-1])


def test_nodes_after_last_layer_are_removed(build_graph):
    serialized = build_graph(build_tiny_network(after="gelu = com.microsoft.Gelu(stage3)"))
    operators = {node.op_type for node in onnx.load_from_string(serialized).graph.node}
    assert not {"MaxPool", "Gelu"} & operators


@pytest.mark.parametrize("grid_layers", [(), ("stage3",)])
def test_grid_graph_records_checksum_of_pooled_graph(onnx_path, grid_layers):
    onnx.save(build_tiny_network(), onnx_path)
    block = Network(file=onnx_path, layers=("stage2",), grid_layers=grid_layers, mean=MEAN, std=STD)
    expected = hashlib.sha256(build_network(block, 64).graphs["network"]).hexdigest()
    assert build_network(block, 64, with_maps=True).maps.pooled_sha256 == expected


@pytest.mark.parametrize(
    ("changes", "layer", "pattern"),
    [
        ({}, "Stage2", "'Stage2'.*'stage2'"),
        ({}, "4.1", "'4.1'.*stage3"),
        ({"inputs": "float[1, 3, 224, 224] image"}, "stage2", "`side` to 224"),
        ({"inputs": "float[1, 3, 299, 299] image"}, "stage2", r"299, 299\](?!.*`side`)"),
        ({"inputs": "float[1, 3, 640, 640] image"}, "stage2", r"640, 640\](?!.*`side`)"),
        ({"after": CONTRAST_NODES, "opset": 17}, "stretched", "'stretched'.*black.*white"),
        ({"inputs": "float[1, 1, 64, 64] image"}, "stage2", r"\[1, 1, 64, 64\].*\[1, 3, 64, 64\]"),
        ({"inputs": "float[8, 3, 64, 64] image"}, "stage2", r"\[8, 3, 64, 64\].*\[1, 3, 64, 64\]"),
        ({"inputs": "uint8[1, 3, 64, 64] image"}, "stage2", "uint8.*float32"),
        (CHANNELS_LAST_INPUT | {"inputs": "float[n, h, w, c] x"}, "stage2", r"Runtime.*\[1, 3, 64"),
        ({"opset": 22}, "stage2", "opset 22.*opset 18"),
        ({"after": "gelu = com.microsoft.Gelu(stage3)"}, "gelu", "com.microsoft.Gelu.*standard"),
        ({"after": "noise = RandomNormalLike(stage3)"}, "noise", "'noise'.*random"),
        ({"after": "log = Log(convolved)"}, "log", "'log'.*finite"),
        ({"after": "size = Shape(stage3)"}, "size", "'size'.*float32"),
        ({"after": "flat = Flatten <axis = 2> (stage3)"}, "flat", r"'flat'.*\[6, 64\]"),
        (SECOND_INPUT, "c", r"\['image', 'b'\]"),
    ],
)
def test_unusable_network_error_names_file_and_cause(build_graph, changes, layer, pattern):
    with pytest.raises(ScenewiseError, match=f"(?s)custom.onnx: .*{pattern}"):
        build_graph(build_tiny_network(**changes), layer)


def test_error_for_module_name_suggests_its_last_tensor(build_graph):
    model = build_tiny_network()
    convolution, relu, pooling = model.graph.node
    convolution.output[0] = relu.input[0] = "/layer1/conv/Conv_output_0"
    relu.output[0] = pooling.input[0] = "/layer1/act/Relu_output_0"
    with pytest.raises(ScenewiseError, match="'/layer1/act/Relu_output_0'"):
        build_graph(model, "layer1")


def test_external_weights_count_toward_checksum_and_size_limit(onnx_path, monkeypatch):
    onnx.save(build_tiny_network(), onnx_path, save_as_external_data=True, location="custom.data")
    block = Network(file=onnx_path, mean=MEAN, std=STD)
    content = onnx_path.read_bytes() + onnx_path.with_suffix(".data").read_bytes()
    assert onnx_import.read_backbone(block, 64)[1]["sha256"] == hashlib.sha256(content).hexdigest()
    monkeypatch.setattr(onnx_import, "MAX_BYTES", len(content) - 1)
    with pytest.raises(ScenewiseError, match=r"weights.*1 GiB"):
        onnx_import.read_backbone(block, 64)


def test_channel_count_is_limited(build_graph, monkeypatch):
    monkeypatch.setattr(feature_graph, "MAX_CHANNELS", 5)
    with pytest.raises(ScenewiseError, match=r"6 channels.* 5"):
        build_graph(build_tiny_network())


def test_missing_or_invalid_file_is_rejected(build_graph, onnx_path):
    with pytest.raises(ScenewiseError, match=r"custom\.onnx.*`file` is missing"):
        build_graph()
    for content in (b"", b"PK\3\4 a checkpoint", build_tiny_network().SerializeToString()[:-200]):
        onnx_path.write_bytes(content)
        with pytest.raises(ScenewiseError, match=r"custom\.onnx.*`file` is corrupted"):
            build_graph()


def test_external_weights_are_embedded_and_must_be_intact(build_graph, onnx_path):
    onnx.save(build_tiny_network(), onnx_path, save_as_external_data=True, location="custom.data")
    graph, weights_path = build_graph(), onnx_path.with_suffix(".data")
    weights_path.write_bytes(weights_path.read_bytes()[:100])
    # An old onnx accepts a truncated file, which ONNX Runtime then rejects.
    with pytest.raises(ScenewiseError, match=r"external weights|ONNX Runtime"):
        build_graph()
    weights_path.unlink()
    with pytest.raises(ScenewiseError, match=r"external weights.*custom\.data"):
        build_graph()
    assert_outputs_stage2_means(graph)


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("std =", "# std =", "`file`.*`mean`.*`std`"),
        ("file =", "# file =", "`bgr`.*`file`"),
        ("0.5, 0.6", "116.3, 103.5", "`mean` of 116.3.*255"),
        ("0.2, 0.3", "0, 0.3", "`std` of 0.0 .*0.001"),
    ],
)
def test_invalid_normalization_is_rejected(tmp_path, old, new, pattern):
    (recipe_path := tmp_path / "custom.toml").write_text(RECIPE.replace(old, new))
    with pytest.raises(ScenewiseError, match=pattern):
        load_recipe(str(recipe_path))


def test_training_omits_local_paths_and_new_weights_miss_the_cache(
    tmp_path, onnx_path, small_dataset, run_training
):
    (recipe_path := tmp_path / "custom.toml").write_text(RECIPE)
    network = build_tiny_network()
    network.graph.node[0].doc_string = network.graph.doc_string = f"exported from {tmp_path}"
    network.graph.node[0].metadata_props.add(key="stack_trace", value=str(tmp_path))
    for kernel in (KERNEL, -KERNEL):
        network.graph.initializer[0].raw_data = kernel.tobytes()
        onnx.save(network, onnx_path)
        result = run_training(small_dataset, "--method", recipe_path)
        model = result.load_model()
        assert all(model.classify(draw_landscape(name, 99)).best == name for name in model.classes)
    with zipfile.ZipFile(result.model_path) as archive:
        assert not any(tmp_path.name.encode() in archive.read(name) for name in archive.namelist())
        manifest = json.loads(archive.read("manifest.json"))
    # A board that runs the first release rejects any other key.
    expected_block = {"weight": 1, "name": "custom.onnx", "layers": ["stage2", "stage3"]}
    assert manifest["recipe"]["blocks"]["network"] == expected_block
    assert manifest["pretrained"]["input"]["std"] == list(STD)


@pytest.mark.parametrize("operator", ["Sqrt(margin)", "Reciprocal(clipped)"], ids=["nan", "inf"])
def test_image_with_non_finite_features_is_skipped_and_unknown(
    tmp_path, onnx_path, small_dataset, run_training, operator
):
    # `margin` is negative only for a magenta image.
    nodes = f"""means = GlobalAveragePool(image)
        weights = Constant <value = float[1, 3, 1, 1] {{-1, 2, -1}}> ()
        bias = Constant <value = float[1] {{6}}> ()
        margin = Conv(means, weights, bias)
        clipped = Relu(margin)
        unstable = {operator}"""
    onnx.save(build_tiny_network(after=nodes), onnx_path)
    (recipe_path := tmp_path / "custom.toml").write_text(RECIPE.replace("stage3", "unstable"))
    dataset = shutil.copytree(small_dataset, tmp_path / "dataset")
    image = np.full((64, 64, 3), (255, 0, 255), np.uint8)
    image[::8] = 0
    cv2.imwrite(image_path := str(dataset / "city/magenta.png"), image)

    training = run_training(dataset, "--method", recipe_path)
    assert training.exit_code == 0 and re.search(r"magenta\.png.*NaN", training.stderr)
    classification = run_cli("classify", training.model_path, image_path, "--json")
    assert classification.exit_code == 0
    message = json.loads(classification.stdout, parse_constant=pytest.fail)
    assert (message["status"], message["reason"]) == ("unknown", "unfamiliar")
