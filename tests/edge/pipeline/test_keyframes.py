"""Keyframe inference, with a real model whose forward passes take a simulated time."""

import hashlib
import json
import time
from functools import partial
from itertools import groupby, pairwise

import numpy as np
import onnx
import pytest

import scenewise
from scenewise.backends.onnx_session import OnnxSession
from scenewise.commands.main import main
from scenewise.decision.thresholds import apply_thresholds
from scenewise.features.distance import compute_rms_difference
from scenewise.imaging.frame import Frame
from scenewise.inference.model import Model
from scenewise.model_format.archive import ModelFile
from scenewise.pipeline.keyframe_scheduler import BackboneJob, KeyframeScheduler, find_moved_cells
from scenewise.pipeline.settings import PipelineSettings
from scenewise_trainer.datasets import synthetic
from tests.support.loopback import build_raw_message
from tests.support.runtime_simulator import RuntimeSimulator
from tests.support.synthetic_data import write_flight_video

_RNG = np.random.default_rng(0)
_PANORAMAS = {name: synthetic.draw_landscape(name, 10_000, 400, 128) for name in synthetic.CLASSES}


def capture_frame(name, offset=0):
    """Return a frame of the scene `name`, or a black one. Sensor noise keeps it from freezing."""
    pixels = _PANORAMAS[name][:, offset : offset + 128] if name else np.zeros((128, 128, 3))
    return np.clip(pixels + _RNG.integers(-2, 3, pixels.shape), 0, 255).astype(np.uint8)


def send_frames(simulator, names, cameras=("front",), gap_s=1 / 30):
    """Send one frame of each scene in `names`, and return every message about a frame."""
    messages = []
    for name in names:
        for camera in cameras:
            messages += simulator.step(simulator.create_frame(camera, Frame(capture_frame(name))))
        for _ in range(4):
            messages += simulator.advance_clock(gap_s / 4)
    return [message for message in messages if message.frame is not None]


def list_label_runs(messages):
    """Return the sequence of labels or reasons, without consecutive repeats."""
    return [value for value, _ in groupby(message.label or message.reason for message in messages)]


@pytest.fixture(scope="module")
def large_model(large_model_path):
    """These frames are cropped closer than the training images, so their scores are lower."""
    return scenewise.load(large_model_path, thresholds=dict.fromkeys(synthetic.CLASSES, 0.55))


def test_rms_difference_matches_numpy():
    first, second = _RNG.normal(size=(2, 100)).astype(np.float32)
    expected = np.sqrt(np.square(first - second)[:91].mean())
    assert compute_rms_difference(first, second, 91) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("rate", "job_count"), [(None, 5), (5, 15), (0, 0)])
def test_static_scene_gets_the_configured_rate_and_a_label_for_every_frame(
    large_model, rate, job_count
):
    simulator = RuntimeSimulator(large_model, 0.02, network_rate=rate)
    messages = send_frames(simulator, ["coast"] * 90)
    assert simulator.job_count == pytest.approx(job_count, rel=0.15)
    assert [message.frame for message in messages if message.label == "coast"] == list(range(90))


def test_model_without_a_network_runs_no_job(model):
    simulator = RuntimeSimulator(model, 0.02, network_rate=2)
    assert list_label_runs(send_frames(simulator, ["coast"] * 3)) == ["coast"]
    assert not simulator.job_count


@pytest.mark.parametrize("delay_s", [0.01, 0.2])
@pytest.mark.parametrize("cut_index", [30, 43])  # the second is in the middle of a slow job
def test_no_label_outlives_a_scene_cut(large_model, delay_s, cut_index):
    simulator = RuntimeSimulator(large_model, delay_s)
    messages = send_frames(simulator, ["coast"] * cut_index + ["forest"] * 30)
    before = [message for message in messages if message.frame < cut_index]
    after = [message for message in messages if message.frame >= cut_index]
    assert list_label_runs(before) == ["pending", "coast"]
    assert list_label_runs(after) == ["pending", "forest"]
    first_forest_index = next(message.frame for message in after if message.label == "forest")
    assert first_forest_index - cut_index <= 2 * delay_s * 30


def predict_with_coast_features(model, context):
    """Use the fast features of a coast, so that only the network can detect a scene cut."""
    coast_context = model.create_context(Frame(capture_frame("coast")), model.view)
    model.plan.run_fast_steps(coast_context.tensors)
    return Model.predict_context(model, context.copy_with(coast_context.tensors))


