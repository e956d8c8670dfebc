"""Several models by name: in Python, in the commands, and over a real socket."""

import csv
import json
import shutil
import signal
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest

import scenewise
from scenewise.batch.positions import PositionReader
from scenewise.batch.subtitles import Position
from scenewise.commands.main import main, parse_arguments
from scenewise.diagnostics.sharing_report import format_shared_stages
from scenewise.imaging.frame import Frame
from scenewise.imaging.view import View
from scenewise.model_format.archive import ModelFile
from scenewise.pipeline.camera_pipeline import CameraPipeline
from scenewise.pipeline.settings import PipelineSettings
from scenewise.runtime.config import CameraConfig, load_config
from scenewise.runtime.loader import load_models
from scenewise.runtime.outputs.recorder import FrameSampler
from scenewise.runtime.overrides import parse_overrides
from scenewise.transport.label_message import LabelMessage
from scenewise_trainer.datasets import synthetic
from tests.support.loopback import (
    STARTUP_TIMEOUT_S,
    build_raw_message,
    find_free_port,
    scrape_metrics,
)
from tests.support.runtime_simulator import PixelModel, RuntimeSimulator
from tests.support.synthetic_data import write_flight_video

WEATHER = {"city": "fog", "coast": "clear", "field": "rain", "forest": "snow"}


def copy_with_renamed_classes(source, path, names):
    file = ModelFile.read(source)
    file.manifest.classes = [names[name] for name in file.manifest.classes]
    file.manifest.thresholds = {
        names[name]: value for name, value in file.manifest.thresholds.items()
    }
    path.write_bytes(file.to_bytes())
    return path


@pytest.fixture(scope="module")
def paths(model_path, tmp_path_factory):
    weather = copy_with_renamed_classes(
        model_path, tmp_path_factory.mktemp("weather") / "w.model", WEATHER
    )
    return {"surface": str(model_path), "weather": str(weather)}


def format_model_arguments(paths):
    return [f"{name}={path}" for name, path in paths.items()]


def test_each_result_equals_that_of_the_model_alone(paths, large_model_path, scenes):
    paths = paths | {"large": large_model_path}
    models = scenewise.load(paths)
    separate_models = {name: scenewise.load(path) for name, path in paths.items()}
    for name, pixels in scenes.items():
        result = models.classify(pixels)
        assert result.labels == {
            key: model.classify(pixels) for key, model in separate_models.items()
        }
        assert (result.label, result.labels["weather"].label) == (name, WEATHER[name])


def count_stage_calls(models, pixels):
    """Return how often each stage runs when `models` process one frame."""
    counts = Counter()

    def wrap_with_counter(stage, function):
        return lambda *arguments: counts.update([stage]) or function(*arguments)

    instrumented = {name: model.instrument(wrap_with_counter) for name, model in models.items()}
    CameraPipeline(instrumented, PipelineSettings(network_rate=0)).preprocess_frame(Frame(pixels))
    return counts


def test_shared_stages_run_once(paths, large_model_path, scene):
    models = scenewise.load(paths | {"a": large_model_path, "b": large_model_path})
    counts = count_stage_calls(models, scene[1])
    repeated_stages = {stage for stage in counts if counts[stage] > 1}
    assert repeated_stages == {"classifier", "evidence", "features: causality"}
    assert format_shared_stages(models, PipelineSettings()) == (
        "Computed once for surface, weather, a, b: preprocessing, causality, energies. "
        "Computed once for a, b: large_network."
    )
    models["weather"].view = View(180)
    assert count_stage_calls(models, scene[1])["shrink"] == 2
    assert "weather" not in format_shared_stages(models, PipelineSettings())
    assert "weather" in format_shared_stages(models, PipelineSettings(rotate=90))


@pytest.mark.parametrize(
    "thresholds", [{"weather.rain": 0.1}, {"weather": {"rain": 0.1}}, {"rain": 0.1}]
)
def test_threshold_override_applies_to_its_own_model(paths, thresholds):
    models = scenewise.load(paths, thresholds=thresholds)
    assert models["weather"].thresholds["rain"] == 0.1
    assert 0.1 not in models["surface"].thresholds.values()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("{s} {w}", "need a name each"),
        ("a={s} {w}", "need a name each"),
        ("a={s} A={w}", "Two models are named 'A'"),
        ("a.b={s}", "cannot name a model"),
        ("a=", "has no file"),
        ("a={s} b={s} --threshold coast=0.5", "a.coast or b.coast"),
        ("a={s} b={w} --threshold a.rain=0.5", "No class 'a.rain'"),
        ("a={s} weather={w} --require Weather=rain", "Did you mean 'weather'"),
        ("a={s} b={w} --require b=clear,rian", "Did you mean 'rain'"),
        ("a={s} b={w} --require b=coast", "b has no such class"),
        ("a={s} b={w} --require rain", "must name its model"),
        ("a={s} b={w} --require b=", "lists no label"),
        ("a={s} b={w} --require b=rain --require b=fog", "given twice"),
        ("{w} --require weather=rain", "Pass it as weather=FILE"),
    ],
)
def test_invalid_arguments_are_rejected_at_startup(paths, arguments, expected_text):
    args = parse_arguments(
        ["run", *arguments.format(s=paths["surface"], w=paths["weather"]).split()]
    )
    with pytest.raises(scenewise.ScenewiseError, match=expected_text):
        load_models(load_config(**parse_overrides(vars(args)), thresholds=args.threshold))


