"""`scenewise watch`: print the labels that a runtime publishes."""

import argparse
import logging

from scenewise.commands import options
from scenewise.common.sanitization import escape_unprintable
from scenewise.transport import LABELS_ENDPOINT
from scenewise.transport.label_message import LabelMessage
from scenewise.transport.subscriber import subscribe

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("endpoint", nargs="?", default=LABELS_ENDPOINT, metavar="ENDPOINT", help="(%(default)s)")
    add("--json", action="store_true", help="print whole messages, one per line")
    add("--camera", metavar="NAME", help="show only this camera")
    options.add_key_arguments(parser, binds_socket=False)


def run(args: argparse.Namespace) -> None:
    """Print one line per label message, until interrupted."""
    with subscribe(args.endpoint, args.camera, args.keys) as subscriber:
        for index, message in enumerate(subscriber):
            if index == 0 and message.reason == "expired":
                log.warning(
                    "Nothing from %s yet. Is `scenewise run` publishing there%s?",
                    args.endpoint,
                    ", with a camera of that name" if args.camera else "",
                )
            print(message.to_json() if args.json else _format_line(message), flush=True)


def _format_line(message: LabelMessage) -> str:
    frame = "" if message.frame is None else message.frame
    return escape_unprintable(f"{message.camera or '-'} {frame:>7}  {message.format_summary()}")