def test_job_that_contradicts_the_label_withdraws_it_before_the_next_frame(
    large_model, monkeypatch
):
    # The fast features miss the cut. The evidence is disabled, since it would read those features.
    monkeypatch.setattr(Model, "measure_change", lambda model, before, after: 0.0)
    monkeypatch.setattr(large_model, "_apply_evidence", None)
    predict_context = partial(predict_with_coast_features, large_model)
    monkeypatch.setattr(large_model, "predict_context", predict_context)
    settings = {"network_rate": 2, "timeout": 20, "require": {"": ["coast"]}}
    simulator = RuntimeSimulator(large_model, 0.02, **settings)
    assert send_frames(simulator, ["coast"] * 2, gap_s=0.6)[-1].allowed
    messages = send_frames(simulator, ["forest"], gap_s=0.6)
    assert [message.allowed for message in messages] == [True, False]


def test_drift_requests_a_keyframe_early_and_keeps_the_label(large_model):
    simulator, messages = RuntimeSimulator(large_model, 0.02, network_rate=0.1, timeout=20), []
    for gain in np.linspace(1, 0.7, 40):
        messages += simulator.step(
            simulator.create_frame(image=Frame((capture_frame("coast") * gain).astype("u1")))
        )
        messages += simulator.advance_clock(1 / 30)
    assert simulator.job_count > 1
    assert [message.frame for message in messages if message.reason == "pending"] == [0]


def test_keyframe_older_than_the_timeout_gives_no_label(large_model, caplog):
    simulator = RuntimeSimulator(large_model, 0.01)
    start_ns = simulator.now_ns
    send_frames(simulator, ["coast"] * 5)
    simulator.delay_s = 100
    messages = send_frames(simulator, ["coast"] * 60)
    assert list_label_runs(messages) == ["coast", "pending"]
    assert max(message.monotonic_ns for message in messages if message.label) - start_ns < 1e9
    assert "Raise --timeout" in caplog.text


def test_label_expires_with_its_keyframe_and_is_withdrawn_when_frames_stop(large_model):
    simulator = RuntimeSimulator(large_model, 0.01, require={"": ["coast"]})
    start_ns = simulator.now_ns
    messages = send_frames(simulator, ["coast"] * 15)
    assert simulator.job_count == 1 and messages[-1].allowed
    for message in messages[1:]:
        assert 0.998e9 < message.expires_ns - start_ns <= 1e9
    later = [message for _ in range(150) for message in simulator.advance_clock(0.01)]
    assert list_label_runs(later) == ["pending", "timeout"] and not later[0].allowed
    assert later[0].monotonic_ns < messages[-1].expires_ns


@pytest.mark.parametrize("gaps_s", [[0.5] * 8, [0.8] * 8, [1 / 30] * 21 + [0.9, 0.03]])
def test_slow_or_irregular_camera_keeps_its_label_between_frames(large_model, gaps_s):
    simulator, messages = RuntimeSimulator(large_model, 0.05), []
    for gap_s in gaps_s:
        messages += simulator.step(simulator.create_frame(image=Frame(capture_frame("coast"))))
        messages += [message for _ in range(90) for message in simulator.advance_clock(gap_s / 90)]
    steady = [message for message in messages if message.frame > 1]
    assert list_label_runs(steady) == ["coast"]
    assert all(after.monotonic_ns < before.expires_ns for before, after in pairwise(steady))


def test_jobs_start_early_enough_for_a_slow_board(large_model):
    messages = send_frames(RuntimeSimulator(large_model, 0.4), ["coast"] * 120)
    assert list_label_runs(messages) == ["pending", "coast"]


def test_image_faults_are_detected_on_every_frame_and_start_no_job(large_model):
    simulator = RuntimeSimulator(large_model, 0.02)
    assert list_label_runs(send_frames(simulator, [None] * 5)) == ["black"]
    assert not simulator.job_count
    messages = send_frames(simulator, ["coast"] * 10 + [None] + ["coast"] * 10)
    assert [message.frame for message in messages if message.status == "blind"] == [15]
    assert messages[-1].label == "coast"


def test_job_that_finishes_after_a_timeout_is_not_published(large_model):
    simulator = RuntimeSimulator(large_model, 1.5)
    assert list_label_runs(send_frames(simulator, ["coast"], gap_s=4)) == ["pending"]


