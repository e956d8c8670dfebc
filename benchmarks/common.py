"""Shared by the benchmarks: datasets, in-process training, timing and Markdown tables."""

import csv
import os
import platform
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import scenewise
from scenewise.features.extractor import FeatureExtractor
from scenewise.features.plan import FeaturePlan
from scenewise.imaging.frame import Frame
from scenewise.media.file_discovery import find_media
from scenewise.media.images.reader import read_image
from scenewise.media.recording import VideoReader
from scenewise.pipeline.replay import replay_frames
from scenewise_export.model_writer import write_model
from scenewise_trainer.mpi.cluster import join_job
from scenewise_trainer.recipe import load_recipe
from scenewise_trainer.training.options import TrainingOptions
from scenewise_trainer.training.packaging import build_model_file
from scenewise_trainer.training.pipeline import run_training

SCENE_DATASETS = ("scenes8", "overhead", "intel")
DATASETS = (*SCENE_DATASETS, "surface", "roads", "weather", "aerial")
VIDEO_LABELS = {"car_highway.mp4": {"highway"}, "drone_coast.mp4": {"coast", "opencountry"}}
VIDEOS = (*VIDEO_LABELS, "car_standing.mp4")
OUTPUT_DIRECTORY = Path("build/bench")
NO_AUGMENTATION = {"augment": {"copies": 0}}  # changes a model's weights, but not its speed
CLI = (sys.executable, "-m", "scenewise")


class LabelRow(NamedTuple):
    file: Path
    label: str
    group: str


def get_data_path(name):
    """Return the absolute path of `name` under SCENEWISE_DATA."""
    if "SCENEWISE_DATA" not in os.environ:
        raise SystemExit("Set SCENEWISE_DATA to the datasets' directory; see docs/performance.md.")
    return Path(os.environ["SCENEWISE_DATA"], name).resolve()


def find_files(name):
    """Return the images and videos in the directory `name` under SCENEWISE_DATA."""
    return find_media(get_data_path(name))


def find_dataset(name):
    """Return the dataset's labels.csv, which names its groups, or else its directory."""
    csv_path = get_data_path(name) / "labels.csv"
    return csv_path if csv_path.exists() else csv_path.parent


def read_surface_rows():
    """Return a LabelRow for each frame of `surface`. Its group is a location."""
    with find_dataset("surface").open() as file:
        _, *rows = csv.reader(file)
    return [LabelRow(get_data_path("surface") / name, label, group) for name, label, group in rows]


def read_video(name):
    """Yield each Frame of the video `name`."""
    with VideoReader(get_data_path("video") / name) as video:
        yield from (frame for _, frame in video.read_frames())


def link_files(files, directory, class_name=None):
    """Symlink each file into `directory`/CLASS, and return `directory`.

    CLASS is `class_name`, or by default the name of the file's own directory.
    """
    for file in files:
        link = Path(directory, class_name or file.parent.name, file.name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.resolve())
    return Path(directory)


def generate_frames(width, height, count):
    """Return distinct BGR images of scenes8, with sensor noise so that they encode like frames."""
    files, rng = find_files("scenes8"), np.random.default_rng(0)
    noise = rng.normal(0, 2, (height, width, 3)).astype(np.int8)
    images = (read_image(files[i]).pixels for i in rng.choice(len(files), count, replace=False))
    images = (cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC) for image in images)
    return [cv2.add(image, noise, dtype=cv2.CV_8U) for image in images]


def train_model(dataset, method="hybrid", overrides=None, **options):
    """Train as `scenewise train` does, and return the TrainingRun.

    `dataset` is a Path or a dataset's name. `overrides` replace values of the recipe.
    """
    path = find_dataset(dataset) if isinstance(dataset, str) else dataset
    recipe = load_recipe(method, overrides)
    with join_job() as cluster:
        return run_training([path], recipe, TrainingOptions(**options), cluster)


def train_on_rows(rows, method="hybrid", **options):
    """Train on a label CSV that holds the LabelRows `rows`, and return the TrainingRun."""
    with tempfile.TemporaryDirectory() as directory:
        with (csv_path := Path(directory, "labels.csv")).open("w", newline="") as file:
            csv.writer(file).writerows([LabelRow._fields, *rows])
        return train_model(csv_path, method, **options)


