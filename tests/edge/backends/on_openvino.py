"""`make test-provider`: OpenVINO, built into an older ONNX Runtime or as a plugin."""

import json
import shutil
import signal
import time

import pytest

import scenewise
from scenewise.backends.execution_provider import ProviderError
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from tests.support.cli import run_cli
from tests.support.loopback import STARTUP_TIMEOUT_S, build_raw_message

BF16 = 'openvino,device_type=CPU,load_config={"CPU":{"INFERENCE_PRECISION_HINT":"bf16"}}'


@pytest.fixture(scope="module")
def accurate_model_path(large_weights, train_model, small_dataset):
    return train_model(small_dataset, "--method=accurate").model_path


@pytest.mark.parametrize(
    ("model_fixture", "provider", "tolerance"),
    [
        ("large_model_path", "openvino", 1e-3),
        ("large_model_path", BF16, 0.05),
        ("hybrid_model_path", "openvino", 0.02),
        ("hybrid_model_path", "openvino,graph=float", 1e-3),
        ("accurate_model_path", "openvino,graph=float", 1e-3),
    ],
)
def test_scores_match_cpu(request, caplog, model_fixture, provider, tolerance):
    path = request.getfixturevalue(model_fixture)
    cpu_provider = "cpu,graph=float" if "graph=float" in provider else None
    cpu_model = scenewise.load(path, provider=cpu_provider)
    openvino_model = scenewise.load(path, provider=provider)
    assert "only part of the network" not in caplog.text
    for image in (draw_landscape(name, 99) for name in CLASSES):
        expected = pytest.approx(cpu_model.classify(image).scores, abs=tolerance)
        assert openvino_model.classify(image).scores == expected


@pytest.mark.parametrize("option", ["device_type=NONE", "load_config={"])
def test_startup_failure_does_not_fall_back_to_cpu(large_model_path, option):
    with pytest.raises(ProviderError, match=r"OpenVINO (did not start|runs no part)"):
        scenewise.load(large_model_path, provider=f"openvino,{option}")


def test_bench_accepts_provider(large_model_path):
    result = run_cli("bench", large_model_path, "--provider=openvino", "--seconds=0", "--json")
    assert result.exit_code == 0 and json.loads(result.stdout)["median_ms"] > 0


def test_labels_continue_during_reload_of_large_network(
    hybrid_model_path, accurate_model_path, rig, tmp_path
):
    shutil.copyfile(hybrid_model_path, path := tmp_path / "current.model")
    runtime = rig.start_runtime(path, "--provider=OpenVINOExecutionProvider", "--frozen-after=0")
    sender, reader = rig.connect_peers()
    frame = build_raw_message(draw_landscape("coast", 99))
    sender.send(frame)
    old_id = reader.receive_matching(status="ok")["model"]
    shutil.copyfile(accurate_model_path, path)
    runtime.signal(signal.SIGHUP)
    start_s, latencies_s, message = time.monotonic(), [], None
    while not message or message["model"] == old_id:
        sent_s = time.monotonic()
        assert sent_s < start_s + STARTUP_TIMEOUT_S
        assert not message or message["label"] == "coast"
        sender.send(frame)
        message = reader.receive_matching(frame=len(latencies_s) + 1)
        latencies_s.append(time.monotonic() - sent_s)
    print(f"Reload: {sum(latencies_s):.1f} s; slowest label: {max(latencies_s):.2f} s")
    assert max(latencies_s) < sum(latencies_s) / 4
