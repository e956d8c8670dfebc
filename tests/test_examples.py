"""Run the manual's examples, in a directory that holds the files that they name.

They run as written, except for free loopback ports and the changes of `speed_up_command`. A plain
`scenewise` command that ends by itself runs in this process. An example that names a new file needs
it added to `write_example_files`.
"""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import cv2
import onnx
import pytest

import scenewise
from scenewise import transport
from scenewise.doctor import machine
from scenewise.transport.label_message import LabelMessage
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from scenewise_trainer.distillation import teacher
from tests.support import bags, datasets, grids
from tests.support.cli import run_cli
from tests.support.loopback import STARTUP_TIMEOUT_S, wait_until
from tests.support.manual import PAGES, ROOT, extract_code_blocks, split_commands
from tests.support.networks import build_tiny_network
from tests.support.recipes import QUICK_RECIPE
from tests.support.synthetic_data import write_flight_video

# These need root, hardware, a cluster or a download. The demo and the bundle have their own tests.
UNRUNNABLE_PATTERN = re.compile(
    r"\b(sudo\w*|make|pip|scp|podman|sbatch)\b|ros2|/dev/|://(?!127\.0\.0\.1:)"
)
CLASS_PATTERN = re.compile("|".join(CLASSES))
TUTORIAL = ROOT / "docs/tutorial.md"
# Moves the default endpoints of every child process, or stops the process.
SITECUSTOMIZE = """
try:
    from {module} import FRAMES_ENDPOINT, LABELS_ENDPOINT
    import {module} as module
except ImportError as error:
    raise SystemExit(error)
module.FRAMES_ENDPOINT, module.LABELS_ENDPOINT = {frames!r}, {labels!r}
"""


def replace_endpoints(text, frames_endpoint, labels_endpoint):
    text = re.sub(r"tcp://[\w.*]+:5555", frames_endpoint, text)
    return re.sub(r"tcp://[\w.*]+:5556", labels_endpoint, text)


def list_runnable_commands(block):
    """Return the commands that can run here. `watch` can only if a runtime is among them."""
    commands = [
        command
        for command in split_commands(block)
        if not UNRUNNABLE_PATTERN.search(replace_endpoints(command, "", ""))
    ]
    has_runtime = any("scenewise run" in command for command in commands)
    return [command for command in commands if has_runtime or "scenewise watch" not in command]


def speed_up_command(command, page):
    """Return a quicker `command`, in which its own flags take precedence.

    Only the README trains with the default method, and under mpirun.
    """
    is_readme = page.name == "README.md"
    method = "texture" if "--legend" in command else "quick.toml"  # a grid has its own defaults
    flags_by_subcommand = {
        "train": "--copies 0" if is_readme else f"--copies 0 --method {method}",
        "suggest": "" if "--model" in command else "--method texture",
        "bench": "--seconds 0",
        "doctor": "--no-io",
    }
    for subcommand, flags in flags_by_subcommand.items():
        command = command.replace(f"scenewise {subcommand}", f"scenewise {subcommand} {flags}")
    return re.sub(r"mpirun -n \d+ ", "mpirun -n 2 " if is_readme else "", command)


def parametrize_examples(language, predicate=bool, pages=PAGES):
    """Parametrize a test with each `page` and code `block` for which `predicate(block)` holds."""
    cases = [
        pytest.param(page, block, id=f"{page.stem}-{index}")
        for page in pages
        for index, block in enumerate(extract_code_blocks(page, language))
        if predicate(block)
    ]
    assert cases
    return pytest.mark.parametrize(("page", "block"), cases)


def write_video(path, images, fps, size):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, (size, size))
    for image in images:
        writer.write(cv2.resize(image, (size, size)))
    writer.release()


def write_example_files(directory, model_path, dataset):
    for name in ("scenes.model", "old.model"):
        shutil.copy(model_path, directory / name)
    for name in ("images", "holiday", "patches", "lakes"):
        shutil.copytree(dataset, directory / name)
    (directory / "lakes/coast").rename(directory / "lakes/water")
    held_out = [(name, draw_landscape(name, seed)) for name in CLASSES for seed in (90, 91)]
    datasets.write_class_directories(directory / "held-out", held_out)
    messages = [bags.build_image_message(pixels) for _, pixels in held_out]
    rows = bags.build_camera_rows(messages, "/front/image_raw")
    bags.write_bag_file(directory / "drive.mcap", rows)
    for name in ("stills", "flights", "bin"):
        (directory / name).mkdir()
    for name in ("view.jpg", "photo.jpg", "stills/shore.jpg"):
        cv2.imwrite(str(directory / name), draw_landscape("coast", 1))
    write_flight_video(directory / "flight.mp4", ("coast",))
    shutil.copy(directory / "flight.mp4", directory / "drive.mp4")
    (directory / "flights.csv").write_text("file,label\nflight.mp4,coast\n")
    images = (draw_landscape("forest" if seed < 20 else "coast", seed) for seed in range(26))
    write_video(directory / "flights/0412.mp4", images, fps=0.2, size=64)
    onnx.save(build_tiny_network("float[1, 3, 160, 160] image"), directory / "resnet18.onnx")
    grids.write_mask_dataset(directory, range(6))
    (directory / "bin/rpicam-vid").touch(0o755)
    (directory / "quick.toml").write_text(QUICK_RECIPE)