def test_path_with_an_equals_sign_is_read_as_a_path(model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_path, "seed=1.model")
    assert main(["bench", "seed=1.model", "--seconds=0"]) == 0


def test_settings_file_names_models_as_the_flags_do(tmp_path):
    (path := tmp_path / "run.toml").write_text(
        """\ufeff[models]
        surface = "s.model"
        "me\u0301te\u0301o" = "w.model"
        [require]
        "météo" = ["clear", "rain"]
        surface = "asphalt"
        [thresholds]
        surface.asphalt = 0.9
        [cameras.rear]
        models = ["météo"]
        """,
        "utf-8",
    )
    config = load_config(path, require={"surface": ("paved",)})
    assert config.models == {"surface": f"{tmp_path}/s.model", "météo": f"{tmp_path}/w.model"}
    assert config.require == {"météo": ("clear", "rain"), "surface": ("paved",)}
    assert config.thresholds == {"surface.asphalt": 0.9}
    assert config.get_camera_config("rear").models == ("météo",)
    with pytest.raises(scenewise.ScenewiseError, match=r"cameras.rear.models`.*météo"):
        load_config(path, models={"surface": "s.model"})


def create_pixel_models():
    return {"ground": PixelModel(), "sky": PixelModel(("clear", "fog"), "second")}


def test_allowed_requires_every_required_model_to_be_ok_with_a_listed_label():
    simulator = RuntimeSimulator(
        create_pixel_models(), require={"ground": ["sea", "land"], "sky": ["clear"]}
    )
    (waiting,) = simulator.advance_clock(0)
    assert (waiting.allowed, waiting.labels["sky"].reason) == (False, "waiting")
    assert simulator.run_steady_scene().allowed is True
    messages = [
        simulator.advance_clock(1 / 30) or simulator.classify(simulator.create_frame(image=1))
        for _ in range(20)
    ]
    assert {"unknown", "ok"} == {message.labels["sky"].status for message in messages}
    assert [message.allowed for message in messages] == [
        message.labels["sky"].label == "clear" for message in messages
    ]
    simulator.run_steady_scene()
    (silent,) = simulator.advance_clock(1)
    assert (silent.allowed, silent.labels["sky"].model) == (False, "second")
    assert [
        publication.message.allowed for publication in simulator.manager.build_shutdown_messages()
    ] == [False]


def test_camera_without_a_required_model_is_never_allowed():
    cameras = {"up": CameraConfig(models=("sky",))}
    simulator = RuntimeSimulator(
        create_pixel_models(), cameras=cameras, require={"ground": ["sea"]}
    )
    up, front = simulator.run_steady_scene("up"), simulator.run_steady_scene("front")
    assert ([*up.labels], up.label, up.model, up.allowed) == (["sky"], "clear", "second", False)
    assert ([*front.labels], front.label, front.allowed) == (["ground", "sky"], "sea", True)
    assert front.format_summary() == "ground: sea 1.00 | sky: clear 1.00 | allowed"


def test_single_unnamed_model_adds_no_optional_keys():
    message = json.loads(RuntimeSimulator().run_steady_scene().to_json())
    assert not {"labels", "allowed", "grid"} & message.keys()
    message = json.loads(RuntimeSimulator(require={"": ["sea"]}).run_steady_scene().to_json())
    assert message["allowed"] is True and "labels" not in message


def test_recorder_samples_a_frame_when_any_model_changes_its_label():
    simulator, sampler = RuntimeSimulator(create_pixel_models()), FrameSampler()
    first = simulator.run_steady_scene()
    assert sampler.should_record(first)
    later = LabelMessage.from_json(
        replace(first, monotonic_ns=first.monotonic_ns + 10**9).to_json()
    )
    assert not sampler.should_record(later)
    later.labels["sky"]["label"] = "fog"
    assert sampler.should_record(later)


