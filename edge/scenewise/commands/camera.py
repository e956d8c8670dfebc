"""`scenewise camera`: send frames from a camera, video or directory."""

import argparse
import os
import signal
import sys

from scenewise.commands import options
from scenewise.common import process
from scenewise.common.sanitization import redact_credentials
from scenewise.errors import ScenewiseError
from scenewise.sources.publisher import PublisherConfig, publish_source
from scenewise.transport import FRAMES_ENDPOINT, TIMEOUT_S


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_source = parser.add_mutually_exclusive_group(required=True).add_argument
    add_source(
        "source", nargs="?", metavar="SOURCE", help="a device, URL, path or raw:SIZE:FORMAT:COMMAND"
    )
    add_source(
        "--source-env", metavar="VARIABLE", help="read SOURCE from $VARIABLE, hidden from `ps`"
    )
    add("--frames", default=FRAMES_ENDPOINT, metavar="ENDPOINT", help="where to bind (%(default)s)")
    add("--name", default="camera0", help="the camera's name in the labels (%(default)s)")
    add("--loop", action="store_true", help="play files in a loop")
    add("--fps", type=float, help="play files at this rate (a video's own; 10 for images)")
    add("--jpeg", type=int, metavar="QUALITY", help="compress, for a network; 85 is a good value")
    add(
        "--late-after",
        type=float,
        default=TIMEOUT_S,
        metavar="S",
        help="delay at which a live source is reopened, or 0 for never (%(default)g)",
    )
    options.add_topic_argument(parser)
    options.add_key_arguments(parser, binds_socket=True)


def run(args: argparse.Namespace) -> int:
    """Publish frames until the source ends or SIGTERM. Return 1 if a file was unreadable."""
    config = PublisherConfig(
        camera_name=args.name,
        endpoint=args.frames,
        loop=args.loop,
        fps=args.fps,
        jpeg_quality=args.jpeg,
        max_delay_s=args.late_after,
        topic=args.topic,
        keys=args.keys,
        insecure=args.insecure,
    )
    spec = args.source if args.source_env is None else _pop_source_variable(args.source_env)
    # SystemExit unwinds the stack, which also terminates the subprocess of a `raw:` source.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    unreadable_count = publish_source(spec, config, on_connected=process.filter_native_stderr)
    return int(unreadable_count > 0)


def _pop_source_variable(variable: str) -> str:
    """Return an environment variable, and unset it so that a `raw:` command cannot inherit it."""
    if spec := os.environ.pop(variable, ""):
        return spec
    raise ScenewiseError(
        f"The environment variable {redact_credentials(variable)} is empty or not set. "
        "Set it to the camera's source, and pass only its name to --source-env."
    )
