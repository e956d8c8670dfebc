"""Runs a recording through a camera pipeline, with the timing of a live stream."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple, TypeVar

from scenewise.decision.results import Results
from scenewise.errors import BadFrame
from scenewise.pipeline.camera_pipeline import CameraPipeline, PreprocessedFrame
from scenewise.pipeline.keyframe_scheduler import BackboneJob

Item = TypeVar("Item")


class TimedResults(NamedTuple):
    time_s: float  # when a live stream would publish them
    results: Results


def replay_frames(
    pipeline: CameraPipeline, frames: Iterable[tuple[float, PreprocessedFrame, Item]]
) -> Iterator[tuple[Item, list[TimedResults]]]:
    """Yield (item, decisions) for each (time in seconds, frame, caller's item) of `frames`.

    A frame has one decision, and a further one for each backbone job that revises it before the
    next frame. Each job takes `network_delay_s` of simulated time.
    """
    job: BackboneJob | None = None
    newest: tuple[Item, list[TimedResults]] | None = None

    def advance_to(end_s: float) -> Iterator[tuple[Item, list[TimedResults]]]:
        """Finish the jobs that end by `end_s`, then yield the newest frame's decisions."""
        nonlocal job
        if not newest:
            return
        while job and (now_s := job.started_s + pipeline.settings.network_delay_s) <= end_s:
            job.run()
            if results := pipeline.finish_job(job, now_s):
                newest[1].append(TimedResults(now_s, results))
            job = pipeline.scheduler.start_job(now_s)
        yield newest

    try:
        for frame_s, frame, item in frames:
            yield from advance_to(frame_s)
            newest = item, [TimedResults(frame_s, pipeline.process_frame(frame, frame_s, frame_s))]
            job = job or pipeline.scheduler.start_job(frame_s)
    except BadFrame:  # a truncated video still yields the frames before the truncation
        yield from advance_to(inf)
        raise
    yield from advance_to(inf)
