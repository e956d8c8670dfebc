"""`scenewise train`: train on labelled images and videos, and write one model file."""

import argparse
import json
import logging
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from scenewise.backends.execution_provider import Provider
from scenewise.commands import options
from scenewise.diagnostics.claims import format_claim, list_validation_warnings
from scenewise.diagnostics.training_summary import (
    format_distillation_summary,
    format_training_summary,
)
from scenewise.errors import ScenewiseError
from scenewise.inference.model_set import load
from scenewise.media.file_discovery import format_path
from scenewise_trainer import report
from scenewise_trainer.commands import outputs
from scenewise_trainer.evaluation.results import build_results
from scenewise_trainer.evaluation.scoring import ScoringResult
from scenewise_trainer.mpi.cluster import join_job
from scenewise_trainer.recipe import BUILT_IN_RECIPES
from scenewise_trainer.training.api import TrainingResult, train_model
from scenewise_trainer.training.options import TrainingOptions

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    add = parser.add_argument
    add(
        "data",
        type=Path,
        nargs="+",
        metavar="DATA",
        help="a directory of class directories, or a CSV; several are joined by class name",
    )
    add("--out", type=Path, required=True, metavar="MODEL", help="the model file to write")
    add(
        "--method",
        default=TrainingOptions.method,
        metavar="NAME|FILE.toml",
        help=f"{', '.join(BUILT_IN_RECIPES)}, or a recipe of your own (default: %(default)s)",
    )
    add(
        "--precision",
        type=float,
        default=TrainingOptions.precision,
        metavar="P",
        help="the fraction of `ok` labels that must be right at a new place (default: %(default)g)",
    )
    add(
        "--unlabelled",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="images or videos with no labels, on which `accurate` is distilled into the model; "
        "may be repeated",
    )
    add(
        "--legend",
        type=Path,
        metavar="FILE.csv",
        help="train a grid model: DATA lists file,mask,group and this lists value,label",
    )
    add("--grid", metavar="COLUMNSxROWS", help="a grid model's cells (default: 12x8)")
    add("--seed", type=int, default=0, metavar="N")
    outputs.add_arguments(parser)
    add("--copies", type=int, metavar="N", help="augmented copies of each image; 0 for none")
    add("--any-heading", action="store_true", help="for cameras that look down")
    add(
        "--featureless",
        action="append",
        default=[],
        type=format_path,
        metavar="CLASS",
        help="a class that can look like a covered lens, such as calm water; may be repeated",
    )
    add(
        "--video-rate",
        type=float,
        default=TrainingOptions.video_rate,
        metavar="R",
        help="frames sampled from each second of video (default: %(default)g)",
    )
    add(
        "--cache-gb",
        type=float,
        default=TrainingOptions.cache_gb,
        metavar="GB",
        help="the descriptor cache's size cap; SCENEWISE_CACHE moves it (default: %(default)g)",
    )
    options.add_provider_argument(parser)
    options.add_topic_argument(parser)
    options.add_view_arguments(parser)
    options.add_threshold_argument(parser)


def run(args: argparse.Namespace) -> None:
    """Train and write the model. Only then print the summary, and write any report."""
    with join_job() as cluster:
        training_options = cluster.run_on_root(lambda: _parse_options(args))
        cluster.run_on_root(lambda: outputs.check_report_path(args.report, args.out))
        result = train_model(args.data, args.out, training_options, cluster)
        cluster.run_on_root(lambda: _write_outputs(args, result))


def _parse_options(args: argparse.Namespace) -> TrainingOptions:
    """Return the options in `args`. Most fields take the flag of the same name as it is."""
    values: dict[str, Any] = vars(args) | {
        "thresholds": dict(args.threshold),
        "provider": Provider.parse(args.provider),
        "grid_shape": None if args.grid is None else _parse_grid_shape(args.grid),
    }
    return TrainingOptions(**{field.name: values[field.name] for field in fields(TrainingOptions)})


def _parse_grid_shape(text: str) -> tuple[int, int]:
    """Return (rows, columns) from text of the form COLUMNSxROWS."""
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×]\s*([0-9]{1,9})\s*", text)):
        raise ScenewiseError(f"--grid is {text!r}. Give columns and then rows, as in 12x8.")
    return int(match[2]), int(match[1])


def _write_outputs(args: argparse.Namespace, result: TrainingResult) -> None:
    """Print the summary or the JSON results, and write the HTML report if `args` asks for one."""
    manifest = result.manifest
    if args.json:  # standard output is then reserved for the JSON
        for line in (format_claim(manifest), *list_validation_warnings(manifest)):
            log.warning("%s", line)
        for line in format_distillation_summary(manifest):
            log.info("%s", line)
        log.info("Wrote %s", args.out)
    else:
        print(*format_training_summary(manifest), f"Wrote {args.out}", sep="\n", flush=True)
    if not (args.json or args.report):
        return
    model = load(result.model_path)
    scoring = ScoringResult(list(result.predictions), corrupted_files=result.read_errors)
    data_name = " + ".join(map(format_path, args.data))
    results = build_results(model, data_name, model.view, scoring, cross_validated=True)
    if args.json:
        print(json.dumps(results, allow_nan=False), flush=True)
    if args.report:
        report.write_report(args.report, results, model, model.view, scoring.predictions)
