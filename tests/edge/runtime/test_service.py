"""The runtime, with stock imageZMQ senders and plain ZeroMQ sockets as its peers."""

import shutil
import time
from contextlib import suppress
from itertools import islice

import cv2
import imagezmq
import numpy as np
import pytest
import zmq
from numba.core.event import install_recorder

from scenewise.imaging.frame import Frame
from scenewise.runtime import inputs
from scenewise.transport.frame_message import MAX_FRAME_BYTES, FrameMessage
from tests.support.loopback import (
    TcpRelay,
    build_jpeg_message,
    build_raw_message,
    find_free_endpoint,
    shorten_connection_timeouts,
    wait_until,
)
from tests.support.malformed import generate_malformed_messages

MESSAGE_KEYS = """version camera frame captured_ns status reason label confidence best scores
    novelty latency_ms monotonic_ns valid_ms model"""


@pytest.fixture
def start_service(rig, model_path):
    """A function that starts a service with given settings, and returns (sender, reader)."""

    def start_service(**settings):
        rig.start_service(model_path, **settings)
        return rig.connect_peers()

    return start_service


def send_until_received(send, reader, **expected):
    """Call `send` until a message has the `expected` values, and return that message."""

    def send_and_receive():
        send()
        messages = reader.collect_for(0.05)
        return next((message for message in messages if expected.items() <= message.items()), None)

    return wait_until(send_and_receive)


def test_label_message_matches_protocol(start_service, model, scene):
    label, image = scene
    sender, reader = start_service()
    waiting = reader.receive_matching()
    assert (reader.topic, waiting["camera"], waiting["status"]) == (b"scene/", None, "no_signal")
    sent_ns = time.monotonic_ns()
    sender.send(build_raw_message(image, "front/é 1", frame=812, captured_ns=1798880000123456789))
    message = reader.receive_matching(frame=812)
    assert reader.topic == b"scene/front%2F%C3%A9%201/"
    assert list(message) == list(waiting) == MESSAGE_KEYS.split()
    assert (message["version"], message["model"], message["valid_ms"]) == (1, model.id, 1000)
    assert (message["camera"], message["captured_ns"]) == ("front/é 1", 1798880000123456789)
    assert (message["status"], message["label"], message["reason"]) == ("ok", label, None)
    assert 0 < message["latency_ms"] * 1e6 < message["monotonic_ns"] - sent_ns
    assert message["monotonic_ns"] < time.monotonic_ns()


def test_frame_index_and_timestamp_default_to_arrival(start_service, scene):
    sender, reader = start_service()
    for index in range(3):
        sent_ns = time.time_ns()
        sender.send(build_raw_message(scene[1]))
        assert sent_ns < reader.receive_matching(frame=index)["captured_ns"] < time.time_ns()


@pytest.mark.parametrize("request_reply", [False, True])
def test_imagezmq_frames_get_same_scores_as_classify(rig, model_path, model, scene, request_reply):
    endpoint = find_free_endpoint()
    settings = {"listen": endpoint} if request_reply else {"frames": [endpoint]}
    rig.start_service(model_path, **settings)
    reader = rig.connect_reader()
    reader.receive_matching()
    sender = rig.close_on_exit(imagezmq.ImageSender(endpoint, REQ_REP=request_reply))
    image = scene[1][:200, :200].copy()
    jpeg = cv2.imencode(".jpg", image)[1]
    for camera, send, pixels in [
        ("raw", lambda: sender.send_image("raw", image), image),
        ("jpeg", lambda: sender.send_jpg("jpeg", jpeg), cv2.imdecode(jpeg, cv2.IMREAD_COLOR)),
    ]:
        message, expected = send_until_received(send, reader, camera=camera), model.classify(pixels)
        assert (message["best"], message["scores"]) == (expected.best, expected.scores)
        assert send() == (b"OK" if request_reply else None)


def test_every_pixel_format_is_labelled_without_compilation(start_service, model, scene):
    label, image = scene
    i420 = cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
    luma, chroma = np.split(i420, [len(image)])
    pixels_by_format = {
        "rgb": image[..., ::-1],
        "bgra": cv2.cvtColor(image, cv2.COLOR_BGR2BGRA),
        "gray": cv2.cvtColor(image, cv2.COLOR_BGR2GRAY),
        "i420": i420,
        "nv12": np.vstack([luma, chroma.reshape(2, -1).T.reshape(chroma.shape)]),
        "yuyv": cv2.cvtColor(image, cv2.COLOR_BGR2YUV_YUY2),
    }
    sender, reader = start_service()
    for format, pixels in pixels_by_format.items():
        with install_recorder("numba:compile") as compile_events:
            sender.send(build_raw_message(pixels, format, format=format))
            message = reader.receive_matching(camera=format)
        assert not compile_events.buffer
        assert message["scores"] == model.classify(pixels, format).scores
        assert message["best"] == label or format == "gray"


