"""`make test-backbone`: the training code, with tiny random teachers. It needs PyTorch."""

import cv2
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from backbone.__main__ import FLOAT_FILE, INT8_FILE, main
from backbone.architecture import load_student
from backbone.quantization import round_with_error_feedback
from backbone.targets import fit_pca
from backbone.views import STORED_SIZE, Views, render_views, sample_views
from scenewise_export.backbones.registry import NETWORKS
from scenewise_trainer.datasets.synthetic import draw_landscape
from tests.support.backbone_reference import FLOAT_WEIGHTS, run_float_network, run_int8_network

IMAGE = cv2.resize(draw_landscape("city", 99), (128, 128)).transpose(2, 0, 1)[::-1].astype(float)


@pytest.fixture
def teacher_flags(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(
        tmp_path / "dinov2"
    )
    config = transformers.SiglipVisionConfig(intermediate_size=128, **sizes)
    transformers.SiglipVisionModel(config).save_pretrained(tmp_path / "siglip")
    return [f"--{name}={tmp_path / name}" for name in ("dinov2", "siglip")]


def assert_int8_approximates_float(int8_path, float_path):
    tensors = load_file(int8_path)
    assert tensors.keys() == NETWORKS["scenewise-small"].weights.load_tensors().keys()
    actual = run_int8_network(IMAGE, tensors)["head"] * tensors["head.scale"]
    expected = run_float_network(IMAGE, float_path)["head"]
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)


def test_short_run_learns_and_is_quantized(synthetic_dataset, teacher_flags, tmp_path, caplog):
    flags = [f"--out={tmp_path}", "--views=3", "--steps=100", "--batch-size=16", *teacher_flags]
    assert main([str(synthetic_dataset), f"--overhead={synthetic_dataset / 'forest'}", *flags]) == 0
    (held_out,) = (record.args for record in caplog.records if record.msg.startswith("Held out"))
    assert held_out[0] < 0.7  # predicting the mean gives 1
    assert_int8_approximates_float(tmp_path / INT8_FILE, tmp_path / FLOAT_FILE)


def test_existing_weights_are_quantized_and_no_file_is_replaced(
    synthetic_dataset, tmp_path, capsys
):
    arguments = [str(synthetic_dataset), f"--out={tmp_path}", f"--weights={FLOAT_WEIGHTS}"]
    assert main(arguments) == 0
    assert_int8_approximates_float(tmp_path / INT8_FILE, FLOAT_WEIGHTS)
    assert main(arguments) == 1
    assert str(tmp_path / INT8_FILE) in capsys.readouterr().err


def test_student_matches_reference():
    student, outputs = load_student(FLOAT_WEIGHTS), []
    student.expand.register_forward_hook(lambda *arguments: outputs.append(arguments[2][0]))
    student(torch.tensor(IMAGE[None]).float())
    np.testing.assert_allclose(outputs[0], run_float_network(IMAGE)["head"], atol=1e-3)


def test_views_can_be_mirrored_and_neutral_view_is_identity():
    torch.manual_seed(0)
    images = torch.randint(0, 256, (2, STORED_SIZE, STORED_SIZE, 3), dtype=torch.uint8)
    views = sample_views(torch.arange(64) % 2, torch.arange(64) > 32)
    mirrored = render_views(images, views.mirror(torch.ones(64, dtype=torch.bool)), 32)
    np.testing.assert_allclose(mirrored, render_views(images, views, 32).flip(3), atol=0.1)
    no_occluder = views.occluder[:1] * (torch.arange(9) > 0)
    neutral = Views(
        torch.tensor([1]), torch.eye(2, 3)[None], torch.tensor([[1.0, 1, 1, 0]]), no_occluder
    )
    actual = render_views(images, neutral, STORED_SIZE)[0].permute(1, 2, 0)
    np.testing.assert_allclose(actual, images[1], atol=0.1)


def test_pca_keeps_leading_components_with_unit_mean_variance():
    torch.manual_seed(0)
    rows = torch.randn(4000, 4) * torch.tensor([1, 9, 0.1, 3]) + 5
    projection = fit_pca(rows, 2)
    assert projection.matrix.abs().argmax(0).tolist() == [1, 3]
    assert float(projection.project(rows).square().mean()) == pytest.approx(1, abs=0.01)


def test_error_feedback_beats_nearest_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 4) @ torch.randn(4, 32) + 0.1 * torch.randn(2000, 32)
    weight = 15 * torch.randn(16, 32).clamp(-4, 4)
    rounded = round_with_error_feedback(weight, torch.cov(inputs.T))
    errors = [float((inputs @ (result - weight).T).std()) for result in (rounded, weight.round())]
    assert rounded.equal(rounded.round()) and errors[0] < 0.6 * errors[1]
