"""Real installations that are used outside the checkout, and the installer's checks of a bundle."""

import json
import os
import platform
import re
import shlex
import shutil
import socket
import sys
import zipfile
from pathlib import Path

import pytest

from deploy import bundle as bundle_script
from scenewise.model_format.archive import ModelFile
from tests.support.bundles import (
    DEPLOY_DIRECTORY,
    PROJECT_ROOT,
    PYTHON_VERSION,
    build_unpacked_bundle,
    install_bundle,
    run_program,
    unpack_bundle,
    write_checksums,
)
from tests.support.loopback import STARTUP_TIMEOUT_S, build_raw_message

pytestmark = pytest.mark.slow

TRAINING_LIBRARIES = ("sklearn", "scipy", "mpi4py", "statsmodels", "onnx")
# Replaces pip. It installs a `scenewise` command that runs the code under test, with its compiled
# kernels, and without the slow checks of the libraries and of MPI.
PIP_STUB = f'''
import pathlib, sys
command = pathlib.Path(sys.executable).with_name("scenewise")
command.write_text("""#!/bin/sh
unset NUMBA_CACHE_DIR
PATH=/none PYTHONPATH="{os.environ.get("PYTHONPATH", "")}" exec "{sys.executable}" -c "
from scenewise.__main__ import main
from scenewise.doctor import machine
machine.LIBRARIES.clear()
raise SystemExit(main())" "$@"
""")
command.chmod(0o755)
'''


def get_model_checks(doctor_output):
    """Return the verdict and the text of each of `doctor`'s lines about the models."""
    return re.findall(r"^(\w+) +model +(.*)", doctor_output, re.M)


@pytest.fixture
def check_base_install(rig, coast_image, coast_path):
    """A function that checks that an environment without the trainer classifies and streams."""

    def check_base_install(environment, model_path, run_command, env):
        code = f"""
import importlib.util, scenewise
print(scenewise.__file__)
assert not [name for name in {TRAINING_LIBRARIES} if importlib.util.find_spec(name)]"""
        package_path = Path(run_program(environment / "bin/python", "-c", code).stdout.strip())
        assert package_path.resolve().is_relative_to(environment.resolve())

        command = environment / "bin/scenewise"
        result = run_program(command, "classify", model_path, coast_path, "--json", env=env)
        assert json.loads(result.stdout)["label"] == "coast"
        assert "[train]" in run_program(command, "train", "--help", check=False, env=env).stderr

        rig.start_process(*run_command, env=env, cwd="/")
        sender, reader = rig.connect_peers()
        sender.send(build_raw_message(coast_image))
        assert reader.receive_matching(frame=0)["label"] == "coast"

    return check_base_install


@pytest.mark.timeout(600)  # it downloads, installs and compiles everything
def test_bundle_installs_offline_and_runs_as_its_unit_specifies(
    model_path, tmp_path, rig, check_base_install
):
    bundle = build_unpacked_bundle(
        model_path, platform.machine(), PYTHON_VERSION, tmp_path / "a bundle"
    )
    # Every kernel is compiled here. NUMBA_OPT=0 would be quicker still, but prevents caching.
    quick_compile = {"NUMBA_OPT": "1", "NUMBA_LOOP_VECTORIZE": "0"}
    output = install_bundle(bundle, tmp_path, env=quick_compile).stdout
    assert [verdict for verdict, _ in get_model_checks(output)] == ["ok"]
    settings_path = tmp_path / "etc/scenewise/scenewise.toml"
    assert settings_path.read_text() == (DEPLOY_DIRECTORY / "scenewise.toml").read_text()
    settings_path.write_text(f'frames = "{rig.frames_endpoint}"\nlabels = "{rig.labels_endpoint}"')

    unit = (bundle / "systemd/scenewise.service").read_text()
    for prefix in ("/opt/", "/etc/"):
        unit = unit.replace(prefix, f"{tmp_path}{prefix}")
    notify_socket = rig.close_on_exit(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    notify_socket.bind(notify_path := str(tmp_path / "notify"))
    notify_socket.settimeout(STARTUP_TIMEOUT_S)
    env = dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.M), NOTIFY_SOCKET=notify_path)
    assert "NUMBA_CACHE_DIR" in env
    release = tmp_path / "opt/scenewise/current"
    compiled_kernels = sorted((release / "cache").rglob("*.nbc"))

    run_command = shlex.split(re.search(r"^ExecStart=(.*)", unit, re.M)[1])
    check_base_install(release, release / "scenes.model", run_command, env)
    assert notify_socket.recv(100) == b"READY=1"
    assert compiled_kernels and sorted((release / "cache").rglob("*.nbc")) == compiled_kernels
    bench_arguments = ["bench", release / "scenes.model", "--seconds=0", "--json"]
    result = run_program(tmp_path / "usr/local/bin/scenewise", *bench_arguments, env=env)
    assert json.loads(result.stdout)["frames"] > 0
    for large_directory in (tmp_path / "opt", bundle):
        shutil.rmtree(large_directory)


def copy_compiled_kernels(installed_package):
    """Compiling takes half a minute, and the bundle's test covers it on a base installation."""
    source_package = PROJECT_ROOT / "edge/scenewise"
    for path in installed_package.rglob("*.py"):
        # Older releases of Numba compare modification times.
        shutil.copystat(source_package / path.relative_to(installed_package), path)
    for path in source_package.rglob("*.nb[ci]"):
        destination = installed_package / path.relative_to(source_package)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination)


