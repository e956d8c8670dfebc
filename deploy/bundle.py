"""Build one archive that installs scenewise and models on a board with no network or compiler."""

import argparse
import hashlib
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from scenewise import ScenewiseError
from scenewise.common.atomic_write import FileType, check_writable, open_atomic
from scenewise.common.model_names import split_model_argument, validate_model_paths
from scenewise.runtime.config import load_config
from scenewise.runtime.loader import load_models

DEPLOY_DIRECTORY = Path(__file__).resolve().parent
# From each accepted spelling of an architecture to the one in wheel tags.
ARCHES = {"aarch64": "aarch64", "arm64": "aarch64", "x86_64": "x86_64", "amd64": "x86_64"}
GLIBC_MINOR = 28  # Debian 10, Ubuntu 20.04 and later
CURRENT_RELEASE = "/opt/scenewise/current"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", metavar="[NAME=]MODEL", help="a model file, or several by name")
    add("--arch", required=True, type=_parse_arch, choices=ARCHES, help="the board's `uname -m`")
    add("--python", required=True, type=_parse_version, metavar="3.N", help="the board's Python")
    add(
        "--config",
        type=Path,
        default=DEPLOY_DIRECTORY / "scenewise.toml",
        metavar="FILE.toml",
        help="the settings for a board that has none yet",
    )
    add("--out", type=Path, default=Path("dist"), metavar="DIR", help="(%(default)s)")
    args = parser.parse_args()
    try:
        model_paths = _parse_model_arguments(args.models)
        print(build_bundle(model_paths, args.config, ARCHES[args.arch], args.python, args.out))
    except (ScenewiseError, OSError) as error:
        sys.exit(f"bundle: {error}")


def _parse_model_arguments(arguments: list[str]) -> dict[str, str]:
    """Return each model's path by its name, which is "" for a single unnamed model."""
    name, path = split_model_argument(arguments[0])
    if len(arguments) == 1 and name and not Path(path).exists():
        arguments = shlex.split(arguments[0])  # `make` passes all the models as one argument
    return validate_model_paths(map(split_model_argument, arguments))


def build_bundle(
    model_paths: dict[str, str], config_path: Path, arch: str, python: str, output_directory: Path
) -> Path:
    """Check the models against the settings, write the archive atomically, and return its path.

    `arch` and `python` are the board's, such as "aarch64" and "3.11".
    """
    # The board's execution provider need not be installed on this machine.
    models = load_models(load_config(config_path, models=model_paths, provider=None))
    ids = [model.id for model in models.values()]
    model_id = ids[0] if len(ids) == 1 else hashlib.sha256(repr(ids).encode()).hexdigest()[:8]
    name = f"scenewise-{version('scenewise')}-{model_id}-{arch}-py{python}"
    output_directory.mkdir(parents=True, exist_ok=True)
    tar_path = output_directory / f"{name}.tar"  # wheels and models are compressed already
    check_writable(tar_path, BUNDLE)
    with tempfile.TemporaryDirectory(dir=output_directory) as temporary_directory:
        staging = Path(temporary_directory, name)
        shutil.copytree(DEPLOY_DIRECTORY / "systemd", staging / "systemd")
        shutil.copyfile(DEPLOY_DIRECTORY / "install.sh", staging / "install.sh")
        _add_models(model_paths, staging)
        shutil.copyfile(config_path, staging / "scenewise.toml")
        (staging / "TARGET").write_text(f"{name} {arch} {python}\n")
        _collect_wheels(staging / "wheels", arch, python)
        _write_checksums(staging)
        with open_atomic(tar_path, BUNDLE) as stream, tarfile.open(fileobj=stream, mode="w") as tar:
            tar.add(staging, name, filter=_set_owner_and_mode)
    return tar_path


def _add_models(model_paths: dict[str, str], directory: Path) -> None:
    """Copy the models into `directory`, and list named ones in its systemd unit.

    The unit is part of the release, so a rollback restores it together with the models.
    """
    for name, path in model_paths.items():
        shutil.copyfile(path, directory / f"{name or 'scenes'}.model")
    if "" not in model_paths:
        (directory / "MODELS").write_text("".join(f"{name}\n" for name in model_paths), "utf-8")
        unit_path = directory / "systemd/scenewise.service"
        arguments = " ".join(f"{name}={CURRENT_RELEASE}/{name}.model" for name in model_paths)
        unit = unit_path.read_text("utf-8").replace(f"{CURRENT_RELEASE}/scenes.model", arguments)
        unit_path.write_text(unit, "utf-8")


def _is_bundle(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:") as archive:
            member_names = {name.partition("/")[2] for name in archive.getnames()}
    except tarfile.TarError:
        return False
    return member_names >= {"TARGET", "SHA256SUMS", "scenewise.toml", "install.sh"}


BUNDLE = FileType("a scenewise bundle", _is_bundle)


def _collect_wheels(directory: Path, arch: str, python: str) -> None:
    """Build the scenewise wheel in `directory`, and download the board's dependencies there."""
    _run_module("uv", "build", "--wheel", "--out-dir", directory, DEPLOY_DIRECTORY.parent)
    (directory / ".gitignore").unlink(missing_ok=True)
    # uv resolves, because pip would evaluate markers such as `python_version` for this machine.
    # pip is included, because Debian and Ubuntu leave it out of their Python.
    requirements = _run_module(
        *("uv", "pip", "compile", DEPLOY_DIRECTORY.parent / "pyproject.toml", "-"),
        *("--extra=mavlink", "--extra=metrics", "--only-binary=:all:"),
        *("--no-header", "--no-annotate", f"--python={sys.executable}"),
        f"--python-version={python}",
        f"--python-platform={arch}-manylinux_2_{GLIBC_MINOR}",
        stdin="pip",
    )
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1))]
    _run_module(
        *("pip", "download", "--no-deps", "--only-binary=:all:", "--dest", directory),
        f"--python-version={python}",
        *(f"--platform={tag}_{arch}" for tag in tags),
        *requirements.split(),
    )


def _run_module(module: str, *arguments: str | Path, stdin: str = "") -> str:
    """Run `python -m module`, and return its standard output."""
    command = [sys.executable, "-m", module, "--quiet", *arguments]
    result = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        raise ScenewiseError(
            f"{module} exited with status {result.returncode}; see its output above. Check the "
            "network, and that the libraries have wheels for the board's Python."
        )
    return result.stdout


def _write_checksums(directory: Path) -> None:
    lines = [
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.relative_to(directory)}\n"
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    ]
    (directory / "SHA256SUMS").write_text("".join(lines))


def _set_owner_and_mode(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    if member.isdir() or member.name.endswith(".sh"):
        member.mode = 0o755
    else:  # the settings may hold a camera's password
        member.mode = 0o600 if member.name.endswith(".toml") else 0o644
    return member


def _parse_arch(arch: str) -> str:
    return arch.lower().replace("-", "_")


def _parse_version(text: str) -> str:
    """Return "3.N" from a Python version "3.N" or "3.N.M"."""
    if not (match := re.fullmatch(r"(3\.[1-9][0-9])(\.[0-9]+)?", text)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not Python 3.10 or later. Give what `python3 -V` prints on the board."
        )
    return match[1]


if __name__ == "__main__":
    main()
