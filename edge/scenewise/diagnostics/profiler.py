"""Measures the inference time of models on this machine, in total and by stage."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import cycle
from math import inf
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from scenewise.imaging.frame import CHANNEL_COUNTS, PLANAR_FORMATS, Frame
from scenewise.inference.model import Model
from scenewise.media.images.reader import decode_jpeg
from scenewise.pipeline.camera_pipeline import CameraPipeline, PreprocessedFrame
from scenewise.pipeline.settings import PipelineSettings

TOTAL_STAGE = "whole frame"
# Stage names are keys of `bench --json`. These are the terms to print for them.
_STAGE_TITLES = {"shrink": "resize", "blindness": "image faults", "describe": "descriptor"}
_POOL_BYTES = 2**26  # larger than a processor's caches, since a camera's frame is never cached
_MAX_POOL_SIZE = 256
_BATCH_SIZE = 16  # frames timed by stage and in total alternate in batches, under the same load
_JPEG_QUALITY = 85


def generate_synthetic_frames(width: int, height: int, format: str) -> list[NDArray[np.uint8]]:
    """Return copies of a buffer of smooth noise, in a pixel format or as "jpeg"."""
    rows = height * 3 // 2 if format in PLANAR_FORMATS else height
    coarse_shape = rows // 8 + 1, width // 8 + 1, CHANNEL_COUNTS.get(format, 3)
    coarse = np.random.default_rng(0).integers(0, 256, coarse_shape)
    pixels = np.asarray(cv2.resize(coarse.astype(np.uint8), (width, rows)), np.uint8)
    if format == "jpeg":
        pixels = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
    return [pixels.copy() for _ in range(min(_POOL_BYTES // pixels.nbytes + 1, _MAX_POOL_SIZE))]


def list_network_stages(models: Mapping[str, Model]) -> set[str]:
    """Return the stages that keyframe inference runs only on keyframes."""
    return {step.stage for model in models.values() for step in model.plan.network_steps}


def format_stage(stage: str) -> str:
    """Return the title to print for a stage name, such as "resize" for "shrink"."""
    kind, separator, blocks = stage.partition(":")
    return _STAGE_TITLES.get(kind, kind) + separator + blocks


def profile_models(
    models: Mapping[str, Model], buffers: list[NDArray[np.uint8]], format: str, seconds: float
) -> dict[str, list[float]]:
    """Return, for each stage, the milliseconds that it took on each frame, summed over `models`.

    It cycles through `buffers` for about `seconds`, without keyframe inference. TOTAL_STAGE is
    timed separately, on a pipeline that is not instrumented.
    """
    times_ms: dict[str, list[float]] = defaultdict(list)
    frame_times_ms: dict[str, float] = defaultdict(float)

    def wrap_with_timer(stage: str, function: Callable) -> Callable:
        def run_timed(*arguments: Any) -> Any:
            start_s = time.perf_counter()
            result = function(*arguments)
            frame_times_ms[stage] += (time.perf_counter() - start_s) * 1000
            return result

        return run_timed

    def read_frame(buffer: NDArray[np.uint8]) -> Frame:
        return decode_jpeg(buffer.data) if format == "jpeg" else Frame(buffer, format)

    def process_frame(frame: PreprocessedFrame) -> None:
        pipeline.process_frame(frame, now_s := time.monotonic(), now_s)

    # The buffers are identical, so freeze detection must run without ever triggering.
    settings = PipelineSettings(network_rate=0, frozen_after_s=inf)
    pipeline = CameraPipeline(models, settings)
    timed_models = {name: model.instrument(wrap_with_timer) for name, model in models.items()}
    timed_pipeline = CameraPipeline(timed_models, settings)
    timed_read = wrap_with_timer("decode" if format == "jpeg" else "check frame", read_frame)
    timed_process = wrap_with_timer("decision", process_frame)

    def time_stages(buffer: NDArray[np.uint8]) -> None:
        timed_process(timed_pipeline.preprocess_frame(timed_read(buffer)))

    time_total = wrap_with_timer(
        TOTAL_STAGE, lambda buffer: process_frame(pipeline.preprocess_frame(read_frame(buffer)))
    )
    endless_buffers = cycle(buffers)
    pipeline.preprocess_frame(read_frame(next(endless_buffers)))  # builds the resize tables
    deadline_s = time.monotonic() + seconds
    while not times_ms or time.monotonic() < deadline_s:
        for time_frame in [time_stages] * _BATCH_SIZE + [time_total] * _BATCH_SIZE:
            time_frame(next(endless_buffers))
            for stage, elapsed_ms in frame_times_ms.items():
                times_ms[stage].append(elapsed_ms)
            frame_times_ms.clear()
    return times_ms
