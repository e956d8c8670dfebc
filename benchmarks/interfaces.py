"""The time per frame for each input size, format and file type, beside the peer on the same job."""

import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks import common
from benchmarks.common import generate_frames
from benchmarks.peer import Peer
from benchmarks.peer_evaluation import read_frames
from scenewise.batch.classification import classify_files
from scenewise.decision.thresholds import apply_thresholds
from scenewise.inference.model import Model
from scenewise.inference.model_set import ModelSet
from scenewise.media.file_discovery import find_media
from scenewise.media.images.reader import decode_jpeg
from scenewise.pipeline.settings import PipelineSettings
from scenewise_trainer.datasets import synthetic

METHODS = ("texture", "hybrid")
SIZES = ((160, 120), (640, 480), (1280, 720), (1920, 1080), (3840, 2160))
CONVERSIONS = {  # from BGR, and to BGR
    "i420": (cv2.COLOR_BGR2YUV_I420, cv2.COLOR_YUV2BGR_I420),
    "yuyv": (cv2.COLOR_BGR2YUV_YUY2, cv2.COLOR_YUV2BGR_YUY2),
    "bgra": (cv2.COLOR_BGR2BGRA, cv2.COLOR_BGRA2BGR),
    "gray": (cv2.COLOR_BGR2GRAY, cv2.COLOR_GRAY2BGR),
}


def train_models(dataset, **overrides):
    """Return a Model for each of METHODS. The last remains in the file interfaces.model."""
    runs = (common.train_model(dataset, m, common.NO_AUGMENTATION | overrides) for m in METHODS)
    return [common.save_and_load(run, "interfaces") for run in runs]


def compare_speed(models, run_model, run_peer, inputs, **options):
    """Return cells of median ms: `run_model(model, input)` for each model, then `run_peer(input)`.

    `options` go to `common.time_interleaved`.
    """
    functions = [*(partial(run_model, model) for model in models), run_peer]
    *models_ms, peer_ms = common.measure_median_ms(functions, inputs, **options)
    return [*(f"{ms:.2f} ({peer_ms / ms:.1f}×)" for ms in models_ms), f"{peer_ms:.2f}"]


def measure_raw_frames(models, peer):
    """Yield a row for each frame size, and for each pixel format at 1080p."""
    for width, height in SIZES:
        frames = generate_frames(width, height, min(200, 400_000_000 // (3 * width * height)))
        pass_count = 400 // len(frames)
        cells = compare_speed(models, Model.classify, peer.classify, frames, pass_count=pass_count)
        yield f"{width}×{height} BGR", *cells
    frames = generate_frames(1920, 1080, 50)
    for name, (from_bgr, to_bgr) in CONVERSIONS.items():
        cells = compare_speed(
            models,
            partial(Model.classify, format=name),
            lambda pixels, to_bgr=to_bgr: peer.classify(cv2.cvtColor(pixels, to_bgr)),
            [cv2.cvtColor(pixels, from_bgr) for pixels in frames],
        )
        yield f"1920×1080 {name.upper()}", *cells


def measure_jpeg_frames(models, peer):
    """Yield a row for each of two frame sizes. The time includes decoding."""

    def run_model(model, jpeg):
        apply_thresholds(model.predict(decode_jpeg(jpeg.data)), model.thresholds)

    def run_peer(jpeg):
        peer.classify(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))

    for width, height in ((640, 480), (1920, 1080)):
        frames = generate_frames(width, height, 50)
        jpegs = [cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 75])[1] for frame in frames]
        size_kb = np.mean([jpeg.size for jpeg in jpegs]) / 1000
        cells = compare_speed(models, run_model, run_peer, jpegs)
        yield f"{width}×{height} JPEG, quality 75, {size_kb:.0f} kB", *cells


def measure_files(models, peer):
    """Yield rows for `scenewise classify` without its start-up, against a loop over the peer."""

    def run_model(model, paths):
        for _ in classify_files(ModelSet({"": model}), paths, PipelineSettings()):
            pass

    def run_peer(paths):
        for path in paths:
            for pixels in read_frames(path):
                peer.classify(pixels)

    with tempfile.TemporaryDirectory() as directory:
        for index, pixels in enumerate(generate_frames(5472, 3648, 8)):
            cv2.imwrite(f"{directory}/{index}.jpg", pixels)
        inputs = {"Eight 20-megapixel photographs": find_media(Path(directory))}
        inputs |= {f"{video.name}, every frame": [video] for video in common.find_files("video")}
        for name, paths in inputs.items():
            yield name, *compare_speed(models, run_model, run_peer, [paths], turn_length=1)


def measure_many_classes(peer, class_count=100):
    """Return the row for models of `class_count` synthetic classes."""
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(5 * class_count):
            label, index = divmod(seed, 5)
            Path(directory, str(label)).mkdir(exist_ok=True)
            pixels = synthetic.draw_landscape(synthetic.CLASSES[label % 4], seed)
            cv2.imwrite(f"{directory}/{label}/{index}.png", pixels)
        models = train_models(Path(directory), selector={"generations": 1})
    cells = compare_speed(models, Model.classify, peer.classify, generate_frames(640, 480, 200))
    return f"640×480 BGR, {class_count} classes", *cells


def measure_jitter_and_startup(models):
    """Yield a row for each model's tail latency, and for the duration of two commands."""
    frames = generate_frames(640, 480, 200)
    for method, model in zip(METHODS, models, strict=True):
        times_ms = common.time_interleaved([model.classify], frames, pass_count=15)
        ratio = np.quantile(times_ms, 0.99) / np.median(times_ms)
        yield f"{method}: 99th percentile over the median", f"{ratio:.2f}×"
    model_path = common.OUTPUT_DIRECTORY / "interfaces.model"
    image_path = common.find_files("scenes8")[0]
    for arguments in (["--help"], ["classify", model_path, image_path]):
        elapsed_s = common.time_command(*common.CLI, *arguments)
        yield f"`scenewise {arguments[0]}`, start to end", f"{elapsed_s:.2f} s"


def main():
    common.print_machine()
    models, peer = train_models("intel"), Peer()
    rows = measure_jitter_and_startup(models)
    common.print_table("Tail latency and start-up", ["What", "Measured"], rows)
    rows = [*measure_raw_frames(models, peer), *measure_jpeg_frames(models, peer)]
    rows += [measure_many_classes(peer), *measure_files(models, peer)]
    title = "Median ms, and times as fast as the peer"
    common.print_table(title, ["Input", *METHODS, "Peer"], rows)


if __name__ == "__main__":
    main()
