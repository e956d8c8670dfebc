"""The entry point of active learning: from unlabelled data to directories of frames to label."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from scenewise.common.config_parser import check_range
from scenewise.errors import ScenewiseError
from scenewise.imaging.view import Region, View
from scenewise.inference.model_set import load
from scenewise_trainer.active_learning import writer
from scenewise_trainer.active_learning.candidates import CandidateScanner, create_embedder
from scenewise_trainer.active_learning.diversity_sampling import build_pool, select_candidates
from scenewise_trainer.datasets.suggestion_names import is_suggested
from scenewise_trainer.datasets.unlabelled import read_unlabelled_entries
from scenewise_trainer.datasets.validation import warn_about_read_errors
from scenewise_trainer.evaluation.leakage import TrainingRecord

DEFAULT_COUNT, MAX_COUNT = 100, 2000
DEFAULT_METHOD = "hybrid"


class SuggestionResult(NamedTuple):
    suggestions: list[writer.Suggestion]
    view: View
    frame_count: int  # of all scanned frames
    unusable_count: int  # of those that are corrupted or have an image fault


def suggest_frames(
    paths: Sequence[Path],
    output_directory: Path,
    *,
    count: int = DEFAULT_COUNT,
    model_path: Path | None = None,
    method: str = DEFAULT_METHOD,
    topic: str | None = None,
    rotate: int | None = None,
    region: Region | None = None,
) -> SuggestionResult:
    """Select at most `count` frames to label, and write them under the new `output_directory`.

    With a model, frames on which it abstains are preferred, and each is filed under its predicted
    class. Otherwise frames are clustered by the features of `method`. Unreadable files are logged
    and skipped. Raise ScenewiseError for an invalid argument, or if there is nothing to label.
    """
    check_range("--count", count, 1, MAX_COUNT)
    writer.check_output_directory(output_directory)
    entries = read_unlabelled_entries(paths, topic)
    entries = [entry for entry in entries if not is_suggested(entry.path)]
    model = load(model_path) if model_path else None
    if model and model.grid_shape:
        raise ScenewiseError(
            f"{model_path} is a grid model, which trains on masks and not on class directories. "
            "Remove --model to select diverse frames to draw masks on."
        )
    view = (model.view if model else View()).with_overrides(rotate, region)
    scanner = CandidateScanner(entries, count, create_embedder(model, method), view)
    # A distilled model's record includes unlabelled data, which is what most needs labels.
    is_distilled = model and (model.file.manifest.teaching or {}).get("taught")
    labelled = TrainingRecord(model.file) if model and not is_distilled else None
    with threadpool_limits(1):  # the frames are already processed in parallel
        pool = build_pool(scanner.scan(labelled), count)
    warn_about_read_errors(scanner.read_errors)
    if not pool:
        raise ScenewiseError(
            "The data has nothing to label: every frame has an image fault, is unreadable, was "
            "suggested before, or is among the model's training images. Give other data."
        )
    selection, burst_ids = select_candidates(pool, count), scanner.compute_burst_ids()
    suggestions = writer.write_suggestions(
        selection, output_directory, scanner.file_digests, burst_ids, view
    )
    return SuggestionResult(suggestions, view, scanner.frame_count, scanner.unusable_count)