def test_runtime_with_two_models_through_reload_and_termination(paths, rig, scenes, tmp_path):
    weather, port = shutil.copy(paths["weather"], tmp_path), find_free_port()
    flags = "--require", "weather=clear, rain", "--metrics", port, "--frozen-after=0"
    endpoint_flags = "--frames", rig.frames_endpoint, "--labels", rig.labels_endpoint
    labels = rig.close_on_exit(scenewise.subscribe(rig.labels_endpoint, "front"))
    absent = labels.receive(5)
    assert (absent.allowed, absent.labels["weather"].reason) == (False, "expired")
    runtime = rig.start_cli(
        "run", *format_model_arguments(paths | {"weather": weather}), *flags, *endpoint_flags
    )
    runtime.wait_for_stderr("Computed once for surface, weather")
    sender, reader = rig.connect_peers()

    def send_scene(pixels):
        for _ in range(10):
            sender.send(build_raw_message(pixels))
            reader.collect_for(0.03)
        sender.send(build_raw_message(pixels, frame=(number := next(numbers))))
        return reader.receive_matching(frame=number)

    numbers = iter(range(1000, 2000))
    message = send_scene(scenes["coast"])
    assert message["allowed"] is True and message["labels"]["weather"]["label"] == "clear"
    assert message["labels"]["surface"] == {
        key: message.get(key) for key in message["labels"]["weather"]
    }
    metrics = scrape_metrics(port)
    assert metrics["scenewise_allowed", "front"] == 1
    assert metrics["scenewise_model_status", "front", "weather", "ok"] == 1
    assert ("scenewise_model_info", message["model"], "surface") in metrics
    assert not send_scene(scenes["forest"])["allowed"]
    assert not send_scene(np.zeros((64, 64), "u1"))["allowed"]

    copy_with_renamed_classes(
        paths["weather"], tmp_path / "w.model", {new: old for old, new in WEATHER.items()}
    )
    runtime.signal(signal.SIGHUP)
    runtime.wait_for_stderr("weather has no such class")
    swapped = {"fog": "fog", "snow": "clear", "clear": "snow", "rain": "rain"}
    copy_with_renamed_classes(paths["weather"], tmp_path / "w.model", swapped)
    runtime.signal(signal.SIGHUP)
    runtime.wait_for_stderr("now in use")
    assert send_scene(scenes["forest"])["allowed"]
    while not labels.receive(STARTUP_TIMEOUT_S).allowed:
        send_scene(scenes["forest"])
    runtime.kill()
    expired = next(message for message in labels if message.status == "no_signal")
    assert expired.reason == "expired" and expired.allowed is False
    assert expired.labels["weather"].label is None


@pytest.mark.slow
def test_bench_and_doctor_accept_named_models(paths, scenes, tmp_path, capsys, monkeypatch):
    assert main(["bench", *format_model_arguments(paths), "--seconds=0", "--json"]) == 0
    assert [*json.loads(capsys.readouterr().out)["models"]] == [*paths]
    monkeypatch.setattr("scenewise.doctor.machine.LIBRARIES", {})
    monkeypatch.setattr("scenewise_trainer.mpi.check.check_mpi", str)
    cv2.imwrite(photo := str(tmp_path / "photo.png"), scenes["coast"])
    flags = "--source", photo, "--require=weather=clear"
    assert main(["doctor", *format_model_arguments(paths), *flags]) == 0
    output = capsys.readouterr().out
    assert output.count("passed its self-test") == 2 and "Computed once" in output
    assert "weather clear (" in output and "; allowed" in output


@pytest.mark.slow
def test_classify_writes_the_label_of_every_model_to_each_output(
    paths, tmp_path, capsys, monkeypatch
):
    write_flight_video(video := tmp_path / "a=b.avi", ("coast", "forest"), 0.6)
    cv2.imwrite(photo := str(tmp_path / "photo.png"), synthetic.draw_landscape("field", 1))
    monkeypatch.setattr(
        PositionReader, "read_position", lambda _, path, time_s: Position(1.0, time_s or 0.0)
    )
    monkeypatch.chdir(tmp_path)
    outputs = "--json", "--csv=a.csv", "--geojson=a.geojson"
    assert main(["classify", *format_model_arguments(paths), video.name, photo, *outputs]) == 0
    messages = map(json.loads, capsys.readouterr().out.splitlines())
    printed = [message["labels"]["weather"]["label"] or "" for message in messages]
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [row["weather.label"] for row in rows] == printed
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    pairs = [
        (feature["properties"]["label"], feature["properties"]["weather.label"])
        for feature in features
    ]
    assert [pair for pair in pairs if pair[0]] == [
        (name, WEATHER[name]) for name in ("coast", "forest", "field")
    ]