@pytest.mark.usefixtures("model")  # loading it compiles the kernels that are copied
def test_base_install_from_git_url(model_path, tmp_path, rig, check_base_install):
    repository, environment = tmp_path / "scenewise.git", tmp_path / "environment"
    run_program("git", "init", "--bare", repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    git += ["-c", "commit.gpgsign=false", f"--git-dir={repository}", f"--work-tree={PROJECT_ROOT}"]
    run_program(*git, "add", "--all", cwd=PROJECT_ROOT)  # includes uncommitted changes
    run_program(*git, "commit", "--message", "Snapshot", cwd=PROJECT_ROOT)
    uv = [sys.executable, "-m", "uv"]
    run_program(*uv, "venv", "--python", sys.executable, environment)
    run_program(*uv, "pip", "install", "--python", environment, f"git+{repository.as_uri()}")
    copy_compiled_kernels(next(environment.glob("lib/*/site-packages/scenewise")))

    run_command = [environment / "bin/scenewise", "run", model_path]
    run_command += ["--frames", rig.frames_endpoint, "--labels", rig.labels_endpoint]
    check_base_install(environment, model_path, run_command, {})
    shutil.rmtree(environment)


@pytest.fixture
def build_stub_bundle(tmp_path, monkeypatch):
    """A function that builds and unpacks a bundle of its MODEL argument, with only PIP_STUB."""

    def write_stub_wheel(directory, arch, python):
        directory.mkdir()
        with zipfile.ZipFile(directory / "pip-0-py3-none-any.whl", "w") as wheel:
            wheel.writestr("pip/__main__.py", PIP_STUB)

    monkeypatch.setattr(bundle_script, "_collect_wheels", write_stub_wheel)

    def build_stub_bundle(model_argument):
        flags = [f"--arch={platform.machine()}", f"--python={PYTHON_VERSION}"]
        flags += [f"--out={tmp_path}/stub bundle"]
        monkeypatch.setattr(sys, "argv", ["bundle.py", str(model_argument), *flags])
        bundle_script.main()
        return unpack_bundle(*tmp_path.glob("stub bundle/*.tar"))

    return build_stub_bundle


@pytest.fixture
def stub_bundle(build_stub_bundle, model_path):
    return build_stub_bundle(model_path)


def test_upgrade_keeps_settings_and_switches_only_after_self_test(stub_bundle, tmp_path):
    root = tmp_path / "the board"
    prefix, settings_path = root / "opt/scenewise", root / "etc/scenewise/scenewise.toml"
    (prefix / "releases/left-by-a-power-loss").mkdir(parents=True)
    (first_release := prefix / "releases/running").mkdir()
    (prefix / "current").symlink_to("releases/running")
    settings_path.parent.mkdir(parents=True)
    settings_path.write_text(settings := "timeout = 0.5\n")

    assert f"Kept the settings in {settings_path}" in install_bundle(stub_bundle, root).stdout
    second_release = (prefix / "current").resolve()
    assert (prefix / "previous").resolve() == first_release != second_release

    model_file = ModelFile.read(stub_bundle / "scenes.model")
    model_file.arrays["probe_outputs"] = model_file.arrays["probe_outputs"] + 1
    (stub_bundle / "scenes.model").write_bytes(model_file.to_bytes())
    write_checksums(stub_bundle)
    result = install_bundle(stub_bundle, root, check=False)
    ((verdict, text),) = get_model_checks(result.stdout)
    assert (result.returncode, verdict) == (1, "FAIL") and "self-test" in text
    assert (prefix / "current").resolve() == second_release
    assert set((prefix / "releases").iterdir()) == {first_release, second_release}
    assert settings_path.read_text() == settings


def test_named_models_are_checked_and_listed_in_the_unit(
    build_stub_bundle, model, model_path, tmp_path
):
    bundle = build_stub_bundle(f"surface={model_path} météo='{model_path}'")  # as `make` passes it
    ((verdict, text),) = get_model_checks(install_bundle(bundle, tmp_path).stdout)
    assert verdict == "ok" and text.count(model.id) == 2
    unit = (tmp_path / "opt/scenewise/current/systemd/scenewise.service").read_text("utf-8")
    models = re.findall(r" (\w+)=/(opt/\S+\.model)", unit)
    assert [name for name, path in models if (tmp_path / path).is_file()] == ["surface", "météo"]


def test_corrupted_bundle_is_rejected(stub_bundle, tmp_path):
    (stub_bundle / "scenes.model").write_bytes(b"")
    result = install_bundle(stub_bundle, tmp_path / "root", check=False)
    assert result.returncode == 1 and "SHA256SUMS" in result.stderr
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize("target", [f"riscv64 {PYTHON_VERSION}", f"{platform.machine()} 3.99"])
def test_bundle_for_another_board_is_rejected(stub_bundle, tmp_path, target):
    (stub_bundle / "TARGET").write_text(f"scenewise {target}\n")
    write_checksums(stub_bundle)
    result = install_bundle(stub_bundle, tmp_path / "root", check=False)
    assert result.returncode == 1 and f"{platform.machine()} {PYTHON_VERSION}" in result.stderr
    assert not (tmp_path / "root").exists()


def test_settings_that_name_an_unknown_class_are_not_bundled(model_path, tmp_path, monkeypatch):
    (settings_path := tmp_path / "a.toml").write_text("[thresholds]\ncaost = 0.9\n")
    flags = ["--arch=x86-64", "--python=3.11.2", f"--config={settings_path}"]
    monkeypatch.setattr(
        sys, "argv", ["bundle.py", str(model_path), *flags, f"--out={tmp_path}/out"]
    )
    with pytest.raises(SystemExit, match=r"caost.*'coast'"):
        bundle_script.main()
    assert not (tmp_path / "out").exists()
