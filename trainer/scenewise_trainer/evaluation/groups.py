"""Metrics for each location or recording, because errors cluster by location."""

from collections import defaultdict
from collections.abc import Sequence

from scenewise.media.file_discovery import format_path
from scenewise.model_format.manifest import JsonObject
from scenewise_trainer.evaluation.predictions import SamplePrediction
from scenewise_trainer.evaluation.tasks import EvaluationTask

UNGROUPED = {"name": None, "file": None}  # identifies the row of the images that are in no group


def summarize_groups(
    task: EvaluationTask, predictions: Sequence[SamplePrediction]
) -> list[JsonObject]:
    """Return one row per group, worst first. Ungrouped images share a last row without a name."""
    identities, members = identify_groups(predictions), _split_by_group(predictions)
    rows = [identities[group] | task.summarize_group(members[group]) for group in identities]
    rows.sort(key=lambda row: row["file"])  # breaks the ties of the next sort, which is stable
    rows.sort(key=task.measure_group_error, reverse=True)
    if rows and (ungrouped := [sample for sample in predictions if sample.group not in identities]):
        rows.append(UNGROUPED | task.summarize_group(ungrouped))
    return rows


def identify_groups(predictions: Sequence[SamplePrediction]) -> dict[int, JsonObject]:
    """Return each group's `name` in the CSV and its first `file`, by group ID.

    A single image file without a group name is ungrouped, and is omitted.
    """
    identities = {}
    for group, members in _split_by_group(predictions).items():
        # A merged group has several names. Of two spellings, the one that sorts first is kept.
        spellings = sorted({sample.group_name for sample in members if sample.group_name})
        names = sorted({name.casefold(): name for name in reversed(spellings)}.values())
        if names or len(members) > 1 or members[0].seconds is not None:
            first_file = format_path(min(sample.file for sample in members))
            identities[group] = {"name": ", ".join(names) or None, "file": first_file}
    return identities


def _split_by_group(predictions: Sequence[SamplePrediction]) -> dict[int, list[SamplePrediction]]:
    members = defaultdict(list)
    for sample in predictions:
        members[sample.group].append(sample)
    return members
