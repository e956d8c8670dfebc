"""Grid models beside a linear classifier on the peer's last feature map.

python -m benchmarks.grids [accuracy] [speed] [scaling]
"""

import csv
import os
import resource
import tempfile
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import onnx
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import jaccard_score

from benchmarks import common, speed
from benchmarks.peer import MEAN, SCALE
from scenewise.backends.onnx_session import OnnxSession
from scenewise.media.images.reader import read_image
from scenewise_export.heads.grid import CellFeatureLayout, FeatureMap
from scenewise_trainer.datasets.folds import FOLD_COUNT
from scenewise_trainer.evaluation.cells import summarize_grid_predictions
from scenewise_trainer.grid.setup import DEFAULT_GRID_SHAPE

DATASETS = ("street-masks", "land-masks")
METHODS = ("texture", "hybrid", "accurate")
PEER_CHANNEL_COUNT = 576


@cache
def train_grid(name, method):
    """Return the TrainingRun of a grid of the default shape, on the mask dataset `name`."""
    directory = common.get_data_path(name)
    return common.train_model(directory / "pairs.csv", method, legend=directory / "legend.csv")


def extract_peer_features(files):
    """Yield the peer's last feature map for each image, resampled to (cell, channel)."""
    model = onnx.load(os.environ["SCENEWISE_PEER"])
    pools = [n for n in model.graph.node if n.op_type in ("GlobalAveragePool", "ReduceMean")]
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=pools[-1].input[0]))
    network = OnnxSession(model.SerializeToString())
    feature_map = FeatureMap(0, 0, PEER_CHANNEL_COUNT, (7, 7), 1)
    layout = CellFeatureLayout(DEFAULT_GRID_SHAPE, (feature_map,))
    for file in files:
        planes = cv2.resize(read_image(file).pixels, (224, 224)).transpose(2, 0, 1)[::-1]
        output = network(((planes - MEAN) * SCALE)[None]).ravel()
        yield layout.compute_cell_features([output])[:, :PEER_CHANNEL_COUNT]


def cross_validate_peer(run):
    """Return the peer's accuracy and mean IoU, with the folds, cells and classifier of `run`."""
    cell_labels = run.task.cell_labels.reshape(len(run.samples), -1)
    is_scored = cell_labels >= 0
    features = np.array(list(extract_peer_features(run.samples.files)))[is_scored]
    folds = np.broadcast_to(run.folds.sample_folds[:, None], is_scored.shape)[is_scored]
    labels, predictions = cell_labels[is_scored], np.empty_like(folds)
    for is_test in (folds == fold for fold in range(FOLD_COUNT)):
        scaled = features / features[~is_test].std(axis=0)
        lda = LinearDiscriminantAnalysis("lsqr", 0.05).fit(scaled[~is_test], labels[~is_test])
        predictions[is_test] = lda.predict(scaled[is_test])
    return np.mean(predictions == labels), jaccard_score(labels, predictions, average="macro")


def report_accuracy():
    """Print the per-cell metrics of each method and of the peer."""
    rows = []
    for name in DATASETS:
        peer_accuracy, peer_iou = cross_validate_peer(train_grid(name, "hybrid"))
        peer_cells = common.format_values([100 * peer_accuracy, 100 * peer_iou])
        rows.append([name, "peer", *peer_cells, "1.00", "", ""])
        for method in METHODS:
            run = train_grid(name, method)
            metrics = summarize_grid_predictions(run.validation.predictions, run.samples.classes)
            keys = "accuracy", "mean_iou", "answered", "answered_accuracy"
            cells = common.format_values(100 * (metrics[key] or 0) for key in keys)
            error_ratio = f"{(1 - metrics['accuracy']) / (1 - peer_accuracy):.2f}"
            rows.append([name, method, *cells[:2], error_ratio, *cells[2:]])
    header = ["Dataset", "Method", "Accuracy", "Mean IoU", "× the peer's errors", "Coverage"]
    common.print_table("Cells of a 12×8 grid, 5-fold by group, %", [*header, "Precision"], rows)


def report_speed():
    """Print the time for a whole grid, beside the peer's time for one label."""
    rows = []
    for method in METHODS[:2]:
        path = common.save_model(train_grid(DATASETS[0], method), f"grid-{method}")
        rows.append([method, *speed.format_cells(speed.time_model(path))])
    title = f"A 12×8 grid beside the peer's label. {speed.TITLE}"
    common.print_table(title, ["Grid", *speed.HEADER], rows)


def write_repeated_dataset(source, directory, repeat_count):
    """Write `directory`/pairs.csv with the images of `source` repeated, and return its row count.

    Each repetition has another JPEG quality, so that the descriptor cache cannot serve it.
    """
    with (source / "pairs.csv").open() as file:
        pairs, rows = list(csv.DictReader(file)), []
    for index, pair in enumerate(pairs * repeat_count):
        quality = [cv2.IMWRITE_JPEG_QUALITY, 95 - index // len(pairs)]
        cv2.imwrite(f"{directory}/{index}.jpg", cv2.imread(str(source / pair["file"])), quality)
        rows.append([f"{index}.jpg", source / pair["mask"], pair["group"]])
    with Path(directory, "pairs.csv").open("w") as file:
        csv.writer(file).writerows([["file", "mask", "group"], *rows])
    return len(rows)


def report_scaling():
    """Print the time and peak memory of training on a dataset, and on ten times as much."""
    source, rows = common.get_data_path(DATASETS[0]), []
    for repeat_count in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            mask_count = write_repeated_dataset(source, directory, repeat_count)
            flags = ["--legend", source / "legend.csv", "--out", f"{directory}/grid.model"]
            command = ["scenewise", "train", f"{directory}/pairs.csv", *flags]
            environment = os.environ | {"SCENEWISE_CACHE": f"{directory}/cache"}
            elapsed_s = common.time_command(*command, env=environment)
        peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        rows.append([mask_count, f"{elapsed_s:.0f}", f"{peak_mb:.0f}"])
    title = "Training a hybrid grid on one rank, from an empty cache"
    common.print_table(title, ["Masks", "s", "MB"], rows)


if __name__ == "__main__":
    common.run_sections(globals())
