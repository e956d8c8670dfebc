"""The ROS 2 bridge against a real runtime. ROS itself is mocked, so its side is not verified."""

import json
from array import array
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from tests.support.loopback import wait_until
from tests.support.ros_mocks import NODE_CLOCK_STAMP, create_bridge

STAMP = SimpleNamespace(sec=1_798_880_000, nanosec=123_456_789)
LATER_STAMP = SimpleNamespace(sec=STAMP.sec + 1, nanosec=0)
HEADER = SimpleNamespace(stamp=STAMP, frame_id="front_optical")


@pytest.fixture
def start_bridge(rig):
    def start_bridge(**parameters):
        bridge = create_bridge(frames=rig.frames_endpoint, labels=rig.labels_endpoint, **parameters)
        rig.callback(bridge.destroy_node)
        return bridge

    return start_bridge


def build_image_message(pixels, encoding, row_padding=0):
    """Return a sensor_msgs/Image with `row_padding` bytes after each row."""
    rows = np.pad(pixels.reshape(len(pixels), -1), ((0, 0), (0, row_padding)))
    size = {"height": pixels.shape[0], "width": pixels.shape[1], "step": rows.shape[1]}
    return SimpleNamespace(
        header=HEADER, encoding=encoding, data=array("B", rows.tobytes()), **size
    )


def send_until_classified(bridge, message, expected_classes=None):
    """Send `message` until `scene` carries its stamp and `expected_classes`. Return that scene."""

    def send_and_poll():
        bridge.deliver(message)
        bridge.timer()
        scene = bridge.published[-1]
        has_classes = expected_classes in (None, [result.class_id for result in scene.results])
        return scene if has_classes and scene.header.stamp == message.header.stamp else None

    return wait_until(send_and_poll)


def wait_until_not_allowed(bridge):
    wait_until(lambda: bridge.timer() or bridge.topics["allowed"][-1].data is False)


def test_images_become_classifications_with_their_stamp(rig, model_path, start_bridge, coast_image):
    rig.start_service(model_path, frozen_after=0)
    bridge = start_bridge()
    padded_rgb = build_image_message(coast_image[..., ::-1], "rgb8", row_padding=5)
    scene = send_until_classified(bridge, padded_rgb, ["coast"])
    assert scene.header.frame_id == "front_optical" and 0.5 < scene.results[0].score <= 1

    send_until_classified(bridge, build_image_message(np.zeros_like(coast_image), "bgr8"), [])
    mono16 = build_image_message(np.zeros((48, 64, 2), np.uint8), "mono16")
    mono16.is_bigendian, mono16.header = False, SimpleNamespace(stamp=LATER_STAMP, frame_id="")
    send_until_classified(bridge, mono16)

    bridge.deliver(build_image_message(coast_image, "bayer_rggb8"))
    assert "bayer_rggb8" in bridge.errors[0]


@pytest.mark.parametrize("byte_order", "<>")
def test_mono16_is_sent_little_endian_and_unpadded(rig, start_bridge, byte_order):
    bridge = start_bridge()
    frame_socket = rig.close_on_exit(rig.connect_reader(endpoint=rig.frames_endpoint).socket)
    pixels = np.random.default_rng(0).integers(0, 2**16, (48, 64)).astype(f"{byte_order}u2")
    message = build_image_message(pixels.view(np.uint8).reshape(48, 64, 2), "mono16", row_padding=3)
    message.is_bigendian = byte_order == ">"
    wait_until(lambda: bridge.deliver(message) or frame_socket.poll(10))
    header, data = frame_socket.recv_multipart()
    assert {"dtype": "uint16", "shape": [48, 64]}.items() <= json.loads(header).items()
    assert data == pixels.astype("<u2").tobytes()


def test_named_models_have_topics_that_expire_with_the_runtime(
    rig, model_path, start_bridge, coast_image
):
    models = dict.fromkeys(["ground", "sky-2"], str(model_path))
    service = rig.start_service("", models=models, require={"sky-2": ("coast",)}, frozen_after=0)
    bridge = start_bridge()
    send_until_classified(bridge, build_image_message(coast_image, "bgr8"), ["coast"])
    topics = [bridge.topics[name] for name in ("scene/ground", "scene/skyx2d2")]
    assert [messages[-1].results[0].class_id for messages in topics] == ["coast"] * 2
    assert bridge.topics["allowed"][-1].data is True
    service.stop()
    wait_until_not_allowed(bridge)
    assert [messages[-1].results for messages in topics] == [[], []]


def test_allowed_expires_while_simulated_time_is_paused(rig, model_path, start_bridge, coast_image):
    models = {"a": str(model_path)}
    service = rig.start_service("", models=models, require={"a": ("coast",)}, frozen_after=0)
    bridge = start_bridge(use_sim_time=True)
    assert bridge.timer_clock.clock_type == "steady"
    send_until_classified(bridge, build_image_message(coast_image, "bgr8"), ["coast"])
    assert bridge.topics["allowed"][-1].data is True
    service.stop()
    wait_until_not_allowed(bridge)


def test_jpeg_is_classified_and_no_signal_empties_the_results(
    rig, model_path, start_bridge, coast_image
):
    rig.start_service(model_path, frozen_after=0)
    bridge = start_bridge(compressed=True)
    assert bridge.subscribed_type == "CompressedImage"
    jpeg = cv2.imencode(".jpg", coast_image, [cv2.IMWRITE_JPEG_QUALITY, 98])[1].tobytes()
    send_until_classified(bridge, SimpleNamespace(header=HEADER, data=array("B", jpeg)), ["coast"])
    wait_until(lambda: bridge.timer() or bridge.published[-1].header.stamp == NODE_CLOCK_STAMP)
    assert bridge.published[-1].results == []
