"""What the trainer detects without flags: near-duplicates, the view and harmful augmentations.

python -m benchmarks.grouping [tasks] [near_duplicates]
"""

import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np

from benchmarks import common
from scenewise_trainer.training import label_task
from tests.support import datasets, freezes


def sample_images(name, count=None):
    """Return `count` BGR images of the directory `name`, by default all, in a random order."""
    files = common.find_files(name)
    indices = np.random.default_rng(1).permutation(len(files))[:count]
    return [cv2.imread(str(files[index])) for index in indices]


def train_on_images(labelled_images):
    """Return the TrainingRun for (label, image) pairs, written as class directories."""
    with tempfile.TemporaryDirectory() as name:
        return common.train_model(datasets.write_class_directories(Path(name), labelled_images))


def format_accuracy(run):
    return f"{common.compute_accuracy(run):.1f}" if run.validation.predictions else "not scored"


def report_tasks():
    """Print the accuracy on tasks that a flip or a central crop would make impossible."""
    centers, rows = iter(sample_images("roads", 200)), []
    tasks = {
        "Streets that lean left, and their mirror images": datasets.label_by_mirroring(
            cv2.warpAffine(image, np.array([[1, 0.3, -38], [0, 1, 0]]), (256, 256), borderMode=2)
            for image in sample_images("scenes8/street")
        ),
        "Wide frames that differ only outside the central square": [
            (label, datasets.add_side_panels(next(centers), image))
            for label in ("coast", "forest")
            for image in sample_images(f"scenes8/{label}", 100)
        ],
    }
    for name, labelled_images in tasks.items():
        run = train_on_images(labelled_images)
        final_kinds = run.splits[-1].recipe.augment.kinds
        disabled_kinds = [kind for kind in run.recipe.augment.kinds if kind not in final_kinds]
        rows.append([name, format_accuracy(run), ", ".join(disabled_kinds) or "none"])
    header = ["Classes", "Accuracy, %", "Augmentations disabled"]
    common.print_table("Tasks that the defaults must suit", header, rows)


def report_near_duplicates():
    """Print the cross-validated accuracy without and with the grouping of near-duplicates."""
    rng, rows = np.random.default_rng(1), []
    surface = [(row.label, cv2.imread(str(row.file))) for row in common.read_surface_rows()]
    trainers = {"`surface` with shuffled names and no CSV": partial(train_on_images, surface)}
    videos = [freezes.read_bgr_frames(path, 480)[::8] for path in common.find_files("video")]
    bursts = [datasets.simulate_burst(image, 6, rng) for image in sample_images("intel", 60)]
    survey_lines = map(datasets.crop_survey_line, sample_images("land-masks/pictures"))
    segments = [video[start : start + 3] for video in videos for start in range(0, len(video), 3)]
    for name, groups in {
        "60 bursts of 6, under 3 arbitrary labels": bursts,
        "72 survey lines of 4, overlapping by 70%, likewise": survey_lines,
        "Stills of 3 videos, in segments of 3, likewise": segments,
    }.items():
        trainers[name] = partial(train_on_images, list(datasets.assign_arbitrary_labels(groups)))
    for name in ("scenes8", "overhead", "intel", "roads", "weather", "aerial"):
        trainers[f"`{name}`"] = partial(common.train_model, name)
    for name, train in trainers.items():
        with patch.object(label_task, "merge_near_duplicate_groups", lambda data, _: data.groups):
            ungrouped_accuracy = format_accuracy(train())
        run = train()
        counts = len(run.samples), len(set(run.samples.groups))
        rows.append([name, *counts, ungrouped_accuracy, format_accuracy(run)])
    header = ["Dataset", "Images", "Groups", "Ungrouped, %", "Grouped, %"]
    common.print_table("Near-duplicates", header, rows)


if __name__ == "__main__":
    common.run_sections(globals())
