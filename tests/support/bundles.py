"""Build and install bundles, and run programs, as users do."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = PROJECT_ROOT / "deploy"
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def run_program(*arguments, check=True, env=None, **options):
    """Run a program outside the checkout and without PYTHONPATH. Return its CompletedProcess.

    `env` adds to the environment, and `check` asserts an exit status of 0.
    """
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | (env or {})
    result = subprocess.run(
        [str(argument) for argument in arguments],
        **{"cwd": "/", "capture_output": True, "text": True, "env": env} | options,
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def write_shell_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def compile_c_subscriber(directory, *extra_sources):
    """Return the compiled example's path, or None without a C compiler, libzmq or cJSON."""
    headers = "#include <zmq.h>\n#include <cjson/cJSON.h>\n"
    if (
        not shutil.which("cc")
        or run_program("cc", "-E", "-", input=headers, check=False).returncode
    ):
        return None
    sources = [DEPLOY_DIRECTORY / "examples/subscriber.c", *extra_sources]
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror"]
    run_program("cc", *flags, *sources, "-o", directory / "subscriber", "-lzmq", "-lcjson")
    return directory / "subscriber"


def build_unpacked_bundle(model_path, arch, python, directory):
    """Run deploy/bundle.py, and return the directory into which its archive unpacks."""
    flags = ["--arch", arch, "--python", python, "--out", directory]
    result = run_program(sys.executable, DEPLOY_DIRECTORY / "bundle.py", model_path, *flags)
    return unpack_bundle(Path(result.stdout.strip()))


def unpack_bundle(archive_path):
    """Replace the archive with its contents, and return their directory."""
    assert tarfile.is_tarfile(archive_path)
    run_program("tar", "-xf", archive_path, "-C", archive_path.parent)
    archive_path.unlink()
    return archive_path.with_suffix("")


def install_bundle(bundle, root, python=sys.executable, check=True, env=None):
    """Run the bundle's install.sh under `root`, with no network if this user may unshare it."""
    offline_prefix = ["unshare", "--net", "--map-root-user"]
    if run_program(*offline_prefix, "true", check=False).returncode:
        offline_prefix = []
    command = [*offline_prefix, bundle / "install.sh", "--root", root, "--python", python]
    with tempfile.TemporaryDirectory() as stub_directory:
        write_shell_script(Path(stub_directory, "sync"), "")  # it would flush every test's files
        path = os.pathsep.join([stub_directory, os.environ["PATH"]])
        return run_program(*command, check=check, env={"PATH": path} | (env or {}))


def write_checksums(bundle):
    """Update the SHA256SUMS of an unpacked bundle that a test has changed."""
    run_program("sh", "-c", "sha256sum TARGET *.model wheels/* > SHA256SUMS", cwd=bundle)
