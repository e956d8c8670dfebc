"""`scenewise classify`: label images, directories and videos."""

import argparse
import logging
from contextlib import closing
from itertools import takewhile
from pathlib import Path

from scenewise.batch.classification import FailedFile, LabelledFrame
from scenewise.batch.job import BatchOutputs, run_batch_job
from scenewise.commands import options
from scenewise.common.model_names import split_model_argument, validate_model_paths
from scenewise.common.sanitization import escape_unprintable
from scenewise.diagnostics.sharing_report import log_shared_stages
from scenewise.errors import ScenewiseError
from scenewise.inference.model_set import load
from scenewise.media.file_discovery import format_path

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="[NAME=]MODEL", help="a model file, or several by name")
    add("files", nargs="+", metavar="FILE", help="an image, video, ROS bag or directory")
    add("--json", action="store_true", help="print one label message per line")
    add("--annotate", type=Path, metavar="OUT.mp4", help="also draw the labels into a video")
    add("--csv", type=Path, metavar="FILE", help="also write a table, with one row per frame")
    add("--geojson", type=Path, metavar="FILE", help="also write a map of the labels")
    options.add_topic_argument(parser)
    options.add_view_arguments(parser)
    options.add_threshold_argument(parser, per_model=True)
    options.add_keyframe_arguments(parser, is_replay=True)
    options.add_provider_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Print one line per frame. Return 1 if any input was unreadable."""
    model_paths, input_paths = _split_models_and_inputs([args.model, *args.files])
    models = load(model_paths, thresholds=dict(args.threshold), provider=args.provider)
    settings = options.build_replay_settings(args)
    log_shared_stages(models, settings)
    outputs = BatchOutputs(args.csv, args.geojson, args.annotate, needs_positions=args.json)
    exit_code = 0
    with closing(run_batch_job(models, input_paths, settings, outputs, args.topic)) as results:
        for result in results:
            if isinstance(result, FailedFile):
                log.error("%s: %s", escape_unprintable(format_path(result.path)), result.cause)
                exit_code = 1
            else:
                print(_format_json(result) if args.json else _format_line(result))
    return exit_code


def _split_models_and_inputs(arguments: list[str]) -> tuple[dict[str, str], list[Path]]:
    """Return the model paths by name, and the input paths that follow them.

    The models are all leading NAME=MODEL arguments, or else the first argument, unnamed.
    """
    named_models = takewhile(lambda pair: pair[0], map(split_model_argument, arguments))
    models = [*named_models] or [("", arguments[0])]
    if not (inputs := arguments[len(models) :]):
        raise ScenewiseError("There is nothing to label. Give a FILE after the models.")
    return validate_model_paths(models), [*map(Path, inputs)]


def _format_json(result: LabelledFrame) -> str:
    latitude, longitude = result.position or (None, None)
    source = {"file": str(result.path), "seconds": result.rounded_timestamp_s}
    return result.message.to_json(**source, latitude=latitude, longitude=longitude)


def _format_line(result: LabelledFrame) -> str:
    timestamp = "" if result.timestamp_s is None else f" {result.timestamp_s:7.2f} s"
    summary = result.message.format_summary()
    return escape_unprintable(f"{format_path(result.path)}{timestamp}  {summary}")
