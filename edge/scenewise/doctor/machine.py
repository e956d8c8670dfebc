"""Checks of the machine. Each imports its libraries when called, because any may be broken."""

import os
import platform
import signal
import subprocess
import sys
from importlib.metadata import distributions, requires
from pathlib import Path

from scenewise.doctor import CheckWarning
from scenewise.errors import ScenewiseError

# Module name -> the distribution that provides it.
LIBRARIES = {
    "numpy": "numpy",
    "numba": "numba",
    "cv2": "opencv-python-headless",
    "av": "av",
    "PIL": "pillow",
    "onnxruntime": "onnxruntime",
    "zmq": "pyzmq",
}
_SIMD_FEATURES = {"x86_64": ("avx2", "fma"), "aarch64": ("neon",)}
_SYSFS_CPU_DIRECTORY = Path("/sys/devices/system/cpu")
_OFFLINE_CORES_REMEDY = (
    "Some releases of ONNX Runtime abort on Arm unless all cores are online. On a Jetson, choose "
    "a power mode with all of them from /etc/nvpmodel.conf, and set it with `sudo nvpmodel -m N`."
)


def check_library(module: str) -> str:
    """Return the version of `module`, a key of LIBRARIES, if it imports and is supported.

    The import runs in a subprocess, because a build for another processor dies from a signal
    instead of raising an exception.
    """
    from packaging.requirements import Requirement

    package = LIBRARIES[module]
    declared = map(Requirement, requires("scenewise") or ())
    # An editable install's metadata may be out of date, and lack the package.
    requirement = next((entry for entry in declared if entry.name == package), Requirement(package))
    remedy = f'Run: pip install --force-reinstall "{requirement}"'
    # Use this process's sys.path, because `python -c` would add the working directory.
    code = f"import sys; sys.path = {sys.path!a}; import {module}; print({module}.__version__)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, errors="replace")
    if process.returncode < 0:
        crash = f"It crashes on import ({signal.strsignal(-process.returncode)})"
        if module == "onnxruntime" and (offline := _format_offline_cores()):
            raise ScenewiseError(f"{crash}. Offline cores: {offline}. {_OFFLINE_CORES_REMEDY}")
        raise ScenewiseError(
            f"{crash}, so this build may not support this processor. Try another version. {remedy}"
        )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise ScenewiseError(f"It cannot be imported ({cause}). {remedy}")
    version = process.stdout.split()[-1]
    if not requirement.specifier.contains(version, prereleases=True):
        raise CheckWarning(f"{version} is outside the tested range. {remedy}")
    if module == "cv2":
        _check_single_opencv_package()
    return version


def _check_single_opencv_package() -> None:
    names = {distribution.metadata["Name"] or "" for distribution in distributions()}
    if len(opencv_names := sorted(name for name in names if name.startswith("opencv-"))) > 1:
        raise CheckWarning(
            f"{' and '.join(opencv_names)} overwrite each other's files. "
            "Uninstall them all, then install one."
        )


def check_cores() -> str:
    """Report the online and offline cores. Offline cores are a warning except on x86.

    It imports no library, because offline cores can crash an import.
    """
    online = f"{os.cpu_count()} online"
    if not (offline := _format_offline_cores()):
        return online
    if platform.machine() == "x86_64":  # usually hyperthreads that were disabled on purpose
        return f"{online}; offline: {offline}"
    raise CheckWarning(f"{online}; offline: {offline}. {_OFFLINE_CORES_REMEDY}")


def _format_offline_cores() -> str:
    """Return the indices of the cores that are present but not online, or "" if there are none.

    The kernel's `offline` list is unsuitable: it also has cores that the board lacks.
    """
    try:
        return ", ".join(map(str, sorted(_read_core_list("present") - _read_core_list("online"))))
    except OSError:  # only Linux has these lists
        return ""


def _read_core_list(state: str) -> set[int]:
    """Return the indices in the sysfs file `state`, which has the form 0,3-5."""
    text = (_SYSFS_CPU_DIRECTORY / state).read_text().strip()
    ranges = (entry.split("-") for entry in text.split(","))
    return {core for bounds in ranges for core in range(int(bounds[0]), int(bounds[-1]) + 1)}


def check_processor() -> str:
    """Report the processor. Warn if it is untested or lacks the SIMD features of the kernels."""
    from llvmlite import binding

    architecture = platform.machine().replace("arm64", "aarch64")
    processor = f"{architecture} {binding.get_host_cpu_name()}"
    if architecture not in _SIMD_FEATURES:
        raise CheckWarning(f"{processor}: untested. Use a 64-bit system on Arm or x86.")
    expected = _SIMD_FEATURES[architecture]
    # NEON is mandatory in aarch64, and LLVM cannot list the features of every Arm system.
    features = binding.get_host_cpu_features() if architecture == "x86_64" else {"neon": True}
    if missing := [name for name in expected if not features.get(name)]:
        raise CheckWarning(
            f"{processor}, without {' and '.join(missing)}, so inference is slower. "
            "In a virtual machine, pass the host's processor type through."
        )
    return f"{processor}, with {' and '.join(expected)}"


def check_compile_cache() -> str:
    """Report where Numba can cache compiled code. Warn if it cannot, or if the JIT is disabled."""
    import numba

    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise CheckWarning("The kernels run uncompiled, far too slowly. Unset NUMBA_DISABLE_JIT.")
    try:
        # Decorating any function makes Numba choose a cache directory, without compiling.
        directory = numba.njit(cache=True)(check_compile_cache).stats.cache_path
    except RuntimeError:
        raise CheckWarning(
            "No cache directory is writable, so the kernels are recompiled at every start. "
            "Set NUMBA_CACHE_DIR to a directory that this user can write to."
        ) from None
    return f"compiled code can be cached, as in {directory}"
