"""A conventional evaluation script for the peer, as the counterpart of `scenewise evaluate`.

python -m benchmarks.peer_evaluation DATA [REPORT.html]

Its start-up is timed, so it must not import `benchmarks.common`.
"""

import base64
import io
import sys
from pathlib import Path

import cv2
import numpy as np
from sklearn.metrics import ConfusionMatrixDisplay, classification_report

from benchmarks.peer import Peer

MAX_ERROR_IMAGE_COUNT = 24


def read_frames(path):
    """Yield the BGR pixels of an image file, or of each frame of an MP4 video."""
    if path.suffix != ".mp4":
        yield cv2.imread(str(path))
        return
    capture = cv2.VideoCapture(str(path))
    while (pixels := capture.read()[1]) is not None:
        yield pixels


def evaluate_peer(data_path, report_path=None):
    """Print metrics for a directory of classes. The peer is unfitted, so only the time is valid."""
    peer, labels, predictions, error_images = Peer(), [], [], []
    for label, directory in enumerate(sorted(Path(data_path).iterdir())):
        for file in sorted(directory.iterdir()):
            for pixels in read_frames(file):
                labels.append(label)
                predictions.append(peer.classify(pixels))
                is_wrong = predictions[-1] != label
                if report_path and is_wrong and len(error_images) < MAX_ERROR_IMAGE_COUNT:
                    error_images.append(cv2.resize(pixels, (192, 192)))
    print(metrics := classification_report(labels, predictions, zero_division=np.nan))
    if report_path:
        plot, svg = ConfusionMatrixDisplay.from_predictions, io.StringIO()
        plot(labels, predictions, include_values=label < 20).figure_.savefig(svg, format="svg")
        jpegs = (base64.b64encode(cv2.imencode(".jpg", image)[1]) for image in error_images)
        tags = "".join(f'<img src="data:image/jpeg;base64,{jpeg.decode()}">' for jpeg in jpegs)
        Path(report_path).write_text(f"<pre>{metrics}</pre>{svg.getvalue()}{tags}", "utf-8")


if __name__ == "__main__":
    evaluate_peer(*sys.argv[1:])
