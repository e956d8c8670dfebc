"""Accuracy, robustness, calibration and speed beside the peer, in one run.

python -m benchmarks.headline [SECTION...], where each `report_SECTION` function is a section.
"""

import tempfile
from functools import cache
from itertools import groupby, product
from pathlib import Path

import cv2
import numpy as np
from scipy.special import softmax

from benchmarks import common, speed
from benchmarks.common import DATASETS, VIDEO_LABELS, format_rate, format_values, print_table
from benchmarks.peer_folds import PeerFolds, extract_peer_features, get_peer
from benchmarks.plot import plot_errors_against_time
from scenewise.media.images.reader import read_image
from scenewise.media.recording import VideoReader
from scenewise.pipeline.camera_pipeline import CameraPipeline
from scenewise.pipeline.replay import replay_frames
from scenewise.pipeline.settings import PipelineSettings
from scenewise_trainer.augmentation import corruptions
from scenewise_trainer.evaluation.metrics import compute_calibration_error
from tests.support.patterns import generate_patterns

METHODS = ("texture", "hybrid", "hybrid-large", "accurate")
PEERS = {"peer": False, "peer, augmented": True}

train_once = cache(common.train_model)


@cache
def load_scene_model(method):
    """Return the Model of `method` for scenes8."""
    return common.save_and_load(train_once("scenes8", method), method)


@cache
def train_peer(dataset, is_augmented):
    """Return the PeerFolds for the folds of `hybrid`."""
    return PeerFolds(train_once(dataset, "hybrid"), is_augmented)


def get_accuracy(name, dataset):
    """Return the accuracy in percent of one of METHODS or PEERS."""
    if name in PEERS:
        return train_peer(dataset, PEERS[name]).accuracy
    return common.compute_accuracy(train_once(dataset, name))


def sum_errors(name, datasets=DATASETS):
    """Return the error rate of one of METHODS or PEERS in percent, summed over `datasets`."""
    return sum(100 - get_accuracy(name, dataset) for dataset in datasets)


def report_accuracy():
    """Print the cross-validated accuracy on every dataset."""
    # `roads` shares a source with the images on which scenewise's network was distilled.
    independent_datasets, rows = [name for name in DATASETS if name != "roads"], []
    for name in (*PEERS, *METHODS):
        values = [*(get_accuracy(name, dataset) for dataset in DATASETS), sum_errors(name)]
        ratios = [
            sum_errors(name, datasets) / min(sum_errors(peer, datasets) for peer in PEERS)
            for datasets in (DATASETS, independent_datasets)
        ]
        rows.append([name, *format_values(values), *format_values(ratios, ".2f")])
    header = ["Method", *DATASETS, "Errors", "× the better peer's", "Without roads"]
    print_table("Accuracy, 5-fold, %", header, rows)


def add_noise_at_1080p(pixels, rng):
    padded = cv2.copyMakeBorder(pixels, 0, 0, 99, 100, cv2.BORDER_REFLECT)
    return corruptions.add_gaussian_noise(cv2.resize(padded, (1920, 1080)), 25, rng)


def add_speckle_at_vga(pixels, rng):
    padded = cv2.copyMakeBorder(pixels, 0, 0, 42, 43, cv2.BORDER_REFLECT)
    return corruptions.add_salt_and_pepper(cv2.resize(padded, (640, 480)), 0.1, rng)


def report_robustness():
    """Print the accuracy on corrupted images, each classified by the split that held it out."""
    runs = {method: train_once("scenes8", method) for method in ("hybrid", "texture")}
    classifiers = [(common.create_split_classifier(run), run.folds) for run in runs.values()]
    samples, peer_folds, rows = runs["hybrid"].samples, train_peer("scenes8", True), []
    images = [read_image(file).pixels for file in samples.files]
    for name, corrupt in {
        "none": lambda pixels, _: pixels,
        **corruptions.EVALUATION_CORRUPTIONS,
        "noise, σ 25, at 1080p": add_noise_at_1080p,
        "salt and pepper, 10%, at 640×480": add_speckle_at_vga,
    }.items():
        predictions, rng = [], np.random.default_rng(1)
        for index, image in enumerate(corrupt(pixels, rng) for pixels in images):
            peer = peer_folds.models[peer_folds.folds[index]]
            labels = [classify(folds.sample_folds[index], image) for classify, folds in classifiers]
            logits = peer.compute_logits(get_peer().extract_features(image))
            predictions.append([*labels, logits.argmax()])
        rows.append([name, *map(format_rate, np.transpose(predictions) == samples.labels)])
    header = ["Corruption", *runs, "peer, augmented"]
    print_table("Accuracy on corrupted held-out images of scenes8, %", header, rows)


def format_calibration(scores, labels):
    """Return the calibration error and the log loss of `scores`, indexed by (sample, class)."""
    error = compute_calibration_error(scores.max(1), scores.argmax(1) == labels)
    return format_values([error, -np.log(scores[np.arange(len(labels)), labels]).mean()], ".3f")


