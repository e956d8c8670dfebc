"""How often `ok` is wrong with little training data, and behind a covered or sideways camera.

python -m benchmarks.evidence [few_locations] [daylight] [clips] [covers] [cells]

The rate of wrong `ok` labels is a fraction of all frames.
"""

import os
from collections import Counter

import numpy as np

from benchmarks import common, grids
from benchmarks.common import format_rate, print_table
from scenewise.common.formatting import format_percent
from scenewise.inference.model import Model
from scenewise.media.images.reader import read_image
from scenewise_trainer.datasets.pixels import resize_to_square_bgr
from scenewise_trainer.evaluation.cells import summarize_grid_predictions
from scenewise_trainer.training.packaging import build_model_file
from tests.support import covers
from tests.support.folds import load_fold_models

SEED = 2027  # the settings were chosen with other seeds
METHOD = os.environ.get("METHOD") or "hybrid"
DRAW_COUNT = 8
MIN_CLASS_FRAME_COUNT = 5  # that training accepts
COVERED_FRAME_COUNT = 300


def build_model(run):
    """Return the Model of a TrainingRun."""
    return Model(build_model_file(run, METHOD))


def score_rows(model, rows):
    """Return the fraction of the LabelRows that get a label, and that get a wrong one."""
    labels = [model.classify(read_image(row.file).pixels).label for row in rows]
    is_wrong = [label not in (None, row.label) for label, row in zip(labels, rows, strict=True)]
    return np.mean([label is not None for label in labels]), np.mean(is_wrong)


def report_few_locations():
    """Train on every second frame of a few locations. Score the others, and unseen locations."""
    label_rows, rng, rows = common.read_surface_rows(), np.random.default_rng(SEED), []
    sizes = Counter((row.label, row.group) for row in label_rows)
    for location_count in (1, 2, 3):
        scores, min_size = [], 2 * MIN_CLASS_FRAME_COUNT / location_count
        for _ in range(DRAW_COUNT):
            drawn = set()
            for label in sorted({label for label, _ in sizes}):
                keys = [key for key, size in sizes.items() if key[0] == label and size >= min_size]
                drawn |= {keys[index] for index in rng.permutation(len(keys))[:location_count]}
            route = [row for key in sorted(drawn) for row in label_rows if row[1:] == key]
            unseen = [row for row in label_rows if row.group not in {group for _, group in drawn}]
            model = build_model(common.train_on_rows(route[::2], METHOD))
            scores.append([*score_rows(model, unseen), *score_rows(model, route[1::2])])
        coverage, wrong, route_coverage, route_wrong = np.transpose(scores)
        columns = coverage, wrong, [wrong.max()], route_coverage, [route_coverage.min()]
        rows.append([location_count, *map(format_rate, (*columns, route_wrong))])
    header = ["Locations per class", "Unseen locations: coverage", "Wrong `ok`, mean", "Worst"]
    header += ["Training locations: coverage, mean", "Worst", "Wrong `ok`"]
    print_table(f"`surface` from few locations, over {DRAW_COUNT} draws each, %", header, rows)


def report_daylight():
    """Print what a `daylight` model outputs for daytime images from other cameras."""
    model, rows = build_model(common.train_model("daylight", METHOD)), []
    for name in ("weather", "aerial", "overhead", "leaves"):
        results = [model.classify(read_image(file).pixels) for file in common.find_files(name)]
        columns = [[result.status == status for result in results] for status in ("ok", "blind")]
        columns.append([result.label in ("night", "dusk") for result in results])
        rows.append([name, *map(format_rate, columns)])
    header = ["Dataset", "`ok`", "`blind`", "`night` or `dusk`"]
    print_table("A `daylight` model on other daytime datasets, %", header, rows)


