"""`run`, `camera` and `watch` as processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import cv2
import pytest

import scenewise
from tests.support.cli import run_cli
from tests.support.loopback import (
    STARTUP_TIMEOUT_S,
    WAIT_TIMEOUT_S,
    build_jpeg_message,
    build_raw_message,
    wait_until,
)

PACKAGE_DIRECTORY = Path(scenewise.__file__).parent


@pytest.fixture
def image_directory(tmp_path, scenes):
    """A directory with the file CLASS.png for each class."""
    (directory := tmp_path / "images").mkdir()
    for name, pixels in scenes.items():
        cv2.imwrite(str(directory / f"{name}.png"), pixels)
    return directory


def start_camera(rig, source, *flags):
    return rig.start_cli("camera", source, "--frames", rig.frames_endpoint, *flags)


def test_single_image_reaches_watch_when_all_commands_start_together(
    rig, model_path, image_directory, tmp_path
):
    run_cli("keys", tmp_path)
    vehicle_keys, client_keys = (f"--keys={tmp_path / name}" for name in ("vehicle", "client"))
    rig.start_runtime(model_path, "--timeout", 600, vehicle_keys)
    camera = start_camera(rig, image_directory / "coast.png", "--name", "front", vehicle_keys)
    text_watch = rig.start_cli("watch", rig.labels_endpoint, client_keys)
    json_watch = rig.start_cli("watch", rig.labels_endpoint, "--json", client_keys)
    assert camera.wait() == 0
    wait_until(lambda: "front       0  coast " in text_watch.stdout)
    wait_until(lambda: '"ok"' in json_watch.stdout)
    assert json.loads(json_watch.stdout.splitlines()[-1])["label"] == "coast"


@pytest.mark.parametrize("flags", [[], ["--jpeg", 90]], ids=["raw", "jpeg"])
def test_camera_sends_every_frame_to_a_late_subscriber(rig, image_directory, scenes, flags):
    camera = start_camera(rig, image_directory, *flags).wait_for_stderr("Waiting")
    receiver = rig.connect_reader(endpoint=rig.frames_endpoint).socket
    receiver.rcvtimeo = WAIT_TIMEOUT_S * 1000
    for index, name in enumerate(sorted(scenes)):
        header, body = receiver.recv_multipart()
        assert json.loads(header)["frame"] == index
        assert body.startswith(b"\xff\xd8") if flags else body == scenes[name].tobytes()
    assert camera.wait() == 0


def test_labels_resume_after_camera_and_runtime_restart(rig, model_path, image_directory):
    def wait_for_message(condition):
        wait_until(lambda: condition(next(subscriber)), STARTUP_TIMEOUT_S)

    subscriber = rig.enter_context(scenewise.subscribe(rig.labels_endpoint))
    runtime = rig.start_runtime(model_path, "--timeout", 0.4)
    camera = start_camera(rig, image_directory, "--loop")
    wait_for_message(lambda message: message.best)
    camera.kill()
    wait_for_message(lambda message: message.reason == "timeout")
    camera = start_camera(rig, image_directory, "--loop")
    wait_for_message(lambda message: message.best)
    runtime.kill()
    wait_for_message(lambda message: message.reason == "expired")
    rig.start_service(model_path)
    wait_for_message(lambda message: message.best)
    camera.signal(signal.SIGTERM)
    assert camera.wait() == 0


def test_systemd_notification_reload_and_shutdown(rig, model_path, model, scene, tmp_path):
    notify_socket = rig.close_on_exit(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    notify_socket.bind(f"\0{tmp_path}")
    notify_socket.settimeout(STARTUP_TIMEOUT_S)
    variables = {"NOTIFY_SOCKET": f"@{tmp_path}", "WATCHDOG_USEC": "400000", "HOME": "/nonexistent"}
    live_path = shutil.copy(model_path, tmp_path / "live.model")
    runtime = rig.start_runtime(live_path, env=os.environ | variables)
    assert [notify_socket.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    sender, reader = rig.connect_peers()

    duplicate = rig.start_runtime(live_path)
    assert duplicate.wait() == 1
    assert rig.labels_endpoint in duplicate.stderr and "Traceback" not in duplicate.stderr

    with zipfile.ZipFile(live_path, "a") as archive:
        archive.comment = b"changes the model id"
    runtime.signal(signal.SIGHUP)
    for frame_index in range(100_000):
        sender.send(build_raw_message(scene[1], frame=frame_index))
        if (model_id := reader.receive_matching(frame=frame_index)["model"]) != model.id:
            break
    assert model_id != model.id
    runtime.wait_for_stderr(model_id)

    runtime.signal(signal.SIGTERM)
    assert reader.receive_matching(reason="stopped")["status"] == "no_signal"
    assert runtime.wait() == 0


def test_frames_queued_while_runtime_is_suspended_are_dropped(rig, model_path, scene):
    runtime = rig.start_runtime(model_path, "--frozen-after", 0)
    sender, reader = rig.connect_peers()
    sender.send(build_raw_message(scene[1], frame=0))
    reader.receive_matching(frame=0)
    runtime.signal(signal.SIGSTOP)
    os.waitpid(runtime.pid, os.WUNTRACED)
    sender.send(build_raw_message(scene[1], frame=1))
    time.sleep(1.2)  # longer than the default timeout
    runtime.signal(signal.SIGCONT)
    assert {message["status"] for message in reader.collect_for(1)} == {"no_signal"}
    sender.send(build_raw_message(scene[1], frame=2))
    assert reader.receive_matching(status="ok")["frame"] == 2


def test_padded_jpeg_is_labelled_without_libjpeg_warning(rig, model_path, scene):
    runtime = rig.start_runtime(model_path)
    sender, reader = rig.connect_peers()
    encoded = cv2.imencode(".jpg", scene[1])[1].tobytes()
    # Many USB cameras put padding between JPEG segments.
    sender.send(build_jpeg_message(encoded.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)))
    assert reader.receive_matching(camera="front")["label"] == scene[0]
    assert "extraneous" not in runtime.stderr


def test_sighup_during_imports_is_ignored(rig, tmp_path):
    (tmp_path / "argparse.py").write_text(  # sends SIGHUP from within the first slow import
        "import os, signal, sys\n"
        "os.kill(os.getpid(), signal.SIGHUP)\n"
        f"sys.path.remove({str(tmp_path)!r})\n"
        "del sys.modules['argparse']\n"
        "import argparse\n"
    )
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    runtime = rig.start_runtime("no.model", env=os.environ | {"PYTHONPATH": python_path})
    assert runtime.wait() == 1 and "no.model" in runtime.stderr  # it got as far as the model


def test_stderr_filter_passes_the_cause_of_an_abort(rig):
    code = (
        "import os; from scenewise.common import process; process.filter_native_stderr();"
        "os.write(2, b'Corrupt JPEG data: 3 extraneous bytes\\nAssertion failed: x\\n'); os.abort()"
    )
    process = rig.start_process(sys.executable, "-c", code)
    assert process.wait() == -signal.SIGABRT
    wait_until(lambda: "Fatal Python error: Aborted" in process.stderr)
    assert process.stderr.startswith("Assertion failed: x")


@pytest.mark.parametrize("sender", ["source", "camera"])
def test_looped_image_is_not_reported_frozen(rig, model_path, image_directory, sender):
    image_path = image_directory / "coast.png"
    if sender == "source":
        rig.start_runtime(model_path, "--frozen-after=0.3", "--source", image_path, "--loop")
    else:
        rig.start_service(model_path, frozen_after=0.3)
        start_camera(rig, image_path, "--loop")
    reader = rig.connect_reader()
    first_index = reader.receive_matching(STARTUP_TIMEOUT_S, status="ok")["frame"]
    while ((message := reader.receive_matching())["frame"] or 0) < first_index + 10:
        assert message["status"] != "blind"


def test_runtime_starts_on_read_only_root_without_home(rig, model_path, scene):
    """It runs in its own mount namespace, where it must compile every kernel."""
    script = """for path in / /tmp "$PWD"; do
        mount -o remount,bind,ro "$(findmnt -no TARGET -T "$path" | tail -1)"
        test ! -w "$path"
    done
    exec "$@"
    """
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh"]
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(PACKAGE_DIRECTORY.parent),
        "NUMBA_OPT": "0",  # compiles faster
    }
    options = {"cwd": PACKAGE_DIRECTORY, "env": environment}
    if not shutil.which("unshare") or subprocess.call([*wrapper, "true"], **options):
        pytest.skip("needs unshare, and permission to create a mount namespace")
    endpoints = ["--frames", rig.frames_endpoint, "--labels", rig.labels_endpoint]
    command = [sys.executable, "-m", "scenewise", "run", model_path, *endpoints]
    rig.start_process(*wrapper, "env", "-C", "/", *command, **options).wait_for_stderr("Ready")
    sender, reader = rig.connect_peers()
    sender.send(build_raw_message(scene[1]))
    assert reader.receive_matching(camera="front")["label"] == scene[0]


def test_runtime_rebuilds_a_corrupted_compile_cache(rig, model, model_path, tmp_path):
    """The `model` fixture fills the cache that this test copies."""
    if "NUMBA_CACHE_DIR" in os.environ:
        pytest.skip("the kernels are not cached beside the code")
    package_copy = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "scenewise")
    index_paths = list(package_copy.glob("quality/__pycache__/occlusion.*.nbi"))
    for path in index_paths:
        os.truncate(path, 100)
    runtime = rig.start_runtime(model_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    runtime.wait_for_stderr("Ready")
    assert any(path.stat().st_size > 100 for path in index_paths)


def test_sigterm_stops_runtime_during_compilation(rig, model_path, tmp_path):
    runtime = rig.start_runtime(model_path, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    wait_until(lambda: any(tmp_path.rglob("kernels.lock")), STARTUP_TIMEOUT_S)
    runtime.signal(signal.SIGTERM)
    assert runtime.wait() == 0
    assert "Ready" not in runtime.stderr


def test_config_file_starts_sources_and_sigterm_ends_their_subprocesses(
    rig, model_path, image_directory, tmp_path
):
    (tmp_path / "run.toml").write_text(
        f"""model = '{model_path}'
        labels = '{rig.labels_endpoint}'
        source = ["{image_directory.name}"]
        loop = true
        [cameras.hung]
        source = "raw:8x8:gray:sh -c 'echo $$ > {tmp_path}/pid; head -c 64 /dev/zero; sleep 99'"
        """
    )
    runtime = rig.start_cli("run", "--config", tmp_path / "run.toml", "--timeout", 600)
    runtime.wait_for_stderr("Ready")
    assert rig.connect_reader(b"scene/camera0/").receive_matching(frame=5)["best"]
    assert rig.connect_reader(b"scene/hung/").receive_matching(status="blind")["valid_ms"] > 500_000
    runtime.signal(signal.SIGTERM)
    assert runtime.wait() == 0
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


def test_missing_model_fails_with_one_line(rig):
    runtime = rig.start_runtime("no.model")
    assert runtime.wait() == 1
    (error_line,) = runtime.stderr.splitlines()
    assert "no.model" in error_line
