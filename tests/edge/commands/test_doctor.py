import io
import os
import signal
import socket
import sys

import cv2
import numpy as np
import pytest
import zmq
from PIL import Image

from scenewise.doctor import CheckWarning, machine, outputs, snapshot, vehicle
from scenewise.errors import ScenewiseError
from tests.support.bundles import run_program
from tests.support.loopback import build_jpeg_message, build_raw_message, find_free_port
from tests.support.stride_patterns import encode_raw_frame
from tests.support.synthetic_data import write_flight_video


@pytest.fixture
def coast(scenes):
    return scenes["coast"]


@pytest.fixture
def short_timeouts(monkeypatch):
    for module in (vehicle, outputs):
        monkeypatch.setattr(module, "_RESPONSE_TIMEOUT_S", 0.2)


@pytest.fixture
def mock_jetson(tmp_path, monkeypatch):
    """The core lists of an Orin NX in a power mode with four cores."""
    for name, cores in {"possible": "0-11", "present": "0-7", "online": "0,2-4"}.items():
        (tmp_path / name).write_text(f"{cores}\n")
    monkeypatch.setattr(machine, "_SYSFS_CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")


@pytest.fixture
def check_config(run_doctor, model_path, tmp_path):
    """A function that runs `doctor --no-io` on the model and a settings file with given text."""

    def check_config(text):
        (path := tmp_path / "vehicle.toml").write_text(text)
        return run_doctor(model_path, "--config", path, "--no-io")

    return check_config


def send_request(rig, message):
    """Send one frame message from a REQ socket to `rig.frames_endpoint`."""
    sender = rig.close_on_exit(rig.context.socket(zmq.REQ))
    sender.connect(rig.frames_endpoint)
    sender.send_multipart(message)


@pytest.mark.slow
def test_crashing_missing_and_outdated_libraries_are_reported(tmp_path):
    crash = "import os, signal; os.kill(os.getpid(), signal.SIGILL)"
    (tmp_path / "onnxruntime.py").write_text(crash)
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: no such file')")
    (tmp_path / "zmq.py").write_text("__version__ = '19.0'")
    process = run_program(sys.executable, "-m", "scenewise", "doctor", cwd=tmp_path, check=False)
    lines = {line.split()[1]: line for line in process.stdout.splitlines()}
    assert process.returncode == 1 and not process.stderr
    assert lines["numpy"].startswith("ok") and np.__version__ in lines["numpy"]
    assert signal.strsignal(signal.SIGILL) in lines["onnxruntime"]
    assert "pip install" in lines["onnxruntime"]
    assert "libGL" in lines["cv2"] and lines["zmq"].startswith("warn")


@pytest.mark.slow
def test_offline_cores_are_listed_when_onnx_runtime_aborts(
    run_doctor, mock_jetson, tmp_path, monkeypatch
):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(machine, "LIBRARIES", {"onnxruntime": "onnxruntime"})
    exit_code, lines = run_doctor()
    assert exit_code == 1 and lines["cores"].startswith("warn")
    for line in (lines["cores"], lines["onnxruntime"]):
        assert ": 1, 5, 6, 7." in line and "nvpmodel" in line


def test_absent_cores_are_not_reported_offline(mock_jetson, tmp_path):
    (tmp_path / "online").write_text("0-7\n")
    assert "offline" not in machine.check_cores()


def test_unexpected_error_fails_only_its_own_check(run_doctor, model_path, monkeypatch):
    def raise_error(_):
        raise RuntimeError("no rtsp://pilot:hunter2@camera/")

    monkeypatch.setattr(vehicle.VehicleChecker, "check_models", raise_error)
    exit_code, lines = run_doctor(model_path, "--metrics", find_free_port())
    assert exit_code == 1 and "RuntimeError" in lines["model"] and "hunter2" not in lines["model"]
    assert lines["metrics"].startswith("ok")


def test_error_between_checks_is_reported_as_a_failure(run_doctor, model_path, monkeypatch):
    monkeypatch.setattr(vehicle, "VehicleChecker", lambda _: cv2.no_such_module)
    exit_code, lines = run_doctor(model_path)
    assert exit_code == 1 and "no_such_module" in lines["vehicle"]


@pytest.mark.slow
def test_library_missing_from_package_metadata_is_checked(monkeypatch):
    monkeypatch.setattr(machine, "requires", lambda _: ["numpy>=2"])
    assert machine.check_library("zmq") == zmq.__version__


@pytest.mark.slow
def test_conflicting_opencv_packages_are_named(tmp_path, monkeypatch):
    (metadata_directory := tmp_path / "opencv_python-4.12.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: opencv-python\nVersion: 4.12\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CheckWarning, match=r"opencv-python .*opencv-python-headless"):
        machine.check_library("cv2")


def test_processor_without_avx2_is_a_warning(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"fma": True})
    with pytest.raises(CheckWarning, match="avx2") as warning:
        machine.check_processor()
    assert "fma" not in str(warning.value)


def test_unwritable_compile_cache_is_a_warning(monkeypatch):
    def deny_access(_):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", deny_access)
    with pytest.raises(CheckWarning, match="NUMBA_CACHE_DIR"):
        machine.check_compile_cache()


