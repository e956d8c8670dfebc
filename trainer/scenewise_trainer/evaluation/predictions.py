"""A model's prediction for one labelled sample: the input of every metric and report."""

from dataclasses import dataclass
from pathlib import Path

from scenewise.decision.results import Result


@dataclass(frozen=True, slots=True)
class SamplePrediction:
    file: Path
    seconds: float | None  # the timestamp of a video frame; None for an image file
    ground_truth: str
    group: int  # shared by the samples of one recording, and by exact duplicates
    result: Result  # for this sample alone, without temporal filtering
    topic: str | None = None  # of a ROS recording
    group_name: str | None = None  # from the CSV's `group` column