class ExampleRunner:
    """Runs examples in the working directory, on the endpoints of `rig`."""

    def __init__(self, rig):
        self._rig = rig

    def start_process(self, *program, text):
        """Start `program` with the example's `text` as its last argument."""
        text = replace_endpoints(text, self._rig.frames_endpoint, self._rig.labels_endpoint)
        return self._rig.start_process(*program, text)

    def run_shell_block(self, page, block):
        """Run each command, with the page's first CSV and TOML blocks as files."""
        for language, name in [("csv", "labels.csv"), ("toml", "mine.toml")]:
            Path(name).write_text("".join(extract_code_blocks(page, language)[:1]))
        if "jq " in block and not shutil.which("jq"):
            pytest.skip("needs jq")
        services = []
        for command in list_runnable_commands(block):
            if not re.match(r"scenewise (run|camera|watch)", command):
                self._run_to_completion(speed_up_command(command, page))
                continue
            service = self.start_process("bash", "-c", text=f"exec {command.removesuffix('&')}")
            services.append(service)
            if "watch" in command:
                assert_prints(service, CLASS_PATTERN if "scenewise camera" in block else "waiting")
        assert [service.stderr for service in services if service.popen.poll()] == []

    def _run_to_completion(self, command):
        if re.fullmatch(r"scenewise [\w\s./,=-]+", command):  # no shell syntax and no endpoint
            result = run_cli(*shlex.split(command)[1:])
            assert result.exit_code == 0, result.output
        else:
            assert_succeeds(self.start_process("bash", "-c", text=command))


@pytest.fixture
def runner(build_shared, model_path, small_dataset, rig, tmp_path, monkeypatch):
    """An ExampleRunner, with a copy of the example files as the working directory."""
    files = build_shared(
        "examples", lambda out: write_example_files(out, model_path, small_dataset)
    )
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    endpoints = {"frames": rig.frames_endpoint, "labels": rig.labels_endpoint}
    sitecustomize = SITECUSTOMIZE.format(module=transport.__name__, **endpoints)
    (tmp_path / "bin/sitecustomize.py").write_text(sitecustomize)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{Path(sys.executable).parent}", prepend=os.pathsep)
    # These checks of `doctor` start nine interpreters. tests/deploy runs them.
    monkeypatch.setattr(machine, "LIBRARIES", {})
    monkeypatch.setattr("scenewise_trainer.mpi.check.check_mpi", str)
    # tests/trainer/test_distillation.py runs the real teacher, which is slow and needs a download.
    monkeypatch.setattr(teacher, "TEACHER_METHOD", "texture")
    return ExampleRunner(rig)


def assert_succeeds(process):
    assert process.wait() == 0, process.stdout + process.stderr


def assert_prints(process, pattern):
    def has_printed_or_exited():
        return process.popen.poll() is not None or re.search(pattern, process.stdout)

    wait_until(has_printed_or_exited, STARTUP_TIMEOUT_S)
    assert re.search(pattern, process.stdout), process.stdout + process.stderr


@parametrize_examples("sh", list_runnable_commands, [page for page in PAGES if page != TUTORIAL])
def test_shell_example(page, block, runner):
    runner.run_shell_block(page, block)


def sort_frames_into_classes(suggestion_directory):
    """Label the suggested frames, as the tutorial's reader does. Videos are named by class."""
    for frame_path in list(suggestion_directory.glob("*/*.jpg")):
        class_directory = suggestion_directory / CLASS_PATTERN.match(frame_path.name)[0]
        class_directory.mkdir(exist_ok=True)
        frame_path.rename(class_directory / frame_path.name)


def test_tutorial_steps_run_in_order(runner):
    for first_seed, directory in [(100, "footage"), (200, "new")]:
        Path(directory).mkdir()
        for name in CLASSES:
            images = (draw_landscape(name, first_seed + index) for index in range(8))
            write_video(f"{directory}/{name}.mp4", images, fps=1, size=256)
    for block in extract_code_blocks(TUTORIAL, "sh"):
        runner.run_shell_block(TUTORIAL, block)
        if match := re.search(r"scenewise suggest .*--out (\S+)", block):
            sort_frames_into_classes(Path(match[1]))
    assert scenewise.load("better.model").id != scenewise.load("scenes.model").id


def test_python_examples(runner, rig):
    """They run together beside a runtime, so that the manual's sender feeds its subscribers."""
    rig.start_service("scenes.model")
    rig.connect_reader().receive_matching(STARTUP_TIMEOUT_S)
    programs = [block for page in PAGES for block in extract_code_blocks(page, "python")]
    programs.sort(key=lambda program: "print(" not in program)  # the sender starts last
    processes = [runner.start_process(sys.executable, "-uc", text=program) for program in programs]
    for program, process in zip(programs, processes, strict=True):
        if "print(" in program:
            assert_prints(process, CLASS_PATTERN)
        else:
            assert_succeeds(process)


@parametrize_examples("toml")
def test_toml_example(page, block, runner):
    Path("example.toml").write_text(block)
    if re.search(r"^(extends|\[?blocks)", block, re.M):
        command = "train images --method example.toml --copies 0 --out example.model"
    else:
        command = "doctor scenes.model --config example.toml --no-io"
    result = run_cli(*command.split())
    assert result.exit_code == 0, result.output


@parametrize_examples("json", lambda block: '"version"' in block)
def test_label_message_example_round_trips(page, block):
    message = LabelMessage.from_json(block.encode())
    assert list(json.loads(message.to_json()).items()) == list(json.loads(block).items())
