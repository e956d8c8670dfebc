"""Replays labelled video segments: the frames to read, and the safety metrics of the decisions.

The metrics are of the labels that a vehicle would have received, after the temporal filter.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from scenewise.decision.temporal_filter import RESET_AFTER_S
from scenewise.errors import BadFrame
from scenewise.imaging.frame import Frame
from scenewise.media.file_discovery import format_path
from scenewise.media.recording import TIME_TOLERANCE_S, VideoReader
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.datasets.entry import DatasetEntry
from scenewise_trainer.evaluation.metrics import compute_ratio

# Frames per second that are searched for in the training data and scored under corruptions. The
# corruptions of one frame cost as much as dozens of clean frames.
SAMPLE_RATE = 2
LEAD_IN_S = RESET_AFTER_S  # replayed before a segment, so that the temporal filter has its history
MAX_SWITCH_GAP_S = 1.0  # after a longer unlabelled gap, the time of a scene change is unknown
_TOLERANCE_S = 1e-3

VideoKey = tuple[Path, str | None]  # a video and None, or a ROS recording and one of its topics


class DecisionInterval(NamedTuple):
    """The decision on one labelled frame, which is in effect from `start_s` until `end_s`."""

    start_s: float
    end_s: float
    ground_truth: str
    label: str | None  # None unless the status is `ok`
    is_unknown_class: bool = False  # the model lacks `ground_truth`, so every label is wrong

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def is_correct(self) -> bool:
        return self.label == self.ground_truth

    @property
    def is_wrong(self) -> bool:
        return self.label not in (None, self.ground_truth)


Timeline = Sequence[DecisionInterval]  # of one video, in time order


class SegmentFrame(NamedTuple):
    timestamp_s: float
    frame: Frame
    segment: DatasetEntry | None  # None for an unlabelled frame, such as one of the lead-in
    is_sampled: bool  # whether it is intact, and the first of its sampling period


class Decision(NamedTuple):
    """The label that the pipeline published at `time_s`, on a frame of `segment`."""

    time_s: float
    segment: DatasetEntry | None
    label: str | None


def read_segment_frames(
    video: VideoReader, segments: Sequence[DatasetEntry]
) -> Iterator[SegmentFrame]:
    """Yield the frames of `segments` and of their lead-ins. `segments` must be sorted by start."""
    starts_s, previous_period = [segment.start_s for segment in segments], None
    for timestamp_s, frame in _read_with_lead_ins(video, segments):
        time_s = timestamp_s + TIME_TOLERANCE_S
        segment = segments[bisect_right(starts_s, time_s) - 1]
        if not segment.start_s <= time_s < segment.end_s:
            yield SegmentFrame(timestamp_s, frame, None, False)
            continue
        period = segment, math.floor(time_s * SAMPLE_RATE)
        is_sampled = period != previous_period and not frame.is_corrupted
        yield SegmentFrame(timestamp_s, frame, segment, is_sampled)
        previous_period = period


def build_decision_intervals(
    decisions: Sequence[Decision], frame_period_s: float, classes: Container[str]
) -> Iterator[DecisionInterval]:
    """Yield the interval of each decision on a labelled frame. `classes` are the model's.

    A decision lasts until the next one. Before a gap or a skipped part, it lasts one frame period.
    """
    ends_s = [decision.time_s for decision in decisions[1:]]
    ends_s.append(decisions[-1].time_s + frame_period_s)
    for (start_s, segment, label), end_s in zip(decisions, ends_s, strict=True):
        if segment:
            if end_s - start_s > max(RESET_AFTER_S, 2 * frame_period_s):
                end_s = min(start_s + frame_period_s, segment.end_s)
            is_unknown_class = segment.label not in classes
            yield DecisionInterval(start_s, end_s, segment.label, label, is_unknown_class)


def _read_with_lead_ins(
    video: VideoReader, segments: Sequence[DatasetEntry]
) -> Iterator[tuple[float, Frame]]:
    """Yield (timestamp_s, frame) over all segments, and only then raise the first decoding error.

    Each segment has a lead-in. Two are read as one span if a seek between them would save little.
    """
    spans: list[list[float]] = []  # each is [start_s, end_s]
    for segment in segments:
        start_s = max(segment.start_s - LEAD_IN_S, 0)
        if spans and start_s <= spans[-1][1] + LEAD_IN_S:
            spans[-1][1] = segment.end_s
        else:
            spans.append([start_s, segment.end_s])
    first_error = None
    for start_s, end_s in spans:
        try:
            yield from video.read_frames(start_s, end_s)
        except BadFrame as error:
            first_error = first_error or error
    if first_error:
        raise first_error


def summarize_replay(timelines: Mapping[VideoKey, Timeline]) -> JsonObject | None:
    """Return the `replay` object of `--json`, or None if every timeline is empty.

    It has the metrics over all videos, and under `videos` the metrics of each, worst first.
    """
    timelines = {video: timeline for video, timeline in timelines.items() if timeline}
    if not timelines:
        return None
    topic_counts = Counter(path for path, _ in timelines)
    rows: list[JsonObject] = [
        {"file": format_path(path) + (f":{topic}" if topic_counts[path] > 1 else "")}
        | _compute_metrics([timeline])
        for (path, topic), timeline in timelines.items()
    ]
    rows.sort(key=lambda row: (-row["wrong_s_per_hour"], row["answered"] or 0))
    overall = _compute_metrics(list(timelines.values()))
    del overall["longest_wrong_at_s"]  # a timestamp is meaningless without its video
    return overall | {"worst": rows[0]["file"], "videos": rows}


def _compute_metrics(timelines: Sequence[Timeline]) -> JsonObject:
    """Return the coverage, the time with a wrong label, and the delays after scene changes."""
    intervals = list(chain(*timelines))
    total_s = sum(interval.duration_s for interval in intervals)
    wrong_s = sum(interval.duration_s for interval in intervals if interval.is_wrong)
    wrong_runs = chain(*map(_find_wrong_runs, timelines))
    longest_wrong_s, longest_wrong_start_s = max(wrong_runs, default=(0.0, None))
    known = [interval for interval in intervals if not interval.is_unknown_class]
    covered_s = sum(interval.duration_s for interval in known if interval.label is not None)
    switches = list(chain(*map(_measure_switch_delays, timelines)))
    delays_s = [delay_s for delay_s in switches if delay_s is not None]
    return {
        "seconds": total_s,
        "foreign_s": sum(part.duration_s for part in intervals if part.is_unknown_class),
        "answered": compute_ratio(covered_s, sum(interval.duration_s for interval in known)),
        "wrong_s": wrong_s,
        "wrong_s_per_hour": 3600 * wrong_s / total_s,
        "longest_wrong_s": longest_wrong_s,
        "longest_wrong_at_s": longest_wrong_start_s,
        "switches": len(switches),
        "missed_switches": len(switches) - len(delays_s),
        "median_switch_delay_s": median(delays_s) if delays_s else None,
        "longest_switch_delay_s": max(delays_s, default=None),
    }


def _find_wrong_runs(timeline: Timeline) -> list[tuple[float, float]]:
    """Return (duration_s, start_s) of each continuous period with a wrong label."""
    runs: list[list[float]] = []  # each is [start_s, end_s]
    for interval in (interval for interval in timeline if interval.is_wrong):
        if runs and interval.start_s <= runs[-1][1] + _TOLERANCE_S:
            runs[-1][1] = interval.end_s
        else:
            runs.append([interval.start_s, interval.end_s])
    return [(end_s - start_s, start_s) for start_s, end_s in runs]


def _measure_switch_delays(timeline: Timeline) -> Iterator[float | None]:
    """Yield the seconds from each scene change to the first correct label.

    The delay is None if the new scene ends without a correct label. Classes that the model lacks
    count as unlabelled time.
    """
    change_s = None  # the time of the change that is still waiting for a correct label
    for previous, current in pairwise(part for part in timeline if not part.is_unknown_class):
        is_adjacent = current.start_s - previous.end_s <= MAX_SWITCH_GAP_S + _TOLERANCE_S
        if current.ground_truth != previous.ground_truth or not is_adjacent:
            if change_s is not None:
                yield None
            change_s = current.start_s if is_adjacent else None
        if change_s is not None and current.is_correct:
            yield current.start_s - change_s
            change_s = None
    if change_s is not None:
        yield None
