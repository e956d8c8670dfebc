"""The duration of `scenewise evaluate` and its report, beside the peer.

python -m benchmarks.evaluation [small] [classes] [large] [video]

Each `prepare_` function may fill a directory. It returns a title, training data and test data.
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks import common, peer_evaluation
from scenewise.commands.main import main

TURN_COUNT = 3


def partition_scenes(directory, class_count):
    """Link scenes8 into `directory` as `class_count` equal classes, and return `directory`."""
    files = common.find_files("scenes8")
    for index, file in enumerate(files):
        common.link_files([file], directory, f"part{class_count * index // len(files)}")
    return directory


def prepare_small(_directory):
    return "scenes8: 1,881 images of 256×256", "scenes8", common.get_data_path("scenes8")


def prepare_classes(directory):
    return "The same, split into 100 classes", partition_scenes(directory, 100), directory


def prepare_large(directory):
    for index, pixels in enumerate(common.generate_frames(5472, 3648, 24)):
        path = directory / ("coast", "forest")[index % 2] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), pixels)
    return "24 photographs of 20 megapixels, in 2 classes", directory, directory


def prepare_video(directory):
    common.link_files([common.get_data_path("video/drone_coast.mp4")], directory, "coast")
    common.link_files([common.get_data_path("video/car_highway.mp4")], directory, "highway")
    return "Both videos, every frame", "scenes8", directory


def compare_durations(*functions):
    """Return a cell with the median seconds of two functions, scenewise's and then the peer's."""
    with redirect_stdout(io.StringIO()):
        times_s = [[*map(common.time_call, functions)] for _ in range(TURN_COUNT)]
    model_s, peer_s = np.median(times_s, axis=0)
    return f"{model_s:.2f}; {peer_s:.2f} ({peer_s / model_s:.1f}×)"


def measure_row(prepare):
    """Return the table row for one `prepare_` function."""
    with tempfile.TemporaryDirectory() as directory:
        title, training_data, test_data = prepare(Path(directory, "data"))
        run = common.train_model(training_data, "hybrid", common.NO_AUGMENTATION)
        model_path = common.save_model(run, "evaluation")
        # Scoring the training data is harmless here, since only the time matters.
        arguments = ["evaluate", str(model_path), str(test_data), "--include-trained"]
        run_cli = partial(common.time_command, *common.CLI, *arguments)
        peer_command = sys.executable, "-m", peer_evaluation.__name__, test_data
        run_peer = partial(common.time_command, *peer_command)
        pairs = [
            (partial(main, arguments), partial(peer_evaluation.evaluate_peer, test_data)),
            (run_cli, run_peer),
            (
                partial(run_cli, "--report", f"{directory}/report.html"),
                partial(run_peer, f"{directory}/peer.html"),
            ),
        ]
        return [title, *(compare_durations(*pair) for pair in pairs)]


if __name__ == "__main__":
    common.print_machine()
    rows = map(measure_row, common.select_functions(globals(), "prepare_"))
    header = ["Data", "Scoring", "Whole command", "With `--report`"]
    common.print_table("Seconds for `hybrid`; for the peer", header, rows)
