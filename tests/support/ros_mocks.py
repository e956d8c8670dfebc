"""Mocks of the ROS 2 modules that deploy/examples/ros2_bridge.py imports."""

import runpy
import sys
from types import SimpleNamespace as Stub
from unittest.mock import patch

import zmq  # noqa: F401 - or `patch.dict` would unload it

from tests.support.bundles import DEPLOY_DIRECTORY

NODE_CLOCK_STAMP = Stub(sec=7, nanosec=0)


def create_bridge(**parameters):
    """Return a Bridge node with these ROS parameters, on a mock of rclpy.

    `deliver(message)` calls its subscription, and `timer()` fires its timer. `topics` holds the
    messages published on each topic, `published` those on `scene`, and `errors` its error log.
    """

    class Node:
        def __init__(self, name):
            self.topics, self.errors = {"scene": []}, []
            self.published = self.topics["scene"]

        def declare_parameter(self, name, default):
            return Stub(value=parameters.get(name, default))

        def create_publisher(self, message_type, topic, depth):
            return Stub(publish=self.topics.setdefault(topic, []).append)

        def create_subscription(self, message_type, topic, callback, qos):
            self.subscribed_type, self.deliver = message_type, callback

        def create_timer(self, period_s, callback, callback_group=None, clock=None):
            """With `use_sim_time`, /clock is paused: a timer on the node's clock never fires."""
            is_paused = parameters.get("use_sim_time") and clock is None
            self.timer, self.timer_clock = (lambda: None) if is_paused else callback, clock

        def get_clock(self):
            return Stub(now=lambda: Stub(to_msg=lambda: NODE_CLOCK_STAMP))

        def get_logger(self):
            return Stub(error=lambda text, **_: self.errors.append(text))

        def destroy_node(self):
            pass

    modules = {
        "rclpy": Stub(),
        "rclpy.clock": Stub(Clock=Stub, ClockType=Stub(STEADY_TIME="steady")),
        "rclpy.executors": Stub(ExternalShutdownException=Exception),
        "rclpy.node": Stub(Node=Node),
        "rclpy.qos": Stub(qos_profile_sensor_data=None),
        "sensor_msgs.msg": Stub(Image="Image", CompressedImage="CompressedImage"),
        "std_msgs.msg": Stub(Bool=Stub),
        "vision_msgs.msg": Stub(
            Classification=lambda: Stub(header=Stub(stamp=Stub()), results=[]),
            ObjectHypothesis=Stub,
        ),
    }
    with patch.dict(sys.modules, modules):
        return runpy.run_path(str(DEPLOY_DIRECTORY / "examples/ros2_bridge.py"))["Bridge"]()
