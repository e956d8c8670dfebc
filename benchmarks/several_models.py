"""The cost of three models on one camera beside one, and `allowed` under each fault.

python -m benchmarks.several_models [SURFACE.model WEATHER.model DAYLIGHT.model]

They are trained with `hybrid` if they are not given.
"""

import sys
import time
from itertools import cycle
from unittest.mock import Mock

import cv2
import numpy as np

import scenewise
from benchmarks import common, streaming
from benchmarks.keyframes import FPS, load_video
from scenewise.imaging.frame import Frame
from scenewise.pipeline.camera_pipeline import CameraPipeline
from scenewise.pipeline.settings import PipelineSettings
from tests.support.loopback import LoopbackHarness, build_raw_message

NAMES = "surface", "weather", "daylight"


def format_comparison(name, one_model, three_models):
    return name, f"{one_model:.3g}", f"{three_models:.3g}", f"{three_models / one_model:.2f}×"


def count_forward_passes(models, pixels):
    """Return how often a pipeline of `models` runs the network on one image."""
    spies = []

    def wrap_stage(stage, function):
        spies.append((stage, spy := Mock(wraps=function)))
        return spy

    instrumented = {name: model.instrument(wrap_stage) for name, model in models.items()}
    CameraPipeline(instrumented, PipelineSettings()).preprocess_frame(Frame(pixels))
    return sum(spy.call_count for stage, spy in spies if stage == "describe: network")


def create_frame_processor(models):
    """Return a function that passes a BGR image through one whole pipeline of `models`."""
    pipeline = CameraPipeline(models, PipelineSettings())

    def process_frame(pixels):
        frame, now_s = pipeline.preprocess_frame(Frame(pixels)), time.monotonic()
        pipeline.process_frame(frame, now_s, now_s)

    return process_frame


def measure_in_process(paths):
    """Yield rows that compare the models together with each alone: results, work and time."""
    model_set, frames = scenewise.load(paths), common.generate_frames(640, 480, 100)
    models = {name: scenewise.load(path) for name, path in paths.items()}
    equal_count = sum(
        model_set.classify(frame).labels == {name: models[name].classify(frame) for name in NAMES}
        for frame in frames
    )
    yield "Frames with the results of each model alone", "", f"{equal_count} of {len(frames)}", ""
    yield "Forward passes per frame", "", count_forward_passes(model_set, frames[0]), ""
    first_model = models[NAMES[0]]
    for name, functions in {
        "`classify`": [first_model.classify, model_set.classify],
        "The whole pipeline": [*map(create_frame_processor, ({"": first_model}, model_set))],
    }.items():
        medians_ms = common.measure_median_ms(functions, frames, pass_count=15)
        yield format_comparison(f"{name} at 640×480, ms", *medians_ms)


def start_runtime(harness, paths, *flags):
    """Start `scenewise run NAME=PATH...`, and return its ChildProcess."""
    models = [f"{name}={path}" for name, path in paths.items()]
    endpoints = "--frames", harness.frames_endpoint, "--labels", harness.labels_endpoint
    return harness.start_cli("run", *models, *endpoints, *flags)


def measure_runtimes(paths):
    """Yield rows of latency and memory. The two runtimes take turns, so their load is equal."""
    with LoopbackHarness() as single, LoopbackHarness() as triple:
        runtimes = single.start_runtime(paths[NAMES[0]]), start_runtime(triple, paths)
        clients, times_ms = [single.connect_peers(), triple.connect_peers()], [[], []]
        frames = common.generate_frames(640, 480, 50)
        for turn in range(40):
            sender, reader = clients[turn % 2]
            for frame in frames:
                sender.send(build_raw_message(frame))
                times_ms[turn % 2].append(streaming.receive_label(reader)["latency_ms"])
        yield format_comparison("`run`, arrival to publication, ms", *np.median(times_ms, axis=1))
        yield format_comparison("`run`, resident MB", *map(streaming.read_memory_mb, runtimes))


def find_best_scene(models):
    """Return the image that most models label, and those labels by model name.

    The models were trained on different cameras, so no image need be in-distribution for all.
    """
    images = load_video("car_highway.mp4")[::20]
    images += [cv2.imread(str(file)) for file in common.find_files("surface/frames")]
    results = (models.classify(image).labels for image in images)
    labels = [{name: r.label for name, r in by_name.items() if r.label} for by_name in results]
    return max(zip(images, labels, strict=True), key=lambda pair: len(pair[1]))


def measure_faults(paths):
    """Yield a row for each fault, which follows two seconds of a live scene."""
    (scene, labels), rng = find_best_scene(scenewise.load(paths)), np.random.default_rng(0)
    noises = rng.normal(0, 2, (FPS, *scene.shape)).astype(np.int8)
    live = [cv2.add(scene, noise, dtype=cv2.CV_8U) for noise in noises]
    faults = {
        "A cover": [cv2.add(np.full_like(scene, 90), noise, dtype=cv2.CV_8U) for noise in noises],
        "A freeze": live[:1],
        "An out-of-distribution scene": list(rng.integers(0, 256, (FPS, 90, 160, 3), np.uint8)),
        "No frames": [None],
        "A killed runtime": live,
    }
    with LoopbackHarness() as harness:
        flags = [f"--require={name}={label}" for name, label in labels.items()]
        runtime = start_runtime(harness, paths, *flags)
        sender, _ = harness.connect_peers()
        subscription = harness.close_on_exit(scenewise.subscribe(harness.labels_endpoint, "front"))

        def stream_images(images, duration_s):
            """Send `images` in a loop, and return (elapsed seconds, message) for each reply."""
            start_s, received = time.monotonic(), []
            for image, _ in zip(cycle(images), streaming.generate_ticks(FPS, duration_s)):
                if image is not None:
                    sender.send(build_raw_message(image))
                if message := subscription.receive(0.01):
                    received.append((time.monotonic() - start_s, message))
            return received

        for fault, images in faults.items():
            was_allowed = stream_images(live, 2)[-1][1].allowed
            if fault == "A killed runtime":
                runtime.kill()
            received = stream_images(images, 3)
            allowed_until_s = max((s for s, message in received if message.allowed), default=-1)
            later = (pair for pair in received if pair[0] > allowed_until_s)
            delay_s, message = next(later, (np.inf, received[-1][1]))
            yield fault, was_allowed, message.allowed, f"{delay_s:.2f}", message.reason


def main(*paths):
    common.print_machine()
    paths = paths or [common.save_model(common.train_model(name), name) for name in NAMES]
    paths = dict(zip(NAMES, paths, strict=True))
    rows = [*measure_in_process(paths), *measure_runtimes(paths)]
    common.print_table("Three models beside one", ["What", "One model", "Three", "Ratio"], rows)
    header = ["Fault", "`allowed` before", "After", "Stays false from, s", "First model's reason"]
    title = "`--require` on each model that labels the scene"
    common.print_table(title, header, measure_faults(paths))


if __name__ == "__main__":
    main(*sys.argv[1:])
