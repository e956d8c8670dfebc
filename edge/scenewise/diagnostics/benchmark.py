"""Benchmarks models on synthetic frames, and summarizes the profiler's timings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scenewise.common.config_parser import check_range
from scenewise.common.model_names import format_model_ids
from scenewise.diagnostics import profiler
from scenewise.imaging.frame import check_frame_size
from scenewise.inference.model import Model
from scenewise.pipeline.settings import PipelineSettings


class Latency(NamedTuple):
    """The median and 99th percentile of a time per frame."""

    median_ms: float
    p99_ms: float


@dataclass(frozen=True)
class BenchmarkResult:
    """Single-threaded timings, with the networks running on every frame."""

    models: Mapping[str, Model]
    size: tuple[int, int]  # width, height
    format: str
    frame_count: int
    fps: float
    total: Latency
    stages: dict[str, Latency]

    def to_json(self) -> dict[str, object]:
        """Return the object that `bench --json` prints."""
        ids = {name: model.id for name, model in self.models.items()}
        return {
            "model": next(iter(ids.values())),
            "size": self.size,
            "format": self.format,
            "frames": self.frame_count,
            **({} if "" in ids else {"models": ids}),
            **self.total._asdict(),
            "frames_a_second": self.fps,
            "stages": {stage: latency._asdict() for stage, latency in self.stages.items()},
        }

    def format_lines(self) -> Iterator[str]:
        """Yield a table of the latency of each stage, then the throughput."""
        frames = "{} frames of {}×{} {}".format(self.frame_count, *self.size, self.format)
        yield f"Model {format_model_ids(self.models)}, {frames}, one thread"
        latencies = self.stages | {profiler.TOTAL_STAGE: self.total}
        rows = {profiler.format_stage(stage): latency for stage, latency in latencies.items()}
        name_width = max(map(len, rows))
        yield f"{'stage':<{name_width}}  median ms  99th percentile"
        for name, latency in rows.items():
            yield f"{name:<{name_width}}  {latency.median_ms:9.3f}  {latency.p99_ms:15.3f}"
        yield f"One core labels {self.fps:.0f} frames a second."
        if any(map(PipelineSettings().uses_keyframes, self.models.values())):
            network_stages = self.stages.keys() & profiler.list_network_stages(self.models)
            # Sum the stages rather than subtract from the total, because the networks' time
            # varies by more than the other stages take.
            frame_ms, network_ms = (
                sum(self.stages[stage].median_ms for stage in stages)
                for stages in (self.stages.keys() - network_stages, network_stages)
            )
            yield (
                f"With keyframe inference, a frame takes {frame_ms:.1f} ms "
                f"and a forward pass {network_ms:.0f} ms."
            )


def run_benchmark(
    models: Mapping[str, Model], size: tuple[int, int], format: str, duration_s: float
) -> BenchmarkResult:
    """Time `models` for `duration_s` on frames of `size` (width, height).

    `format` is a pixel format or "jpeg".
    """
    check_frame_size(*size)
    check_range("--seconds", duration_s, 0, 600)
    frames = profiler.generate_synthetic_frames(*size, format)
    times_ms = profiler.profile_models(models, frames, format, duration_s)
    stages = {
        stage: Latency(float(np.median(samples_ms)), float(np.percentile(samples_ms, 99)))
        for stage, samples_ms in times_ms.items()
    }
    totals_ms, total = times_ms[profiler.TOTAL_STAGE], stages.pop(profiler.TOTAL_STAGE)
    fps = 1000 / float(np.mean(totals_ms))
    return BenchmarkResult(models, size, format, len(totals_ms), fps, total, stages)
