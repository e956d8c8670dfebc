"""Training under a real `mpirun`."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import scenewise
from scenewise_trainer.datasets.synthetic import CLASSES, draw_landscape
from tests.support.synthetic_data import write_flight_video

MPIRUN = Path(sys.executable).with_name("mpirun")
JOB_TIMEOUT_S = 120
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not MPIRUN.exists(), reason="needs the `mpich` extra"),
]

# Few features, because reducing large arrays is slow when ranks outnumber the free cores.
# Hyperparameter tuning stays enabled, since it is distributed too.
RECIPE = """
extends = "texture"
blocks.causality.textures = 4
selector.generations = 3
blocks.energies = { bands = 1, layout = false }
augment.copies = 2
"""
# Runs the command line after some setup code.
PROGRAM = """
import itertools, os, sys
from scenewise.commands.main import main
{setup}
sys.exit(main())
"""
# Setup code that executes a statement on rank 1, at its tenth write to the cache.
FAULT_INJECTION = """
from scenewise_trainer.extraction.cache import DescriptorCache

put, call_numbers = DescriptorCache.put, itertools.count(1)
def put_with_fault(*arguments):
    if next(call_numbers) == 10 and os.environ["PMI_RANK"] == "1":
        {}
    return put(*arguments)
DescriptorCache.put = put_with_fault
"""


def build_train_arguments(dataset, output):
    flags = [f"--method={dataset}/recipe.toml", "--video-rate=10", f"--out={output}"]
    return ["train", str(dataset), *flags]


@contextlib.contextmanager
def start_job(rank_count, dataset, directory, setup=None, model_name="out.model"):
    """Start training with the dataset's recipe.toml. The model and the cache go in `directory`."""
    program = ["-c", PROGRAM.format(setup=setup)] if setup else ["-m", "scenewise"]
    arguments = build_train_arguments(dataset, directory / model_name)
    with subprocess.Popen(
        [MPIRUN, "-n", str(rank_count), sys.executable, *program, *arguments],
        env=os.environ | {"SCENEWISE_CACHE": str(directory / "cache")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)  # the launcher forwards it to the ranks


def run_job(rank_count, dataset, directory, setup=None):
    """Return the exit code and the output of a job."""
    with start_job(rank_count, dataset, directory, setup) as process:
        output = process.communicate(timeout=JOB_TIMEOUT_S)[0]
        return process.returncode, output


@pytest.fixture(scope="module")
def mixed_dataset(build_shared, small_dataset):
    """Images, a video of two work items, and an unreadable file."""

    def write_dataset(directory):
        shutil.copytree(small_dataset, directory, dirs_exist_ok=True)
        write_flight_video(directory / "coast/flight.avi", ("coast",), 3)
        (directory / "city/empty.jpg").touch()
        (directory / "recipe.toml").write_text(RECIPE)

    return build_shared("mpi-dataset", write_dataset)


@pytest.fixture(scope="module")
def two_rank_model(build_shared, mixed_dataset):
    """The model of an uninterrupted job with two ranks and an empty cache."""

    def train(directory):
        exit_code, output = run_job(2, mixed_dataset, directory)
        assert exit_code == 0, output
        assert output.count("out.model") == output.count("empty.jpg") == 1  # only rank 0 prints

    return scenewise.load(build_shared("mpi-model", train) / "out.model")


@pytest.fixture(scope="module")
def three_rank_directory(build_shared, mixed_dataset):
    """Two models from one job of three ranks, since starting a rank takes longer than training.

    out.model is of `mixed_dataset`, and two_items.model of a dataset that leaves one rank idle.
    """

    def train(directory):
        dataset = directory / "two_items"
        for name in ("coast", "forest"):
            (dataset / name).mkdir(parents=True)
            write_flight_video(dataset / name / "flight.avi", (name,), 1)
        (dataset / "recipe.toml").write_text(RECIPE)
        arguments = build_train_arguments(dataset, directory / "two_items.model")
        exit_code, output = run_job(3, mixed_dataset, directory, f"assert main({arguments}) == 0")
        assert exit_code == 0, output

    return build_shared("mpi-three-ranks", train)


def assert_equal_predictions(actual_model, expected_model):
    scenes = [draw_landscape(name, 50) for name in CLASSES]
    # Blends lie between the classes, where scores do not saturate at 0 and 1.
    for pixels in (first // 2 + second // 2 for first, second in product(scenes, scenes)):
        actual, expected = actual_model.classify(pixels), expected_model.classify(pixels)
        assert (actual.label, actual.best) == (expected.label, expected.best)
        assert actual.scores == pytest.approx(expected.scores, abs=1e-5)
        assert actual.novelty == pytest.approx(expected.novelty, abs=1e-4)


def test_one_process_trains_the_same_model_as_two_ranks(
    mixed_dataset, two_rank_model, run_training, empty_cache
):
    result = run_training(mixed_dataset, "--video-rate=10", recipe=RECIPE)
    assert_equal_predictions(result.load_model(), two_rank_model)


def test_three_ranks_train_the_same_model_as_two(three_rank_directory, two_rank_model):
    assert_equal_predictions(scenewise.load(three_rank_directory / "out.model"), two_rank_model)


def test_job_succeeds_with_more_ranks_than_work_items(three_rank_directory):
    model = scenewise.load(three_rank_directory / "two_items.model")
    assert model.classify(draw_landscape("forest", 0)).best == "forest"


def test_exception_on_one_rank_aborts_the_job_with_its_message(mixed_dataset, tmp_path):
    setup = FAULT_INJECTION.format("raise OSError('injected fault')")
    exit_code, output = run_job(2, mixed_dataset, tmp_path, setup)
    assert exit_code != 0
    assert re.search("rank 1 .*injected fault", output)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_dataset_error_is_reported_once(mixed_dataset, tmp_path):
    shutil.copytree(mixed_dataset / "field", tmp_path / "data/field")
    shutil.copy(mixed_dataset / "recipe.toml", tmp_path / "data")
    exit_code, output = run_job(2, tmp_path / "data", tmp_path)
    assert exit_code != 0
    assert output.count("'field'") == 1 and "Traceback" not in output


def test_killed_job_resumes_to_the_same_model_while_another_job_shares_the_cache(
    mixed_dataset, two_rank_model, tmp_path
):
    setup = FAULT_INJECTION.format("os.kill(os.getpid(), 9)")
    exit_code, _ = run_job(2, mixed_dataset, tmp_path, setup)
    assert exit_code != 0 and not (tmp_path / "out.model").exists()
    shard = next((tmp_path / "cache").glob("*.shard"))
    os.truncate(shard, max(0, shard.stat().st_size - 20))  # as if killed during a write
    with start_job(1, mixed_dataset, tmp_path, model_name="other.model") as other_job:
        exit_code, output = run_job(2, mixed_dataset, tmp_path)
        other_job.communicate(timeout=JOB_TIMEOUT_S)
    assert (exit_code, other_job.returncode) == (0, 0), output
    assert scenewise.load(tmp_path / "out.model").id == two_rank_model.id
