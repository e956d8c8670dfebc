"""`scenewise run`: label camera frames and publish the labels."""

import argparse
import signal
from functools import partial
from pathlib import Path

from scenewise.commands import options
from scenewise.common import process
from scenewise.runtime.config import Config, load_config
from scenewise.runtime.overrides import parse_overrides
from scenewise.runtime.service import Service
from scenewise.transport import FRAMES_ENDPOINT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_seconds = partial(add, type=float, metavar="S")
    add("model", nargs="*", metavar="[NAME=]MODEL", help="model files, which SIGHUP reloads")
    options.add_require_argument(parser)
    add("--config", type=Path, metavar="FILE.toml", help="settings, which the flags override")
    add(
        "--frames",
        action="append",
        metavar="ENDPOINT",
        help=f"connect to a PUB sender; may be repeated (with no input, {FRAMES_ENDPOINT})",
    )
    add("--listen", metavar="ENDPOINT", help="bind for imageZMQ's REQ senders")
    add(
        "--source",
        action="append",
        metavar="[NAME=]SOURCE",
        help="open a device, URL, file, directory or raw:SIZE:FORMAT:COMMAND; may be repeated",
    )
    add("--loop", action="store_true", help="play file sources in a loop")
    options.add_topic_argument(parser)
    add("--labels", metavar="ENDPOINT", help=f"where to publish ({Config.labels})")
    add_seconds("--timeout", help=f"input timeout for no_signal ({Config.timeout:g})")
    add_seconds(
        "--frozen-after",
        help=f"seconds of a frozen view before blind, or 0 for never ({Config.frozen_after:g})",
    )
    add_seconds("--late-after", help="frame delay before no_signal, or 0 for never (the timeout)")
    add("--rate", type=float, metavar="HZ", help="the maximum inference rate per camera")
    options.add_keyframe_arguments(parser, is_replay=False)
    options.add_provider_argument(parser)
    options.add_view_arguments(parser)
    options.add_threshold_argument(parser, per_model=True)
    options.add_key_arguments(parser, binds_socket=True)
    add("--plain-frames", action="store_true", help="use the keys for labels only, not for frames")
    add("--record", metavar="DIR", help="record every label and a sample of the frames")
    add("--record-mb", type=float, metavar="MB", help=f"its size limit ({Config.record_mb:g})")
    add("--metrics", metavar="[HOST:]PORT", help="serve Prometheus metrics")
    add("--mavlink", metavar="LINK", help="send to udpout:HOST:PORT, tcp:HOST:PORT or DEVICE,BAUD")
    add("--mavlink-camera", metavar="NAME", help="the camera that it reports, if there are several")


def run(args: argparse.Namespace) -> None:
    """Run the service until SIGTERM or SIGINT, then exit the process."""
    config = load_config(args.config, **parse_overrides(vars(args)), thresholds=args.threshold)
    service = Service(config)
    signal.signal(signal.SIGTERM, lambda *_: service.stop())
    signal.signal(signal.SIGINT, lambda *_: service.stop())
    signal.signal(signal.SIGHUP, lambda *_: service.reload())
    process.filter_native_stderr()
    process.tune_for_labelling()
    service.run()
    process.exit_now()  # the service has closed its inputs and outputs
