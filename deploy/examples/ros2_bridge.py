"""A ROS 2 node: `image` in, through `scenewise run`, and `scene` out. Needs rclpy and pyzmq.

python3 ros2_bridge.py --ros-args -r image:=/camera/image_raw
"""

import json
import re
import time
from array import array
from contextlib import suppress
from math import inf
from typing import Any
from urllib.parse import quote

import rclpy
import zmq
from rclpy.clock import Clock, ClockType
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Bool
from vision_msgs.msg import Classification, ObjectHypothesis

# For each ROS encoding: scenewise's pixel format, and the bytes per pixel.
ENCODINGS = {
    "bgr8": ("bgr", 3),
    "rgb8": ("rgb", 3),
    "bgra8": ("bgra", 4),
    "mono8": ("gray", 1),
    "mono16": ("gray", 2),
    "yuyv": ("yuyv", 2),
    "yuv422_yuy2": ("yuyv", 2),
}
POLL_PERIOD_S = 0.005
NO_SIGNAL_PERIOD_S = 0.25  # between empty messages while the runtime sends nothing
RECONNECT_AFTER_S = 2.0
MAX_CLOCK_DRIFT = 5e-4  # the largest drift between two machines' clocks, in seconds per second


class Labels:
    """Subscribes to one camera's labels, from a runtime on any machine."""

    _offset_s: float  # our monotonic clock minus the runtime's
    _received_s: float
    _expires_s: float

    def __init__(self, context: zmq.Context, endpoint: str, camera: str) -> None:
        self._context, self._endpoint, self._camera = context, endpoint, camera
        self._connect()

    def receive_latest(self) -> tuple[dict[str, Any], float] | None:
        """Return the latest label and its expiry in `time.monotonic()` seconds. Never blocks.

        Return None if no label has arrived since the last call, or if the latest has expired.
        """
        label = None
        while self._socket.poll(0):
            label = json.loads(self._socket.recv_multipart()[1])
        now_s = time.monotonic()
        if now_s > self._expires_s + RECONNECT_AFTER_S:  # a dead connection, or we were stalled
            self._socket.close(linger=0)
            self._connect()
            return None
        if not label:
            return None
        # The label with the least delay gives the clock offset, so a backlog arrives expired.
        sent_s, drift_s = label["monotonic_ns"] / 1e9, (now_s - self._received_s) * MAX_CLOCK_DRIFT
        self._offset_s, self._received_s = min(self._offset_s + drift_s, now_s - sent_s), now_s
        self._expires_s = sent_s + self._offset_s + label["valid_ms"] / 1000
        return (label, self._expires_s) if now_s < self._expires_s else None

    def _connect(self) -> None:
        # Set no ZeroMQ heartbeats: with them, libzmq aborts a reader that stalls.
        self._socket = self._context.socket(zmq.SUB)
        self._socket.subscribe(f"scene/{quote(self._camera, safe='')}/")
        self._socket.connect(self._endpoint)
        self._offset_s = inf
        self._expires_s = self._received_s = time.monotonic()