def test_flood_is_skipped_to_newest_frame_and_starves_no_camera(rig, start_service, scene):
    quiet_endpoint = find_free_endpoint()
    flood_sender, reader = start_service(frames=[rig.frames_endpoint, quiet_endpoint])
    quiet_sender = rig.bind_publisher(quiet_endpoint).wait_for_subscriber()
    jpeg = cv2.imencode(".jpg", cv2.resize(scene[1], (1280, 720)))[1]
    for index in range(900):
        flood_sender.send(build_jpeg_message(jpeg, "flood", frame=index))
    quiet_sender.send(build_raw_message(scene[1], "quiet"))
    pending, message_count = {("flood", 899), ("quiet", 0)}, 0
    while pending:
        message = reader.receive_matching()
        pending.discard((message["camera"], message["frame"]))
        message_count += 1
        assert message["reason"] != "timeout"
    assert message_count < 450


def test_fast_local_source_cannot_evict_other_camera(rig):
    frame_inputs = rig.close_on_exit(inputs.FrameInputs(None, [], None, False, print))
    frame_inputs.register(poller := zmq.Poller())
    for camera in ["slow", *["fast"] * 1000]:
        frame_inputs.put(FrameMessage(camera, memoryview(b"")))
    assert frame_inputs.drain(dict(poller.poll(1000))).keys() == {"slow", "fast"}


def test_malformed_message_does_not_affect_adjacent_frame(start_service, scene):
    sender, reader = start_service()
    for index, malformed in enumerate(islice(generate_malformed_messages(scene[1]), 400)):
        valid = build_raw_message(scene[1], frame=index)
        for parts in (malformed, valid) if index % 2 else (valid, malformed):
            sender.send(parts)
        message = reader.receive_matching(camera="front")
        while message["status"] == "no_signal":
            message = reader.receive_matching(camera="front")
        assert (message["frame"], message["best"]) == (index, scene[0])


def test_malformed_and_oversized_requests_get_replies(rig, start_service, scene):
    endpoint = find_free_endpoint()
    _, reader = start_service(listen=endpoint)
    dealer = rig.context.socket(zmq.DEALER)  # sends no envelope, so it can get no reply
    dealer.connect(endpoint)
    dealer.send_multipart(build_raw_message(scene[1]))
    sender = rig.context.socket(zmq.REQ)
    sender.rcvtimeo = 30_000
    sender.connect(endpoint)
    malformed = islice(generate_malformed_messages(scene[1]), 100)
    oversized = [b'{"msg": "front"}', np.zeros(MAX_FRAME_BYTES + 1, np.uint8)]
    for parts in [*malformed, oversized, build_raw_message(scene[1], frame=5)]:
        sender.send_multipart(parts, copy=False)
        assert sender.recv() == b"OK"
    assert reader.receive_matching(camera="front")["frame"] == 5


def test_input_reconnects_after_exceeding_maxmsgsize(
    rig, start_service, scene, monkeypatch, caplog
):
    shorten_connection_timeouts(monkeypatch)
    monkeypatch.setitem(inputs._SOCKET_OPTIONS, "maxmsgsize", 10**6)
    sender, reader = start_service()
    sender.send([b"{}", bytes(2 * 10**6)])
    sender.wait_for_subscriber().send(build_raw_message(scene[1]))
    assert reader.receive_matching(camera="front")["label"] == scene[0]
    assert rig.frames_endpoint in caplog.text and f"{MAX_FRAME_BYTES:,}" in caplog.text


@pytest.mark.parametrize("request_reply", [False, True])
def test_two_senders_with_one_camera_name_conflict(rig, model_path, scene, request_reply):
    endpoint = find_free_endpoint()
    endpoints = [endpoint, endpoint if request_reply else rig.frames_endpoint]
    settings = {"listen": endpoint} if request_reply else {"frames": endpoints}
    rig.start_service(model_path, timeout=0.4, **settings)
    reader = rig.connect_reader()
    reader.receive_matching()
    senders = [
        rig.close_on_exit(imagezmq.ImageSender(endpoint, REQ_REP=request_reply))
        for endpoint in endpoints
    ]

    def send_as(*cameras):
        for sender, camera in zip(senders, cameras, strict=True):
            sender.send_image(camera, scene[1])

    send_until_received(lambda: send_as("a", "a"), reader, status="no_signal", reason="conflict")
    send_until_received(lambda: send_as("a", "b"), reader, status="ok", camera="a")