def test_cameras_share_the_worker_fairly(large_model):
    simulator, messages = RuntimeSimulator(large_model, 0.1), []
    for index in range(90):
        changing_frame = Frame(capture_frame(synthetic.CLASSES[index % 4]))
        simulator.step(simulator.create_frame("busy", changing_frame))
        messages += send_frames(simulator, ["field"], ["a", "b"])
    for camera in "ab":
        camera_messages = [message for message in messages if message.camera == camera]
        assert list_label_runs(camera_messages) == ["pending", "field"]


def test_failed_job_is_logged_and_retried(large_model, monkeypatch, caplog):
    simulator = RuntimeSimulator(large_model, 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(BackboneJob, "run", lambda job: 1 / 0)
        assert list_label_runs(send_frames(simulator, ["coast"] * 5)) == ["pending"]
    assert simulator.job_count <= 5 and caplog.text.count("The networks failed") == 1
    assert send_frames(simulator, ["coast"] * 2)[-1].label == "coast"


def test_running_job_of_the_old_model_is_discarded_after_a_reload(large_model, large_model_path):
    simulator = RuntimeSimulator(large_model, 0.1)
    send_frames(simulator, ["coast"])
    simulator.manager.set_models({"": scenewise.load(large_model_path)})
    assert list_label_runs(send_frames(simulator, ["coast"] * 4)) == ["pending"]
    assert send_frames(simulator, ["coast"] * 4)[-1].label == "coast"


def test_reload_with_the_same_networks_keeps_the_keyframe(large_model, large_model_path):
    simulator, retrained = RuntimeSimulator(large_model, 0.1), ModelFile.read(large_model_path)
    send_frames(simulator, ["coast"] * 10)
    retrained.id = "another"
    simulator.manager.set_models({"": Model(retrained)})
    messages = send_frames(simulator, ["coast"] * 30)
    assert list_label_runs(messages) == ["coast"] and messages[0].model == "another"


def test_fast_model_does_not_wait_for_a_keyframe_model(large_model, model):
    simulator = RuntimeSimulator(
        {"fast": model, "slow": large_model, "other": large_model},
        0.05,
        require={"slow": ["coast"]},
    )
    messages = send_frames(simulator, ["coast"] * 5)
    assert {message.label for message in messages} == {"coast"} and simulator.job_count == 1
    assert list_label_runs(message.labels["other"] for message in messages) == ["pending", "coast"]
    assert [message.allowed for message in messages] == [
        message.labels["slow"].status == "ok" for message in messages
    ]


def test_keyframe_with_an_image_fault_supports_no_label(large_model):
    def create_context():
        return large_model.create_context(Frame(capture_frame("coast")), large_model.view)

    scheduler = KeyframeScheduler({"": large_model}, PipelineSettings(network_rate=1, timeout_s=1))
    black_context = create_context()
    black_context.image_fault = "black"
    prediction = scheduler.predict({"": black_context}, 0, 0)[""]
    scheduler.record_results({"": apply_thresholds(prediction, large_model.thresholds)})
    assert scheduler.start_job(0) is None
    scheduler.requested_since_s = 0  # as by another model, whose view has no fault
    (job := scheduler.start_job(0)).run()
    scheduler.finish_job(job, 0.01)
    assert scheduler._keyframe is job
    assert scheduler.predict({"": create_context()}, 0.03, 0.03)[""].is_pending
    assert scheduler.requested_since_s == 0.03


def test_only_cells_that_an_edge_has_crossed_count_as_moved(large_model):
    def create_context(border):
        pixels = np.full((128, 128, 3), (40, 120, 60), np.uint8)
        pixels[:, border:] = 120, 60, 40  # as bright, so a gray thumbnail would miss it
        return large_model.create_context(Frame(pixels), large_model.view)

    moved = find_moved_cells(create_context(40), create_context(50), (3, 8))
    assert moved.tolist() == [[column in (2, 3) for column in range(8)]] * 3


@pytest.fixture
def grid_model(large_model_path):
    """The same model as a 2 × 4 grid, in which the first class scores 1 in every cell."""
    file = ModelFile.read(large_model_path)
    pooled = hashlib.sha256(file.graphs["large_network"]).hexdigest()
    graph = onnx.load_from_string(file.graphs["large_network"])
    graph.doc_string = "with maps"
    file.graphs["large_network"] = graph.SerializeToString()
    maps = {"means": 6, "pooled_sha256": pooled, "shapes": []}
    file.manifest.recipe["blocks"]["large_network"]["maps"] = maps
    file.manifest.grid = {"rows": 2, "columns": 4}
    model = Model(file)
    model._run_head = lambda features: np.float32([1, 0, 0, 0] * 8 + [0.1])
    return model


def test_moved_cell_has_no_label_until_the_next_keyframe(grid_model):
    simulator = RuntimeSimulator(grid_model, 0.05, network_rate=0.1, timeout=20)
    pixels = capture_frame("coast")
    first = send_frames(simulator, ["coast"] * 4)
    assert first[0].grid.label == [[None] * 4] * 2 and first[-1].grid.label == [["city"] * 4] * 2
    pixels[96:, 96:] += 20
    message = simulator.classify(simulator.create_frame(image=Frame(pixels)))
    assert message.grid.label == [["city"] * 4, ["city"] * 3 + [None]]
    assert message.grid.best == first[-1].grid.best and simulator.job_count == 2
    simulator.advance_clock(0.06)
    message = simulator.classify(simulator.create_frame(image=Frame(pixels)))
    assert message.grid.label == first[-1].grid.label


def test_forward_pass_of_a_grid_also_serves_a_label_model(grid_model, large_model, monkeypatch):
    input_ranks, run = [], OnnxSession.__call__
    monkeypatch.setattr(
        OnnxSession, "__call__", lambda session, x: input_ranks.append(x.ndim) or run(session, x)
    )
    simulator = RuntimeSimulator({"scene": large_model, "ground": grid_model}, 0.01)
    message = send_frames(simulator, ["coast"])[-1]
    assert (message.label, message.grid, message.labels["ground"].grid.rows) == ("coast", None, 2)
    assert input_ranks.count(4) == 1


def test_slow_network_blocks_no_frame_and_the_last_frame_gets_a_label(
    rig, large_model_path, monkeypatch
):
    run = BackboneJob.run
    monkeypatch.setattr(BackboneJob, "run", lambda job: (time.sleep(1), run(job)))
    rig.start_service(large_model_path, timeout=10)
    sender, reader = rig.connect_peers()
    for index in range(3):
        sender.send(build_raw_message(capture_frame("coast")))
        assert reader.receive_matching(frame=index)["reason"] == "pending"
    assert reader.receive_matching(frame=2)["label"] == "coast"


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("flight") / "flight.avi"
    write_flight_video(path, ("coast", "forest"), 1)
    return path


@pytest.mark.parametrize(
    ("flag", "pending"),
    [
        ("--network-delay=0.1", [0, 1, 25, 26]),
        ("--network-delay=0.01", []),
        ("--network-rate=0", []),
    ],
)
def test_classify_replays_a_video_with_the_given_delay(
    large_model_path, video_path, flag, pending, capsys
):
    assert main(["classify", str(large_model_path), str(video_path), "--json", flag]) == 0
    messages = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [message["frame"] for message in messages] == list(range(50))
    assert [message["frame"] for message in messages if message["reason"] == "pending"] == pending
    assert (messages[24]["label"], messages[-1]["label"]) == ("coast", "forest")


def test_evaluate_replays_the_delay_but_scores_each_frame_synchronously(
    large_model_path, video_path, capsys
):
    csv_path = video_path.with_name("labels.csv")
    csv_path.write_text("file,label,start,end\nflight.avi,coast,0,1\nflight.avi,forest,1,2\n")

    def run_evaluate(flag):
        assert main(["evaluate", str(large_model_path), str(csv_path), "--json", flag]) == 0
        return json.loads(capsys.readouterr().out)

    delayed, synchronous = run_evaluate("--network-delay=0.21"), run_evaluate("--network-rate=0")
    assert delayed["replay"]["network_delay_s"] == 0.21
    assert not synchronous["replay"]["network_delay_s"]
    assert delayed["replay"]["wrong_s"] == 0
    assert 0.2 < delayed["replay"]["longest_switch_delay_s"] < 0.43
    assert {key for key in delayed if delayed[key] != synchronous[key]} <= {"replay", "frame_ms"}


def test_delay_is_logged_for_the_baseline_model_too(
    large_model_path, model_path, video_path, caplog
):
    caplog.set_level("INFO")
    (csv_path := video_path.with_name("coast.csv")).write_text(
        "file,label,end\nflight.avi,coast,1\n"
    )
    main(["evaluate", str(model_path), str(csv_path), f"--against={large_model_path}"])
    assert caplog.text.count("networks take 0.05 s a pass") == 1


def test_job_that_never_ends_counts_as_stuck(large_model):
    send_frames(simulator := RuntimeSimulator(large_model, 1000), ["coast"] * 4)
    assert not simulator.manager.is_stuck
    simulator.advance_clock(31)
    assert simulator.manager.is_stuck
