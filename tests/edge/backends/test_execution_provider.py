"""The selection of an execution provider. These tests need no special hardware."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import scenewise
from scenewise.backends import provider_plugins
from scenewise.backends.execution_provider import FLOAT_ON_CPU, Provider, ProviderError
from scenewise.backends.onnx_session import create_cpu_session
from scenewise.backends.provider_session import get_provider_options
from scenewise.features import networks
from scenewise.inference.model import Model
from scenewise.model_format.archive import ModelFile
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from tests.support.cli import run_cli

BUILT_IN_PROVIDERS = "scenewise.backends.execution_provider._BUILT_IN_PROVIDERS"
PLUGIN_SOURCE = """
def get_ep_names(): return ["{name}ExecutionProvider"]
def get_library_path(): return "lib{name}.so"
"""


def test_parse_normalizes_names_and_options(monkeypatch):
    monkeypatch.setattr(BUILT_IN_PROVIDERS, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert Provider.parse("cpu") is Provider.parse("CPUExecutionProvider") is None
    assert Provider.parse("cpu,graph=int8") is None
    assert Provider.parse("cpu,graph=float") == FLOAT_ON_CPU
    assert Provider.parse(" cuda") == Provider.parse("CudaExecutionProvider") == Provider("CUDA")
    provider = Provider.parse('cuda, b={"x":1,"y":2},graph=int8,a=0')
    assert provider == Provider("CUDA", (("a", "0"), ("b", '{"x":1,"y":2}')), "int8")


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        *((text, "KEY=VALUE") for text in ("cpu,0", "cuda,cpu", "cuda device_id=0")),
        ("cpu,graph=fp16", "int8, float"),
        ("cpu,threads=2", "'threads'"),
    ],
)
def test_malformed_provider_error_names_valid_syntax(text, pattern):
    with pytest.raises(ProviderError, match=pattern):
        Provider.parse(text)


@pytest.mark.parametrize("command", [["bench"], ["classify", "photo.jpg"]])
def test_commands_reject_missing_provider(command, model_path):
    name, *arguments = command
    result = run_cli(name, model_path, *arguments, "--provider=Vitis")
    assert result.exit_code == 1
    assert "'Vitis'" in result.stderr and "Traceback" not in result.stderr


def test_runtime_rejects_missing_provider(model_path, rig):
    runtime = rig.start_runtime(model_path, "--provider=Vitis")
    assert runtime.wait() == 1
    assert "'Vitis'" in runtime.stderr and "Traceback" not in runtime.stderr


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_listed_provider_that_fails_to_start_is_an_error(large_model_path, monkeypatch):
    monkeypatch.setattr(BUILT_IN_PROVIDERS, ["CUDAExecutionProvider"])
    with pytest.raises(ProviderError, match="CUDA did not start"):
        scenewise.load(large_model_path, provider="cuda")


def test_plugins_register_once_despite_a_broken_one(tmp_path, monkeypatch, caplog):
    modules = {"onnxruntime_ep_a": "Broken", "onnxruntime_qnn": "QNN", "onnxruntime_genai": "No"}
    for module, name in modules.items():
        (tmp_path / f"{module}.py").write_text(PLUGIN_SOURCE.format(name=name))
    registered = []

    def register_library(name, path):
        if name.startswith("Broken"):
            raise RuntimeError("wrong API version")
        registered.append((name, path))

    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        patch.setattr(
            onnxruntime, "register_execution_provider_library", register_library, raising=False
        )
        provider_plugins.register_plugins.cache_clear()
        try:
            assert Provider.parse("cpu") is None and not registered
            assert Provider.parse("qnn") == Provider.parse("QNN") == Provider("QNN", is_plugin=True)
        finally:
            provider_plugins.register_plugins.cache_clear()
            for module in modules:
                sys.modules.pop(module, None)
    assert registered == [("QNNExecutionProvider", "libQNN.so")]
    assert "onnxruntime_ep_a" in caplog.text and "wrong API version" in caplog.text


@pytest.mark.parametrize(
    ("provider", "static_is_float", "dynamic_is_float"),
    [
        (Provider("CUDA"), True, True),
        (Provider("Tensorrt"), True, True),
        (Provider("OpenVINO"), False, True),
        (Provider("OpenVINO", graph="float"), True, True),
        (Provider("CUDA", graph="int8"), False, False),
    ],
)
def test_each_provider_selects_a_supported_graph(provider, static_is_float, dynamic_is_float):
    assert provider.prefers_float(is_static_int8=True) == static_is_float
    assert provider.prefers_float(is_static_int8=False) == dynamic_is_float


def test_float_graph_approximates_int8_scores(hybrid_model_path):
    int8_model = scenewise.load(hybrid_model_path)
    float_model = scenewise.load(hybrid_model_path, provider="cpu,graph=float")
    assert float_model.extractor.extractor_by_block["network"].uses_float_graph
    for image in (draw_landscape(name, 99) for name in CLASSES):
        expected, actual = int8_model.classify(image), float_model.classify(image)
        assert actual.scores == pytest.approx(expected.scores, abs=0.02)
        assert 0 < abs(actual.novelty - expected.novelty) < 0.05


def test_tensorrt_cache_directory_depends_on_graph_and_options(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SCENEWISE_CACHE", str(tmp_path))

    def get_options(weights=b"1", **options):
        files = {"network_float.onnx": b"nodes", "network.onnx": weights}
        return get_provider_options(Provider("Tensorrt", tuple(options.items())), files)

    assert get_options() == get_options() and get_options()["trt_engine_cache_enable"] == "True"
    variants = get_options(), get_options(b"2"), get_options(trt_fp16_enable="True")
    paths = {Path(options["trt_engine_cache_path"]) for options in variants}
    assert len(paths) == 3 and paths == set((tmp_path / "tensorrt").iterdir())
    custom = get_options(trt_engine_cache_path=str(tmp_path / "custom"))
    assert Path(custom["trt_engine_cache_path"]).parent == tmp_path / "custom"
    assert get_options(trt_engine_cache_enable="0") == {"trt_engine_cache_enable": "0"}

    (tmp_path / "file").touch()
    monkeypatch.setenv("SCENEWISE_CACHE", str(tmp_path / "file"))
    assert get_options() == {"trt_engine_cache_enable": "False"}
    assert "SCENEWISE_CACHE" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("model_fixture", ["large_model_path", "hybrid_model_path"])
@pytest.mark.parametrize(("gain", "is_accepted"), [(1.02, True), (1.1, False), (np.nan, False)])
def test_self_test_accepts_low_precision_but_rejects_faults(
    request, monkeypatch, model_fixture, gain, is_accepted
):
    path, extract = request.getfixturevalue(model_fixture), networks.NetworkExtractor.__call__
    monkeypatch.setattr(
        networks, "create_session", lambda _, files: create_cpu_session(*files.values())
    )
    monkeypatch.setattr(
        networks.NetworkExtractor,
        "__call__",
        lambda self, x: extract(self, x) * (gain if self.provider else 1),
    )
    provider = Provider("Coarse", graph="int8")
    if is_accepted:
        extractors = scenewise.load(path, provider=provider).extractor.descriptor_extractors
        assert "Coarse" in repr(extractors)  # which keys the descriptor cache
    else:
        with pytest.raises(ProviderError, match=r"Coarse.*CPU"):
            scenewise.load(path, provider=provider)


def test_missing_float_graph_logs_a_warning(hybrid_model_path, caplog):
    file = ModelFile.read(hybrid_model_path)
    del file.graphs["network_float"]
    assert Model(file, FLOAT_ON_CPU).run_self_test() is None
    assert "no float graph" in caplog.text
