"""Keyframe inference: which features detect a scene change, its CPU cost, and its delay at a cut.

python -m benchmarks.keyframes [ACCURATE.model HYBRID.model]

Both models are of scenes8, and are trained if they are not given.
"""

import sys
import time
from functools import cache
from itertools import groupby, permutations

import cv2
import numpy as np

import scenewise
from benchmarks import common, streaming
from benchmarks.common import VIDEO_LABELS, format_rate, print_table
from benchmarks.peer import Peer
from scenewise.imaging.frame import Frame
from scenewise.media.images.reader import read_image
from scenewise.pipeline.camera_pipeline import CameraPipeline
from scenewise.pipeline.keyframe_scheduler import REFRESH_CHANGE, SCENE_CHANGE
from scenewise.pipeline.settings import NETWORK_RATE, PipelineSettings
from scenewise.quality.occlusion import PATCH_COUNT
from scenewise_trainer.datasets.dataset import read_dataset
from tests.support.loopback import LoopbackHarness, build_raw_message, find_free_endpoint

FPS = 30
CUTS_PER_DATASET = 300
FALSE_ALARM_RATE = 0.01


class CountingPipeline(CameraPipeline):
    """The pipeline of one model, which counts its backbone's forward passes."""

    def __init__(self, model, **settings):
        super().__init__({"": model}, PipelineSettings(**settings))
        self.job_count = 0

    def finish_job(self, job, now_s):
        self.job_count += 1
        return super().finish_job(job, now_s)

    def replay_images(self, images):
        """Yield every Result that is published for each BGR image, at FPS."""
        return common.replay_results(self, map(self.preprocess_frame, map(Frame, images)), FPS)


@cache
def load_video(name):
    """Return the BGR frames of a video at 640×480."""
    frames = common.read_video(name)
    return [cv2.resize(frame.pixels, (640, 480), interpolation=cv2.INTER_AREA) for frame in frames]


def generate_cuts():
    """Yield an image, an image of another class, and the first with the second's bottom third."""
    rng = np.random.default_rng(0)
    for name in common.DATASETS:
        entries = read_dataset(common.find_dataset(name))
        pairs = ([entries[i] for i in pair] for pair in rng.integers(len(entries), size=(9999, 2)))
        for pair in [pair for pair in pairs if pair[0].label != pair[1].label][:CUTS_PER_DATASET]:
            before, after = (cv2.resize(read_image(e.path).pixels, (240, 240)) for e in pair)
            yield before, after, np.vstack([before[:160], after[160:]])


def compute_distances(model, before, after):
    """Return each candidate distance between two FrameContexts, by name."""
    blocks, keys = model.extractor.blocks, model.plan.feature_keys
    features = {name: (before.tensors[key], after.tensors[key]) for name, key in keys.items()}
    squares = {name: np.subtract(*pair) ** 2 for name, pair in features.items()}
    links, covariance = np.split(squares["causality"], [blocks["causality"].link_count])
    thumbnail_difference = (before.thumbnail - after.thumbnail)[:PATCH_COUNT]
    return {
        "Thumbnail, 16×16 grayscale": np.linalg.norm(thumbnail_difference),
        "Energies, band means": blocks["energies"].measure_change(*features["energies"]),
        "Causality links": np.sqrt(links.mean()),
        "Lagged covariance": np.sqrt(covariance.mean()),
        "Links and covariance": blocks["causality"].measure_change(*features["causality"]),
        "The small network, for comparison": np.sqrt(squares["network"].mean()),
        "As shipped": model.measure_change(before, after),
    }


def report_change_detection(model):
    """Print how well each distance separates cuts from frames of one video, a keyframe apart."""

    def compute_context(pixels):
        context = model.create_context(Frame(pixels), model.view)
        model.plan.run(context.tensors)
        return context

    cuts, partial_cuts, steady, rows = [], [], [], []
    for video in common.VIDEOS:
        contexts = list(map(compute_context, load_video(video)))
        pairs = zip(contexts, contexts[round(FPS / NETWORK_RATE) :], strict=False)
        steady += [compute_distances(model, *pair) for pair in pairs]
    for before, after, partly_new in (map(compute_context, images) for images in generate_cuts()):
        cuts.append(compute_distances(model, before, after))
        partial_cuts.append(compute_distances(model, before, partly_new))
    cases = cuts, partial_cuts, steady
    distances = {
        name: [np.array([row[name] for row in case]) for case in cases] for name in cuts[0]
    }
    for name, (at_cut, at_partial_cut, at_steady) in distances.items():
        threshold = np.quantile(at_steady, 1 - FALSE_ALARM_RATE)
        miss_rates = format_rate(at_cut <= threshold), format_rate(at_partial_cut <= threshold)
        rows.append([name, *miss_rates, f"{np.quantile(at_cut, 0.01) / threshold:.1f}×"])
    header = ["Features", "Cuts missed, %", "New bottom thirds missed, %", "Margin"]
    print_table(f"Change detection, at {FALSE_ALARM_RATE:.0%} false alarms", header, rows)
    actions = {"A keyframe starts": REFRESH_CHANGE, "The label is withdrawn": SCENE_CHANGE}
    rows = [
        [action, *(format_rate(values >= threshold) for values in distances["As shipped"])]
        for action, threshold in actions.items()
    ]
    header = ["Action", "Cuts", "New bottom thirds", "Same scene"]
    print_table("At the shipped thresholds, %", header, rows)


