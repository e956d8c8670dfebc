"""Whether a label outlives a cut between two classes, and the coverage of steady videos.

python -m benchmarks.cuts MODEL... [--network-rate R]

The models must be trained on scenes8. A shot is a pan across one of its images, with sensor noise.
"""

import argparse
from itertools import chain, pairwise, permutations
from pathlib import Path

import cv2
import numpy as np

import scenewise
from benchmarks import common
from scenewise.decision.thresholds import apply_thresholds
from scenewise.imaging.frame import Frame
from scenewise.media.images.reader import read_image
from scenewise.pipeline.camera_pipeline import CameraPipeline
from scenewise.pipeline.settings import PipelineSettings

FRAME_RATES = (2, 30)
SHOTS_PER_CLASS = 3
SHOT_FRAME_COUNT = 8


def render_shot(path, rng):
    """Yield the Frames of a pan across the image at `path`, at one pixel a frame."""
    pixels = read_image(path).pixels
    for left in range(SHOT_FRAME_COUNT):
        crop = pixels[:, left : left - SHOT_FRAME_COUNT]
        yield Frame((crop + rng.normal(0, 2, crop.shape)).clip(0, 255).astype("u1"))


def preprocess_frames(model, settings, frames):
    """Return a PreprocessedFrame for each Frame."""
    return list(map(CameraPipeline({"": model}, settings).preprocess_frame, frames))


def replay_labels(model, settings, frames, frame_rate):
    """Return, for each PreprocessedFrame, every label that a new pipeline publishes."""
    replay = common.replay_results(CameraPipeline({"": model}, settings), frames, frame_rate)
    return [[result.label for result in results] for results in replay]


def classify_unfiltered(model, frame):
    """Return a PreprocessedFrame's label without keyframes or temporal filtering."""
    prediction = frame.predictions.get("") or model.predict_context(frame.contexts[""])
    return apply_thresholds(prediction, model.thresholds).label


def measure_cuts(model, settings):
    """Yield a row for each frame rate. A cut counts if the frame before it has the correct label.

    A frame with the old label is stale, unless `classify_unfiltered` also gives it that label.
    """
    rng, shots = np.random.default_rng(0), {}
    for name in model.classes:
        paths = rng.choice(common.find_files(f"scenes8/{name}"), SHOTS_PER_CLASS, replace=False)
        shots[name] = [preprocess_frames(model, settings, render_shot(path, rng)) for path in paths]
    for frame in chain.from_iterable(chain.from_iterable(shots.values())):
        # Computed once for all cuts. The scheduler still scores with its last keyframe's outputs.
        model.plan.run_networks(frame.contexts[""].tensors)
    for frame_rate in FRAME_RATES:
        cut_count, stale_count, misclassified_count, delays = 0, 0, 0, []
        for old_label, new_label in permutations(model.classes, 2):
            for before, after in zip(shots[old_label], shots[new_label], strict=True):
                published = replay_labels(model, settings, before + after, frame_rate)
                if published[len(before) - 1][-1] != old_label:
                    continue
                cut_count += 1
                published = published[len(before) :]
                for frame, labels in zip(after, published, strict=True):
                    if old_label in labels:
                        is_stale = classify_unfiltered(model, frame) != old_label
                        stale_count += is_stale
                        misclassified_count += not is_stale
                delays += [i for i, labels in enumerate(published) if new_label in labels][:1]
        median_delay = f"{np.median(delays):g}" if delays else "none"
        yield frame_rate, cut_count, stale_count, misclassified_count, len(delays), median_delay


def measure_steady_videos(model, settings):
    """Yield a row for each video and frame rate. Lower rates skip frames."""
    for name in common.VIDEOS:
        frames = preprocess_frames(model, settings, common.read_video(name))
        for frame_rate in FRAME_RATES:
            sampled = frames[:: max(FRAME_RATES) // frame_rate]
            labels = [label for *_, label in replay_labels(model, settings, sampled, frame_rate)]
            coverage = 100 * np.mean([label is not None for label in labels])
            change_count = sum(first != second for first, second in pairwise(labels))
            yield name, frame_rate, f"{coverage:.0f}", change_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--network-rate", type=float)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    settings = PipelineSettings(network_rate=arguments.network_rate)
    models = [(path.stem, scenewise.load(path)) for path in arguments.models]
    header = ["Model", "Frame rate", "Cuts", "Stale frames", "Misclassified as old"]
    header += ["Cuts with new label", "Its delay, frames"]
    rows = ((name, *row) for name, model in models for row in measure_cuts(model, settings))
    common.print_table("Cuts between every ordered pair of classes", header, rows)
    header = ["Model", "Video", "Frame rate", "Coverage, %", "Label changes"]
    rows = ((name, *r) for name, model in models for r in measure_steady_videos(model, settings))
    common.print_table("Steady videos", header, rows)


if __name__ == "__main__":
    main()