@pytest.mark.slow
def test_snapshot_shows_the_model_input(run_doctor, model_path, model, coast, tmp_path):
    cv2.imwrite(str(source_path := tmp_path / "upside down.png"), coast[::-1, ::-1])
    arguments = [model_path, "--source", source_path, "--snapshot"]
    exit_code, lines = run_doctor(*arguments, snapshot_path := tmp_path / "é.PNG", "--rotate=180")
    assert exit_code == 0 and model.id in lines["model"]
    assert "256×256 bgr: coast" in lines["camera"]
    actual, expected = (
        cv2.resize(image, (16, 16), interpolation=cv2.INTER_AREA)
        for image in (cv2.imread(str(snapshot_path)), coast)
    )
    assert cv2.absdiff(actual, expected).max() <= 3

    assert run_doctor(*arguments, snapshot_path)[0] == 0
    exit_code, lines = run_doctor(*arguments, source_path)
    assert exit_code == 1 and lines["snapshot"].startswith("FAIL")
    assert source_path.name in lines["snapshot"]
    assert cv2.imread(str(source_path)).shape == coast.shape


@pytest.mark.parametrize("name", ["snapshot.png", "snapshot.JPG"])
def test_snapshot_replaces_only_an_unedited_snapshot(tmp_path, name):
    images = list(np.random.default_rng(0).uniform(0, 255, (2, 3, 16, 16)))
    snapshot.save_snapshot(path := tmp_path / name, images[:1])
    snapshot.save_snapshot(path, images)
    data, pixels = path.read_bytes(), cv2.imread(str(path))
    assert pixels.shape == (64, 128, 3)
    Image.open(io.BytesIO(data)).verify()  # an independent reader, which checks PNG checksums

    reencoded = cv2.imencode(path.suffix, pixels)[1].tobytes()
    for user_data in (reencoded, data[:-40] + b"modified" + data[-32:], b"\x89PNG"):
        path.write_bytes(user_data)
        with pytest.raises(ScenewiseError, match=name):
            snapshot.save_snapshot(path, images)
        assert path.read_bytes() == user_data


@pytest.mark.slow
def test_stride_mismatch_fails_and_suggested_source_passes(run_doctor, model_path, coast, tmp_path):
    (video_path := tmp_path / "padded").write_bytes(encode_raw_frame(coast, "i420", 4) * 5)
    for arguments in ([], [model_path, "--snapshot", tmp_path / "snapshot.png"]):
        exit_code, lines = run_doctor(*arguments, f"--source=raw:256x256:i420:cat {video_path}")
        assert exit_code == 1 and "raw:256x256:i420:260:cat" in lines["camera"]
    assert lines["snapshot"].startswith("ok")
    exit_code, lines = run_doctor(model_path, f"--source=raw:256x256:i420:260:cat {video_path}")
    assert exit_code == 0 and "i420: coast" in lines["camera"]


def test_listen_endpoint_in_use_is_a_warning(run_doctor):
    with socket.create_server(("127.0.0.1", 0)) as server:
        exit_code, lines = run_doctor("--listen", f"tcp://127.0.0.1:{server.getsockname()[1]}")
    assert exit_code == 0 and lines["listen"].startswith("warn")


@pytest.mark.slow
def test_covered_camera_is_a_warning(run_doctor, model_path, coast, tmp_path):
    cv2.imwrite(str(source_path := tmp_path / "black.png"), np.zeros_like(coast))
    flags = ["--source", source_path, "--snapshot", tmp_path / "snapshot.txt"]
    exit_code, lines = run_doctor(model_path, *flags)
    assert lines["camera"].startswith("warn") and "blind (black)" in lines["camera"]
    assert exit_code == 1 and ".png" in lines["snapshot"]


def test_all_failures_are_reported_in_one_run(run_doctor, tmp_path, rig, short_timeouts):
    (truncated_path := tmp_path / "truncated.model").write_bytes(b"PK")
    rig.close_on_exit(rig.context.socket(zmq.PULL)).bind(rig.labels_endpoint)
    flags = ["--frames", rig.frames_endpoint, "--labels", rig.labels_endpoint]
    exit_code, lines = run_doctor(truncated_path, "--source=/dev/no-such-camera", *flags)
    assert exit_code == 1
    for subject, value in {
        "model": truncated_path.name,
        "camera": "/dev/no-such-camera",
        "frames": rig.frames_endpoint,
        "labels": rig.labels_endpoint,
    }.items():
        assert lines[subject].startswith("FAIL") and value in lines[subject]


def test_unbound_labels_endpoint_is_a_warning(run_doctor, rig, short_timeouts):
    exit_code, lines = run_doctor("--labels", rig.labels_endpoint)
    assert exit_code == 0 and lines["labels"].startswith("warn")