def measure_replay_cpu(method, model, peer):
    """Yield a row for each video. The two alternate each frame, so load and caches are equal."""
    for video in common.VIDEOS:
        frames, times_s = load_video(video), []
        pipeline = CountingPipeline(model, network_rate=NETWORK_RATE)
        replay = pipeline.replay_images([frame.copy() for frame in frames])
        for frame in frames:
            start_s = time.process_time()
            next(replay)
            middle_s = time.process_time()
            peer.classify(frame)
            times_s.append((middle_s - start_s, time.process_time() - middle_s))
        model_ms, peer_ms = 1000 * FPS * np.mean(times_s, axis=0)
        keyframe_rate = pipeline.job_count * FPS / len(frames)
        cells = common.format_values([keyframe_rate, model_ms, peer_ms])
        cells.append(f"{model_ms / peer_ms:.2f}×")
        yield method, video, *cells, f"{peer_ms * keyframe_rate / FPS:.1f}"


def measure_process_cpu(model_path):
    """Yield a row for each video, which one sender streams to the runtime and to the peer."""
    with LoopbackHarness() as harness:
        runtime = harness.start_runtime(model_path)
        sender, reader = harness.connect_peers()
        endpoints = harness.frames_endpoint, find_free_endpoint()
        processes = runtime, harness.start_process(*streaming.PEER_SERVER, "peer", *endpoints)
        sender.wait_for_subscriber()
        for video, correct_labels in VIDEO_LABELS.items():
            frames = load_video(video)
            before_s, duration_s = [*map(streaming.read_cpu_s, processes)], len(frames) / FPS
            for index in streaming.generate_ticks(FPS, duration_s):
                sender.send(build_raw_message(frames[index]))
            used_s = np.subtract([*map(streaming.read_cpu_s, processes)], before_s)
            model_ms, peer_ms = 1000 * used_s / duration_s
            correct = {m["frame"] for m in reader.collect_for(0.1) if m["label"] in correct_labels}
            cells = f"{model_ms:.0f}", f"{peer_ms:.0f}", f"{model_ms / peer_ms:.2f}×"
            yield video, *cells, f"{100 * len(correct) / len(frames):.0f}"


def measure_cuts(name, model, **settings):
    """Yield a row for each order of the two videos, joined end to end."""
    for first, second in permutations(VIDEO_LABELS):
        frames, cut_index = load_video(first) + load_video(second), len(load_video(first))
        published = list(CountingPipeline(model, **settings).replay_images(frames))
        labels = [(results[0].label, results[-1].label) for results in published[cut_index:]]
        stale_count = sum(bool(VIDEO_LABELS[first] & set(pair)) for pair in labels)
        is_new_label = [last in VIDEO_LABELS[second] for _, last in labels]
        delay = is_new_label.index(True) if any(is_new_label) else None
        runs = groupby(result.label or result.reason for result, *_ in published)
        yield name, f"{first}, {second}", stale_count, delay, " → ".join(key for key, _ in runs)


def main(*paths):
    common.print_machine()
    cv2.setNumThreads(1)
    methods = "accurate", "hybrid"
    paths = paths or [common.save_model(common.train_model("scenes8", m), m) for m in methods]
    models, peer = dict(zip(methods, map(scenewise.load, paths), strict=True)), Peer()
    report_change_detection(models["hybrid"])
    header = ["Method", "Video", "Keyframes a second", "scenewise", "Peer", "Time ratio"]
    rows = [row for name, model in models.items() for row in measure_replay_cpu(name, model, peer)]
    title = f"CPU at {FPS} frames a second without decoding, ms a second"
    print_table(title, [*header, "Peer at the keyframe rate"], rows)
    header = ["Video", "scenewise", "Peer", "Time ratio", "Frames with the correct label, %"]
    title = "`accurate` in `scenewise run`, CPU of the whole process, ms a second"
    print_table(title, header, measure_process_cpu(paths[0]))
    rows = [
        *measure_cuts("accurate", models["accurate"]),
        *measure_cuts("accurate, a forward pass of 0.4 s", models["accurate"], network_delay_s=0.4),
        *measure_cuts("hybrid", models["hybrid"], network_rate=NETWORK_RATE),
    ]
    header = ["Method", "Videos", "Frames of the old label", "Frames until the new", "Sequence"]
    print_table("After the cut between two videos", header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
