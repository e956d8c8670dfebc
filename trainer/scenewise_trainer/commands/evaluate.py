"""`scenewise evaluate`: score a model on labelled images and videos."""

import argparse
import json
import logging
from pathlib import Path

from scenewise.commands import options
from scenewise_trainer.commands import outputs
from scenewise_trainer.evaluation import text_report
from scenewise_trainer.evaluation.api import evaluate_model
from scenewise_trainer.report import write_report

log = logging.getLogger(__name__)

REGRESSION_STATUS = 3  # an exit status; errors give 1 and 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    data_help = "a directory of class directories, or a CSV; for a grid, a CSV of file,mask"
    add("data", type=Path, metavar="DATA", help=data_help)
    against_help = f"compare with an older model; a significant loss exits with {REGRESSION_STATUS}"
    add("--against", type=Path, metavar="OLD", help=against_help)
    outputs.add_arguments(parser)
    add("--corruptions", action="store_true", help="also score under noise, blur, haze and more")
    add("--seed", type=int, default=0, metavar="N", help="the random seed of the corruptions")
    add("--include-trained", action="store_true", help="also score the model's training data")
    options.add_topic_argument(parser)
    options.add_view_arguments(parser)
    options.add_threshold_argument(parser)
    options.add_keyframe_arguments(parser, is_replay=True)
    options.add_provider_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Evaluate, print the results, write the report, and return the exit status."""
    outputs.check_report_path(args.report, args.model)
    evaluation = evaluate_model(
        args.model,
        args.data,
        baseline_path=args.against,
        settings=options.build_replay_settings(args),
        thresholds=dict(args.threshold),
        topic=args.topic,
        provider=args.provider,
        include_trained=args.include_trained,
        include_corruptions=args.corruptions,
        seed=args.seed,
    )
    task, results = evaluation.task, evaluation.results
    if args.json:
        losses = text_report.format_losses(task, results["against"])
        for line in (*text_report.format_warnings(task, results), *losses):
            log.warning("%s", line)
        print(json.dumps(results, allow_nan=False))
    else:
        print(*text_report.format_evaluation(task, results), sep="\n")
    if args.report:
        write_report(args.report, results, task.model, evaluation.view, evaluation.predictions)
    return REGRESSION_STATUS if evaluation.has_regression else 0
