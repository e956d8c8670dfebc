"""`scenewise suggest`: select the frames most worth labelling, and sort them into directories."""

import argparse
import json
import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from scenewise.commands import options
from scenewise.common.formatting import format_count, format_table
from scenewise.common.sanitization import escape_unprintable
from scenewise.imaging.view import View
from scenewise.media.file_discovery import format_path
from scenewise_trainer.active_learning import api
from scenewise_trainer.active_learning.writer import Suggestion
from scenewise_trainer.datasets.folds import FOLD_COUNT
from scenewise_trainer.datasets.suggestion_names import parse_recording_id
from scenewise_trainer.datasets.training_view import format_view_flags

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, nargs="+", metavar="DATA", help="videos, images or directories")
    add("--out", type=Path, required=True, metavar="DIR", help="a new directory to write")
    add("--count", type=int, default=api.DEFAULT_COUNT, metavar="N", help="default: %(default)s")
    add_source = parser.add_mutually_exclusive_group().add_argument
    add_source("--model", type=Path, help="prefer frames it abstains on; sort by its predictions")
    methods = "hybrid", "texture", "accurate"
    method_help = "the features to cluster by; accurate needs a download (default: %(default)s)"
    add_source("--method", choices=methods, default=api.DEFAULT_METHOD, help=method_help)
    add("--json", action="store_true", help="print one JSON object per selected frame")
    options.add_topic_argument(parser)
    options.add_view_arguments(parser)


def run(args: argparse.Namespace) -> None:
    result = api.suggest_frames(
        args.data,
        args.out,
        count=args.count,
        model_path=args.model,
        method=args.method,
        topic=args.topic,
        rotate=args.rotate,
        region=args.region,
    )
    lines = _format_summary(result, args.out, has_model=bool(args.model))
    if not args.json:
        print(*lines, sep="\n")
        return
    for line in lines:
        log.info("%s", line)
    for (file, topic, seconds, _, decision), output_path in result.suggestions:
        row = {"file": str(file), "topic": topic, "seconds": seconds, "saved": str(output_path)}
        row |= {key: getattr(decision, key, None) for key in ("status", "reason", "best")}
        print(json.dumps(row))


def _format_summary(result: api.SuggestionResult, path: Path, has_model: bool) -> Iterator[str]:
    """Yield a table of the directories under `path`, and the next steps towards a model."""
    by_directory: dict[str, list[Suggestion]] = defaultdict(list)
    for suggestion in result.suggestions:
        by_directory[suggestion.output_path.parent.name].append(suggestion)
    frames = format_count(result.frame_count, "scanned frame")
    unusable = f", {result.unusable_count:,} of them unusable" if result.unusable_count else ""
    yield f"Selected {len(result.suggestions):,} of {frames}{unusable}"
    rows: list[tuple[str, ...]] = [("directory", "frames", "recordings", "abstained")]
    for name, suggestions in sorted(by_directory.items()):
        abstained_count = sum(candidate.weight == 1 for candidate, _ in suggestions)  # 1: no label
        counts = len(suggestions), _count_recordings(suggestions), abstained_count
        rows.append((escape_unprintable(name), *map(str, counts)))
    yield from format_table([row if has_model else row[:-1] for row in rows])
    quoted_directory = escape_unprintable(shlex.quote(format_path(path)))
    if has_model:
        # EARLIER-DATA may hold suggestions from before the model's view was chosen.
        flags = "" if result.view == View() else f" {format_view_flags(result.view)}"
        yield "The directories are the model's predictions. Move each wrong frame, and then run:"
        yield f"  scenewise train EARLIER-DATA {quoted_directory}{flags} --out new.model"
        return
    yield "Name each directory after its class, merge those of one class, and move misfiled frames."
    yield f"Keep the file names, and at least {FOLD_COUNT} frames in each class. Then run:"
    yield f"  scenewise train {quoted_directory} --out scenes.model"
    if any(_count_recordings(suggestions) == 1 for suggestions in by_directory.values()):
        yield "A class with only one recording can be trained, but not cross-validated."


def _count_recordings(suggestions: list[Suggestion]) -> int:
    """Return the number of recordings or bursts. An image that is in neither counts as one."""
    return len({parse_recording_id(path) or path for _, path in suggestions})