def test_frame_delayed_in_transit_is_late(start_service, scene):
    sender, reader = start_service(late_after=0.3)
    captured_ns = time.time_ns()
    sender.send(build_raw_message(scene[1], captured_ns=captured_ns))
    reader.receive_matching(status="ok")
    time.sleep(0.4)
    sender.send(build_raw_message(scene[1], captured_ns=captured_ns + 33_000_000))
    reader.receive_matching(status="no_signal", reason="late")
    sender.send(build_raw_message(scene[1], captured_ns=time.time_ns()))
    assert reader.receive_matching(status="ok")["frame"] == 2


def test_no_signal_repeats_after_timeout_until_frames_resume(start_service, scene):
    sender, reader = start_service(timeout=0.4)
    send_until_received(lambda: sender.send(build_raw_message(scene[1])), reader, status="ok")
    for _ in range(3):
        assert reader.receive_matching(status="no_signal", camera="front")["valid_ms"] == 400
    send_until_received(lambda: sender.send(build_raw_message(scene[1])), reader, status="ok")


def test_new_subscriber_gets_latest_message_of_its_camera(rig, start_service, scene):
    sender, reader = start_service(timeout=600)
    for camera in ("front2", "front"):
        sender.send(build_raw_message(scene[1], camera))
        reader.receive_matching(camera=camera)
    for _ in range(2):  # the second subscriber has the same topic as the first
        message = rig.connect_reader(b"scene/front/").receive_matching()
        assert (message["camera"], message["label"]) == ("front", scene[0])


def test_input_reconnects_after_blackholed_connection(rig, start_service, scene, monkeypatch):
    shorten_connection_timeouts(monkeypatch)
    relay = rig.close_on_exit(TcpRelay(rig.frames_endpoint))
    sender, reader = start_service(frames=[relay.endpoint])
    relay.blackhole_connections()
    sender.wait_for_subscriber().send(build_raw_message(scene[1]))
    assert reader.receive_matching(camera="front")["label"] == scene[0]


def test_failed_reload_keeps_old_model(rig, model_path, model, scene, tmp_path, caplog):
    path = shutil.copy(model_path, tmp_path / "live.model")
    service = rig.start_service(path)
    sender, reader = rig.connect_peers()
    path.write_bytes(path.read_bytes()[:1000])
    service.reload()
    wait_until(lambda: any(model.id in line and path.name in line for line in caplog.messages))
    sender.send(build_raw_message(scene[1]))
    assert reader.receive_matching(camera="front")["model"] == model.id


def test_frame_marked_corrupted_by_sender_is_blind(start_service, scene):
    sender, reader = start_service()
    for camera, jpeg_quality in [("raw", None), ("jpeg", 90)]:
        sender.send(FrameMessage(camera, Frame(scene[1]), is_corrupted=True).pack(jpeg_quality))
        assert reader.receive_matching(camera=camera)["reason"] == "damaged"


def test_uint16_grayscale_frame_gets_same_scores_as_classify(start_service, model, scene):
    pixels = cv2.cvtColor(scene[1], cv2.COLOR_BGR2GRAY).astype("<u2") * 4 + 29_000
    sender, reader = start_service()
    sender.send(build_raw_message(pixels, dtype="uint16"))
    message = reader.receive_matching(camera="front")
    assert message["status"] != "blind"
    assert message["scores"] == model.classify(pixels).scores


def test_restarted_sender_with_earlier_clock_is_not_late(rig, start_service, scene):
    def try_to_rebind():
        with suppress(zmq.ZMQError):  # the port is released asynchronously
            return rig.bind_publisher()

    sender, reader = start_service()
    for index in range(2):
        sender.send(build_raw_message(scene[1], captured_ns=time.time_ns()))
        reader.receive_matching(frame=index)
    sender.socket.close()
    sender = wait_until(try_to_rebind).wait_for_subscriber()
    sender.send(build_raw_message(scene[1], captured_ns=time.time_ns() - 20 * 10**9))
    assert reader.receive_matching(frame=2)["label"] == scene[0]
