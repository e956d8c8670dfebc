"""`scenewise inspect`: show the contents of a model file, even one that fails its self-test."""

import argparse
import json

from scenewise.diagnostics.model_summary import read_model_details, read_model_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--json", action="store_true", help="everything, with τ and the dictionary")


def run(args: argparse.Namespace) -> None:
    """Print the model's summary, or its details as JSON."""
    print(
        json.dumps(read_model_details(args.model)) if args.json else read_model_summary(args.model)
    )
