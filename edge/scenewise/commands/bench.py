"""`scenewise bench`: measure inference time per frame on this machine, by stage."""

import argparse
import json
import re

from scenewise.commands import options
from scenewise.common.model_names import split_model_argument, validate_model_paths
from scenewise.diagnostics.benchmark import run_benchmark
from scenewise.diagnostics.sharing_report import log_shared_stages
from scenewise.imaging.frame import CHANNEL_COUNTS
from scenewise.inference.model_set import load
from scenewise.pipeline.settings import PipelineSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="+", metavar="[NAME=]MODEL", help="a model file, or several by name")
    add("--size", type=_parse_size, default="640x480", metavar="WxH", help="in pixels (640x480)")
    add("--format", type=str.lower, choices=(*CHANNEL_COUNTS, "jpeg"), default="bgr", help="(bgr)")
    add("--seconds", type=float, default=3, metavar="S", help="how long to run (%(default)s)")
    options.add_provider_argument(parser)
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    """Print the benchmark's result as a table or as JSON."""
    model_paths = validate_model_paths(map(split_model_argument, args.model))
    models = load(model_paths, provider=args.provider)
    log_shared_stages(models, PipelineSettings())
    result = run_benchmark(models, args.size, args.format, args.seconds)
    print(json.dumps(result.to_json()) if args.json else "\n".join(result.format_lines()))


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,3})[xX×]([1-9][0-9]{0,3})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, each under 10000.")
    return int(match[1]), int(match[2])
