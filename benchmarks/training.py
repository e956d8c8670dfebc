"""How `scenewise train` scales, timed as a whole command.

python -m benchmarks.training [ranks] [again] [classes] [tenfold] [video] [peer]

Each `measure_` function takes an empty directory, and yields table rows.
"""

import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cv2

from benchmarks import common
from benchmarks.evaluation import partition_scenes
from benchmarks.peer_folds import PeerFolds
from scenewise.media.file_discovery import find_media
from scenewise.media.images.reader import read_image
from scenewise_trainer.mpi.cluster import join_job

# A line of `time_stage`. That of a serial stage has a suffix, and does not match.
PARALLEL_STAGE_PATTERN = re.compile(r"^(\w.*?) +([\d.]+) s$", re.MULTILINE)
TRIAL_COUNT = 3


class TrainingCost(NamedTuple):
    elapsed_s: float
    serial_s: float  # in the serial stages, and in start-up and shutdown
    peak_gb: float  # of the largest rank


def time_training(dataset, rank_count, cache_directory=None):
    """Run `scenewise train` under MPI, by default with an empty cache. Return its TrainingCost."""
    with tempfile.TemporaryDirectory() as directory:
        command = ["mpirun", "-n", str(rank_count), "scenewise", "train", dataset]
        command += ["--out", f"{directory}/trained.model"]
        environment = os.environ | {"SCENEWISE_CACHE": str(cache_directory or directory)}
        options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        start_s, job = time.perf_counter(), subprocess.Popen(command, **options)
        log = job.stdout.read().decode()
        _, status, usage = os.wait4(job.pid, 0)
        elapsed_s = time.perf_counter() - start_s
    if status:
        raise SystemExit(log)
    parallel_s = sum(map(float, dict(PARALLEL_STAGE_PATTERN.findall(log)).values()))
    return TrainingCost(elapsed_s, elapsed_s - parallel_s, usage.ru_maxrss / 1e6)


@cache
def time_cold_training(rank_count):
    """Return the median seconds to train on scenes8 from an empty cache."""
    dataset = common.get_data_path("scenes8")
    return median(time_training(dataset, rank_count).elapsed_s for _ in range(TRIAL_COUNT))


def time_retraining(dataset, cold_s, directory):
    """Return a cell with the time to train on `dataset` once 99% of it is in the cache."""
    files, cache_directory = find_media(dataset), directory / "cache"
    subset = common.link_files(set(files) - set(files[::100]), directory / "subset")
    time_training(subset, 2, cache_directory)
    elapsed_s = time_training(dataset, 2, cache_directory).elapsed_s
    return f"{elapsed_s:.1f} s, {cold_s / elapsed_s:.1f}× faster"


def measure_ranks(directory):
    """Compare two ranks with two concurrent half-size jobs, which give this machine's limit."""
    files = common.find_files("scenes8")
    halves = [common.link_files(files[start::2], directory / str(start)) for start in range(2)]
    with ThreadPoolExecutor(2) as pool:
        trials = (pool.map(time_training, halves, (1, 1)) for _ in range(TRIAL_COUNT))
        halves_s = median(max(cost.elapsed_s for cost in costs) for costs in trials)
    one_s, two_s = time_cold_training(1), time_cold_training(2)
    yield "scenes8, cold cache, median of three: 1 rank; 2 ranks", f"{one_s:.1f} s; {two_s:.1f} s"
    speedups = f"{one_s / two_s:.2f}×; {one_s / halves_s:.2f}×"
    yield "Speed-up of 2 ranks; of two independent half-jobs", speedups


def measure_again(directory):
    cell = time_retraining(common.get_data_path("scenes8"), time_cold_training(2), directory)
    yield "Again after adding 1% more images, 2 ranks", cell


def measure_classes(directory):
    cost = time_training(partition_scenes(directory, 100), 2)
    yield "scenes8 split into 100 classes, 2 ranks", f"{cost.elapsed_s:.1f} s"


def measure_tenfold(directory):
    """Train on ten crops of each image, and project to more ranks with Amdahl's law."""
    dataset = directory / "crops"
    for file in common.find_files("scenes8"):
        (class_directory := dataset / file.parent.name).mkdir(parents=True, exist_ok=True)
        pixels = read_image(file).pixels
        for offset in range(10):
            cv2.imwrite(f"{class_directory}/{offset}-{file.name}", pixels[offset:, offset:])
    elapsed_s, serial_s, peak_gb = time_training(dataset, 2)
    parallel_s, ratio = 2 * (elapsed_s - serial_s), elapsed_s / time_cold_training(2)
    cell = f"{elapsed_s:.0f} s, {ratio:.1f}× the time; {peak_gb:.2f} GB a rank"
    yield "Ten times scenes8, 2 ranks", cell
    yield "Again after adding 1% more to that", time_retraining(dataset, elapsed_s, directory)
    cell = f"{serial_s:.1f} s, {serial_s / (serial_s + parallel_s):.1%} of one rank's time"
    yield "Its serial part, with start-up", cell
    for rank_count in (19, 64):
        speedup = (serial_s + parallel_s) / (serial_s + parallel_s / rank_count)
        yield f"Projected from that to {rank_count} ranks", f"{speedup:.0f}×"


def measure_video(directory, durations_min=(5, 60)):
    """Train on a looped video, whose halves are the two classes."""
    source = common.get_data_path("video/drone_coast.mp4")
    loop = ["ffmpeg", "-y", "-v", "error", "-stream_loop", "-1", "-i", source, "-an", "-c", "copy"]
    for minutes in durations_min:
        subprocess.run([*loop, "-t", str(60 * minutes), directory / "flight.mp4"], check=True)
        segments = f"flight.mp4,a,,{30 * minutes}\nflight.mp4,b,{30 * minutes},\n"
        (csv_path := directory / "labels.csv").write_text(f"file,label,start,end\n{segments}")
        before_s = os.times().children_user
        elapsed_s, _, peak_gb = time_training(csv_path, 2)
        load = (os.times().children_user - before_s) / (2 * elapsed_s)
        cell = f"{elapsed_s:.0f} s; {peak_gb:.2f} GB a rank; {load:.0%} busy in user code"
        yield f"{minutes} minutes of 720p video, 2 ranks", cell


def measure_peer(_directory):
    """Time the peer's decoding, augmentation and features, five folds and the final model."""
    run = common.train_model("scenes8", "texture", common.NO_AUGMENTATION)  # for its folds
    with join_job():  # one thread, as a rank has
        elapsed_s = common.time_call(lambda: PeerFolds(run, is_augmented=True).fit())
    cell = f"{elapsed_s:.1f} s, {elapsed_s / time_cold_training(1):.1f}× one rank's time"
    yield "The peer on as many augmented samples, with validation", cell


def generate_rows(functions):
    """Yield the rows of each `measure_` function."""
    for measure in functions:
        with tempfile.TemporaryDirectory() as directory:
            yield from measure(Path(directory))


if __name__ == "__main__":
    common.print_machine()
    rows = generate_rows(common.select_functions(globals(), "measure_"))
    common.print_table("Training with default settings", ["What", "Measured"], rows)