class Bridge(Node):
    """Forwards `image` to the runtime, and publishes its labels on `scene`.

    A message's `results` holds the label if its status is "ok", and is otherwise empty. Each named
    model also has a topic under `scene/`. `allowed` is false unless the runtime reports true.
    """

    def __init__(self) -> None:
        super().__init__("scenewise_bridge")
        self._camera = self.declare_parameter("camera", "ros").value
        self._zmq_context = zmq.Context()
        self._frame_socket = self._zmq_context.socket(zmq.PUB)
        self._frame_socket.sndhwm = 2  # more would only arrive late
        self._frame_socket.bind(self.declare_parameter("frames", "tcp://127.0.0.1:5555").value)
        labels_endpoint = self.declare_parameter("labels", "tcp://127.0.0.1:5556").value
        self._labels = Labels(self._zmq_context, labels_endpoint, self._camera)
        self._frame_id, self._expires_s = "", 0.0
        self._scene_publisher = self.create_publisher(Classification, "scene", 1)
        self._allowed_publisher = self.create_publisher(Bool, "allowed", 1)
        self._model_publishers: dict[str, Any] = {}
        if self.declare_parameter("compressed", False).value:
            message_type, callback = CompressedImage, self.forward_compressed_image
        else:
            message_type, callback = Image, self.forward_raw_image
        self.create_subscription(message_type, "image", callback, qos_profile_sensor_data)
        # The node's own clock stops with simulated time, and labels would then never expire.
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self.create_timer(POLL_PERIOD_S, self.poll_labels, clock=steady_clock)

    def forward_raw_image(self, image: Image) -> None:
        """Send `image` to the runtime, little-endian and without row padding."""
        if image.encoding not in ENCODINGS:
            message = f"Unsupported encoding {image.encoding}. Use one of: {', '.join(ENCODINGS)}."
            self.get_logger().error(message, throttle_duration_sec=5)
            return
        pixel_format, pixel_bytes = ENCODINGS[image.encoding]
        data, row_bytes = memoryview(image.data), image.width * pixel_bytes
        rows = (data[start : start + row_bytes] for start in range(0, len(data), image.step or 1))
        pixels = data if image.step == row_bytes else b"".join(rows)
        dtype, shape = "uint8", [image.height, image.width, pixel_bytes]
        if image.encoding == "mono16":
            dtype, shape = "uint16", shape[:2]
            if image.is_bigendian:  # the protocol is little-endian
                values = array("H", bytes(pixels))
                values.byteswap()
                pixels = values.tobytes()
        self._send_frame(image.header, pixels, dtype=dtype, shape=shape, format=pixel_format)

    def forward_compressed_image(self, image: CompressedImage) -> None:
        self._send_frame(image.header, image.data)

    def poll_labels(self) -> None:
        """Publish the latest label, or an empty message once the last one has expired."""
        if latest := self._labels.receive_latest():
            label, self._expires_s = latest
            self._publish_label(label)
        elif time.monotonic() > self._expires_s:
            self._expires_s = time.monotonic() + NO_SIGNAL_PERIOD_S
            self._publish_label({"status": "no_signal"})

    def destroy_node(self) -> None:
        self._zmq_context.destroy(linger=0)
        super().destroy_node()

    def _send_frame(self, header: Any, data: Any, **layout: Any) -> None:
        self._frame_id = header.frame_id
        stamp_ns = header.stamp.sec * 10**9 + header.stamp.nanosec
        metadata = {"msg": self._camera, "captured_ns": stamp_ns, **layout}
        self._frame_socket.send_multipart([json.dumps(metadata).encode(), data])

    def _publish_label(self, label: dict[str, Any]) -> None:
        self._allowed_publisher.publish(Bool(data=label.get("allowed") is True))
        results = {_format_topic(name): result for name, result in label.get("labels", {}).items()}
        for topic in results.keys() - self._model_publishers.keys():
            self._model_publishers[topic] = self.create_publisher(Classification, topic, 1)
        for topic, publisher in self._model_publishers.items():
            publisher.publish(self._build_message(label, results.get(topic, {})))
        self._scene_publisher.publish(self._build_message(label, label))

    def _build_message(self, label: dict[str, Any], result: dict[str, Any]) -> Classification:
        scene = Classification()
        scene.header.frame_id = self._frame_id
        if label["status"] == "no_signal":  # there is no image to take the stamp from
            scene.header.stamp = self.get_clock().now().to_msg()
        else:
            scene.header.stamp.sec, scene.header.stamp.nanosec = divmod(label["captured_ns"], 10**9)
        if result.get("status") == "ok":
            score = float(result["confidence"])
            scene.results = [ObjectHypothesis(class_id=result["label"], score=score)]
        return scene


def _format_topic(model_name: str) -> str:
    """Return the model's topic, with each character that ROS forbids written as x and its hex code.

    ROS allows ASCII letters, single underscores, and digits after the first character.
    """
    forbidden = r"^[^A-Za-z]|[^A-Za-z0-9_]|(?<=_)_"
    return "scene/" + re.sub(forbidden, lambda match: f"x{ord(match[0]):x}", model_name)


if __name__ == "__main__":
    rclpy.init()
    bridge = Bridge()
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(bridge)
    bridge.destroy_node()
