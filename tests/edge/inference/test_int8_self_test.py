"""The self-test of a static int8 network tolerates rounding noise, and detects faults."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from scenewise.features import networks
from scenewise.inference.model import Model
from scenewise.model_format.archive import ModelFile
from tests.support import grids

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hybrid_grid_path(train_model, build_shared):
    directory = build_shared("six-masks", lambda path: grids.write_mask_dataset(path, range(6)))
    flags = "--legend", directory / "legend.csv", "--copies=0", "--method=hybrid"
    return train_model(directory / "pairs.csv", *flags).model_path


@pytest.fixture(params=["hybrid_model_path", "hybrid_grid_path"])
def file(request):
    return ModelFile.read(request.getfixturevalue(request.param))


def change_convolution(file, index, operand, change):
    """Apply `change` to one convolution's "weight", "weight_scale" or "bias"."""
    graph = (model := onnx.load_from_string(file.graphs["network"])).graph
    convolution = [node for node in graph.node if node.op_type == "Conv"][index]
    source = convolution.input[2 if operand == "bias" else 1]
    dequantizer = next(node for node in graph.node if source in node.output)
    name = dequantizer.input[operand == "weight_scale"]
    tensor = next(initializer for initializer in graph.initializer if initializer.name == name)
    values = numpy_helper.to_array(tensor)
    tensor.raw_data = np.asarray(change(values), values.dtype).tobytes()
    file.graphs["network"] = model.SerializeToString()


def test_different_rounding_in_every_layer_passes(file):
    for index in range(31):
        change_convolution(file, index, "weight_scale", lambda x: x * (1 + 2e-4))
    model = Model(file)
    differences = (
        model.compute_self_test_vector(file.arrays["probe"]) != file.arrays["probe_outputs"]
    )
    assert differences.mean() > 0.1
    assert model.run_self_test() is None


@pytest.mark.parametrize("index", [0, 13, 22, 27, 30])
@pytest.mark.parametrize(
    ("operand", "fault"),
    [
        ("weight", lambda weight: weight.clip(-32, 32)),
        (
            "weight",
            lambda weight: (
                weight * (np.arange(len(weight)) < len(weight) - 16)[:, None, None, None]
            ),
        ),
        ("weight_scale", lambda scale: scale * 1.2),
        ("bias", lambda bias: 0 * bias),
    ],
    ids=["saturation", "last channels lost", "wrong scale", "no bias"],
)
def test_fault_in_one_convolution_fails(file, index, operand, fault):
    change_convolution(file, index, operand, fault)
    assert Model(file).run_self_test()


def test_different_rounding_of_pixels_passes(file, monkeypatch):
    model, pack_patches, rng = Model(file), networks.pack_patches, np.random.default_rng(1)

    def pack_with_jitter(image):
        jitter = rng.uniform(-0.55, 0.55, image.shape)
        return pack_patches(np.float32(image + jitter).clip(0, 255))

    monkeypatch.setattr(networks, "pack_patches", pack_with_jitter)
    assert [model.run_self_test() for _ in range(100)] == [None] * 100


def test_patches_in_the_wrong_order_fail(file, monkeypatch):
    pack_patches = networks.pack_patches
    monkeypatch.setattr(networks, "pack_patches", lambda x: pack_patches(x[::-1].copy()))
    assert Model(file).run_self_test()
