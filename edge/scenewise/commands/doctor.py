"""`scenewise doctor`: check this machine and a runtime configuration."""

import argparse
import platform
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from scenewise.commands import options
from scenewise.common.sanitization import escape_unprintable
from scenewise.doctor.runner import run_checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="*", metavar="[NAME=]MODEL", help="run each model's self-test")
    add("--config", type=Path, metavar="FILE.toml", help="check everything in this settings file")
    add("--source", action="append", metavar="[NAME=]SOURCE", help="capture a camera's frame")
    add("--frames", action="append", metavar="ENDPOINT", help="receive a frame from a PUB sender")
    add("--listen", metavar="ENDPOINT", help="receive a frame from a REQ sender")
    add("--labels", metavar="ENDPOINT", help="check that a runtime publishes there, or could")
    add("--mavlink", metavar="LINK", help="check that this link can be opened")
    add("--mavlink-camera", metavar="NAME", help="the camera that it reports, if there are several")
    add("--metrics", metavar="[HOST:]PORT", help="check that metrics are served there, or could be")
    add("--record", metavar="DIR", help="check that a recording can be written there")
    add("--snapshot", type=Path, metavar="FILE.png", help="save the model's input from each camera")
    add("--no-io", action="store_true", help="open no camera, endpoint or output")
    options.add_require_argument(parser)
    options.add_provider_argument(parser)
    options.add_topic_argument(parser)
    options.add_view_arguments(parser)
    options.add_key_arguments(parser, binds_socket=True)


def run(args: argparse.Namespace) -> int:
    """Print one line per check. Return 1 if any check failed."""
    print(f"scenewise {version('scenewise')} on Python {platform.python_version()}")
    counts: Counter[str] = Counter()
    results = run_checks(vars(args), args.config, args.snapshot, allow_io=not args.no_io)
    for status, subject, message in results:
        counts[status] += 1
        print(escape_unprintable(f"{status:<5} {subject:<12} {message}"), flush=True)
    print(f"{counts['FAIL']} failed, {counts['warn']} with warnings")
    return int(counts["FAIL"] > 0)
