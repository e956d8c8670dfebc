import gc
import subprocess
import sys
import time

import pytest

import scenewise
from scenewise.transport.label_message import LabelMessage, encode_topic
from tests.support.loopback import WAIT_TIMEOUT_S, TcpRelay, shorten_connection_timeouts


def build_message(camera="front", frame=0, age_s=0, valid_ms=60_000, **extra):
    message = LabelMessage(
        camera=camera,
        frame=frame,
        status="ok",
        label="coast",
        monotonic_ns=time.monotonic_ns() - int(age_s * 1e9),
        valid_ms=valid_ms,
    )
    return [encode_topic(camera), message.to_json(**extra).encode()]


def receive_matching(subscription, **expected):
    deadline_s = time.monotonic() + WAIT_TIMEOUT_S
    for message in subscription:
        if expected.items() <= vars(message).items():
            return message
        assert time.monotonic() < deadline_s


def receive_camera_message(subscription):
    """Skip any `no_signal` without a camera, which a slow start can produce."""
    return next(message for message in subscription if message.camera)


@pytest.fixture
def subscription(rig):
    return rig.enter_context(scenewise.subscribe(rig.labels_endpoint))


@pytest.fixture
def publisher(rig, subscription):
    return rig.bind_publisher(rig.labels_endpoint).wait_for_subscriber()


def test_no_signal_repeats_until_runtime_starts(rig, subscription):
    assert subscription.receive(0) is None
    for message in (next(subscription), next(subscription)):
        assert (message.status, message.reason, message.camera) == ("no_signal", "expired", None)
    rig.bind_publisher(rig.labels_endpoint).wait_for_subscriber().send(build_message())
    assert receive_camera_message(subscription).label == "coast"


def test_expired_label_becomes_no_signal(publisher, subscription):
    publisher.send(build_message(valid_ms=200))
    message = receive_matching(subscription, camera="front", status="no_signal")
    assert (message.label, message.scores) == (None, None)


def test_slow_caller_gets_only_newest_message_of_each_camera(publisher, subscription):
    for frame in range(400):
        publisher.send(build_message("front", frame))
        publisher.send(build_message("rear", frame))
    time.sleep(0.6)  # the caller is busy
    messages = next(subscription), next(subscription)
    newest = {(message.camera, message.frame) for message in messages}
    assert newest == {("front", 399), ("rear", 399)}
    assert subscription.receive(0) is None


def test_label_that_expires_unread_is_never_returned(publisher, subscription):
    publisher.send(build_message(valid_ms=100))
    time.sleep(0.5)
    assert receive_camera_message(subscription).status == "no_signal"


def test_transit_delay_expires_label_despite_clock_offset(publisher, subscription):
    publisher.send(build_message(age_s=-5000, valid_ms=10_000))
    assert receive_camera_message(subscription).status == "ok"
    publisher.send(build_message(age_s=-5000 + 11, valid_ms=10_000))
    assert next(subscription).status == "no_signal"


def test_labels_resume_after_publisher_reboots_with_new_clock(rig, monkeypatch):
    shorten_connection_timeouts(monkeypatch)
    relay = rig.close_on_exit(TcpRelay(rig.labels_endpoint))
    publisher = rig.bind_publisher(rig.labels_endpoint)
    subscription = rig.enter_context(scenewise.subscribe(relay.endpoint))
    publisher.wait_for_subscriber().send(build_message(age_s=-5000))
    receive_matching(subscription, status="ok")
    relay.blackhole_connections()
    publisher.wait_for_subscriber().send(build_message(frame=1))
    assert subscription.receive(WAIT_TIMEOUT_S).frame == 1


def test_camera_filter_matches_whole_name(rig):
    subscription = rig.enter_context(scenewise.subscribe(rig.labels_endpoint, camera="front"))
    publisher = rig.bind_publisher(rig.labels_endpoint).wait_for_subscriber()
    publisher.send(build_message("front2"))
    publisher.send(build_message("front"))
    assert receive_matching(subscription, status="ok").camera == "front"


def test_invalid_messages_are_skipped_and_unknown_keys_ignored(
    rig, publisher, subscription, caplog
):
    for body in (b"\xff", b"[]", b"{}", build_message(version=2)[1]):
        publisher.send([b"scene/", body])
    publisher.send(build_message(frame=3, added_later=True))
    assert receive_camera_message(subscription).frame == 3
    assert caplog.text.count(rig.labels_endpoint) == 1


def test_garbage_collection_disconnects_subscription(rig):
    subscription = scenewise.subscribe(rig.labels_endpoint)
    publisher = rig.bind_publisher(rig.labels_endpoint).wait_for_subscriber()
    del subscription
    gc.collect()
    assert publisher.socket.poll(WAIT_TIMEOUT_S * 1000)
    assert publisher.socket.recv().startswith(b"\x00")  # an unsubscribe message


def test_close_ends_iteration(subscription):
    subscription.close()
    assert list(subscription) == []


@pytest.mark.slow
def test_subscriber_imports_no_heavy_library():
    code = "import sys, scenewise.commands.watch; scenewise.subscribe; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "zmq" in modules
    assert not {"numba", "cv2", "onnxruntime", "numpy"} & set(modules)
