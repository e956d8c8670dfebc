"""`scenewise explain`: draw the contribution of each region of a frame to its two best classes."""

import argparse
import json
import logging
from pathlib import Path

from scenewise.commands import options
from scenewise.common.formatting import format_percent, format_table
from scenewise.common.sanitization import escape_unprintable
from scenewise_trainer.attribution.api import explain_frame

log = logging.getLogger(__name__)
_JSON_KEYS = ("class", "score", "regions", "placeless")  # for the fields of `ClassAttribution`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL")
    add("file", type=Path, metavar="FILE", help="an image, video or ROS recording")
    add("--at", type=float, metavar="SECONDS", help="which frame of a video (default: the first)")
    add("--out", type=Path, required=True, metavar="FILE.png", help="the image to write")
    add("--json", action="store_true", help="print the contributions as one JSON object")
    options.add_topic_argument(parser)
    options.add_view_arguments(parser)
    options.add_threshold_argument(parser)


def run(args: argparse.Namespace) -> None:
    explanation = explain_frame(
        args.model,
        args.file,
        args.out,
        at_s=args.at,
        topic=args.topic,
        rotate=args.rotate,
        region=args.region,
        thresholds=dict(args.threshold),
    )
    if args.json:
        location = {"file": str(args.file), "seconds": explanation.timestamp_s}
        decision = {"status": explanation.result.status, "reason": explanation.result.reason}
        classes = [dict(zip(_JSON_KEYS, row, strict=True)) for row in explanation.classes]
        print(json.dumps({**location, **decision, "classes": classes}))
    else:
        rows = [("class", "score", "regions", "non-spatial")]
        for name, score, spatial, non_spatial in explanation.classes:
            sums = f"{spatial:+.2f}", f"{non_spatial:+.2f}"
            rows.append((escape_unprintable(name), format_percent(score), *sums))
        print(explanation.verdict, *format_table(rows), sep="\n")
    log.info("Wrote %s", args.out)