def save_model(run, name):
    """Write the model of a TrainingRun to OUTPUT_DIRECTORY, and return its path."""
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    write_model(build_model_file(run, name), path := OUTPUT_DIRECTORY / f"{name}.model")
    return path


def save_and_load(run, name):
    """Return the Model of a TrainingRun, loaded from its file."""
    return scenewise.load(save_model(run, name))


def compute_accuracy(run):
    """Return the cross-validated accuracy of a TrainingRun, in percent."""
    predictions = run.validation.predictions
    return 100 * np.mean([sample.result.best == sample.ground_truth for sample in predictions])


def create_split_classifier(run):
    """Return a function from (split index, BGR image) to the index of that split's top class."""
    extractor = FeatureExtractor(run.recipe, run.networks.graphs)
    plans = [FeaturePlan(extractor, split.fitted_parameters) for split in run.splits]

    def classify(split_index, pixels):
        split, plan = run.splits[split_index], plans[split_index]
        image = extractor.preprocess_frame(Frame(pixels), run.task.view)
        features = plan.compute_features(plan.extract_descriptors(image))
        return split.classes[split.head.compute_logits(features[None]).argmax()]

    return classify


def replay_results(pipeline, preprocessed_frames, frame_rate):
    """Yield, for each frame, every Result that a stream would publish for the model named ""."""
    frames = ((index / frame_rate, frame, None) for index, frame in enumerate(preprocessed_frames))
    for _, decisions in replay_frames(pipeline, frames):
        yield [decision.results[""] for decision in decisions]


def time_call(function, *arguments, **options):
    """Return the seconds that one call of `function` takes."""
    start_s = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_s


def time_command(*command, **options):
    """Return the seconds that a command takes. `options` go to `subprocess.run`."""
    return time_call(subprocess.run, command, check=True, capture_output=True, **options)


def time_interleaved(functions, inputs, turn_length=25, pass_count=3):
    """Return milliseconds, indexed by (function, call). The functions take turns on `inputs`.

    A turn is `turn_length` calls. Each function starts at a different offset in `inputs`, so that
    none finds its input in the CPU cache.
    """
    cv2.setNumThreads(1)
    times_s = [[] for _ in functions]
    for start in range(0, pass_count * len(inputs), turn_length):
        for function_index, function in enumerate(functions):
            offset = start + function_index * len(inputs) // len(functions)
            for index in range(offset, offset + turn_length):
                item = inputs[index % len(inputs)]
                start_s = time.perf_counter()
                function(item)
                times_s[function_index].append(time.perf_counter() - start_s)
    return 1000 * np.array(times_s)


def measure_median_ms(functions, inputs, **options):
    """Return each function's median from `time_interleaved`, which takes `options`."""
    return np.median(time_interleaved(functions, inputs, **options), axis=1)


def format_values(values, format_spec=".1f"):
    """Return each value as text."""
    return [format(value, format_spec) for value in values]


def format_rate(values):
    """Return the mean of booleans or fractions as a percentage, or "-" if there are none."""
    return f"{100 * np.mean(values):.1f}" if len(values) else "-"


def print_table(title, header, rows):
    """Print a Markdown table, with each row as soon as `rows` yields it."""
    print(f"\n### {title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def print_machine():
    """Print the architecture, the core count and the Python version."""
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")


def select_functions(namespace, prefix):
    """Return the functions `prefix` + NAME for the NAMEs on the command line, by default all."""
    names = [name.removeprefix(prefix) for name in namespace if name.startswith(prefix)]
    if unknown_names := set(sys.argv[1:]) - set(names):
        sys.exit(f"Unknown argument {', '.join(unknown_names)}. Choose from: {', '.join(names)}.")
    return [namespace[prefix + name] for name in sys.argv[1:] or names]


def run_sections(namespace):
    """Call `report_SECTION` for each SECTION on the command line, by default for all."""
    print_machine()
    for report in select_functions(namespace, "report_"):
        report()