def test_running_system_is_checked_from_its_config(
    run_doctor, rig, model, model_path, coast, tmp_path
):
    rig.start_service(model_path)
    cv2.imwrite(str(image_path := tmp_path / "coast.png"), coast)
    frames, labels = rig.frames_endpoint, rig.labels_endpoint
    camera = rig.start_cli("camera", image_path, "--loop", "--jpeg=98", "--frames", frames)
    camera.wait_for_stderr("camera0")
    config_path = tmp_path / "vehicle.toml"
    config_path.write_text(f'model = "{model_path}"\nframes = "{frames}"\nlabels = "{labels}"')
    exit_code, lines = run_doctor("--config", config_path)
    assert exit_code == 0 and "camera0" in lines["frames"] and model.id in lines["labels"]


@pytest.mark.parametrize(
    ("config_text", "subject", "expected"),
    [
        ('mavlink = "udp:127.0.0.1:1"', "mavlink", "udpout:HOST:PORT"),
        ('metrics = "ninety"', "metrics", "HOST:PORT"),
        ('metrics = "0.0.0.0:9"', "metrics", "--insecure"),
        ("timout = 1", "settings", "'timeout'"),
        ('source = "raw:640x480:i420:no-such-program -o -"', "settings", "no-such-program"),
        ("[thresholds]\nglacier = 0.9", "model", "glacier"),
    ],
)
def test_invalid_config_fails_without_io(check_config, config_text, subject, expected):
    exit_code, lines = check_config(config_text)
    assert exit_code == 1 and expected in lines[subject]
    assert "frames" not in lines


def test_code_of_unknown_class_is_a_warning(check_config):
    exit_code, lines = check_config('mavlink = "/dev/x"\nclass_codes.cost = 1')
    assert exit_code == 0 and lines["mavlink"].startswith("warn") and "'coast'" in lines["mavlink"]


def test_configured_and_default_class_codes_are_listed(check_config):
    _, lines = check_config('mavlink = "/dev/x"\nclass_codes.coast = 1')
    assert "coast 1," in lines["mavlink"] and "forest 588564" in lines["mavlink"]


def test_available_outputs_pass(run_doctor, rig, model_path, tmp_path):
    port = find_free_port()
    exit_code, lines = run_doctor("--metrics", port, "--record", tmp_path / "new" / "flights")
    assert exit_code == 0 and lines["metrics"].startswith("ok") and lines["record"].startswith("ok")
    rig.start_service(model_path, metrics=str(port))
    rig.connect_peers()
    line = run_doctor("--metrics", port)[1]["metrics"]
    assert line.startswith("ok") and line != lines["metrics"]  # served by a runtime, not free

    autopilot = rig.close_on_exit(socket.create_server(("127.0.0.1", 0)))
    address = f"127.0.0.1:{autopilot.getsockname()[1]}"
    pty_descriptors = os.openpty()
    for descriptor in pty_descriptors:
        rig.callback(os.close, descriptor)
    for link in (f"tcp:{address}", f"udpout:{address}", f"{os.ttyname(pty_descriptors[1])},57600"):
        assert run_doctor("--mavlink", link)[1]["mavlink"].startswith("ok")


def test_unavailable_outputs_fail(run_doctor, rig, tmp_path, short_timeouts):
    bound_port = rig.close_on_exit(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    (file_path := tmp_path / "file").touch()
    link = f"tcp:127.0.0.1:{find_free_port()}"
    flags = ["--metrics", bound_port, "--record", file_path / "flights", "--mavlink", link]
    exit_code, lines = run_doctor(*flags)
    assert exit_code == 1
    for subject, value in {"metrics": bound_port, "record": file_path, "mavlink": link}.items():
        assert lines[subject].startswith("FAIL") and str(value) in lines[subject]
    assert "dialout" in run_doctor("--mavlink", "/dev/no-such-port,57600")[1]["mavlink"]


def test_jpeg_flagged_as_corrupted_is_blind(run_doctor, rig, model_path, coast):
    send_request(rig, build_jpeg_message(cv2.imencode(".jpg", coast)[1], damaged=True))
    _, lines = run_doctor(model_path, "--listen", rig.frames_endpoint)
    assert "blind (damaged)" in lines["listen"]


def test_unscored_classes_are_a_warning(run_doctor, build_shared, train_model):
    def write_single_recording(directory):
        write_flight_video(directory / "flight.avi", ("city", "coast"), 3)
        rows = "file,label,start,end\nflight.avi,city,0,2.5\nflight.avi,coast,3,5.5"
        (directory / "labels.csv").write_text(rows)

    csv_path = build_shared("doctor-single-recording", write_single_recording) / "labels.csv"
    _, lines = run_doctor(train_model(csv_path, "--copies=0").model_path)
    assert lines["training"].startswith("warn")
    assert "Not scored: 'city', 'coast'" in lines["training"]


def test_request_sender_is_checked_without_a_model(run_doctor, rig, coast, tmp_path):
    send_request(rig, build_raw_message(coast))
    flags = ["--listen", rig.frames_endpoint, "--snapshot", tmp_path / "snapshot.png"]
    exit_code, lines = run_doctor(*flags)
    assert "front" in lines["listen"] and lines["listen"].endswith("256×256 bgr")
    assert exit_code == 1 and lines["snapshot"].startswith("FAIL")