def report_calibration():
    """Print the coverage, precision and calibration of the held-out predictions."""
    rows, is_correct_by_method = [], {"hybrid": [], "accurate": []}
    for method, dataset in product(is_correct_by_method, DATASETS):
        run, peer = train_once(dataset, method), train_peer(dataset, False)
        predictions = run.validation.predictions
        scores = np.array([list(sample.result.scores.values()) for sample in predictions])
        labels = [run.samples.classes.index(sample.ground_truth) for sample in predictions]
        is_ok = np.array([sample.result.status == "ok" for sample in predictions])
        is_correct = (scores.argmax(1) == labels)[is_ok]
        if dataset != "surface":
            is_correct_by_method[method] += is_correct.tolist()
        cells = format_calibration(scores, labels) + format_calibration(peer.scores, peer.labels)
        rows.append([method, dataset, format_rate(is_ok), format_rate(is_correct), *cells])
    header = ["Method", "Dataset", "Coverage, %", "Precision, %", "Calibration error", "Log loss"]
    print_table("Calibration, out of fold", [*header, "Peer's error", "Peer's loss"], rows)
    for method, is_correct in is_correct_by_method.items():
        print(f"\nPrecision of {method} on all datasets but surface: {format_rate(is_correct)}%")


def compute_abstention_rate(model, images):
    """Return the percentage of `images` whose status is not `ok`."""
    return 100 * np.mean([model.classify(pixels).status != "ok" for pixels in images])


def report_out_of_distribution():
    """Print how often the scenes8 models abstain on images that are not scenes."""
    images_by_name = {
        name: [read_image(file).pixels for file in common.find_files(name)]
        for name in ("leaves", "butterflies")
    }
    models, rows = list(map(load_scene_model, METHODS)), []
    for name, images in (images_by_name | {"patterns and noise": generate_patterns(240)}).items():
        rows.append([name, *format_values(compute_abstention_rate(m, images) for m in models)])
    print_table("Abstentions on out-of-distribution images, %", ["Images", *METHODS], rows)


def report_unknown_class():
    """Leave each class out of training. The peer's threshold matches hybrid's false abstentions."""
    rates, class_directories = {}, sorted(common.get_data_path("overhead").iterdir())
    for unknown in class_directories:
        with tempfile.TemporaryDirectory() as directory:
            for known in set(class_directories) - {unknown}:
                Path(directory, known.name).symlink_to(known)
            run = common.train_model(Path(directory))
            peer = PeerFolds(run, is_augmented=False)
        false_rate = np.mean([p.result.status != "ok" for p in run.validation.predictions])
        threshold = np.quantile(softmax(peer.logits, axis=1).max(axis=1), false_rate)
        files, model = common.find_files(unknown), common.save_and_load(run, "left-out")
        features = np.array([extract_peer_features(file, 0)[0] for file in files])
        confidences = softmax(peer.fit().compute_logits(features), axis=1).max(axis=1)
        model_rate = compute_abstention_rate(model, [read_image(file).pixels for file in files])
        rates[unknown.name] = [100 * false_rate, model_rate, 100 * np.mean(confidences < threshold)]
    rates["mean"] = np.mean(list(rates.values()), axis=0)
    rows = [[name, *format_values(values, ".0f")] for name, values in rates.items()]
    header = ["Left out", "Abstained on known classes", "On the unknown class: hybrid", "Peer"]
    print_table("An overhead model on a class that it was not trained on, %", header, rows)


def replay_videos(model, *names):
    """Play the videos end to end. Return each frame's video, timestamp in it, and first label."""
    pipeline = CameraPipeline({"": model}, PipelineSettings())

    def preprocess_frames():
        offset_s = 0
        for name in names:
            with VideoReader(common.get_data_path("video") / name) as video:
                for frame_s, frame in video.read_frames():
                    yield offset_s + frame_s, pipeline.preprocess_frame(frame), (name, frame_s)
                offset_s += frame_s + 1 / video.fps

    replay = replay_frames(pipeline, preprocess_frames())
    return [(*position, decisions[0].results[""].label) for position, decisions in replay]


def report_video():
    """Print the coverage and stability of labels on each video, and the delay after a cut."""
    rows = []
    for method, (name, correct_labels) in product(METHODS, VIDEO_LABELS.items()):
        labels = [label for *_, label in replay_videos(load_scene_model(method), name)]
        outcomes = [(label is not None, label not in {None, *correct_labels}) for label in labels]
        rates = format_values(100 * np.mean(outcomes, axis=0), ".0f")
        rows.append([method, name, *rates, len(list(groupby(labels))) - 1])
    header = ["Method", "Video", "Coverage, %", "Wrong `ok`, %", "Label changes"]
    print_table("Videos", header, rows)
    rows = []
    for first, second in (VIDEO_LABELS, reversed(VIDEO_LABELS)):
        frames = replay_videos(load_scene_model("hybrid"), first, second)
        times_s = (s for name, s, label in frames if name == second and label in VIDEO_LABELS[name])
        sequence = (label or "unknown" for label, _ in groupby(label for *_, label in frames))
        rows.append([" → ".join(sequence), f"{next(times_s, np.inf):.2f}"])
    print_table("The videos joined end to end, with hybrid", ["Labels", "Delay, s"], rows)


@cache
def time_method(method):
    """Return `speed.time_model` for the scenes8 model of `method`."""
    path = common.save_model(train_once("scenes8", method), method)
    return speed.time_model(path, frame_count=25 if method == "accurate" else 100)


def report_speed():
    """Print each method's time per frame."""
    rows = [[method, *speed.format_cells(time_method(method))] for method in METHODS]
    print_table(speed.TITLE, ["Method", *speed.HEADER], rows)


def report_plot():
    """Write the plot of errors against warm time per frame."""
    points = {"peer": (1, sum_errors("peer"))}
    for method in METHODS:
        model_ms, peer_ms = time_method(method)[:, 0].T
        points[method] = np.median(model_ms / peer_ms), sum_errors(method)
    plot_errors_against_time(points, common.OUTPUT_DIRECTORY / "tradeoff.svg")


if __name__ == "__main__":
    common.run_sections(globals())
