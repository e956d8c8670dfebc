"""The camera manager's timing, on a simulated clock."""

from dataclasses import replace

import numpy as np
import pytest

from scenewise.imaging.view import View
from scenewise.runtime.config import CameraConfig
from scenewise.transport import MAX_CAMERAS
from scenewise.transport.stall_detector import StallDetector
from tests.support.runtime_simulator import PixelModel, RuntimeSimulator

TRUNCATED_JPEG = memoryview(b"\xff\xd8\xff")


def test_no_signal_has_no_camera_until_the_first_frame():
    simulator = RuntimeSimulator()
    (message,) = simulator.advance_clock(0)
    assert (message.camera, message.status, message.reason) == (None, "no_signal", "waiting")
    simulator.classify()
    assert [message.camera for message in simulator.advance_clock(5)] == ["front"]


def test_configured_camera_without_frames_is_reported():
    simulator = RuntimeSimulator(cameras={"rear": CameraConfig(rotate=180)})
    simulator.classify()
    (message,) = simulator.advance_clock(0.5)
    assert (message.camera, message.reason) == ("rear", "waiting")


def test_no_signal_comes_within_the_timeout_and_repeats_before_it_expires():
    simulator = RuntimeSimulator()
    simulator.run_steady_scene()
    assert not simulator.advance_clock(0.9)
    (first,) = simulator.advance_clock(0.09)
    assert (first.status, first.reason) == ("no_signal", "timeout")
    assert (first.label, first.confidence, first.best, first.scores, first.frame) == (None,) * 5
    (second,) = simulator.advance_clock(0.5)
    assert second.monotonic_ns < first.expires_ns


def test_bad_frames_do_not_extend_a_label(caplog):
    simulator = RuntimeSimulator()
    simulator.run_steady_scene()
    statuses = []
    for _ in range(10):
        assert simulator.classify(simulator.create_frame(image=TRUNCATED_JPEG)) is None
        statuses += [message.status for message in simulator.advance_clock(0.1)]
    assert statuses == ["no_signal"]
    assert simulator.manager.bad_frame_count == 10
    assert caplog.text.count("Skipped a bad frame") == 1


def test_newest_valid_frame_is_classified_however_many_bad_ones_follow():
    simulator = RuntimeSimulator()
    bad = [simulator.create_frame(image=TRUNCATED_JPEG)] * 300
    message = simulator.classify(
        simulator.create_frame(image=0), simulator.create_frame(image=1), *bad
    )
    assert (message.best, message.frame) == ("land", 1)
    camera = simulator.manager.cameras["front"]
    assert (camera.labelled_count, camera.dropped_count) == (1, 1)
    assert simulator.manager.bad_frame_count == 300


def test_exception_in_the_model_counts_as_a_bad_frame():
    simulator = RuntimeSimulator()
    assert simulator.classify(simulator.create_frame(image=9)) is None
    assert simulator.classify().best == "sea"


def test_frame_older_than_the_timeout_is_not_classified():
    simulator = RuntimeSimulator()
    frame = simulator.create_frame()
    simulator.advance_clock(1.5)
    assert simulator.classify(frame) is None


def test_frames_queued_during_a_stall_are_dropped():
    detector, now_ms = StallDetector(980_000_000, 0), 0
    for gap_ms, is_dropped in [(500, False), (1500, True), (100, True), (200, False)]:
        now_ms += gap_ms
        assert detector.record_poll(now_ms * 10**6) == (gap_ms > 980)
        assert detector.is_catching_up == is_dropped


def test_slow_bad_frames_cannot_block_other_cameras():
    simulator = RuntimeSimulator()
    start_ns = simulator.now_ns

    def fail_slowly(context):
        simulator.now_ns += 10**8
        raise ValueError

    simulator.model.predict_context = fail_slowly
    assert simulator.classify(*[simulator.create_frame()] * 100) is None
    assert simulator.now_ns - start_ns < 0.5e9


def test_alternating_senders_get_no_label_until_one_stops(caplog):
    simulator, labels = RuntimeSimulator(), []
    simulator.run_steady_scene()
    for count in range(1, 90):
        labels += simulator.advance_clock(1 / 30)
        sender = "rear" if count % 10 == 0 else None
        labels += simulator.step(simulator.create_frame(image=int(bool(sender)), sender=sender))
    labels = [(message.label, message.reason) for message in labels if message]
    assert labels[:10] == [("sea", None)] * 9 + [("land", None)]
    assert set(labels[10:]) == {(None, "conflict")}
    assert caplog.text.count("'front' has two senders") == 1
    simulator.run_steady_scene()
    assert simulator.run_steady_scene().label == "sea"


def test_new_sender_may_take_over_a_camera():
    simulator = RuntimeSimulator()
    for sender in [*range(100), 50]:  # a new connection for each frame, then a long-silent one
        simulator.advance_clock(1 / 30)
        assert simulator.classify(replace(simulator.create_frame(), sender=sender)).label == "sea"


def test_label_of_the_old_sender_never_returns_after_a_takeover():
    simulator, labels = RuntimeSimulator(), []
    simulator.run_steady_scene()
    for _ in range(10):
        simulator.advance_clock(0.01)
        labels.append(
            simulator.classify(replace(simulator.create_frame(image=1), sender="new")).label
        )
    assert labels == ["land"] * 10


def test_conflict_is_logged_beside_bad_frames_and_ends_with_its_senders(caplog):
    simulator = RuntimeSimulator()
    simulator.classify(simulator.create_frame("rear", TRUNCATED_JPEG))
    for sender in "abab":
        simulator.classify(replace(simulator.create_frame(), sender=sender))
    assert "'front' has two senders" in caplog.text
    reasons = [simulator.advance_clock(0.4)[0].reason for _ in range(3)]
    assert reasons == ["conflict", "conflict", "timeout"]