def report_clips():
    """Print leave-one-clip-out cross-validation on `daylight`."""
    files, scores = common.find_files("daylight"), {}
    samples = [common.LabelRow(file, file.parent.parent.name, file.parent.name) for file in files]
    for label, clip in sorted({(row.label, row.group) for row in samples}):
        run = common.train_on_rows([row for row in samples if row.group != clip], METHOD)
        held_out = [row for row in samples if row.group == clip]
        scores[f"{label}/{clip}"] = score_rows(build_model(run), held_out)
    scores["mean"] = np.mean(list(scores.values()), axis=0)
    rows = [[name, *(format_rate([rate]) for rate in rates)] for name, rates in scores.items()]
    print_table("`daylight`, leaving one clip out, %", ["Clip", "Coverage", "Wrong `ok`"], rows)


def sample_held_out(run):
    """Yield a sample's index, the model that held it out, and its pixels in that model's view."""
    models, rng = load_fold_models(run), np.random.default_rng(SEED)
    for index in rng.permutation(len(run.samples))[:COVERED_FRAME_COUNT]:
        frame, is_cropped = read_image(run.samples.files[index]), run.recipe.max_aspect == 1
        pixels = resize_to_square_bgr(frame, run.task.view, 256, 1) if is_cropped else frame.pixels
        yield index, models[run.folds.sample_folds[index]], pixels


def report_covers():
    """Print how often held-out images get a wrong label under each image fault."""
    rng, rows = np.random.default_rng(SEED), []
    for name in common.DATASETS:
        run, is_wrong, is_blind = common.train_model(name, METHOD), [], []
        for index, model, pixels in sample_held_out(run):
            ground_truth = run.samples.classes[run.samples.labels[index]]
            results = [model.classify(fault(pixels, rng)[0]) for fault in covers.FAULTS]
            is_wrong.append([result.label not in (None, ground_truth) for result in results])
            is_blind += [result.status == "blind" for result in results[:-1]]  # not the roll
        clean = run.validation.predictions
        is_ok = np.array([sample.result.status == "ok" for sample in clean])
        is_correct = np.array([sample.result.label == sample.ground_truth for sample in clean])
        columns = is_ok, is_correct[is_ok], *np.transpose(is_wrong), is_blind
        rows.append([name, *map(format_rate, columns)])
    header = ["Dataset", "Clean: coverage", "Precision"]
    header += [*(f"Wrong `ok`: {fault.__name__}" for fault in covers.FAULTS), "Covered: `blind`"]
    print_table("Held-out images, clean and with an image fault, %", header, rows)


def report_cells():
    """Print how often a grid labels occluded cells, and its precision on clean images."""
    rng, rows, class_rows = np.random.default_rng(SEED), [], []
    for name in grids.DATASETS:
        run = grids.train_grid(name, METHOD)
        has_label_by_fault = {fault: [] for fault in (*covers.FAULTS, covers.add_splash)}
        for _, model, pixels in sample_held_out(run):
            for fault, cells in has_label_by_fault.items():
                faulty_pixels, occlusion_mask = fault(pixels, rng)
                labels = np.array(model.classify(faulty_pixels).grid["label"], object)
                is_hidden = covers.find_hidden_cells(occlusion_mask, labels.shape)
                cells += labels.astype(bool)[is_hidden | (fault is covers.roll_sideways)].tolist()
        rows.append([name, *map(format_rate, has_label_by_fault.values())])
        summary = summarize_grid_predictions(run.validation.predictions, run.samples.classes)
        overall = {"ok_count": "", "ok_precision": summary["answered_accuracy"], **summary}
        for label, metrics in (summary["classes"] | {"all": overall}).items():
            rates = metrics["ok_precision"], metrics["answered"]
            class_rows.append([name, label, metrics["ok_count"], *map(format_percent, rates)])
    header = ["Dataset", *(fault.__name__ for fault in has_label_by_fault)]
    print_table("Occluded or sideways cells that get a label, %", header, rows)
    header = ["Dataset", "Class", "Cells with that label", "Precision", "Coverage"]
    print_table("Held-out cells by class", header, class_rows)


if __name__ == "__main__":
    common.run_sections(globals())
