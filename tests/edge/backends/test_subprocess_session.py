"""The child process that holds a provider's session if creating it would hold the GIL."""

import gc
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from scenewise.backends import subprocess_session
from scenewise.backends.execution_provider import FLOAT_ON_CPU, ProviderError
from scenewise.backends.onnx_session import OnnxSession
from scenewise.backends.subprocess_session import SubprocessSession
from scenewise_trainer.datasets.synthetic import draw_landscape
from tests.support.loopback import build_raw_message, wait_until
from tests.support.networks import build_tiny_network

pytestmark = pytest.mark.slow

MODEL = build_tiny_network()
del MODEL.opset_import[1:]
FILES = {"network.onnx": MODEL.SerializeToString()}
INPUTS = np.random.default_rng(0).random((8, 1, 3, 64, 64), np.float32)


def wait_for_restart(session):
    wait_until(lambda: session._next_restart_s < math.inf)


def test_session_is_thread_safe_survives_errors_and_crashes_and_stops_its_child():
    session = SubprocessSession(FLOAT_ON_CPU, FILES)
    expected = [*map(OnnxSession(FILES["network.onnx"]), INPUTS)]
    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal([*executor.map(session, INPUTS)], expected)
    with pytest.raises(ProviderError, match="INVALID_ARGUMENT"):
        session(INPUTS[0, 0])

    session._child.process.kill()
    with pytest.raises(ProviderError, match="status -9"):
        session(INPUTS[0])
    with pytest.raises(ProviderError, match="restarting"):
        session(INPUTS[0])
    wait_for_restart(session)
    np.testing.assert_array_equal(session(INPUTS[0]), expected[0])

    process = session._child.process
    del session
    gc.collect()
    wait_until(lambda: process.returncode is not None)


def test_failed_restarts_are_rate_limited(monkeypatch, caplog):
    session = SubprocessSession(FLOAT_ON_CPU, FILES)
    monkeypatch.setattr(subprocess_session, "_CHILD_PROGRAM", "exit(3)")
    monkeypatch.setattr(subprocess_session, "RESTART_INTERVAL_S", 1000)
    session._child.process.kill()
    for _ in range(5):
        with pytest.raises(ProviderError):
            session(INPUTS[0])
        wait_for_restart(session)
    assert caplog.text.count("status 3") == 1


def test_provider_startup_failure_is_raised_in_parent():
    with pytest.raises(ProviderError, match="provider Absent"):
        SubprocessSession(replace(FLOAT_ON_CPU, name="Absent", is_plugin=True), FILES)


def test_labels_continue_while_reload_waits_for_session(
    hybrid_model_path, large_model_path, rig, tmp_path, monkeypatch
):
    """The second child blocks until the test creates a file."""
    monkeypatch.setattr(subprocess_session, "SESSION_CREATION_HOLDS_GIL", True)
    path, started, released = (tmp_path / name for name in ("current.model", "started", "released"))
    shutil.copyfile(hybrid_model_path, path)
    service = rig.start_service(path, provider="cpu,graph=float")
    sender, reader = rig.connect_peers()
    old_id = reader.receive_matching(status="no_signal")["model"]

    prologue = (
        f"import os, time\nopen({str(started)!r}, 'w').close()\n"
        f"while not os.path.exists({str(released)!r}): time.sleep(0.01)\n"
    )
    program = prologue + subprocess_session._CHILD_PROGRAM
    monkeypatch.setattr(subprocess_session, "_CHILD_PROGRAM", program)
    rig.callback(released.touch)
    shutil.copyfile(large_model_path, path)
    service.reload()
    wait_until(started.exists)
    sender.send(build_raw_message(draw_landscape("coast", 99)))
    message = reader.receive_matching(status="ok")
    assert (message["model"], message["label"]) == (old_id, "coast")
    released.touch()
    wait_until(lambda: reader.receive_matching()["model"] != old_id)