def test_each_camera_has_its_own_filter_which_resets_on_timeout():
    simulator = RuntimeSimulator()
    simulator.run_steady_scene("front", 0)
    assert simulator.classify(simulator.create_frame("rear", 1)).label != "sea"
    assert simulator.classify(simulator.create_frame("front", 0)).label == "sea"
    simulator.advance_clock(1)
    assert simulator.classify(simulator.create_frame("front", 1)).label != "sea"


@pytest.mark.parametrize(("rate", "expected"), [(10, 100), (7, 70), (30, 300)])
def test_rate_limit_holds_under_jitter(rate, expected):
    simulator = RuntimeSimulator(rate=rate)
    jitter = np.diff(np.random.default_rng(0).uniform(-0.005, 0.005, 301))
    labelled_count = 0
    for error in jitter:
        assert not any(message.camera for message in simulator.advance_clock(1 / 30 + error))
        labelled_count += bool(simulator.classify())
    assert labelled_count == pytest.approx(expected, abs=1)


def test_camera_view_overrides_global_view_which_overrides_model_view():
    model = PixelModel(view=View(90, (0, 0, 1, 0.5)))
    simulator = RuntimeSimulator(
        model, rotate=180, cameras={"rear": CameraConfig(region=(0, 0.5, 1, 1))}
    )
    simulator.classify(simulator.create_frame("front"))
    simulator.classify(simulator.create_frame("rear"))
    assert model.views == [View(180, (0, 0, 1, 0.5)), View(180, (0, 0.5, 1, 1))]


def test_camera_beyond_the_limit_is_admitted_once_another_is_idle():
    simulator = RuntimeSimulator()
    assert all(
        simulator.classify(simulator.create_frame(str(index))) for index in range(MAX_CAMERAS)
    )
    assert simulator.classify(simulator.create_frame("late")) is None
    assert len(simulator.model.views) == MAX_CAMERAS
    simulator.advance_clock(2)
    assert simulator.classify(simulator.create_frame("late"))
    assert len(simulator.manager.cameras) == MAX_CAMERAS


def test_bad_frame_does_not_create_a_camera():
    simulator = RuntimeSimulator()
    simulator.classify(simulator.create_frame("stranger", TRUNCATED_JPEG))
    assert [message.camera for message in simulator.advance_clock(2)] == [None]


def test_repeated_message_expires_with_the_original():
    simulator = RuntimeSimulator()
    original = simulator.run_steady_scene()
    simulator.advance_clock(0.6)
    (repeat,) = simulator.manager.repeat_latest_messages()
    assert (repeat.label, repeat.frame, repeat.valid_ms) == ("sea", original.frame, 400)
    assert repeat.expires_ns == original.expires_ns


def test_reload_keeps_the_filter_only_if_the_classes_are_equal():
    simulator = RuntimeSimulator()
    simulator.run_steady_scene()
    simulator.manager.set_models({"": PixelModel(id="second")})
    simulator.advance_clock(1 / 30)
    message = simulator.classify(simulator.create_frame(image=1))
    assert (message.model, message.best, message.label) == ("second", "land", None)
    third = PixelModel(("ice", "sand"), view=View(90))
    simulator.manager.set_models({"": third})
    assert simulator.run_steady_scene().label == "ice"
    assert third.views[0] == View(90)


def test_frame_is_discarded_if_inference_outlasts_the_timeout():
    simulator = RuntimeSimulator()
    predict_context = simulator.model.predict_context

    def predict_slowly(context):
        simulator.now_ns += 10**9
        return predict_context(context)

    simulator.model.predict_context = predict_slowly
    assert [message.reason for message in simulator.step(simulator.create_frame())] == ["timeout"]


def freeze_view(simulator):
    """Make every thumbnail equal. Return a list that collects the frames of those thumbnails."""
    frames, thumbnail = [], simulator.model.create_thumbnail(None)
    simulator.model.create_thumbnail = lambda frame: frames.append(frame) or thumbnail
    return frames


def test_signal_gap_does_not_end_a_freeze():
    simulator, reasons = RuntimeSimulator(), []
    freeze_view(simulator)
    for _ in range(4):
        reasons += [simulator.classify().reason, simulator.advance_clock(1.5)[0].reason]
    assert reasons == [None, "timeout"] * 2 + ["frozen", "timeout"] * 2


def test_frames_over_the_rate_limit_still_reach_the_freeze_detector():
    simulator = RuntimeSimulator(rate=2)
    tracked_frames = freeze_view(simulator)
    simulator.run_steady_scene()
    assert (len(tracked_frames), len(simulator.model.views)) == (20, 2)


def test_late_frame_is_not_classified_instead_of_a_bad_one():
    simulator = RuntimeSimulator()
    for _ in range(2):
        simulator.advance_clock(0.1)
        simulator.classify(
            simulator.create_frame(captured_ns=simulator.now_ns, arrived_wall_ns=simulator.now_ns)
        )
    earlier_ns = simulator.now_ns
    simulator.advance_clock(2)
    stamps = {"arrived_wall_ns": simulator.now_ns}
    late = simulator.create_frame(captured_ns=earlier_ns + 1, **stamps)
    bad = simulator.create_frame(image=TRUNCATED_JPEG, captured_ns=simulator.now_ns, **stamps)
    assert simulator.classify(late, bad) is None
