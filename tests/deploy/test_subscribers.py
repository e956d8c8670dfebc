"""The example subscribers in Python and C, against a real runtime."""

import signal
import sys

import numpy as np
import pytest

from tests.support.bundles import DEPLOY_DIRECTORY, compile_c_subscriber
from tests.support.loopback import build_raw_message, wait_until

CAMERA = "avant/gauche é"


@pytest.fixture(params=["python", "c"])
def subscriber_command(request, tmp_path):
    if request.param == "python":
        return [sys.executable, DEPLOY_DIRECTORY / "examples/subscriber.py"]
    if not (program := compile_c_subscriber(tmp_path)):
        pytest.skip("needs a C compiler: apt install gcc libzmq3-dev libcjson-dev")
    return [program]


def test_subscriber_follows_one_camera_and_expires_the_label_of_a_killed_runtime(
    subscriber_command, rig, model_path, coast_image
):
    runtime = rig.start_runtime(model_path, "--frozen-after", "0")
    sender, _ = rig.connect_peers()
    subscriber = rig.start_process(*subscriber_command, rig.labels_endpoint, CAMERA)

    def send_frames(pixels):
        """Send `pixels` from CAMERA, and a white frame from a camera with a longer name."""
        sender.send(build_raw_message(pixels, CAMERA))
        sender.send(build_raw_message(np.full_like(pixels, 255), CAMERA + "2"))

    def is_last_line(expected):
        return subscriber.stdout.splitlines()[-1:] == [expected]

    wait_until(lambda: send_frames(np.zeros_like(coast_image)) or is_last_line("no label: black"))
    wait_until(lambda: send_frames(coast_image) or is_last_line("coast"))
    runtime.signal(signal.SIGKILL)
    wait_until(lambda: is_last_line("no label: expired"))
    assert "white" not in subscriber.stdout
